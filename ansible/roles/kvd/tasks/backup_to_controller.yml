---
- name: Ask the sentinels for the master
  ansible.builtin.command: "{{ kvd_kvgroup_path }} master"
  register: kvd_master_query
  changed_when: false
  check_mode: false

- name: Find the master's host
  ansible.builtin.import_tasks: inspect.yml

- name: Check that the master is among the play's hosts
  ansible.builtin.assert:
    that: kvd_master_query.stdout in kvd_batch | map('extract', hostvars, ['kvd_host_state', 'endpoint'])
    fail_msg: The master, {{ kvd_master_query.stdout }}, is excluded from this run or unreachable.
    quiet: true

- name: Back up the master
  when: not ansible_check_mode and kvd_master_query.stdout == kvd_host_state.endpoint
  block:
    - name: Save a snapshot
      ansible.builtin.command: "{{ kvd_kvgroup_path }} cli SAVE"
      register: kvd_save_result
      # Redis defines this error reply, and has no code for it.
      until: "'ERR Background save already in progress' not in kvd_save_result.stderr"
      retries: "{{ kvd_wait_seconds }}"
      delay: 1
      changed_when: true

    # As root, fetch would pass the whole file through memory.
    - name: Create a staging directory that the login user can read
      ansible.builtin.tempfile:
        state: directory
        path: /var/tmp
        prefix: kvd-backup.
      become: false
      register: kvd_staging_directory

    # Root follows no link that the daemon or the login user may have created.
    - name: Copy the snapshot to the staging directory, and check it
      ansible.builtin.command: "{{ item }}"
      loop:
        - >-
          dd if={{ kvd_data_path }}/dump.rdb of={{ kvd_staging_directory.path }}/dump.rdb iflag=nofollow conv=excl bs=1M
        - chown --no-dereference {{ kvd_staging_directory.uid }} {{ kvd_staging_directory.path }}/dump.rdb
        - kvd check {{ kvd_staging_directory.path }}/dump.rdb
      changed_when: true

    - name: Create the backup directory
      ansible.builtin.file:
        path: "{{ kvd_backup_folder }}"
        state: directory
        mode: "0700"
      delegate_to: localhost
      become: false

    - name: Fetch the snapshot
      ansible.builtin.fetch:
        src: "{{ kvd_staging_directory.path }}/dump.rdb"
        dest: "{{ kvd_backup_folder }}/{{ kvd_group }}-{{ now(utc=true, fmt='%Y%m%dT%H%M%SZ') }}.rdb"
        flat: true
      become: false
      register: kvd_fetch_result

    - name: Make the backup private
      ansible.builtin.file:
        path: "{{ kvd_fetch_result.dest }}"
        mode: "0600"
      delegate_to: localhost
      become: false

    - name: Print the backup's path
      ansible.builtin.debug:
        msg: "{{ kvd_fetch_result.dest }}"
  always:
    - name: Remove the staging directory
      ansible.builtin.file:
        path: "{{ kvd_staging_directory.path }}"
        state: absent
      when: kvd_staging_directory.path | default('') != ''
