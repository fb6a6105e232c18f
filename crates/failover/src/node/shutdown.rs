//! A clean shutdown. The server leaves the members, so that the group does not wait for it, and then syncs, so
//! that its next process is a recovered member.

use std::time::Duration;

use super::{LogEvent, Node};
use crate::time::ms;
use crate::{ProtectionState, Time};

/// Longer than a switchover's own timeout.
const SWITCHOVER_TIMEOUT: Duration = ms(5000);
const FOLLOW_TIMEOUT: Duration = ms(1000);
const REMOVAL_TIMEOUT: Duration = ms(3000);
const FINAL_SYNC_TIMEOUT: Duration = ms(5000);

/// One of the two waits of a clean shutdown.
///
/// The server runs [`Shutdown::leave_members`] to completion, stops its writes, runs [`Shutdown::sync_data`] to
/// completion, and exits. It gives the node an input after each of those calls and after completion. In between it
/// calls [`Shutdown::advance`] after every input, and at [`Shutdown::deadline`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shutdown {
    phase: ShutdownPhase,
    deadline: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum ShutdownPhase {
    /// The master passes its role to a member.
    SwitchingOver,
    /// The former master grants the new one a lease, which ends that one's wait for the fence.
    Following,
    /// The member keeps replicating until the master has removed it.
    AwaitingRemoval,
    /// The AOF and the state file are being synced.
    Syncing,
}

impl Shutdown {
    /// Starts to give up the master's role and the membership. Neither needs a sentinel.
    pub fn leave_members(node: &mut Node, now: Time) -> Self {
        node.request_removal();
        if node.leader.is_some() {
            match node.start_switchover(None, None) {
                Ok(()) => return Shutdown::enter_phase(ShutdownPhase::SwitchingOver, now),
                Err(reason) => node.log(LogEvent::ShutdownWithoutSwitchover(reason)),
            }
        }
        Shutdown::enter_phase(ShutdownPhase::AwaitingRemoval, now)
    }

    /// Starts to sync the AOF and the state file, so that the next process is a recovered member even after a
    /// reboot.
    pub fn sync_data(node: &mut Node, now: Time) -> Self {
        node.is_stopping = true;
        Shutdown::enter_phase(ShutdownPhase::Syncing, now)
    }

    /// Whether this is the wait of [`Shutdown::sync_data`].
    pub fn is_syncing(&self) -> bool {
        self.phase == ShutdownPhase::Syncing
    }

    /// When the current phase times out.
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Moves past every phase that has completed or timed out. Returns whether the wait is complete.
    pub fn advance(&mut self, node: &mut Node, now: Time) -> bool {
        loop {
            let is_complete = self.is_phase_complete(node);
            if !is_complete && now < self.deadline {
                return false;
            }
            let timeout_event = match self.phase {
                ShutdownPhase::SwitchingOver => {
                    *self = Shutdown::enter_phase(ShutdownPhase::Following, now);
                    continue;
                }
                ShutdownPhase::Following => {
                    *self = Shutdown::enter_phase(ShutdownPhase::AwaitingRemoval, now);
                    continue;
                }
                ShutdownPhase::AwaitingRemoval => LogEvent::RemovalTimedOut(REMOVAL_TIMEOUT),
                ShutdownPhase::Syncing => LogEvent::FinalSyncTimedOut(FINAL_SYNC_TIMEOUT),
            };
            if !is_complete {
                node.log(timeout_event);
            }
            return true;
        }
    }

    fn enter_phase(phase: ShutdownPhase, now: Time) -> Self {
        let timeout = match phase {
            ShutdownPhase::SwitchingOver => SWITCHOVER_TIMEOUT,
            ShutdownPhase::Following => FOLLOW_TIMEOUT,
            ShutdownPhase::AwaitingRemoval => REMOVAL_TIMEOUT,
            ShutdownPhase::Syncing => FINAL_SYNC_TIMEOUT,
        };
        Shutdown { phase, deadline: now + timeout }
    }

    fn is_phase_complete(&self, node: &Node) -> bool {
        match self.phase {
            ShutdownPhase::SwitchingOver => !node.is_switchover_in_progress(),
            ShutdownPhase::Following => {
                node.leader.is_some() || node.get_protection_status().state != ProtectionState::Waiting
            }
            ShutdownPhase::AwaitingRemoval => !node.is_required_for_commit(),
            ShutdownPhase::Syncing => node.configuration().is_none() || node.is_synced(),
        }
    }
}

impl Node {
    /// Asks the master to remove this member. It is the first step of [`Shutdown::leave_members`].
    pub fn request_removal(&mut self) {
        self.is_leaving = true;
    }

    /// Whether a clean shutdown has started.
    pub fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    /// Undoes what a [`Shutdown`] has started, except for a switchover. Follow it with an input.
    pub fn cancel_shutdown(&mut self) {
        self.is_leaving = false;
        self.is_stopping = false;
    }

    /// Whether a live master's writes still wait for this replica.
    fn is_required_for_commit(&self) -> bool {
        self.is_master_connected()
            && self.configuration().is_some_and(|configuration| configuration.has_member(self.run_id))
    }
}
