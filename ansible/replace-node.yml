---
# ansible-playbook replace-node.yml -e kvd_node=HOST -e kvd_old_node=HOST
# It repeats add-node.yml and remove-node.yml, which have other names in the collection.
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

- name: Remove a host from the group, even if it is unreachable
  hosts: "kvd:!{{ kvd_old_node }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Remove the host
      ansible.builtin.import_role:
        name: kvd
        tasks_from: remove_host
