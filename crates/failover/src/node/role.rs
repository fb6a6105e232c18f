//! The replication role that the node gives its server, and how the server changes to it.

use super::{Action, Node};
use crate::{Endpoint, RunId, Term};

/// The replication role that the node gives its server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The role from the `replicaof` setting.
    Unmanaged,
    /// A replica without a master, which has applied every write that it has acknowledged. A master that gets
    /// this role closes its clients' connections, and drops their pending replies.
    Idle,
    /// A replica of the master at this address. An existing link to it is kept.
    Replica(Term, Endpoint),
    /// Fetches the previous master's last writes from this member, by partial resync only.
    CatchUp(RunId, Endpoint),
    /// The master. A promoted replica gets a new replication id. All of its data counts as uncommitted.
    Master(Term),
}

/// What a server must do to its replication for a [`Role`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RoleChange {
    /// Nothing.
    Keep,
    /// Stop being master: discard the pending replies, and then do as for `Detach`. Whatever the commit
    /// watermark becomes afterwards, it says nothing about those replies.
    Demote,
    /// Close the link to the master, apply what has arrived on it, and stay a replica.
    Detach,
    /// Replicate from this address. An existing link to it is kept.
    Follow(Endpoint),
    /// Become master, with a new replication id.
    Promote,
}

impl Role {
    /// The change that gives a server this role. `is_master` and `has_master` describe its current replication,
    /// and `last_master` is [`ServerState::last_master`](super::ServerState::last_master).
    pub fn plan_change(
        &self,
        is_master: bool,
        has_master: bool,
        last_master: Option<Endpoint>,
    ) -> RoleChange {
        match self {
            Role::Idle if is_master => RoleChange::Demote,
            Role::Idle => RoleChange::Detach,
            Role::Replica(_, addr) | Role::CatchUp(_, addr) => RoleChange::Follow(addr.clone()),
            Role::Master(_) if is_master => RoleChange::Keep,
            Role::Master(_) => RoleChange::Promote,
            Role::Unmanaged if is_master || has_master => RoleChange::Keep,
            Role::Unmanaged => last_master.map_or(RoleChange::Promote, RoleChange::Follow),
        }
    }

    /// Whether it is only a step towards another role. After a change to any other role, the server copies its
    /// `replicaof` setting to `last_master` and to its config file.
    pub fn is_transitional(&self) -> bool {
        matches!(self, Role::Idle | Role::CatchUp(..))
    }
}

impl Node {
    /// Whether the server must start as a replica without a master, whatever its `replicaof` setting says. Call
    /// it before the first input.
    pub fn starts_idle(&self) -> bool {
        self.starts_idle
    }

    pub(super) fn advance_role(&mut self) {
        let starts_idle = std::mem::take(&mut self.starts_idle);
        let target_role = match (self.configuration(), &self.leader) {
            (_, Some(leader)) => leader.role(),
            (Some(_), None) => self.compute_follower_role(),
            (None, None) if self.expected_group_id.is_some() || starts_idle => Role::Idle,
            (None, None) => Role::Unmanaged,
        };
        let target_role = if self.lacks_data_for(&target_role) { Role::Idle } else { target_role };
        if self.pending_role.is_none() && target_role != self.role {
            // Going through `Idle` ends one replication stream before the next starts.
            let is_direct = [&target_role, &self.role]
                .into_iter()
                .any(|role| matches!(role, Role::Idle | Role::Unmanaged));
            let next_role = if is_direct { target_role } else { Role::Idle };
            self.pending_role = Some(next_role.clone());
            self.actions.push_back(Action::SetRole(next_role));
        }
    }

    pub(super) fn has_applied_role(&self, role: &Role) -> bool {
        self.role == *role && self.pending_role.is_none()
    }
}
