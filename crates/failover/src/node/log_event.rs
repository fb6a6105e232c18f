//! What a node writes to the server's log.

use std::fmt;
use std::time::Duration;

use super::ReplicaFault;
use crate::{Endpoint, GroupConfiguration, ProtectionState, ProtectionStatus, Rejection};

/// A line of the log.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LogEvent {
    /// The server has applied this configuration.
    ConfigurationApplied(Box<GroupConfiguration>),
    /// The protection status has changed.
    ProtectionChanged {
        /// The new status.
        status: ProtectionStatus,
        /// The server is a replica that its sentinels reach. It is briefly without a master at every start and
        /// failover. A cluster node passes through these states at its start too.
        is_connecting: bool,
    },
    /// The master proposes to remove a member.
    RemovingMember {
        /// The member's address.
        addr: Endpoint,
        /// Why it is removed.
        fault: ReplicaFault,
        /// The `sync-timeout` that is in effect.
        sync_timeout: Duration,
    },
    /// The master has lost every other member, and proposes the one at this address as its successor.
    TransferringRole(Endpoint),
    /// A switchover has failed after it started.
    SwitchoverAborted(Rejection),
    /// The data lacks writes that this server had acknowledged.
    DataRolledBack {
        /// The offset at which the data ends.
        offset: u64,
        /// The offset that it should reach.
        expected_offset: u64,
        /// Where `expected_offset` comes from.
        source: OffsetSource,
    },
    /// The restarted members start a new generation.
    RecoveringWithoutVoters,
    /// A master shuts down, and cannot switch over first.
    ShutdownWithoutSwitchover(Rejection),
    /// A member shuts down, and the master has not removed it within this timeout.
    RemovalTimedOut(Duration),
    /// A server shuts down, and has not synced its AOF and state file within this timeout.
    FinalSyncTimedOut(Duration),
}

/// The evidence that a restarted member's data had reached an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OffsetSource {
    /// The state file, from the last clean shutdown.
    Shutdown,
    /// A sentinel's commit point.
    CommitPoint,
}

impl LogEvent {
    /// Whether it needs an operator's attention.
    pub fn is_warning(&self) -> bool {
        match self {
            LogEvent::ConfigurationApplied(_) => false,
            LogEvent::ProtectionChanged { status, is_connecting } => {
                matches!(status.state, ProtectionState::Degraded | ProtectionState::Waiting) && !is_connecting
            }
            LogEvent::RemovingMember { fault, .. } => *fault != ReplicaFault::Leaving,
            _ => true,
        }
    }
}

impl fmt::Display for LogEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            LogEvent::ConfigurationApplied(configuration) => write_configuration(f, configuration),
            LogEvent::ProtectionChanged { status, .. } => write!(f, "{status}"),
            LogEvent::RemovingMember { addr, fault, sync_timeout } => {
                write!(f, "member {addr} is to be removed: {fault}")?;
                if fault.depends_on_sync_timeout() {
                    write!(f, " ({} ms)", sync_timeout.as_millis())?;
                }
                Ok(())
            }
            LogEvent::TransferringRole(addr) => write!(
                f,
                "transferring the master role to member {addr}: this server reaches no other member, and that one \
                 reaches another replica and a majority of the voters"
            ),
            LogEvent::SwitchoverAborted(reason) => write!(f, "the switchover is aborted: {reason}"),
            LogEvent::DataRolledBack { offset, expected_offset, source } => {
                let source = match source {
                    OffsetSource::Shutdown => "it had shut down at",
                    OffsetSource::CommitPoint => "the group had committed",
                };
                write!(
                    f,
                    "this server's data ends at offset {offset}, but {source} offset {expected_offset}; its files \
                     were truncated or restored, so it does not count as in sync"
                )
            }
            LogEvent::RecoveringWithoutVoters => f.write_str(
                "every member is running, and no majority of the voters is linked; reconfiguring the group without \
                 the voters",
            ),
            LogEvent::ShutdownWithoutSwitchover(reason) => write!(f, "shutting down without a switchover: {reason}"),
            LogEvent::RemovalTimedOut(timeout) => {
                write!(f, "shutting down although the master has not removed this member within {timeout:?}")
            }
            LogEvent::FinalSyncTimedOut(timeout) => write!(
                f,
                "the AOF and the group state file were not synced within {timeout:?}; after a reboot, this server \
                 will not count as in sync"
            ),
        }
    }
}

fn write_configuration(f: &mut fmt::Formatter, configuration: &GroupConfiguration) -> fmt::Result {
    let GroupConfiguration { group_id, epoch, version, master, replicas, voters, .. } = configuration;
    if !configuration.is_enabled() {
        return write!(f, "the protection of group {group_id:.8} has ended");
    }
    let replicas = Vec::from_iter(replicas.iter().map(|member| member.addr.to_string())).join(" ");
    write!(
        f,
        "{}configuration {} of group {group_id:.8}: epoch {epoch}, master {}, other members [{replicas}], {} voters",
        if version.is_active { "" } else { "pending " },
        version.sequence,
        master.addr,
        voters.len()
    )
}
