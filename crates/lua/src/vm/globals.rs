//! Reads of globals and library functions. The read-only proxies make each a chain of lookups, so an
//! instruction stores the address of the slot that it has found.
//!
//! Safety: the tables behind the proxies live as long as the state, and get no new keys once a script has
//! run, so their slots do not move. Scripts cannot give a function another environment.

use super::cursor::Cursor;
use super::instructions::{Instruction, Operation};
use super::layout::*;
use super::table;
use crate::state::RegistrySlot;

unsafe fn get_registered_table(lua: *mut Thread, slot: RegistrySlot) -> *mut Table {
    table::get_item((*(*lua).global).registry.as_pointer(), slot.into()).as_pointer()
}

unsafe fn find_present_field(table: *mut Table, name: u64) -> Option<*mut TaggedValue> {
    table::find(table, TaggedValue::new(STRING, name)).filter(|&slot| (*slot).tag != NIL)
}

/// Runs a `GetGlobal`, and rewrites it to a `LoadSlot` if the global exists.
#[cold]
pub unsafe fn get_global(cursor: Cursor) {
    let Cursor { lua, pc, .. } = cursor;
    let Instruction { a: result, immediate: name, .. } = *pc;
    let environment = (*cursor.get_closure()).environment;
    let globals = get_registered_table(lua, RegistrySlot::Globals);
    // While a library loads, the environment reads from another table.
    let is_selected =
        cursor.get_metamethod((*environment).metatable, Metamethod::Index).as_pointer() == globals;
    let Some(mut slot) = find_present_field(globals, name).filter(|_| is_selected) else {
        let environment = TaggedValue::from_pointer(TABLE, environment);
        return luaV_gettable(lua, &environment, &TaggedValue::new(STRING, name), cursor.locate(result));
    };
    cursor.write(result, (*slot).get());
    let next = *pc.add(1);
    let library = table::get(get_registered_table(lua, RegistrySlot::ProxyTargets), (*slot).get());
    let mut includes_field = false;
    if next.operation == Operation::GetField
        && (next.a, next.b) == (result, result)
        && library.tag == TABLE
        && let Some(field_slot) = find_present_field(library.as_pointer(), next.immediate)
    {
        slot = field_slot;
        includes_field = true;
    }
    let immediate = slot.expose_provenance() as u64;
    *pc = Instruction { operation: Operation::LoadSlot, b: includes_field.into(), immediate, ..*pc };
}

/// Rewrites a `GetMethodField` to a `GetStringMethod` if the string library has the method.
#[cold]
pub unsafe fn resolve_string_method(cursor: Cursor) {
    let metatable = (*(*cursor.lua).global).metatables[STRING as usize];
    let library = cursor.get_metamethod(metatable, Metamethod::Index);
    if let Some(slot) = find_present_field(library.as_pointer(), (*cursor.pc).immediate) {
        (*cursor.pc).operation = Operation::GetStringMethod;
        (*cursor.pc).immediate = slot.expose_provenance() as u64;
    }
}
