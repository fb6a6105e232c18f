//! YAML: a mapping of directive names, with `sentinel` and `groups` for a sentinel.

mod edit;
mod tree;

use std::collections::BTreeSet;
use std::path::Path;

pub(crate) use edit::apply_edits;
use tree::{Entry, Node};

use crate::DirectiveError;
use crate::codecs::{ArgumentForm, format_bool};
use crate::directive::{Directive, DirectiveKey, Origin};
use crate::error::Cause;
use crate::sentinel::{MONITOR, resolve_group_option};
use crate::table::find_setting;
use crate::{ArgList, ConfigError, Endpoint, GroupSettings, SentinelSettings, settings, to_arg};

const SENTINEL: &str = "sentinel";
const GROUPS: &str = "groups";
const MASTER: &str = "master";
const QUORUM: &str = "quorum";

/// A YAML file is malformed, or does not have the structure of a config file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum YamlError {
    /// The parser's message.
    #[error("not valid YAML: {0}")]
    Syntax(String),
    /// The parser's message, for a file that has a no-break space after a colon.
    #[error("not valid YAML: {0} (a no-break space follows a colon)")]
    NoBreakSpace(String),
    #[error("not valid YAML: a value does not match its tag")]
    TagMismatch,
    #[error("not valid YAML: indent with spaces, not tabs")]
    TabIndentation,
    #[error("not valid YAML: remove the Markdown fence")]
    MarkdownFence,
    #[error("this key appears twice in its mapping")]
    DuplicateKey,
    #[error("expected 'name: value' lines")]
    NotMapping,
    #[error("groups and their options belong under the top-level key 'groups'")]
    MisplacedGroup,
}

/// Parses a file. A malformed entry is skipped and adds an error to `errors`.
pub(crate) fn read_directives(
    path: &Path,
    contents: &[u8],
    errors: &mut Vec<ConfigError>,
) -> Result<Vec<Directive>, ConfigError> {
    let source = decode_utf8(path, contents)?;
    let root = parse_document(path, source)?;
    let line_ends = source.match_indices('\n').map(|(offset, _)| offset).collect();
    let mut reader = Reader { path, line_ends, directives: Vec::new(), errors };
    for entry in reader.read_entries(&root, &Origin::File(path.into())) {
        match &*entry.key.to_lowercase() {
            SENTINEL => reader.read_sentinel_section(entry),
            GROUPS => reader
                .read_entries(&entry.value, &reader.locate_entry(entry))
                .iter()
                .for_each(|group| reader.read_group(group)),
            name => reader.read_setting(name, entry),
        }
    }
    // Apply includes first, so that the file's own values override theirs.
    reader.directives.sort_by_key(|directive| !directive.key.is_setting("include"));
    Ok(reader.directives)
}

fn decode_utf8<'a>(path: &Path, contents: &'a [u8]) -> Result<&'a str, ConfigError> {
    str::from_utf8(contents).map_err(|_| Origin::File(path.into()).make_error(Cause::NotUtf8))
}

fn parse_document(path: &Path, source: &str) -> Result<Node, ConfigError> {
    Node::parse(source).map_err(|error| {
        let origin = error
            .location()
            .map_or(Origin::File(path.into()), |location| Origin::Line(path.into(), location.line()));
        let line = error
            .location()
            .and_then(|location| source.lines().nth(location.line().saturating_sub(1)))
            .unwrap_or("");
        let cause = match error.to_string() {
            // This is the only parser message that quotes a value, which may be a secret.
            message if message.contains("invalid value") => YamlError::TagMismatch,
            _ if line.trim_start_matches(' ').starts_with('\t') => YamlError::TabIndentation,
            _ if line.starts_with("```") => YamlError::MarkdownFence,
            message if source.contains(":\u{a0}") => YamlError::NoBreakSpace(message),
            message => YamlError::Syntax(message),
        };
        origin.make_error(cause)
    })
}

