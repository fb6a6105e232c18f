//! Applies a change to all nodes or to none, and stores it.

use kvd_config::{Settings, UserDefinition};
use kvd_resp::Value;
use serde_json::json;

use super::acl_roles::RESET_RULES;
use super::nodes::{Node, NodeSet, is_group_option};
use super::{ChangeOptions, ConfigureError};
use crate::admin::Output;
use crate::{Error, NodeError};

pub(super) const EXIT_INCOMPLETE: u8 = 4;

/// The change of one node. An index in [`NodeSet::nodes`] goes with it.
pub(super) enum Step {
    /// Settings, by canonical name.
    Set(Vec<(String, Vec<u8>)>),
    /// A user's name, its definition unless it is deleted, and the password that may replace `requirepass`.
    DefineUser(Vec<u8>, Option<UserDefinition>, Option<Vec<u8>>),
    /// An ACL role's name, and its rules unless it is deleted.
    DefineRole(Vec<u8>, Option<Vec<Vec<u8>>>),
}

pub(super) fn build_request(words: &[&str], args: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    words.iter().map(|word| Vec::from(*word)).chain(args).collect()
}

impl Step {
    /// Returns the step that restores the state in which `node` was last read. `auth-pass` cannot be read.
    fn invert(&self, node: &Node) -> Self {
        match self {
            Self::Set(pairs) => Self::Set(
                pairs
                    .iter()
                    .filter_map(|(name, _)| Some((name.clone(), node.settings.get(name)?.clone())))
                    .collect(),
            ),
            Self::DefineUser(name, ..) => Self::DefineUser(
                name.clone(),
                node.users.get(name).cloned(),
                node.settings.get("requirepass").cloned(),
            ),
            Self::DefineRole(name, _) => Self::DefineRole(name.clone(), node.acl_roles.get(name).cloned()),
        }
    }

    /// Whether it would change `node`. A value that cannot be read does not count.
    fn changes(&self, node: &Node) -> bool {
        match self {
            Self::Set(pairs) => pairs.iter().any(|(name, value)| {
                let mut parsed = Settings::default();
                let normalized = parsed
                    .set(&[(name.as_bytes(), &value[..])])
                    .ok()
                    .and_then(|()| parsed.get(|known| known == name).pop());
                node.settings
                    .get(name)
                    .is_some_and(|old| old != value && normalized.is_none_or(|(_, new)| *old != new))
            }),
            Self::DefineUser(name, definition, _) => node.users.get(name) != definition.as_ref(),
            Self::DefineRole(name, rules) => node.acl_roles.get(name) != rules.as_ref(),
        }
    }

