//! Edits a YAML file, preserving its comments and all unrelated lines.

use std::ops::Range;
use std::path::Path;

use super::tree::{Entry, Node};
use super::{GROUPS, MASTER, QUORUM, SENTINEL, decode_utf8, parse_document};
use crate::codecs::ArgumentForm;
use crate::directive::{DirectiveKey, Edit, detect_line_ending, format_line};
use crate::sentinel::MONITOR;
use crate::{ArgList, ConfigError, settings, to_text};

const INDENT: usize = 2;

pub(crate) fn apply_edits(file: &Path, contents: &[u8], edits: &[Edit]) -> Result<Vec<u8>, ConfigError> {
    let mut source = decode_utf8(file, contents)?.replace("\r\n", "\n");
    if !source.is_empty() && !source.ends_with('\n') {
        source.push('\n');
    }
    for (path, value) in edits.iter().flat_map(list_assignments) {
        let root = parse_document(file, &source)?;
        source = assign_value(&source, &root, &path, value);
    }
    Ok(source.replace('\n', detect_line_ending(contents)).into_bytes())
}

/// Returns the key paths that an edit sets, or removes if the value is `None`.
fn list_assignments(Edit { key, lines }: &Edit) -> Vec<(Vec<String>, Option<Node>)> {
    let make_path = |keys: &[&str]| keys.iter().map(|key| key.to_string()).collect();
    match (key, &lines[..]) {
        // A module's setting is one value.
        (DirectiveKey::Setting(name), _) if !crate::Settings::is_known(name.as_bytes()) => {
            vec![(make_path(&[name]), build_value_node(lines, ArgumentForm::Text))]
        }
        (DirectiveKey::Setting(name), _) => {
            vec![(make_path(&[name]), build_value_node(lines, settings::get_argument_form(name)))]
        }
        (DirectiveKey::Sentinel(option), _) => {
            vec![(make_path(&[SENTINEL, option]), build_value_node(lines, ArgumentForm::Text))]
        }
        (DirectiveKey::Group { group, option }, []) if option == MONITOR => {
            vec![(make_path(&[GROUPS, &to_text(group)]), None)]
        }
        (DirectiveKey::Group { group, option }, [line]) if option == MONITOR => vec![
            (make_path(&[GROUPS, &to_text(group), MASTER]), Some(Node::new_scalar(format_line(&line[..2])))),
            (make_path(&[GROUPS, &to_text(group), QUORUM]), Some(Node::new_scalar(to_text(&line[2])))),
        ],
        (DirectiveKey::Group { group, option }, _) => {
            vec![(make_path(&[GROUPS, &to_text(group), option]), build_value_node(lines, ArgumentForm::Text))]
        }
    }
}

fn build_value_node(lines: &[ArgList], form: ArgumentForm) -> Option<Node> {
    let build_scalar = |line: &ArgList| match &line[..] {
        [arg] if form != ArgumentForm::List || arg.is_empty() => Node::new_scalar(to_text(arg)),
        args => Node::new_scalar(format_line(args)),
    };
    match lines {
        [] => None,
        [line] => Some(build_scalar(line)),
        lines => Some(Node::List(lines.iter().map(build_scalar).collect())),
    }
}

/// Group names, at depth 1, must match exactly. Directives may be in any case or use an alias.
fn is_key(entry: &Entry, key: &str, depth: usize) -> bool {
    entry.key == key || (depth != 1 && settings::resolve_name(entry.key.as_bytes()) == key)
}

/// Sets or removes the value at `path` by rendering again the innermost block-style entry that contains it.
fn assign_value(source: &str, root: &Node, path: &[String], value: Option<Node>) -> String {
    let splice = |lines: Range<usize>, replacement: &str| {
        [&source[..lines.start], replacement, &source[lines.end..]].concat()
    };
    let Some(mut entries) = get_block_entries(source, 0, root) else {
        let replacement = match apply_change(root.clone(), path, 0, value) {
            Some(Node::Map(entries)) => {
                entries.iter().map(|entry| render_entry(&entry.key, &entry.value, 0)).collect()
            }
            _ => String::new(),
        };
        return source
            .lines()
            .filter_map(find_comment)
            .map(|comment| format!("{}\n", comment.trim_start()))
            .collect::<String>()
            + &replacement;
    };
    let mut depth = 0;
    loop {
        let key = &path[depth];
        let Some(entry) = entries.iter().rfind(|entry| is_key(entry, key, depth)) else {
            let (last_range, indent) = find_extent(source, &entries[entries.len() - 1]);
            let replacement =
                apply_change(Node::Null, path, depth + 1, value).map(|node| render_entry(key, &node, indent));
            return splice(last_range.end..last_range.end, &replacement.unwrap_or_default());
        };
        let (lines, indent) = find_extent(source, entry);
        depth += 1;
        match get_block_entries(source, lines.start, &entry.value) {
            Some(inner_entries) if depth < path.len() => entries = inner_entries,
            _ => {
                let replacement = apply_change(entry.value.clone(), path, depth, value)
                    .map(|node| render_entry(key, &node, indent));
                return splice(lines.clone(), &restore_comments(&source[lines], replacement, indent));
            }
        }
    }
}

