//! The queue of notification and reconfiguration scripts, with Redis Sentinel's rules.
//!
//! A script receives its arguments unchanged: no shell is involved.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use kvd_config::GroupSettings;
use kvd_failover::{Event, MasterSwitch, NodeEvent};
use kvd_runtime::ChildProcess;

const MAX_QUEUED_JOBS: usize = 256;
const MAX_RUNNING_JOBS: usize = 16;
const MAX_RUN_COUNT: u32 = 10;
/// The exit code with which a script requests a retry.
const RETRY_EXIT_CODE: i32 = 1;

/// Whether `event`, which is about a group, runs that group's notification script.
fn is_notification(event: &Event) -> bool {
    use NodeEvent::*;

    let Event::Node(_, event) = event else {
        return matches!(event, Event::VoteForLeader { .. } | Event::SwitchMaster { .. });
    };
    matches!(
        event,
        MonitoringStarted { .. }
            | MonitoringStopped
            | OptionChanged(_)
            | Reset
            | Paused
            | Resumed
            | SdownEntered
            | SdownExited
            | OdownEntered { .. }
            | OdownExited
            | LoginRefused(_)
            | LoginAccepted
            | DiagnosticRaised(_)
            | DiagnosticCleared(_)
            | ElectionStarted
            | ElectedLeader
            | SelectionStarted
            | ReplicaSelected
            | DataLoss(_)
            | BranchDiscarded { .. }
            | Promoted
            | ReconfigurationStarted
            | FailoverAborted(_)
            | FailoverTimedOut
            | FailoverEnded
            | ConfigUpdateReceived
    )
}

pub(crate) struct Job {
    pub program: PathBuf,
    pub args: Vec<String>,
    pub child: Option<ChildProcess>,
    /// When the script started or, while it is queued, the earliest time at which it may start.
    pub start_time: Instant,
    pub run_count: u32,
    is_killed: bool,
}

pub(crate) struct ScriptQueue {
    pub max_runtime: Duration,
    /// The delay before the first retry. It doubles with each further retry.
    pub retry_delay: Duration,
    dir: PathBuf,
    jobs: VecDeque<Job>,
}

impl ScriptQueue {
    pub fn new(dir: PathBuf) -> Self {
        ScriptQueue {
            max_runtime: Duration::from_secs(60),
            retry_delay: Duration::from_secs(30),
            dir,
            jobs: VecDeque::new(),
        }
    }

    pub fn jobs(&self) -> &VecDeque<Job> {
        &self.jobs
    }

    pub fn count_running(&self) -> usize {
        self.jobs.iter().filter(|job| job.child.is_some()).count()
    }

    pub fn queue_notification(&mut self, group: &GroupSettings, event: &Event) {
        if let Some(script) = &group.notification_script
            && is_notification(event)
        {
            self.push_job(script, vec![event.name().into(), event.to_string()]);
        }
    }

    pub fn queue_reconfiguration(
        &mut self,
        group: &GroupSettings,
        MasterSwitch { group: name, is_leader, old_master, new_master }: MasterSwitch,
    ) {
        let Some(script) = &group.client_reconfig_script else { return };
        let role = if is_leader { "leader" } else { "observer" };
        let addresses =
            [old_master, new_master].into_iter().flat_map(|addr| [addr.host, addr.port.to_string()]);
        self.push_job(script, [name, role.into(), "start".into()].into_iter().chain(addresses).collect());
    }

    /// Reaps the scripts that have exited, kills those that exceeded `max_runtime`, and starts queued ones.
    pub fn poll_jobs(&mut self, events: &mut Vec<Event>) {
        let now = Instant::now();
        let mut free_slot_count = MAX_RUNNING_JOBS - self.count_running();
        self.jobs.retain_mut(|job| {
            let Some(child) = &mut job.child else {
                if free_slot_count == 0 || now < job.start_time {
                    return true;
                }
                let mut command = Command::new(self.dir.join(&job.program));
                match ChildProcess::spawn(command.args(&job.args).current_dir(&self.dir).stdin(Stdio::null()))
                {
                    Ok(child) => {
                        job.child = Some(child);
                        job.start_time = now;
                        job.is_killed = false;
                    }
                    Err(error) => events.push(Event::ScriptSpawnFailed {
                        program: job.program.clone(),
                        error: error.to_string(),
                    }),
                }
                job.run_count += 1;
                free_slot_count -= 1;
                return job.child.is_some();
            };
            let Some(status) = child.try_wait().transpose() else {
                if now - job.start_time > self.max_runtime && !std::mem::replace(&mut job.is_killed, true) {
                    let _ = child.kill();
                    events.push(Event::ScriptTimeout { program: job.program.clone(), pid: child.id() });
                }
                return true;
            };
            let (signal, exit_code) = status.map_or((0, 2), |exit_status| {
                (exit_status.signal().unwrap_or(0), exit_status.code().unwrap_or(0))
            });
            if (signal != 0 || exit_code == RETRY_EXIT_CODE) && job.run_count < MAX_RUN_COUNT {
                job.child = None;
                job.start_time = now + self.retry_delay * (1 << (job.run_count - 1));
                return true;
            }
            if (signal, exit_code) != (0, 0) {
                events.push(Event::ScriptFailed { program: job.program.clone(), signal, exit_code });
            }
            false
        });
    }

    /// A full queue drops the oldest script that is not running.
    fn push_job(&mut self, program: &Path, args: Vec<String>) {
        let job = Job {
            program: program.into(),
            args,
            child: None,
            start_time: Instant::now(),
            run_count: 0,
            is_killed: false,
        };
        self.jobs.push_back(job);
        if self.jobs.len() > MAX_QUEUED_JOBS
            && let Some(oldest_index) = self.jobs.iter().position(|job| job.child.is_none())
        {
            self.jobs.remove(oldest_index);
        }
    }
}
