//! Formats replies for a terminal, as raw text or as JSON.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use kvd_resp::{FloatText, Value, quote};

use crate::escape_control_chars;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputFormat {
    Readable,
    Raw,
    Json,
}

pub(super) fn print_error(cause: impl Display) {
    let _ = writeln!(io::stderr(), "kvd cli: {}", escape_control_chars(&cause.to_string()));
}

impl OutputFormat {
    pub fn print(self, value: &Value) -> io::Result<()> {
        let mut output = BufWriter::new(io::stdout().lock());
        match (self, value) {
            // Errors go to stderr, so that a script cannot mistake one for a value.
            (OutputFormat::Raw, Value::Error(error)) => {
                return writeln!(io::stderr(), "{}", escape_control_chars(error));
            }
            (OutputFormat::Raw, _) => write_raw(&mut output, value)?,
            (OutputFormat::Readable, _) => write_readable(&mut output, value, 0)?,
            (OutputFormat::Json, _) => write_json(&mut output, value)?,
        }
        writeln!(output)?;
        output.flush()
    }
}

/// Writes each item, with `separator` between them.
fn write_separated<W: Write, T>(
    output: &mut W,
    items: &[T],
    separator: &str,
    mut write_item: impl FnMut(&mut W, usize, &T) -> io::Result<()>,
) -> io::Result<()> {
    items.iter().enumerate().try_for_each(|(index, item)| {
        output.write_all(if index == 0 { b"" } else { separator.as_bytes() })?;
        write_item(output, index, item)
    })
}

fn write_raw(output: &mut impl Write, value: &Value) -> io::Result<()> {
    match value {
        Value::Status(text) | Value::Error(text) | Value::BigNumber(text) => {
            output.write_all(text.as_bytes())
        }
        Value::Bulk(bytes) | Value::Verbatim(bytes) => output.write_all(bytes),
        Value::Int(number) => write!(output, "{number}"),
        Value::Double(number) => output.write_all(&FloatText::new(*number)),
        Value::Boolean(boolean) => write!(output, "({boolean})"),
        Value::Null | Value::NullArray => Ok(()),
        Value::Array(items) | Value::Set(items) | Value::Push(items) => {
            write_separated(output, items, "\n", |output, _, item| write_raw(output, item))
        }
        Value::Map(pairs) => write_separated(output, pairs, "\n", |output, _, (key, value)| {
            write_raw(output, key)?;
            output.write_all(b" ")?;
            write_raw(output, value)
        }),
    }
}

/// Lines after the first start at column `indent`.
fn write_readable<W: Write>(output: &mut W, value: &Value, indent: usize) -> io::Result<()> {
    let format_line_break = |indent| format!("\n{:indent$}", "");
    let count_digits = |number: usize| number.to_string().len();
    match value {
        Value::Status(text) => write!(output, "{}", escape_control_chars(text)),
        Value::Error(text) => write!(output, "(error) {}", escape_control_chars(text)),
        Value::BigNumber(text) => write!(output, "(big number) {}", escape_control_chars(text)),
        Value::Verbatim(text) => {
            write!(output, "{}", escape_control_chars(&String::from_utf8_lossy(text)).trim_end())
        }
        Value::Bulk(bytes) => write!(output, "{}", quote(bytes)),
        Value::Int(number) => write!(output, "(integer) {number}"),
        Value::Double(number) => write!(output, "(double) {}", FloatText::new(*number).escape_ascii()),
        Value::Boolean(boolean) => write!(output, "({boolean})"),
        Value::Null | Value::NullArray => write!(output, "(nil)"),
        Value::Map(pairs) if pairs.is_empty() => write!(output, "(empty hash)"),
        Value::Set(items) if items.is_empty() => write!(output, "(empty set)"),
        Value::Array(items) | Value::Push(items) if items.is_empty() => write!(output, "(empty array)"),
        Value::Array(items) | Value::Set(items) | Value::Push(items) => {
            let width = count_digits(items.len());
            let marker = if matches!(value, Value::Set(_)) { '~' } else { ')' };
            write_separated(output, items, &format_line_break(indent), |output, index, item| {
                write!(output, "{:>width$}{marker} ", index + 1)?;
                write_readable(output, item, indent + width + 2)
            })
        }
        Value::Map(pairs) => {
            let width = count_digits(pairs.len());
            let nested_indent = indent + width + 2;
            write_separated(output, pairs, &format_line_break(indent), |output, index, (key, value)| {
                write!(output, "{:>width$}# ", index + 1)?;
                write_readable(output, key, nested_indent)?;
                let is_nested = matches!(value, Value::Map(pairs) if !pairs.is_empty())
                    || value.as_list().is_some_and(|items| !items.is_empty());
                write!(
                    output,
                    " =>{}",
                    if is_nested { format_line_break(nested_indent) } else { " ".into() }
                )?;
                write_readable(output, value, nested_indent)
            })
        }
    }
}

fn write_json<W: Write>(output: &mut W, value: &Value) -> io::Result<()> {
    let write_string =
        |output: &mut W, text: &str| serde_json::to_writer(output, text).map_err(io::Error::from);
    match value {
        Value::Status(text) | Value::BigNumber(text) => write_string(output, text),
        Value::Error(text) => write!(output, "{}", serde_json::json!({ "error": text })),
        Value::Bulk(bytes) | Value::Verbatim(bytes) => match str::from_utf8(bytes) {
            Ok(text) => write_string(output, text),
            Err(_) => {
                write!(output, r#"{{"hex":""#)?;
                bytes.iter().try_for_each(|byte| write!(output, "{byte:02x}"))?;
                write!(output, r#""}}"#)
            }
        },
        Value::Double(number) if !number.is_finite() => {
            write!(output, "\"{}\"", FloatText::new(*number).escape_ascii())
        }
        Value::Int(_) | Value::Double(_) => write_raw(output, value),
        Value::Boolean(boolean) => write!(output, "{boolean}"),
        Value::Null | Value::NullArray => write!(output, "null"),
        Value::Array(items) | Value::Set(items) | Value::Push(items) => {
            write!(output, "[")?;
            write_separated(output, items, ",", |output, _, item| write_json(output, item))?;
            write!(output, "]")
        }
        Value::Map(pairs) => {
            // An object's keys can only be text.
            let is_object = pairs.iter().all(|(key, _)| key.as_str().is_some());
            write!(output, "{}", if is_object { "{" } else { "[[" })?;
            write_separated(
                output,
                pairs,
                if is_object { "," } else { "],[" },
                |output, _, (key, value)| {
                    write_json(output, key)?;
                    write!(output, "{}", if is_object { ":" } else { "," })?;
                    write_json(output, value)
                },
            )?;
            write!(output, "{}", if is_object { "}" } else { "]]" })
        }
    }
}
