//! Which RDB versions a replica loads, according to its handshake.

use kvd_engine::Engine;
use kvd_storage::rdb::Version;

use super::{ReplicaPhase, Replication};

/// What a kvd replica sends as `REPLCONF version`. A Valkey master chooses its RDB version by it, and closes the
/// link if that cannot hold the data. With its newest, the replica can report which type it lacks.
pub const CLAIMED_VALKEY_VERSION: &str = "9.2.0";

/// The software of a replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplicaFormat {
    Kvd,
    /// kvd 0.1.0.
    FirstKvdRelease,
    /// With its major and minor version.
    Valkey(u32, u32),
    /// Redis, Valkey 7.2 and backup tools announce no version.
    Unknown,
}

/// The data needs a later RDB version than the replica loads.
#[derive(Debug, thiserror::Error)]
#[error("{software} cannot hold {} (RDB version {version})", version.describe_data())]
pub struct IncompatibleReplica {
    software: String,
    version: Version,
}

impl ReplicaFormat {
    pub fn from_handshake(valkey_version: Option<(u32, u32)>, is_kvd: bool) -> Self {
        match valkey_version {
            Some((9, 0)) if is_kvd => Self::FirstKvdRelease,
            _ if is_kvd => Self::Kvd,
            Some((major, minor)) => Self::Valkey(major, minor),
            None => Self::Unknown,
        }
    }

    /// Fails if the replica is known not to hold data that needs `version`.
    pub fn check_version(self, version: Version) -> Result<(), IncompatibleReplica> {
        let software = match self {
            Self::FirstKvdRelease if version > Version::FIELD_TTLS => "kvd 0.1.0".into(),
            Self::Valkey(9.., _) if version <= Version::FIELD_TTLS => return Ok(()),
            Self::Valkey(major, minor) if version > Version::PORTABLE => format!("Valkey {major}.{minor}"),
            _ => return Ok(()),
        };
        Err(IncompatibleReplica { software, version })
    }

    /// Returns the version of the replica's snapshot, for data that needs `version`.
    pub fn select_version(self, version: Version) -> Result<Version, IncompatibleReplica> {
        match self {
            // After a refusal, Valkey would request another snapshot every second.
            Self::Valkey(..) => self
                .check_version(version)
                .map(|()| if version == Version::FIELD_TTLS { Version::VALKEY } else { version }),
            // kvd halts at a version that it cannot load, so that it is not promoted.
            _ => Ok(version),
        }
    }
}

impl Replication {
    /// Logs an error, once for each link, for the replicas that follow the stream but cannot hold the data.
    pub(super) fn report_incompatible_replicas(&self, engine: &Engine) {
        let mut version = None;
        for replica in self.state.lock().replicas.values_mut() {
            if replica.phase != ReplicaPhase::Online || replica.is_reported_incompatible {
                continue;
            }
            let version = *version.get_or_insert_with(|| engine.db().keyspace().find_rdb_version());
            if let Err(cause) = replica.format.check_version(version) {
                replica.is_reported_incompatible = true;
                tracing::error!(
                    "replica {} lacks some of this server's data: {cause}",
                    replica.get_endpoint()
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handshake_decides_the_versions_that_a_replica_holds() {
        for (announced_version, is_kvd, expected_max_version) in [
            (CLAIMED_VALKEY_VERSION, true, 17),
            ("9.0.0", true, 12),
            ("9.0.0", false, 12),
            ("10.1.0-rc1", false, 12),
            ("8.1.4", false, 11),
            ("unstable", false, 17),
        ] {
            let format = ReplicaFormat::from_handshake(
                kvd_engine::parse_release(announced_version.as_bytes()),
                is_kvd,
            );
            let max_version = (11..=17).rfind(|&number| format.check_version(Version(number)).is_ok());
            assert_eq!(max_version, Some(expected_max_version), "{format:?}");
        }
    }
}
