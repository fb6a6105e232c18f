//! DEBUG DIGEST and DIGEST-VALUE: checksums of the data that do not depend on its encoding or order in
//! memory.
//!
//! They equal Redis's for the same data, except for Bloom filters. So they cover whether a key, field or member has
//! an expiry but not its time, and a stream's entries but not its groups.

use kvd_resp::{Args, FloatText};
use kvd_storage::types::bloom::Bloom;
use kvd_storage::types::module::{KeyLocation, ModuleField};
use kvd_storage::types::{Hash, List, Set, SortedSet, Str, Stream};
use kvd_storage::{Entry, Kind};
use ref_cast::RefCast;
use sha1::{Digest as _, Sha1};

use crate::{Context, Result};

#[derive(Default, Clone, Copy)]
struct Digest([u8; 20]);

impl Digest {
    /// Mixes `bytes` in. The result does not depend on the order of these calls.
    fn add_unordered(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.iter_mut().zip(Sha1::digest(bytes)).for_each(|(byte, other_byte)| *byte ^= other_byte);
    }

    /// Mixes `bytes` in. The result depends on the order of these calls.
    fn append_ordered(&mut self, bytes: impl AsRef<[u8]>) {
        self.add_unordered(bytes);
        self.0 = Sha1::digest(self.0).into();
    }

    fn from_pair(first: &[u8], second: &[u8]) -> Self {
        let mut digest = Self::default();
        digest.append_ordered(first);
        digest.append_ordered(second);
        digest
    }

    /// `entry` is in database `db`.
    fn append_value(&mut self, db: usize, entry: &Entry) {
        let type_code: u32 = match entry.kind() {
            Kind::Module | Kind::Bloom => 5,
            Kind::Stream => 6,
            kind => kind as u32,
        };
        self.append_ordered(type_code.to_be_bytes());
        match entry.kind() {
            Kind::String => self.append_ordered(Str::ref_cast(entry).bytes()),
            Kind::List => List::ref_cast(entry).iter().for_each(|element| self.append_ordered(element)),
            Kind::Set => Set::ref_cast(entry).for_each_with_expiry(|member, expiry| {
                if expiry.is_none() {
                    return self.add_unordered(member);
                }
                let mut member_digest = Self::default();
                member_digest.append_ordered(member);
                member_digest.add_unordered("!!sexpire!!");
                self.add_unordered(member_digest.0);
            }),
            Kind::SortedSet => {
                for (member, score) in SortedSet::ref_cast(entry).iter() {
                    self.add_unordered(Self::from_pair(member, &FloatText::new_compact(score)).0);
                }
            }
            Kind::Hash => {
                for field in Hash::ref_cast(entry).iter() {
                    let mut pair_digest = Self::from_pair(field.name, field.value);
                    field.expiry.inspect(|_| pair_digest.add_unordered("!!hexpire!!"));
                    self.add_unordered(pair_digest.0);
                }
            }
            Kind::Stream => {
                for stream_entry in Stream::ref_cast(entry).log().iter() {
                    self.append_ordered(format!("{}.{}", stream_entry.id.ms, stream_entry.id.seq));
                    stream_entry
                        .fields
                        .flat_map(<[&[u8]; 2]>::from)
                        .for_each(|text| self.append_ordered(text));
                }
            }
            Kind::Bloom => self.add_unordered(compute_bloom_digest(Bloom::ref_cast(entry))),
            Kind::Module => {
                let location = KeyLocation { db, key: entry.key() };
                let digest = match entry.module_object() {
                    Some(object) => object.compute_digest(location),
                    None => Some(compute_record_digest(entry)),
                };
                digest.inspect(|digest| self.add_unordered(digest));
            }
        }
        entry.expiry().inspect(|_| self.add_unordered("!!expire!!"));
    }

    fn to_hex(self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// The checksum of a value of a module's type. The order of the elements in a sequence matters, and that of the
/// sequences does not.
#[derive(Default)]
pub struct ModuleDigest {
    sequence: Digest,
    total: Digest,
}

impl ModuleDigest {
    /// Appends an element to the current sequence.
    pub fn add_string(&mut self, element: &[u8]) {
        self.sequence.append_ordered(element);
    }

    /// Appends the decimal form of `number` to the current sequence.
    pub fn add_integer(&mut self, number: i64) {
        self.add_string(itoa::Buffer::new().format(number).as_bytes());
    }

    /// Ends the current sequence, and starts another.
    pub fn end_sequence(&mut self) {
        self.total.add_unordered(std::mem::take(&mut self.sequence).0);
    }

    /// Returns the checksum of the sequences that have ended.
    pub fn finish(self) -> [u8; 20] {
        self.total.0
    }
}

/// Returns a checksum of a filter's parameters and bits. RedisBloom computes none.
fn compute_bloom_digest(filter: &Bloom) -> [u8; 20] {
    let mut hasher = Sha1::new_with_prefix(filter.encode_header());
    for (layer, bitmap) in filter.iter_layers() {
        bitmap.read(0..layer.byte_len as usize, |bytes| hasher.update(bytes));
    }
    hasher.finalize().into()
}

/// Returns a checksum of a module's value in serialized form, which only tools have.
fn compute_record_digest(entry: &Entry) -> [u8; 20] {
    let mut digest = Digest::default();
    for field in entry.module_record().iter().flat_map(|record| &record.fields) {
        match field {
            ModuleField::Integer(number) => digest.append_ordered(number.to_le_bytes()),
            ModuleField::Float(number) => digest.append_ordered(number.to_le_bytes()),
            ModuleField::Double(number) => digest.append_ordered(number.to_le_bytes()),
            ModuleField::String(bytes) => digest.append_ordered(bytes),
        }
    }
    digest.0
}

/// Includes hidden keys, and keys that have expired but are not removed yet, because a replica has them too.
pub fn digest(cx: &mut Context, _: Args) -> Result {
    let mut total_digest = Digest::default();
    cx.db.pending_writes.depend_on_all_keys();
    for (index, database) in cx.db.keyspace().databases().iter().enumerate() {
        if database.key_count() > 0 {
            total_digest.append_ordered((index as u32).to_be_bytes());
        }
        for entry in database.iter() {
            let mut key_digest = Digest::default();
            key_digest.append_ordered(entry.key());
            key_digest.append_value(index, entry);
            total_digest.add_unordered(key_digest.0);
        }
    }
    cx.reply.write_status(total_digest.to_hex());
    Ok(())
}

/// Returns a checksum of the value of `entry` that does not depend on its encoding.
pub fn compute_value_digest(entry: &Entry) -> [u8; 20] {
    let mut digest = Digest::default();
    digest.append_value(0, entry);
    digest.0
}

pub fn digest_value(cx: &mut Context, args: Args) -> Result {
    cx.reply.begin_array(args.len() - 2);
    for key in args.skip(2).iter() {
        let mut digest = Digest::default();
        cx.db.get_stored_entry(key).inspect(|entry| digest.append_value(cx.db.index, entry));
        cx.reply.write_status(digest.to_hex());
    }
    Ok(())
}
