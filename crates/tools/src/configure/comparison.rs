//! `config get`, `config diff`, `config sync` and `user list`: the values that the nodes have.

use std::collections::{BTreeMap, BTreeSet};

use kvd_config::{Endpoint, Settings, UserDefinition};
use kvd_engine::Glob;
use serde::Serialize;
use serde_json::json;

use super::logins::Login;
use super::nodes::{Node, NodeSelection, NodeSet, NodeSource, is_per_node, is_secret};
use super::settings::{CATCH_UP_ADVICE, check_values, find_load};
use super::steps::{EXIT_INCOMPLETE, Executor, Step};
use super::{ChangeOptions, ConfigureError, logins, users};
use crate::admin::Output;
use crate::admin::text::format_table;
use crate::{Error, print_line};

#[derive(Clone, PartialEq)]
enum ItemValue {
    Setting(Vec<u8>),
    User(Option<UserDefinition>),
    AclRole(Option<Vec<Vec<u8>>>),
}

/// One setting, user or ACL role, on either the servers or the sentinels.
struct Item {
    name: Vec<u8>,
    is_on_sentinels: bool,
    /// Each distinct value, with the indexes of the nodes that have it.
    variants: Vec<(ItemValue, Vec<usize>)>,
}

#[derive(Serialize)]
struct Row {
    kind: &'static str,
    name: String,
    on: &'static str,
    value: String,
    nodes: Vec<String>,
    #[serde(skip)]
    is_uniform: bool,
}

impl Item {
    fn format_name(&self) -> String {
        String::from_utf8_lossy(&self.name).into()
    }

    fn format_kind(&self) -> &'static str {
        match self.variants[0].0 {
            ItemValue::Setting(_) => "setting",
            ItemValue::User(_) => "user",
            ItemValue::AclRole(_) => "role",
        }
    }

    fn is_acl(&self) -> bool {
        !matches!(self.variants[0].0, ItemValue::Setting(_))
    }

    /// `requirepass` is compared as the default user.
    fn is_drift(&self) -> bool {
        let name = self.format_name();
        let is_exempt = is_per_node(&name) || Settings::has_no_effect(&name) || name == "requirepass";
        self.variants.len() > 1 && (self.is_acl() || !is_exempt)
    }

    fn format_value(&self, value: &ItemValue) -> String {
        match value {
            ItemValue::Setting(value) if is_secret(&self.format_name()) && !value.is_empty() => "***".into(),
            ItemValue::Setting(value) => String::from_utf8_lossy(value).into(),
            ItemValue::User(None) | ItemValue::AclRole(None) => "(missing)".into(),
            ItemValue::AclRole(Some(rules)) => String::from_utf8_lossy(&rules.join(&b' ')).into(),
            ItemValue::User(Some(user)) => {
                let rules = user
                    .format_rules()
                    .into_iter()
                    .map(|rule| if rule.starts_with(b"#") { ">***".into() } else { rule });
                String::from_utf8_lossy(&Vec::from_iter(rules).join(&b' ')).into()
            }
        }
    }
}

fn collect_items(set: &NodeSet) -> Vec<Item> {
    let mut items = Vec::new();
    for is_on_sentinels in [false, true] {
        let nodes = set.nodes.iter().enumerate().filter(|(_, node)| node.is_sentinel() == is_on_sentinels);
        let mut add_item = |name: &[u8], get_value: &dyn Fn(&Node) -> Option<ItemValue>| {
            let mut variants: Vec<(ItemValue, Vec<usize>)> = Vec::new();
            for (index, value) in nodes.clone().filter_map(|(index, node)| Some((index, get_value(node)?))) {
                match variants.iter_mut().find(|(known, _)| *known == value) {
                    Some((_, indexes)) => indexes.push(index),
                    None => variants.push((value, vec![index])),
                }
            }
            items.push(Item { name: name.into(), is_on_sentinels, variants });
        };
        for name in BTreeSet::from_iter(nodes.clone().flat_map(|(_, node)| node.settings.keys())) {
            add_item(name.as_bytes(), &|node| node.settings.get(name).cloned().map(ItemValue::Setting));
        }
        for name in BTreeSet::from_iter(nodes.clone().flat_map(|(_, node)| node.users.keys())) {
            add_item(name, &|node| Some(ItemValue::User(node.users.get(name).cloned())));
        }
        for name in BTreeSet::from_iter(nodes.clone().flat_map(|(_, node)| node.acl_roles.keys())) {
            add_item(name, &|node| Some(ItemValue::AclRole(node.acl_roles.get(name).cloned())));
        }
    }
    items
}

/// Prints the items that satisfy `filter`. Returns their number, and the exit code for the absent nodes.
fn print_items(set: &NodeSet, filter: impl Fn(&Item) -> bool, output: Output) -> (usize, u8) {
    let mut rows = Vec::new();
    for item in collect_items(set).into_iter().filter(filter) {
        rows.extend(item.variants.iter().map(|(value, indexes)| Row {
            kind: item.format_kind(),
            name: item.format_name(),
            on: if item.is_on_sentinels { "sentinels" } else { "servers" },
            value: item.format_value(value),
            nodes: indexes.iter().map(|&index| set.nodes[index].address.to_string()).collect(),
            is_uniform: item.variants.len() == 1,
        }));
    }
    let absent_addresses = Vec::from_iter(set.absent_nodes.iter().map(|node| node.address.to_string()));
    output.print_json(json!({ "values": rows, "unasked": absent_addresses }));
    let format_row = |row: &Row| {
        let nodes = if row.is_uniform { row.on.into() } else { row.nodes.join(", ") };
        [row.kind.into(), row.name.clone(), nodes, row.value.clone()]
    };
    if !output.is_json && !rows.is_empty() {
        print_line(format_table(["KIND", "NAME", "NODES", "VALUE"], rows.iter().map(format_row)));
    }
    set.absent_nodes
        .iter()
        .for_each(|node| output.print_progress(format_args!("No reply from {} {}", node.role, node.error)));
    (rows.len(), if absent_addresses.is_empty() { 0 } else { EXIT_INCOMPLETE })
}

