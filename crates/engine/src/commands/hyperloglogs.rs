//! HyperLogLogs.

use kvd_resp::Args;
use kvd_storage::Kind;
use kvd_storage::types::Str;
use kvd_storage::types::hyperloglog::{self, HyperLogLog, Registers, Run};
use rand::RngExt;
use ref_cast::RefCast;

use crate::db::ExpiryPolicy;
use crate::parse::{to_keyword, truncate_for_error};
use crate::{Change, Command, Context, Db, Error, KeyAccess, Result, err};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("pfadd", -2, pfadd).key(1, KeyAccess::INSERT).deny_oom().fast()
        .doc("key [element ...]", "Adds elements to a HyperLogLog, and returns whether it changed."),
    Command::read("pfcount", -2, pfcount).keys(1, -1, 1, KeyAccess(&["RW", "access"])).may_replicate().batch_timed()
        .doc("key [key ...]", "Estimates the cardinality of the union of HyperLogLogs."),
    Command::write("pfmerge", -2, pfmerge).key(1, KeyAccess(&["RW", "access", "insert"])).keys(2, -1, 1, KeyAccess::READ).deny_oom()
        .doc("destination [source ...]", "Merges HyperLogLogs into a destination."),
    Command::write("pfdebug", 3, pfdebug).key(2, KeyAccess(&["RW", "access"])).deny_oom().admin()
        .doc("<GETREG | DECODE | ENCODING | TODENSE> key", "Shows or changes how a HyperLogLog is stored."),
    Command::data("pfselftest", 1, pfselftest).admin()
        .doc("", "Checks the HyperLogLog implementation."),
];

impl From<hyperloglog::Error> for Error {
    fn from(error: hyperloglog::Error) -> Self {
        Self::new(match error {
            hyperloglog::Error::WrongType => "WRONGTYPE Key is not a valid HyperLogLog string value.",
            hyperloglog::Error::Corrupt => "INVALIDOBJ Corrupted HLL object detected",
        })
    }
}

fn read_hyperloglog<'a>(db: &'a mut Db, key: &[u8]) -> Result<Option<HyperLogLog<'a>>> {
    Ok(db.read::<Str>(key)?.map(|string| HyperLogLog::new(string.bytes())).transpose()?)
}

/// Applies `edit` to the HyperLogLog at `key`, creating an empty one if the key is missing. `edit` and this
/// function return whether the value changed.
#[inline]
fn update_hyperloglog(
    db: &mut Db,
    key: &[u8],
    edit: impl Fn(&mut Str) -> std::result::Result<bool, hyperloglog::Error>,
) -> Result<bool> {
    let updated = db.update(key, |string: &mut Str| {
        let has_changed = edit(string)?;
        Ok((has_changed, Change::with_count("pfadd", has_changed.into())))
    })?;
    if updated.is_none() {
        let mut string = Str::new(key, hyperloglog::EMPTY, None);
        edit(&mut string)?;
        db.store_result(key, string, "pfadd");
    }
    Ok(updated.unwrap_or(true))
}

fn pfadd(cx: &mut Context, args: Args) -> Result {
    let add =
        |string: &mut Str| hyperloglog::add(string, args.skip(2).iter(), cx.settings.hll_sparse_max_bytes);
    update_hyperloglog(&mut cx.db, &args[1], add).map(|has_changed| cx.reply.write_flag(has_changed))
}

fn merge_registers(db: &mut Db, keys: Args) -> Result<Registers> {
    let mut merged = Registers::default();
    for key in keys.iter() {
        read_hyperloglog(db, key)?.map_or(Ok(()), |source| merged.merge(source))?;
    }
    Ok(merged)
}

fn pfcount(cx: &mut Context, args: Args) -> Result {
    let estimate = match args.len() {
        2 => estimate_cardinality(&mut cx.db, &args[1])?,
        _ => merge_registers(&mut cx.db, args.skip(1))?.estimate(),
    };
    cx.reply.write_int(estimate as i64);
    Ok(())
}

