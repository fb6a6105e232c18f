//! The command line: `[FILE] [--name value ...]`, with `--check-config` anywhere.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::directive::{Directive, Origin};
use crate::error::Cause;
use crate::{ArgList, ConfigError};

const CHECK_CONFIG_FLAG: &str = "--check-config";

pub(crate) struct CommandLine {
    pub file: Option<PathBuf>,
    pub flags: Vec<Directive>,
    pub is_check_only: bool,
}

pub(crate) fn parse_command_line(args: impl Iterator<Item = OsString>) -> Result<CommandLine, ConfigError> {
    // Extract this flag first. Otherwise a preceding flag without a value would consume it, and the daemon
    // would start.
    let (check_flags, args): (Vec<_>, Vec<_>) = args.partition(|arg| arg == CHECK_CONFIG_FLAG);
    let mut args = args.into_iter().peekable();
    let file = args.next_if(|arg| !arg.as_encoded_bytes().starts_with(b"--")).map(PathBuf::from);
    let mut lines: Vec<ArgList> = Vec::new();
    for arg in args.map(OsString::into_vec) {
        // As in Redis, the argument after a flag's name is its value, even if it begins with dashes.
        let expects_value = lines
            .last()
            .is_some_and(|line| matches!(&line[..], [name] if !name.eq_ignore_ascii_case(b"save")));
        match (arg.strip_prefix(b"--"), lines.last_mut()) {
            (Some(flag), _) if !expects_value => lines.push(split_flag(flag)?),
            (_, Some(line)) => line.push(arg),
            (_, None) => {
                return Err(Origin::CommandLine.make_error(Cause::ExtraFileArgument));
            }
        }
    }
    let directives = lines.iter().filter_map(|args| Directive::from_args(args, Origin::CommandLine));
    Ok(CommandLine { file, flags: directives.collect(), is_check_only: !check_flags.is_empty() })
}

/// A flag may include its value: `--port=6380`, `"--port 6380"`.
fn split_flag(flag: &[u8]) -> Result<ArgList, ConfigError> {
    match flag.iter().position(|byte| b"= ".contains(byte)) {
        Some(index) if flag[index] == b'=' => Ok(vec![flag[..index].to_vec(), flag[index + 1..].to_vec()]),
        _ => kvd_resp::split_args(flag).map_err(|error| Origin::CommandLine.make_error(error)),
    }
}
