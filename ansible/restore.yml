---
# ansible-playbook restore.yml -e kvd_restore_over=GROUP [-e kvd_restore_until=TIME | -e kvd_restore_file=FILE]
- name: Replace the group's data with a backup
  hosts: kvd
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Restore the backup
      ansible.builtin.import_role:
        name: kvd
        tasks_from: restore
