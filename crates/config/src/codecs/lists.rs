//! Codecs for settings that take several arguments or several lines.

use std::collections::BTreeMap;

use kvd_resp::{parse_f64, parse_u64};

use super::scalars::{parse_host, parse_run_id, parse_size};
use super::{ArgumentForm, Codec, ParseResult};
use crate::{
    Arg, ArgList, Bind, BindAddress, BufferLimit, BufferLimits, DirectiveError, Endpoint, KnownSentinel,
    SaveRule, ValueError, to_arg, to_text,
};

const MAX_BIND_ADDRESSES: usize = 16;

/// Declares a codec from a description for the manual, a parse function and a format function.
macro_rules! list_codec {
    ($codec:ident => $type:ty, $description:literal, $parse:expr, $format:expr) => {
        pub(crate) struct $codec;

        impl Codec<$type> for $codec {
            const FORM: ArgumentForm = ArgumentForm::List;

            fn parse(&self, args: &[Arg], target: &mut $type) -> ParseResult {
                $parse(args, target)
            }

            fn format(&self, value: &$type) -> Vec<ArgList> {
                $format(value)
            }

            #[cfg(test)]
            fn describe_values(&self) -> String {
                $description.into()
            }
        }
    };
}

/// Formats an empty list as `""`, because omitting the line would select the default.
fn ensure_nonempty(lines: Vec<ArgList>) -> Vec<ArgList> {
    if lines.iter().all(Vec::is_empty) { vec![vec![Arg::new()]] } else { lines }
}

list_codec!(BindAddresses => Bind, "up to 16 addresses", parse_bind, format_bind);

fn parse_bind(args: &[Arg], target: &mut Bind) -> ParseResult {
    if args.len() > MAX_BIND_ADDRESSES {
        return Err(ValueError::TooManyBindAddresses.into());
    }
    let parse_address = |arg: &Arg| {
        let optional_host = arg.strip_prefix(b"-");
        let host = parse_host(optional_host.unwrap_or(arg))?;
        Ok(BindAddress { host, is_optional: optional_host.is_some() })
    };
    let addresses = args.iter().map(parse_address).collect::<Result<_, ValueError>>()?;
    *target = Bind { addresses, is_explicit: true };
    Ok(())
}

fn format_bind(bind: &Bind) -> Vec<ArgList> {
    let format_address = |address: &BindAddress| {
        to_arg(format!("{}{}", if address.is_optional { "-" } else { "" }, address.host))
    };
    ensure_nonempty(vec![bind.addresses.iter().map(format_address).collect()])
}

list_codec!(SaveRules => Vec<SaveRule>, "pairs of seconds and changes", parse_save_rules, format_save_rules);

fn parse_save_rules(args: &[Arg], target: &mut Vec<SaveRule>) -> ParseResult {
    let parse_rule = |pair: &[Arg]| {
        let seconds = parse_u64(&pair[0]).filter(|&seconds| seconds > 0)?;
        Some(SaveRule { seconds, changes: parse_u64(pair.get(1)?)? })
    };
    *target = args.chunks(2).map(parse_rule).collect::<Option<_>>().ok_or(ValueError::SaveRule)?;
    Ok(())
}

fn format_save_rules(rules: &[SaveRule]) -> Vec<ArgList> {
    ensure_nonempty(rules.iter().map(|rule| vec![to_arg(rule.seconds), to_arg(rule.changes)]).collect())
}

list_codec!(OutputLimits => BufferLimits, "class, hard size, soft size, soft seconds", parse_limits, format_limits);

