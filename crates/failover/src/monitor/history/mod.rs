//! A group's past failovers, assembled from its events.

mod record;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::record::{FailoverCause, FailoverOutcome, FailoverRecord, FailoverStep, ParseHistoryError};
use crate::{AbortReason, Endpoint, Epoch, Event, EventSubject, NodeEvent, NodeRole, SentinelId};

const MAX_RECORDS: usize = 20;
/// Beyond this number, steps are removed from the middle of a record.
const MAX_STEPS: usize = 40;
const MAX_DETAIL_CHARS: usize = 200;

/// The latest failovers of one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FailoverHistory {
    records: Vec<FailoverRecord>,
    #[serde(skip)]
    phase: Phase,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Phase {
    #[default]
    Idle,
    /// Only this sentinel finds the master down. The record is discarded if the master recovers.
    Suspected(Box<FailoverRecord>),
    /// The last record is in progress.
    Open,
    /// The last record has its outcome, and receives only [`StepKind::Cleanup`] and [`StepKind::End`].
    Cleanup,
}

/// What an event means for the history.
#[derive(Clone, Copy)]
enum StepKind<'a> {
    MasterDown,
    MasterUp,
    Odown,
    Requested(FailoverCause),
    Vote(SentinelId, Epoch),
    /// This sentinel has announced a newer master.
    Announcement(SentinelId),
    /// The old master and the new one.
    Switch(&'a Endpoint, &'a Endpoint),
    /// A new process at the master's address was promoted, which causes no switch.
    PromotedAtSameAddress(&'a Endpoint),
    Abort(&'a AbortReason),
    End,
    /// A step that may follow the outcome.
    Cleanup,
    Other,
}

impl<'a> StepKind<'a> {
    /// Returns `None` if `event` is not a step of a failover.
    fn from_event(event: &'a Event) -> Option<Self> {
        use NodeEvent::*;

        let (subject, node_event) = match event {
            Event::Node(subject, node_event) => (subject, node_event),
            Event::VoteForLeader { leader, epoch, .. } => return Some(Self::Vote(*leader, *epoch)),
            Event::SwitchMaster { old_master, new_master, .. } => {
                return Some(Self::Switch(old_master, new_master));
            }
            _ => return None,
        };
        Some(match (node_event, &subject.role) {
            (SdownEntered, NodeRole::Master) => Self::MasterDown,
            (SdownExited, NodeRole::Master) => Self::MasterUp,
            (OdownEntered { .. }, _) => Self::Odown,
            (FailoverRequested { is_forced: true }, _) => Self::Requested(FailoverCause::Forced),
            (FailoverRequested { is_forced: false }, _) => Self::Requested(FailoverCause::Planned),
            (ConfigUpdateReceived, NodeRole::Sentinel(id, _)) => Self::Announcement(*id),
            (Promoted, NodeRole::Master) => Self::PromotedAtSameAddress(&subject.master),
            (FailoverAborted(reason), _) => Self::Abort(reason),
            (FailoverEnded, _) => Self::End,
            (WritesPaused | WritesResumed | ConvertedToReplica | FailoverTimedOut, _)
            | (ReconfigurationSent | ReconfigurationSentAfterTimeout | ReconfigurationTimedOut, _)
            | (ReconfigurationInProgress | ReconfigurationDone, _) => Self::Cleanup,
            (OdownExited | FailoverWaiting(_) | ElectionStarted | ElectedLeader, _)
            | (SelectionStarted | ReplicaSelected | DataLoss(_) | CatchUpStarted, _)
            | (PromotionSent | PromotionAwaited | Promoted | ReconfigurationStarted, _) => Self::Other,
            _ => return None,
        })
    }
}

impl FailoverHistory {
    /// The failovers, oldest first.
    pub fn records(&self) -> &[FailoverRecord] {
        &self.records
    }

    pub(super) fn iter_former_masters(&self) -> impl Iterator<Item = &Endpoint> {
        self.records.iter().filter_map(|record| record.old_master.as_ref())
    }

    /// Call this directly after the master's [`NodeEvent::SdownEntered`].
    pub(super) fn set_detection_time(&mut self, detection_time: Duration) {
        if let Phase::Suspected(record) = &mut self.phase {
            record.detection_ms = detection_time.as_millis() as u64;
        }
    }

    /// Marks a failover that was in progress when the history was stored as interrupted.
    pub(super) fn into_restored(mut self) -> Self {
        self.interrupt_last_record();
        self
    }

    /// Adds `event` if it is a step of a failover. Returns true if a failover has ended, and so should be
    /// stored. Earlier steps cause no write, so that no vote waits behind one.
    pub(super) fn record_event(&mut self, unix_time_ms: u64, event: &Event) -> bool {
        let Some(kind) = StepKind::from_event(event) else { return false };
        let step = FailoverStep { unix_time_ms, event: event.name().into(), detail: format_detail(event) };
        let master = match event {
            Event::Node(EventSubject { role: NodeRole::Master, master, .. }, _) => Some(master.clone()),
            _ => None,
        };
        let open_cause = self.records.last().filter(|_| self.phase == Phase::Open).map(|record| record.cause);
        let is_open_elsewhere = open_cause == Some(FailoverCause::BegunElsewhere);
        if matches!(kind, StepKind::MasterDown)
            && (is_open_elsewhere || matches!(self.phase, Phase::Idle | Phase::Cleanup))
        {
            let record = FailoverRecord {
                old_master: master,
                steps: vec![step],
                ..create_record(FailoverCause::MasterDown)
            };
            self.phase = Phase::Suspected(Box::new(record));
            return false;
        }
        let Some(record) = self.select_record(kind, is_open_elsewhere) else { return false };
        if record.steps.len() >= MAX_STEPS {
            record.steps.remove(MAX_STEPS / 4);
        }
        record.steps.push(step);
        record.old_master = record.old_master.take().or(master);
        let Some(phase) = apply_step(record, kind, open_cause == Some(FailoverCause::MasterDown)) else {
            return false;
        };
        self.phase = phase;
        true
    }

    /// Returns the record to which a step of `kind` belongs, which may be a new one.
    fn select_record(&mut self, kind: StepKind, is_open_elsewhere: bool) -> Option<&mut FailoverRecord> {
        match (kind, std::mem::take(&mut self.phase)) {
            (StepKind::Requested(cause), _) => self.open_record(create_record(cause)),
            (StepKind::MasterUp, Phase::Suspected(_)) => return None,
            (_, Phase::Suspected(record)) => self.open_record(*record),
            (StepKind::Vote(..), Phase::Open) if is_open_elsewhere => {
                self.open_record(create_record(FailoverCause::BegunElsewhere))
            }
            (_, Phase::Open) => self.phase = Phase::Open,
            (StepKind::Odown, _) => self.open_record(create_record(FailoverCause::MasterDown)),
            (StepKind::Vote(..) | StepKind::Announcement(_) | StepKind::Switch(..), _) => {
                self.open_record(create_record(FailoverCause::BegunElsewhere));
            }
            (StepKind::Cleanup | StepKind::End, Phase::Cleanup) => self.phase = Phase::Cleanup,
            (_, phase) => {
                self.phase = phase;
                return None;
            }
        }
        self.records.last_mut()
    }

    fn open_record(&mut self, record: FailoverRecord) {
        self.interrupt_last_record();
        self.records.drain(..(self.records.len() + 1).saturating_sub(MAX_RECORDS));
        self.records.push(record);
        self.phase = Phase::Open;
    }

    fn interrupt_last_record(&mut self) {
        if let Some(record) =
            self.records.last_mut().filter(|record| record.outcome == FailoverOutcome::InProgress)
        {
            record.outcome = FailoverOutcome::Interrupted;
        }
        self.phase = Phase::Idle;
    }
}

fn create_record(cause: FailoverCause) -> FailoverRecord {
    FailoverRecord { cause, ..FailoverRecord::default() }
}

/// Updates `record` for its last step. Returns the next phase if that step has ended the failover or its cleanup.
/// `is_outage` if the record was open, and has the cause [`FailoverCause::MasterDown`].
fn apply_step(record: &mut FailoverRecord, kind: StepKind, is_outage: bool) -> Option<Phase> {
    match kind {
        StepKind::Vote(leader, epoch) => {
            record.leader = Some(leader);
            record.epoch = epoch;
            let is_elsewhere = record.cause == FailoverCause::BegunElsewhere;
            record.outcome = if is_elsewhere { FailoverOutcome::Voted } else { FailoverOutcome::InProgress };
            None
        }
        StepKind::Announcement(sender) => {
            // This sentinel's vote for itself does not show who has won.
            if record.leader.is_none() || record.find_step(NodeEvent::ElectionStarted.name()).is_some() {
                record.leader = Some(sender);
            }
            None
        }
        StepKind::Switch(old_master, new_master) => {
            record.old_master = Some(old_master.clone());
            record.new_master = Some(new_master.clone());
            record.outcome = FailoverOutcome::Switched;
            Some(Phase::Cleanup)
        }
        StepKind::PromotedAtSameAddress(master) => {
            record.new_master = Some(master.clone());
            record.outcome = FailoverOutcome::Switched;
            Some(Phase::Cleanup)
        }
        StepKind::MasterUp if is_outage => {
            record.outcome = FailoverOutcome::MasterBack;
            Some(Phase::Idle)
        }
        StepKind::Abort(reason) => {
            let detail =
                record.steps.last().map(|step| step.detail.as_str()).filter(|detail| !detail.is_empty());
            record.outcome = FailoverOutcome::Aborted(detail.unwrap_or(reason.code()).into());
            // While the master is down, further attempts belong to the same failover.
            (!is_outage).then_some(Phase::Cleanup)
        }
        StepKind::End => Some(Phase::Idle),
        _ => None,
    }
}

fn format_detail(event: &Event) -> String {
    let Event::Node(subject, node_event) = event else { return String::new() };
    let node_name = match &subject.role {
        NodeRole::Master => String::new(),
        NodeRole::Replica(address) => address.to_string(),
        NodeRole::Sentinel(id, _) => id.to_string(),
    };
    let detail = format!("{node_name} {}", node_event.format_comment().unwrap_or_default());
    detail.trim().chars().take(MAX_DETAIL_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ODOWN: NodeEvent = NodeEvent::OdownEntered { sentinel_count: 2, quorum: 2 };

    fn build_node_event(role: NodeRole, event: NodeEvent) -> Event {
        Event::Node(EventSubject { group: "g".into(), master: Endpoint::new("a", 1), role }, event)
    }

    fn build_master_events<const N: usize>(events: [NodeEvent; N]) -> Vec<Event> {
        events.map(|event| build_node_event(NodeRole::Master, event)).into()
    }

    fn build_vote(epoch: Epoch) -> Event {
        Event::VoteForLeader { group: "g".into(), leader: SentinelId::parse("s").unwrap(), epoch }
    }

    fn build_switch() -> Event {
        Event::SwitchMaster {
            group: "g".into(),
            old_master: Endpoint::new("a", 1),
            new_master: Endpoint::new("b", 1),
        }
    }

    fn build_history(events: &[Event]) -> FailoverHistory {
        let mut history = FailoverHistory::default();
        for (index, event) in events.iter().enumerate() {
            history.record_event(index as u64, event);
        }
        history
    }

    /// Returns the cause, outcome and step count of each record, after a restart.
    fn summarize_history(events: &[Event]) -> Vec<String> {
        let format_record =
            |record: &FailoverRecord| format!("{} {} {}", record.cause, record.outcome, record.steps.len());
        build_history(events).into_restored().records().iter().map(format_record).collect()
    }

    #[test]
    fn sdown_without_odown_is_not_recorded() {
        let mut events =
            build_master_events([NodeEvent::SdownEntered, NodeEvent::SdownExited, NodeEvent::Reset]);
        events.insert(2, build_node_event(NodeRole::Replica(Endpoint::new("b", 1)), NodeEvent::SdownEntered));
        assert_eq!(summarize_history(&events), [""; 0]);
    }

    #[test]
    fn outage_ends_with_recovery_restart_or_switch() {
        let events = build_master_events([NodeEvent::SdownEntered, ODOWN, NodeEvent::SdownExited]);
        assert_eq!(summarize_history(&events), ["master-down master-back 3"]);
        assert_eq!(summarize_history(&events[..2]), ["master-down interrupted 2"]);
        let abort = NodeEvent::FailoverAborted(AbortReason::NotElected);
        let mut events =
            build_master_events([NodeEvent::SdownEntered, ODOWN, abort, NodeEvent::FailoverEnded]);
        assert_eq!(summarize_history(&events[..3]), ["master-down aborted: not-elected 3"]);
        events.insert(3, build_switch());
        assert_eq!(summarize_history(&events), ["master-down switched 5"]);
    }

    #[test]
    fn vote_after_an_aborted_switchover_starts_a_new_record() {
        let abort = NodeEvent::FailoverAborted(AbortReason::SwitchoverTimeout);
        let mut events = build_master_events([NodeEvent::FailoverRequested { is_forced: false }, abort]);
        events.push(build_vote(2));
        assert_eq!(
            summarize_history(&events),
            ["planned aborted: the target was not promoted in time 2", "begun-elsewhere voted 1"]
        );
    }

    #[test]
    fn records_and_steps_are_bounded() {
        let mut events = Vec::new();
        for epoch in 0..100 {
            events.extend(build_master_events([NodeEvent::SdownEntered]));
            events.extend(build_master_events([const { NodeEvent::ElectionStarted }; 100]));
            events.extend([build_vote(epoch), build_switch()]);
        }
        let history = build_history(&events);
        let record = history.records().last().unwrap();
        assert_eq!((history.records().len(), record.steps.len(), record.epoch), (MAX_RECORDS, MAX_STEPS, 99));
        assert_eq!(
            (&*record.steps[0].event, &*record.steps[MAX_STEPS - 1].event),
            ("+sdown", "+switch-master")
        );
    }
}
