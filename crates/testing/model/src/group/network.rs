//! The pending jobs: packets in transit, and the work of each server's disk and engine.

use std::collections::VecDeque;

use kvd_failover::node::{PersistentState, Role};
use kvd_failover::{Message, RunId};

use super::history::WriteSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Actor {
    Server(usize),
    Sentinel(usize),
}

/// Identifies a connection. Ids are never reused.
pub type ConnectionId = u32;

/// Jobs on one channel keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel {
    pub kind: ChannelKind,
    pub from: Actor,
    pub to: Actor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChannelKind {
    Control,
    Stream,
    Timer,
    Engine,
    StateFile,
    Aof,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    Packet(ConnectionId, Packet),
    Start,
    Tick,
    Deadline,
    SetRole(Role),
    Store(Box<PersistentState>),
    Sync,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Packet {
    Open,
    Message(Message),
    /// A replica's run id and data set.
    Psync(RunId, WriteSet),
    /// The sender's run id and complete data set.
    Stream(RunId, WriteSet),
    Ack(u64),
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeliveryFault {
    Channel(Channel),
    /// No packet reaches the actor or leaves it.
    Isolated(Actor),
    Paused(Actor),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Network {
    pub jobs: VecDeque<(Channel, Job)>,
    pub delivery_faults: Vec<DeliveryFault>,
    last_connection: ConnectionId,
}

impl Channel {
    pub fn reversed(self) -> Channel {
        Channel { from: self.to, to: self.from, ..self }
    }

    pub fn is_local(self) -> bool {
        self.from == self.to
    }
}

impl Network {
    pub fn open(&mut self, channel: Channel, first_packet: Packet) -> ConnectionId {
        self.last_connection += 1;
        self.send(channel, self.last_connection, first_packet);
        self.last_connection
    }

    pub fn send(&mut self, channel: Channel, connection: ConnectionId, packet: Packet) {
        self.jobs.push_back((channel, Job::Packet(connection, packet)));
    }

    pub fn schedule(&mut self, actor: Actor, kind: ChannelKind, job: Job) {
        let job = (Channel { kind, from: actor, to: actor }, job);
        if !self.jobs.contains(&job) {
            self.jobs.push_back(job);
        }
    }

    /// The index of the oldest job that is not blocked.
    pub fn find_next_job(&self) -> Option<usize> {
        let is_blocked = |channel: Channel| {
            self.delivery_faults.iter().any(|delivery_fault| match *delivery_fault {
                DeliveryFault::Channel(blocked_channel) => blocked_channel == channel,
                DeliveryFault::Isolated(actor) => {
                    !channel.is_local() && (channel.from == actor || channel.to == actor)
                }
                DeliveryFault::Paused(actor) => channel.to == actor,
            })
        };
        self.jobs.iter().position(|(channel, _)| !is_blocked(*channel))
    }

    /// Drops the packets in transit on `connection`, and notifies both ends.
    pub fn reset(&mut self, channel: Channel, connection: ConnectionId) {
        self.jobs.retain(
            |(_, job)| !matches!(job, Job::Packet(job_connection, _) if *job_connection == connection),
        );
        self.send(channel, connection, Packet::Close);
        self.send(channel.reversed(), connection, Packet::Close);
    }
}
