//! The logins of other nodes on the cluster bus.

use super::DEFAULT_USER;
use crate::{Client, ClientKind, Engine, Error, PeerInfo, Result};

/// What has let another node use the bus.
#[derive(Debug)]
pub struct NodeLogin {
    user_name: Vec<u8>,
    command: &'static str,
}

impl Engine {
    /// Checks the login of another node on the cluster bus, as for a client. An empty `password` sends no AUTH.
    ///
    /// The bus can change the topology and import keys, so it needs the permission for `CLUSTER MEET`. This
    /// server's own `masteruser` needs only that for `PSYNC`.
    pub fn authenticate_node(
        &mut self,
        peer: PeerInfo,
        user_name: &[u8],
        password: &[u8],
    ) -> Result<NodeLogin> {
        self.sessions().check_protected_mode(&peer)?;
        let Self { acl, cx, table, .. } = self;
        let mut client = Client { peer, kind: ClientKind::Control, ..Client::default() };
        acl.reset_authentication(&mut client);
        acl.authenticate_by_certificate(&mut client);
        if !password.is_empty() {
            let user_name = if user_name.is_empty() { DEFAULT_USER } else { user_name };
            acl.authenticate(cx, table, &mut client, b"AUTH", user_name, password)?;
        }
        if !acl.is_authenticated(&client) {
            return Err(Error::new("NOAUTH Authentication required."));
        }
        let user_name = client.user_name().to_vec();
        let mut commands =
            (user_name == cx.settings.masteruser).then_some("psync").into_iter().chain(["cluster|meet"]);
        match commands.find(|command| acl.can_run(table, &client, command)) {
            Some(command) => Ok(NodeLogin { user_name, command }),
            None => Err(Error::new(
                "NOPERM The cluster bus needs +cluster|meet, or +psync for this node's masteruser",
            )),
        }
    }

    /// Whether the user of `login` has since been deleted or disabled, or has lost its permission. As for a client,
    /// a new password changes nothing, so passwords can be rotated one node at a time.
    pub fn is_login_revoked(&self, login: &NodeLogin) -> bool {
        let user = self.acl.users.get(&login.user_name);
        user.is_none_or(|user| !user.is_enabled || !user.can_run(&self.table, login.command))
    }
}
