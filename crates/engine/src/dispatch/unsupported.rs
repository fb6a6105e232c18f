//! The data types of Redis, Valkey and their modules that kvd does not have, by the names of their commands.

/// A data type that kvd does not have.
#[derive(Debug, PartialEq, Eq)]
pub struct UnsupportedFeature {
    /// The name for messages, such as `vector sets`.
    pub name: &'static str,
    /// Its commands, in lower case. An entry that ends with a dot is the prefix of a module's commands.
    pub commands: &'static [&'static str],
}

/// Every data type whose commands are refused by name.
#[rustfmt::skip]
pub const UNSUPPORTED_FEATURES: &[UnsupportedFeature] = &[
    UnsupportedFeature { name: "arrays", commands: &[
        "arcount", "ardel", "ardelrange", "arget", "argetrange", "argrep", "arinfo", "arinsert", "arlastitems",
        "arlen", "armget", "armset", "arnext", "arop", "arring", "arscan", "arseek", "arset",
    ] },
    UnsupportedFeature { name: "vector sets", commands: &[
        "vadd", "vcard", "vdim", "vemb", "vgetattr", "vinfo", "vismember", "vlinks", "vrandmember", "vrange",
        "vrem", "vsetattr", "vsim",
    ] },
    UnsupportedFeature { name: "path hashes", commands: &[
        "phdel", "phget", "phgetall", "phmget", "phmset", "phpathcount", "phpathdel", "phpathexists",
        "phpathscan", "phprefixes", "phscan", "phset",
    ] },
    UnsupportedFeature { name: "JSON", commands: &["json."] },
    UnsupportedFeature { name: "search", commands: &["ft.", "_ft.", "search."] },
    UnsupportedFeature { name: "time series", commands: &["ts.", "timeseries."] },
    UnsupportedFeature { name: "probabilistic types other than Bloom filters", commands: &["cf.", "cms.", "tdigest.", "topk."] },
];

/// Returns the data type that the command `command_name` belongs to, if kvd lacks it. Case is ignored.
pub fn find_unsupported_feature(command_name: &[u8]) -> Option<&'static UnsupportedFeature> {
    let matches_entry = |entry: &&str| {
        let compared_len = if entry.ends_with('.') { entry.len() } else { command_name.len() };
        command_name.get(..compared_len).is_some_and(|name| name.eq_ignore_ascii_case(entry.as_bytes()))
    };
    UNSUPPORTED_FEATURES.iter().find(|feature| feature.commands.iter().any(matches_entry))
}
