//! Selects the successor of a protected group's master, and requests its promotion.
//!
//! A coordinator detects no failure and elects no leader: its owner passes in the verdicts as a
//! [`GroupView`]. Nor does it change the configuration. The selected server proposes that to the voters
//! itself, so two coordinators at once, or a wrong verdict, lose no write.

mod selection;
mod view;

use std::time::Duration;

use self::selection::{Selector, Successor};
pub use self::view::{GroupView, MasterView, ServerView};
use crate::time::ms;
use crate::{
    AbortReason, Clock, DataLoss, DataLossCause, Endpoint, Epoch, GroupConfiguration, LinkId, Message,
    Obstacle, PromoteRequest, PromotionMode, Rejection, Time,
};

/// How long selection waits for every server's status, if a server that is in sync has already sent one.
const ALL_STATUSES_TIMEOUT: Duration = ms(50);
/// How long it waits otherwise.
const SELECTION_TIMEOUT: Duration = ms(1000);
const PROMOTE_RESEND_PERIOD: Duration = ms(250);
/// Longer than the master's own timeout for a switchover.
const SWITCHOVER_TIMEOUT: Duration = ms(4000);
/// A normal failover ends within this time, so no obstacle is reported before it.
const OBSTACLE_DELAY: Duration = ms(500);

/// An operator's request for a failover.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FailoverRequest {
    /// Do not wait for the target to catch up, even if writes are lost.
    pub is_forced: bool,
    /// The server to promote. `None` selects the best one.
    pub target: Option<Endpoint>,
}

/// What the owner of a [`Coordinator`] must do or report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CoordinatorAction {
    /// The server at this address was selected, with a warning if it may lack acknowledged writes.
    Selected(Endpoint, Option<DataLoss>),
    /// Send a message to the server at this address, after whatever the voter has to send on that link.
    Send(Endpoint, LinkId, Box<Message>),
    /// The attempt has failed.
    Aborted(AbortReason),
}

/// Whether the owner's failure detector and election would permit a failover.
#[derive(Clone, Copy, Debug)]
pub struct QuorumStatus {
    /// How many voters are reachable, including the owner's.
    pub usable_voter_count: usize,
    /// An operator has disabled automatic failover.
    pub is_paused: bool,
    /// How many sentinels must find the master down.
    pub quorum: usize,
    /// That many do.
    pub is_odown: bool,
}

/// Runs one failover attempt of a protected group at a time.
///
/// Call [`Coordinator::start`], request a new status from every server, and call [`Coordinator::advance`]
/// after every input and at the clock's deadline. The attempt has succeeded when the voter receives a
/// configuration with a new master: call [`Coordinator::reset`] then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Coordinator {
    phase: Phase,
    obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Phase {
    #[default]
    Idle,
    Selecting {
        epoch: Epoch,
        request: Option<FailoverRequest>,
        started_at: Time,
    },
    Promoting(Box<PendingPromotion>),
}

/// The message that makes the selected server master.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PendingPromotion {
    recipient: Endpoint,
    message: Message,
    started_at: Time,
    sent_at: Option<Time>,
    request: Option<FailoverRequest>,
}

impl Coordinator {
    /// The `promotion_timeout` for a first attempt. The owner should raise it for each retry.
    pub const INITIAL_PROMOTION_TIMEOUT: Duration = ms(1000);

    /// Returns the server that an attempt with `request` would promote, by the last statuses.
    pub fn select_successor(
        clock: &mut Clock,
        group: &GroupView,
        request: Option<&FailoverRequest>,
    ) -> Result<Endpoint, Obstacle> {
        Selector::new(group, request).select(clock).map(|successor| successor.address)
    }

    /// Starts an attempt, which gives the new master at least `epoch`. `request` is `None` unless an
    /// operator has asked for the failover.
    pub fn start(&mut self, now: Time, epoch: Epoch, request: Option<FailoverRequest>) {
        self.phase = Phase::Selecting { epoch, request, started_at: now };
    }

    /// Ends the attempt, if there is one. A request that was sent may still take effect.
    pub fn cancel(&mut self) {
        self.phase = Phase::Idle;
    }

