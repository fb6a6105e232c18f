//! An operator's `REPLICAOF` on a server in a group.

use std::time::Duration;

use super::Node;
use crate::time::ms;
use crate::{Endpoint, Rejection, RequestId, Time};

/// How long a request stays pending. It may depend on commands to the other servers, and on new sentinels.
const REQUEST_TIMEOUT: Duration = ms(60_000);
/// With a live master the request is a switchover, which must not happen long after it was requested.
const SWITCHOVER_TIMEOUT: Duration = ms(3000);

/// Why `REPLICAOF` is rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RoleRequestError {
    /// The group has another master, at this address.
    #[error("the group's master is {0}")]
    HasMaster(Endpoint),
    /// `NO ONE` was sent to a replica that cannot be promoted.
    #[error("this server is not in sync with the group's master, {0}")]
    NotInSync(Endpoint),
    /// The server runs on a copy of another's directory.
    #[error("this server's directory is a copy of another's")]
    IsClone,
    /// The server is master, and cannot switch over.
    #[error("this server is the group's master, and {0}")]
    Switchover(Rejection),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RoleRequest {
    id: RequestId,
    /// `None` requests a promotion.
    master: Option<Endpoint>,
    deadline: Time,
}

impl Node {
    /// `REPLICAOF` on a server of a group; `None` is `NO ONE`. `Ok` means that it has that role, or will get
    /// it once that can lose no write. Follow it with an input.
    ///
    /// While [`Node::has_live_master`], the change is a switchover and is quick: delay the reply until the
    /// role has changed. Otherwise it may depend on commands to the other servers: reply at once.
    pub fn request_role(&mut self, master: Option<Endpoint>) -> Result<(), RoleRequestError> {
        if self.leader.is_some() {
            let switchover =
                master.as_ref().map_or(Ok(()), |target| self.start_switchover(Some(target), None));
            // Without its voters it may have been replaced, which it would learn from the server at that
            // address.
            if switchover.is_ok() || self.has_voter_majority() {
                return switchover.map_err(RoleRequestError::Switchover);
            }
        }
        let live_master = self
            .configuration()
            .filter(|_| self.is_master_connected())
            .map(|configuration| configuration.master.addr.clone());
        let timeout = match (live_master, &master) {
            (Some(addr), Some(requested_addr))
                if *requested_addr == addr || self.server_state.replicaof == master =>
            {
                return Ok(());
            }
            (Some(addr), Some(_)) => return Err(RoleRequestError::HasMaster(addr)),
            (Some(addr), None) if !self.server_state.is_link_up || self.get_priority() == 0 => {
                return Err(RoleRequestError::NotInSync(addr));
            }
            (Some(_), None) => SWITCHOVER_TIMEOUT,
            (None, None) if self.is_clone() => return Err(RoleRequestError::IsClone),
            (None, _) => REQUEST_TIMEOUT,
        };
        let id = RequestId::generate(&mut self.seed);
        let deadline = self.clock.now + timeout;
        self.role_request = Some(RoleRequest { id, master, deadline });
        Ok(())
    }

    /// Whether this server is the master, or receives its heartbeats.
    pub fn has_live_master(&self) -> bool {
        self.leader.is_some() || self.is_master_connected()
    }

    /// Whether this replica receives its master's heartbeats, and its replication link has finished its sync.
    pub fn is_replicating(&self) -> bool {
        self.is_master_connected() && self.server_state.is_link_up
    }

    pub(super) fn expire_role_request(&mut self) {
        let now = self.clock.now;
        let is_master = self.leader.is_some();
        let has_master = self.is_master_connected() || is_master && self.has_voter_majority();
        // An address is useful for as long as there is no master.
        self.role_request.take_if(|request| match request.master {
            Some(_) => has_master || is_master && now >= request.deadline,
            None => is_master || now >= request.deadline,
        });
    }

    pub(super) fn get_requested_master(&self) -> Option<&Endpoint> {
        self.role_request.as_ref()?.master.as_ref()
    }

    /// Identifies a pending `REPLICAOF NO ONE`.
    pub(super) fn get_promotion_request_id(&self) -> Option<RequestId> {
        self.role_request.as_ref().filter(|request| request.master.is_none()).map(|request| request.id)
    }
}
