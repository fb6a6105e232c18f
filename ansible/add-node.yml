---
# ansible-playbook add-node.yml -e kvd_node=HOST
- name: Add a host of the inventory to the group
  hosts: "{{ kvd_node }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    kvd_cluster_operation: add_replicas
  roles: [kvd]
  tasks:
    - name: Wait for the full sync of the new server
      ansible.builtin.import_role:
        name: kvd
        tasks_from: wait_for_sync
