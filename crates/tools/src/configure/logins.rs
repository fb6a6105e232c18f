//! The credentials with which the nodes log in to each other.

use std::collections::BTreeMap;

use kvd_config::UserDefinition;
use kvd_engine::hash_password;

use super::ConfigureError;
use super::nodes::NodeSet;
use super::settings::Assignment;
use crate::Error;
use crate::admin::fields::ReplyFields;

/// One kind of link between nodes.
pub(super) struct LinkKind {
    pub clients: &'static str,
    pub user_setting: &'static str,
    pub password_setting: &'static str,
    pub is_to_sentinels: bool,
    /// Requests that the user must stay able to run.
    pub requests: &'static [&'static str],
}

const REPLICA_LINK: LinkKind = LinkKind {
    clients: "the replicas",
    user_setting: "masteruser",
    password_setting: "masterauth",
    is_to_sentinels: false,
    requests: &["PSYNC ? -1", "REPLCONF", "PING"],
};
const MONITOR_LINK: LinkKind = LinkKind {
    clients: "the sentinels",
    user_setting: "auth-user",
    password_setting: "auth-pass",
    is_to_sentinels: false,
    requests: &[
        "PING",
        "INFO",
        "SLAVEOF NO ONE",
        "MULTI",
        "EXEC",
        "SUBSCRIBE __sentinel__:hello",
        "PUBLISH __sentinel__:hello x",
    ],
};
const PEER_LINK: LinkKind = LinkKind {
    clients: "the sentinels",
    user_setting: "sentinel-user",
    password_setting: "sentinel-pass",
    is_to_sentinels: true,
    requests: &["PING", "SENTINEL IS-MASTER-DOWN-BY-ADDR h 1 0 *", "PUBLISH __sentinel__:hello x"],
};

/// How the node with `node_index` logs in to others.
pub(super) struct Login {
    pub node_index: usize,
    pub kind: &'static LinkKind,
    pub user: Vec<u8>,
    /// `None` if it cannot be read.
    pub password: Option<Vec<u8>>,
}

pub(super) fn accepts_password(user: &UserDefinition, password: &[u8]) -> bool {
    user.is_enabled
        && (user.accepts_any_password || user.password_hashes.contains(&hash_password(password)[..]))
}

fn resolve_user(name: &[u8]) -> Vec<u8> {
    if name.is_empty() { b"default".into() } else { name.into() }
}

/// Returns the user of each sentinel's newest connection to a server, by the first 8 digits of its id. No
/// command returns `auth-user`.
async fn query_sentinel_users(set: &mut NodeSet) -> Result<BTreeMap<String, Vec<u8>>, Error> {
    let mut clients = Vec::new();
    for node in set.nodes.iter_mut().filter(|node| !node.is_sentinel()) {
        let list = node.session.call(&["CLIENT", "LIST"]).await?;
        let lines = String::from_utf8_lossy(list.as_bytes().unwrap_or_default());
        let lines = lines.lines().filter(|line| line.contains(" name=sentinel-"));
        clients.extend(lines.map(|line| ReplyFields::from_pairs(line.split(' '), '=')));
    }
    clients.sort_by_key(|client| (std::cmp::Reverse(client.get_number("age")), client.get_number("id")));
    let parse_client = |client: &ReplyFields| {
        let id = client.get_text("name").strip_suffix("-cmd")?.split('-').nth(1)?;
        Some((id.into(), client.get_text("user").into()))
    };
    Ok(clients.iter().filter_map(parse_client).collect())
}

pub(super) async fn list_logins(set: &mut NodeSet) -> Result<Vec<Login>, Error> {
    let has_both_kinds =
        [true, false].iter().all(|&kind| set.nodes.iter().any(|node| node.is_sentinel() == kind));
    let sentinel_users = if has_both_kinds { query_sentinel_users(set).await? } else { BTreeMap::new() };
    let mut logins = Vec::new();
    for (node_index, node) in set.nodes.iter_mut().enumerate() {
        let kind = if node.is_sentinel() { &PEER_LINK } else { &REPLICA_LINK };
        // Without it, sentinels and cluster nodes use `requirepass`.
        let password =
            Some(node.get_setting(kind.password_setting).to_vec()).filter(|password| !password.is_empty());
        logins.push(Login {
            node_index,
            kind,
            user: resolve_user(node.get_setting(kind.user_setting)),
            password,
        });
        if node.is_sentinel() && has_both_kinds {
            let id = node.session.call(&["SENTINEL", "MYID"]).await?;
            let user = id.as_str().and_then(|id| sentinel_users.get(id.get(..8)?));
            let user = user.ok_or_else(|| ConfigureError::UnknownLogin(node.address.clone()))?.clone();
            logins.push(Login { node_index, kind: &MONITOR_LINK, user, password: None });
        }
    }
    Ok(logins)
}

/// Fails if `assignments` change the credentials of a link to ones that a node would reject.
pub(super) async fn check_new_credentials(
    set: &mut NodeSet,
    assignments: &[Assignment],
) -> Result<(), Error> {
    let find_value = |name: &str| {
        assignments.iter().find(|(assigned, _)| assigned == name).map(|(_, value)| value.clone())
    };
    for kind in [&REPLICA_LINK, &MONITOR_LINK, &PEER_LINK] {
        let (user, password) = (find_value(kind.user_setting), find_value(kind.password_setting));
        let users = match (user, &password) {
            (None, None) => continue,
            (Some(_), None) => {
                return Err(ConfigureError::Usage("the user's password too, in --from-file").into());
            }
            (Some(user), _) => vec![resolve_user(&user)],
            (None, _) => {
                let logins = list_logins(set).await?.into_iter();
                logins
                    .filter(|login| login.kind.user_setting == kind.user_setting)
                    .map(|login| login.user)
                    .collect()
            }
        };
        let password = password.unwrap_or_default();
        for node in set.nodes.iter().filter(|node| node.is_sentinel() == kind.is_to_sentinels) {
            if !users
                .iter()
                .all(|name| node.users.get(name).is_some_and(|user| accepts_password(user, &password)))
            {
                return Err(ConfigureError::LoginRejected {
                    name: kind.password_setting,
                    address: node.address.clone(),
                }
                .into());
            }
        }
    }
    Ok(())
}
