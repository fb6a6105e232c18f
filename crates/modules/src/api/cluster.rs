//! Hash slots, and those that this server has.

use std::ffi::c_uint;
use std::ptr::null;
use std::sync::LazyLock;

use kvd_slots::{LAST_SLOT, SLOT_COUNT, Slot, SlotSet, compute_slot};

use super::memory;
use super::unsupported::report_unsupported_call;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "ClusterKeySlot" => compute_string_slot,
        "ClusterKeySlotC" => compute_bytes_slot,
        "ClusterCanonicalKeyNameInSlot" => find_key_in_slot,
        "ClusterCanAccessKeysInSlot" => can_access_slot,
        "ClusterGetLocalSlotRanges" => get_local_slot_ranges,
        "GetClusterNodeSlotRanges" => get_node_slot_ranges,
        "ClusterFreeSlotRanges" => free_slot_ranges,
        "GetInternalSecret" => get_internal_secret,
    },
    ..Subject::EMPTY
};

extern "C" fn compute_string_slot(key: &ModuleString) -> c_uint {
    compute_slot(key.as_bytes()).into()
}

unsafe extern "C" fn compute_bytes_slot(key: *const c_char, len: usize) -> c_uint {
    // SAFETY: the ABI contract.
    compute_slot(unsafe { borrow_bytes(key, len) }).into()
}

/// Returns a short key name in `slot`, or null if there is no such slot.
extern "C" fn find_key_in_slot(slot: c_uint) -> *const c_char {
    /// The names of three of these characters cover every slot.
    const ALPHABET: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    static NAMES: LazyLock<Vec<[u8; 4]>> = LazyLock::new(|| {
        let mut names = vec![[0; 4]; SLOT_COUNT];
        for &first in ALPHABET {
            for &second in ALPHABET {
                for &third in ALPHABET {
                    names[usize::from(compute_slot(&[first, second, third]))] = [first, second, third, 0];
                }
            }
        }
        names
    });
    NAMES.get(slot as usize).map_or(null(), |name| name.as_ptr().cast())
}

extern "C" fn can_access_slot(slot: c_int) -> c_int {
    let is_owned =
        |slot| with_engine(|engine| engine.get_owned_slots().is_none_or(|slots| slots.contains(slot)));
    Slot::try_from(slot).is_ok_and(|slot| slot <= LAST_SLOT && is_owned(slot) != Some(false)).into()
}

/// Returns the ABI's array: the number of ranges in 32 bits, and then the first and the last slot of each.
fn create_range_array(ctx: Option<&Context>, slots: &SlotSet) -> *mut c_void {
    let mut bytes = (slots.ranges().count() as i32).to_ne_bytes().to_vec();
    bytes.extend(slots.ranges().flat_map(|range| [*range.start(), *range.end()]).flat_map(Slot::to_ne_bytes));
    let array = memory::allocate_copy(&bytes).cast();
    // SAFETY: `free_slot_ranges` removes the array from the context before it frees it.
    ctx.inspect(|ctx| ctx.add_auto(array, |array| unsafe { memory::free(array) }));
    array
}

extern "C" fn get_local_slot_ranges(ctx: Option<&Context>) -> *mut c_void {
    let slots = with_engine(|engine| engine.get_owned_slots().cloned()).flatten();
    create_range_array(ctx, &slots.unwrap_or_else(SlotSet::all))
}

/// The result is that for an unknown node.
extern "C" fn get_node_slot_ranges(ctx: Option<&Context>, _node_id: *const c_char) -> *mut c_void {
    report_unsupported_call("GetClusterNodeSlotRanges");
    create_range_array(ctx, &SlotSet::default())
}

unsafe extern "C" fn free_slot_ranges(ctx: Option<&Context>, array: *mut c_void) {
    ctx.map(|ctx| ctx.remove_auto(array));
    // SAFETY: by the ABI contract, `array` is a result of `create_range_array` that is not used again.
    unsafe { memory::free(array) }
}

/// The result is that of Redis outside cluster mode.
unsafe extern "C" fn get_internal_secret(_: Option<&Context>, len: *mut usize) -> *const c_char {
    report_unsupported_call("GetInternalSecret");
    // SAFETY: the ABI contract.
    unsafe { write_optional(len, 0) };
    null()
}