fn parse_limits(args: &[Arg], target: &mut BufferLimits) -> ParseResult {
    let (limits @ [_, ..], []) = args.as_chunks() else {
        return Err(DirectiveError::BufferLimitArgumentCount);
    };
    for [class, hard_bytes, soft_bytes, soft_seconds] in limits {
        let limit = match &class.to_ascii_lowercase()[..] {
            b"normal" => &mut target.normal,
            b"replica" | b"slave" => &mut target.replica,
            b"pubsub" => &mut target.pubsub,
            _ => return Err(ValueError::ClientClass.into()),
        };
        *limit = BufferLimit {
            hard_bytes: parse_size(hard_bytes).ok_or(ValueError::BufferLimit)?,
            soft_bytes: parse_size(soft_bytes).ok_or(ValueError::BufferLimit)?,
            soft_seconds: parse_u64(soft_seconds).ok_or(ValueError::BufferLimit)?,
        };
    }
    Ok(())
}

fn format_limits(limits: &BufferLimits) -> Vec<ArgList> {
    let format_limit = |(class, BufferLimit { hard_bytes, soft_bytes, soft_seconds })| {
        vec![to_arg(class), to_arg(hard_bytes), to_arg(soft_bytes), to_arg(soft_seconds)]
    };
    [("normal", limits.normal), ("slave", limits.replica), ("pubsub", limits.pubsub)].map(format_limit).into()
}

list_codec!(Percentiles => Vec<f64>, "numbers from 0 to 100", parse_percentiles, format_percentiles);

fn parse_percentiles(args: &[Arg], target: &mut Vec<f64>) -> ParseResult {
    let parse_percentile = |arg: &Arg| match parse_f64(arg) {
        Some(number) if (0.0..=100.0).contains(&number) => Ok(number),
        Some(_) => Err(ValueError::PercentileOutOfRange),
        None => Err(ValueError::Percentile),
    };
    *target = args.iter().map(parse_percentile).collect::<Result<_, _>>()?;
    Ok(())
}

fn format_percentiles(percentiles: &[f64]) -> Vec<ArgList> {
    ensure_nonempty(vec![percentiles.iter().map(to_arg).collect()])
}

pub(crate) fn parse_endpoint(args: &[Arg]) -> Result<Endpoint, DirectiveError> {
    let [host, port] = args else {
        return Err(DirectiveError::ArgumentCount { expected: "a host and a port" });
    };
    let port = parse_u64(port).and_then(|port| u16::try_from(port).ok());
    Ok(Endpoint { host: parse_host(host)?, port: port.ok_or(ValueError::Port)? })
}

pub(crate) fn format_endpoint(endpoint: &Endpoint) -> ArgList {
    vec![to_arg(&endpoint.host), to_arg(endpoint.port)]
}

list_codec!(MasterAddress => Option<Endpoint>, "host and port, or `no one`", parse_master, format_master);

fn parse_master(args: &[Arg], target: &mut Option<Endpoint>) -> ParseResult {
    let is_no_one = args.is_empty() || args.join(&b' ').eq_ignore_ascii_case(b"no one");
    *target = if is_no_one { None } else { Some(parse_endpoint(args)?) };
    Ok(())
}

fn format_master(master: &Option<Endpoint>) -> Vec<ArgList> {
    master.iter().map(format_endpoint).collect()
}

list_codec!(Users => BTreeMap<Arg, ArgList>, "name and rules; repeatable", add_user, format_users);
list_codec!(Roles => BTreeMap<Arg, ArgList>, "name and rules; repeatable", add_role, format_users);

/// The engine validates the rules, because they depend on its command table.
fn add_user(args: &[Arg], target: &mut BTreeMap<Arg, ArgList>) -> ParseResult {
    let (name, rules) =
        args.split_first().ok_or(DirectiveError::ArgumentCount { expected: "a user name" })?;
    match target.insert(name.clone(), rules.to_vec()) {
        Some(_) => Err(DirectiveError::DuplicateUser),
        None => Ok(()),
    }
}

fn add_role(args: &[Arg], target: &mut BTreeMap<Arg, ArgList>) -> ParseResult {
    let (name, rules) =
        args.split_first().ok_or(DirectiveError::ArgumentCount { expected: "a role name" })?;
    target.insert(name.clone(), rules.to_vec()).map_or(Ok(()), |_| Err(DirectiveError::DuplicateRole))
}