fn estimate_cardinality(db: &mut Db, key: &[u8]) -> Result<u64> {
    let Some(source) = read_hyperloglog(db, key)? else { return Ok(0) };
    if let Some(estimate) = source.cached_estimate() {
        return Ok(estimate);
    }
    let estimate = source.estimate()?;
    // The cached estimate is part of the string value, so a replica must not store it.
    if db.expiry_policy != ExpiryPolicy::Hide {
        db.update(key, |string: &mut Str| {
            Ok((hyperloglog::cache_estimate(string, estimate), Change::without_event()))
        })?;
    }
    Ok(estimate)
}

/// Returns the union of `keys` if each is a dense HyperLogLog. It has no side effects.
fn merge_dense_keys(db: &Db, keys: Args) -> Option<Vec<u8>> {
    let peek_hyperloglog = |key| {
        let entry = db.peek_entry(key).filter(|entry| entry.kind() == Kind::String)?;
        HyperLogLog::new(Str::ref_cast(entry).bytes()).ok()
    };
    hyperloglog::merge_dense(&keys.iter().map(peek_hyperloglog).collect::<Option<Vec<_>>>()?)
}

fn pfmerge(cx: &mut Context, args: Args) -> Result {
    if let Some(merged) = merge_dense_keys(&cx.db, args.skip(1)) {
        args.skip(1).iter().for_each(|key| _ = cx.db.lookup(key));
        let store = |string: &mut Str| {
            string.set(&merged);
            Ok(true)
        };
        return update_hyperloglog(&mut cx.db, &args[1], store).map(|_| cx.reply.write_ok());
    }
    let merged = merge_registers(&mut cx.db, args.skip(1))?;
    let store = |string: &mut Str| merged.store(string, cx.settings.hll_sparse_max_bytes).map(|()| true);
    update_hyperloglog(&mut cx.db, &args[1], store).map(|_| cx.reply.write_ok())
}

fn pfdebug(cx: &mut Context, args: Args) -> Result {
    let key = &args[2];
    let string =
        cx.db.read_for_write::<Str>(key)?.ok_or(Error::new("ERR The specified key does not exist"))?;
    let source = HyperLogLog::new(string.bytes())?;
    match &*to_keyword(&args[1]) {
        b"encoding" => cx.reply.write_status(if source.is_dense() { "dense" } else { "sparse" }),
        b"decode" => {
            let runs = source.runs().ok_or(Error::new("ERR HLL encoding is not sparse"))?;
            cx.reply.write_bulk(runs.map(format_run).collect::<Vec<_>>().join(" "));
        }
        b"getreg" => {
            let registers = Registers::from_hyperloglog(source)?;
            make_dense(&mut cx.db, key)?;
            cx.reply.begin_array(registers.values().len());
            registers.values().iter().for_each(|&value| cx.reply.write_count(value.into()));
        }
        b"todense" => cx.reply.write_flag(make_dense(&mut cx.db, key)?),
        _ => return Err(err!("Unknown PFDEBUG subcommand '{}'", truncate_for_error(&args[1]))),
    }
    Ok(())
}

fn format_run(Run { value, len, is_long }: Run) -> String {
    match value {
        0 if is_long => format!("Z:{len}"),
        0 => format!("z:{len}"),
        _ => format!("v:{value},{len}"),
    }
}

fn make_dense(db: &mut Db, key: &[u8]) -> Result<bool> {
    let was_sparse = db.update(key, |string: &mut Str| {
        let was_sparse = hyperloglog::make_dense(string)?;
        Ok((was_sparse, Change::unobserved(was_sparse.into())))
    })?;
    Ok(was_sparse == Some(true))
}

fn pfselftest(cx: &mut Context, _: Args) -> Result {
    hyperloglog::run_self_test(cx.rng.random()).map_err(|cause| err!("TESTFAILED {cause}"))?;
    cx.reply.write_ok();
    Ok(())
}
