---
- name: Require every host
  ansible.builtin.assert:
    that:
      - kvd_is_whole_group and not kvd_cluster | bool and not ansible_check_mode
      - kvd_migration_last_step in ['preflight', 'switchover', 'all']
    fail_msg: >-
      A migration needs every host of a Sentinel group, and has no check mode.
      kvd_migration_last_step must be preflight, switchover or all.
    quiet: true

- name: Validate the variables, and inspect the host
  kvd_inspect:
    inventory: "{{ kvd_inventory_json }}"
    mode: migrate
  register: kvd_host_state

- name: Install the binaries and modules
  ansible.builtin.import_tasks: install.yml

- name: Compare Redis's settings and users with the inventory
  kvd_migrate:
    inventory: "{{ kvd_inventory_json }}"
    units: "{{ kvd_redis_units }}"
    operation: check
  register: kvd_migration_check

- name: Run the preflight on one host
  when: inventory_hostname == kvd_batch[0]
  block:
    - name: Run kvsentinel preflight
      kvd_migrate:
        inventory: "{{ kvd_inventory_json }}"
        units: "{{ kvd_redis_units }}"
        operation: preflight
        preflight_flags: "{{ kvd_preflight_flags }}"
      register: kvd_preflight_result

    - name: Print the preflight's report
      ansible.builtin.debug:
        msg: "{{ kvd_preflight_result.report }}"

- name: Replace the replicas and the sentinels, and switch over
  when: kvd_migration_last_step != 'preflight'
  block:
    - name: Replace one replica at a time
      ansible.builtin.include_tasks: migrate_host.yml
      loop: "{{ ansible_play_batch }}"
      loop_control: &current_host
        loop_var: kvd_current_host
      vars:
        kvd_operation: replace_server
        kvd_applies: "{{ kvd_is_server and not kvd_migration_check.is_redis_master }}"

    - name: Replace one sentinel at a time
      ansible.builtin.include_tasks: migrate_host.yml
      loop: "{{ ansible_play_batch }}"
      loop_control: *current_host
      vars:
        kvd_operation: replace_sentinel
        kvd_applies: "{{ inventory_hostname in kvd_sentinels and inventory_hostname not in kvd_remote_hosts }}"

    - name: Switch over to kvd
      kvd_migrate:
        inventory: "{{ kvd_inventory_json }}"
        units: "{{ kvd_redis_units }}"
        operation: switch_over
      when: kvd_migration_check.is_redis_master

- name: Replace the old master, and change to the role's users
  when: kvd_migration_last_step == 'all'
  block:
    - name: Replace the old master
      kvd_migrate:
        inventory: "{{ kvd_inventory_json }}"
        units: "{{ kvd_redis_units }}"
        operation: replace_server
      when: kvd_is_server

    - name: Bring the group up to date
      ansible.builtin.import_tasks: main.yml
