---
# ansible-playbook add-shard.yml -e kvd_nodes=HOST,HOST
- name: Add hosts of the inventory to the cluster as one shard, and move slots to it
  hosts: "{{ kvd_nodes }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    kvd_cluster_operation: add_shard
  pre_tasks:
    - name: Require a cluster
      ansible.builtin.assert:
        that: kvd_cluster | bool
        fail_msg: Only a cluster has shards, and kvd_cluster is false.
        quiet: true
  roles: [kvd]

- name: Update every node's list of nodes
  hosts: kvd
  become: true
  gather_facts: false
  roles: [kvd]
