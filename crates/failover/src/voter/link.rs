//! The messages that a voter sends on one control link.

use super::Voter;
use crate::{
    ConfigurationVersion, GroupId, MembershipStatus, Message, NodeStatus, RevisionTracker, SentinelView,
};

/// What a voter has sent to one server. Each new connection starts with the default value, so that
/// everything is sent again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VoterLink {
    /// The group id and version of the last configuration sent.
    sent_version: Option<(GroupId, ConfigurationVersion)>,
    sent_view: Option<SentinelView>,
    acknowledged_attempt_id: Option<GroupId>,
    has_pending_response: bool,
}

impl VoterLink {
    /// Whether a Paxos response is waiting for a write to complete.
    pub fn has_pending_response(&self) -> bool {
        self.has_pending_response
    }

    pub(super) fn queue_response(&mut self) {
        self.has_pending_response = true;
    }

    /// Returns the messages to send now, in order. `status` is the last that the server has sent, and `view`
    /// is how the voter's owner sees that server.
    pub fn collect_messages(
        &mut self,
        voter: &Voter,
        status: Option<&NodeStatus>,
        view: SentinelView,
        revisions: &RevisionTracker,
    ) -> Vec<Message> {
        let mut messages = Vec::new();
        // A configuration enrols the server that receives it, so a foreign server is sent none.
        let configuration = voter.state.configuration.as_ref().filter(|configuration| {
            matches!(view.membership, MembershipStatus::InGroup | MembershipStatus::BootstrapMaster)
                || status.is_some_and(|status| status.group_id == Some(configuration.group_id))
        });
        if let Some(configuration) = configuration
            && self.sent_version != Some((configuration.group_id, configuration.version))
        {
            self.sent_version = Some((configuration.group_id, configuration.version));
            messages.push(Message::Configuration(configuration.clone().into()));
            // The response tells the master that this voter has stored its pending configuration.
            self.has_pending_response |= configuration.is_enabled() && !configuration.version.is_active;
        }
        if self.sent_view.as_ref() != Some(&view) {
            messages.push(Message::SentinelView(view.clone().into()));
            self.sent_view = Some(view);
        }
        // A promise or acknowledgement must survive a crash, so it is sent only once it is on disk.
        if !revisions.is_stored(voter.state_revision) {
            return messages;
        }
        if std::mem::take(&mut self.has_pending_response)
            && let Some(configuration) = configuration
        {
            messages.push(Message::PaxosResponse(
                configuration.version,
                voter.state.acceptor.to_response().into(),
            ));
        }
        let attempt_id = voter.state.acknowledged_bootstrap.as_ref().map(|request| request.attempt_id);
        if self.acknowledged_attempt_id != attempt_id {
            self.acknowledged_attempt_id = attempt_id;
            messages.extend(attempt_id.map(Message::BootstrapAck));
        }
        messages
    }
}