/// Returns the entries of a non-empty block-style mapping that begins after `start`.
fn get_block_entries<'a>(source: &str, start: usize, node: &'a Node) -> Option<&'a [Entry]> {
    let Node::Map(entries) = node else { return None };
    let begins_line = |entry: &Entry| {
        let line_prefix = entry.offset.and_then(|offset| source[..offset].rsplit('\n').next());
        line_prefix.is_some_and(|line_prefix| line_prefix.trim_start_matches([' ', '"', '\'']).is_empty())
    };
    // An alias points back to its anchor, before `start`.
    let leading_text = source.get(start..entries.first()?.offset?)?;
    let is_flow_mapping = leading_text
        .lines()
        .any(|line| line[..line.len() - find_comment(line).map_or(0, str::len)].contains('{'));
    (!is_flow_mapping && entries.iter().all(begins_line)).then_some(entries)
}

/// Returns the byte range of the lines of an entry in a block mapping, and its indentation.
fn find_extent(source: &str, entry: &Entry) -> (Range<usize>, usize) {
    let count_indentation = |line: &str| line.len() - line.trim_start_matches(' ').len();
    let start = source[..entry.offset.unwrap_or(0)].rfind('\n').map_or(0, |index| index + 1);
    let indent = count_indentation(&source[start..]);
    let mut offset = start;
    let mut end = start;
    for line in source[start..].split_inclusive('\n') {
        let content = line.trim();
        let is_continuation =
            content == "-" || ["- ", "]", "}"].iter().any(|prefix| content.starts_with(prefix));
        offset += line.len();
        if content.is_empty() || content.starts_with('#') {
            continue;
        }
        if end > start && count_indentation(line) < indent + usize::from(!is_continuation) {
            break;
        }
        end = offset;
    }
    (start..end, indent)
}

/// Returns `node`, which is at `path[..depth]`, with the remainder of `path` set to `value` or removed.
fn apply_change(node: Node, path: &[String], depth: usize, value: Option<Node>) -> Option<Node> {
    let Some(key) = path.get(depth) else { return value };
    let mut entries = if let Node::Map(entries) = node { entries } else { Vec::new() };
    let index = entries.iter().position(|entry| is_key(entry, key, depth));
    let old_node = index.map_or(Node::Null, |index| entries.remove(index).value);
    if let Some(value) = apply_change(old_node, path, depth + 1, value) {
        entries.insert(index.unwrap_or(entries.len()), Entry { key: key.clone(), offset: None, value });
    }
    (!entries.is_empty()).then_some(Node::Map(entries))
}

fn render_entry(key: &str, node: &Node, indent: usize) -> String {
    let key_text = format!("{:indent$}{}:", "", render_scalar(key));
    match node {
        Node::Map(entries) if !entries.is_empty() => entries.iter().fold(key_text + "\n", |text, entry| {
            text + &render_entry(&entry.key, &entry.value, indent + INDENT)
        }),
        _ => format!("{key_text} {}\n", render_inline(node)),
    }
}

fn render_inline(node: &Node) -> String {
    match node {
        Node::Null => "null".into(),
        Node::Scalar { text, boolean: Some(_) } => text.clone(),
        Node::Scalar { text, .. } => render_scalar(text),
        Node::List(items) => format!("[{}]", items.iter().map(render_inline).collect::<Vec<_>>().join(", ")),
        Node::Map(entries) => {
            let render_pair =
                |entry: &Entry| format!("{}: {}", render_scalar(&entry.key), render_inline(&entry.value));
            format!("{{{}}}", entries.iter().map(render_pair).collect::<Vec<_>>().join(", "))
        }
    }
}

fn render_scalar(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || " ./_-".contains(c))
        && !text.ends_with(' ')
        && !["null", "true", "false"].contains(&&*text.to_lowercase());
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() => c.into(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    if is_plain { text.into() } else { format!("\"{}\"", text.chars().map(escape).collect::<String>()) }
}

/// Returns the comment that ends `line`, including the white space before it.
fn find_comment(line: &str) -> Option<&str> {
    let mut quote = None;
    let mut previous = ' ';
    let mut chars = line.char_indices();
    while let Some((offset, c)) = chars.next() {
        match (quote, c) {
            (Some('"'), '\\') => drop(chars.next()),
            (Some(open_quote), _) if c == open_quote => quote = None,
            // A doubled single quote closes the string and opens it again.
            (None, '"' | '\'') if " \t[{,".contains(previous) || previous == c => quote = Some(c),
            (None, '#') if previous.is_whitespace() => return Some(&line[line[..offset].trim_end().len()..]),
            _ => {}
        }
        previous = c;
    }
    None
}

/// Adds the comments of an entry's old lines to its new lines.
fn restore_comments(old_text: &str, replacement: Option<String>, indent: usize) -> String {
    let mut comments = old_text.lines().map(find_comment);
    let replacement = match replacement {
        Some(replacement) => {
            replacement.replacen('\n', &format!("{}\n", comments.next().flatten().unwrap_or_default()), 1)
        }
        None => String::new(),
    };
    comments.flatten().map(|comment| format!("{:indent$}{}\n", "", comment.trim_start())).collect::<String>()
        + &replacement
}
