//! The events that a sentinel logs and publishes, and the typed reasons that they carry.
//!
//! Users' programs subscribe to events by name and parse their text, and Redis Sentinel defines most of
//! both. So no name may change, nor a message up to its `#`. After the `#`, Redis's own comments and
//! [`Diagnostic::Foreign`] are parsed too. The other comments are for operators.

mod abort;
mod diagnostic;
mod node;
mod obstacle;

use std::fmt;
use std::path::PathBuf;

pub use self::abort::{AbortReason, DataLoss, DataLossCause};
pub use self::diagnostic::{CallError, Diagnostic, ForeignReason, HelloError};
pub use self::node::{EventSubject, NodeEvent, NodeRole};
pub use self::obstacle::{ForceCommand, Obstacle};
use crate::{Endpoint, Epoch, SentinelId};

/// An event. It is published on the channel [`Event::name`], and `Display` writes the message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// An event about one server or sentinel of a group. Events about the group itself name its master.
    Node(EventSubject, NodeEvent),
    /// This sentinel has voted.
    VoteForLeader {
        /// The name of the group.
        group: String,
        /// The candidate that received the vote.
        leader: SentinelId,
        /// The epoch of the election.
        epoch: Epoch,
    },
    /// A group has a new master.
    SwitchMaster {
        /// The name of the group.
        group: String,
        /// The address of the previous master.
        old_master: Endpoint,
        /// The address of the new master.
        new_master: Endpoint,
    },
    /// The current epoch has risen to this value.
    NewEpoch(Epoch),
    /// The process was suspended, so the sentinel takes no action until [`Event::TiltExited`].
    TiltEntered,
    /// The sentinel acts again.
    TiltExited,
    /// This sentinel has changed its id, because another one has the same.
    NewId {
        /// The id that this sentinel has now.
        new_id: SentinelId,
        /// The id that the other sentinel keeps.
        old_id: SentinelId,
        /// The address of the other sentinel.
        duplicate: Endpoint,
    },
    /// A script has failed, and is not retried.
    ScriptFailed {
        /// The path of the script.
        program: PathBuf,
        /// The signal that killed it, or 0.
        signal: i32,
        /// Its exit code, or 0.
        exit_code: i32,
    },
    /// A script could not be started.
    ScriptSpawnFailed {
        /// The path of the script.
        program: PathBuf,
        /// The operating system's error message.
        error: String,
    },
    /// A script has exceeded its maximum run time, and was killed.
    ScriptTimeout {
        /// The path of the script.
        program: PathBuf,
        /// Its process id.
        pid: u32,
    },
}

impl Event {
    /// The name of [`Event::SwitchMaster`].
    pub const SWITCH_MASTER: &str = "+switch-master";

    /// The pub/sub channel of the event, such as `+sdown`.
    pub fn name(&self) -> &'static str {
        match self {
            Event::Node(_, event) => event.name(),
            Event::VoteForLeader { .. } => "+vote-for-leader",
            Event::SwitchMaster { .. } => Event::SWITCH_MASTER,
            Event::NewEpoch(_) => "+new-epoch",
            Event::TiltEntered => "+tilt",
            Event::TiltExited => "-tilt",
            Event::NewId { .. } => "+new-id",
            Event::ScriptFailed { .. } | Event::ScriptSpawnFailed { .. } => "-script-error",
            Event::ScriptTimeout { .. } => "-script-timeout",
        }
    }

    /// The name of the group that the event is about, if it is about one.
    pub fn group(&self) -> Option<&str> {
        match self {
            Event::Node(EventSubject { group, .. }, _)
            | Event::VoteForLeader { group, .. }
            | Event::SwitchMaster { group, .. } => Some(group),
            _ => None,
        }
    }

    /// Formats the message, with `map_host` applied to each host that a subscriber would connect to.
    pub fn format_message<'a>(&'a self, map_host: impl Fn(&'a str) -> &'a str) -> String {
        let format_address = |address: &'a Endpoint| format!("{} {}", map_host(&address.host), address.port);
        match self {
            Event::Node(subject, event) => {
                let mut message = subject.format(format_address);
                message.extend(event.format_arguments().map(|arguments| format!(" {arguments}")));
                message.extend(event.format_comment().map(|comment| format!(" #{comment}")));
                message
            }
            Event::VoteForLeader { leader, epoch, .. } => format!("{leader} {epoch}"),
            Event::SwitchMaster { group, old_master, new_master } => {
                format!("{group} {} {}", format_address(old_master), format_address(new_master))
            }
            Event::NewEpoch(epoch) => epoch.to_string(),
            Event::TiltEntered => "#tilt mode entered".into(),
            Event::TiltExited => "#tilt mode exited".into(),
            Event::NewId { new_id, old_id, duplicate } => {
                format!("{new_id} #{duplicate} keeps the id {old_id}")
            }
            Event::ScriptFailed { program, signal, exit_code } => {
                format!("{} {signal} {exit_code}", program.display())
            }
            // In Redis, a script that cannot be executed exits with code 2.
            Event::ScriptSpawnFailed { program, error } => format!("{} 0 2 #{error}", program.display()),
            Event::ScriptTimeout { program, pid } => format!("{} {pid}", program.display()),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.format_message(|host| host))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_node_event(role: NodeRole, event: NodeEvent) -> String {
        let subject = EventSubject { group: "g".into(), master: Endpoint::new("a", 1), role };
        let event = Event::Node(subject, event);
        format!("{} {event}", event.name())
    }

    #[test]
    fn node_events_have_the_format_of_redis() {
        let address = Endpoint::new("::1", 2);
        assert_eq!(
            format_node_event(NodeRole::Master, NodeEvent::OdownEntered { sentinel_count: 3, quorum: 2 }),
            "+odown master g a 1 #quorum 3/2"
        );
        assert_eq!(
            format_node_event(NodeRole::Master, NodeEvent::MonitoringStarted { quorum: 2 }),
            "+monitor master g a 1 quorum 2"
        );
        assert_eq!(
            format_node_event(NodeRole::Replica(address.clone()), NodeEvent::SdownExited),
            "-sdown slave [::1]:2 ::1 2 @ g a 1"
        );
        assert_eq!(
            format_node_event(
                NodeRole::Sentinel(SentinelId::parse("id").unwrap(), address),
                NodeEvent::SentinelAdded
            ),
            "+sentinel sentinel id ::1 2 @ g a 1"
        );
    }

    #[test]
    fn abort_has_a_comment_only_if_the_reason_has_details() {
        let format_abort = |reason| format_node_event(NodeRole::Master, NodeEvent::FailoverAborted(reason));
        assert_eq!(format_abort(AbortReason::NotElected), "-failover-abort-not-elected master g a 1");
        assert_eq!(
            format_abort(AbortReason::Rejected(String::from("line\nbreak").into())),
            "-failover-abort-declined master g a 1 #line break"
        );
    }
}