struct Reader<'a> {
    path: &'a Path,
    line_ends: Vec<usize>,
    directives: Vec<Directive>,
    errors: &'a mut Vec<ConfigError>,
}

impl Reader<'_> {
    fn locate_entry(&self, entry: &Entry) -> Origin {
        match entry.offset {
            Some(offset) => {
                Origin::Line(self.path.into(), self.line_ends.partition_point(|&end| end < offset) + 1)
            }
            None => Origin::File(self.path.into()),
        }
    }

    fn read_entries<'n>(&mut self, node: &'n Node, origin: &Origin) -> &'n [Entry] {
        match node {
            Node::Null => &[],
            Node::Map(entries) => {
                let mut seen = BTreeSet::new();
                for duplicate in entries.iter().filter(|entry| !seen.insert(&entry.key)) {
                    self.errors.push(self.locate_entry(duplicate).make_error(YamlError::DuplicateKey));
                }
                entries
            }
            _ => {
                self.errors.push(origin.make_error(YamlError::NotMapping));
                &[]
            }
        }
    }

    fn push_directives(
        &mut self,
        key: DirectiveKey,
        entry: &Entry,
        lines: Result<Vec<ArgList>, DirectiveError>,
    ) {
        let directive = Directive { key, args: ArgList::new(), origin: self.locate_entry(entry) };
        match lines {
            Ok(lines) => {
                self.directives.extend(lines.into_iter().map(|args| Directive { args, ..directive.clone() }))
            }
            Err(reason) => self.errors.push(directive.make_error(reason)),
        }
    }

    fn read_setting(&mut self, name: &str, entry: &Entry) {
        let name = settings::resolve_name(name.as_bytes());
        let value = &entry.value;
        let lines = match &*name {
            "include" => map_items(value, |item| read_arguments(item, ArgumentForm::Text)),
            "loadmodule" => map_items(value, |item| read_arguments(item, ArgumentForm::List)),
            "user" | "role" | "rename-command" => read_named_lines(value),
            "replicaof" => read_address(value).map(|line| vec![line]),
            // Clear the rules of included files first: the list is the complete value.
            "save" => read_arguments(value, ArgumentForm::List).map(|line| vec![ArgList::new(), line]),
            // A module's setting is not split at white space.
            _ if matches!(value, Node::Scalar { .. }) && !crate::Settings::is_known(name.as_bytes()) => {
                read_arguments(value, ArgumentForm::Token).map(|line| vec![line])
            }
            _ => read_arguments(value, settings::get_argument_form(&name)).map(|line| vec![line]),
        };
        self.push_directives(DirectiveKey::Setting(name), entry, lines)
    }

    fn read_sentinel_section(&mut self, section: &Entry) {
        for entry in self.read_entries(&section.value, &self.locate_entry(section)) {
            let name = entry.key.to_lowercase();
            if name == GROUPS || resolve_group_option(name.as_bytes()).is_some() {
                self.errors.push(self.locate_entry(entry).make_error(YamlError::MisplacedGroup));
                continue;
            }
            let form = find_setting(SentinelSettings::TABLE, name.as_bytes())
                .map_or(ArgumentForm::List, |setting| setting.form);
            self.push_directives(
                DirectiveKey::Sentinel(name),
                entry,
                read_arguments(&entry.value, form).map(|line| vec![line]),
            );
        }
    }

    fn read_group(&mut self, group: &Entry) {
        let name = group.key.as_bytes();
        let options = self.read_entries(&group.value, &self.locate_entry(group));
        let get_required = |key: &'static str| {
            let entry = options.iter().find(|entry| entry.key.eq_ignore_ascii_case(key));
            entry.map(|entry| &entry.value).ok_or(DirectiveError::MissingGroupKey(key))
        };
        let build_monitor_lines = || {
            Ok(vec![
                [
                    read_address(get_required(MASTER)?)?,
                    read_arguments(get_required(QUORUM)?, ArgumentForm::Token)?,
                ]
                .concat(),
            ])
        };
        let monitor_lines = build_monitor_lines();
        if monitor_lines.is_err() {
            // The error prevents startup. A placeholder lets the group's options be checked too.
            let placeholder = ["127.0.0.1", "1", "1"].map(to_arg).into();
            self.push_directives(DirectiveKey::for_group(name, MONITOR), group, Ok(vec![placeholder]));
        }
        self.push_directives(DirectiveKey::for_group(name, MONITOR), group, monitor_lines);
        for entry in options {
            let option = entry.key.to_lowercase();
            let lines =
                match find_setting(GroupSettings::TABLE, option.as_bytes()).map(|setting| setting.form) {
                    _ if option == MASTER || option == QUORUM => continue,
                    Some(ArgumentForm::List) => map_items(&entry.value, read_address),
                    form => read_arguments(&entry.value, form.unwrap_or(ArgumentForm::Text))
                        .map(|line| vec![line]),
                };
            self.push_directives(
                DirectiveKey::for_group(name, resolve_group_option(option.as_bytes()).unwrap_or(&option)),
                entry,
                lines,
            );
        }
    }
}

