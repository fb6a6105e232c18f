//! Builds the scripts' global environment from the safe parts of Lua's standard library and this crate's
//! libraries.
//!
//! Lua 5.1 has no read-only tables. Scripts get empty proxy tables whose metatables read from the original
//! tables and reject writes. A script can never obtain an original, and every function that bypasses
//! metatables is guarded. `getfenv`, `setfenv` and `newproxy` are absent, so scripts cannot create
//! finalizers.

use crate::arguments::NativeResult;
use crate::libs::{bit, json, msgpack, random, strings, structs};
use crate::state::{InternedKey, LuaError, RegistrySlot};
use crate::vm::{Intrinsic, Native, Slot, Stack};
use crate::{Kind, api, guards, registration};

/// Standard globals that are exposed unchanged.
const SAFE_GLOBALS: &str =
    "_VERSION assert error gcinfo getmetatable ipairs rawequal select tonumber tostring type";

/// The functions whose common cases the dispatch loop runs inline, by library. `_G` has the global ones.
const INTRINSICS: [(&str, &[(&str, Intrinsic)]); 5] = {
    use Intrinsic::*;
    [
        (
            "_G",
            &[
                ("next", Next),
                ("setmetatable", SetMetatable),
                ("tonumber", ToNumber),
                ("tostring", ToString),
                ("type", Type),
            ],
        ),
        (
            "bit",
            &[
                ("band", BitAnd),
                ("bor", BitOr),
                ("bxor", BitXor),
                ("lshift", ShiftLeft),
                ("rshift", ShiftRight),
            ],
        ),
        (
            "math",
            &[("abs", Abs), ("ceil", Ceil), ("floor", Floor), ("max", Max), ("min", Min), ("sqrt", Sqrt)],
        ),
        ("string", &[("byte", Byte), ("char", Char), ("len", Len), ("sub", Sub)]),
        ("table", &[("insert", Insert), ("remove", Remove)]),
    ]
};

