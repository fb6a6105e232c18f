//! Raw table access, for inlining. Every key gets the same node or array slot as in Lua's own code, which
//! also uses these tables. Scripts observe that through `pairs`, and through `#` of a table with holes.
//!
//! Safety: all pointers are to live objects, and no function here runs the collector. Those that take a
//! thread may raise a memory error.

use std::ptr;

use super::heap::{allocate_block, allocate_object, free_block, resize_block};
use super::layout::*;

/// Lua's limit for each part of a table.
const MAX_PART_LEN: usize = 1 << 26;

#[inline(always)]
pub unsafe fn create(lua: *mut Thread, array_len: usize, field_count: usize) -> *mut Table {
    let table = allocate_object::<Table>(lua, TABLE, size_of::<Table>());
    (*table).absent_metamethods = u8::MAX;
    (*table).node_count_log2 = 0;
    (*table).metatable = ptr::null_mut();
    (*table).array = ptr::null_mut();
    (*table).nodes = kvd_empty_node;
    (*table).free_nodes_end = kvd_empty_node;
    (*table).array_len = 0;
    if array_len > 0 {
        grow_array(lua, table, array_len);
    }
    if field_count > 0 {
        allocate_nodes(lua, table, field_count);
    }
    table
}

#[inline(always)]
pub unsafe fn free(global: *mut Global, table: *mut Table) {
    if has_nodes(table) {
        free_block(global, (*table).nodes, count_nodes(table) * size_of::<Node>());
    }
    if (*table).array_len > 0 {
        free_block(global, (*table).array, (*table).array_len as usize * size_of::<TaggedValue>());
    }
    free_block(global, table, size_of::<Table>());
}

#[inline(always)]
unsafe fn has_nodes(table: *mut Table) -> bool {
    (*table).nodes != kvd_empty_node
}

#[inline(always)]
unsafe fn count_nodes(table: *mut Table) -> usize {
    1 << (*table).node_count_log2
}

#[inline(always)]
unsafe fn grow_array(lua: *mut Thread, table: *mut Table, len: usize) {
    let old_len = (*table).array_len as usize;
    let size = size_of::<TaggedValue>();
    let array: *mut TaggedValue = match old_len {
        0 => allocate_block(lua, len * size),
        _ => resize_block(lua, (*table).array.cast(), old_len * size, len * size).cast(),
    };
    (old_len..len).for_each(|index| (*array.add(index)).tag = NIL);
    (*table).array = array;
    (*table).array_len = len as u32;
}

/// Replaces the nodes by at least `min_count` empty ones, and does not free the old ones.
#[inline(always)]
unsafe fn allocate_nodes(lua: *mut Thread, table: *mut Table, min_count: usize) {
    let count = min_count.next_power_of_two();
    let nodes = allocate_block::<Node>(lua, count * size_of::<Node>());
    for node in (0..count).map(|index| nodes.add(index)) {
        (*node).value.tag = NIL;
        (*node).key.set(TaggedValue::NIL);
        (*node).next = ptr::null_mut();
    }
    (*table).nodes = nodes;
    (*table).node_count_log2 = count.ilog2() as u8;
    (*table).free_nodes_end = nodes.add(count);
}

/// Returns `number - 1` if that is an integer below 2^32, and otherwise a larger value.
#[inline(always)]
pub fn to_zero_based_index(number: f64) -> usize {
    // The sum has the rounded number in the low bits of its mantissa. A cast would need range checks.
    const BIAS: f64 = (3u64 << 51) as f64;
    let sum = number + BIAS;
    if sum - BIAS != number {
        std::hint::cold_path();
        return usize::MAX;
    }
    sum.to_bits().wrapping_sub(BIAS.to_bits() + 1) as usize
}

#[inline(always)]
pub unsafe fn find_array_slot(table: *mut Table, index: usize) -> Option<*mut TaggedValue> {
    (index < (*table).array_len as usize).then(|| (*table).array.add(index))
}

/// Returns the first node of the chain for `key`.
#[inline(always)]
unsafe fn locate_main_node(table: *mut Table, key: TaggedValue) -> *mut Node {
    let mask = count_nodes(table) as u32 - 1;
    let index = match key.tag {
        STRING => (*key.as_pointer::<LuaString>()).hash & mask,
        BOOLEAN => u32::from(key.as_boolean()) & mask,
        NUMBER if key.as_number() == 0.0 => 0,
        NUMBER => {
            let bits = key.payload.assume_init();
            (bits as u32).wrapping_add((bits >> 32) as u32) % (mask | 1)
        }
        _ => key.payload.assume_init() as u32 % (mask | 1),
    };
    (*table).nodes.add(index as usize)
}

