//! Which replicas are declared asynchronous or delayed.
//!
//! A replica reports that in its INFO. The last report is stored beside the state file, so that a sentinel that
//! restarts while the replica is absent still knows it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvd_failover::{GroupStatus, ServerInfo, ServerStatus};
use kvd_storage::state_file::{StateFile, StateFormat};
use serde::{Deserialize, Serialize};

use crate::shared_state::Sentinel;

const FORMAT: StateFormat = StateFormat { version: 1, has_trailing_newline: true };
const UPDATE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ReplicaMode {
    Asynchronous,
    Delayed,
}

impl ReplicaMode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Asynchronous => "asynchronous",
            Self::Delayed => "delayed",
        }
    }
}

/// The last known mode of each declared replica, by group and address.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaModes(BTreeMap<String, BTreeMap<String, ReplicaMode>>);

pub(crate) fn find_info_field<'a>(info: &'a ServerInfo, name: &str) -> Option<&'a str> {
    info.text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// Reads the mode in the master's line about `replica`.
fn find_attached_mode(group: &GroupStatus, replica: &ServerStatus) -> Option<ReplicaMode> {
    let address = format!(":ip={},port={},", replica.link.addr.host, replica.link.addr.port);
    let line = group.master.info?.text.lines().find(|line| line.contains(&address))?;
    let (_, name) = line.rsplit_once(",mode=")?;
    [ReplicaMode::Asynchronous, ReplicaMode::Delayed].into_iter().find(|mode| mode.as_str() == name)
}

impl ReplicaModes {
    /// Returns `None` for an ordinary replica.
    pub fn get_mode(&self, group: &GroupStatus, replica: &ServerStatus) -> Option<ReplicaMode> {
        let Some(info) = replica.info else {
            let get_stored_mode = || self.0.get(group.name)?.get(&replica.link.addr.to_string()).copied();
            return find_attached_mode(group, replica).or_else(get_stored_mode);
        };
        find_info_field(info, "replica_asynchronous")?;
        let is_delayed = find_info_field(info, "replica_delay_paused").is_some();
        Some(if is_delayed { ReplicaMode::Delayed } else { ReplicaMode::Asynchronous })
    }

    fn collect_current<'a>(&self, groups: impl Iterator<Item = GroupStatus<'a>>) -> Self {
        let mut current = Self::default();
        for group in groups {
            for replica in &group.replicas {
                if let Some(mode) = self.get_mode(&group, replica) {
                    current
                        .0
                        .entry(group.name.into())
                        .or_default()
                        .insert(replica.link.addr.to_string(), mode);
                }
            }
        }
        current
    }
}

/// Loads the stored modes, and then keeps them up to date in the background.
pub(crate) fn start_tracking(sentinel: &Arc<Sentinel>, state_file_path: &Path) {
    let path = state_file_path.with_extension("replicas");
    let file = StateFile::<ReplicaModes>::new(path.clone(), FORMAT);
    // The replicas report their modes again, so the sentinel starts without the file.
    let stored_modes =
        file.read().inspect_err(|error| tracing::warn!("ignoring {}: {error}", file.path().display()));
    let mut stored_modes = stored_modes.ok().flatten().unwrap_or_default();
    sentinel.lock().0.replica_modes = stored_modes.clone();
    let sentinel = sentinel.clone();
    tokio::spawn(async move {
        let mut has_failed = false;
        loop {
            tokio::time::sleep(UPDATE_PERIOD).await;
            let modes = {
                let (mut core, now) = sentinel.lock();
                let modes = core.replica_modes.collect_current(core.monitor.iter_group_statuses(now));
                core.replica_modes.clone_from(&modes);
                modes
            };
            if modes == stored_modes {
                continue;
            }
            let writer = StateFile::new(path.clone(), FORMAT);
            match tokio::task::spawn_blocking(move || writer.write(&modes).map(|()| modes)).await {
                Ok(Ok(modes)) => (stored_modes, has_failed) = (modes, false),
                Ok(Err(error)) if !std::mem::replace(&mut has_failed, true) => {
                    tracing::warn!("cannot write {}: {error}", path.display())
                }
                _ => {}
            }
        }
    });
}
