---
argument_specs:
  main:
    short_description: Install and configure a protected group or a cluster, and apply changes
    options:
      kvd_group:
        description: The name by which clients ask the sentinels for the master.
        default: main
      kvd_servers:
        description: The inventory's hosts that run a server. By default those of the group C(kvd).
        type: list
        elements: str
      kvd_sentinels:
        description: The inventory's hosts that run a sentinel. By default those of the group C(kvd).
        type: list
        elements: str
      kvd_first_master:
        description: The master of a new group, by default the first server. It has no effect once the group exists.
      kvd_address:
        description: The IPv4 or IPv6 address that a host listens on and announces, by default C(ansible_host). Set it in the inventory.
      kvd_port:
        description: The server's port.
        type: int
        default: 6379
      kvd_sentinel_port:
        description: The sentinel's port.
        type: int
        default: 26379
      kvd_quorum:
        description: How many sentinels must agree that the master is down.
        type: int
        default: 2
      kvd_remote_hosts:
        description: The hosts of a second site. Their servers are asynchronous replicas, and their sentinels stay stopped.
        type: list
        elements: str
      kvd_cluster:
        description: Whether the servers form a cluster, without sentinels.
        type: bool
        default: false
      kvd_cluster_replicas:
        description: The number of replicas in each shard of a new cluster.
        type: int
        default: 1
      kvd_instance:
        description: A suffix for the units, directories, system user and C(kvgroup), so that a machine can run several.
      kvd_data_directory:
        description: The server's data directory, by default C(/var/lib/kvd).
      kvd_modules:
        description: The modules to load. Each has C(src) on the controller or C(path) on the host, and may have C(args).
        type: list
        elements: dict
      kvd_package:
        description: The Debian package or the RPM, on the controller.
      kvd_binaries:
        description: Instead of a package, a directory on the controller with C(kvd) and C(kvsentinel).
      kvd_allow_downgrade:
        description: Whether the package may be older than the installed one.
        type: bool
        default: false
      kvd_password:
        description: The password of the administrator, the user C(default). The other built-in users' passwords are derived from it.
        required: true
      kvd_other_passwords:
        description: Additional passwords that are accepted for that user, while the password is being changed.
        type: list
        elements: str
      kvd_user_passwords:
        description: A password, or a list of them, for built-in users such as C(app) and C(monitoring).
        type: dict
      kvd_app_rules:
        description: The ACL rules of the user C(app) on servers.
        default: "~* &* +@all -@dangerous +role +info"
      kvd_users:
        description: The servers' other users, each with a list of ACL rules.
        type: dict
      kvd_sentinel_users:
        description: The sentinels' other users, each with a list of ACL rules.
        type: dict
      kvd_tls:
        description: Whether both ports require TLS.
        type: bool
        default: false
      kvd_tls_ca:
        description: The CA certificate, on the controller.
      kvd_tls_certificate:
        description: The host's certificate, on the controller.
      kvd_tls_key:
        description: The host's key, on the controller. It may be a vault.
      kvd_settings:
        description: Additional directives for servers. A list gives one line for each item.
        type: dict
      kvd_sentinel_settings:
        description: Additional directives for sentinels, such as C(http-port).
        type: dict
      kvd_group_settings:
        description: The sentinels' options for the group, such as C(down-after-milliseconds).
        type: dict
      kvd_wait_seconds:
        description: The minimum time that a step waits for the group. It must cover a full sync.
        type: int
        default: 300
      kvd_switch_back:
        description: Whether to switch back to the original master after its restart, or after a drill.
        type: bool
        default: false
      kvd_backup_repository:
        description: Where scheduled backups go, C(s3://BUCKET/PREFIX) or a directory on the backup host. Without it there are none.
      kvd_backup_environment:
        description: Environment variables for the repository, such as C(AWS_ACCESS_KEY_ID).
        type: dict
      kvd_backup_instance_credentials:
        description: Whether to access S3 with the role of the backup host's cloud instance.
        type: bool
        default: false
      kvd_backup_hosts:
        description: The hosts that run backups, by default the first server.
        type: list
        elements: str
      kvd_backup_schedule:
        description: When to take a backup, in the syntax of systemd's C(OnCalendar).
        default: daily
      kvd_backup_keep:
        description: How many backups to keep, or 0 for no such rule.
        type: int
        default: 7
      kvd_backup_keep_for:
        description: How long to keep backups, such as C(30d).
      kvd_backup_archive:
        description: Whether to archive every write between backups.
        type: bool
        default: true
      kvd_backup_folder:
        description: Without a repository, the directory on the controller to which C(backup.yml) fetches a snapshot.
      kvd_redis_units:
        description: The units that C(migrate.yml) replaces with C(kvd) and with C(kvsentinel).
        type: dict
        default: {kvd: redis-server, kvsentinel: redis-sentinel}
      kvd_migration_last_step:
        description: The step after which C(migrate.yml) stops.
        choices: [preflight, switchover, all]
        default: all
      kvd_preflight_flags:
        description: Additional flags for C(kvsentinel preflight).
        type: list
        elements: str
