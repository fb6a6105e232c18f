//! The configuration of a protected group: the master, the other members and the voters.
//!
//! Each version is decided by one instance of single-decree Paxos among the voters of the previous version,
//! so the set of voters changes like any other field. Servers are the proposers, and sentinels the acceptors.
//! A configuration that is sent outside a Paxos message has always been decided.

mod acceptor;
mod branch;
mod comparison;
mod configuration;
mod paxos_messages;
mod proposer;
mod slots;

pub use acceptor::Acceptor;
pub(crate) use comparison::DatasetComparison;
pub use configuration::{ConfigurationVersion, GroupConfiguration, Member, Term, VoterInfo};
pub use paxos_messages::{Ballot, PaxosRequest, PaxosResponse};
pub use proposer::{Proposer, ProposerStatus};
pub use slots::{Handover, ShardSlots, SlotAssignments, SlotOwner};
