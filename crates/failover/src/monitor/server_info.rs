//! Parses a server's reply to `INFO`.

use std::time::Duration;

use crate::{Endpoint, WriteBlocker};

/// The parsed reply to `INFO`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServerInfo {
    /// The id of the server process.
    pub run_id: String,
    /// `None` on a master.
    pub upstream: Option<Upstream>,
    /// The replication offset.
    pub offset: u64,
    /// The replication id of the server's data (`master_replid`).
    pub replication_id: String,
    /// The replication id before the last promotion (`master_replid2`).
    pub previous_replication_id: String,
    /// The addresses of the connected replicas.
    pub replicas: Vec<Endpoint>,
    /// The server is loading its data.
    pub is_loading: bool,
    /// At least one database is not empty.
    pub has_keys: bool,
    /// The server is a kvd, and so can be in a protected group.
    pub supports_protection: bool,
    /// The complete reply.
    pub text: String,
}

/// A replica's relation to its master.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Upstream {
    /// The address of the master.
    pub master: Endpoint,
    /// The state of the replication link.
    pub link_state: UpstreamLinkState,
    /// `replica-priority`: the lowest value is promoted first, and 0 never.
    pub priority: u32,
    /// `replica-announced`: whether `SENTINEL REPLICAS` lists the replica.
    pub is_announced: bool,
}

impl Upstream {
    /// The default of `replica-priority`.
    pub const DEFAULT_PRIORITY: u32 = 100;
}

/// The state of a replica's link to its master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UpstreamLinkState {
    /// The replica is connected and has completed its sync.
    Up,
    /// The link was lost this long ago.
    DownFor(Duration),
    /// The replica has not connected since it started.
    NeverUp,
}

impl ServerInfo {
    /// Returns the value of the field `name`, from any section.
    pub(crate) fn get_field(&self, name: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    /// Returns `None` if `info` lacks the server's role or run id.
    pub fn parse(info: &str) -> Option<ServerInfo> {
        // The other sections are most of the text, and are skipped without being split.
        let parse_section = |title| {
            let lines = info.split_once(title).map_or("", |(_, remainder)| remainder).lines().skip(1);
            lines.map_while(|line| line.split_once(':'))
        };
        let fields: Vec<_> = parse_section("# Replication").collect();
        let get_field = |name| fields.iter().find(|field| field.0 == name).map(|field| field.1);
        let get_number = |name| get_field(name)?.parse::<u64>().ok();

        let upstream = match get_field("role")? {
            "master" => None,
            "slave" => Some(Upstream {
                master: Endpoint::new(get_field("master_host")?, get_field("master_port")?.parse().ok()?),
                link_state: match (
                    get_field("master_link_status")?,
                    get_number("master_link_down_since_seconds"),
                ) {
                    ("up", _) => UpstreamLinkState::Up,
                    (_, Some(seconds)) => UpstreamLinkState::DownFor(Duration::from_secs(seconds)),
                    (_, None) => UpstreamLinkState::NeverUp,
                },
                priority: get_field("slave_priority")
                    .map_or(Ok(Upstream::DEFAULT_PRIORITY), str::parse)
                    .ok()?,
                is_announced: get_field("replica_announced") != Some("0"),
            }),
            _ => return None,
        };
        Some(ServerInfo {
            run_id: parse_section("# Server").find(|field| field.0 == "run_id")?.1.to_owned(),
            upstream,
            offset: get_number("slave_repl_offset").or(get_number("master_repl_offset")).unwrap_or(0),
            replication_id: get_field("master_replid").unwrap_or_default().to_owned(),
            previous_replication_id: get_field("master_replid2").unwrap_or_default().to_owned(),
            replicas: fields.iter().filter_map(|(name, value)| parse_replica_line(name, value)).collect(),
            has_keys: parse_section("# Keyspace").next().is_some(),
            supports_protection: get_field("protection").is_some(),
            is_loading: parse_section("# Persistence").any(|field| field == ("loading", "1")),
            text: info.to_owned(),
        })
    }
}

/// A server that has been evicting for this long without getting below `maxmemory` has no evictable keys.
const EVICTION_TIMEOUT_MS: u64 = 1000;

/// Infers from `INFO` fields why a master rejects writes. This is for Redis and Valkey, which have no control
/// link to report it on.
pub fn infer_write_blocker<'a>(get_field: impl Fn(&str) -> Option<&'a str>) -> Option<WriteBlocker> {
    let get_number = |name| get_field(name)?.parse::<u64>().ok();
    let is_out_of_memory = || {
        let max_bytes = get_number("maxmemory").filter(|&max_bytes| max_bytes > 0)?;
        let used_bytes =
            get_number("used_memory")?.saturating_sub(get_number("mem_not_counted_for_evict").unwrap_or(0));
        let cannot_evict = get_field("maxmemory_policy") == Some("noeviction")
            || get_number("current_eviction_exceeded_time") > Some(EVICTION_TIMEOUT_MS);
        Some(used_bytes > max_bytes && cannot_evict)
    };
    Some(match () {
        () if get_field("loading") == Some("1") => WriteBlocker::Loading,
        () if get_field("aof_last_write_status") == Some("err") => WriteBlocker::AofFailed,
        () if is_out_of_memory() == Some(true) => WriteBlocker::OutOfMemory,
        () if get_number("min_slaves_good_slaves") == Some(0) => WriteBlocker::TooFewReplicas,
        () if get_field("paused_actions").is_some_and(|actions| actions != "none") => WriteBlocker::Paused,
        () => return None,
    })
}

