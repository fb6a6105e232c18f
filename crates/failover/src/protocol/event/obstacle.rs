//! Why a protected group whose master is down does not fail over.

use std::fmt;

use crate::Endpoint;

/// What a protected group without a master waits for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    /// A majority of the voters is unreachable.
    TooFewVoters {
        /// How many are reachable.
        voter_count: usize,
        /// How many form a majority.
        majority_size: usize,
        /// The selected server, if the count is that of its links rather than of this sentinel's.
        server: Option<Endpoint>,
        /// The command that ends the wait.
        force_command: ForceCommand,
    },
    /// An operator has sent `SENTINEL PAUSE`.
    Paused,
    /// Fewer sentinels than the quorum find the master down.
    NoQuorum {
        /// How many must.
        quorum: usize,
    },
    /// In a cluster: no majority of the voters finds the master down.
    NoVoterQuorum,
    /// No server is eligible.
    NoEligibleServer,
    /// Every member has lost writes, and the server with the most data is not eligible.
    BestServerIneligible {
        /// The address of that server.
        server: Endpoint,
        /// The command that ends the wait.
        force_command: ForceCommand,
    },
    /// The best server has restarted, and its files may have been rolled back.
    UnconfirmedData {
        /// The address of that server.
        server: Endpoint,
        /// The members that could confirm its data. Empty if an ineligible member has more data.
        missing_members: Vec<Endpoint>,
        /// The command that ends the wait.
        force_command: ForceCommand,
    },
    /// The best server has just restarted, and servers with more data may be starting too.
    AwaitingRestarts,
    /// The bootstrap is incomplete and no member replies, so the master has `down-after-milliseconds`.
    AwaitingMaster,
    /// Every member that has all acknowledged writes is unreachable.
    AwaitingMembers {
        /// The addresses of those members.
        members: Vec<Endpoint>,
        /// The command that ends the wait.
        force_command: ForceCommand,
    },
    /// Every member has lost writes, and these unreachable servers may have more data.
    AwaitingNonMembers(Vec<Endpoint>),
}

impl Obstacle {
    /// The command that the message recommends, if the wait may never end by itself.
    pub fn force_command(&self) -> Option<&ForceCommand> {
        match self {
            Self::TooFewVoters { force_command, .. }
            | Self::BestServerIneligible { force_command, .. }
            | Self::UnconfirmedData { force_command, .. }
            | Self::AwaitingMembers { force_command, .. } => Some(force_command),
            _ => None,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::TooFewVoters { voter_count, majority_size, server, force_command } => {
                let condition = match server {
                    Some(server) => format!("are linked to {server}"),
                    None => "can be reached".into(),
                };
                let (voters, new_voters) = match force_command.group {
                    Some(_) => ("voting sentinels", "new sentinels"),
                    None => ("voters", "running nodes"),
                };
                write!(
                    f,
                    "only {voter_count} of the {voters} {condition}, and a failover needs {majority_size}; \
                     {new_voters} replace the others once every member is running; if a member is permanently \
                     down too, use {force_command}"
                )
            }
            Self::Paused => f.write_str("failovers are paused"),
            Self::NoQuorum { quorum } => write!(f, "fewer than {quorum} sentinels find the master down"),
            Self::NoVoterQuorum => f.write_str("no majority of the voters finds the master down"),
            Self::NoEligibleServer => f.write_str("no server is eligible to be master"),
            Self::BestServerIneligible { server, force_command } => write!(
                f,
                "every member has lost writes, and {server} has the most data but cannot be master; fix its fault, or \
                 promote it with {force_command}"
            ),
            Self::UnconfirmedData { server, missing_members, force_command } => {
                let remedy = match missing_members.as_slice() {
                    [] => "a member that cannot be master has more data; fix its fault".into(),
                    members => format!("start {}", join_alternatives(members)),
                };
                write!(
                    f,
                    "{server} has restarted, and no other member confirms that it has every acknowledged write; \
                     {remedy}, or accept the risk with {force_command}"
                )
            }
            Self::AwaitingRestarts => f.write_str("waiting for other servers that may be restarting too"),
            Self::AwaitingMaster => {
                f.write_str("no member replies; waiting down-after-milliseconds for the master")
            }
            Self::AwaitingMembers { members, force_command } => write!(
                f,
                "only {} is known to hold every acknowledged write; start it, or accept the loss with \
                 {force_command}",
                join_alternatives(members)
            ),
            Self::AwaitingNonMembers(servers) => write!(
                f,
                "every member has lost writes, and {} may have more data; waiting for failover-timeout",
                join_alternatives(servers)
            ),
        }
    }
}

fn join_alternatives(addresses: &[Endpoint]) -> String {
    Vec::from_iter(addresses.iter().map(Endpoint::to_string)).join(" or ")
}

/// The `SENTINEL FAILOVER ... FORCE` command with which an operator can override an [`Obstacle`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ForceCommand {
    /// The name of the group, or `None` for a shard of a cluster.
    pub group: Option<String>,
    /// The server to name, if `FORCE` alone would select none.
    pub target: Option<Endpoint>,
    /// `target` is not enrolled in the group, so its data may be unrelated.
    pub is_target_unenrolled: bool,
}

impl fmt::Display for ForceCommand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(group) = &self.group else { return f.write_str("CLUSTER FAILOVER TAKEOVER") };
        write!(f, "SENTINEL FAILOVER {group} FORCE")?;
        if let Some(target) = &self.target {
            write!(f, " {target}")?;
        }
        if self.is_target_unenrolled {
            f.write_str(" (its data is not known to be the group's)")?;
        }
        Ok(())
    }
}
