---
- name: Validate the variables, and inspect the host
  kvd_inspect:
    inventory: "{{ kvd_inventory_json }}"
    mode: validate
  register: kvd_host_state

# Unlike any_errors_fatal, this tolerates a host that is unreachable.
- name: Change no host if the variables do not fit one of them
  ansible.builtin.fail:
    msg: The validation has failed on {{ kvd_rejected_hosts | join(', ') }}.
  vars:
    kvd_rejected_hosts: >-
      {{ kvd_hosts | map('extract', hostvars) | selectattr('kvd_host_state', 'defined') | selectattr('kvd_host_state', 'failed')
         | rejectattr('kvd_host_state', 'unreachable') | map(attribute='inventory_hostname') }}
  when: not kvd_is_whole_group and kvd_rejected_hosts | length > 0

- name: Install the binaries and modules
  ansible.builtin.import_tasks: install.yml

- name: Find the group of a new node
  ansible.builtin.include_tasks: discover_group.yml
  when: not kvd_host_state.is_established

- name: Configure and start the daemons
  kvd_configure:
    inventory: "{{ kvd_inventory_json }}"
    is_new_group: "{{ not kvd_host_state.is_established and kvd_is_new_group }}"
    inherited: "{{ '' if kvd_host_state.is_established else kvd_inherited_json }}"
  register: kvd_configure_result

- name: Form the cluster
  kvd_cluster:
    inventory: "{{ kvd_inventory_json }}"
    operation: "{{ kvd_cluster_operation | default('form') }}"
    nodes: "{{ kvd_batch if kvd_cluster_operation is defined else [] }}"
  any_errors_fatal: true
  when: kvd_cluster | bool and inventory_hostname == kvd_batch[0]

- name: Restart stale daemons
  ansible.builtin.import_tasks: restart_hosts.yml
  vars:
    # Check mode has installed nothing.
    kvd_programs_to_restart: >-
      {{ ['kvd', 'kvsentinel'] | select('in', kvd_running_programs)
         if ansible_check_mode and [kvd_install_result, kvd_package_copy_result, kvd_module_copy_result] | select('defined') | select('changed')
         else kvd_configure_result.restart_reasons | list }}

# With --limit, serial or a host that is down, other hosts may not be up to date yet.
- name: Complete the changes that need every host
  ansible.builtin.include_tasks: converge.yml
  when: kvd_is_whole_group
