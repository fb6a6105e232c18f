---
- name: Select the daemons to restart
  ansible.builtin.set_fact:
    kvd_pending_programs: "{{ kvd_programs_to_restart }}"

- name: Restart one host at a time, and the master last
  ansible.builtin.include_tasks: restart_host.yml
  loop: >-
    {{ (kvd_pending_hosts | rejectattr('kvd_host_state.kvd.is_master') + kvd_pending_hosts | selectattr('kvd_host_state.kvd.is_master'))
       | map(attribute='inventory_hostname') }}
  loop_control:
    loop_var: kvd_current_host
  vars:
    kvd_pending_hosts: "{{ ansible_play_batch | map('extract', hostvars) | selectattr('kvd_pending_programs') }}"
