---
# ansible-playbook remove-node.yml -e kvd_old_node=HOST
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
