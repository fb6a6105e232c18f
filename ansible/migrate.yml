---
# ansible-playbook migrate.yml [-e kvd_migration_last_step=preflight|switchover]
- name: Replace a running Redis or Valkey group and its sentinels
  hosts: kvd
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Migrate the group
      ansible.builtin.import_role:
        name: kvd
        tasks_from: migrate
