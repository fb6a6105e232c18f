//! `table.sort`, with the algorithm of Lua 5.1.5 (Lua.org, PUC-Rio), which determines the order of equal elements.
//!
//! Safety: a comparator can change the table and run the collector, so every value in use is kept in a slot
//! of the stack. No value here has a destructor.

use std::slice;

use super::calls::call_function;
use super::layout::*;
use super::table;

/// Slots of the frame, counted from 0.
const COMPARATOR: usize = 1;
const PIVOT: usize = 2;
const LEFT: usize = 3;
const RIGHT: usize = 4;
/// The slots from this one are for the call to the comparator.
pub const SLOT_COUNT: usize = 5;

/// Sorts a sequence of only strings or only numbers, and returns false for any other. Equal items are
/// indistinguishable, so every algorithm gives the same result.
pub unsafe fn try_sort_by_value(table: *mut Table) -> bool {
    let len = table::get_length(table);
    if len == 0 || len > (*table).array_len as usize {
        return false;
    }
    let items = slice::from_raw_parts_mut((*table).array, len);
    let is_ordinary = |number: f64| !number.is_nan() && number.to_bits() != (-0f64).to_bits();
    if items.iter().all(|item| item.tag == NUMBER && is_ordinary(item.as_number())) {
        items.sort_unstable_by(|left, right| left.as_number().total_cmp(&right.as_number()));
    } else if items.iter().all(|item| item.tag == STRING) {
        items.sort_unstable_by(|left, right| left.as_bytes().cmp(right.as_bytes()));
    } else {
        return false;
    }
    true
}

/// Sorts the table in the first slot with the function in the second. The frame has [`SLOT_COUNT`] slots.
pub unsafe fn sort_with_comparator(lua: *mut Thread) {
    let table = (*(*lua).base).as_pointer();
    Sorter { lua, table }.sort_range(1, table::get_length(table) as i32);
}

/// A quicksort with the comparisons and swaps of Lua's, because they determine the order of equal items.
#[derive(Clone, Copy)]
struct Sorter {
    lua: *mut Thread,
    table: *mut Table,
}

impl Sorter {
    #[inline(always)]
    unsafe fn load(self, slot: usize, index: i32) {
        (*(*self.lua).base.add(slot)).set(table::get_item(self.table, index));
    }

    #[inline(always)]
    unsafe fn is_less(self, left_slot: usize, right_slot: usize) -> bool {
        let base = (*self.lua).base;
        for (index, slot) in [COMPARATOR, left_slot, right_slot].into_iter().enumerate() {
            (*base.add(SLOT_COUNT + index)).set((*base.add(slot)).get());
        }
        (*self.lua).top = base.add(SLOT_COUNT + 3);
        call_function(self.lua, base.add(SLOT_COUNT), 1);
        (*(*self.lua).base.add(SLOT_COUNT)).is_truthy()
    }

    /// Stores the values of `LEFT` and `RIGHT` at each other's index.
    unsafe fn store_swapped(self, left_index: i32, right_index: i32) {
        for (index, slot) in [(left_index, RIGHT), (right_index, LEFT)] {
            table::set_item(self.lua, self.table, index, (*(*self.lua).base.add(slot)).get());
        }
    }

    unsafe fn load_pair(self, left_index: i32, right_index: i32) {
        self.load(LEFT, left_index);
        self.load(RIGHT, right_index);
    }

    #[cold]
    unsafe fn raise_order_error(self) {
        mlua_sys::luaL_error(self.lua.cast(), c"invalid order function for sorting".as_ptr());
    }

    unsafe fn sort_range(self, mut first: i32, mut last: i32) {
        while first < last {
            self.load_pair(first, last);
            if self.is_less(RIGHT, LEFT) {
                self.store_swapped(first, last);
            }
            if last - first == 1 {
                return;
            }
            let middle = first.midpoint(last);
            self.load_pair(middle, first);
            if self.is_less(LEFT, RIGHT) {
                self.store_swapped(middle, first);
            } else {
                self.load(RIGHT, last);
                if self.is_less(RIGHT, LEFT) {
                    self.store_swapped(middle, last);
                }
            }
            if last - first == 2 {
                return;
            }
            let pivot_index = self.partition(first, middle, last);
            // Recursion into the shorter side bounds the depth.
            if pivot_index - first < last - pivot_index {
                self.sort_range(first, pivot_index - 1);
                first = pivot_index + 1;
            } else {
                self.sort_range(pivot_index + 1, last);
                last = pivot_index - 1;
            }
        }
    }

    /// Partitions around the item at `middle`, and returns its new index.
    unsafe fn partition(self, first: i32, middle: i32, last: i32) -> i32 {
        self.load(PIVOT, middle);
        self.load_pair(middle, last - 1);
        self.store_swapped(middle, last - 1);
        let mut left_index = first;
        let mut right_index = last - 1;
        loop {
            loop {
                left_index = left_index.saturating_add(1);
                self.load(LEFT, left_index);
                if !self.is_less(LEFT, PIVOT) {
                    break;
                } else if left_index > last {
                    self.raise_order_error();
                }
            }
            loop {
                right_index -= 1;
                self.load(RIGHT, right_index);
                if !self.is_less(PIVOT, RIGHT) {
                    break;
                } else if right_index < first {
                    self.raise_order_error();
                }
            }
            if right_index < left_index {
                break;
            }
            self.store_swapped(left_index, right_index);
        }
        self.load_pair(last - 1, left_index);
        self.store_swapped(last - 1, left_index);
        left_index
    }
}