/// Maps each item of a list, or a single value, to the arguments of one directive.
fn map_items(
    node: &Node,
    read_item: impl Fn(&Node) -> Result<ArgList, DirectiveError>,
) -> Result<Vec<ArgList>, DirectiveError> {
    match node {
        Node::List(items) => items.iter().map(read_item).collect(),
        _ => Ok(vec![read_item(node)?]),
    }
}

/// Reads a list of directives, or a mapping from each directive's first argument to its other arguments.
fn read_named_lines(node: &Node) -> Result<Vec<ArgList>, DirectiveError> {
    match node {
        Node::Map(entries) => entries.iter().map(read_entry_arguments).collect(),
        _ => map_items(node, |item| read_arguments(item, ArgumentForm::List)),
    }
}

/// Returns the entry's key, followed by the arguments in its value.
fn read_entry_arguments(entry: &Entry) -> Result<ArgList, DirectiveError> {
    Ok([vec![to_arg(&entry.key)], read_arguments(&entry.value, ArgumentForm::List)?].concat())
}

fn read_arguments(node: &Node, form: ArgumentForm) -> Result<ArgList, DirectiveError> {
    let args = match (node, form) {
        // `requirepass: #secret` must not load as an empty password.
        (Node::Null, _) => return Err(DirectiveError::NullValue),
        (Node::Scalar { boolean: Some(is_true), .. }, ArgumentForm::Token) => {
            vec![format_bool(*is_true)]
        }
        (Node::Scalar { text, .. }, _) => form.normalize_args(&[to_arg(text)])?,
        (Node::List(_), ArgumentForm::List | ArgumentForm::Token) => {
            map_items(node, |item| read_arguments(item, form))?.concat()
        }
        (Node::Map(entries), ArgumentForm::List) => {
            entries.iter().map(read_entry_arguments).collect::<Result<Vec<_>, DirectiveError>>()?.concat()
        }
        _ => return Err(DirectiveError::NotScalar),
    };
    Ok(if args.is_empty() { vec![to_arg("")] } else { args })
}

/// Reads `HOST PORT`, `HOST:PORT`, or a mapping of `host` and `port`.
fn read_address(node: &Node) -> Result<ArgList, DirectiveError> {
    Ok(match &read_arguments(node, ArgumentForm::List)?[..] {
        [host_key, host, port_key, port] | [port_key, port, host_key, host]
            if host_key == b"host" && port_key == b"port" =>
        {
            vec![host.clone(), port.clone()]
        }
        [joined] => Endpoint::split_host_port(&crate::to_text(joined))
            .map(|(host, port)| vec![to_arg(host), to_arg(port)])?,
        args => args.to_vec(),
    })
}
