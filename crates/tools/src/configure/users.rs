//! `user set`, `user delete` and `user rotate`.

use std::path::Path;

use kvd_config::UserDefinition;
use kvd_engine::hash_password;
use kvd_resp::Value;

use super::acl_roles::{AclRoles, expand_roles};
use super::logins::{Login, accepts_password, list_logins};
use super::nodes::{Node, NodeSelection, NodeSet, NodeSource, parse_users};
use super::settings::CATCH_UP_ADVICE;
use super::steps::{Executor, Step, build_request};
use super::{ConfigureError, UserOptions, read_lines};
use crate::Error;
use crate::admin::Output;

/// A disabled user on which a node tries rules. It is created and deleted in one write.
const SCRATCH_USER: &str = "kvd-rule-check";
const OPERATOR_REQUESTS: &[&str] = &["INFO", "ACL LIST", "ACL SETUSER x"];

/// What `user set` was given.
pub(super) struct UserRequest {
    /// `None` keeps the permissions.
    rules: Option<Vec<Vec<u8>>>,
    /// Rules that replace the passwords. If there are none here or in `rules`, the passwords stay.
    password_rules: Vec<Vec<u8>>,
}

fn is_password_rule(rule: &[u8]) -> bool {
    matches!(rule, [b'>' | b'<' | b'#' | b'!', ..])
}

/// The nodes check the rules on another user, so `--dry-run` would not notice an invalid name.
pub(super) fn parse_user_name(name: &str) -> Result<String, ConfigureError> {
    let is_valid = !name.is_empty() && !name.bytes().any(|byte| byte.is_ascii_whitespace() || byte == 0);
    is_valid.then(|| name.into()).ok_or(ConfigureError::Usage("a user name without spaces"))
}

/// An invisible character is rarely intended, and would lock out the clients that lack it.
pub(super) fn read_passwords(path: &Path, target: &UserOptions) -> Result<Vec<String>, Error> {
    let passwords = read_lines(path)?;
    let is_suspect = |password: &String| password.trim() != password || password.contains(char::is_control);
    match passwords.iter().position(is_suspect).filter(|_| !target.change.force) {
        Some(index) => {
            Err(ConfigureError::InvisibleCharacter { path: path.into(), number: index + 1 }.into())
        }
        None => Ok(passwords),
    }
}

/// Splits `lines` into rules. A `#` on its own begins a comment, whereas `#HASH` is a rule. The rules may follow
/// `user NAME`, as in an ACL file.
fn split_rules<'a>(lines: impl IntoIterator<Item = &'a str>, name: &str) -> Vec<Vec<u8>> {
    let words =
        lines.into_iter().flat_map(|line| line.split_ascii_whitespace().take_while(|word| *word != "#"));
    let words = Vec::from_iter(words);
    words.strip_prefix(&["user", name]).unwrap_or(&words).iter().map(|&word| word.into()).collect()
}

impl UserRequest {
    pub fn read(
        target: &UserOptions,
        argument: Option<&str>,
        rules_file: Option<&Path>,
        password_file: Option<&Path>,
    ) -> Result<Self, Error> {
        let mut rules = argument.map(|text| split_rules(text.lines(), &target.name));
        if rules.iter().flatten().any(|rule| is_password_rule(rule)) {
            return Err(ConfigureError::Usage(
                "passwords in --new-password-file, since other local users can see arguments",
            )
            .into());
        }
        if let Some(path) = rules_file {
            rules =
                Some(split_rules(read_lines(path)?.iter().flat_map(|line| line.split('\r')), &target.name));
        }
        let passwords =
            password_file.map(|path| read_passwords(path, target)).transpose()?.unwrap_or_default();
        let to_rule = |password: &String| [b"#", &hash_password(password.as_bytes())[..]].concat();
        Ok(Self { rules, password_rules: passwords.iter().map(to_rule).collect() })
    }

    /// Returns all rules of the user, which is now defined as `old_user`. Only `on` enables a disabled one.
    fn build_rules(&self, old_user: Option<&UserDefinition>) -> Vec<Vec<u8>> {
        let mut kept = old_user.cloned().unwrap_or_else(|| UserDefinition::parse(["on"]));
        let rules = self.rules.iter().flatten().chain(&self.password_rules);
        if self.rules.is_some() {
            kept.permissions = Vec::new();
        }
        if rules.clone().any(|rule| is_password_rule(rule)) {
            (kept.accepts_any_password, kept.password_hashes) = Default::default();
        }
        kept.format_rules().into_iter().chain(rules.cloned()).collect()
    }
}