    /// Ends the attempt and clears the obstacle, because the master has changed.
    pub fn reset(&mut self) {
        *self = Coordinator::default();
    }

    /// Advances the attempt. It is aborted if the selected server is not master within `promotion_timeout`.
    pub fn advance(
        &mut self,
        clock: &mut Clock,
        group: &GroupView,
        promotion_timeout: Duration,
    ) -> Vec<CoordinatorAction> {
        let mut actions = Vec::from_iter(self.advance_selection(clock, group));
        if let Phase::Promoting(promotion) = &mut self.phase {
            actions.extend(promotion.advance(clock, group, promotion_timeout));
        }
        if let Some(CoordinatorAction::Aborted(_)) = actions.last() {
            self.cancel();
        }
        actions
    }

    fn advance_selection(&mut self, clock: &mut Clock, group: &GroupView) -> Option<CoordinatorAction> {
        let Phase::Selecting { epoch, ref request, started_at } = self.phase else { return None };
        let successor = match poll_successor(clock, group, request.as_ref(), started_at)? {
            Ok(successor) => successor,
            Err(obstacle) => return Some(CoordinatorAction::Aborted(AbortReason::Blocked(obstacle))),
        };
        let is_switchover =
            request.as_ref().is_some_and(|request| !request.is_forced) && !group.is_master_down();
        let (recipient, message) = if is_switchover {
            let message =
                Message::Switchover(group.configuration.term(), epoch, Some(successor.status.run_id));
            (group.master.address.clone(), message)
        } else {
            (successor.address.clone(), Message::Promote(build_promote_request(group, epoch, successor.mode)))
        };
        let data_loss = find_data_loss(group, &successor).filter(|_| !is_switchover);
        let promotion = PendingPromotion {
            recipient,
            message,
            started_at: clock.now,
            sent_at: None,
            request: request.clone(),
        };
        let action = CoordinatorAction::Selected(successor.address, data_loss);
        self.phase = Phase::Promoting(Box::new(promotion));
        Some(action)
    }

    /// Handles a [`Message::Rejected`] from `sender`. `configuration` is the voter's. Returns the reason if that
    /// aborts the attempt.
    pub fn handle_rejection(
        &mut self,
        now: Time,
        configuration: Option<&GroupConfiguration>,
        sender: &Endpoint,
        rejection: Rejection,
    ) -> Option<AbortReason> {
        let Phase::Promoting(promotion) = &mut self.phase else { return None };
        if promotion.recipient != *sender {
            return None;
        }
        // The recipient may have completed a proposal that the master left undecided, and sends that configuration
        // before its rejection. The owner retries only automatic attempts, so an operator's attempt selects again.
        // The versions are compared because a rejection crosses a link only as its text.
        if let Message::Promote(PromoteRequest { base_version, epoch, .. }) = promotion.message
            && configuration.is_some_and(|configuration| configuration.version != base_version)
            && let Some(request) = promotion.request.take()
        {
            self.start(now, epoch, Some(request));
            return None;
        }
        self.cancel();
        Some(AbortReason::Rejected(rejection))
    }

    /// What the group waits for, as of the last [`Coordinator::update_obstacle`].
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.obstacle.as_ref()
    }

    /// Determines why the master, if it is down, has not been replaced. Returns whether the result has changed.
    pub fn update_obstacle(&mut self, clock: &mut Clock, group: &GroupView, status: QuorumStatus) -> bool {
        let obstacle = find_obstacle(clock, group, status);
        let has_changed = self.obstacle != obstacle;
        self.obstacle = obstacle;
        has_changed
    }

    /// Clears the obstacle, because the master is up or the group unprotected. Returns whether there was one.
    pub fn clear_obstacle(&mut self) -> bool {
        self.obstacle.take().is_some()
    }
}

