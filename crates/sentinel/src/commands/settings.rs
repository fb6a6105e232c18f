//! The subcommands that change settings: `SENTINEL SET` for a group, `SENTINEL CONFIG` for the sentinel.

use std::sync::Arc;

use kvd_config::{GroupSettings, SentinelSettings};
use kvd_engine::{Engine, Glob, Result, err, parse};
use kvd_failover::MonitorError;
use kvd_resp::Args;

use super::{apply_and_persist, decode_argument, to_command_error};
use crate::conversions::to_group_definition;
use crate::disk_writer::ConfigRewrite;
use crate::shared_state::Sentinel;

const LOGLEVEL: &str = "loglevel";

pub(super) fn find_set_secrets(args: Args) -> Vec<usize> {
    let option_args: Vec<_> = args.iter().skip(3).collect();
    let mut index = 3;
    let mut secret_indexes = Vec::new();
    for (option, values) in GroupSettings::split_options(&option_args) {
        secret_indexes
            .extend((index + 1..=index + values.len()).filter(|_| GroupSettings::is_secret(option)));
        index += 1 + values.len();
    }
    secret_indexes
}

pub(super) fn set(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let option_args: Vec<_> = args.skip(3).iter().map(<[u8]>::to_vec).collect();
    let dir = engine.settings().dir.clone();
    apply_and_persist(sentinel, engine, |core, now| {
        let group = core
            .groups
            .get_mut(&*decode_argument(args, 2))
            .ok_or_else(|| to_command_error(MonitorError::UnknownGroup))?;
        let mut new_settings = group.clone();
        new_settings.set(&option_args).map_err(|error| err!("{error}"))?;
        if GroupSettings::split_options(&option_args)
            .any(|(option, _)| option.to_ascii_lowercase().ends_with(b"-script"))
        {
            if core.settings.deny_scripts_reconfig {
                return Err(err!(
                    "Reconfiguration of scripts path is denied for security reasons. Check the \
                     deny-scripts-reconfig configuration directive in your Sentinel configuration"
                ));
            }
            new_settings.check_scripts(&dir).map_err(|reason| err!("{reason}"))?;
        }
        *group = new_settings;
        let format_change = |(option, values): (&[u8], &[Vec<u8>])| {
            let value = if GroupSettings::is_secret(option) { b"******" } else { &values[0][..] };
            format!("{} {}", option.escape_ascii(), value.escape_ascii())
        };
        let changes: Vec<_> = GroupSettings::split_options(&option_args).map(format_change).collect();
        core.monitor
            .set_options(now, &group.name, to_group_definition(group).options, &changes)
            .map_err(to_command_error)?;
        Ok((ConfigRewrite::Groups(vec![group.clone()]), None))
    })
}

/// `SENTINEL STORE name option ...`: an option is one of the group `name`, or one of `SENTINEL CONFIG`.
pub(super) fn store(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    use kvd_config::{ChangeScope, StoredChange};
    let mut changes = Vec::new();
    for index in 3..args.len() {
        let (core, option) = (sentinel.lock().0, decode_argument(args, index).to_lowercase());
        let group = core
            .groups
            .get(&*decode_argument(args, 2))
            .ok_or_else(|| to_command_error(MonitorError::UnknownGroup))?;
        let own_value = core
            .settings
            .iter_mutable_values()
            .find(|(name, _)| *name == option)
            .map(|(_, value)| (ChangeScope::Sentinel, value));
        let (scope, value) = own_value
            .or_else(|| Some((ChangeScope::Group(group.name.clone()), group.get(&option)?)))
            .ok_or_else(|| {
                err!("Option '{}' cannot be stored", parse::truncate_for_error(option.as_bytes()))
            })?;
        changes.push(StoredChange { scope, name: option.into(), args: vec![value] });
    }
    engine.store_changes(&changes)
}

pub(super) fn find_config_secrets(args: Args) -> Vec<usize> {
    (4..args.len())
        .step_by(2)
        .filter(|&index| SentinelSettings::is_secret(args.get_required(index - 1)))
        .collect()
}

pub(super) fn config(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    match &*parse::to_keyword(args.get_required(2)) {
        b"get" => config_get(sentinel, engine, args),
        b"set" if args.len() >= 5 => config_set(sentinel, engine, args),
        _ => Err(err!(
            "Only SENTINEL CONFIG GET <param> [<param> <param> ...] / SET <param> <value> [<param> <value> ...] \
             are supported."
        )),
    }
}

fn config_get(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let patterns: Vec<_> =
        args.skip(3).iter().map(|pattern| Glob::new(&pattern.to_ascii_lowercase())).collect();
    let mut matching_settings: Vec<_> = sentinel.lock().0.settings.iter_mutable_values().collect();
    matching_settings.extend(engine.settings().get(|name| name == LOGLEVEL));
    matching_settings.retain(|(name, _)| patterns.iter().any(|pattern| pattern.matches(name.as_bytes())));
    engine.reply().begin_map(matching_settings.len());
    for (name, value) in matching_settings {
        engine.reply().write_bulk(name);
        engine.reply().write_bulk(value);
    }
    Ok(())
}

fn config_set(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let mut sentinel_settings = sentinel.lock().0.settings.clone();
    let mut common_settings = engine.settings().clone();
    let mut follows_secret = false;
    for index in (3..args.len()).step_by(2) {
        // An argument after a password may be part of an unquoted password, so errors do not echo it.
        let redact = |argument| {
            if follows_secret { "***".into() } else { parse::truncate_for_error(argument).to_string() }
        };
        let name = args.get_required(index);
        let displayed_name = redact(args.get_required(index));
        if (3..index)
            .step_by(2)
            .any(|earlier_index| args.get_required(earlier_index).eq_ignore_ascii_case(name))
        {
            return Err(err!("Duplicate argument '{displayed_name}' to SENTINEL CONFIG SET"));
        }
        if index + 1 == args.len() {
            return Err(err!("Missing argument '{displayed_name}' value"));
        }
        let value = args.get_required(index + 1);
        let is_valid = if name.eq_ignore_ascii_case(LOGLEVEL.as_bytes()) {
            common_settings.set(&[(name, value)]).is_ok()
        } else {
            sentinel_settings
                .set(name, value)
                .ok_or_else(|| err!("Invalid argument '{displayed_name}' to SENTINEL CONFIG SET"))?
        };
        if !is_valid {
            return Err(err!("Invalid value '{}' to SENTINEL CONFIG SET '{displayed_name}'", redact(value)));
        }
        follows_secret |= SentinelSettings::is_secret(name);
    }
    engine
        .platform()
        .config
        .apply_settings(engine.settings(), &common_settings, &[])
        .map_err(|cause| err!("{cause}"))?;
    let loglevel = common_settings.loglevel;
    engine.update_settings(|settings| *settings = common_settings);
    apply_and_persist(sentinel, engine, |core, _| {
        core.monitor.set_announce_hostnames(sentinel_settings.announce_hostnames);
        core.settings = sentinel_settings.clone();
        Ok((ConfigRewrite::Settings(Box::new(sentinel_settings), loglevel), None))
    })
}
