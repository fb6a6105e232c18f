//! Text output that all tools share.

use std::fmt::Display;
use std::io::{self, Write};

/// Escapes control characters other than newline and tab, so that `text` cannot inject terminal escape
/// sequences.
pub(crate) fn escape_control_chars(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Like [`escape_control_chars`], but the result is a single line.
pub(crate) fn escape_line(text: impl Display) -> String {
    escape_control_chars(&text.to_string()).replace('\n', "\\n").replace('\t', " ")
}

/// Prints a line. Unlike `println!`, it does not panic if stdout is closed.
pub(crate) fn print_line(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub(crate) fn join_with_commas(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
