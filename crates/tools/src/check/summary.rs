//! Accumulates statistics over the keys of a data set.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use kvd_storage::{Entry, Kind, NEVER};
use serde::Serialize;

/// The number of elements sampled to estimate the memory of a large value.
const MEMORY_SAMPLE_COUNT: usize = 256;

#[derive(Default, Serialize)]
pub struct TypeTotals {
    #[serde(rename = "keys")]
    pub key_count: u64,
    /// For strings, the number of bytes. For a module's type, the number of saved fields.
    #[serde(rename = "elements")]
    pub element_count: u64,
    pub memory_bytes: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct LargeKey {
    pub memory_bytes: u64,
    pub database: u64,
    /// With replacement characters if it is not UTF-8.
    pub key: String,
    #[serde(rename = "key_hex", serialize_with = "serialize_hex")]
    pub key_bytes: Vec<u8>,
    #[serde(rename = "type")]
    pub kind: Cow<'static, str>,
    #[serde(rename = "elements")]
    pub element_count: u64,
}

fn serialize_hex<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))))
}

/// Times are Unix milliseconds.
#[derive(Default, Serialize)]
pub struct ExpiryStats {
    #[serde(rename = "keys")]
    pub key_count: u64,
    pub earliest: Option<u64>,
    pub latest: Option<u64>,
    /// Expired keys are in no other count, because a master would not load them.
    #[serde(rename = "expired_keys")]
    pub expired_key_count: u64,
    pub hashes_with_expiring_fields: u64,
}

#[derive(Default, Serialize)]
pub struct Summary {
    #[serde(rename = "keys")]
    pub key_count: u64,
    pub databases: BTreeMap<u64, u64>,
    pub types: BTreeMap<Cow<'static, str>, TypeTotals>,
    pub expiries: ExpiryStats,
    #[serde(rename = "function_libraries")]
    pub library_count: usize,
    #[serde(rename = "largest_keys", serialize_with = "serialize_largest_first")]
    largest_keys: BinaryHeap<Reverse<LargeKey>>,
    #[serde(skip)]
    max_largest_keys: usize,
    #[serde(skip)]
    pub now: u64,
}

fn sort_by_size(keys: &BinaryHeap<Reverse<LargeKey>>) -> Vec<&LargeKey> {
    let mut keys = Vec::from_iter(keys.iter().map(|key| &key.0));
    keys.sort_by(|a, b| b.cmp(a));
    keys
}

fn serialize_largest_first<S: serde::Serializer>(
    keys: &BinaryHeap<Reverse<LargeKey>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(sort_by_size(keys))
}

impl Summary {
    pub fn new(max_largest_keys: usize) -> Self {
        Self { max_largest_keys, now: kvd_net::unix_millis(), ..Self::default() }
    }

    pub fn largest_keys(&self) -> Vec<&LargeKey> {
        sort_by_size(&self.largest_keys)
    }

    pub fn add(&mut self, database: u64, entry: &Entry) {
        let expiries = &mut self.expiries;
        if entry.is_expired(self.now) {
            return expiries.expired_key_count += 1;
        }
        if let Some(expiry) = entry.expiry() {
            expiries.key_count += 1;
            expiries.earliest = Some(expiries.earliest.unwrap_or(expiry).min(expiry));
            expiries.latest = expiries.latest.max(Some(expiry));
        }
        expiries.hashes_with_expiring_fields +=
            u64::from(entry.kind() == Kind::Hash && entry.element_deadline() != NEVER);
        let kind = entry.type_name();
        let element_count = entry.count_elements() as u64;
        let memory_bytes = entry.memory_usage(MEMORY_SAMPLE_COUNT) as u64;
        self.key_count += 1;
        *self.databases.entry(database).or_default() += 1;
        let totals = self.types.entry(kind.clone()).or_default();
        totals.key_count += 1;
        totals.element_count += element_count;
        totals.memory_bytes += memory_bytes;
        if self.largest_keys.len() < self.max_largest_keys
            || self.largest_keys.peek().is_some_and(|smallest| smallest.0.memory_bytes < memory_bytes)
        {
            let key = String::from_utf8_lossy(entry.key()).into();

            self.largest_keys.push(Reverse(LargeKey {
                memory_bytes,
                database,
                key,
                key_bytes: entry.key().into(),
                kind,
                element_count,
            }));
            if self.largest_keys.len() > self.max_largest_keys {
                self.largest_keys.pop();
            }
        }
    }
}
