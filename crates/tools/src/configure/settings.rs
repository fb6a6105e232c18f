//! `config set`.

use kvd_config::{Endpoint, GroupSettings, Load, ServerProfile, Settings};

use super::nodes::{
    Node, NodeSelection, NodeSet, NodeSource, is_group_option, is_per_node, is_secret, is_sentinel_setting,
};
use super::steps::{Executor, Step};
use super::{ChangeOptions, ConfigureError, logins, read_lines};
use crate::Error;
use crate::admin::Output;
use crate::admin::report::Role;

pub(super) const CATCH_UP_ADVICE: &str =
    "When those nodes are back, repeat this command, or run `config sync`.";

/// A canonical name, and a value.
pub(super) type Assignment = (String, Vec<u8>);

pub(super) fn parse_assignments(
    words: &[String],
    files: &[String],
    is_for_one_node: bool,
) -> Result<Vec<Assignment>, Error> {
    let (pairs, remainder) = words.as_chunks();
    if !remainder.is_empty() || words.is_empty() && files.is_empty() {
        return Err(ConfigureError::Usage("pairs of NAME and VALUE; quote a value that has spaces").into());
    }
    let check_name = |name: &str, is_argument: bool| match Settings::get_canonical_name(name.as_bytes()) {
        name if name == "requirepass" => Err(ConfigureError::Requirepass),
        name if Settings::needs_restart(&name) => Err(ConfigureError::NeedsRestart(name)),
        name if is_argument && is_secret(&name) => Err(ConfigureError::SecretArgument(name)),
        name if is_per_node(&name) && !is_for_one_node => Err(ConfigureError::PerNode(name)),
        name => Ok(name),
    };
    let mut assignments = Vec::new();
    for [name, value] in pairs {
        assignments.push((check_name(name, !value.is_empty())?, value.as_str().into()));
    }
    for file in files {
        let (name, path) =
            file.split_once('=').ok_or(ConfigureError::Usage("NAME=FILE after --from-file"))?;
        assignments.push((check_name(name, false)?, read_lines(path.as_ref())?.remove(0).into()));
    }
    Ok(assignments)
}

/// Fails if `node` lacks a setting, would reject a value, or could not serve `load` with `pairs`.
pub(super) fn check_values(
    node: &Node,
    pairs: &[Assignment],
    load: Option<Load>,
) -> Result<(), ConfigureError> {
    let mut parsed = Settings::default();
    for (name, value) in pairs {
        let result = match is_group_option(name) {
            true => {
                GroupSettings::new("", Endpoint::default(), 1).set(&[name.as_str().into(), value.clone()])
            }
            false if node.is_sentinel() => Ok(()),
            false => parsed.set(&[(name.as_bytes(), &value[..])]),
        };
        // Only the node can check a module's setting, or a value for Redis or Valkey.
        let is_foreign =
            node.settings.contains_key(name) && !(node.info.is_kvd() && Settings::is_known(name.as_bytes()));
        if !is_foreign || is_group_option(name) {
            result.map_err(ConfigureError::InvalidValue)?;
        }
        if !node.is_sentinel() && !node.settings.contains_key(name) {
            return Err(ConfigureError::UnsupportedSetting {
                address: node.address.clone(),
                name: name.clone(),
            });
        }
    }
    let Some(load) = load else { return Ok(()) };
    let mut profile = ServerProfile::from_info(&node.info_text);
    for (name, value) in parsed.get(|name| pairs.iter().any(|(assigned, _)| assigned == name)) {
        profile.settings.insert(name.into(), String::from_utf8_lossy(&value).into());
    }
    let get_limit = |value: &[u8]| kvd_resp::parse_u64(value).filter(|&limit| limit > 0).unwrap_or(u64::MAX);
    for (name, _) in pairs {
        let (old_value, value) =
            (node.get_setting(name), profile.settings.get(name).map_or("", String::as_str).as_bytes());
        let is_raised =
            ["maxmemory", "maxclients"].contains(&name.as_str()) && get_limit(value) > get_limit(old_value);
        if let Some(cause) = profile.find_overload(name, load).filter(|_| old_value != value && !is_raised) {
            return Err(ConfigureError::Overload {
                address: node.address.clone(),
                name: name.clone(),
                cause,
            });
        }
    }
    Ok(())
}

/// Returns the load that the new values of `node` must allow. A replica is checked at a switchover instead.
pub(super) fn find_load(node: &Node, options: ChangeOptions) -> Option<Load> {
    (node.role == Role::Master && !options.force).then(|| Load::from_info(&node.info_text))
}

fn check_quorum(set: &NodeSet, assignments: &[Assignment]) -> Result<(), ConfigureError> {
    let roles = set.nodes.iter().map(|node| node.role).chain(set.absent_nodes.iter().map(|node| node.role));
    let sentinel_count = roles.filter(|&role| role == Role::Sentinel).count();
    let value = assignments.iter().find(|(name, _)| name == "quorum").map(|(_, value)| value);
    match value.and_then(|value| kvd_resp::parse_u64(value)) {
        Some(quorum) if quorum > sentinel_count as u64 => {
            Err(ConfigureError::UnreachableQuorum { quorum, sentinel_count })
        }
        _ => Ok(()),
    }
}

pub(super) async fn set_settings(
    node_source: NodeSource<'_>,
    assignments: &[Assignment],
    only: Option<&Endpoint>,
    options: ChangeOptions,
    output: Output,
) -> Result<u8, Error> {
    let applies_to = |role, name: &str| (role == Role::Sentinel) == is_sentinel_setting(name);
    let has_sentinel_setting = assignments.iter().any(|(name, _)| is_sentinel_setting(name));
    if has_sentinel_setting && matches!(node_source, NodeSource::Cluster(_)) {
        return Err(ConfigureError::Usage("a server's setting, since a cluster has no sentinels").into());
    }
    let mut set = NodeSet::connect(
        node_source,
        if has_sentinel_setting { NodeSelection::All } else { NodeSelection::Servers },
    )
    .await?;
    let mut steps = Vec::new();
    for (index, node) in
        set.nodes.iter().enumerate().filter(|(_, node)| only.is_none_or(|only| *only == node.address))
    {
        let pairs =
            Vec::from_iter(assignments.iter().filter(|(name, _)| applies_to(node.role, name)).cloned());
        check_values(node, &pairs, find_load(node, options))?;
        steps.extend((!pairs.is_empty()).then_some((index, Step::Set(pairs))));
    }
    if let Some(address) = only.filter(|_| steps.is_empty()) {
        return Err(ConfigureError::UnknownNode(address.clone()).into());
    }
    if !options.force {
        check_quorum(&set, assignments)?;
        logins::check_new_credentials(&mut set, assignments).await?;
    }
    set.absent_nodes
        .retain(|node| only.is_none() && assignments.iter().any(|(name, _)| applies_to(node.role, name)));
    let mut executor = Executor::new(set, options);
    executor.run_steps(&steps).await?;
    Ok(executor.report(CATCH_UP_ADVICE, output))
}
