---
- name: Find the master
  ansible.builtin.import_tasks: inspect.yml

- name: Restart every daemon
  ansible.builtin.import_tasks: restart_hosts.yml
  vars:
    kvd_programs_to_restart: >-
      {{ ['kvd'] * kvd_is_server + ['kvsentinel'] * (inventory_hostname in kvd_sentinels and inventory_hostname not in kvd_remote_hosts) }}
