//! Formats the command lines and durations in messages.

use kvd_config::Endpoint;

/// Formats a `kvsentinel` command line, with each argument quoted for a shell.
pub(super) fn format_sentinel_command(args: &[&str]) -> String {
    format!("kvsentinel {}", quote_args(args))
}

/// Formats a `kvd cluster` command line.
pub(crate) fn format_cluster_command(args: &[&str]) -> String {
    format!("kvd cluster {}", quote_args(args))
}

/// Formats a `kvd cli` command line that sends `args` to `server`.
pub(super) fn format_server_command(server: &Endpoint, args: &[&str]) -> String {
    format!(
        "kvd cli {} {}",
        quote_args(&["-h", &server.host, "-p", &server.port.to_string()]),
        quote_args(args)
    )
}

fn quote_args(args: &[&str]) -> String {
    let is_plain = |arg: &str| arg.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
    let quote = |arg: &&str| match is_plain(arg) {
        true => arg.to_string(),
        false => format!("'{}'", arg.replace('\'', r"'\''")),
    };
    Vec::from_iter(args.iter().map(quote)).join(" ")
}

/// Uses milliseconds below 10 s, and larger units above.
pub(super) fn format_duration(millis: u64) -> String {
    match millis / 1000 {
        0..10 => format!("{millis} ms"),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}
