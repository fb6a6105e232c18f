//! A monitor's voter link to one server, and its failure verdict on that server.

use std::time::Duration;

use kvd_failover::coordinator::ServerView;
use kvd_failover::voter::VoterLink;
use kvd_failover::{Endpoint, LinkId, Message, NodeStatus, Time};

use crate::context::Context;
use crate::{Action, LinkKind, NodeRecord, ms};

/// A server closes a link on which nothing arrives for three times as long.
const MAX_PROBE_PERIOD: Duration = ms(500);
/// A master is probed this often within the timeout, and is down after a silence as long as the timeout.
const MASTER_PROBES_PER_TIMEOUT: u32 = 5;
/// After a partition, a new connection succeeds long before an old one's next retransmission.
const PROBE_TIMEOUT: Duration = ms(1500);
/// TCP, TLS and the login take a round trip each.
const OPEN_TIMEOUT: Duration = ms(3000);
/// The timeout for a server that has not responded yet, and the added time for one whose engine is hung.
const EXTENDED_TIMEOUT: Duration = ms(5000);
/// A process that exits resets the connections that it has not accepted yet, and refuses only later ones.
const MIN_RECONNECT_DELAY: Duration = ms(1);
const MAX_RECONNECT_DELAY: Duration = ms(64);
const DENIED_RECONNECT_DELAY: Duration = ms(500);

/// The state of one connection.
#[derive(Debug, Default)]
struct Connection {
    id: LinkId,
    is_open: bool,
    /// When the attempt started or succeeded, or a status last arrived.
    active_at: Time,
    opened_at: Time,
    last_probe_id: u64,
    last_probe_at: Option<Time>,
    /// The first probe after the last [`ServerLink::invalidate_status`].
    min_current_probe_id: u64,
}

#[derive(Debug, Default)]
pub(super) struct ServerLink {
    /// The address by which messages name the server.
    pub address: Endpoint,
    bus_address: Endpoint,
    connection: Option<Connection>,
    pub voter_link: VoterLink,
    pub status: Option<Box<NodeStatus>>,
    reconnect_at: Time,
    failure_count: u32,
    /// The process has exited, and no other has sent a status since.
    pub is_refused: bool,
    /// When the last status arrived, or else when monitoring began.
    responded_at: Time,
    has_responded: bool,
    hung_since: Option<Time>,
    pub is_down: bool,
}

impl ServerLink {
    pub fn new(now: Time) -> Self {
        ServerLink { responded_at: now, ..ServerLink::default() }
    }

    pub fn id(&self) -> Option<LinkId> {
        self.connection.as_ref().map(|connection| connection.id)
    }

    pub fn open_id(&self) -> Option<LinkId> {
        self.id().filter(|_| self.connection.as_ref().is_some_and(|connection| connection.is_open))
    }