/// `key` must not be nil.
#[inline(always)]
unsafe fn find_node(table: *mut Table, key: TaggedValue) -> Option<*mut Node> {
    let mut node = locate_main_node(table, key);
    while !key.is_raw_equal(&(*node).key) {
        node = (*node).next;
        if node.is_null() {
            return None;
        }
    }
    Some(node)
}

#[inline(always)]
pub unsafe fn find_field(table: *mut Table, name: *mut LuaString) -> Option<*mut TaggedValue> {
    find_node(table, TaggedValue::from_pointer(STRING, name)).map(|node| node.cast())
}

/// Returns the slot of `key`, which may contain nil.
#[inline(always)]
pub unsafe fn find(table: *mut Table, key: TaggedValue) -> Option<*mut TaggedValue> {
    #[inline(never)]
    unsafe fn find_other_key(table: *mut Table, key: TaggedValue) -> Option<*mut TaggedValue> {
        if key.tag == NIL { None } else { find_node(table, key).map(|node| node.cast()) }
    }
    if key.tag == NUMBER {
        if let Some(slot) = find_array_slot(table, to_zero_based_index(key.as_number())) {
            return Some(slot);
        }
    } else if key.tag == STRING {
        return find_field(table, key.as_pointer());
    }
    find_other_key(table, key)
}

#[inline(always)]
pub unsafe fn get(table: *mut Table, key: TaggedValue) -> TaggedValue {
    find(table, key).map_or(TaggedValue::NIL, |slot| (*slot).get())
}

#[inline(always)]
pub unsafe fn get_item(table: *mut Table, index: i32) -> TaggedValue {
    match find_array_slot(table, (index as usize).wrapping_sub(1)) {
        Some(slot) => (*slot).get(),
        None => get(table, TaggedValue::from_number(index.into())),
    }
}

/// `key` must not be nil or NaN.
#[inline(always)]
pub unsafe fn set(lua: *mut Thread, table: *mut Table, key: TaggedValue, value: TaggedValue) {
    let slot = find(table, key).unwrap_or_else(|| insert_key(lua, table, key));
    store(lua, table, slot, value);
}

#[inline(always)]
pub unsafe fn set_item(lua: *mut Thread, table: *mut Table, index: i32, value: TaggedValue) {
    match find_array_slot(table, (index as usize).wrapping_sub(1)) {
        Some(slot) => store(lua, table, slot, value),
        None => set(lua, table, TaggedValue::from_number(index.into()), value),
    }
}

/// Writes to `slot`, which belongs to `table`.
#[inline(always)]
pub unsafe fn store(lua: *mut Thread, table: *mut Table, slot: *mut TaggedValue, value: TaggedValue) {
    (*slot).set(value);
    (*table).absent_metamethods = 0;
    apply_barrier(lua, table, value);
}

/// Tells the incremental collector that `table` now refers to `value`.
#[inline(always)]
pub unsafe fn apply_barrier(lua: *mut Thread, table: *mut Table, value: TaggedValue) {
    if (*table).marks & BLACK_MARK != 0 && value.is_white() {
        std::hint::cold_path();
        luaC_barrierback(lua, table);
    }
}

/// Adds `key`, which must be absent and not nil or NaN, and returns its slot.
#[inline(never)]
pub unsafe fn insert_key(lua: *mut Thread, table: *mut Table, key: TaggedValue) -> *mut TaggedValue {
    let slot = has_nodes(table).then(|| claim_node(table, key)).flatten();
    let slot = slot.unwrap_or_else(|| grow(lua, table, key));
    apply_barrier(lua, table, key);
    slot
}

/// Returns `None` if the nodes are full. A key that occupies the main node of another is moved away.
#[inline(always)]
unsafe fn claim_node(table: *mut Table, key: TaggedValue) -> Option<*mut TaggedValue> {
    let mut node = locate_main_node(table, key);
    if (*node).value.tag != NIL {
        let free_node = take_free_node(table)?;
        let mut previous = locate_main_node(table, (*node).key.get());
        (*free_node).next = (*node).next;
        if previous == node {
            (*node).next = free_node;
            node = free_node;
        } else {
            while (*previous).next != node {
                previous = (*previous).next;
            }
            (*previous).next = free_node;
            (*free_node).key.set((*node).key.get());
            (*free_node).value.set((*node).value.get());
            (*node).next = ptr::null_mut();
            (*node).value.tag = NIL;
        }
    }
    (*node).key.set(key);
    Some(node.cast())
}

