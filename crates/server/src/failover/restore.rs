//! Detects a backup that was put in a group member's `dir`, before the group can overwrite it.
//!
//! Each save updates the state file's modification time, so a newer snapshot was not written by this server.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use kvd_config::{Endpoint, Settings};
use kvd_net::Client;
use kvd_runtime::StartError;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;
use tokio::task::JoinSet;

use super::persistent_state::GroupStateFile;
use crate::Server;

const PING_TIMEOUT: Duration = Duration::from_secs(2);

fn is_snapshot_restored(snapshot_path: &Path, settings: &Settings) -> bool {
    let Some(snapshot) = fs::metadata(snapshot_path).ok().filter(|metadata| metadata.is_file()) else {
        return false;
    };
    // The ctime also shows `mv` and `cp -p`. Without an AOF, a snapshot is the usual way to start, and a
    // mere `chown` must not stop that.
    let changed_at = match settings.appendonly {
        true => (snapshot.ctime(), snapshot.ctime_nsec()),
        false => (snapshot.mtime(), snapshot.mtime_nsec()),
    };
    fs::metadata(GroupStateFile::get_path(settings))
        .map_or(settings.appendonly, |state| changed_at > (state.mtime(), state.mtime_nsec()))
}

impl Server {
    /// Call it before and after a new snapshot file gets its name.
    pub fn touch_state_file(&self) {
        if let Ok(file) = File::open(GroupStateFile::get_path(&self.daemon.config().settings)) {
            let _ = futimens(&file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW);
        }
    }

    /// For a server that has no AOF to load. Call it before the server listens.
    ///
    /// A restore takes effect only if the group's other servers are stopped, so otherwise this fails.
    pub async fn check_restore(&self, settings: &Settings) -> Result<(), StartError> {
        let snapshot_path = settings.dir.join(&settings.dbfilename);
        if !self.failover.is_in_group() || !is_snapshot_restored(&snapshot_path, settings) {
            return Ok(());
        }
        let snapshot = snapshot_path.display();
        let build_error =
            |reason: String| StartError::new(format_args!("start from the backup {snapshot}"), reason);
        let (group_noun, force_step) = match settings.cluster_enabled {
            true => ("shard", "send it CLUSTER FAILOVER TAKEOVER"),
            false => (
                "protected group",
                "run `kvsentinel failover GROUP --force --to HOST:PORT` with this server's address",
            ),
        };
        if let Some(server) = self.find_running_server(settings).await {
            return Err(build_error(format!(
                "{server} of this server's {group_noun} is running, and the group's data would replace the backup. To \
                 restore it: stop every server of the group, start this one, {force_step}, then start the others. \
                 To rejoin with the group's data instead, move {snapshot} away"
            )));
        }
        let directory = self.preserved.preserve_snapshot_file(settings).map_err(|error| {
            build_error(format!("no copy of it can be kept in {}: {error}", settings.dir.display()))
        })?;
        tracing::warn!(
            "starting from the backup {snapshot}, of which a copy is kept in {}. To make it the group's data, \
             {force_step} before the other servers start",
            directory.display()
        );
        Ok(())
    }

    async fn find_running_server(&self, settings: &Settings) -> Option<Endpoint> {
        let mut addresses = Vec::from_iter(settings.replicaof.clone());
        if let Some(configuration) = self.failover.node_state.lock().node.configuration() {
            addresses.extend(configuration.members().map(|member| member.addr.clone()));
        }
        let pings = JoinSet::from_iter(addresses.into_iter().map(|address| {
            let dialer = self.daemon.create_dialer();
            async move {
                let ping = async {
                    Client::connect(&dialer, &address.host, address.port).await?.call(&["PING"]).await
                };
                let has_replied = matches!(tokio::time::timeout(PING_TIMEOUT, ping).await, Ok(Ok(_)));
                has_replied.then_some(address)
            }
        }));
        pings.join_all().await.into_iter().flatten().next()
    }
}
