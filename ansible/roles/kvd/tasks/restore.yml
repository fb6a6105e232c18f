---
- name: Restore a snapshot from the controller
  ansible.builtin.include_tasks: restore_file.yml
  when: kvd_is_server and (kvd_restore_file is defined or kvd_backup_repository == '')

- name: Restore from the repository
  ansible.builtin.include_tasks: restore_repository.yml
  when: kvd_restore_file is not defined and kvd_backup_repository != ''
