//! Reads the structures of `SetCommandInfo`, and writes COMMAND DOCS from them.
//!
//! A module's header may be older or newer than these structures. It states the size of each array's elements, and
//! fields that it lacks are read as zero.

use kvd_resp::Reply;

use super::flags::split_words;
use super::key_specs::{KeyPattern, KeySpec, SearchStart};
use crate::prelude::*;

const ARGUMENT_TYPES: [&str; 9] =
    ["string", "integer", "double", "key", "pattern", "unix-time", "pure-token", "oneof", "block"];
/// In the order of the bits.
const ARGUMENT_FLAGS: [&str; 3] = ["optional", "multiple", "multiple_token"];

#[repr(C)]
struct ElementSizes {
    version: c_int,
    history_entry: usize,
    key_spec: usize,
    argument: usize,
}

#[repr(C)]
pub(super) struct CommandInfo {
    sizes: Option<&'static ElementSizes>,
    summary: *const c_char,
    complexity: *const c_char,
    since: *const c_char,
    history: *const RawHistoryEntry,
    tips: *const c_char,
    pub arity: c_int,
    key_specs: *const RawKeySpec,
    arguments: *const RawArgument,
}

#[repr(C)]
struct RawHistoryEntry {
    since: *const c_char,
    changes: *const c_char,
}

#[repr(C)]
struct RawKeySpec {
    notes: *const c_char,
    flags: u64,
    start_type: c_int,
    start: RawSearchStart,
    pattern_type: c_int,
    pattern: [c_int; 3],
}

