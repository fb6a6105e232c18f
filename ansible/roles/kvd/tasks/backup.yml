---
- name: Back up to the repository
  ansible.builtin.systemd_service:
    name: kvbackup{{ kvd_suffix }}.service
    state: started
  when: kvd_backup_repository != '' and inventory_hostname == kvd_backup_hosts[0]

- name: Require a repository for a cluster, and its host
  ansible.builtin.assert:
    that: kvd_backup_hosts[0] in ansible_play_batch if kvd_backup_repository else not kvd_cluster | bool
    fail_msg: A backup to kvd_backup_repository needs the host {{ kvd_backup_hosts[0] }}, and a cluster has no other kind.
    quiet: true

- name: Back up to the controller
  ansible.builtin.include_tasks: backup_to_controller.yml
  when: kvd_backup_repository == ''
