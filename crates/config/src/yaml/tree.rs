//! A YAML document that keeps the source text of its scalars and the offsets of its keys.
//!
//! A password such as `007` or `1e3` must not be converted to a number. The parser returns a scalar's source
//! text only when a string is requested, so one pass reads the structure and a second reads the text.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

#[derive(Clone)]
pub(super) enum Node {
    Null,
    /// `boolean` is set for an unquoted `true` or `false`.
    Scalar {
        text: String,
        boolean: Option<bool>,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub key: String,
    /// The key's byte offset in the source; unknown for a key written with escapes.
    pub offset: Option<usize>,
    pub value: Node,
}

impl Node {
    pub fn new_scalar(text: impl Into<String>) -> Self {
        Self::Scalar { text: text.into(), boolean: None }
    }

    pub fn parse(source: &str) -> Result<Self, serde_yaml::Error> {
        let mut node: Self = serde_yaml::from_str(source)?;
        ScalarTextSeed { node: &mut node, source }.deserialize(serde_yaml::Deserializer::from_str(source))?;
        Ok(node)
    }
}

struct StructureVisitor;

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StructureVisitor)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {
        $(fn $method<E>(self, _: $type) -> Result<Node, E> {
            Ok(Node::new_scalar(""))
        })*
    };
}

impl<'de> Visitor<'de> for StructureVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without a tag (quote one that begins with '!')")
    }

    visit_scalars!(
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Scalar { text: String::new(), boolean: Some(value) })
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Null)
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(Node::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some((IgnoredAny, value)) = map.next_entry()? {
            entries.push(Entry { key: String::new(), offset: None, value });
        }
        Ok(Node::Map(entries))
    }
}

/// Text that is borrowed from the source if it has no escapes.
#[derive(serde::Deserialize)]
#[serde(transparent)]
struct BorrowedText<'a>(#[serde(borrow)] Cow<'a, str>);

struct ScalarTextSeed<'a> {
    node: &'a mut Node,
    source: &'a str,
}

impl<'de> DeserializeSeed<'de> for ScalarTextSeed<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.node {
            Node::Null => IgnoredAny::deserialize(deserializer).map(drop),
            Node::Scalar { text, .. } => {
                String::deserialize(deserializer).map(|source_text| *text = source_text)
            }
            Node::List(_) | Node::Map(_) => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for ScalarTextSeed<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a mapping")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if let Node::List(items) = self.node {
            for node in items {
                list.next_element_seed(ScalarTextSeed { node, source: self.source })?;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        if let Node::Map(entries) = self.node {
            for entry in entries {
                let Some(BorrowedText(key)) = map.next_key()? else { break };
                let offset = key.as_ptr().addr().checked_sub(self.source.as_ptr().addr());
                entry.offset = offset.filter(|&offset| offset < self.source.len());
                entry.key = key.into_owned();
                map.next_value_seed(ScalarTextSeed { node: &mut entry.value, source: self.source })?;
            }
        }
        Ok(())
    }
}
