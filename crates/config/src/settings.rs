//! The table of settings, and its use by `CONFIG GET` and `CONFIG SET`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::codecs::*;
use crate::table::{MUTABLE, OMIT_DEFAULT, PROTECTED, SECRET, UNLISTED, find_setting, settings_table};
use crate::{
    Bind, BufferLimits, CertificateField, ClientCertificates, DirectiveError, Endpoint, EndpointType,
    EventClasses, EvictionPolicy, Facility, FeatureAccess, Fsync, LogFormat, LogLevel, MemoryLimit,
    NoFailover, PubsubDefault, SaveRule, SetError, Supervision, ValueError, to_text, unused,
};

/// The distance from a cluster node's client port to its default bus port.
pub const BUS_PORT_OFFSET: u16 = 10_000;

settings_table! {
    /// The settings of a daemon. `dir` is absolute, and other relative paths are resolved against it.
    pub struct Settings {
        /// The values of directives without effect, where they differ from the default.
        pub unused: unused::UnusedValues,
        /// The directives that are left to the modules.
        pub module_configs: crate::ModuleConfigs,
    }

    /// Addresses to listen on. `*` is every IPv4 address and `::*` every IPv6 address. An address with a leading `-` is skipped if it is unavailable.
    bind: Bind = "* -::*", BindAddresses, MUTABLE | OMIT_DEFAULT;
    /// Source address of outgoing connections.
    bind_source_addr: Option<IpAddr> = "", IpAddress, MUTABLE;
    /// TCP port; 0 disables TCP. A sentinel's default is 26379.
    port: u16 = "6379", Int(0, 65535), MUTABLE;
    /// Length of the listen queue.
    tcp_backlog: u32 = "511", Int(0, I32_MAX);
    /// Idle seconds before TCP keepalive probes; 0 disables them.
    tcp_keepalive: u64 = "300", Int(0, I32_MAX), MUTABLE;
    /// Path of the Unix socket to listen on.
    unixsocket: Option<PathBuf> = "", FilePath;
    /// Permissions of the Unix socket; 0 uses the umask.
    unixsocketperm: u32 = "0", FileMode;
    /// Group that owns the Unix socket.
    unixsocketgroup: Vec<u8> = "", Bytes;
    /// Accept only local clients while no password is set.
    protected_mode: bool = "yes", Boolean, MUTABLE;
    /// Seconds after which an idle client is closed; 0 disables it.
    timeout: u64 = "0", Int(0, I32_MAX), MUTABLE;
    /// Maximum number of connected clients.
    maxclients: usize = "10000", Int(1, u32::MAX as i128), MUTABLE;
    /// Maximum number of I/O threads. 0 means half of the cores, up to 8, or 1 for a sentinel.
    io_threads: usize = "0", Int(0, 128);
    /// Use all I/O threads regardless of the load.
    io_threads_always_active: bool = "no", Boolean;
    /// Minimum severity to log.
    loglevel: LogLevel = "notice", Enumeration, MUTABLE;
    /// File to log to instead of the terminal.
    logfile: Option<PathBuf> = "", FilePath;
    /// Format of log lines. `legacy` means `text`.
    log_format: LogFormat = "text", Enumeration, MUTABLE;
    /// Also log to syslog.
    syslog_enabled: bool = "no", Boolean;
    /// Program name in syslog.
    syslog_ident: Vec<u8> = "kvd", Bytes;
    /// Syslog facility.
    syslog_facility: Facility = "local0", Enumeration;
    /// Detach from the terminal, unless supervised by systemd.
    daemonize: bool = "no", Boolean;
    /// Send status notifications to systemd. `auto` does so if systemd provides a notification socket.
    supervised: Supervision = "no", Enumeration;
    /// File to write the process ID to.
    pidfile: Option<PathBuf> = "", FilePath;
    /// Seconds that a shutdown waits for replicas to catch up.
    shutdown_timeout: u64 = "10", Int(0, I32_MAX), MUTABLE;
    /// HTTP port for metrics and health checks; 0 disables it.
    http_port: u16 = "0", Int(0, 65535);
    /// Address of the HTTP listener, which has no authentication.
    http_bind: Option<IpAddr> = "127.0.0.1", IpAddress;

    /// TLS port; 0 disables it. To accept only TLS, also set `port 0`.
    tls_port: u16 = "0", Int(0, 65535), MUTABLE;
    /// Use TLS for connections to the master and for a sentinel's connections, and announce `tls-port`.
    tls_replication: bool = "no", Boolean, MUTABLE;
    /// Use TLS for the cluster bus and for `MIGRATE`.
    tls_cluster: bool = "no", Boolean, MUTABLE;
    /// This node's certificate, followed by any intermediate certificates, in PEM format.
    tls_cert_file: Option<PathBuf> = "", FilePath, MUTABLE;
    /// Private key for `tls-cert-file`, in PEM format.
    tls_key_file: Option<PathBuf> = "", FilePath, MUTABLE;
    /// Passphrase of `tls-key-file`.
    tls_key_file_pass: Vec<u8> = "", Bytes, MUTABLE | SECRET;
    /// Certificate for outgoing connections, instead of `tls-cert-file`.
    tls_client_cert_file: Option<PathBuf> = "", FilePath, MUTABLE;
    /// Private key for `tls-client-cert-file`.
    tls_client_key_file: Option<PathBuf> = "", FilePath, MUTABLE;
    /// Passphrase of `tls-client-key-file`.
    tls_client_key_file_pass: Vec<u8> = "", Bytes, MUTABLE | SECRET;
    /// Trusted CA certificates, in PEM format.
    tls_ca_cert_file: Option<PathBuf> = "", FilePath, MUTABLE;
    /// Directory of trusted CA certificates, prepared with `openssl rehash`.
    tls_ca_cert_dir: Option<PathBuf> = "", FilePath, MUTABLE;
    /// Whether clients must present a trusted certificate.
    tls_auth_clients: ClientCertificates = "yes", Enumeration, MUTABLE;
    /// Authenticate a client as the enabled user that this field of its certificate names.
    tls_auth_clients_user: CertificateField = "off", Enumeration, MUTABLE;
    /// On outgoing connections, verify that the certificate matches the host name or address. Redis does not have this setting.
    tls_verify_host_name: bool = "no", Boolean, MUTABLE;
    /// `TLSv1.2`, `TLSv1.3` or both. The default is both.
    tls_protocols: Vec<u8> = "", Bytes, MUTABLE;
    /// Allowed TLS 1.2 cipher suites, as an OpenSSL cipher list.
    tls_ciphers: Vec<u8> = "", Bytes, MUTABLE;
    /// Allowed TLS 1.3 cipher suites, separated by colons.
    tls_ciphersuites: Vec<u8> = "", Bytes, MUTABLE;
    /// Select the cipher suite by the server's preference order instead of the client's.
    tls_prefer_server_ciphers: bool = "no", Boolean, MUTABLE;

    /// Password of the default user.
    requirepass: Vec<u8> = "", Bytes, MUTABLE | SECRET;
    /// A user and its [ACL rules](security.md#users).
    user: BTreeMap<Vec<u8>, Vec<Vec<u8>>> = "", Users, SECRET | UNLISTED;
    /// A [role](security.md#roles) and its ACL rules.
    role: BTreeMap<Vec<u8>, Vec<Vec<u8>>> = "", Roles, SECRET | UNLISTED;
    /// File that defines the users and roles, instead of `user` and `role` directives.
    aclfile: Option<PathBuf> = "", FilePath;
    /// Whether a new user may access all channels or none.
    acl_pubsub_default: PubsubDefault = "resetchannels", Enumeration, MUTABLE;
    /// Maximum number of entries in `ACL LOG`.
    acllog_max_len: usize = "128", Int(0, I64_MAX), MUTABLE;
    /// Renames a command for clients, or disables it.
    rename_command: Vec<[Vec<u8>; 2]> = "", Renames, SECRET | UNLISTED;
    /// Which clients may run `DEBUG`.
    enable_debug_command: FeatureAccess = "no", Enumeration;
    /// Which clients may load and unload modules.
    enable_module_command: FeatureAccess = "no", Enumeration;
    /// A module to load at startup.
    loadmodule: Vec<Vec<Vec<u8>>> = "", Modules, SECRET | UNLISTED;
    /// Which clients may change protected settings with `CONFIG SET`.
    enable_protected_configs: FeatureAccess = "no", Enumeration;
    /// Output buffer size at which a `normal`, `replica` or `pubsub` client is closed; 0 is no limit.
    client_output_buffer_limit: BufferLimits = "normal 0 0 0 replica 256mb 64mb 60 pubsub 32mb 8mb 60", OutputLimits, MUTABLE;
    /// Input buffer size at which a client is closed. Must be below 4gb.
    client_query_buffer_limit: usize = "1gb", Size(1 << 20, u32::MAX as i128), MUTABLE;
    /// Maximum length of a string in a request or a value.
    proto_max_bulk_len: usize = "512mb", Size(1 << 20, I64_MAX), MUTABLE;

    /// Number of databases.
    databases: usize = "16", Int(1, 65536);
    /// Directory for data files. Other relative paths are resolved against it.
    dir: PathBuf = ".", Directory, MUTABLE | PROTECTED;
    /// Name of the snapshot file.
    dbfilename: PathBuf = "dump.rdb", FileName, MUTABLE | PROTECTED;
    /// Take a snapshot when both the seconds and the changes of any pair are reached; `""` disables it.
    save: Vec<SaveRule> = "3600 1 300 100 60 10000", SaveRules, MUTABLE;
    /// Reject writes after a failed snapshot, until one succeeds.
    stop_writes_on_bgsave_error: bool = "yes", Boolean, MUTABLE;
    /// Compress strings in snapshots, with LZF. Valkey's algorithm names mean `yes`.
    rdbcompression: bool = "yes", Compression, MUTABLE;
    /// Append a checksum to snapshots.
    rdbchecksum: bool = "yes", Boolean;
    /// Write every change to the AOF, and load the AOF at startup.
    appendonly: bool = "yes", Boolean, MUTABLE;
    /// When to fsync the AOF: every second, before each reply, or when the kernel decides.
    appendfsync: Fsync = "everysec", Enumeration, MUTABLE;
    /// Name of the AOF directory in `dir`.
    appenddirname: PathBuf = "appendonlydir", FileName;
    /// Prefix of the AOF's file names.
    appendfilename: PathBuf = "appendonly.aof", FileName;
    /// With `everysec`, do not fsync during an AOF rewrite.
    no_appendfsync_on_rewrite: bool = "no", Boolean, MUTABLE;
    /// Rewrite the AOF when it has grown by this percentage of its base file; 0 disables it.
    auto_aof_rewrite_percentage: u64 = "100", Int(0, I32_MAX), MUTABLE;
    /// Minimum AOF size for a rewrite caused by growth.
    auto_aof_rewrite_min_size: u64 = "64mb", Size(0, I64_MAX), MUTABLE;
    /// Truncate an incomplete tail of the AOF at startup. With `no`, the server does not start.
    aof_load_truncated: bool = "yes", Boolean, MUTABLE;
    /// Also write Redis's timestamps to the AOF, for `redis-check-aof --truncate-to-timestamp`. kvd always writes its own.
    aof_timestamp_enabled: bool = "no", Boolean, MUTABLE;
    /// Seconds for which the files that a rewrite has replaced are kept, for [point-in-time recovery](recovery.md).
    aof_retention: u64 = "0", Int(0, I32_MAX), MUTABLE | OMIT_DEFAULT;
    /// Maximum size of those files; 0 means a quarter of the file system.
    aof_retention_max_size: u64 = "0", Size(0, I64_MAX), MUTABLE | OMIT_DEFAULT;

    /// The master to replicate from. The `REPLICAOF` command changes it at run time.
    replicaof | "slaveof": Option<Endpoint> = "", MasterAddress, OMIT_DEFAULT;
    /// Let the group become protected when all of its sentinels are `kvsentinel`. Setting `no` on the master ends protection.
    lossless_failover: bool = "yes", Boolean, MUTABLE | OMIT_DEFAULT;
    /// ID of this server's protected group. The server writes this setting itself.
    failover_group: String = "", GroupId, OMIT_DEFAULT;
    /// Milliseconds without a response after which a master removes a member.
    sync_timeout: u64 = "250", Int(50, 60_000), MUTABLE | OMIT_DEFAULT;
    /// Milliseconds for which a member's response lets the master serve reads. A new master waits this long before it serves. With 0, every read waits for a round trip, and safety depends on no clock.
    sync_read_lease: u64 = "20", Int(0, 60_000), MUTABLE | OMIT_DEFAULT;
    /// Maximum number of members in a protected group, including the master.
    sync_max_members: usize = "3", Int(2, 16), MUTABLE | OMIT_DEFAULT;
    /// A replica that is much slower than the fastest one becomes a member only to reach this number, which includes the master.
    sync_min_members: usize = "2", Int(1, 16), MUTABLE | OMIT_DEFAULT;
    /// Commands of a Redis or Valkey master's clients that do not prevent a [switchover](migration.md#the-switchover-check) to this replica, as comma-separated glob patterns.
    switchover_ignored_commands: Vec<u8> = "", Bytes, MUTABLE | OMIT_DEFAULT;
    /// Password for authenticating to the master.
    masterauth | "primaryauth": Vec<u8> = "", Bytes, MUTABLE | SECRET;
    /// User for authenticating to the master.
    masteruser | "primaryuser": Vec<u8> = "", Bytes, MUTABLE | SECRET;
    /// A replica rejects writes from clients.
    replica_read_only | "slave-read-only": bool = "yes", Boolean, MUTABLE;
    /// A replica serves reads while its link to the master is down.
    replica_serve_stale_data | "slave-serve-stale-data": bool = "yes", Boolean, MUTABLE;
    /// Sentinels promote the replica with the lowest value, and never one with 0.
    replica_priority | "slave-priority": u32 = "100", Int(0, I32_MAX), MUTABLE;
    /// This replica is never a member, and is never promoted automatically. Its absence is only a warning. See [sites.md](sites.md).
    replica_asynchronous: bool = "no", Boolean, MUTABLE | OMIT_DEFAULT;
    /// Seconds after which this replica applies the writes that it receives. A value above 0 implies `replica-asynchronous`, and hides the replica from clients.
    replica_delay: u64 = "0", Int(0, I32_MAX), MUTABLE | OMIT_DEFAULT;
    /// Maximum size of the files in which those writes wait; 0 means no limit but half of the free disk space.
    replica_delay_max_size: u64 = "0", Size(0, I64_MAX), MUTABLE | OMIT_DEFAULT;
    /// Sentinels report this replica to clients.
    replica_announced: bool = "yes", Boolean, MUTABLE;
    /// Address that a replica reports to its master, instead of its source address.
    replica_announce_ip | "slave-announce-ip": Option<String> = "", Host, MUTABLE;
    /// Port that a replica reports to its master; 0 means `port`.
    replica_announce_port | "slave-announce-port": u16 = "0", Int(0, 65535), MUTABLE;
    /// A replica does not evict keys itself.
    replica_ignore_maxmemory | "slave-ignore-maxmemory": bool = "yes", Boolean, MUTABLE;
    /// Size of the replication backlog, from which a replica can resume without a full sync.
    repl_backlog_size: usize = "10mb", Size(1, I64_MAX), MUTABLE;
    /// Seconds without traffic after which a replication link is closed.
    repl_timeout: u64 = "60", Int(1, I32_MAX), MUTABLE;
    /// Seconds between a master's pings to its replicas.
    repl_ping_replica_period | "repl-ping-slave-period": u64 = "10", Int(1, I32_MAX), MUTABLE;
    /// A master rejects writes if fewer replicas than this are within `min-replicas-max-lag`.
    min_replicas_to_write | "min-slaves-to-write": usize = "0", Int(0, I32_MAX), MUTABLE;
    /// Maximum seconds since a replica's last acknowledgement for it to count towards `min-replicas-to-write`.
    min_replicas_max_lag | "min-slaves-max-lag": u64 = "10", Int(0, I32_MAX), MUTABLE;

    /// Run as a node of a cluster.
    cluster_enabled: bool = "no", Boolean;
    /// File in which a cluster node stores its id and the topology. The names of its state files and its lock file begin with this one.
    cluster_config_file: Option<PathBuf> = "nodes.conf", FilePath;
    /// Milliseconds without a response after which a cluster node counts as down. Values below 100 mean 100.
    cluster_node_timeout: u64 = "1000", Int(0, I64_MAX), MUTABLE;
    /// TCP port of the cluster bus. 0 means `port` plus 10000, or `tls-port` plus 10000 with `tls-cluster`.
    cluster_port: u16 = "0", Int(0, 65535);
    /// Number of databases in cluster mode, which ignores `databases`.
    cluster_databases: usize = "1", Int(1, 65536);
    /// Address that a cluster node reports to clients and other nodes, instead of the one that other nodes connect to.
    cluster_announce_ip: Option<String> = "", Host, MUTABLE;
    /// Host name that a cluster node reports. Other nodes connect to it if the node's address does not respond.
    cluster_announce_hostname: Option<String> = "", Host, MUTABLE;
    /// Name of a cluster node in nodes.conf and in `CLUSTER STATUS`.
    cluster_announce_human_nodename: Option<String> = "", Label, MUTABLE;
    /// Port that a cluster node reports; 0 means `port`.
    cluster_announce_port: u16 = "0", Int(0, 65535), MUTABLE;
    /// TLS port that a cluster node reports; 0 means `tls-port`.
    cluster_announce_tls_port: u16 = "0", Int(0, 65535), MUTABLE;
    /// Bus port that a cluster node reports; 0 means the one that it listens on.
    cluster_announce_bus_port: u16 = "0", Int(0, 65535), MUTABLE;
    /// Address that IPv4 clients are given for this node, instead of the one for other nodes.
    cluster_announce_client_ipv4: Option<IpAddr> = "", IpAddress, MUTABLE;
    /// Address that IPv6 clients are given for this node, instead of the one for other nodes.
    cluster_announce_client_ipv6: Option<IpAddr> = "", IpAddress, MUTABLE;
    /// Port that clients are given for this node; 0 means `cluster-announce-port`.
    cluster_announce_client_port: u16 = "0", Int(0, 65535), MUTABLE;
    /// TLS port that clients are given for this node; 0 means `cluster-announce-tls-port`.
    cluster_announce_client_tls_port: u16 = "0", Int(0, 65535), MUTABLE;
    /// How `MOVED` and `CLUSTER SLOTS` name a node. With `unknown-endpoint`, clients use the host that they are connected to.
    cluster_preferred_endpoint_type: EndpointType = "ip", Enumeration, MUTABLE;
    /// Reject commands with keys while any slot is unassigned, or its shard has failed.
    cluster_require_full_coverage: bool = "yes", Boolean, MUTABLE;
    /// Serve reads of this node's slots while the cluster is down.
    cluster_allow_reads_when_down: bool = "no", Boolean, MUTABLE;
    /// Serve the shard channels of this node's slots while the cluster is down.
    cluster_allow_pubsubshard_when_down: bool = "yes", Boolean, MUTABLE;
    /// In cluster mode, `yes` means `replica-priority 0`. `if-empty` means `no`, because a replica without the data is never promoted.
    cluster_replica_no_failover | "cluster-slave-no-failover": NoFailover = "no", Enumeration, MUTABLE;
    /// This server's failure domain. A shard's voters are spread over zones, and clients can read it to prefer a near replica.
    availability_zone: Vec<u8> = "", Bytes, MUTABLE;

    /// Memory usage at which `maxmemory-policy` applies; 0 is no limit.
    maxmemory: u64 = "0", Size(0, U64_MAX), MUTABLE;
    /// Total memory of clients above which the largest are [evicted](diagnostics.md#client-eviction), as a size or a percentage of `maxmemory`; 0 is no limit.
    maxmemory_clients: MemoryLimit = "0", SizeOrPercentage, MUTABLE;
    /// Which keys are evicted at `maxmemory`.
    maxmemory_policy: EvictionPolicy = "noeviction", Enumeration, MUTABLE;
    /// Number of keys sampled for each eviction.
    maxmemory_samples: usize = "5", Int(1, 64), MUTABLE;
    /// Replicate an eviction as `UNLINK` instead of `DEL`. kvd itself always frees large values in the background.
    lazyfree_lazy_eviction: bool = "yes", Boolean, MUTABLE;
    /// Replicate an expiry as `UNLINK` instead of `DEL`.
    lazyfree_lazy_expire: bool = "yes", Boolean, MUTABLE;
    /// Defragment keys and elements, so that free memory returns to the operating system.
    activedefrag: bool = "yes", Boolean, MUTABLE;
    /// Defragmentation starts only if it can reclaim more than this size.
    active_defrag_ignore_bytes: usize = "4mb", Size(1, I64_MAX), MUTABLE;
    /// Defragmentation starts only if it can reclaim more than this percentage of the used memory.
    active_defrag_threshold_lower: usize = "10", Int(0, 1000), MUTABLE;
    /// Percentage of the time that repeated defragmentation of modules' memory may take.
    active_defrag_cycle_min: usize = "1", Int(1, 99), MUTABLE;
    /// With a higher value, a key's LFU counter needs more accesses to increase.
    lfu_log_factor: u32 = "10", Int(0, I32_MAX), MUTABLE;
    /// Idle minutes after which a key's LFU counter decreases by one; 0 disables the decay.
    lfu_decay_time: u32 = "1", Int(0, I32_MAX), MUTABLE;

    /// Keyspace events to publish.
    notify_keyspace_events: EventClasses = "", Events, MUTABLE;
    /// Minimum duration in microseconds for a command to enter the slow log; -1 disables it.
    slowlog_log_slower_than | "commandlog-execution-slower-than": i64 = "10000", Int(-1, I64_MAX), MUTABLE;
    /// Maximum number of entries in the slow log.
    slowlog_max_len | "commandlog-slow-execution-max-len": usize = "128", Int(0, I64_MAX), MUTABLE;
    /// Maximum number of arguments in an entry of a [command log](diagnostics.md#command-logs).
    slowlog_entry_max_argc: usize = "32", Int(2, I32_MAX), MUTABLE;
    /// Maximum length of an argument in an entry of a command log.
    slowlog_entry_max_string_len: usize = "128", Int(1, I64_MAX), MUTABLE;
    /// Minimum size of a request that enters the `large-request` log; -1 disables it.
    commandlog_request_larger_than: i64 = "1mb", Size(-1, I64_MAX), MUTABLE;
    /// Maximum number of entries in the `large-request` log.
    commandlog_large_request_max_len: usize = "128", Int(0, I64_MAX), MUTABLE;
    /// Minimum size of a reply that enters the `large-reply` log; -1 disables it.
    commandlog_reply_larger_than: i64 = "1mb", Size(-1, I64_MAX), MUTABLE;
    /// Maximum number of entries in the `large-reply` log.
    commandlog_large_reply_max_len: usize = "128", Int(0, I64_MAX), MUTABLE;
    /// Number of [hot keys](diagnostics.md#hot-keys) to rank continuously by accesses per second; 0 disables it.
    hotkeys_top_k: usize = "0", Int(0, 1000), MUTABLE;
    /// Percentage of commands that `hotkeys-top-k` samples.
    hotkeys_sampling_percentage: u32 = "1", Int(1, 100), MUTABLE;
    /// Seconds over which `hotkeys-top-k` computes a rate.
    hotkeys_window_seconds: u64 = "1", Int(1, 300), MUTABLE;
    /// Minimum duration in milliseconds of the events that `LATENCY` records; 0 disables it.
    latency_monitor_threshold: u64 = "0", Int(0, I64_MAX), MUTABLE;
    /// Keep a latency histogram for each command.
    latency_tracking: bool = "yes", Boolean, MUTABLE;
    /// Percentiles in `INFO latencystats`.
    latency_tracking_info_percentiles: Vec<f64> = "50 99 99.9", Percentiles, MUTABLE;
    /// Milliseconds that a script runs before other clients get `BUSY`.
    busy_reply_threshold | "lua-time-limit": u64 = "5000", Int(0, I64_MAX), MUTABLE;
    /// Maximum number of keys tracked for client-side caching; 0 is no limit.
    tracking_table_max_keys: usize = "1000000", Int(0, I64_MAX), MUTABLE;

    /// Maximum number of fields in a compactly encoded hash.
    hash_max_listpack_entries | "hash-max-ziplist-entries": usize = "512", Int(0, I64_MAX), MUTABLE;
    /// Maximum length of a field or value in a compactly encoded hash.
    hash_max_listpack_value | "hash-max-ziplist-value": usize = "64", Size(0, I64_MAX), MUTABLE;
    /// Maximum number of members in a compactly encoded set of integers.
    set_max_intset_entries: usize = "512", Int(0, I64_MAX), MUTABLE;
    /// Maximum number of members in a compactly encoded set.
    set_max_listpack_entries: usize = "128", Int(0, I64_MAX), MUTABLE;
    /// Maximum length of a member in a compactly encoded set.
    set_max_listpack_value: usize = "64", Size(0, I64_MAX), MUTABLE;
    /// Maximum number of members in a compactly encoded sorted set.
    zset_max_listpack_entries | "zset-max-ziplist-entries": usize = "128", Int(0, I64_MAX), MUTABLE;
    /// Maximum length of a member in a compactly encoded sorted set.
    zset_max_listpack_value | "zset-max-ziplist-value": usize = "64", Size(0, I64_MAX), MUTABLE;
    /// Maximum number of elements in a compactly encoded list. -1 to -5 limit its size to 4, 8, 16, 32 or 64 KiB instead.
    list_max_listpack_size | "list-max-ziplist-size": i32 = "-2", Int(-I32_MAX - 1, I32_MAX), MUTABLE;
    /// Maximum number of entries in one stream node; 0 is no limit.
    stream_node_max_entries: usize = "100", Int(0, I64_MAX), MUTABLE;
    /// Maximum size of one stream node; 0 is no limit.
    stream_node_max_bytes: usize = "4096", Size(0, I64_MAX), MUTABLE;
    /// Seconds for which a stream stores an idempotent ID of XADD. A stream keeps the value from its first such ID.
    stream_idmp_duration: u64 = "100", Int(1, 86_400), MUTABLE;
    /// Maximum number of idempotent IDs for each producer. A stream keeps the value from its first such ID.
    stream_idmp_maxsize: u64 = "100", Int(1, 10_000), MUTABLE;
    /// Size at which a HyperLogLog changes from the sparse to the dense encoding.
    hll_sparse_max_bytes: usize = "3000", Size(0, I64_MAX), MUTABLE;
    /// False-positive rate of a new [Bloom filter](bloom.md), unless its command gives one.
    bf_error_rate: f64 = "0.01", Probability, MUTABLE;
    /// Capacity of a new Bloom filter, unless its command gives one.
    bf_initial_size: u64 = "100", Int(1, 1 << 30), MUTABLE;
    /// Factor by which each sub-filter of a new Bloom filter exceeds the previous one; with 0 it does not scale.
    bf_expansion_factor: u32 = "2", Int(0, 32_768), MUTABLE;
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self::with_defaults();
        settings.bind.is_explicit = false;
        settings
    }
}