/// Parses `slave0:ip=10.0.0.2,port=6379,...`.
fn parse_replica_line(name: &str, value: &str) -> Option<Endpoint> {
    name.strip_prefix("slave")?.parse::<u32>().ok()?;
    let get_attribute = |prefix| value.split(',').find_map(|attribute| attribute.strip_prefix(prefix));
    Endpoint::parse(get_attribute("ip=")?, get_attribute("port=")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_info(replication: &str) -> Option<ServerInfo> {
        let lines = replication.replace(' ', "\r\n");
        ServerInfo::parse(&format!("# Server\r\nrun_id:r1\r\n\r\n# Replication\r\n{lines}\r\n\r\n# CPU\r\n"))
    }

    #[test]
    fn master_info_omits_replicas_with_port_zero() {
        let info = parse_info(
            "role:master slave0:ip=::1,port=7,state=online slave1:ip=10.0.0.3,port=0,state=online \
             master_replid:new master_replid2:old master_repl_offset:90",
        );
        let expected = ServerInfo {
            run_id: "r1".into(),
            upstream: None,
            offset: 90,
            replication_id: "new".into(),
            previous_replication_id: "old".into(),
            replicas: vec![Endpoint::new("::1", 7)],
            has_keys: false,
            supports_protection: false,
            is_loading: false,
            text: info.clone().unwrap().text,
        };
        assert_eq!(info, Some(expected));
    }

    #[test]
    fn replica_info_distinguishes_lost_link_from_never_connected() {
        let parse_link_state = |state: &str| {
            let text = format!("role:slave master_host:a master_port:1 master_link_status:{state}");
            parse_info(&text).unwrap().upstream.unwrap().link_state
        };
        assert_eq!(parse_link_state("up"), UpstreamLinkState::Up);
        let down_state = UpstreamLinkState::DownFor(Duration::from_secs(8));
        assert_eq!(parse_link_state("down master_link_down_since_seconds:8"), down_state);
        assert_eq!(parse_link_state("down master_link_down_since_seconds:-1"), UpstreamLinkState::NeverUp);
    }

    #[test]
    fn info_without_a_valid_role_is_rejected() {
        assert_eq!(parse_info("role:slave"), None);
        assert_eq!(ServerInfo::parse("# Server\r\nrun_id:r1\r\n\r\n# Sentinel\r\n"), None);
    }
}
