//! A data type that keeps the count, sum and maximum of a series of integers.

use std::ffi::{c_int, c_void};
use std::ptr;

use valkey_module::alloc::ValkeyAlloc;
use valkey_module::digest::Digest;
use valkey_module::native_types::ValkeyType;
use valkey_module::raw::{self, ModuleOptions, NotifyEvent};
use valkey_module::{
    Context, NextArg, Status, ValkeyError, ValkeyResult, ValkeyString, ValkeyValue, valkey_module,
};

#[derive(Clone, Copy)]
struct Summary {
    count: i64,
    sum: i64,
    max: i64,
}

impl Summary {
    const EMPTY: Self = Self { count: 0, sum: 0, max: i64::MIN };

    fn add_number(self, number: i64) -> Option<Self> {
        let (count, sum) = (self.count.checked_add(1)?, self.sum.checked_add(number)?);
        Some(Self { count, sum, max: self.max.max(number) })
    }

    fn to_fields(self) -> [i64; 3] {
        [self.count, self.sum, self.max]
    }
}

/// `SUMMARY.ADD key number` returns the new count.
fn add_to_summary(ctx: &Context, args: Vec<ValkeyString>) -> ValkeyResult {
    let mut args = args.into_iter().skip(1);
    let (key_name, number) = (args.next_arg()?, args.next_i64()?);
    args.done()?;
    let key = ctx.open_key_writable(&key_name);
    let stored = key.get_value::<Summary>(&SUMMARY_TYPE).or(Err(ValkeyError::WrongType))?;
    let summary = stored.as_deref().unwrap_or(&Summary::EMPTY).add_number(number);
    let summary = summary.ok_or(ValkeyError::Str("ERR the sum would overflow"))?;
    match stored {
        Some(stored) => *stored = summary,
        None => key.set_value(&SUMMARY_TYPE, summary)?,
    }
    // Without this call, the write reaches neither the replicas nor the AOF.
    ctx.replicate_verbatim();
    ctx.notify_keyspace_event(NotifyEvent::MODULE, "summary.add", &key_name);
    Ok(summary.count.into())
}

/// `SUMMARY.GET key` returns the count, the sum and the maximum.
fn get_summary(ctx: &Context, args: Vec<ValkeyString>) -> ValkeyResult {
    let mut args = args.into_iter().skip(1);
    let key = ctx.open_key(&args.next_arg()?);
    args.done()?;
    let stored = key.get_value::<Summary>(&SUMMARY_TYPE).or(Err(ValkeyError::WrongType))?;
    Ok(stored.map_or(ValkeyValue::Null, |summary| summary.to_fields().to_vec().into()))
}

// The server calls these functions only with values of this type, which are boxed summaries.

unsafe extern "C" fn save_value(io: *mut raw::RedisModuleIO, value: *mut c_void) {
    let summary = unsafe { *value.cast::<Summary>() };
    summary.to_fields().into_iter().for_each(|field| raw::save_signed(io, field));
}

unsafe extern "C" fn load_value(io: *mut raw::RedisModuleIO, version: c_int) -> *mut c_void {
    match (version, raw::load_signed(io), raw::load_signed(io), raw::load_signed(io)) {
        (1, Ok(count), Ok(sum), Ok(max)) => Box::into_raw(Box::new(Summary { count, sum, max })).cast(),
        _ => ptr::null_mut(),
    }
}

unsafe extern "C" fn digest_value(digest: *mut raw::RedisModuleDigest, value: *mut c_void) {
    let summary = unsafe { *value.cast::<Summary>() };
    let mut digest = Digest::new(digest);
    summary.to_fields().into_iter().for_each(|field| digest.add_long_long(field));
    digest.end_sequence();
}

unsafe extern "C" fn free_value(value: *mut c_void) {
    drop(unsafe { Box::from_raw(value.cast::<Summary>()) });
}

/// The name must have nine characters. It is stored with each value, and so is the version.
static SUMMARY_TYPE: ValkeyType = ValkeyType::new(
    "summary64",
    1,
    raw::RedisModuleTypeMethods {
        version: raw::REDISMODULE_TYPE_METHOD_VERSION as u64,
        rdb_save: Some(save_value),
        rdb_load: Some(load_value),
        digest: Some(digest_value),
        free: Some(free_value),
        // The other callbacks are optional, and zero is `None`.
        ..unsafe { std::mem::zeroed() }
    },
);

fn initialize_module(ctx: &Context, _args: &[ValkeyString]) -> Status {
    // `load_value` handles truncated input, and the module has no state outside its keys.
    ctx.set_module_options(
        ModuleOptions::HANDLE_IO_ERRORS
            | ModuleOptions::HANDLE_REPL_ASYNC_LOAD
            | ModuleOptions::HANDLE_ATOMIC_SLOT_MIGRATION,
    );
    Status::Ok
}

valkey_module! {
    name: "summary",
    version: 1,
    allocator: (ValkeyAlloc, ValkeyAlloc),
    data_types: [SUMMARY_TYPE],
    init: initialize_module,
    commands: [
        // The name, the handler, the flags, and the first key, the last key and the step between keys.
        ["summary.add", add_to_summary, "write deny-oom fast", 1, 1, 1],
        ["summary.get", get_summary, "readonly fast", 1, 1, 1],
    ],
}
