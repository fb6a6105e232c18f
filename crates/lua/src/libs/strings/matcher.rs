//! Lua 5.1's patterns. Unlike the standard matcher, this one polls the host, so a script that backtracks can
//! be killed. As there, an invalid part of a pattern is an error only if the match reaches it.

use std::ops::Range;

use crate::state::LuaError;
use crate::vm::{Slot, Stack};

const MAX_CAPTURES: usize = 32;
/// Each quantifier that matches and each capture adds a level of recursion. Redis allows 200.
const MAX_DEPTH: usize = 1000;
/// Testing a byte takes time in proportion to the length of the set, so a run of a longer set needs polls.
const MAX_SHORT_SET_LEN: usize = 64;
/// Roughly the number of bytes to examine between polls.
const STEPS_PER_POLL: usize = 1 << 16;

/// Values of [`Capture::len`].
const UNFINISHED: u32 = u32::MAX;
const POSITION: u32 = u32::MAX - 1;

/// The letters of the classes, in the order of their bits in [`CLASSES_BY_BYTE`].
const CLASS_LETTERS: &[u8; 10] = b"acdlpsuwxz";

/// The classes that each byte belongs to in the C locale.
static CLASSES_BY_BYTE: [u16; 256] = {
    let mut table = [0; 256];
    let mut index = 0;
    while index < 256 {
        let byte = index as u8;
        let memberships = [
            byte.is_ascii_alphabetic(),
            byte.is_ascii_control(),
            byte.is_ascii_digit(),
            byte.is_ascii_lowercase(),
            byte.is_ascii_punctuation(),
            matches!(byte, b' ' | b'\t'..=b'\r'),
            byte.is_ascii_uppercase(),
            byte.is_ascii_alphanumeric(),
            byte.is_ascii_hexdigit(),
            byte == 0,
        ];
        let mut bit = 0;
        while bit < memberships.len() {
            table[index] |= (memberships[bit] as u16) << bit;
            bit += 1;
        }
        index += 1;
    }
    table
};

/// The bit of the class that each letter names in either case, or 0.
static CLASS_BY_LETTER: [u16; 256] = {
    let mut table = [0; 256];
    let mut bit = 0;
    while bit < CLASS_LETTERS.len() {
        table[CLASS_LETTERS[bit] as usize] = 1 << bit;
        table[CLASS_LETTERS[bit].to_ascii_uppercase() as usize] = 1 << bit;
        bit += 1;
    }
    table
};

/// A part of a pattern that matches one byte.
#[derive(Clone, Copy)]
enum Item<'a> {
    Any,
    Byte(u8),
    Class {
        class: u16,
        is_negated: bool,
    },
    /// `members` is the text between the brackets, after any `^`.
    Set {
        members: &'a [u8],
        is_negated: bool,
    },
}

impl<'a> Item<'a> {
    /// Returns the item that `%` and `letter` stand for.
    #[inline(always)]
    fn from_escape(letter: u8) -> Self {
        match CLASS_BY_LETTER[usize::from(letter)] {
            0 => Self::Byte(letter),
            class => Self::Class { class, is_negated: letter < b'a' },
        }
    }