    async fn apply(&self, node: &mut Node, group: &str) -> Result<(), Error> {
        let flatten = |pairs: &[&(String, Vec<u8>)]| {
            Vec::from_iter(pairs.iter().flat_map(|(name, value)| [name.as_str().into(), value.clone()]))
        };
        let mut requests = Vec::new();
        match self {
            Self::Set(pairs) => {
                let (group_pairs, pairs): (Vec<_>, Vec<_>) =
                    pairs.iter().partition(|(name, _)| is_group_option(name));
                let command = &["SENTINEL", "CONFIG", "SET"][usize::from(!node.is_sentinel())..];
                requests.extend((!pairs.is_empty()).then(|| build_request(command, flatten(&pairs))));
                requests.extend(
                    (!group_pairs.is_empty())
                        .then(|| build_request(&["SENTINEL", "SET", group], flatten(&group_pairs))),
                );
            }
            Self::DefineUser(name, None, _) => {
                requests.push(build_request(&["ACL", "DELUSER"], [name.clone()]))
            }
            Self::DefineUser(name, Some(user), password) => {
                // The rules of ACL LIST assume a user without channels, whatever `acl-pubsub-default` is.
                let rules = [name.clone(), "reset".into(), "resetchannels".into()]
                    .into_iter()
                    .chain(user.format_rules());
                let has_requirepass = name == b"default" && !node.get_setting("requirepass").is_empty();
                let password = password
                    .clone()
                    .filter(|password| has_requirepass && super::logins::accepts_password(user, password));
                requests.extend(
                    password.map(|password| build_request(&["CONFIG", "SET", "requirepass"], [password])),
                );
                requests.push(build_request(&["ACL", "SETUSER"], rules));
            }
            Self::DefineRole(name, None) => requests.push(build_request(&["ACL", "DELROLE"], [name.clone()])),
            Self::DefineRole(name, Some(rules)) => {
                let args = [vec![name.clone()], build_request(&RESET_RULES, rules.clone())].concat();
                requests.push(build_request(&["ACL", "SETROLE"], args));
            }
        }
        for request in requests {
            match node.session.try_call(&request).await? {
                // A sentinel with a read-only config file has applied it.
                Value::Error(error) if !error.starts_with("ERR Failed to save config") => {
                    return Err(node.session.build_error(NodeError::ErrorReply(error)));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Redis, Valkey and kvd 0.1.0 can only rewrite a whole file.
    async fn rewrite_file(&self, node: &mut Node) -> Result<(), Error> {
        let is_acl_change = !matches!(self, Self::Set(_));
        let has_acl_file = is_acl_change && !node.get_setting("aclfile").is_empty();
        if has_acl_file {
            node.session.call(&["ACL", "SAVE"]).await?;
        }
        if node.is_sentinel() && is_acl_change {
            // It fails if the sentinel has no ACL file, which cannot be queried.
            node.session.try_call(&["ACL", "SAVE"]).await?;
        }
        let request = if node.is_sentinel() { ["SENTINEL", "FLUSHCONFIG"] } else { ["CONFIG", "REWRITE"] };
        node.session
            .call(&request)
            .await
            .map(drop)
            .or_else(|error| if has_acl_file { Ok(()) } else { Err(error) })
    }

    /// Fails if `node` cannot store a change. Without `ACL STORE`, only a rewrite shows that, so a dry run skips it.
    async fn check_storable(&self, node: &mut Node, is_dry_run: bool) -> Result<(), Error> {
        let is_supported = send_store_request(node, &build_request(&["ACL", "STORE"], [])).await?;
        if is_supported || is_dry_run { Ok(()) } else { self.rewrite_file(node).await }
    }

    async fn store(&self, node: &mut Node, group: &str) -> Result<(), Error> {
        let request = match self {
            Self::Set(pairs) if pairs.is_empty() => return Ok(()),
            Self::Set(pairs) => {
                let command =
                    if node.is_sentinel() { &["SENTINEL", "STORE", group][..] } else { &["CONFIG", "STORE"] };
                build_request(command, pairs.iter().map(|(name, _)| name.as_str().into()))
            }
            Self::DefineUser(name, _, password) => {
                build_request(&["ACL", "STORE"], [name.clone()].into_iter().chain(password.clone()))
            }
            Self::DefineRole(name, _) => build_request(&["ACL", "STOREROLE"], [name.clone()]),
        };
        let is_supported = send_store_request(node, &request).await?;
        if is_supported { Ok(()) } else { self.rewrite_file(node).await }
    }
}

/// Returns false if `node` lacks the `STORE` subcommand in `request`.
async fn send_store_request(node: &mut Node, request: &[Vec<u8>]) -> Result<bool, Error> {
    match node.session.try_call(request).await? {
        Value::Error(error) if error.to_lowercase().starts_with("err unknown") => Ok(false),
        Value::Error(error) => Err(node.session.build_error(NodeError::ErrorReply(error))),
        _ => Ok(true),
    }
}

/// Runs the phases of one command, and reports their outcome.
pub(super) struct Executor {
    pub set: NodeSet,
    options: ChangeOptions,
    /// For each node: `None` if no step was for it, or else whether one has changed it.
    outcomes: Vec<Option<bool>>,
}

impl Executor {
    pub fn new(set: NodeSet, options: ChangeOptions) -> Self {
        Self { outcomes: vec![None; set.nodes.len()], set, options }
    }

    /// Applies and stores `steps`. If one fails, those before it are undone.
    pub async fn run_steps(&mut self, steps: &[(usize, Step)]) -> Result<(), Error> {
        let NodeSet { nodes, group, .. } = &mut self.set;
        let should_store = !self.options.temporary;
        for (index, step) in steps {
            let node = &mut nodes[*index];
            *self.outcomes[*index].get_or_insert(false) |= step.changes(node);
            if should_store {
                step.check_storable(node, self.options.dry_run)
                    .await
                    .map_err(|error| ConfigureError::NotStorable(error.into()))?;
            }
        }
        if self.options.dry_run {
            return Ok(());
        }
        let (mut applied_count, mut stored_count) = (0, 0);
        let attempt = async {
            for (index, step) in steps {
                step.apply(&mut nodes[*index], group).await?;
                applied_count += 1;
            }
            for (index, step) in steps.iter().filter(|_| should_store) {
                step.store(&mut nodes[*index], group).await?;
                stored_count += 1;
            }
            Ok::<_, Error>(())
        };
        let Err(cause) = attempt.await else {
            for node in nodes {
                node.refresh(group).await?;
            }
            return Ok(());
        };
        // Without a reply, the failed step may have been applied.
        let is_refusal = matches!(cause, Error::Node { cause: NodeError::ErrorReply(_), .. });
        let mut undo_error = None;
        for (step_index, (index, step)) in
            steps.iter().enumerate().take(applied_count + usize::from(!is_refusal)).rev()
        {
            let node = &mut nodes[*index];
            let inverse = step.invert(node);
            let mut result = inverse.apply(node, group).await;
            if result.is_ok() && step_index < stored_count {
                result = inverse.store(node, group).await;
            }
            undo_error = undo_error.or(result.err());
        }
        Err(Error::Configure(match undo_error {
            None => ConfigureError::Undone(cause.into()),
            Some(error) => ConfigureError::PartlyApplied { cause: cause.into(), undo_error: error.into() },
        }))
    }

    /// Prints each node's outcome, and returns the exit code. `advice` is for the case that nodes are absent.
    pub fn report(&self, advice: &str, output: Output) -> u8 {
        let mut entries = Vec::new();
        for (node, outcome) in self.set.nodes.iter().zip(&self.outcomes) {
            let Some(is_changed) = *outcome else { continue };
            let verb = if self.options.dry_run { "would change" } else { "changed" };
            output.print_text(format_args!(
                "{} {}: {}",
                node.role,
                node.address,
                if is_changed { verb } else { "unchanged" }
            ));
            entries.push(json!({ "address": node.address.to_string(), "role": node.role, "changed": is_changed, "error": null }));
        }
        for node in &self.set.absent_nodes {
            output.print_text(format_args!("MISSED by {} {}", node.role, node.error));
            entries.push(json!({ "address": node.address.to_string(), "role": node.role, "changed": false, "error": node.error.to_string() }));
        }
        let is_done = self.set.absent_nodes.is_empty();
        output.print_json(
            json!({ "changed": self.outcomes.contains(&Some(true)), "done": is_done, "nodes": entries }),
        );
        if is_done {
            return 0;
        }
        output.print_progress(advice);
        EXIT_INCOMPLETE
    }
}
