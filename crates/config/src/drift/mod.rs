//! Drift: the differences between a master and a replica that would matter if the replica were promoted.

#[cfg(test)]
mod tests;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

pub use self::users::UserDefinition;
use crate::directive::format_line;
use crate::{Endpoint, Settings, to_text};

/// The prefix of the fields of a master's `INFO` that each hold a [`ReplicaDrift`].
const INFO_FIELD_PREFIX: &str = "replica_drift";
const MAX_LISTED_DIFFERENCES: usize = 6;
const PRIORITY: &str = "replica-priority";
/// A limit counts as reached at this percentage, since the two servers' usage is not exactly the same.
const FULL_PERCENTAGE: u128 = 90;

/// The settings that change what clients see or what is durable, and how much a difference matters.
#[rustfmt::skip]
const COMPARED_SETTINGS: &[(&str, Comparison)] = {
    use {Comparison::*, DriftSeverity::*};
    &[
        ("maxmemory", Limit(Problem)), ("maxmemory-policy", Equal(Problem)), ("maxclients", Limit(Warning)),
        ("databases", Limit(Problem)), ("proto-max-bulk-len", Limit(Problem)),
        ("client-query-buffer-limit", Limit(Problem)), ("min-replicas-to-write", Equal(Problem)),
        ("notify-keyspace-events", Equal(Problem)), ("appendonly", Equal(Warning)), ("appendfsync", Equal(Warning)),
        ("save", Equal(Warning)), ("aof-retention", Equal(Warning)), ("stop-writes-on-bgsave-error", Equal(Warning)),
        ("min-replicas-max-lag", Equal(Warning)), ("maxmemory-clients", Equal(Warning)), ("timeout", Equal(Warning)),
        ("client-output-buffer-limit", Equal(Warning)), ("protected-mode", Equal(Warning)),
        ("tls-auth-clients", Equal(Warning)), ("tls-auth-clients-user", Equal(Warning)),
        ("lossless-failover", Equal(Warning)), ("sync-timeout", Equal(Warning)), ("sync-read-lease", Equal(Warning)),
        ("sync-max-members", Equal(Warning)), ("sync-min-members", Equal(Warning)),
    ]
};

#[derive(Clone, Copy)]
enum Comparison {
    Equal(DriftSeverity),
    /// 0 is no limit. The severity applies if the replica's limit is lower. A higher one is a warning.
    Limit(DriftSeverity),
}

/// How much a difference matters, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriftSeverity {
    /// Nothing differs.
    None,
    /// It may be intended.
    Warning,
    /// Clients would notice it after a failover.
    Problem,
    /// The replica would refuse the master's present load or users, so a switchover to it is refused.
    Blocker,
}

impl DriftSeverity {
    const ALL: [Self; 4] = [Self::None, Self::Warning, Self::Problem, Self::Blocker];

    fn name(self) -> &'static str {
        ["none", "warning", "problem", "blocker"][self as usize]
    }
}

/// What a master serves now.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// The memory that counts towards `maxmemory`.
    pub used_bytes: u64,
    /// The number of connected clients.
    pub client_count: u64,
    /// The number of connected replicas.
    pub replica_count: u64,
}

impl Load {
    /// Reads the text of `INFO`.
    pub fn from_info(info: &str) -> Self {
        let get_number =
            |name| find_field(info, name).and_then(|value| value.parse::<u64>().ok()).unwrap_or(0);
        Self {
            used_bytes: get_number("used_memory").saturating_sub(get_number("mem_not_counted_for_evict")),
            client_count: get_number("connected_clients"),
            replica_count: get_number("connected_slaves"),
        }
    }
}

fn find_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// The settings and users of one server, as far as they are known. It holds password hashes.
#[derive(Clone, Default, PartialEq)]
pub struct ServerProfile {
    /// The values by canonical name, as `CONFIG GET` returns them.
    pub settings: BTreeMap<String, String>,
    /// The enabled users, with the selectors of their roles. It is `None` if they are unknown.
    pub users: Option<BTreeMap<Vec<u8>, UserDefinition>>,
}

impl ServerProfile {
    /// Creates the profile of a running kvd.
    pub fn new(settings: &Settings, users: BTreeMap<Vec<u8>, UserDefinition>) -> Self {
        let pairs = settings.get(|name| COMPARED_SETTINGS.iter().any(|(compared, _)| name == *compared));
        let mut values =
            BTreeMap::from_iter(pairs.iter().map(|(name, value)| (name.to_string(), to_text(value).into())));
        values.insert("databases".into(), settings.get_database_count().to_string());
        values.insert(PRIORITY.into(), settings.get_replica_priority().to_string());
        Self { settings: values, users: Some(users) }
    }

