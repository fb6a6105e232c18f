//! The tips of COMMAND INFO, which tell a cluster's client where to send a command and how to merge the replies.

/// Each tip, with the commands that have it.
#[rustfmt::skip]
const TIPS: &[(&str, &[&str])] = &[
    ("request_policy:all_nodes", &[
        "acl|delrole", "acl|deluser", "acl|save", "acl|setrole", "acl|setuser", "client|setinfo", "client|setname",
        "commandlog|get", "commandlog|len", "commandlog|reset", "config|resetstat", "config|rewrite", "config|set",
        "latency|doctor", "latency|graph", "latency|histogram", "latency|history", "latency|latest", "latency|reset",
        "script|flush", "script|load", "slowlog|get", "slowlog|len", "slowlog|reset",
    ]),
    ("request_policy:all_shards", &[
        "cluster|slot-stats", "dbsize", "flushall", "flushdb", "function|delete", "function|flush", "function|kill",
        "function|load", "function|restore", "function|stats", "himport|discard", "himport|discardall",
        "himport|prepare", "info", "keys", "memory|doctor", "memory|malloc-stats", "memory|purge", "memory|stats",
        "ping", "randomkey", "script|exists", "script|kill", "wait", "waitaof",
    ]),
    ("request_policy:multi_shard", &["del", "exists", "mget", "mset", "msetex", "touch", "unlink"]),
    ("request_policy:special", &[
        "bless|scan", "clusterscan", "hotkeys|get", "hotkeys|reset", "hotkeys|start", "hotkeys|stop", "scan",
    ]),
    ("response_policy:all_succeeded", &[
        "acl|delrole", "acl|deluser", "acl|save", "acl|setrole", "acl|setuser", "client|setinfo", "client|setname",
        "commandlog|reset", "config|resetstat", "config|rewrite", "config|set", "flushall", "flushdb",
        "function|delete", "function|flush", "function|load", "function|restore", "memory|purge", "mset", "msetex",
        "ping", "script|flush", "script|load", "slowlog|reset",
    ]),
    ("response_policy:one_succeeded", &["function|kill", "script|kill"]),
    ("response_policy:agg_sum", &[
        "commandlog|len", "dbsize", "del", "exists", "latency|reset", "slowlog|len", "touch", "unlink",
    ]),
    ("response_policy:agg_min", &["wait", "waitaof"]),
    ("response_policy:agg_logical_and", &["script|exists"]),
    ("response_policy:special", &[
        "bless|scan", "clusterscan", "function|stats", "hotkeys|get", "info", "latency|doctor", "latency|graph",
        "latency|histogram", "latency|history", "latency|latest", "memory|doctor", "memory|malloc-stats", "memory|stats",
        "randomkey", "scan",
    ]),
    ("nondeterministic_output", &[
        "bless|scan", "client|info", "client|list", "cluster|bumpepoch", "cluster|count-failure-reports",
        "cluster|getkeysinslot", "cluster|info", "cluster|links", "cluster|myshardid", "cluster|nodes",
        "cluster|replicas", "cluster|shards", "cluster|slaves", "cluster|slot-stats", "cluster|slots", "clusterscan",
        "commandlog|get", "commandlog|len", "dump", "function|stats", "hrandfield", "hscan", "info", "lastsave",
        "latency|doctor", "latency|graph", "latency|histogram", "latency|history", "latency|latest", "memory|doctor",
        "memory|malloc-stats", "memory|stats", "migrate", "object|encoding", "object|freq", "object|idletime",
        "object|refcount", "pttl", "randomkey", "scan", "slowlog|get", "slowlog|len", "spop", "spttl", "srandmember",
        "sscan", "sttl", "time", "ttl", "xadd", "xautoclaim", "xclaim", "xinfo|consumers", "xpending", "xtrim",
        "zrandmember", "zscan",
    ]),
    ("nondeterministic_output_order", &[
        "command", "command|docs", "command|info", "command|list", "function|list", "hgetall", "hkeys", "hvals", "keys",
        "module|list", "sdiff", "sinter", "smembers", "sunion",
    ]),
];

pub(super) fn list_tips(full_name: &str) -> Vec<&'static str> {
    TIPS.iter().filter(|(_, names)| names.contains(&full_name)).map(|&(tip, _)| tip).collect()
}