pub(super) async fn print_settings(
    node_source: NodeSource<'_>,
    patterns: &[String],
    output: Output,
) -> Result<u8, Error> {
    let set = NodeSet::connect(node_source, NodeSelection::All).await?;
    let patterns =
        Vec::from_iter(patterns.iter().map(|pattern| Settings::get_canonical_name(pattern.as_bytes())));
    let is_match = |item: &Item| {
        !item.is_acl() && patterns.iter().any(|pattern| Glob::new(pattern.as_bytes()).matches(&item.name))
    };
    match print_items(&set, is_match, output) {
        (0, _) if !output.is_json => Err(ConfigureError::Usage("a pattern that matches a setting").into()),
        (_, exit_code) => Ok(exit_code),
    }
}

pub(super) async fn print_users(
    node_source: NodeSource<'_>,
    selection: NodeSelection,
    output: Output,
) -> Result<u8, Error> {
    Ok(print_items(&NodeSet::connect(node_source, selection).await?, Item::is_acl, output).1)
}

pub(super) async fn print_differences(node_source: NodeSource<'_>, output: Output) -> Result<u8, Error> {
    match print_items(&NodeSet::connect(node_source, NodeSelection::All).await?, Item::is_drift, output) {
        (0, exit_code) => {
            output.print_text("The nodes that reply have the same settings, users and roles.");
            Ok(exit_code)
        }
        _ => Ok(1),
    }
}

/// Fails if the users and roles that `steps` define would lock out one of `logins`, or this tool.
async fn check_lockouts(set: &mut NodeSet, logins: &[Login], steps: &[(usize, Step)]) -> Result<(), Error> {
    for (node_index, node) in set.nodes.iter_mut().enumerate() {
        let mut new_users =
            BTreeMap::from_iter(node.users.clone().into_iter().map(|(name, user)| (name, Some(user))));
        let mut new_roles = node.acl_roles.clone();
        for (_, step) in steps.iter().filter(|(index, _)| *index == node_index) {
            match step {
                Step::DefineUser(name, user, _) => _ = new_users.insert(name.clone(), user.clone()),
                Step::DefineRole(name, Some(rules)) => _ = new_roles.insert(name.clone(), rules.clone()),
                Step::DefineRole(_, None) | Step::Set(_) => {}
            }
        }
        for (name, user) in &new_users {
            users::check_lockout(node, logins, name, user.as_ref(), &new_roles).await?;
        }
    }
    Ok(())
}

/// The default source is the majority, not the master, which may be the node that has missed a change.
pub(super) async fn sync_nodes(
    node_source: NodeSource<'_>,
    source: Option<&Endpoint>,
    options: ChangeOptions,
    output: Output,
) -> Result<u8, Error> {
    let mut set = NodeSet::connect(node_source, NodeSelection::All).await?;
    let find_index = |address: &Endpoint| {
        set.nodes
            .iter()
            .position(|node| node.address == *address)
            .ok_or_else(|| ConfigureError::UnknownNode(address.clone()))
    };
    let source_index = source.map(find_index).transpose()?;
    let logins = if options.force { Vec::new() } else { logins::list_logins(&mut set).await? };
    let mut steps = Vec::new();
    let mut assignments = vec![Vec::new(); set.nodes.len()];
    for item in collect_items(&set).into_iter().filter(Item::is_drift) {
        let name = item.format_name();
        let node_count: usize = item.variants.iter().map(|(_, indexes)| indexes.len()).sum();
        let is_source = |indexes: &[usize]| {
            source_index.map_or(2 * indexes.len() > node_count, |index| indexes.contains(&index))
        };
        let value = match item.variants.iter().find(|(_, indexes)| is_source(indexes)) {
            _ if !item.is_acl() && Settings::needs_restart(&name) => {
                output.print_progress(format_args!("Skipped: {}.", ConfigureError::NeedsRestart(name)));
                continue;
            }
            Some((value, _)) => value,
            None if source.is_some() => continue,
            None => return Err(ConfigureError::NoMajority(name).into()),
        };
        for &index in
            item.variants.iter().filter(|(other, _)| other != value).flat_map(|(_, indexes)| indexes)
        {
            let node = &set.nodes[index];
            output.print_text(format_args!("{}: {name} becomes {}", node.address, item.format_value(value)));
            match value {
                ItemValue::Setting(value) => assignments[index].push((name.clone(), value.clone())),
                ItemValue::User(user) => {
                    steps.push((index, Step::DefineUser(item.name.clone(), user.clone(), None)));
                }
                ItemValue::AclRole(rules) => {
                    steps.push((index, Step::DefineRole(item.name.clone(), rules.clone())))
                }
            }
        }
    }
    // A role must exist for as long as a user holds it.
    steps.sort_by_key(|(_, step)| match step {
        Step::DefineRole(_, Some(_)) => 0,
        Step::DefineRole(_, None) => 2,
        _ => 1,
    });
    if !options.force {
        check_lockouts(&mut set, &logins, &steps).await?;
    }
    for (index, pairs) in assignments.into_iter().enumerate().filter(|(_, pairs)| !pairs.is_empty()) {
        check_values(&set.nodes[index], &pairs, find_load(&set.nodes[index], options))?;
        steps.push((index, Step::Set(pairs)));
    }
    let mut executor = Executor::new(set, options);
    executor.run_steps(&steps).await?;
    Ok(executor.report(CATCH_UP_ADVICE, output))
}
