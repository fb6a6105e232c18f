---
- name: Inspect the hosts outside this batch
  kvd_inspect:
    inventory: "{{ kvd_inventory_json }}"
  delegate_to: "{{ kvd_target_host }}"
  loop: "{{ kvd_hosts | reject('in', ansible_play_batch) }}"
  loop_control:
    loop_var: kvd_target_host
  ignore_unreachable: true
  any_errors_fatal: false
  register: kvd_remote_inspections

# An empty master would erase the group, so a group is bootstrapped only if no server's host is in one.
- name: Decide whether the group is new
  ansible.builtin.set_fact:
    kvd_is_new_group: "{{ kvd_server_states | length == kvd_servers | length and kvd_server_states | selectattr('kvd.is_in_group') | length == 0 }}"
    kvd_hosts_with_data: "{{ kvd_server_states | selectattr('kvd.has_local_data') | map(attribute='name') }}"
    kvd_credential_sources: >-
      {{ ((kvd_states | selectattr('kvd.is_in_group'))[:1] + (kvd_states | selectattr('kvsentinel.is_in_group'))[:1])
         | map(attribute='name') | unique }}
  vars:
    kvd_states: "{{ kvd_batch | map('extract', hostvars, 'kvd_host_state') + kvd_remote_inspections.results | selectattr('kvd', 'defined') }}"
    kvd_server_states: "{{ kvd_states | selectattr('name', 'in', kvd_servers) }}"

- name: Refuse to overwrite data
  ansible.builtin.assert:
    that: kvd_overwritten_hosts | length == 0
    fail_msg: >-
      The data on {{ kvd_overwritten_hosts | join(', ') }} would be replaced by a full sync from the master.
      Stop kvd there and move the files out of {{ kvd_data_path }}{{ ', or name that host in kvd_first_master' if kvd_is_new_group else '' }}.
    quiet: true
  vars:
    kvd_overwritten_hosts: >-
      {{ kvd_hosts_with_data | reject('eq', kvd_first_master) if kvd_is_new_group
         else [] if kvd_host_state.kvd.is_in_group else kvd_hosts_with_data | select('eq', inventory_hostname) }}
  when: not kvd_cluster | bool

# They differ from the inventory's during a change of passwords, and after one with kvgroup.
- name: Read the group's current credentials
  kvd_inspect:
    inventory: "{{ kvd_inventory_json }}"
    mode: credentials
  delegate_to: "{{ kvd_target_host }}"
  loop: "{{ kvd_credential_sources }}"
  loop_control:
    loop_var: kvd_target_host
  no_log: true
  register: kvd_credential_results
