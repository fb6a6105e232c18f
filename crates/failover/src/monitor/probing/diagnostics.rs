//! The current faults of a node that replies to pings.

use std::collections::BTreeMap;

use crate::monitor::context::Context;
use crate::monitor::topology::{NodeKind, Topology};
use crate::monitor::{Call, Reply, Request};
use crate::{CallError, Diagnostic, Endpoint, NodeEvent};

/// The check that raises and clears a diagnostic. A node's diagnostics are listed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::monitor) enum DiagnosticKind {
    Info,
    Publish,
    Subscribe,
    MasterDownRequest,
    ConfigurationRequest,
    MasterAuth,
    ReplicationLink,
    ReplicationHalted,
    ControlLink,
    Foreign,
    Ineligible,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct Diagnostics(BTreeMap<DiagnosticKind, Diagnostic>);

impl Diagnostics {
    pub fn contains(&self, kind: DiagnosticKind) -> bool {
        self.0.contains_key(&kind)
    }

    /// Whether the server does not belong to the group.
    pub fn is_foreign(&self) -> bool {
        self.contains(DiagnosticKind::Foreign)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.0.values()
    }

    /// Returns the event to publish, if `kind` was raised or cleared.
    fn set(&mut self, kind: DiagnosticKind, diagnostic: Option<Diagnostic>) -> Option<NodeEvent> {
        match diagnostic {
            Some(diagnostic) => self
                .0
                .insert(kind, diagnostic.clone())
                .is_none()
                .then_some(NodeEvent::DiagnosticRaised(diagnostic)),
            None => self.0.remove(&kind).map(NodeEvent::DiagnosticCleared),
        }
    }
}

/// Raises `diagnostic` for the server at `address`, or clears `kind` if it is `None`.
pub(in crate::monitor) fn set_diagnostic(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    kind: DiagnosticKind,
    diagnostic: Option<Diagnostic>,
) {
    let server = topology.servers.get_mut(address);
    if let Some(event) = server.and_then(|server| server.link.diagnostics.set(kind, diagnostic)) {
        topology.publish_for_server(cx, address, event);
    }
}

/// Raises a diagnostic if an ACL has denied `call`, and clears it if the call has succeeded.
pub(in crate::monitor) fn record_acl_error(
    cx: &mut Context,
    topology: &mut Topology,
    call: &Call,
    result: &Result<Reply, CallError>,
) {
    let (kind, command) = match call.request {
        Request::Info => (DiagnosticKind::Info, "INFO"),
        Request::Hello(_) => (DiagnosticKind::Publish, "PUBLISH"),
        Request::IsMasterDown(_) => (DiagnosticKind::MasterDownRequest, "SENTINEL"),
        Request::GetConfiguration => (DiagnosticKind::ConfigurationRequest, "SENTINEL RECORD"),
        _ => return,
    };
    let diagnostic = match result {
        Ok(_) => None,
        Err(CallError::LoginRefused(error)) if error.starts_with("NOPERM") => {
            Some(Diagnostic::CommandRejected { command, error: error.clone() })
        }
        // The ping reports a failed login or connection.
        Err(_) => return,
    };
    let node_kind = NodeKind::from_call(call);
    let link = topology.get_link_mut(node_kind, &call.address);
    if let Some(event) = link.and_then(|link| link.diagnostics.set(kind, diagnostic)) {
        topology.publish_for_node(cx, node_kind, &call.address, event);
    }
}

/// Handles a server's reply to the subscription to its hellos.
pub(in crate::monitor) fn handle_subscription(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    error: Option<String>,
) {
    let diagnostic = error.map(|error| Diagnostic::CommandRejected { command: "SUBSCRIBE", error });
    set_diagnostic(cx, topology, address, DiagnosticKind::Subscribe, diagnostic);
}
