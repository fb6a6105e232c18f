---
- name: Take a backup
  hosts: kvd
  become: true
  gather_facts: false
  tasks:
    - name: Back up the data
      ansible.builtin.import_role:
        name: kvd
        tasks_from: backup