    /// Reads the few settings that the `INFO` of Redis, Valkey and every kvd has.
    pub fn from_info(info: &str) -> Self {
        let fields = [
            ("maxmemory", "maxmemory"),
            ("maxmemory_policy", "maxmemory-policy"),
            ("maxclients", "maxclients"),
            ("slave_priority", PRIORITY),
        ];
        let values = fields
            .iter()
            .filter_map(|(field, name)| Some((name.to_string(), find_field(info, field)?.into())));
        Self { settings: values.collect(), users: None }
    }

    /// Returns the form in which a replica sends it to its master. The users are omitted if they would take
    /// more than `max_len` bytes.
    pub fn encode(&self, max_len: usize) -> String {
        let mut text = String::from("format 1\n");
        for (name, value) in &self.settings {
            text += &(format_line(&["setting".into(), name.as_str().into(), value.as_str().into()]) + "\n");
        }
        let format_user = |(name, user): (&Vec<u8>, &UserDefinition)| {
            format_line(&[vec!["user".into(), name.clone()], user.format_rules()].concat()) + "\n"
        };
        let users = self.users.as_ref().map(|users| String::from_iter(users.iter().map(format_user)));
        text.extend(users.filter(|users| users.len() <= max_len).map(|users| format!("users\n{users}")));
        text
    }

    /// Reverses [`Self::encode`]. Lines of an unknown kind are skipped, so that a later release can add some.
    pub fn decode(text: &[u8]) -> Option<Self> {
        let mut profile = Self::default();
        for line in text.strip_prefix(b"format 1\n")?.split(|&byte| byte == b'\n') {
            match &kvd_resp::split_args(line).ok()?[..] {
                [kind, name, value] if kind == b"setting" => {
                    profile.settings.insert(to_text(name).into(), to_text(value).into());
                }
                [kind] if kind == b"users" => profile.users = Some(BTreeMap::new()),
                [kind, name, rules @ ..] if kind == b"user" => {
                    profile.users.as_mut()?.insert(name.clone(), UserDefinition::parse(rules));
                }
                _ => {}
            }
        }
        Some(profile)
    }

    fn get_number(&self, name: &str) -> Option<u64> {
        self.settings.get(name)?.parse().ok()
    }

    /// Returns `replica-priority`.
    pub fn get_priority(&self) -> Option<u64> {
        self.get_number(PRIORITY)
    }

    /// Returns why this server could not serve `load`, as far as the setting `name` is the cause.
    pub fn find_overload(&self, name: &str, load: Load) -> Option<String> {
        let is_full = |limit_name, usage: u64| {
            let limit = self.get_number(limit_name).filter(|&limit| limit > 0);
            limit.is_some_and(|limit| u128::from(usage) * 100 >= u128::from(limit) * FULL_PERCENTAGE)
        };
        let Load { used_bytes, client_count, replica_count } = load;
        match name {
            "maxmemory-policy" if self.settings.get(name)? != "noeviction" => None,
            "maxmemory" | "maxmemory-policy" if is_full("maxmemory", used_bytes) => {
                Some(format!("{used_bytes} bytes are in use"))
            }
            "maxclients" if is_full(name, client_count) => {
                Some(format!("{client_count} clients are connected"))
            }
            "min-replicas-to-write" if self.get_number(name)? > replica_count => {
                Some(format!("{replica_count} replicas are connected"))
            }
            _ => None,
        }
    }

    fn compare_setting(
        &self,
        master: &Self,
        load: Load,
        name: &str,
        comparison: Comparison,
    ) -> Option<Difference> {
        let (value, master_value) = (self.settings.get(name)?, master.settings.get(name)?);
        if value == master_value {
            return None;
        }
        let get_limit =
            |profile: &Self| profile.get_number(name).filter(|&limit| limit > 0).unwrap_or(u64::MAX);
        let (severity, overload) = match comparison {
            Comparison::Limit(_) if get_limit(self) > get_limit(master) => (DriftSeverity::Warning, None),
            Comparison::Limit(severity) | Comparison::Equal(severity) => {
                (severity, self.find_overload(name, load))
            }
        };
        let text = format!("{name} is {value:?}, not {master_value:?}");
        Some(overload.map_or((severity, text.clone()), |overload| {
            (DriftSeverity::Blocker, format!("{text}, and {overload}"))
        }))
    }

