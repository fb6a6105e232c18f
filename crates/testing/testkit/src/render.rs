//! A one-line text form of replies, and patterns that match it.

use crate::Value;

/// Formats a reply on one line, as [`crate::Client::assert_reply`] expects it.
///
/// | Reply | Text |
/// |---|---|
/// | status, error | `OK`, `-ERR syntax error` |
/// | integer, double, boolean, big number | `1`, `1.0`, `true`, `(123` |
/// | bulk string, verbatim string | `'a\r\n\x00'`, `='text'` |
/// | null, RESP2's null array | `nil`, `*nil` |
/// | array, map, set, push | `['a', 1]`, `{'a': 1}`, `~['a']`, `>['a']` |
pub fn render_reply(value: &Value) -> String {
    let render_items = |items: &[Value]| items.iter().map(render_reply).collect::<Vec<_>>().join(", ");
    let quote_bytes = |bytes: &[u8]| format!("'{}'", bytes.escape_ascii()).replace("\\\"", "\"");
    match value {
        Value::Status(text) => text.clone(),
        Value::Error(text) => format!("-{text}"),
        Value::Int(number) => number.to_string(),
        Value::Double(number) => format!("{number:?}"),
        Value::Boolean(flag) => flag.to_string(),
        Value::BigNumber(digits) => format!("({digits}"),
        Value::Bulk(bytes) => quote_bytes(bytes),
        Value::Verbatim(bytes) => format!("={}", quote_bytes(bytes)),
        Value::Null => "nil".into(),
        Value::NullArray => "*nil".into(),
        Value::Array(items) => format!("[{}]", render_items(items)),
        Value::Set(items) => format!("~[{}]", render_items(items)),
        Value::Push(items) => format!(">[{}]", render_items(items)),
        Value::Map(pairs) => {
            let pairs =
                pairs.iter().map(|(key, value)| format!("{}: {}", render_reply(key), render_reply(value)));
            format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
        }
    }
}

/// Whether `text` equals `pattern`, in which each `...` matches any text.
pub(crate) fn matches_pattern(text: &str, pattern: &str) -> bool {
    let Some((prefix, remainder)) = pattern.split_once("...") else { return text == pattern };
    let (middle, suffix) = remainder.rsplit_once("...").unwrap_or(("", remainder));
    let inner_text = text.strip_circumfix(prefix, suffix);
    inner_text
        .and_then(|text| middle.split("...").try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reply_types_render_differently() {
        let items =
            vec![Value::Int(1), Value::bulk("1"), Value::Double(1.0), Value::bulk(b"\"\n\xff"), Value::Null];
        assert_eq!(render_reply(&Value::Array(items)), r#"[1, '1', 1.0, '"\n\xff', nil]"#);
    }

    #[test]
    fn ellipsis_matches_any_text() {
        for pattern in ["abcde", "ab...", "...de", "a...c...e", "abcde..."] {
            assert!(matches_pattern("abcde", pattern), "{pattern}");
        }
        for pattern in ["abcd", "b...", "...d", "a...d...c...", "abc...cde"] {
            assert!(!matches_pattern("abcde", pattern), "{pattern}");
        }
    }
}