impl Settings {
    /// Returns the port that other nodes connect to, unless an announced port overrides it.
    pub fn get_link_port(&self) -> u16 {
        if self.tls_replication && self.tls_port != 0 { self.tls_port } else { self.port }
    }

    /// Returns the port that identifies the process: `port`, or `tls-port` if `port` is 0.
    pub fn get_main_port(&self) -> u16 {
        if self.port != 0 { self.port } else { self.tls_port }
    }

    /// Returns `databases`, or `cluster-databases` in cluster mode.
    pub fn get_database_count(&self) -> usize {
        if self.cluster_enabled { self.cluster_databases } else { self.databases }
    }

    /// Returns `replica-priority`, or 0 for an asynchronous replica and for a cluster node with
    /// `cluster-replica-no-failover yes`.
    pub fn get_replica_priority(&self) -> u32 {
        let is_excluded = self.cluster_enabled && self.cluster_replica_no_failover == NoFailover::Yes;
        if is_excluded || self.replica_asynchronous || self.replica_delay > 0 {
            0
        } else {
            self.replica_priority
        }
    }

    /// Returns the port that the cluster bus listens on, or `None` if the default would exceed 65535.
    pub fn get_bus_port(&self) -> Option<u16> {
        let client_port =
            if self.tls_cluster && self.tls_port != 0 { self.tls_port } else { self.get_main_port() };
        if self.cluster_port != 0 {
            Some(self.cluster_port)
        } else {
            client_port.checked_add(BUS_PORT_OFFSET)
        }
    }