fn format_users(users: &BTreeMap<Arg, ArgList>) -> Vec<ArgList> {
    users.iter().map(|(name, rules)| [std::slice::from_ref(name), rules].concat()).collect()
}

list_codec!(Renames => Vec<[Arg; 2]>, "command, and new name or `\"\"`; repeatable", add_rename, format_renames);

fn add_rename(args: &[Arg], target: &mut Vec<[Arg; 2]>) -> ParseResult {
    let [command, new_name] = args else {
        return Err(DirectiveError::ArgumentCount { expected: "a command, and a new name or \"\"" });
    };
    target.push([command.clone(), new_name.clone()]);
    Ok(())
}

fn format_renames(renames: &[[Arg; 2]]) -> Vec<ArgList> {
    renames.iter().map(|pair| pair.to_vec()).collect()
}

list_codec!(Modules => Vec<ArgList>, "path of a shared library, and its arguments; repeatable", add_module, <[ArgList]>::to_vec);

/// A later line for the same path replaces the earlier one, as a flag overrides the file.
fn add_module(args: &[Arg], target: &mut Vec<ArgList>) -> ParseResult {
    let path = args.first().filter(|path| !path.is_empty());
    let path = path.ok_or(DirectiveError::ArgumentCount { expected: "the path of a shared library" })?;
    match target.iter_mut().find(|line| line[0] == *path) {
        Some(line) => *line = args.to_vec(),
        None => target.push(args.to_vec()),
    }
    Ok(())
}

list_codec!(GroupRenames => Vec<(String, Arg)>, "command and new name; repeatable", add_group_renames, format_group_renames);

/// Stores pairs of a command in upper case and its name on the group's servers. Renaming a command to its
/// own name removes its pair.
fn add_group_renames(args: &[Arg], target: &mut Vec<(String, Arg)>) -> ParseResult {
    if args.is_empty() || args.len() % 2 == 1 || args.iter().any(Vec::is_empty) {
        return Err(DirectiveError::ArgumentCount { expected: "a command and its new name" });
    }
    for [command, new_name] in args.as_chunks().0 {
        let uppercase_command = to_text(command).to_ascii_uppercase();
        target.retain(|(candidate, _)| *candidate != uppercase_command);
        if !command.eq_ignore_ascii_case(new_name) {
            target.push((uppercase_command, new_name.clone()));
        }
    }
    Ok(())
}

fn format_group_renames(renames: &[(String, Arg)]) -> Vec<ArgList> {
    renames.iter().map(|(command, new_name)| vec![to_arg(command), new_name.clone()]).collect()
}

list_codec!(Replicas => Vec<Endpoint>, "host and port; repeatable", add_replica, format_replicas);

fn add_replica(args: &[Arg], target: &mut Vec<Endpoint>) -> ParseResult {
    let replica = parse_endpoint(args)?;
    if !target.contains(&replica) {
        target.push(replica);
    }
    Ok(())
}

fn format_replicas(replicas: &[Endpoint]) -> Vec<ArgList> {
    replicas.iter().map(format_endpoint).collect()
}

list_codec!(Sentinels => Vec<KnownSentinel>, "host, port and optional id; repeatable", add_sentinel, format_sentinels);

fn add_sentinel(args: &[Arg], target: &mut Vec<KnownSentinel>) -> ParseResult {
    let sentinel = match args {
        [address @ .., id] if args.len() == 3 => {
            KnownSentinel { endpoint: parse_endpoint(address)?, id: Some(parse_run_id(id)?) }
        }
        _ => KnownSentinel { endpoint: parse_endpoint(args)?, id: None },
    };
    if !target.contains(&sentinel) {
        target.push(sentinel);
    }
    Ok(())
}

fn format_sentinels(sentinels: &[KnownSentinel]) -> Vec<ArgList> {
    let format_sentinel = |sentinel: &KnownSentinel| {
        format_endpoint(&sentinel.endpoint).into_iter().chain(sentinel.id.iter().map(to_arg)).collect()
    };
    sentinels.iter().map(format_sentinel).collect()
}
