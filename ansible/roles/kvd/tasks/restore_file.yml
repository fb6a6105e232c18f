---
- name: Require confirmation and all servers
  ansible.builtin.assert:
    that:
      - kvd_restore_file is defined and not kvd_cluster | bool
      - kvd_restore_over | default('') == kvd_group
      - kvd_servers is subset(ansible_play_batch)
    fail_msg: >-
      A restore replaces the data of every server, so none may be excluded.
      Pass -e kvd_restore_over={{ kvd_group }}, and -e kvd_restore_file=FILE unless it is from kvd_backup_repository.
      A cluster is restored only from its repository.
    quiet: true

- name: Find this host's address
  ansible.builtin.import_tasks: inspect.yml

# Root writes nothing in the data directory, where the daemon could redirect it with a link.
- name: Copy the backup, and check it
  ansible.builtin.copy:
    src: "{{ kvd_restore_file }}"
    dest: /var/cache/kvd{{ kvd_suffix }}-restore.rdb
    owner: root
    group: kvd{{ kvd_suffix }}
    mode: "0640"
    validate: kvd check %s
  diff: false
  when: inventory_hostname == kvd_first_master

- name: Move the backup to the data directory
  ansible.builtin.command: "{{ item }}"
  loop:
    - runuser -u kvd{{ kvd_suffix }} -- install --mode 600 /var/cache/kvd{{ kvd_suffix }}-restore.rdb {{ kvd_data_path }}/restoring
    - rm /var/cache/kvd{{ kvd_suffix }}-restore.rdb
  changed_when: true
  when: inventory_hostname == kvd_first_master

- name: Stop the servers
  ansible.builtin.systemd_service:
    name: kvd{{ kvd_suffix }}
    state: stopped

# dump.group stays, so that no server takes a role until the sentinels give it one.
- name: Move the current data to a backup directory
  ansible.builtin.command:
    chdir: "{{ kvd_data_path }}"
    cmd: runuser -u kvd{{ kvd_suffix }} -- sh -e
    stdin: |
      backup_directory=before-restore-$(date --utc +%Y%m%dT%H%M%SZ)
      mkdir --mode 700 "$backup_directory"
      for name in dump.rdb appendonlydir; do
          if [ -e $name ]; then mv $name "$backup_directory"; fi
      done
      if [ {{ (inventory_hostname == kvd_first_master) | int }} = 1 ]; then mv restoring dump.rdb; fi
  changed_when: true

- name: Make the restored server the master
  when: inventory_hostname == kvd_first_master and not ansible_check_mode
  block:
    - name: Start the restored server
      ansible.builtin.systemd_service:
        name: kvd{{ kvd_suffix }}
        state: started

    - name: Promote the restored server
      ansible.builtin.command: "{{ kvd_kvgroup_path }} failover --force --to {{ kvd_host_state.endpoint }}"
      register: kvd_promotion_result
      until: kvd_promotion_result.rc == 0
      retries: "{{ kvd_wait_seconds }}"
      delay: 1
      changed_when: true

- name: Start the other servers
  ansible.builtin.systemd_service:
    name: kvd{{ kvd_suffix }}
    state: started

- name: Wait for the group
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: converge
