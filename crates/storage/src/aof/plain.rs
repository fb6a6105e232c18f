//! Finds the boundaries of commands and transactions that no checksummed span covers.

use kvd_resp::parse_u64;

use super::annotation::{MAX_LINE_LEN, PREFIX};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ParseError {
    /// The input ends inside the unit.
    Incomplete,
    /// The input is invalid at this offset.
    Malformed(usize),
}

/// A command, a transaction, or another program's annotation.
#[derive(Debug, Clone, Copy)]
pub(super) struct AtomicUnit {
    pub len: usize,
    pub has_select: bool,
    /// The Unix seconds of its last `#TS` annotation.
    pub timestamp: Option<u64>,
}

/// Appends the unit at the start of `bytes` to `out`, without annotations. An error leaves `out` unchanged.
pub(super) fn parse_unit(bytes: &[u8], out: &mut Vec<u8>) -> Result<AtomicUnit, ParseError> {
    let initial_len = out.len();
    copy_unit(bytes, out).inspect_err(|_| out.truncate(initial_len))
}

fn copy_unit(bytes: &[u8], out: &mut Vec<u8>) -> Result<AtomicUnit, ParseError> {
    let mut unit = AtomicUnit { len: 0, has_select: false, timestamp: None };
    let mut in_transaction = false;
    loop {
        let start = unit.len;
        if bytes[start..].starts_with(PREFIX) {
            return Err(ParseError::Malformed(start));
        } else if bytes.get(start) == Some(&b'#') {
            unit.len = find_line_end(bytes, start, MAX_LINE_LEN, |byte| byte != 0)?;
            let seconds = bytes[start..unit.len].strip_prefix(b"#TS:").map(<[u8]>::trim_ascii_end);
            unit.timestamp = seconds.and_then(parse_u64).or(unit.timestamp);
        } else {
            let name = parse_command(bytes, &mut unit.len)?;
            let is_named = |other: &str| name.eq_ignore_ascii_case(other.as_bytes());
            in_transaction = is_named("multi") || in_transaction && !is_named("exec");
            unit.has_select |= is_named("select");
            out.extend_from_slice(&bytes[start..unit.len]);
        }
        if !in_transaction {
            return Ok(unit);
        }
    }
}

/// Advances `position` past one command, and returns the command's name.
fn parse_command<'a>(bytes: &'a [u8], position: &mut usize) -> Result<&'a [u8], ParseError> {
    let start = *position;
    let mut name = None;
    for _ in 0..parse_length(bytes, position, b'*')? {
        let len = parse_length(bytes, position, b'$')?;
        let end = *position + len;
        match bytes.get(end..) {
            Some([b'\r', b'\n', ..]) => name = name.or(Some(&bytes[*position..end])),
            None | Some([] | [b'\r']) => return Err(ParseError::Incomplete),
            Some(_) => return Err(ParseError::Malformed(end)),
        }
        *position = end + 2;
    }
    name.ok_or(ParseError::Malformed(start))
}

fn parse_length(bytes: &[u8], position: &mut usize, prefix: u8) -> Result<usize, ParseError> {
    let start = *position;
    if *bytes.get(start).ok_or(ParseError::Incomplete)? != prefix {
        return Err(ParseError::Malformed(start));
    }
    *position = find_line_end(bytes, start, 13, |byte| byte.is_ascii_digit() || byte == b'\r')?;
    let number = bytes[start + 1..*position].strip_suffix(b"\r\n").and_then(parse_u64);
    number
        .filter(|&number| number <= u32::MAX.into())
        .map(|number| number as usize)
        .ok_or(ParseError::Malformed(start))
}

/// Returns the offset after the line that begins at `start`. The line's first byte is not checked.
fn find_line_end(
    bytes: &[u8],
    start: usize,
    max_len: usize,
    is_allowed: impl Fn(u8) -> bool,
) -> Result<usize, ParseError> {
    for position in start + 1..start + max_len {
        match *bytes.get(position).ok_or(ParseError::Incomplete)? {
            b'\n' => return Ok(position + 1),
            byte if !is_allowed(byte) => return Err(ParseError::Malformed(position)),
            _ => {}
        }
    }
    Err(ParseError::Malformed(start))
}