    /// Returns the item at the start of `pattern`, which is not empty, and the rest.
    #[inline(always)]
    fn parse(pattern: &'a [u8]) -> Result<(Self, &'a [u8]), &'static str> {
        match pattern {
            [b'.', rest @ ..] => Ok((Self::Any, rest)),
            [b'%', letter, rest @ ..] => Ok((Self::from_escape(*letter), rest)),
            [b'%'] | [] => Err("malformed pattern (ends with '%')"),
            [b'[', rest @ ..] => {
                let is_negated = rest.first() == Some(&b'^');
                let rest = &rest[usize::from(is_negated)..];
                let mut len = 0;
                loop {
                    len +=
                        if *rest.get(len).ok_or("malformed pattern (missing ']')")? == b'%' { 2 } else { 1 };
                    if rest.get(len) == Some(&b']') {
                        return Ok((Self::Set { members: &rest[..len], is_negated }, &rest[len + 1..]));
                    }
                }
            }
            [byte, rest @ ..] => Ok((Self::Byte(*byte), rest)),
        }
    }

    #[inline(always)]
    fn matches(self, byte: u8) -> bool {
        match self {
            Self::Any => true,
            Self::Byte(expected) => byte == expected,
            Self::Class { class, is_negated } => is_in_class(byte, class) != is_negated,
            Self::Set { members, is_negated } => is_in_set(byte, members) != is_negated,
        }
    }

    /// Returns the number of bytes at the start of `text` for which [`Self::matches`] returns `expected`.
    #[inline(always)]
    fn count_run(self, text: &[u8], expected: bool) -> usize {
        let run_end = match self {
            Self::Any => (!expected).then_some(0),
            Self::Byte(byte) if !expected => memchr::memchr(byte, text),
            Self::Byte(byte) => text.iter().position(|&other| other != byte),
            Self::Class { class, is_negated } => {
                text.iter().position(|&byte| is_in_class(byte, class) != (expected != is_negated))
            }
            Self::Set { members: &[member], is_negated } if expected == is_negated => {
                memchr::memchr(member, text)
            }
            Self::Set { members, is_negated } => {
                text.iter().position(|&byte| is_in_set(byte, members) != (expected != is_negated))
            }
        };
        run_end.unwrap_or(text.len())
    }
}

#[inline(always)]
fn is_in_class(byte: u8, class: u16) -> bool {
    CLASSES_BY_BYTE[usize::from(byte)] & class != 0
}

#[inline(always)]
fn is_in_set(byte: u8, mut members: &[u8]) -> bool {
    loop {
        let is_member;
        (is_member, members) = match members {
            [] => return false,
            [b'%', letter, rest @ ..] => match CLASS_BY_LETTER[usize::from(*letter)] {
                0 => (byte == *letter, rest),
                class => (is_in_class(byte, class) != (*letter < b'a'), rest),
            },
            // After a range that ends with `%`, an unpaired one escapes the closing bracket.
            [b'%'] => return byte == b']',
            [first, b'-', last, rest @ ..] => ((*first..=*last).contains(&byte), rest),
            [member, rest @ ..] => (byte == *member, rest),
        };
        if is_member {
            return true;
        }
    }
}

/// Returns an item that the first byte of every match of `pattern` matches, if one is evident.
#[inline(always)]
fn find_first_item(pattern: &[u8]) -> Option<Item<'_>> {
    let pattern = match pattern {
        [b'(', rest @ ..] => rest,
        _ => pattern,
    };
    if let [b'(' | b')' | b'$', ..] | [b'%', b'b' | b'f' | b'0'..=b'9', ..] = pattern {
        return None;
    }
    let (item, rest) = Item::parse(pattern).ok()?;
    (!matches!(rest, [b'*' | b'?' | b'-', ..])).then_some(item)
}

/// A subject is shorter than the memory limit, so 32 bits suffice.
#[derive(Clone, Copy)]
struct Capture {
    start: u32,
    len: u32,
}

pub enum CaptureValue<'a> {
    Text(&'a [u8]),
    Position(usize),
}

/// The match has failed with the error in [`Matcher::error`].
struct Aborted;

/// The end of a match, if there is one.
type MatchResult = Result<Option<usize>, Aborted>;

pub struct Matcher<'a> {
    subject: &'a [u8],
    pattern: &'a [u8],
    pub is_anchored: bool,
    first_item: Option<Item<'a>>,
    captures: [Capture; MAX_CAPTURES],
    capture_count: usize,
    step_count: usize,
    error: Option<LuaError>,
}

