//! Redis's glob patterns, on bytes: `*`, `?`, `[a-z]`, `[^a]` and backslash escapes.
//!
//! Stars split a pattern into segments of fixed length. The leftmost match of each segment is always correct,
//! so there is no backtracking.

use memchr::memmem;

type ByteSet = [u64; 4];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Token {
    Byte(u8),
    Any,
    /// An index into the pattern's sets.
    Set(u32),
}

/// A compiled glob pattern.
#[derive(Debug, Clone)]
pub struct Glob {
    tokens: Vec<Token>,
    sets: Vec<ByteSet>,
    /// The index in `tokens` of each run of stars.
    star_indexes: Vec<usize>,
}

impl Glob {
    /// Compiles `pattern`. Every byte string is a valid pattern.
    pub fn new(mut pattern: &[u8]) -> Self {
        let mut glob = Self { tokens: Vec::new(), sets: Vec::new(), star_indexes: Vec::new() };
        loop {
            let (token, remainder) = match pattern {
                [] => return glob,
                [b'*', remainder @ ..] => {
                    if glob.star_indexes.last() != Some(&glob.tokens.len()) {
                        glob.star_indexes.push(glob.tokens.len());
                    }
                    pattern = remainder;
                    continue;
                }
                [b'?', remainder @ ..] => (Token::Any, remainder),
                [b'[', remainder @ ..] => {
                    let (set, remainder) = parse_set(remainder);
                    glob.sets.push(set);
                    (Token::Set(glob.sets.len() as u32 - 1), remainder)
                }
                [b'\\', byte, remainder @ ..] | [byte, remainder @ ..] => (Token::Byte(*byte), remainder),
            };
            glob.tokens.push(token);
            pattern = remainder;
        }
    }

    /// Returns the part of `pattern` before its first wildcard or escape. Every match starts with it.
    pub(crate) fn find_literal_prefix(pattern: &[u8]) -> &[u8] {
        &pattern[..pattern.iter().take_while(|byte| !matches!(byte, b'*' | b'?' | b'[' | b'\\')).count()]
    }

    /// Returns the only text that matches, if the pattern has no wildcard.
    pub fn to_literal(&self) -> Option<Vec<u8>> {
        if self.star_indexes.is_empty() { tokens_to_literal(&self.tokens) } else { None }
    }

    /// Returns the slot of all keys that match, if the pattern starts with their entire hash tag.
    pub(crate) fn find_slot(&self) -> Option<kvd_slots::Slot> {
        let tokens = &self.tokens[..self.star_indexes.first().copied().unwrap_or(self.tokens.len())];
        let prefix_len = tokens.iter().take_while(|token| matches!(token, Token::Byte(_))).count();
        kvd_slots::compute_prefix_slot(&tokens_to_literal(&tokens[..prefix_len])?)
    }

