//! Bloom filters: the `BF.*` commands of Redis 8, and what valkey-bloom adds to replicate them.

mod info;
mod options;
pub(crate) mod transfer;

use kvd_config::EvictionPolicy;
use kvd_resp::{Args, Reply};
use kvd_storage::memory;
use kvd_storage::types::ValueType;
use kvd_storage::types::bloom::{Bloom, BloomError};

use self::options::CreationOptions;
use crate::db::PREFETCH_WINDOW;
use crate::{Change, Command, Context, Error, KeyAccess, KeyspaceEvent, Result, err};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("bf.reserve", -4, reserve).key(1, KeyAccess::INSERT).deny_oom().fast()
        .doc("key error_rate capacity [EXPANSION expansion] [NONSCALING]", "Creates an empty Bloom filter."),
    Command::write("bf.add", 3, add).key(1, KeyAccess::INSERT).deny_oom().batch_timed().prefetch_last_arg()
        .doc("key item", "Adds an item to a Bloom filter, and returns whether it was absent."),
    Command::write("bf.madd", -3, add_many).key(1, KeyAccess::INSERT).deny_oom().batch_timed()
        .doc("key item [item ...]", "Adds items to a Bloom filter, and returns whether each was absent."),
    Command::write("bf.insert", -4, insert).key(1, KeyAccess::INSERT).deny_oom()
        .doc("key [CAPACITY capacity] [ERROR error] [EXPANSION expansion] [NOCREATE] [NONSCALING] ITEMS item [item ...]",
            "Adds items to a Bloom filter, and creates it with the given options if it does not exist."),
    Command::read("bf.exists", 3, exists).key(1, KeyAccess::READ).fast().prefetch_last_arg()
        .doc("key item", "Returns whether an item may be in a Bloom filter."),
    Command::read("bf.mexists", -3, exists_many).key(1, KeyAccess::READ).fast()
        .doc("key item [item ...]", "Returns whether each item may be in a Bloom filter."),
    Command::read("bf.card", 2, info::card).key(1, KeyAccess::READ).fast()
        .doc("key", "Returns the number of items in a Bloom filter."),
    Command::read("bf.info", -2, info::info).key(1, KeyAccess::READ).fast()
        .doc("key [CAPACITY | SIZE | FILTERS | ITEMS | EXPANSION]", "Describes a Bloom filter."),
    Command::read("bf.debug", 2, info::debug).key(1, KeyAccess::READ)
        .doc("key", "Describes each sub-filter of a Bloom filter."),
    Command::read("bf.scandump", 3, transfer::scan_dump).key(1, KeyAccess::READ)
        .doc("key iterator", "Returns the next chunk of a Bloom filter, for BF.LOADCHUNK."),
    Command::write("bf.loadchunk", 4, transfer::load_chunk).key(1, KeyAccess::UPDATE).deny_oom()
        .doc("key iterator data", "Restores a chunk that BF.SCANDUMP returned."),
    Command::write("bf.load", 3, transfer::load).key(1, KeyAccess::INSERT).deny_oom()
        .doc("key dump", "Restores a Bloom filter from an append-only file of Valkey."),
];

// The events are valkey-bloom's. RedisBloom publishes none.
const ADD_EVENT: KeyspaceEvent = KeyspaceEvent::generic("bloom.add");
const RESERVE_EVENT: KeyspaceEvent = KeyspaceEvent::generic("bloom.reserve");

const NOT_FOUND: Error = Error::new("ERR not found");

impl From<BloomError> for Error {
    fn from(error: BloomError) -> Self {
        err!("{error}")
    }
}

/// Returns how many bytes `maxmemory` leaves for new bitmaps. A master has applied its own limit.
#[inline]
fn get_max_bytes(cx: &Context) -> usize {
    /// Any write may exceed `maxmemory` by about this much.
    const MIN_MAX_BYTES: usize = 1 << 20;
    match (cx.settings.maxmemory as usize, cx.settings.maxmemory_policy) {
        (0, _) => usize::MAX,
        _ if cx.is_from_stream() => usize::MAX,
        (limit, EvictionPolicy::NoEviction) => limit.saturating_sub(memory::used_bytes()).max(MIN_MAX_BYTES),
        (limit, _) => limit,
    }
}

/// Stores an empty filter. It is replicated as its header, because the request does not determine its size: that
/// depends on settings, and Redis computes it differently.
fn create_filter(cx: &mut Context, key: &[u8], options: &CreationOptions) -> Result {
    let (scheme, layer) = options.build_first_layer(cx.is_from_stream())?;
    let filter = Bloom::new(key, &scheme, &[layer], get_max_bytes(cx))?;
    let header = cx.db.is_replicating().then(|| filter.encode_header());
    cx.db.put_entry(key, filter.into_entry(), RESERVE_EVENT);
    if let Some(header) = header {
        match scheme.valkey_parameters() {
            Some(parameters) => {
                cx.db.replicate(options.build_valkey_request(key, parameters).as_args().iter())
            }
            None => cx.db.replicate([b"BF.LOADCHUNK", key, b"1", &header]),
        }
    }
    Ok(())
}