impl<'a> Matcher<'a> {
    /// Unless `allows_anchor` is set, a leading `^` is a literal.
    #[inline(always)]
    pub fn new(subject: &'a [u8], pattern: &'a [u8], allows_anchor: bool) -> Self {
        let is_anchored = allows_anchor && pattern.first() == Some(&b'^');
        let pattern = &pattern[usize::from(is_anchored)..memchr::memchr(0, pattern).unwrap_or(pattern.len())];
        Self {
            subject,
            pattern,
            is_anchored,
            first_item: if is_anchored { None } else { find_first_item(pattern) },
            captures: [Capture { start: 0, len: 0 }; _],
            capture_count: 0,
            step_count: 0,
            error: None,
        }
    }

    /// Returns the first match that begins at or after `start`, or only at `start` if the pattern is anchored.
    pub fn find(&mut self, stack: &mut Stack, start: usize) -> Result<Option<Range<usize>>, LuaError> {
        self.find_range(stack, start).map_err(|Aborted| self.error.take().expect("`abort` stores the error"))
    }

    #[inline(always)]
    fn find_range(&mut self, stack: &mut Stack, mut start: usize) -> Result<Option<Range<usize>>, Aborted> {
        while let Some(remainder) = self.subject.get(start..) {
            if let Some(item) = self.first_item {
                start += self.count_run(stack, item, remainder, false)?;
            }
            self.capture_count = 0;
            match self.match_at(stack, start, self.pattern, 0)? {
                Some(end) => return Ok(Some(start..end)),
                None if self.is_anchored => break,
                None => start += 1,
            }
        }
        Ok(None)
    }

    pub fn has_captures(&self) -> bool {
        self.capture_count > 0
    }