    /// Returns `cluster-node-timeout`, limited to the range from 100 ms to a day.
    pub fn get_node_timeout(&self) -> Duration {
        Duration::from_millis(self.cluster_node_timeout.clamp(100, 86_400_000))
    }

    /// Whether the value of the setting `name` would take a cluster node's role out of its shard's control.
    pub(crate) fn conflicts_with_cluster_mode(&self, name: &str) -> bool {
        self.cluster_enabled
            && match name {
                "replicaof" => self.replicaof.is_some(),
                "failover-group" => !self.failover_group.is_empty(),
                "lossless-failover" => !self.lossless_failover,
                "replica-asynchronous" => self.replica_asynchronous,
                "replica-delay" => self.replica_delay > 0,
                _ => false,
            }
    }

    /// Returns the absolute path of `cluster-config-file`.
    pub fn get_cluster_config_path(&self) -> PathBuf {
        self.dir.join(self.cluster_config_file.as_deref().unwrap_or(Path::new("nodes.conf")))
    }

    /// `CONFIG GET`: returns each name or alias that satisfies `matches`, with its value. Names are lower case.
    pub fn get(&self, matches: impl Fn(&str) -> bool) -> Vec<(&'static str, Vec<u8>)> {
        let matching_names = crate::ListedName::iter_with_prefix(b"").filter(|listed| matches(listed.name));
        matching_names.map(|listed| (listed.name, listed.format_value(self).into_owned())).collect()
    }

