---
# meta/argument_specs.yml describes each.
kvd_group: main
kvd_servers: "{{ groups['kvd'] }}"
kvd_sentinels: "{{ [] if kvd_cluster | bool else groups['kvd'] }}"
kvd_remote_hosts: []
kvd_first_master: "{{ kvd_servers | reject('in', kvd_remote_hosts) | first | default('') }}"
kvd_port: 6379
kvd_sentinel_port: 26379
kvd_quorum: 2
kvd_cluster: false
kvd_cluster_replicas: 1
kvd_instance: ""
kvd_data_directory: ""

kvd_package: ""
kvd_binaries: ""
kvd_allow_downgrade: false
kvd_modules: []

kvd_other_passwords: []
kvd_user_passwords: {}
kvd_app_rules: "~* &* +@all -@dangerous +role +info"
kvd_users: {}
kvd_sentinel_users: {}

kvd_tls: false
kvd_tls_ca: ""
kvd_tls_certificate: ""
kvd_tls_key: ""

kvd_settings: {}
kvd_sentinel_settings: {}
kvd_group_settings: {}

kvd_backup_repository: ""
kvd_backup_environment: {}
kvd_backup_instance_credentials: false
kvd_backup_hosts: "{{ (kvd_servers | reject('in', kvd_remote_hosts))[:1] }}"
kvd_backup_schedule: daily
kvd_backup_keep: 7
kvd_backup_keep_for: ""
kvd_backup_archive: true
# An installed collection is replaced by its next version, so no backup may be stored in it.
kvd_backup_folder: "{{ inventory_dir if '/ansible_collections/' in playbook_dir else playbook_dir }}/backups"

kvd_redis_units: {kvd: redis-server, kvsentinel: redis-sentinel}
kvd_migration_last_step: all
kvd_preflight_flags: []

kvd_wait_seconds: 300
kvd_switch_back: false

# Keeps the arguments of tasks, and so the passwords, off the hosts' disks.
ansible_pipelining: true  # noqa: var-naming[no-role-prefix]
