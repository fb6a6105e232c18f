---
- name: Require confirmation and the backup host
  ansible.builtin.assert:
    that:
      - kvd_restore_over | default('') == kvd_group
      - kvd_backup_hosts[0] in ansible_play_batch
    fail_msg: >-
      A restore replaces all data, and runs on {{ kvd_backup_hosts[0] }}. Pass -e kvd_restore_over={{ kvd_group }}.
    quiet: true

- name: Restore on the backup host
  when: inventory_hostname == kvd_backup_hosts[0]
  block:
    - name: Restore the backup
      ansible.builtin.command:
        argv: >-
          {{ [kvd_kvgroup_path, 'restore', kvd_backup_repository, '--wait', kvd_wait_seconds | string]
             + (['--until', kvd_restore_until | string] if kvd_restore_until is defined else [])
             + ['--dry-run' if ansible_check_mode else '--yes'] }}
      register: kvd_restore_result
      changed_when: true
      check_mode: false

    - name: Print what was restored
      ansible.builtin.debug:
        msg: "{{ kvd_restore_result.stdout }}"

    # New hosts form another group, which the repository does not accept as a writer until then.
    - name: Let this group continue the repository
      ansible.builtin.command: "{{ kvd_kvgroup_path }} backup --take-over"
      changed_when: true

- name: Wait for the group
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: converge
