//! Loads a node's users with kvd's parser, and checks that they have the permissions that a migration needs.

use std::collections::BTreeSet;

use kvd_config::Settings;
use kvd_engine::{CommandTable, Users};
use kvd_resp::Value;

use super::nodes::{Node, is_sentinel_client};
use super::outcome::Findings;
use crate::NodeError;
use crate::admin::fields::ReplyFields;
use crate::admin::report::Role;

/// These three lists follow "Permissions in a group" in docs/security.md.
const REPLICA_COMMANDS: &str = "psync replconf ping info";
const SENTINEL_COMMANDS: &str = "multi exec slaveof ping info subscribe publish client|setname client|kill \
                                 client|pause client|unpause";
const PEER_SENTINEL_COMMANDS: &str = "ping publish sentinel|myid sentinel|master \
                                      sentinel|is-master-down-by-addr sentinel|get-master-addr-by-name";

pub(super) async fn check_acl(
    node: &Node<'_>,
    table: &CommandTable,
    running_settings: Option<&Settings>,
    has_sentinels: bool,
    findings: &mut Findings<'_>,
) -> Result<(), NodeError> {
    if node.is_older_than((6, 0)) {
        return Ok(());
    }
    let reply = node.call(&["ACL", "LIST"]).await?;
    let lines = Vec::from_iter(reply.as_list().unwrap_or_default().iter().filter_map(Value::as_bytes));
    // The path is only the location in error messages.
    let settings =
        Settings { aclfile: Some("ACL LIST".into()), ..running_settings.cloned().unwrap_or_default() };
    let (users, errors) = Users::load_valid_users(table, &settings, &lines.join(&b'\n'));
    for error in errors {
        findings.add_blocker("", error, "change the rules on that line of ACL LIST");
    }
    for warning in &users.warnings {
        findings.add_warning("", warning, "nothing, unless you depend on it");
    }

    let check_permissions = |findings: &mut Findings, user: &str, purpose: &str, commands: &str| {
        let denied_commands =
            commands.split(' ').filter(|command| users.is_denied(table, user.as_bytes(), command));
        let rules = Vec::from_iter(denied_commands.map(|command| format!("+{command}"))).join(" ");
        if !rules.is_empty() {
            let message = format!("the user {user}, as which {purpose} log in, lacks {rules}");
            findings.add_blocker(user, message, "grant these permissions");
        }
    };
    let clients = node.fetch_clients().await?;
    let list_users = |is_selected: fn(&ReplyFields) -> bool| {
        BTreeSet::from_iter(
            clients.iter().filter(|client| is_selected(client)).filter_map(|client| client.get("user")),
        )
    };
    let commands = if node.role == Role::Sentinel { PEER_SENTINEL_COMMANDS } else { SENTINEL_COMMANDS };
    if has_sentinels && node.role == Role::Master && !clients.iter().any(is_sentinel_client) {
        let message = "no connection is named as a sentinel's, so the sentinels' user is unknown";
        findings.add_omission(message, "grant that user +client|setname and reconnect the sentinels");
    }
    for user in list_users(is_sentinel_client) {
        check_permissions(findings, user, "sentinels", commands);
    }
    if node.role == Role::Sentinel {
        return Ok(());
    }
    let mut replica_users = list_users(|client| {
        client.get_text("flags").contains('S') && !client.get_text("flags").contains('O')
    });
    replica_users.extend(str::from_utf8(&settings.masteruser).ok().filter(|user| !user.is_empty()));
    for user in replica_users {
        check_permissions(findings, user, "replicas", REPLICA_COMMANDS);
    }
    if running_settings.is_some() && settings.masterauth.is_empty() && !users.allows_anonymous_clients() {
        findings.add_blocker(
            "masterauth",
            "the server requires a password, but has no masterauth, so it cannot replicate after a switchover",
            "set masterauth on every server, including the master",
        );
    }
    Ok(())
}
