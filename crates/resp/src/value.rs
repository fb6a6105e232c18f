//! Parses replies, for clients.

use crate::parse_i64;

const MAX_DEPTH: usize = 128;

/// A reply is not valid RESP, or is nested more than 128 levels deep.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the reply is not valid RESP")]
pub struct MalformedReply;

/// A parsed RESP2 or RESP3 reply.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    /// A simple string.
    Status(String),
    /// A simple or bulk error, starting with its code.
    Error(String),
    /// An integer.
    Int(i64),
    /// A bulk string.
    Bulk(Vec<u8>),
    /// RESP3's null, or RESP2's `$-1`.
    Null,
    /// RESP2's `*-1`.
    NullArray,
    /// An array.
    Array(Vec<Value>),
    /// A map, in the order received.
    Map(Vec<(Value, Value)>),
    /// A set, in the order received.
    Set(Vec<Value>),
    /// A push message.
    Push(Vec<Value>),
    /// A double.
    Double(f64),
    /// A boolean.
    Boolean(bool),
    /// The digits of a big number.
    BigNumber(String),
    /// A verbatim string, without its format prefix.
    Verbatim(Vec<u8>),
}

enum ParseError {
    Incomplete,
    Malformed,
}

impl Value {
    /// Returns the first reply in `input` and its encoded length, or `None` if it is incomplete.
    pub fn parse(input: &[u8]) -> Result<Option<(Self, usize)>, MalformedReply> {
        let mut remainder = input;
        match read_value(&mut remainder, 0) {
            Ok(value) => Ok(Some((value, input.len() - remainder.len()))),
            Err(ParseError::Incomplete) => Ok(None),
            Err(ParseError::Malformed) => Err(MalformedReply),
        }
    }

    /// Creates a bulk string.
    pub fn bulk(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(bytes.as_ref().to_vec())
    }

    /// Returns the contents of a simple, bulk or verbatim string.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Status(text) => Some(text.as_bytes()),
            Self::Bulk(bytes) | Self::Verbatim(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Like [`Self::as_bytes`], for contents that are valid UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// Returns the value of an integer, or of a string that contains one.
    pub fn as_i64(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            other => parse_i64(other.as_bytes()?),
        }
    }

    /// Returns the elements of an array, a set or a push message.
    pub fn as_list(&self) -> Option<&[Value]> {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) => Some(items),
            _ => None,
        }
    }

    /// Returns the value for `name` in a map, or in a RESP2 array of alternating names and values.
    pub fn get_field(&self, name: &str) -> Option<&Value> {
        let is_name = |key: &Value| key.as_str() == Some(name);
        match self {
            Self::Map(pairs) => pairs.iter().find(|(key, _)| is_name(key)).map(|(_, value)| value),
            other => {
                other.as_list()?.as_chunks().0.iter().find(|[key, _]| is_name(key)).map(|[_, value]| value)
            }
        }
    }
}

fn read_value(input: &mut &[u8], depth: usize) -> Result<Value, ParseError> {
    let end = memchr::memchr(b'\n', input).ok_or(ParseError::Incomplete)?;
    let [kind, line @ .., b'\r'] = &input[..end] else { return Err(ParseError::Malformed) };
    if depth > MAX_DEPTH {
        return Err(ParseError::Malformed);
    }
    *input = &input[end + 1..];
    let read_text = || String::from_utf8_lossy(line).into_owned();
    let parse_count =
        || parse_i64(line).and_then(|count| usize::try_from(count).ok()).ok_or(ParseError::Malformed);
    let read_items = |input: &mut &[u8]| {
        (0..parse_count()?).map(|_| read_value(input, depth + 1)).collect::<Result<_, _>>()
    };
    let read_pairs = |input: &mut &[u8]| {
        (0..parse_count()?)
            .map(|_| Ok((read_value(input, depth + 1)?, read_value(input, depth + 1)?)))
            .collect::<Result<_, _>>()
    };
    Ok(match (kind, line) {
        (b'+', _) => Value::Status(read_text()),
        (b'-', _) => Value::Error(read_text()),
        (b':', _) => Value::Int(parse_i64(line).ok_or(ParseError::Malformed)?),
        (b'$', b"-1") | (b'_', b"") => Value::Null,
        (b'*', b"-1") => Value::NullArray,
        (b'$', _) => Value::bulk(read_blob(input, parse_count()?)?),
        (b'=', _) => {
            Value::Verbatim(read_blob(input, parse_count()?)?.get(4..).ok_or(ParseError::Malformed)?.to_vec())
        }
        (b'!', _) => Value::Error(String::from_utf8_lossy(read_blob(input, parse_count()?)?).into_owned()),
        (b'*', _) => Value::Array(read_items(input)?),
        (b'~', _) => Value::Set(read_items(input)?),
        (b'>', _) => Value::Push(read_items(input)?),
        (b'%', _) => Value::Map(read_pairs(input)?),
        (b'|', _) => read_pairs(input).and_then(|_attributes| read_value(input, depth + 1))?,
        (b',', _) => Value::Double(read_text().parse().map_err(|_| ParseError::Malformed)?),
        (b'#', b"t" | b"f") => Value::Boolean(line == b"t"),
        (b'(', _) => Value::BigNumber(read_text()),
        _ => return Err(ParseError::Malformed),
    })
}

fn read_blob<'a>(input: &mut &'a [u8], len: usize) -> Result<&'a [u8], ParseError> {
    let (blob, remainder) = input.split_at_checked(len + 2).ok_or(ParseError::Incomplete)?;
    *input = remainder;
    blob.strip_suffix(b"\r\n").ok_or(ParseError::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn incomplete_reply_parses_as_none() {
        let bytes = b"%1\r\n+role\r\n*3\r\n$2\r\n\r\n\r\n:-7\r\n_\r\n";
        for prefix_len in 0..bytes.len() {
            assert_eq!(Value::parse(&bytes[..prefix_len]), Ok(None));
        }
        let (value, len) = Value::parse(bytes).unwrap().unwrap();
        assert_eq!(len, bytes.len());
        assert_eq!(
            value.get_field("role"),
            Some(&Value::Array(vec![Value::bulk("\r\n"), Value::Int(-7), Value::Null]))
        );
    }

    #[test]
    fn rejects_invalid_input_and_excessive_nesting() {
        assert_eq!(Value::parse(b"HTTP/1.1 400\r\n"), Err(MalformedReply));
        assert_eq!(Value::parse(&b"*1\r\n".repeat(1000)), Err(MalformedReply));
    }
}
