//! `cjson.decode`. Scripts match on its error messages and rely on its leniency, so a standard JSON parser
//! cannot replace it.

use super::{ARRAY_MARKER_FIELD, ESCAPES, Settings, Toggle, check_one_argument};
use crate::arguments::NativeResult;
use crate::numbers::parse_decimal;
use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack};

pub fn decode(stack: &mut Stack) -> NativeResult {
    check_one_argument(stack)?;
    let text = stack.check_string(1)?;
    if let [0, _, ..] | [_, 0, ..] = text {
        return Err(LuaError::from_message("JSON parser does not support UTF-16 or UTF-32"));
    }
    let settings = stack.state().run.json;
    let mut array_metatable = None;
    if settings.mark_arrays == Toggle::On {
        let metatable = *array_metatable.insert(stack.push_table(0, 1));
        stack.push_boolean(true);
        stack.set_field(metatable, ARRAY_MARKER_FIELD)?;
    }
    // A zero byte ends the text, as it would in C.
    let text = &text[..memchr::memchr(0, text).unwrap_or(text.len())];
    let mut decoder = Decoder { text, position: 0, token_start: 0, settings, array_metatable };
    let token = decoder.read_token(stack);
    decoder.decode_value(stack, token, 0)?;
    match decoder.read_token(stack) {
        Token::End => Ok(NativeExit::Return(1)),
        token => Err(decoder.make_unexpected_token_error("the end", token)),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Punctuation(u8),
    /// For `String` and `Scalar`, the value is already on the Lua stack.
    String,
    Scalar(&'static str),
    End,
    Invalid(&'static str),
}

struct Decoder<'a> {
    text: &'a [u8],
    position: usize,
    /// The offset of the last token, or of the error within it.
    token_start: usize,
    settings: Settings,
    array_metatable: Option<Slot>,
}

impl Decoder<'_> {
    fn make_unexpected_token_error(&self, expected: &str, token: Token) -> LuaError {
        let actual = match token {
            Token::Punctuation(b'{') => "T_OBJ_BEGIN",
            Token::Punctuation(b'}') => "T_OBJ_END",
            Token::Punctuation(b'[') => "T_ARR_BEGIN",
            Token::Punctuation(b']') => "T_ARR_END",
            Token::Punctuation(b':') => "T_COLON",
            Token::Punctuation(_) => "T_COMMA",
            Token::String => "T_STRING",
            Token::End => "T_END",
            Token::Scalar(name) | Token::Invalid(name) => name,
        };
        LuaError::Message(format!(
            "Expected {expected} but found {actual} at character {}",
            self.token_start + 1
        ))
    }

    fn make_depth_error(&self, depth: i32) -> LuaError {
        let position = self.position;
        LuaError::Message(format!("Found too many nested data structures ({depth}) at character {position}"))
    }

    /// Decodes the value that begins with `token`, and leaves it on the stack.
    fn decode_value(&mut self, stack: &mut Stack, token: Token, depth: i32) -> Result<(), LuaError> {
        let Some(closing_bracket) = self.open_table(stack, token, depth)? else { return Ok(()) };
        let table = stack.top();
        let mut index = 0;
        while let Some(token) = self.read_next_member(stack, closing_bracket, index == 0)? {
            self.decode_value(stack, token, depth + 1)?;
            index += 1;
            if closing_bracket == b'}' { stack.raw_set(table) } else { stack.set_item(table, index) }?;
        }
        Ok(())
    }

    /// Pushes a table if `token` opens one, and returns the bracket that will close it.
    fn open_table(&self, stack: &mut Stack, token: Token, depth: i32) -> Result<Option<u8>, LuaError> {
        stack.tick()?;
        let closing_bracket = match token {
            Token::String | Token::Scalar(_) => return Ok(None),
            Token::Punctuation(b'[') => b']',
            Token::Punctuation(b'{') => b'}',
            _ => return Err(self.make_unexpected_token_error("value", token)),
        };
        if depth >= self.settings.decode_max_depth || !stack.can_recurse() {
            return Err(self.make_depth_error(depth + 1));
        }
        let table = stack.push_table(0, 0);
        if let (b']', Some(metatable)) = (closing_bracket, self.array_metatable) {
            stack.push_copy(metatable);
            stack.set_metatable(table);
        }
        Ok(Some(closing_bracket))
    }

    /// Returns the first token of the table's next value, with its key on the stack if it has one.
    fn read_next_member(
        &mut self,
        stack: &mut Stack,
        closing_bracket: u8,
        is_first: bool,
    ) -> Result<Option<Token>, LuaError> {
        let token = match self.read_token(stack) {
            Token::Punctuation(byte) if byte == closing_bracket => return Ok(None),
            token if is_first => token,
            Token::Punctuation(b',') => self.read_token(stack),
            token if closing_bracket == b']' => {
                return Err(self.make_unexpected_token_error("comma or array end", token));
            }
            token => return Err(self.make_unexpected_token_error("comma or object end", token)),
        };
        if closing_bracket == b']' { Ok(Some(token)) } else { self.skip_key(stack, token).map(Some) }
    }

    /// Returns the first token of the key's value.
    fn skip_key(&mut self, stack: &mut Stack, key: Token) -> Result<Token, LuaError> {
        if key != Token::String {
            return Err(self.make_unexpected_token_error("object key string", key));
        }
        match self.read_token(stack) {
            Token::Punctuation(b':') => Ok(self.read_token(stack)),
            token => Err(self.make_unexpected_token_error("colon", token)),
        }
    }

    fn read_token(&mut self, stack: &mut Stack) -> Token {
        self.position +=
            self.text[self.position..].iter().take_while(|byte| b" \t\r\n".contains(byte)).count();
        self.token_start = self.position;
        let remainder = &self.text[self.position..];
        let (token, len) = match remainder {
            [] => (Token::End, 0),
            [byte @ (b'{' | b'}' | b'[' | b']' | b':' | b','), ..] => (Token::Punctuation(*byte), 1),
            [b'"', ..] => return self.read_string(stack),
            [b't', b'r', b'u', b'e', ..] | [b'f', b'a', b'l', b's', b'e', ..] => {
                stack.push_boolean(remainder[0] == b't');
                (Token::Scalar("T_BOOLEAN"), if remainder[0] == b't' { 4 } else { 5 })
            }
            [b'n', b'u', b'l', b'l', ..] => {
                stack.push_null();
                (Token::Scalar("T_NULL"), 4)
            }
            [first_byte, ..] => {
                let is_allowed =
                    self.settings.decode_invalid_numbers == Toggle::On || is_standard_number(remainder);
                match read_number(remainder).filter(|_| is_allowed && *first_byte != b'.') {
                    Some((number, len)) => {
                        stack.push_number(number);
                        (Token::Scalar("T_NUMBER"), len)
                    }
                    None if matches!(first_byte, b'-' | b'0'..=b'9')
                        || (*first_byte == b'+' && is_allowed) =>
                    {
                        (Token::Invalid("invalid number"), 0)
                    }
                    None => (Token::Invalid("invalid token"), 0),
                }
            }
        };
        self.position += len;
        token
    }

    fn read_string(&mut self, stack: &mut Stack) -> Token {
        let mut remainder = &self.text[self.position + 1..];
        let mut unescaped = Vec::new();
        let error_message = loop {
            let literal;
            (literal, remainder) =
                remainder.split_at(memchr::memchr2(b'"', b'\\', remainder).unwrap_or(remainder.len()));
            if let [b'"', after_quote @ ..] = remainder {
                if unescaped.is_empty() {
                    stack.push_string(literal);
                } else {
                    unescaped.extend_from_slice(literal);
                    stack.push_string(unescaped);
                }
                self.position = self.text.len() - after_quote.len();
                return Token::String;
            }
            unescaped.extend_from_slice(literal);
            match remainder {
                [] => break "unexpected end of string",
                [_, b'u', ..] => {
                    let Some(character) = read_character(remainder) else {
                        break "invalid unicode escape code";
                    };
                    unescaped.extend(character.encode_utf8(&mut [0; 4]).bytes());
                    remainder = &remainder[6 * character.len_utf16()..];
                }
                _ => {
                    let escape = ESCAPES.iter().find(|(letter, _)| Some(letter) == remainder.get(1));
                    let Some(&(_, byte)) = escape else { break "invalid escape code" };
                    unescaped.push(byte);
                    remainder = &remainder[2..];
                }
            }
        };
        self.token_start = self.text.len() - remainder.len();
        Token::Invalid(error_message)
    }
}

/// Reads one `\uXXXX`, or two for a surrogate pair.
fn read_character(text: &[u8]) -> Option<char> {
    let units = text.as_chunks::<6>().0.iter().map_while(|escape| {
        let mut digits = escape.strip_prefix(b"\\u")?.iter();
        digits.try_fold(0, |sum, &digit| Some(sum << 4 | char::from(digit).to_digit(16)? as u16))
    });
    char::decode_utf16(units).next()?.ok()
}

/// False for a plus sign, a leading zero, hex, infinity and NaN.
fn is_standard_number(text: &[u8]) -> bool {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    !matches!(unsigned, [b'+' | b'i' | b'I' | b'n' | b'N', ..] | [b'0', b'0'..=b'9' | b'x' | b'X', ..])
}

/// Parses the longest number at the front of `text`, and returns it with its length. Accepts the forms of C's
/// `strtod`, except hexadecimal fractions.
fn read_number(text: &[u8]) -> Option<(f64, usize)> {
    let skip_sign = |start: usize| start + usize::from(matches!(text.get(start), Some(b'+' | b'-')));
    let skip_digits =
        |start: usize| start + text[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let start = skip_sign(0);
    let mut end = skip_digits(start);
    if let [b'0', b'x' | b'X', digits @ ..] = &text[start..]
        && digits.first().is_some_and(u8::is_ascii_hexdigit)
    {
        let digits = digits.iter().map_while(|&digit| char::from(digit).to_digit(16));
        let (magnitude, len) =
            digits.fold((0.0, start + 2), |(sum, len), digit| (sum * 16.0 + f64::from(digit), len + 1));
        return Some((if text[0] == b'-' { -magnitude } else { magnitude }, len));
    }
    if text.get(end) == Some(&b'.') {
        end = skip_digits(end + 1);
    }
    if end == start {
        let starts_with_keyword = |keyword: &&str| {
            text[start..]
                .get(..keyword.len())
                .is_some_and(|prefix| prefix.eq_ignore_ascii_case(keyword.as_bytes()))
        };
        end += ["infinity", "inf", "nan"].into_iter().find(starts_with_keyword)?.len();
    } else if let Some(b'e' | b'E') = text.get(end)
        && let exponent = skip_sign(end + 1)
        && skip_digits(exponent) > exponent
    {
        end = skip_digits(exponent);
    }
    let text = &text[..end];
    Some((parse_decimal(text).or_else(|| str::from_utf8(text).ok()?.parse().ok())?, end))
}
