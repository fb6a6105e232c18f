---
kvd_hosts: "{{ (kvd_servers + kvd_sentinels) | unique }}"
# A play may have the hosts of several groups.
kvd_batch: "{{ ansible_play_batch | select('in', kvd_hosts) }}"
kvd_is_whole_group: "{{ kvd_hosts is subset(ansible_play_batch) }}"
kvd_is_server: "{{ inventory_hostname in kvd_servers }}"
kvd_suffix: "{{ '-' ~ kvd_instance if kvd_instance else '' }}"
kvd_kvgroup_path: /usr/local/sbin/kvgroup{{ kvd_suffix }}
kvd_data_path: "{{ kvd_data_directory or '/var/lib/kvd' ~ kvd_suffix }}"

# hostvars has neither the role's defaults nor the play's variables. So another host has this host's value,
# unless the inventory sets one for either of them.
kvd_node_list: >-
  {%- set nodes = [] -%}
  {%- set own = hostvars[inventory_hostname] -%}
  {%- for name in kvd_hosts -%}
  {%- set other = hostvars[name] -%}
  {%- set _ = nodes.append({
    'name': name,
    'address': other.kvd_address | default(other.ansible_host) | default(name),
    'port': other.kvd_port | default(6379 if 'kvd_port' in own else kvd_port) | int,
    'sentinel_port': other.kvd_sentinel_port | default(26379 if 'kvd_sentinel_port' in own else kvd_sentinel_port) | int,
    'instance': other.kvd_instance | default('' if 'kvd_instance' in own else kvd_instance) | string,
    'data_directory': other.kvd_data_directory | default('' if 'kvd_data_directory' in own else kvd_data_directory),
    'is_server': name in kvd_servers,
    'is_sentinel': name in kvd_sentinels,
    'is_remote': name in kvd_remote_hosts,
  }) -%}
  {%- endfor -%}
  {{ nodes }}

# The argument of every module. module_utils/kvd_inventory.py reads it.
kvd_inventory_json: >-
  {{ {
    'node': kvd_target_host | default(inventory_hostname),
    'nodes': kvd_node_list,
    'group': kvd_group | string,
    'cluster': kvd_cluster | bool,
    'cluster_replicas': kvd_cluster_replicas | int,
    'first_master': kvd_first_master,
    'quorum': kvd_quorum | int,
    'package': kvd_package,
    'binaries': kvd_binaries,
    'modules': kvd_modules,
    'password': kvd_password,
    'other_passwords': kvd_other_passwords,
    'user_passwords': kvd_user_passwords,
    'app_rules': kvd_app_rules,
    'users': kvd_users,
    'sentinel_users': kvd_sentinel_users,
    'tls': kvd_tls | bool,
    'tls_ca': lookup('ansible.builtin.file', kvd_tls_ca) if kvd_tls | bool and kvd_tls_ca else '',
    'tls_certificate': lookup('ansible.builtin.file', kvd_tls_certificate) if kvd_tls | bool and kvd_tls_certificate else '',
    'tls_key': lookup('ansible.builtin.file', kvd_tls_key) if kvd_tls | bool and kvd_tls_key else '',
    'settings': kvd_settings,
    'sentinel_settings': kvd_sentinel_settings,
    'group_settings': kvd_group_settings,
    'backup_repository': kvd_backup_repository,
    'backup_hosts': kvd_backup_hosts,
    'backup_schedule': kvd_backup_schedule,
    'backup_keep': kvd_backup_keep | int,
    'backup_keep_for': kvd_backup_keep_for | string,
    'backup_archive': kvd_backup_archive | bool,
    'backup_instance_credentials': kvd_backup_instance_credentials | bool,
    'backup_environment': kvd_backup_environment,
    'wait_seconds': kvd_wait_seconds | int,
    'switch_back': kvd_switch_back | bool,
  } | to_json }}

kvd_running_programs: "{{ ['kvd'] * kvd_host_state.kvd.is_running + ['kvsentinel'] * kvd_host_state.kvsentinel.is_running }}"
# The result of the last task of discover_group.yml.
kvd_inherited_json: >-
  {{ kvd_credential_results.results | selectattr('credentials', 'defined') | map(attribute='credentials') | list | combine | to_json }}