    pub fn to_view(&self) -> ServerView<'_> {
        let connection = self.connection.as_ref();
        let status = self.status.as_deref();
        ServerView {
            address: &self.address,
            link: self.open_id(),
            link_opened_at: connection.map_or(Time::ZERO, |connection| connection.opened_at),
            status,
            is_status_current: (status.zip(connection))
                .is_some_and(|(status, connection)| status.probe_id >= connection.min_current_probe_id),
            is_down: self.is_down,
            is_excluded: false,
        }
    }

    pub fn update_address(&mut self, cx: &mut Context, node: &NodeRecord) {
        self.address = node.address.to_client_endpoint();
        let bus_address = node.address.to_bus_endpoint();
        if std::mem::replace(&mut self.bus_address, bus_address) != self.bus_address
            && self.open_id().is_none()
        {
            self.close(cx);
            self.failure_count = 0;
            self.reconnect_at = cx.now();
        }
    }

    /// Marks the status as stale, and requests a new one.
    pub fn invalidate_status(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.min_current_probe_id = connection.last_probe_id + 1;
            connection.last_probe_at = None;
        }
    }

    pub fn extend_timeouts(&mut self, stall: Duration) {
        self.responded_at = self.responded_at + stall;
        self.connection.iter_mut().for_each(|connection| connection.active_at = connection.active_at + stall);
    }

    pub fn handle_opened(&mut self, now: Time) {
        if let Some(connection) = &mut self.connection {
            connection.is_open = true;
            connection.active_at = now;
            connection.opened_at = now;
        }
    }

    pub fn handle_status(&mut self, now: Time, status: Box<NodeStatus>) {
        self.connection.iter_mut().for_each(|connection| connection.active_at = now);
        self.hung_since = status.is_hung.then(|| self.hung_since.unwrap_or(now));
        self.status = Some(status);
        self.responded_at = now;
        self.has_responded = true;
        self.is_refused = false;
        self.failure_count = 0;
    }

    pub fn handle_closed(&mut self, now: Time) {
        let backoff = MAX_RECONNECT_DELAY.min(MIN_RECONNECT_DELAY * (1 << self.failure_count.min(8)));
        self.reconnect_at = if self.status.take().is_some() { now } else { now + backoff };
        self.failure_count = self.failure_count.wrapping_add(u32::from(self.reconnect_at > now));
        self.connection = None;
        self.voter_link = VoterLink::default();
    }

    pub fn handle_denied(&mut self, now: Time) {
        self.handle_closed(now);
        self.reconnect_at = now + DENIED_RECONNECT_DELAY;
    }

    pub fn close(&mut self, cx: &mut Context) {
        if let Some(id) = self.id() {
            cx.actions.push_back(Action::Close(id));
            self.handle_closed(cx.now());
        }
    }

    /// Opens and probes the link, and updates the verdict.
    pub fn advance(&mut self, cx: &mut Context, node: &NodeRecord, is_master: bool) {
        let now = cx.now();
        let node_timeout = cx.settings.node_timeout;
        let probe_period = match is_master {
            true => MAX_PROBE_PERIOD.min(node_timeout / MASTER_PROBES_PER_TIMEOUT).max(ms(1)),
            false => MAX_PROBE_PERIOD,
        };
        if let Some(connection) = &self.connection {
            let timeout = if connection.is_open { PROBE_TIMEOUT } else { OPEN_TIMEOUT };
            if cx.clock.poll_deadline(connection.active_at + timeout) {
                self.close(cx);
            }
        }
        match &mut self.connection {
            None if cx.clock.poll_deadline(self.reconnect_at) => self.connect(cx, node),
            Some(connection)
                if connection.is_open
                    && connection
                        .last_probe_at
                        .is_none_or(|sent_at| cx.clock.poll_deadline(sent_at + probe_period)) =>
            {
                connection.last_probe_id += 1;
                connection.last_probe_at = Some(now);
                cx.actions
                    .push_back(Action::SendControl(connection.id, Message::Probe(connection.last_probe_id)));
                cx.clock.arm_timer(now + probe_period);
            }
            _ => {}
        }
        let timeout = match (self.has_responded, is_master) {
            (false, _) => node_timeout.max(EXTENDED_TIMEOUT),
            (true, true) => node_timeout,
            (true, false) => node_timeout + probe_period,
        };
        self.is_down = self.is_refused
            || cx.clock.poll_deadline(self.responded_at + timeout)
            || self
                .hung_since
                .is_some_and(|since| cx.clock.poll_deadline(since + node_timeout.max(EXTENDED_TIMEOUT)));
    }

    /// A replica is probed less often, so its silence says little when it becomes master.
    pub fn handle_promotion(&mut self, now: Time) {
        self.responded_at = now;
        self.is_refused = false;
        self.reconnect_at = now;
        self.invalidate_status();
    }

    fn connect(&mut self, cx: &mut Context, node: &NodeRecord) {
        let id = cx.allocate_link_id();
        self.connection = Some(Connection { id, active_at: cx.now(), ..Connection::default() });
        cx.actions.push_back(match node.id == cx.node_id {
            true => Action::ConnectToSelf(id),
            false => Action::Connect(
                id,
                LinkKind::Voter(node.id),
                node.address.select_bus_endpoint(self.failure_count),
            ),
        });
        cx.clock.arm_timer(cx.now() + OPEN_TIMEOUT);
    }
}