    fn compare_users(&self, master: &Self) -> Vec<Difference> {
        use DriftSeverity::{Blocker, Problem};
        let Some((users, master_users)) = self.users.as_ref().zip(master.users.as_ref()) else {
            return Vec::new();
        };
        let compare_user = |name: &Vec<u8>| {
            let (severity, predicate) = match (users.get(name), master_users.get(name)) {
                (user, master_user) if user == master_user => return None,
                (None, _) => (Blocker, "is missing or disabled"),
                (_, None) => (Problem, "is not enabled on the master"),
                (Some(user), Some(master_user)) if !user.accepts_logins_of(master_user) => {
                    (Blocker, "lacks a password")
                }
                (Some(user), Some(master_user)) if !user.has_permissions_of(master_user) => {
                    (Blocker, "may lack a permission")
                }
                (Some(user), Some(master_user)) if !master_user.accepts_logins_of(user) => {
                    (Problem, "accepts another password")
                }
                _ => (Problem, "has other permissions"),
            };
            Some((severity, format!("user {} {predicate}", name.escape_ascii())))
        };
        BTreeSet::from_iter(users.keys().chain(master_users.keys()))
            .into_iter()
            .filter_map(compare_user)
            .collect()
    }

    /// Compares this replica with its `master`, which serves `load`.
    pub fn compute_drift(&self, master: &Self, load: Load) -> Drift {
        let mut differences = self.compare_users(master);
        if self.get_priority() == Some(0) {
            // It is never promoted, so it may be sized for another job. Its readers still log in.
            differences.iter_mut().for_each(|(severity, _)| *severity = DriftSeverity::Warning);
        } else {
            let settings = COMPARED_SETTINGS.iter();
            differences.extend(
                settings
                    .filter_map(|&(name, comparison)| self.compare_setting(master, load, name, comparison)),
            );
        }
        differences.sort_by_key(|(severity, _)| std::cmp::Reverse(*severity));
        let mut texts =
            Vec::from_iter(differences.iter().take(MAX_LISTED_DIFFERENCES).map(|(_, text)| text.clone()));
        let omitted_count = differences.len() - texts.len();
        texts.extend((omitted_count > 0).then(|| format!("and {omitted_count} more")));
        let severity = differences.first().map_or(DriftSeverity::None, |(severity, _)| *severity);
        Drift { severity, description: texts.join("; ") }
    }
}

type Difference = (DriftSeverity, String);

/// How a replica differs from its master. It has no secrets.
#[derive(Clone, Debug, PartialEq)]
pub struct Drift {
    /// That of the most severe difference.
    pub severity: DriftSeverity,
    /// The differences, most severe first.
    pub description: String,
}

impl Drift {
    /// Returns the drift of the replica with `replica_info` that `master_info` reports. If it reports none, as
    /// with Redis, Valkey and kvd 0.1.0, the two texts are compared.
    pub fn from_infos(master_info: &str, replica_info: &str) -> Self {
        let run_id = find_field(replica_info, "run_id");
        let replica = ServerProfile::from_info(replica_info);
        let reported = ReplicaDrift::parse_info(master_info).find(|entry| Some(&*entry.run_id) == run_id);
        let mut drift = reported.map_or_else(
            || replica.compute_drift(&ServerProfile::from_info(master_info), Load::from_info(master_info)),
            |entry| entry.drift,
        );
        if replica.get_priority() == Some(0) {
            drift.severity = drift.severity.min(DriftSeverity::Warning);
        }
        drift
    }

    /// Returns the reason for refusing a switchover to the replica `target`, if there is one.
    pub fn format_refusal(&self, target: impl fmt::Display) -> Option<String> {
        (self.severity == DriftSeverity::Blocker).then(|| {
            format!(
                "{target} would refuse the master's load or users: {}. Align it with `config sync`, or override \
                 this check with IGNORE-DRIFT or --ignore-drift",
                self.description
            )
        })
    }
}

/// One field of a master's `INFO`. `Display` writes its value.
pub struct ReplicaDrift {
    /// The address that the replica announces.
    pub address: Endpoint,
    /// The run id of the replica.
    pub run_id: String,
    /// How it differs from the master.
    pub drift: Drift,
}

impl ReplicaDrift {
    /// Returns the name of the field with this `index`.
    pub fn format_field_name(index: usize) -> String {
        format!("{INFO_FIELD_PREFIX}{index}")
    }

    fn parse_info(info: &str) -> impl Iterator<Item = Self> {
        info.lines().filter_map(|line| {
            let mut parts = line.strip_prefix(INFO_FIELD_PREFIX)?.split_once(':')?.1.splitn(4, ',');
            let mut take_value = || Some(parts.next()?.split_once('=')?.1);
            let (address, run_id, severity) =
                (take_value()?.parse().ok()?, take_value()?.into(), take_value()?);
            let severity = DriftSeverity::ALL.into_iter().find(|candidate| candidate.name() == severity)?;
            Some(Self {
                address,
                run_id,
                drift: Drift { severity, description: take_value()?.replace('|', ",") },
            })
        })
    }
}

impl fmt::Display for ReplicaDrift {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Client libraries split a field at each comma and equals sign.
        let description = self.drift.description.replace(',', "|").replace('=', "\\x3d");
        let Self { address, run_id, drift } = self;
        write!(
            f,
            "addr={address},run_id={run_id},severity={},differences={description}",
            drift.severity.name()
        )
    }
}
