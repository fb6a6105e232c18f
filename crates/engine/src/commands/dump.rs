//! DUMP and RESTORE: one value in RDB format.

use kvd_resp::Args;
use kvd_storage::Entry;
use kvd_storage::rdb::payload::{self, Payload};
use kvd_storage::rdb::{AccessStats, ValueOptions, Version};
use kvd_storage::types::Hash;
use ref_cast::RefCast;

use crate::parse::{self, ExpiryFormat, to_keyword};
use crate::{Command, Context, Db, Error, KeyAccess, KeyspaceEvent, Result, err};

/// The latest field expiry that HPEXPIREAT accepts on every replica.
const MAX_PORTABLE_DEADLINE: u64 = (1 << 46) - 1;

const RESTORE: Command =
    Command::write("restore", -4, restore).deny_oom().dangerous().key(1, KeyAccess::OVERWRITE).doc(
        "key ttl payload [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]",
        "Creates a key from a DUMP payload.",
    );

pub const COMMANDS: &[Command] = &[
    Command::read("dump", 2, dump).key(1, KeyAccess::READ).doc("key", "Serializes a value for RESTORE."),
    RESTORE,
    Command { name: "restore-asking", summary: "RESTORE, as a cluster node's MIGRATE sends it.", ..RESTORE },
];

fn dump(cx: &mut Context, args: Args) -> Result {
    let should_compress = cx.settings.rdbcompression;
    let db = cx.db.index;
    let payload =
        cx.db.lookup(&args[1]).map(|entry| payload::dump(&entry.to_serializable(db), should_compress));
    cx.reply.write_bulk_or_null(payload);
    Ok(())
}

#[derive(Default)]
struct RestoreOptions {
    should_replace: bool,
    is_absolute: bool,
    usage: AccessStats,
}

impl RestoreOptions {
    fn parse(mut remaining_args: Args) -> Result<Self> {
        let mut options = Self::default();
        while let Some(arg) = remaining_args.pop_front() {
            match (&*to_keyword(arg), options.usage) {
                (b"replace", _) => options.should_replace = true,
                (b"absttl", _) => options.is_absolute = true,
                (b"idletime", AccessStats::Unknown | AccessStats::IdleSeconds(_)) => {
                    let seconds =
                        parse::parse_int(parse::take_option_value(&mut remaining_args)?)?.try_into();
                    let invalid_error = Error::new("ERR Invalid IDLETIME value, must be >= 0");
                    options.usage = AccessStats::IdleSeconds(seconds.or(Err(invalid_error))?);
                }
                (b"freq", AccessStats::Unknown | AccessStats::Frequency(_)) => {
                    let frequency =
                        parse::parse_int(parse::take_option_value(&mut remaining_args)?)?.try_into();
                    let invalid_error = Error::new("ERR Invalid FREQ value, must be >= 0 and <= 255");
                    options.usage = AccessStats::Frequency(frequency.or(Err(invalid_error))?);
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn restore(cx: &mut Context, args: Args) -> Result {
    let key = &args[1];
    let options = RestoreOptions::parse(args.skip(4))?;
    let old_entry = cx.db.lookup_for_write(key);
    let is_no_evict = old_entry.is_some_and(|entry| entry.is_no_evict());
    if old_entry.is_some() && !options.should_replace {
        return Err(Error::new("BUSYKEY Target key name already exists."));
    }
    let unit = if options.is_absolute { ExpiryFormat::UnixMillis } else { ExpiryFormat::Millis };
    let deadline = match parse::parse_int(&args[2])? {
        ..0 => return Err(Error::new("ERR Invalid TTL value, must be >= 0")),
        0 => None,
        ttl => Some(
            unit.resolve_deadline(ttl, cx.db.get_expiry_clock())
                .ok_or_else(|| ExpiryFormat::build_invalid_time_error(&args[0]))?,
        ),
    };
    let payload =
        Payload::verify(&args[3]).ok_or(Error::new("ERR DUMP payload version or checksum are wrong"))?;
    // Keep expired fields and let normal expiry remove them, so that a replica restores the same hash.
    let value_options = ValueOptions {
        limits: cx.db.encoding_limits,
        drop_expired_at: None,
        module_types: cx.db.module_types,
    };
    let value = payload.decode_value(key, value_options, cx.get_max_string_len());
    let value = value.map_err(|error| err!("Bad data format: {error}"))?;
    let mut entry =
        value.and_then(|entry| cx.db.load_module_record(entry)).ok_or(Error::new("ERR Bad data format"))?;
    cx.reply.write_ok();

    if deadline.is_some_and(|deadline| cx.db.has_passed(deadline)) {
        if cx.db.remove(key, KeyspaceEvent::DEL) {
            cx.db.replicate([b"DEL", key]);
        }
        return Ok(());
    }
    entry.set_expiry(deadline.map(|deadline| deadline as u64));
    // Redis and Valkey encode field TTLs differently, so the stream sets them with commands that both have.
    let is_converted = cx.db.is_replicating() && !payload.is_portable();
    let expiring_hash = (is_converted && has_portable_field_ttls(&entry)).then(|| entry.clone());
    let portable_payload = is_converted.then(|| match expiring_hash {
        Some(_) => payload::dump_without_field_ttls(&entry),
        None => payload::dump(&entry.to_serializable(cx.db.index), true),
    });
    if is_no_evict {
        entry.set_no_evict(true);
    }
    cx.db.put_as_new(key, entry);
    cx.db.signal_modified_key(key, KeyspaceEvent::generic("restore"));
    cx.db.set_access(key, cx.db.access_tracker.build_converter(cx.db.now).to_access_bits(options.usage));

    let mut digit_buffer = itoa::Buffer::new();
    let deadline_text = digit_buffer.format(deadline.unwrap_or(0)).as_bytes();
    let leading_args = [b"RESTORE", key, deadline_text, portable_payload.as_deref().unwrap_or(&args[3])];
    let absttl_arg = (deadline.is_some() && !options.is_absolute).then_some(&b"ABSTTL"[..]);
    cx.db.replicate(leading_args.into_iter().chain(args.skip(4).iter()).chain(absttl_arg));
    if let Some(hash) = expiring_hash {
        replicate_field_ttls(&mut cx.db, &hash);
    }
    Ok(())
}

/// Whether `entry` is a hash with field TTLs that [`replicate_field_ttls`] can set.
fn has_portable_field_ttls(entry: &Entry) -> bool {
    Version::for_entry(entry) == Version::FIELD_TTLS
        && Hash::ref_cast(entry).iter().all(|field| field.expiry <= Some(MAX_PORTABLE_DEADLINE))
}

/// Replicates one HPEXPIREAT for each distinct expiry in `hash`.
fn replicate_field_ttls(db: &mut Db, hash: &Entry) {
    let mut fields =
        Vec::from_iter(Hash::ref_cast(hash).iter().filter_map(|field| Some((field.expiry?, field.name))));
    fields.sort_unstable_by_key(|&(deadline, _)| deadline);
    for group in fields.chunk_by(|a, b| a.0 == b.0) {
        let (deadline, field_count) = (group[0].0.to_string(), group.len().to_string());
        let leading_args =
            [b"HPEXPIREAT", hash.key(), deadline.as_bytes(), b"FIELDS", field_count.as_bytes()];
        db.replicate(leading_args.into_iter().chain(group.iter().map(|&(_, name)| name)));
    }
}