fn reserve(cx: &mut Context, args: Args) -> Result {
    let options = CreationOptions::parse_reserve(cx, args)?;
    if cx.db.read_for_write::<Bloom>(&args[1])?.is_some() {
        return Err(Error::new("ERR item exists"));
    }
    create_filter(cx, &args[1], &options)?;
    Ok(cx.reply.write_ok())
}

/// The result of adding a sequence of items, which ends at the first that fails.
#[derive(Default)]
struct Insertion {
    /// The number of items before the failure, each of which has its reply.
    replied_count: usize,
    added_count: usize,
    error: Option<BloomError>,
}

#[inline(always)]
fn insert_items(filter: &mut Bloom, items: Args, max_bytes: usize, reply: &mut Reply) -> Insertion {
    let mut insertion = Insertion::default();
    for (index, item) in items.iter().enumerate() {
        prefetch_window(filter, items, index);
        match filter.insert(item, max_bytes) {
            Ok(is_added) => {
                reply.write_boolean(is_added);
                insertion.replied_count += 1;
                insertion.added_count += usize::from(is_added);
            }
            Err(error) => return Insertion { error: Some(error), ..insertion },
        }
    }
    insertion
}

/// Call it before using the item at `index`. The dispatcher prefetches for commands with one item.
#[inline(always)]
fn prefetch_window(filter: &Bloom, items: Args, index: usize) {
    if items.len() > 1 && index.is_multiple_of(PREFETCH_WINDOW) {
        items.skip(index).iter().take(PREFETCH_WINDOW).for_each(|item| filter.prefetch_item(item));
    }
}

/// Adds `items`, and writes a reply for each that succeeds. If the filter does not exist, it is created with the
/// result of `get_options`.
#[inline(always)]
fn add_items(
    cx: &mut Context,
    key: &[u8],
    items: Args,
    get_options: impl Fn(&Context) -> Result<CreationOptions>,
) -> Result<Insertion> {
    let max_bytes = get_max_bytes(cx);
    let mut is_created = false;
    let insertion = loop {
        let edit = |filter: &mut Bloom| {
            let insertion = insert_items(filter, items, max_bytes, &mut cx.reply);
            let change = if insertion.added_count > 0 { Change::without_event() } else { Change::NONE };
            Ok((insertion, change))
        };
        match cx.db.update(key, edit)? {
            Some(insertion) => break insertion,
            None => create_filter(cx, key, &get_options(cx)?)?,
        }
        is_created = true;
    };
    if insertion.added_count > 0 {
        cx.db.notify_event(key, ADD_EVENT);
        // A replica with more memory must not add the items that have failed.
        if is_created || insertion.error.is_some() {
            let accepted_items = items.slice(0..insertion.replied_count);
            cx.db.replicate([b"BF.MADD", key].into_iter().chain(accepted_items.iter()));
        }
    }
    match insertion.error {
        Some(error @ BloomError::TooLarge { .. }) if cx.is_from_master() => Err(error.into()),
        _ => Ok(insertion),
    }
}

fn get_default_options(cx: &Context) -> Result<CreationOptions> {
    Ok(CreationOptions::from_settings(&cx.settings))
}

fn add(cx: &mut Context, args: Args) -> Result {
    match add_items(cx, &args[1], args.skip(2), get_default_options)?.error {
        // Redis also replicates a request that a full filter has rejected.
        Some(_) if cx.is_from_master() => Ok(cx.reply.write_boolean(false)),
        Some(error) => Err(error.into()),
        None => Ok(()),
    }
}

/// The reply's last element is the error, if an item fails.
fn add_with_array_reply(
    cx: &mut Context,
    key: &[u8],
    items: Args,
    get_options: impl Fn(&Context) -> Result<CreationOptions>,
) -> Result {
    let header = cx.reply.defer_header();
    let Insertion { replied_count, error, .. } = add_items(cx, key, items, get_options)?;
    error.inspect(|&error| cx.reply.write_error(Error::from(error).text()));
    Ok(cx.reply.finish_header(header, replied_count + usize::from(error.is_some()), Reply::begin_array))
}

fn add_many(cx: &mut Context, args: Args) -> Result {
    add_with_array_reply(cx, &args[1], args.skip(2), get_default_options)
}

fn insert(cx: &mut Context, args: Args) -> Result {
    let (options, items) = CreationOptions::parse_insert(cx, args)?;
    add_with_array_reply(cx, &args[1], items, |_| options.ok_or(NOT_FOUND))
}

/// As in Redis, a key of another type contains no item.
fn exists(cx: &mut Context, args: Args) -> Result {
    let filter = cx.db.read::<Bloom>(&args[1]).unwrap_or(None);
    Ok(cx.reply.write_boolean(filter.is_some_and(|filter| filter.contains(&args[2]))))
}

fn exists_many(cx: &mut Context, args: Args) -> Result {
    let filter = cx.db.read::<Bloom>(&args[1]).unwrap_or(None);
    let items = args.skip(2);
    cx.reply.begin_array(items.len());
    for (index, item) in items.iter().enumerate() {
        filter.inspect(|filter| prefetch_window(filter, items, index));
        cx.reply.write_boolean(filter.is_some_and(|filter| filter.contains(item)));
    }
    Ok(())
}