    /// Whether the pattern matches all of `text`.
    pub fn matches(&self, text: &[u8]) -> bool {
        let (Some(&first_star), Some(&last_star)) = (self.star_indexes.first(), self.star_indexes.last())
        else {
            return text.len() == self.tokens.len() && self.matches_prefix(&self.tokens, text);
        };
        if text.len() < self.tokens.len() {
            return false;
        }
        let (text, suffix) = text.split_at(text.len() - (self.tokens.len() - last_star));
        let find_segment_end = |text: &'_ [u8], star_indexes: &[usize]| {
            let segment = &self.tokens[star_indexes[0]..star_indexes[1]];
            self.find_segment(segment, text).map(|start| start + segment.len())
        };
        self.matches_prefix(&self.tokens[..first_star], text)
            && self.matches_prefix(&self.tokens[last_star..], suffix)
            && self
                .star_indexes
                .windows(2)
                .try_fold(&text[first_star..], |text, star_indexes| {
                    Some(&text[find_segment_end(text, star_indexes)?..])
                })
                .is_some()
    }

    #[inline]
    fn matches_token(&self, token: Token, byte: u8) -> bool {
        match token {
            Token::Byte(expected) => expected == byte,
            Token::Any => true,
            Token::Set(index) => self.sets[index as usize][usize::from(byte / 64)] >> (byte % 64) & 1 == 1,
        }
    }

    #[inline]
    fn matches_prefix(&self, segment: &[Token], text: &[u8]) -> bool {
        segment.iter().zip(text).all(|(&token, &byte)| self.matches_token(token, byte))
    }

    fn find_segment(&self, segment: &[Token], text: &[u8]) -> Option<usize> {
        if segment.len() <= 32 || text.len() <= 256 {
            text.windows(segment.len()).position(|window| self.matches_prefix(segment, window))
        } else if let Some(bytes) = tokens_to_literal(segment) {
            memmem::find(text, &bytes)
        } else {
            self.find_with_shift_and(segment, text)
        }
    }

    /// The shift-and algorithm: tracks every possible start in parallel, 64 per machine word.
    fn find_with_shift_and(&self, segment: &[Token], text: &[u8]) -> Option<usize> {
        let build_mask = |byte: u8| -> Vec<u64> {
            let compute_bits = |tokens: &[Token]| {
                tokens.iter().rfold(0, |bits, &token| bits << 1 | u64::from(self.matches_token(token, byte)))
            };
            segment.chunks(64).map(compute_bits).collect()
        };
        let mut masks: [Option<Vec<u64>>; 256] = std::array::from_fn(|_| None);
        let mut active_states = vec![0u64; segment.len().div_ceil(64)];
        let last_index = segment.len() - 1;
        let end = text.iter().position(|&byte| {
            let mut carry = 1;
            for (word, mask) in
                active_states.iter_mut().zip(masks[usize::from(byte)].get_or_insert_with(|| build_mask(byte)))
            {
                (*word, carry) = ((*word << 1 | carry) & *mask, *word >> 63);
            }
            active_states[last_index / 64] >> (last_index % 64) & 1 == 1
        })?;
        Some(end - last_index)
    }
}

fn tokens_to_literal(tokens: &[Token]) -> Option<Vec<u8>> {
    tokens.iter().map(|token| if let Token::Byte(byte) = token { Some(*byte) } else { None }).collect()
}

/// Parses the text after `[`. An unclosed set extends to the end of the pattern.
fn parse_set(pattern: &[u8]) -> (ByteSet, &[u8]) {
    let is_negated = pattern.first() == Some(&b'^');
    let mut set = [0u64; 4];
    let mut pattern = &pattern[is_negated.into()..];
    loop {
        let (range_start, range_end, remainder) = match pattern {
            [b'\\', byte, remainder @ ..] => (*byte, *byte, remainder),
            [b']', remainder @ ..] | remainder @ [] => {
                return (set.map(|bits| if is_negated { !bits } else { bits }), remainder);
            }
            [range_start, b'-', range_end, remainder @ ..] => {
                (*range_start.min(range_end), *range_start.max(range_end), remainder)
            }
            [byte, remainder @ ..] => (*byte, *byte, remainder),
        };
        (range_start..=range_end).for_each(|byte| set[usize::from(byte / 64)] |= 1 << (byte % 64));
        pattern = remainder;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, text: &str) -> bool {
        Glob::new(pattern.as_bytes()).matches(text.as_bytes())
    }

    #[test]
    fn matching_follows_redis_glob_rules() {
        let matching_cases =
            [("*", ""), ("h?llo", "hallo"), ("a*b*c", "abbbc"), ("[-+]sdown", "+sdown"), ("[z-a]", "m")];
        for (pattern, text) in
            matching_cases.into_iter().chain([("a\\*", "a*"), ("[^a]", "b"), ("[ab", "b"), ("a\\", "a\\")])
        {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in
            [("", "a"), ("?", ""), ("a*a", "a"), ("*ab*ba*", "aba"), ("a\\*", "ab"), ("[]", "a")]
        {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn pathological_patterns_terminate() {
        let text = "a".repeat(20_000);
        for segment in ["a*".repeat(5000), "a".repeat(5000), "a?".repeat(2500)] {
            assert!(!matches(&format!("*{segment}b*"), &text));
            assert!(matches(&format!("*{segment}b*c"), &format!("{text}bc")));
        }
    }
}