#[inline(always)]
unsafe fn take_free_node(table: *mut Table) -> Option<*mut Node> {
    while (*table).free_nodes_end > (*table).nodes {
        (*table).free_nodes_end = (*table).free_nodes_end.sub(1);
        if (*(*table).free_nodes_end).key.tag == NIL {
            return Some((*table).free_nodes_end);
        }
    }
    None
}

/// Resizes `table` and adds `key`. For a sequence and for a table without numeric keys, the sizes that Lua's
/// rehash would choose are known without its histogram of keys.
#[inline(never)]
unsafe fn grow(lua: *mut Thread, table: *mut Table, key: TaggedValue) -> *mut TaggedValue {
    let array_len = (*table).array_len as usize;
    let old_nodes = (*table).nodes;
    let old_node_count = if has_nodes(table) { count_nodes(table) } else { 0 };
    let used_nodes = (0..old_node_count).map(|index| old_nodes.add(index));
    let used_nodes = used_nodes.filter(|&node| (*node).value.tag != NIL);
    if key.tag == NUMBER {
        if old_node_count == 0
            && to_zero_based_index(key.as_number()) == array_len
            && array_len < MAX_PART_LEN
            && (0..array_len).all(|index| (*(*table).array.add(index)).tag != NIL)
        {
            grow_array(lua, table, (array_len + 1).next_power_of_two());
            return (*table).array.add(array_len);
        }
    } else if array_len == 0
        && old_node_count < MAX_PART_LEN
        && used_nodes.clone().all(|node| (*node).key.tag != NUMBER)
    {
        allocate_nodes(lua, table, used_nodes.clone().count() + 1);
        for node in used_nodes.rev() {
            (*claim_node(table, (*node).key.get()).expect("the new nodes suffice")).set((*node).value.get());
        }
        if old_node_count > 0 {
            free_block((*lua).global, old_nodes, old_node_count * size_of::<Node>());
        }
        return claim_node(table, key).expect("the new nodes suffice");
    }
    kvd_rehash_table(lua, table, &key);
    find(table, key).unwrap_or_else(|| insert_key(lua, table, key))
}

/// Returns the result of the `#` operator.
#[inline(always)]
pub unsafe fn get_length(table: *mut Table) -> usize {
    let is_present = |index: usize| (*(*table).array.add(index - 1)).tag != NIL;
    let mut upper_index = (*table).array_len as usize;
    if upper_index == 0 || is_present(upper_index) {
        return if has_nodes(table) { luaH_getn(table) as usize } else { upper_index };
    }
    let mut lower_index = 0;
    while upper_index - lower_index > 1 {
        let middle_index = (lower_index + upper_index) / 2;
        if is_present(middle_index) {
            // A predicted branch is faster here than a chain of conditional moves.
            std::hint::cold_path();
            lower_index = middle_index;
        } else {
            upper_index = middle_index;
        }
    }
    lower_index
}

/// Returns the first key and value at or after `position`, which counts the array slots and then the nodes,
/// and advances `position` past them.
#[inline(always)]
pub unsafe fn find_next_entry(table: *mut Table, position: &mut usize) -> Option<(TaggedValue, TaggedValue)> {
    while let Some(slot) = find_array_slot(table, *position) {
        *position += 1;
        if (*slot).tag != NIL {
            return Some((TaggedValue::from_number(f64::from(*position as i32)), (*slot).get()));
        }
    }
    while let node_index = *position - (*table).array_len as usize
        && node_index < count_nodes(table)
    {
        *position += 1;
        let node = (*table).nodes.add(node_index);
        if (*node).value.tag != NIL {
            return Some(((*node).key.get(), (*node).value.get()));
        }
    }
    None
}

/// Returns the position after `key`, for [`find_next_entry`]. `hint` is a guess of the result.
#[inline(always)]
pub unsafe fn find_position_after(table: *mut Table, key: TaggedValue, hint: usize) -> Option<usize> {
    let array_len = (*table).array_len as usize;
    let node_index = hint.wrapping_sub(array_len + 1);
    if key.tag == NIL {
        Some(0)
    } else if node_index < count_nodes(table) && key.is_raw_equal(&(*(*table).nodes.add(node_index)).key) {
        Some(hint)
    } else if key.tag == NUMBER && to_zero_based_index(key.as_number()) < array_len {
        Some(to_zero_based_index(key.as_number()) + 1)
    } else {
        find_node(table, key).map(|node| array_len + node.offset_from_unsigned((*table).nodes) + 1)
    }
}