/// Returns the user that `rules` define on `node`, and those of `requests` that it could not run.
async fn try_rules(
    node: &mut Node,
    rules: Vec<Vec<u8>>,
    requests: &[&'static str],
) -> Result<(UserDefinition, Vec<&'static str>), Error> {
    let mut states = rules.iter().map(|rule| rule.to_ascii_lowercase());
    let is_enabled =
        states.rfind(|rule| matches!(&rule[..], b"on" | b"off" | b"reset")).is_some_and(|rule| rule == b"on");
    let mut bytes = Vec::new();
    let definition = build_request(
        &["ACL", "SETUSER", SCRATCH_USER, "reset", "resetchannels"],
        rules.into_iter().chain(["off".into()]),
    );
    kvd_resp::encode_request(&mut bytes, &definition);
    kvd_resp::encode_request(&mut bytes, ["ACL", "LIST"]);
    for request in requests {
        kvd_resp::encode_request(
            &mut bytes,
            Vec::from_iter(["ACL", "DRYRUN", SCRATCH_USER].into_iter().chain(request.split(' '))),
        );
    }
    kvd_resp::encode_request(&mut bytes, ["ACL", "DELUSER", SCRATCH_USER]);
    node.session.send_raw(&bytes).await?;
    let mut replies = Vec::new();
    for _ in 0..requests.len() + 3 {
        replies.push(node.session.receive().await?);
    }
    let user = parse_users(&replies[1])
        .remove(SCRATCH_USER.as_bytes())
        .filter(|_| !matches!(replies[0], Value::Error(_)));
    let user = user.ok_or_else(|| node.session.build_reply_error("ACL SETUSER", &replies[0]))?;
    let denials = requests.iter().zip(&replies[2..]).filter(|(_, reply)| matches!(reply, Value::Bulk(_)));
    Ok((UserDefinition { is_enabled, ..user }, denials.map(|(request, _)| *request).collect()))
}

/// Fails if one of `logins`, or this tool, would be locked out once `node` has `new_roles`, and `new_user` as the
/// user `name`.
pub(super) async fn check_lockout(
    node: &mut Node,
    logins: &[Login],
    name: &[u8],
    new_user: Option<&UserDefinition>,
    new_roles: &AclRoles,
) -> Result<(), Error> {
    let old_user = node.users.get(name).map(|user| expand_roles(user, &node.acl_roles));
    let new_user = new_user.map(|user| expand_roles(user, new_roles));
    let new_user = new_user.as_ref();
    let Some(old_user) = old_user.filter(|old_user| Some(old_user) != new_user) else {
        return Ok(());
    };
    let logins =
        logins.iter().filter(|login| login.user == name && login.kind.is_to_sentinels == node.is_sentinel());
    let mut dependents = Vec::from_iter(logins.map(|login| {
        let keeps_login = |new_user: &UserDefinition| match &login.password {
            Some(password) => accepts_password(new_user, password) || !accepts_password(&old_user, password),
            None => new_user.accepts_logins_of(&old_user),
        };
        (login.kind.clients, login.kind.requests, new_user.is_some_and(keeps_login))
    }));
    if node.session.call(&["ACL", "WHOAMI"]).await?.as_bytes() == Some(name) {
        dependents.push(("these tools", OPERATOR_REQUESTS, new_user.is_some_and(|user| user.is_enabled)));
    }
    dependents.sort();
    dependents.dedup();
    for (clients, requests, keeps_login) in dependents {
        let loss = match new_user.filter(|_| keeps_login) {
            None => Some("that login".into()),
            Some(new_user) => {
                let (_, old_denials) = try_rules(node, old_user.format_rules(), requests).await?;
                let (_, denials) = try_rules(node, new_user.format_rules(), requests).await?;
                denials
                    .iter()
                    .find(|request| !old_denials.contains(request))
                    .map(|request| format!("the permission for `{request}`"))
            }
        };
        if let Some(loss) = loss {
            let user = name.escape_ascii().to_string();
            return Err(ConfigureError::Lockout { address: node.address.clone(), user, clients, loss }.into());
        }
    }
    Ok(())
}

/// The sentinels are needed for the servers' users too, since they log in there.
async fn connect_for_users(node_source: NodeSource<'_>, selection: NodeSelection) -> Result<NodeSet, Error> {
    if selection == NodeSelection::Sentinels {
        return NodeSet::connect(node_source, selection).await;
    }
    NodeSet::connect(node_source, NodeSelection::All).await
}

/// Without a `request`, it deletes the user.
pub(super) async fn set_user(
    node_source: NodeSource<'_>,
    target: &UserOptions,
    request: Option<&UserRequest>,
    output: Output,
) -> Result<u8, Error> {
    let mut set = connect_for_users(node_source, target.on).await?;
    let logins = if target.change.force { Vec::new() } else { list_logins(&mut set).await? };
    let name = target.name.as_bytes();
    // A node that has missed the user's creation gets the passwords that the others have.
    let fallback_user = set
        .nodes
        .iter()
        .filter(|node| target.on.includes(node.role))
        .rev()
        .find_map(|node| node.users.get(name))
        .cloned();
    let mut steps = Vec::new();
    for (index, node) in set.nodes.iter_mut().enumerate().filter(|(_, node)| target.on.includes(node.role)) {
        let mut new_user = None;
        if let Some(request) = request {
            let rules = request.build_rules(node.users.get(name).or(fallback_user.as_ref()));
            let (user, _) = try_rules(node, rules, &[]).await?;
            if user.is_enabled
                && !user.accepts_any_password
                && user.password_hashes.is_empty()
                && !target.change.force
            {
                return Err(ConfigureError::NoPassword(target.name.clone()).into());
            }
            new_user = Some(user);
        }
        if !target.change.force {
            let roles = node.acl_roles.clone();
            check_lockout(node, &logins, name, new_user.as_ref(), &roles).await?;
        }
        steps.push((index, Step::DefineUser(name.into(), new_user, None)));
    }
    set.absent_nodes.retain(|node| target.on.includes(node.role));
    let mut executor = Executor::new(set, target.change);
    executor.run_steps(&steps).await?;
    Ok(executor.report(CATCH_UP_ADVICE, output))
}

/// Each phase ends on all nodes before the next begins, so every login is valid at every moment.
pub(super) async fn rotate_password(
    node_source: NodeSource<'_>,
    target: &UserOptions,
    password: &str,
    should_retire: bool,
    output: Output,
) -> Result<u8, Error> {
    let mut set = connect_for_users(node_source, target.on).await?;
    let name = target.name.as_bytes();
    let is_cluster = matches!(node_source, NodeSource::Cluster(_));
    let mut logins = list_logins(&mut set).await?;
    logins.retain(|login| {
        let is_selected = target.on == NodeSelection::All
            || login.kind.is_to_sentinels == (target.on == NodeSelection::Sentinels);
        login.user == name
            && is_selected
            && (login.password.is_some() || is_cluster || set.nodes[login.node_index].is_sentinel())
    });
    let hash = hash_password(password.as_bytes()).to_vec();
    let (mut additions, mut retirements) = (Vec::new(), Vec::new());
    for (index, node) in set.nodes.iter().enumerate().filter(|(_, node)| target.on.includes(node.role)) {
        let user = node.users.get(name).filter(|user| !user.accepts_any_password).cloned();
        let mut user = user.ok_or_else(|| ConfigureError::NothingToRotate {
            address: node.address.clone(),
            user: target.name.clone(),
        })?;
        user.password_hashes.insert(hash.clone());
        additions.push((index, Step::DefineUser(name.into(), Some(user.clone()), None)));
        user.password_hashes = [hash.clone()].into();
        retirements.push((index, Step::DefineUser(name.into(), Some(user), Some(password.into()))));
    }
    set.absent_nodes.retain(|node| {
        target.on.includes(node.role) || !logins.is_empty() && target.on == NodeSelection::Servers
    });
    // An absent node could return as the master without the new password, or still log in with the old one.
    let is_complete = set.absent_nodes.is_empty();
    let mut executor = Executor::new(set, target.change);
    executor.run_steps(&additions).await?;
    if is_complete {
        let to_step = |login: &Login| {
            (login.node_index, Step::Set(vec![(login.kind.password_setting.into(), password.into())]))
        };
        executor.run_steps(&Vec::from_iter(logins.iter().map(to_step))).await?;
    }
    if is_complete && should_retire {
        executor.run_steps(&retirements).await?;
    }
    let exit_code = executor.report("The new password is not valid everywhere, so do not use it yet. Repeat this command when those nodes are back.", output);
    if is_complete && !target.change.dry_run {
        output.print_text(match should_retire {
            true => "Only the new password is valid.",
            false => "The old password is still valid. Once all clients use the new one, repeat this with --retire.",
        });
    }
    Ok(exit_code)
}
