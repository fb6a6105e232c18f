//! Child processes. As PID 1, a daemon inherits every orphan in its PID namespace and must reap it.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{WaitOptions, wait};

const REAP_INTERVAL: Duration = Duration::from_millis(100);

/// By pid, each [`ChildProcess`], with its exit status if the reaper has collected that.
static EXIT_STATUSES: Mutex<BTreeMap<u32, Option<ExitStatus>>> = Mutex::new(BTreeMap::new());

/// A child whose exit status the reaper keeps for it. A daemon must start every process through this type.
pub struct ChildProcess(Child);

impl ChildProcess {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut statuses = EXIT_STATUSES.lock();
        let child = command.spawn()?;
        statuses.insert(child.id(), None);
        Ok(Self(child))
    }

    /// The child's pid.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Returns the child's exit status, if it has exited. It does not block.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        let statuses = EXIT_STATUSES.lock();
        statuses
            .get(&self.id())
            .copied()
            .flatten()
            .map_or_else(|| self.0.try_wait(), |status| Ok(Some(status)))
    }

    /// Does nothing once the child is reaped, since its pid may have been reused.
    pub fn kill(&mut self) -> io::Result<()> {
        let statuses = EXIT_STATUSES.lock();
        if matches!(statuses.get(&self.id()), Some(Some(_))) { Ok(()) } else { self.0.kill() }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        EXIT_STATUSES.lock().remove(&self.id());
    }
}

/// Starts a thread that reaps orphans, if this process is PID 1.
pub(crate) fn start_reaper() -> io::Result<()> {
    if std::process::id() == 1 {
        std::thread::Builder::new().name("reaper".into()).spawn(|| {
            loop {
                reap_children();
                std::thread::sleep(REAP_INTERVAL);
            }
        })?;
    }
    Ok(())
}

fn reap_children() {
    let mut statuses = EXIT_STATUSES.lock();
    while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
        if let Some(saved_status) = statuses.get_mut(&pid.as_raw_pid().cast_unsigned()) {
            saved_status.get_or_insert(ExitStatus::from_raw(status.as_raw()));
        }
    }
}