    /// Returns capture `index` of the last match, whose range is `matched`. Without captures, capture 0 is
    /// the whole match.
    #[inline]
    pub fn get_capture(&self, index: usize, matched: &Range<usize>) -> Result<CaptureValue<'a>, LuaError> {
        match self.captures[..self.capture_count].get(index) {
            None if index == 0 => Ok(CaptureValue::Text(&self.subject[matched.clone()])),
            None => Err(LuaError::from_message("invalid capture index")),
            Some(Capture { len: UNFINISHED, .. }) => Err(LuaError::from_message("unfinished capture")),
            Some(&Capture { start, len: POSITION }) => Ok(CaptureValue::Position(start as usize + 1)),
            Some(&Capture { start, len }) => {
                Ok(CaptureValue::Text(&self.subject[start as usize..][..len as usize]))
            }
        }
    }

    pub fn push_capture(
        &self,
        stack: &mut Stack,
        index: usize,
        matched: &Range<usize>,
    ) -> Result<(), LuaError> {
        match self.get_capture(index, matched)? {
            CaptureValue::Text(text) => stack.push_string(text),
            CaptureValue::Position(position) => stack.push_number(position as f64),
        }
        // Each capture may be as long as the subject.
        stack.check_memory()
    }

    /// Pushes the captures of the last match, or else the whole match, and returns their number.
    pub fn push_captures(&self, stack: &mut Stack, matched: &Range<usize>) -> Result<Slot, LuaError> {
        let count = self.capture_count.max(1);
        if !stack.reserve(count as Slot + 2) {
            return Err(LuaError::from_message("stack overflow (too many captures)"));
        }
        (0..count).try_for_each(|index| self.push_capture(stack, index, matched))?;
        Ok(count as Slot)
    }

    #[cold]
    fn abort(&mut self, message: &str) -> Aborted {
        self.error = Some(LuaError::from_message(message));
        Aborted
    }

    #[cold]
    fn poll(&mut self, stack: &mut Stack) -> Result<(), Aborted> {
        self.step_count = 0;
        self.error = stack.poll().err();
        if self.error.is_some() { Err(Aborted) } else { Ok(()) }
    }

    #[inline(always)]
    fn count_steps(&mut self, stack: &mut Stack, step_count: usize) -> Result<(), Aborted> {
        self.step_count += step_count;
        if self.step_count > STEPS_PER_POLL { self.poll(stack) } else { Ok(()) }
    }

    /// Returns the result of [`Item::count_run`], and counts its steps.
    #[inline(always)]
    fn count_run(
        &mut self,
        stack: &mut Stack,
        item: Item,
        text: &[u8],
        expected: bool,
    ) -> Result<usize, Aborted> {
        if let Item::Set { members, is_negated } = item
            && members.len() > MAX_SHORT_SET_LEN
        {
            return self.count_long_set_run(stack, members, text, expected != is_negated);
        }
        let len = item.count_run(text, expected);
        self.count_steps(stack, len).map(|()| len)
    }

    #[cold]
    fn count_long_set_run(
        &mut self,
        stack: &mut Stack,
        members: &[u8],
        text: &[u8],
        is_member: bool,
    ) -> Result<usize, Aborted> {
        for (index, &byte) in text.iter().enumerate() {
            self.count_steps(stack, members.len())?;
            if is_in_set(byte, members) != is_member {
                return Ok(index);
            }
        }
        Ok(text.len())
    }

    /// Matches `pattern` at `position`. After a failure, the caller must restore the captures.
    fn match_at(
        &mut self,
        stack: &mut Stack,
        mut position: usize,
        mut pattern: &'a [u8],
        depth: usize,
    ) -> MatchResult {
        if depth > MAX_DEPTH {
            return Err(self.abort("pattern too complex"));
        }
        self.count_steps(stack, pattern.len())?;
        let subject = self.subject;
        loop {
            match pattern {
                [] => return Ok(Some(position)),
                [b'(', b')', rest @ ..] => {
                    self.open_capture(position, POSITION)?;
                    pattern = rest;
                    continue;
                }
                [b'(', rest @ ..] => {
                    self.open_capture(position, UNFINISHED)?;
                    pattern = rest;
                    continue;
                }
                [b')', rest @ ..] => return self.close_capture(stack, position, rest, depth),
                [b'$'] => return Ok((position == subject.len()).then_some(position)),
                [b'%', b'b' | b'f' | b'0'..=b'9', ..] => {
                    let Some(next) = self.match_special_escape(position, pattern)? else { return Ok(None) };
                    (position, pattern) = next;
                    continue;
                }
                _ => {}
            }
            let (item, rest) = Item::parse(pattern).map_err(|message| self.abort(message))?;
            let is_match_at = |position: usize| subject.get(position).is_some_and(|&byte| item.matches(byte));
            let capture_count = self.capture_count;
            match rest {
                [quantifier @ (b'*' | b'+'), rest @ ..] => {
                    let min_end = position + usize::from(*quantifier == b'+');
                    let max_end = position + self.count_run(stack, item, &subject[position..], true)?;
                    if max_end < min_end {
                        return Ok(None);
                    } else if rest.is_empty() {
                        return Ok(Some(max_end));
                    }
                    for end in (min_end + 1..max_end + 1).rev() {
                        if self.may_match_at(end, rest)
                            && let Some(end) = self.match_at(stack, end, rest, depth + 1)?
                        {
                            return Ok(Some(end));
                        }
                        self.capture_count = capture_count;
                    }
                    (position, pattern) = (min_end, rest);
                }
                [b'-', rest @ ..] => {
                    while is_match_at(position) {
                        self.count_steps(stack, pattern.len() - rest.len())?;
                        if self.may_match_at(position, rest)
                            && let Some(end) = self.match_at(stack, position, rest, depth + 1)?
                        {
                            return Ok(Some(end));
                        }
                        self.capture_count = capture_count;
                        position += 1;
                    }
                    pattern = rest;
                }
                [b'?', rest @ ..] => {
                    if is_match_at(position)
                        && let Some(end) = self.match_at(stack, position + 1, rest, depth + 1)?
                    {
                        return Ok(Some(end));
                    }
                    self.capture_count = capture_count;
                    pattern = rest;
                }
                _ if is_match_at(position) => (position, pattern) = (position + 1, rest),
                _ => return Ok(None),
            }
        }
    }

    /// Returns false if the byte at `position` evidently rules out a match of `pattern`, which saves a call
    /// for each step of backtracking.
    #[inline(always)]
    fn may_match_at(&self, position: usize, mut pattern: &[u8]) -> bool {
        let Some(&byte) = self.subject.get(position) else { return true };
        if let [b')', rest @ ..] = pattern
            && self.captures[..self.capture_count].last().is_some_and(|capture| capture.len == UNFINISHED)
        {
            pattern = rest;
        }
        match pattern {
            [b'$'] => false,
            [b'(' | b')' | b'[', ..] | [b'%', b'b' | b'f' | b'0'..=b'9', ..] => true,
            _ => match Item::parse(pattern) {
                Ok((item, [b'*' | b'?' | b'-', rest @ ..])) => item.matches(byte) || rest != b"$",
                Ok((item, _)) => item.matches(byte),
                Err(_) => true,
            },
        }
    }

    #[inline]
    fn open_capture(&mut self, position: usize, len: u32) -> Result<(), Aborted> {
        if self.capture_count >= MAX_CAPTURES {
            return Err(self.abort("too many captures"));
        }
        self.captures[self.capture_count] = Capture { start: position as u32, len };
        self.capture_count += 1;
        Ok(())
    }

    #[inline]
    fn close_capture(
        &mut self,
        stack: &mut Stack,
        position: usize,
        rest: &'a [u8],
        depth: usize,
    ) -> MatchResult {
        let index = self.captures[..self.capture_count].iter().rposition(|capture| capture.len == UNFINISHED);
        let index = index.ok_or_else(|| self.abort("invalid pattern capture"))?;
        self.captures[index].len = position as u32 - self.captures[index].start;
        let end =
            if rest.is_empty() { Some(position) } else { self.match_at(stack, position, rest, depth + 1)? };
        if end.is_none() {
            self.captures[index].len = UNFINISHED;
        }
        Ok(end)
    }

    /// Matches the `%b`, `%f` or back reference at the start of `pattern`. Returns its end in the subject, and
    /// the rest of the pattern.
    #[inline(never)]
    fn match_special_escape(
        &mut self,
        position: usize,
        pattern: &'a [u8],
    ) -> Result<Option<(usize, &'a [u8])>, Aborted> {
        let remainder = &self.subject[position..];
        let (len, rest) = match &pattern[1..] {
            [b'b', opening, closing, rest @ ..] => {
                let [first_byte, inner @ ..] = remainder else { return Ok(None) };
                if first_byte != opening {
                    return Ok(None);
                }
                let mut depth = 1;
                let closing_index = inner.iter().position(|byte| {
                    depth += if byte == closing { -1 } else { i32::from(byte == opening) };
                    depth == 0
                });
                self.step_count += closing_index.unwrap_or(inner.len());
                (closing_index.map(|index| index + 2), rest)
            }
            [b'b', ..] => return Err(self.abort("unbalanced pattern")),
            [b'f', set @ ..] if set.starts_with(b"[") => {
                let (item, rest) = Item::parse(set).map_err(|message| self.abort(message))?;
                let [previous_byte, next_byte] = [self.subject[..position].last(), remainder.first()]
                    .map(|byte| byte.copied().unwrap_or(0));
                ((!item.matches(previous_byte) && item.matches(next_byte)).then_some(0), rest)
            }
            [b'f', ..] => return Err(self.abort("missing '[' after '%f' in pattern")),
            _ => match self.captures[..self.capture_count].get(usize::from(pattern[1].wrapping_sub(b'1'))) {
                None | Some(Capture { len: UNFINISHED, .. }) => {
                    return Err(self.abort("invalid capture index"));
                }
                Some(Capture { len: POSITION, .. }) => return Ok(None),
                Some(&Capture { start, len }) => {
                    let text = &self.subject[start as usize..][..len as usize];
                    self.step_count += text.len();
                    (remainder.starts_with(text).then_some(text.len()), &pattern[2..])
                }
            },
        };
        Ok(len.map(|len| (position + len, rest)))
    }
}
