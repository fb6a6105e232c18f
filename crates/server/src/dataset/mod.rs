//! `DATASET`: what the backup tools need from a server, beyond a snapshot.

mod follow;
mod replace;
mod reports;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use kvd_config::Settings;
use kvd_engine::{Command, DaemonCommand, Info};

use crate::Server;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[Command::container("dataset", &[
    Command::daemon("follow", 4, follow::follow).admin().no_script().no_multi()
        .doc("replicationid offset", "Turns this connection into an archiver's link, which receives committed writes."),
    Command::daemon("replace", -2, replace::replace).admin().no_script().no_multi()
        .doc("[slots]", "Turns this connection into a restore's link, whose snapshot replaces all data."),
    Command::daemon("report", -4, reports::report).admin().no_script().no_multi().allow_loading_and_stale()
        .doc("name <<BACKUP | ARCHIVE | GAP | EXPECT-BACKUP | EXPECT-ARCHIVE> unix-time | FORGET>", "Records the state of a backup for INFO."),
]).admin().doc("", "Serves the backup and restore tools.")];

pub struct DatasetState {
    reports: reports::Reports,
    is_replacing: AtomicBool,
    archiver_count: AtomicUsize,
}

impl DatasetState {
    pub fn load(settings: &Settings) -> Self {
        Self {
            reports: reports::Reports::load(settings),
            is_replacing: false.into(),
            archiver_count: 0.into(),
        }
    }

    /// An archive covers only the time up to its last frame, so an archiver needs the master's pings too.
    pub fn has_archivers(&self) -> bool {
        self.archiver_count.load(Relaxed) > 0
    }

    pub fn write_info(&self, info: &mut Info) {
        self.reports.write_info(info);
    }
}