#[repr(C)]
union RawSearchStart {
    index: c_int,
    keyword: RawKeyword,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct RawKeyword {
    text: *const c_char,
    start_index: c_int,
}

#[repr(C)]
struct RawArgument {
    name: *const c_char,
    argument_type: c_int,
    key_spec_index: c_int,
    token: *const c_char,
    summary: *const c_char,
    since: *const c_char,
    flags: c_int,
    deprecated_since: *const c_char,
    children: *const RawArgument,
    display_text: *const c_char,
}

/// A value in COMMAND DOCS.
#[derive(Debug, Clone)]
enum Node {
    Text(Vec<u8>),
    Integer(i64),
    Flags(Vec<&'static str>),
    Array(Vec<Node>),
    Set(Vec<Node>),
    Map(Vec<Field>),
}

type Field = (&'static str, Node);

#[derive(Debug, Clone, Default)]
pub(super) struct Documentation {
    fields: Vec<Field>,
    tips: Vec<Vec<u8>>,
}

pub(super) fn write_status_set(reply: &mut Reply, names: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let names = Vec::from_iter(names);
    reply.begin_set(names.len());
    names.into_iter().for_each(|name| reply.write_status(name));
}

fn write_field(reply: &mut Reply, (name, value): &Field) {
    reply.write_bulk(name);
    value.write(reply);
}

impl Node {
    fn write(&self, reply: &mut Reply) {
        match self {
            Self::Text(text) => reply.write_bulk(text),
            Self::Integer(number) => reply.write_int(*number),
            Self::Flags(names) => write_status_set(reply, names),
            Self::Array(nodes) | Self::Set(nodes) => {
                if matches!(self, Self::Set(_)) {
                    reply.begin_set(nodes.len())
                } else {
                    reply.begin_array(nodes.len())
                }
                nodes.iter().for_each(|node| node.write(reply));
            }
            Self::Map(fields) => {
                reply.begin_map(fields.len());
                fields.iter().for_each(|field| write_field(reply, field));
            }
        }
    }
}

impl Documentation {
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty() && self.tips.is_empty()
    }

    pub fn write_tips(&self, reply: &mut Reply) {
        reply.begin_set(self.tips.len());
        self.tips.iter().for_each(|tip| reply.write_bulk(tip));
    }

    /// Writes map entries in Redis's order, and returns their number.
    pub fn write_fields(&self, reply: &mut Reply, module_name: &str) -> usize {
        let added_fields =
            [("group", Node::Text(b"module".into())), ("module", Node::Text(module_name.into()))];
        for name in ["summary", "since", "group", "complexity", "module", "history", "arguments"] {
            self.fields
                .iter()
                .chain(&added_fields)
                .filter(|field| field.0 == name)
                .for_each(|field| write_field(reply, field));
        }
        self.fields.len() + added_fields.len()
    }
}

/// Copies the elements of an array up to the first one that satisfies `is_end`.
///
/// # Safety
///
/// `array` is null, or has such an element and elements of `element_size` bytes. Zero is a valid `T`.
unsafe fn read_array<T>(array: *const T, element_size: usize, is_end: fn(&T) -> bool) -> Vec<T> {
    let read_element = |index: usize| {
        let mut element = std::mem::MaybeUninit::<T>::zeroed();
        // SAFETY: the caller's guarantee. The copy fits both the source and the destination.
        unsafe {
            let source = array.byte_add(index * element_size).cast::<u8>();
            source.copy_to_nonoverlapping(element.as_mut_ptr().cast(), element_size.min(size_of::<T>()));
            element.assume_init()
        }
    };
    (0..).take_while(|_| !array.is_null()).map(read_element).take_while(|element| !is_end(element)).collect()
}

/// # Safety
///
/// `text` is null or a C string.
unsafe fn copy_text(text: *const c_char) -> Option<Vec<u8>> {
    // SAFETY: the caller's guarantee.
    (!text.is_null()).then(|| unsafe { borrow_c_string(text) }.to_vec())
}

/// Returns a field for each text that is not null.
///
/// # Safety
///
/// As for [`copy_text`].
unsafe fn copy_text_fields(texts: &[(&'static str, *const c_char)]) -> Vec<Field> {
    // SAFETY: the caller's guarantee.
    texts.iter().filter_map(|&(name, text)| Some((name, Node::Text(unsafe { copy_text(text) }?)))).collect()
}

impl CommandInfo {
    /// Returns the documentation, and the key specifications if there are any. The error is the cause.
    ///
    /// # Safety
    ///
    /// Each pointer, also in the nested structures, is null or valid as the ABI describes it.
    pub unsafe fn parse(&self) -> Result<(Documentation, Option<Vec<KeySpec>>), &'static str> {
        let sizes = self.sizes.ok_or("the version is missing")?;
        // SAFETY: the caller's guarantee.
        unsafe {
            let mut fields = copy_text_fields(&[
                ("summary", self.summary),
                ("since", self.since),
                ("complexity", self.complexity),
            ]);
            if !self.history.is_null() {
                let entries =
                    read_array(self.history, sizes.history_entry, |entry| entry.since.is_null()).into_iter();
                let entries = entries.map(|entry| {
                    Some(Node::Array(vec![
                        Node::Text(copy_text(entry.since)?),
                        Node::Text(copy_text(entry.changes)?),
                    ]))
                });
                fields.push((
                    "history",
                    Node::Set(entries.collect::<Option<_>>().ok_or("a history entry has no changes")?),
                ));
            }
            if !self.arguments.is_null() {
                fields.push(("arguments", parse_arguments(self.arguments, sizes)?));
            }
            let tips = split_words(borrow_c_string(self.tips)).map(Vec::from).collect();
            let raw_specs = read_array(self.key_specs, sizes.key_spec, |spec| spec.start_type == 0);
            let key_specs = raw_specs.iter().map(|spec| parse_key_spec(spec)).collect::<Result<_, _>>()?;
            Ok((Documentation { fields, tips }, (!self.key_specs.is_null()).then_some(key_specs)))
        }
    }
}

/// # Safety
///
/// As for [`CommandInfo::parse`].
unsafe fn parse_key_spec(spec: &RawKeySpec) -> Result<KeySpec, &'static str> {
    if (spec.flags & 0b1111).count_ones() != 1 {
        return Err("a key specification needs exactly one of RO, RW, OW and RM");
    } else if (spec.flags & 0b1110_0000).count_ones() > 1 {
        return Err("a key specification has several of UPDATE, INSERT and DELETE");
    }
    // SAFETY: the caller's guarantee. `start_type` tells which field of the union is set.
    let start = unsafe {
        match spec.start_type {
            1 => SearchStart::Unknown,
            2 => SearchStart::Index(spec.start.index.into()),
            3 => SearchStart::Keyword {
                keyword: copy_text(spec.start.keyword.text).ok_or("a key specification lacks its keyword")?,
                start_index: spec.start.keyword.start_index.into(),
            },
            _ => return Err("a key specification has an unknown begin_search_type"),
        }
    };
    let pattern = match (spec.pattern_type, spec.pattern.map(i64::from)) {
        (0, _) => KeyPattern::Range { last_offset: 0, step: 1, divisor: 0 },
        (1, _) => KeyPattern::Unknown,
        (2, [last_offset, step, divisor]) => KeyPattern::Range { last_offset, step, divisor },
        (3, [count_offset, first_offset, step]) => KeyPattern::Counted { count_offset, first_offset, step },
        _ => return Err("a key specification has an unknown find_keys_type"),
    };
    // SAFETY: the caller's guarantee.
    Ok(KeySpec { notes: unsafe { copy_text(spec.notes) }, flags: spec.flags, start, pattern })
}

/// # Safety
///
/// As for [`CommandInfo::parse`].
unsafe fn parse_arguments(array: *const RawArgument, sizes: &ElementSizes) -> Result<Node, &'static str> {
    // SAFETY: the caller's guarantee.
    let arguments = unsafe { read_array(array, sizes.argument, |argument| argument.name.is_null()) };
    // SAFETY: the caller's guarantee.
    arguments
        .iter()
        .map(|argument| unsafe { parse_argument(argument, sizes) })
        .collect::<Result<_, _>>()
        .map(Node::Array)
}

/// # Safety
///
/// As for [`CommandInfo::parse`].
unsafe fn parse_argument(argument: &RawArgument, sizes: &ElementSizes) -> Result<Node, &'static str> {
    let type_name =
        *ARGUMENT_TYPES.get(argument.argument_type as usize).ok_or("an argument has an unknown type")?;
    let is_group = matches!(type_name, "oneof" | "block");
    if is_group == argument.children.is_null() {
        return Err("an argument must have subargs exactly if its type is ONEOF or BLOCK");
    }
    let display_text = if argument.display_text.is_null() { argument.name } else { argument.display_text };
    let flags = ARGUMENT_FLAGS.into_iter().enumerate().filter(|(bit, _)| argument.flags & 1 << bit != 0);
    // SAFETY: the caller's guarantee.
    unsafe {
        let mut fields = copy_text_fields(&[("name", argument.name)]);
        fields.push(("type", Node::Text(type_name.into())));
        if !is_group {
            fields.extend(copy_text_fields(&[("display_text", display_text)]));
        }
        fields.extend(
            (type_name == "key").then(|| ("key_spec_index", Node::Integer(argument.key_spec_index.into()))),
        );
        fields.extend(copy_text_fields(&[
            ("token", argument.token),
            ("summary", argument.summary),
            ("since", argument.since),
            ("deprecated_since", argument.deprecated_since),
        ]));
        fields.extend(
            (argument.flags != 0).then(|| ("flags", Node::Flags(flags.map(|(_, name)| name).collect()))),
        );
        if is_group {
            fields.push(("arguments", parse_arguments(argument.children, sizes)?));
        }
        Ok(Node::Map(fields))
    }
}
