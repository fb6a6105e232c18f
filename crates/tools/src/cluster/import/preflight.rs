//! The checks before an import changes anything.

use std::collections::BTreeMap;

use kvd_engine::CommandUsage;

use super::Options;
use super::error::ImportError;
use super::fence::find_fenced_node;
use super::router::DatabaseMap;
use super::source::Source;
use super::target::Target;
use crate::Error;
use crate::admin::fields::ReplyFields;
use crate::admin::rollback::find_missing_commands;

pub(super) async fn check_preconditions(
    source: &Source,
    target: &Target,
    databases: DatabaseMap,
    options: &Options,
) -> Result<(), Error> {
    if let Some(address) = find_fenced_node(source).await? {
        return Err(ImportError::AlreadyFenced(address).into());
    }
    let source_infos = source.fetch_infos("default").await?;
    for ((address, _), reply) in target.masters.iter().zip(target.call_masters(&["INFO"]).await?) {
        let (address, info) = (address.clone(), ReplyFields::from_info(&reply));
        let key_count = info.count_keys();
        if info.get("kvd_version").is_none() {
            return Err(ImportError::TargetNotKvd(address).into());
        } else if source_infos.iter().any(|source_info| source_info.get("run_id") == info.get("run_id")) {
            return Err(ImportError::SourceIsTarget(address).into());
        } else if key_count > 0 && !options.flush_target {
            return Err(ImportError::TargetNotEmpty { address, key_count }.into());
        }
    }
    for (address, info) in source.iter_master_addresses().zip(&source_infos) {
        for (db, _) in info.iter_key_counts() {
            databases.find_target_db(db).map_err(|cause| cause.with_address(address))?;
        }
    }
    source.fetch_libraries().await?;
    check_commands_in_use(source, target, &options.ignore_commands).await
}

async fn check_commands_in_use(
    source: &Source,
    target: &Target,
    ignored_patterns: &str,
) -> Result<(), Error> {
    let mut call_counts = BTreeMap::new();
    for reply in source.call_masters(&["INFO", "commandstats"]).await? {
        for usage in reply.as_str().and_then(CommandUsage::parse_info).unwrap_or_default() {
            if !usage.is_administrative() && !usage.matches_any(ignored_patterns.as_bytes()) {
                *call_counts.entry(usage.name).or_default() += usage.call_count;
            }
        }
    }
    let usages =
        Vec::from_iter(call_counts.into_iter().map(|(name, call_count)| CommandUsage { name, call_count }));
    let mut session = target.cluster.connector.connect_to_server(&target.masters[0].0).await?;
    match find_missing_commands(&mut session, &usages).await? {
        missing if missing.is_empty() => Ok(()),
        missing => Err(ImportError::MissingCommands(missing).into()),
    }
}