pub type Natives<'a> = &'a [(&'a str, Native)];

pub fn build_sandbox(stack: &mut Stack, kind: Kind) -> Result<(), LuaError> {
    for (index, text) in (i32::from(RegistrySlot::FirstInternedKey)..).zip(InternedKey::STRINGS) {
        stack.push_string(text);
        stack.store_in_registry(index)?;
    }
    stack.push_table(0, 0);
    stack.store_in_registry(RegistrySlot::ProxyTargets)?;
    let base = stack.push_globals();
    let globals = stack.push_table(0, 64);
    add_base_library(stack, base, globals)?;
    add_standard_libraries(stack, base, globals)?;
    for (name, push) in [
        ("bit", bit::push_bit_library as fn(&mut Stack) -> Result<Slot, LuaError>),
        ("cjson", json::push_cjson_library),
        ("cmsgpack", msgpack::push_cmsgpack_library),
        ("struct", structs::push_struct_library),
    ] {
        push(stack)?;
        publish_read_only(stack, globals, &[name])?;
    }
    api::push_redis_table(stack, kind)?;
    publish_read_only(stack, globals, &["redis", "server"])?;
    install_globals_proxy(stack, globals)?;
    mark_intrinsics(stack, globals)?;

    if kind == Kind::Functions {
        let loading_globals = stack.push_table(0, 2);
        let table = registration::push_loading_api(stack)?;
        reject_unknown_names(stack, table)?;
        publish_read_only(stack, loading_globals, &["redis", "server"])?;
        reject_unknown_names(stack, loading_globals)?;
        stack.store_in_registry(RegistrySlot::LoadingGlobals)?;
    }
    Ok(())
}

fn add_base_library(stack: &mut Stack, base: Slot, globals: Slot) -> Result<(), LuaError> {
    let guards: Natives = &[
        ("collectgarbage", guards::guard_collector),
        ("next", guards::guard_read),
        ("rawget", guards::guard_read),
        ("rawset", guards::guard_write),
        ("setmetatable", guards::guard_write),
        ("unpack", guards::guard_unpack),
    ];
    for name in SAFE_GLOBALS.split(' ').chain(guards.iter().map(|guard| guard.0)) {
        stack.push_field(base, name);
        stack.set_field(globals, name)?;
    }
    add_guards(stack, globals, guards)?;
    for (table, registry_slot) in
        [(base, RegistrySlot::StandardNext), (globals, RegistrySlot::ProxyAwareNext)]
    {
        stack.push_field(table, "next");
        stack.store_in_registry(registry_slot)?;
    }
    let natives: Natives = &[
        ("load", guards::load),
        ("loadstring", guards::loadstring),
        ("pairs", guards::pairs),
        ("pcall", guards::pcall),
        ("xpcall", guards::xpcall),
    ];
    add_natives(stack, globals, natives)
}

fn add_standard_libraries(stack: &mut Stack, base: Slot, globals: Slot) -> Result<(), LuaError> {
    let libraries: [(&str, Natives, Natives); 4] = [
        ("coroutine", &[("create", guards::guard_coroutine), ("wrap", guards::guard_coroutine)], &[]),
        ("math", &[], &[("random", random::random), ("randomseed", random::randomseed)]),
        (
            "table",
            &[
                ("concat", strings::guard_concat),
                ("insert", guards::guard_write),
                ("sort", guards::guard_sort),
            ],
            &[],
        ),
        ("string", &[("format", strings::guard_format)], strings::REPLACEMENTS),
    ];
    for (name, guards, replacements) in libraries {
        let table = stack.push_field(base, name);
        add_guards(stack, table, guards)?;
        add_natives(stack, table, replacements)?;
        publish_read_only(stack, globals, &[name])?;
    }

    let top = stack.top();
    let standard_os = stack.push_field(base, "os");
    let os = stack.push_table(0, 1);
    stack.push_field(standard_os, "clock");
    stack.set_field(os, "clock")?;
    publish_read_only(stack, globals, &["os"])?;

    // String methods still index the original library directly, but `getmetatable` returns a proxy.
    stack.push_string("");
    let metatable = stack.push_metatable(stack.top()).expect("the string library sets a metatable");
    let visible_metatable = stack.push_table(0, 1);
    stack.push_field(globals, "string");
    stack.set_field(visible_metatable, "__index")?;
    publish_read_only(stack, metatable, &["__metatable"])?;
    stack.truncate(top);
    Ok(())
}

fn mark_intrinsics(stack: &mut Stack, globals: Slot) -> Result<(), LuaError> {
    let top = stack.top();
    for (library_name, functions) in INTRINSICS {
        let proxy_targets = stack.push_from_registry(RegistrySlot::ProxyTargets);
        let library = stack.push_field(globals, library_name);
        stack.raw_get(proxy_targets);
        for &(name, intrinsic) in functions {
            let function = stack.push_field(library, name);
            stack.mark_intrinsic(function, intrinsic);
        }
        stack.truncate(top);
    }
    let next = stack.push_from_registry(RegistrySlot::StandardNext);
    stack.mark_intrinsic(next, Intrinsic::Next);
    // The iterator is only available as the first result of `ipairs`.
    let iterator = stack.push_field(globals, "ipairs");
    stack.push_table(0, 0);
    stack.call(iterator, None)?;
    stack.mark_intrinsic(iterator, Intrinsic::IpairsNext);
    stack.truncate(top);
    Ok(())
}

/// Makes a proxy of `globals` the environment of all chunks.
fn install_globals_proxy(stack: &mut Stack, globals: Slot) -> Result<(), LuaError> {
    reject_unknown_names(stack, globals)?;
    stack.push_copy(globals);
    stack.store_in_registry(RegistrySlot::Globals)?;
    stack.push_copy(globals);
    publish_read_only(stack, globals, &["_G"])?;
    let proxy = stack.push_field(globals, "_G");
    let proxy_metatable = stack.push_metatable(proxy).expect("every proxy has a metatable");
    stack.push_table(0, 0);
    publish_read_only(stack, proxy_metatable, &["__metatable"])?;
    stack.store_in_registry(RegistrySlot::GlobalsMetatable)?;
    stack.set_globals();
    Ok(())
}

/// Selects the table from which global names are read.
pub fn select_globals(stack: &mut Stack, globals: RegistrySlot) -> Result<(), LuaError> {
    let proxy_metatable = stack.push_from_registry(RegistrySlot::GlobalsMetatable);
    stack.push_from_registry(globals);
    stack.set_field(proxy_metatable, "__index")?;
    stack.pop();
    Ok(())
}

pub fn add_natives(stack: &mut Stack, table: Slot, natives: Natives) -> Result<(), LuaError> {
    natives.iter().try_for_each(|&(name, native)| {
        stack.push_native(native);
        stack.set_field(table, name)
    })
}

pub fn push_library(stack: &mut Stack, natives: Natives) -> Result<Slot, LuaError> {
    let table = stack.push_table(0, 0);
    add_natives(stack, table, natives).map(|()| table)
}

fn add_guards(stack: &mut Stack, table: Slot, guards: Natives) -> Result<(), LuaError> {
    guards.iter().try_for_each(|&(name, guard)| {
        stack.push_field(table, name);
        stack.wrap_with_guard(guard);
        stack.set_field(table, name)
    })
}

/// Pops a table, and stores a read-only proxy of it in `parent` under each of `names`.
fn publish_read_only(stack: &mut Stack, parent: Slot, names: &[&str]) -> Result<(), LuaError> {
    let original = stack.top();
    let proxy = stack.push_table(0, 0);
    let metatable =
        push_library(stack, &[("__newindex", |_| Err(LuaError::from_message(guards::READ_ONLY_ERROR)))])?;
    stack.push_copy(original);
    stack.set_field(metatable, "__index")?;
    stack.push_boolean(false);
    stack.set_field(metatable, "__metatable")?;
    stack.set_metatable(proxy);

    let originals = stack.push_from_registry(RegistrySlot::ProxyTargets);
    stack.push_copy(proxy);
    stack.push_copy(original);
    stack.raw_set(originals)?;
    for name in names {
        stack.push_copy(proxy);
        stack.set_field(parent, name)?;
    }
    stack.truncate(original - 1);
    Ok(())
}

fn reject_unknown_names(stack: &mut Stack, table: Slot) -> Result<(), LuaError> {
    fn reject_access(stack: &mut Stack) -> NativeResult {
        let name = String::from_utf8_lossy(stack.pin_string(2).unwrap_or(b"?"));
        Err(LuaError::Message(format!("Script attempted to access nonexistent global variable '{name}'")))
    }
    push_library(stack, &[("__index", reject_access)])?;
    stack.set_metatable(table);
    Ok(())
}