impl PendingPromotion {
    fn advance(
        &mut self,
        clock: &mut Clock,
        group: &GroupView,
        promotion_timeout: Duration,
    ) -> Option<CoordinatorAction> {
        let is_switchover = matches!(self.message, Message::Switchover(..));
        let deadline = self.started_at + if is_switchover { SWITCHOVER_TIMEOUT } else { promotion_timeout };
        let link = group.find_server(&self.recipient).and_then(|server| server.link);
        let Some(link) = link.filter(|_| !clock.poll_deadline(deadline)) else {
            return Some(CoordinatorAction::Aborted(AbortReason::PromotionTimeout));
        };
        if self
            .sent_at
            .is_some_and(|sent_at| is_switchover || !clock.poll_deadline(sent_at + PROMOTE_RESEND_PERIOD))
        {
            return None;
        }
        self.sent_at = Some(clock.now);
        clock.arm_timer(clock.now + PROMOTE_RESEND_PERIOD);
        Some(CoordinatorAction::Send(self.recipient.clone(), link, Box::new(self.message.clone())))
    }
}

/// Returns `None` while it is worth waiting for more current statuses.
fn poll_successor<'a>(
    clock: &mut Clock,
    group: &'a GroupView<'a>,
    request: Option<&'a FailoverRequest>,
    started_at: Time,
) -> Option<Result<Successor<'a>, Obstacle>> {
    // A master that is down is not expected to reply, unless a new process has its address.
    let is_master_expected = !group.is_master_down() || group.master.has_failed;
    let has_all_statuses = (group.servers.iter())
        .filter(|server| {
            server.status.is_some() && (server.address != group.master.address || is_master_expected)
        })
        .all(|server| server.is_status_current);
    let result = Selector::new(group, request).with_current_statuses_only().select(clock);
    // A degraded member does not end the wait for one that would be promoted faster.
    let is_ideal =
        result.as_ref().is_ok_and(|successor| successor.is_in_sync && !successor.status.is_degraded);
    let is_final = has_all_statuses
        || is_ideal && clock.poll_deadline(started_at + ALL_STATUSES_TIMEOUT)
        || clock.poll_deadline(started_at + SELECTION_TIMEOUT);
    is_final.then_some(result)
}

/// The servers that are up stay members, so that there is another candidate if the promotion stalls.
fn build_promote_request(group: &GroupView, epoch: Epoch, mode: PromotionMode) -> PromoteRequest {
    let live_servers = group.servers.iter().filter(|server| !server.is_down);
    PromoteRequest {
        term: group.configuration.term(),
        base_version: group.configuration.version,
        epoch,
        mode,
        live_run_ids: live_servers.filter_map(|server| Some(server.status?.run_id)).collect(),
    }
}

fn find_data_loss(group: &GroupView, successor: &Successor) -> Option<DataLoss> {
    let cause = match successor.mode {
        PromotionMode::BestEffort if successor.is_in_sync => return None,
        PromotionMode::BestEffort if !group.configuration.version.is_active => DataLossCause::NotYetProtected,
        PromotionMode::BestEffort => DataLossCause::AllMembersLostWrites,
        PromotionMode::Forced | PromotionMode::ForcedWithoutQuorum if !successor.is_in_sync => {
            DataLossCause::ForcedOutOfSync
        }
        PromotionMode::ForcedWithoutQuorum => DataLossCause::ForcedWithoutQuorum,
        PromotionMode::Forced | PromotionMode::InSync => return None,
    };
    Some(DataLoss { cause, offset: successor.status.position.offset })
}

fn find_obstacle(clock: &mut Clock, group: &GroupView, status: QuorumStatus) -> Option<Obstacle> {
    if !clock.poll_deadline(group.master.down_since? + OBSTACLE_DELAY) {
        None
    } else if status.usable_voter_count < group.configuration.majority_size() {
        Some(selection::build_voter_obstacle(group, status.usable_voter_count, None))
    } else if status.is_paused {
        Some(Obstacle::Paused)
    } else if !status.is_odown && group.configuration.slots.is_some() {
        Some(Obstacle::NoVoterQuorum)
    } else if !status.is_odown {
        Some(Obstacle::NoQuorum { quorum: status.quorum })
    } else {
        Coordinator::select_successor(clock, group, None).err()
    }
}
