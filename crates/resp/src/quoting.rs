//! The quoting rules that inline commands and config files share.

use std::fmt::Write;

/// A quote is not closed, or a closing quote is not followed by white space.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("unbalanced quotes")]
pub struct UnbalancedQuotes;

fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}

/// Splits `line` into arguments at white space. Double quotes allow escapes such as `\n` and `\x41`; single
/// quotes allow only `\'`. A closing quote must end its argument.
pub fn split_args(mut line: &[u8]) -> Result<Vec<Vec<u8>>, UnbalancedQuotes> {
    let mut args = Vec::new();
    while let Some(start) = line.iter().position(|&byte| !is_space(byte)) {
        line = &line[start..];
        let unquoted_len =
            line.iter().take_while(|&&byte| !is_space(byte) && byte != b'"' && byte != b'\'').count();
        let mut arg = line[..unquoted_len].to_vec();
        line = &line[unquoted_len..];
        if let [quote @ (b'"' | b'\''), remainder @ ..] = line {
            line = read_quoted(*quote, remainder, &mut arg)?;
            if line.first().is_some_and(|&byte| !is_space(byte)) {
                return Err(UnbalancedQuotes);
            }
        }
        args.push(arg);
    }
    Ok(args)
}

/// Appends the unescaped contents to `arg`, and returns the text after the closing quote.
fn read_quoted<'a>(quote: u8, mut text: &'a [u8], arg: &mut Vec<u8>) -> Result<&'a [u8], UnbalancedQuotes> {
    let parse_hex_digit = |digit: &u8| char::from(*digit).to_digit(16).unwrap_or(0) as u8;
    loop {
        let (byte, remainder) = match (quote, text) {
            (_, []) => return Err(UnbalancedQuotes),
            (b'"', [b'\\', b'x', high, low, remainder @ ..])
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                (parse_hex_digit(high) << 4 | parse_hex_digit(low), remainder)
            }
            (b'"', [b'\\', escaped, remainder @ ..]) => (
                ESCAPES.iter().find(|(letter, _)| letter == escaped).map_or(*escaped, |&(_, byte)| byte),
                remainder,
            ),
            (b'\'', [b'\\', b'\'', remainder @ ..]) => (b'\'', remainder),
            (_, [byte, remainder @ ..]) if *byte == quote => return Ok(remainder),
            (_, [byte, remainder @ ..]) => (*byte, remainder),
        };
        arg.push(byte);
        text = remainder;
    }
}

const ESCAPES: [(u8, u8); 7] =
    [(b'n', b'\n'), (b'r', b'\r'), (b't', b'\t'), (b'b', 8), (b'a', 7), (b'"', b'"'), (b'\\', b'\\')];

/// Formats `bytes` as one double-quoted ASCII argument that [`split_args`] parses back.
pub fn quote(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len() + 2);
    text.push('"');
    for &byte in bytes {
        if let Some(&(letter, _)) = ESCAPES.iter().find(|(_, escaped)| *escaped == byte) {
            text.extend(['\\', char::from(letter)]);
        } else if byte == b' ' || byte.is_ascii_graphic() {
            text.push(char::from(byte));
        } else {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text.push('"');
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_unquoted_and_quoted_args() {
        let args = split_args(br#"  set a#b "x\n\x41 y" 'it\'s\n' "" k"e y" "#).unwrap();
        assert_eq!(args, [&b"set"[..], b"a#b", b"x\nA y", b"it's\\n", b"", b"ke y"]);
    }

    #[test]
    fn rejects_unclosed_or_embedded_quotes() {
        for line in ["\"open", "'open", "\"a\"b", "\"a\\"] {
            assert_eq!(split_args(line.as_bytes()), Err(UnbalancedQuotes), "{line}");
        }
    }

    #[test]
    fn quoting_round_trips_every_byte() {
        let bytes: Vec<u8> = (0..=255).collect();
        assert_eq!(split_args(quote(&bytes).as_bytes()).unwrap(), [bytes]);
    }
}