    /// Yields the names of the settings that `CONFIG GET` reports differently for `other`.
    pub fn list_differences(&self, other: &Self) -> impl Iterator<Item = &'static str> {
        let listed_settings = Self::TABLE.iter().filter(|setting| !setting.has_flag(UNLISTED));
        listed_settings
            .filter(|setting| setting.format_value(self) != setting.format_value(other))
            .map(|setting| setting.name)
    }

    /// `CONFIG SET`: applies all the pairs or none. For a client, call [`Self::check_protected`] first.
    pub fn set(&mut self, pairs: &[(&[u8], &[u8])]) -> Result<(), SetError> {
        let mut updated = self.clone();
        for (index, &(name, value)) in pairs.iter().enumerate() {
            if pairs[..index].iter().any(|(previous_name, _)| previous_name.eq_ignore_ascii_case(name)) {
                return Err(make_rejection(name, DirectiveError::Duplicate));
            }
            let args = [value.to_vec()];
            let outcome = match (find_setting(Self::TABLE, name), unused::find_directive(name)) {
                (Some(setting), _) if setting.has_flag(MUTABLE) => setting.apply(&mut updated, &args),
                (None, Some(setting)) => {
                    updated.unused.set(setting, &args).and_then(|()| Ok(updated.unused.check(setting)?))
                }
                // The name may be part of an unquoted password.
                (None, None)
                    if pairs[..index].iter().any(|(previous_name, _)| Self::is_secret(previous_name)) =>
                {
                    return Err(SetError::Unknown("***".into()));
                }
                (None, None) => return Err(SetError::Unknown(to_text(name).into_owned())),
                _ => return Err(make_rejection(name, DirectiveError::Immutable)),
            };
            outcome.map_err(|reason| make_rejection(&name.to_ascii_lowercase(), reason))?;
        }
        let group_settings = ["lossless-failover", "replica-asynchronous", "replica-delay"];
        if let Some(name) = group_settings.iter().find(|name| updated.conflicts_with_cluster_mode(name)) {
            return Err(make_rejection(name.as_bytes(), ValueError::ClusterMode.into()));
        }
        *self = updated;
        Ok(())
    }

    /// Rejects a `CONFIG SET` of `dir` or `dbfilename` that `enable-protected-configs` does not allow.
    pub fn check_protected(&self, pairs: &[(&[u8], &[u8])], is_local_client: bool) -> Result<(), SetError> {
        let protected_pair = pairs.iter().find(|(name, _)| {
            find_setting(Self::TABLE, name).is_some_and(|setting| setting.has_flag(PROTECTED))
        });
        match protected_pair {
            Some((name, _)) if !self.enable_protected_configs.allows(is_local_client) => {
                Err(make_rejection(name, DirectiveError::Protected))
            }
            _ => Ok(()),
        }
    }

    /// Whether `name` is a setting or a directive without effect.
    pub fn is_known(name: &[u8]) -> bool {
        find_setting(Self::TABLE, name).is_some() || unused::find_directive(name).is_some()
    }

    /// Whether the value of this directive must be hidden in logs, `MONITOR` and `SLOWLOG`.
    pub fn is_secret(name: &[u8]) -> bool {
        find_setting(Self::TABLE, name).is_some_and(|setting| setting.has_flag(SECRET))
            || name.eq_ignore_ascii_case(b"tls-alt-key-file-pass")
    }
}

fn make_rejection(name: &[u8], reason: DirectiveError) -> SetError {
    SetError::Rejected { name: to_text(name).into_owned(), reason }
}

/// Returns the canonical name of a directive, or `name` in lower case if it is unknown.
pub(crate) fn resolve_name(name: &[u8]) -> String {
    let canonical_name = find_setting(Settings::TABLE, name)
        .map(|setting| setting.name)
        .or_else(|| Some(unused::find_directive(name)?.name));
    canonical_name.map_or_else(|| to_text(name).to_lowercase(), String::from)
}

/// Returns the argument form of a directive. An unknown directive takes a list.
pub(crate) fn get_argument_form(name: &str) -> ArgumentForm {
    let form = find_setting(Settings::TABLE, name.as_bytes()).map(|setting| setting.form);
    form.or_else(|| unused::find_directive(name.as_bytes()).map(|_| ArgumentForm::Token))
        .unwrap_or(ArgumentForm::List)
}
