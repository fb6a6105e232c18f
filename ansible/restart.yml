---
- name: Restart every daemon, with the master last
  hosts: kvd
  become: true
  gather_facts: false
  tasks:
    - name: Perform a rolling restart
      ansible.builtin.import_role:
        name: kvd
        tasks_from: restart
