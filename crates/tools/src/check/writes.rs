//! `kvd check --key`, `--flushes` and `--history`: lists writes, and the ranges that can be restored.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};

use kvd_engine::CommandTable;
use kvd_engine::stream_effect::Effect;
use kvd_resp::{Args, quote};
use kvd_slots::{Slot, compute_slot};
use serde::Serialize;

use super::Options;
use crate::admin::Output;
use crate::replay::create_command_table;
use crate::restore::UnixNanos;
use crate::restore::scan::{RecordedCommand, ScanOptions, scan_history};
use crate::restore::source::Source;
use crate::{Error, escape_line};

/// A listed command is shortened to this many arguments, of this many bytes.
const MAX_ARG_COUNT: usize = 8;
const MAX_ARG_LEN: usize = 48;

#[derive(clap::Args)]
#[group(id = "listing", multiple = true, conflicts_with = "repair")]
#[command(next_help_heading = "History")]
pub struct ListOptions {
    /// List the writes to this key, and the flushes, with their times and offsets. Repeat it for more keys
    #[arg(long = "key", value_name = "KEY", allow_hyphen_values = true)]
    keys: Vec<OsString>,
    /// List each FLUSHALL, FLUSHDB, SWAPDB, TRIMSLOTS and FUNCTION FLUSH
    #[arg(long)]
    flushes: bool,
    /// List only the ranges that `kvd restore` can restore
    #[arg(long)]
    history: bool,
}

impl ListOptions {
    pub fn is_requested(&self) -> bool {
        self.flushes || self.history || !self.keys.is_empty()
    }
}

struct Filter<'a> {
    table: CommandTable,
    keys: BTreeSet<&'a [u8]>,
    slots: Vec<Slot>,
    lists_flushes: bool,
}

impl Filter<'_> {
    fn matches(&self, command: &RecordedCommand) -> bool {
        let args = command.args;
        let has_key = args.skip(1).iter().any(|arg| self.keys.contains(arg));
        let is_named = |name: &str| args.get(0).is_some_and(|arg| arg.eq_ignore_ascii_case(name.as_bytes()));
        // Classifying a command allocates, and most commands are of no interest.
        if !has_key && !["flushall", "flushdb", "swapdb", "trimslots", "function"].into_iter().any(is_named) {
            return false;
        }
        match self.table.classify_command(args, command.db, usize::MAX) {
            Some(Effect::Keys(keys, _)) => {
                keys.iter().any(|key| key.is_written && self.keys.contains(key.key))
            }
            Some(Effect::Flush | Effect::Swap(_)) => self.lists_flushes || !self.keys.is_empty(),
            Some(Effect::Trim(slots)) => {
                self.lists_flushes || self.slots.iter().any(|&slot| slots.contains(slot))
            }
            Some(Effect::Functions) => {
                self.lists_flushes && args.get(1).is_some_and(|arg| arg.eq_ignore_ascii_case(b"flush"))
            }
            Some(Effect::None | Effect::Select(_)) => false,
            // Any argument of a module's command may be a key.
            None => has_key,
        }
    }
}

#[derive(Serialize)]
struct ListedWrite {
    time: Option<UnixNanos>,
    offset: Option<u64>,
    database: usize,
    command: String,
    #[serde(rename = "dropped")]
    is_dropped: bool,
    #[serde(rename = "patch")]
    is_patch: bool,
}

fn format_command(args: Args) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !br#""'\"#.contains(byte);
    let format_arg = |arg: &[u8]| match arg.split_at_checked(MAX_ARG_LEN) {
        Some((prefix, [_, ..])) => format!("{}...", quote(prefix)),
        _ if !arg.is_empty() && arg.iter().all(is_plain) => arg.escape_ascii().to_string(),
        _ => quote(arg),
    };
    let mut words = Vec::from_iter(args.iter().take(MAX_ARG_COUNT).map(format_arg));
    words.extend((args.len() > MAX_ARG_COUNT).then(|| format!("... ({} arguments)", args.len() - 1)));
    words.join(" ")
}

fn format_row([time, offset, database, command]: [&str; 4]) -> String {
    format!("{time:30}  {offset:>12}  {database:>8}  {command}")
}

impl ListedWrite {
    fn format(&self) -> String {
        let time = self.time.map_or("-".into(), |time| time.to_string());
        let offset = self.offset.map_or("-".into(), |offset| offset.to_string());
        let suffix = match self {
            Self { is_dropped: true, .. } => "  (dropped by a later sync)",
            Self { is_patch: true, .. } => "  (in the patch of a rewind)",
            _ => "",
        };
        format_row([&time, &offset, &self.database.to_string(), &self.command]) + suffix
    }
}

/// Returns whether the whole history was readable.
pub fn list_writes(options: &Options) -> Result<bool, Error> {
    let Source { generations, mut problems } = Source::open(&options.path)?;
    let keys = BTreeSet::from_iter(options.listing.keys.iter().map(|key| key.as_encoded_bytes()));
    let filter = Filter {
        table: create_command_table(),
        slots: keys.iter().map(|key| compute_slot(key)).collect(),
        keys,
        lists_flushes: options.listing.flushes,
    };
    let mut stdout = BufWriter::new(io::stdout());
    let mut print_line = |line: String| {
        if !options.json {
            let _ = writeln!(stdout, "{line}");
        }
    };
    let (mut writes, mut write_count) = (Vec::new(), 0u64);
    let list_command = |command: &RecordedCommand| {
        if !filter.matches(command) {
            return;
        }
        let write = ListedWrite {
            time: command.time,
            offset: command.offset,
            database: command.db,
            command: format_command(command.args),
            is_dropped: command.is_dropped,
            is_patch: command.offset.is_none(),
        };
        if write_count == 0 {
            print_line(format_row(["Time", "Offset", "Database", "Command"]));
        }
        write_count += 1;
        if options.json { writes.push(write) } else { print_line(write.format()) }
    };
    let scan_options = ScanOptions {
        source_path: &options.path,
        progress_interval: options.progress,
        includes_dropped: false,
    };
    let result = scan_history(&generations, &scan_options, |_| {}, list_command);
    problems.extend(result.problems);
    let problems = Vec::from_iter(problems.iter().map(escape_line));

    if filter.lists_flushes || !filter.keys.is_empty() {
        print_line(if write_count == 0 { "The history has no such write.\n".into() } else { String::new() });
    }
    print_line("The history covers:".into());
    result.ranges.iter().for_each(|range| print_line(format!("  {range}")));
    problems.iter().for_each(|problem| print_line(format!("A part cannot be read: {problem}")));
    #[derive(Serialize)]
    struct Listing<'a, R> {
        writes: Vec<ListedWrite>,
        ranges: R,
        problems: &'a [String],
    }
    Output { is_json: options.json }.print_json(Listing {
        writes,
        ranges: result.ranges,
        problems: &problems,
    });
    Ok(problems.is_empty())
}
