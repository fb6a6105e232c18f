//! A value that a module owns.
//!
//! A `ModuleValue` owns its pointer until it is freed or detached, which happens at most once. The keyspace calls its
//! other methods only before that, under the engine lock.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use kvd_storage::Entry;
use kvd_storage::types::module::{
    DetachedValue, KeyLocation, ModuleCopyError, ModuleField, ModuleObject, ModuleRecord, ModuleTypeId,
};
use parking_lot::Mutex;

use super::digest::Digest;
use super::io::Io;
use super::key_context::{CallbackKey, KeyContext};
use super::{DataType, Value, find_type};
use crate::api::defrag::DefragContext;
use crate::prelude::*;

/// Replaces the pointer of a value that was freed or detached. Null is a valid value.
const RELEASED: Value = std::ptr::without_provenance_mut(usize::MAX);

/// The number of dropped values that are freed between two readings of the clock.
const FREE_BATCH_LEN: usize = 16;

/// The sample count for the size of a value that is freed on another thread.
const DEFAULT_SAMPLE_COUNT: usize = 5;

/// The number of `ModuleValue`s that own their pointer.
static VALUE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The values that were dropped on any thread, and wait for the engine lock.
static DROPPED_VALUES: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

pub(super) fn has_values() -> bool {
    VALUE_COUNT.load(Relaxed) > 0
}

/// Frees a few dropped values. Returns whether any remain.
pub(super) fn free_dropped_values() -> bool {
    let mut values = DROPPED_VALUES.lock();
    let remaining_count = values.len().saturating_sub(FREE_BATCH_LEN);
    let batch = Vec::from_iter(values.drain(remaining_count..));
    if remaining_count == 0 {
        values.shrink_to_fit();
    }
    drop(values);
    drop(batch);
    remaining_count > 0
}

/// Frees a module's value when it is dropped.
struct Allocation {
    data_type: &'static DataType,
    pointer: AtomicPtr<c_void>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the value.
        self.data_type.methods.free.inspect(|free| unsafe { free(*self.pointer.get_mut()) });
    }
}

pub(crate) struct ModuleValue {
    pub data_type: &'static DataType,
    pointer: AtomicPtr<c_void>,
}

impl DataType {
    /// Calls `rdb_save`.
    ///
    /// # Safety
    /// `value` is a live value of this type.
    pub(super) unsafe fn save_fields(&'static self, value: Value, key: CallbackKey) -> Vec<ModuleField> {
        let io = Io::new(self, key, &[]);
        // SAFETY: guaranteed by the caller.
        self.methods.rdb_save.inspect(|save| unsafe { save(&io, value) });
        io.into_saved_fields()
    }

    /// Calls `rdb_load`. Returns `None` if that fails, or reads a field that `io` does not have.
    pub(super) fn load_value(&'static self, io: &Io, encoding_version: c_int) -> Option<ModuleValue> {
        // SAFETY: the callback takes any `Io`, and returns null or a new value of this type.
        let value = unsafe {
            let pointer = self.methods.rdb_load?(io, encoding_version);
            (!pointer.is_null()).then(|| ModuleValue::new(self, pointer))?
        };
        value.free_unless(!io.has_error())
    }
}

impl ModuleValue {
    /// # Safety
    /// `pointer` is a value of `data_type` that has no other owner.
    pub unsafe fn new(data_type: &'static DataType, pointer: Value) -> Self {
        VALUE_COUNT.fetch_add(1, Relaxed);
        Self { data_type, pointer: AtomicPtr::new(pointer) }
    }

    /// Has the module build the value of `record`, from all of its fields.
    pub(super) fn load(record: &ModuleRecord, location: KeyLocation) -> Option<Self> {
        let data_type = find_type(record.type_id)?;
        let io = Io::new(data_type, CallbackKey::new(location), &record.fields);
        data_type.load_value(&io, record.type_id.version().into())?.free_unless(io.is_consumed())
    }

    fn free_unless(self, is_valid: bool) -> Option<Self> {
        if !is_valid {
            self.free();
        }
        is_valid.then_some(self)
    }

    #[inline]
    pub fn from_entry(entry: &Entry) -> Option<&Self> {
        (entry.module_object()? as &dyn Any).downcast_ref()
    }

    #[inline]
    pub fn get_pointer(&self) -> Value {
        self.pointer.load(Relaxed)
    }

    /// Returns the old pointer, which the caller then owns.
    ///
    /// # Safety
    /// As for [`ModuleValue::new`].
    pub unsafe fn replace_pointer(&self, pointer: Value) -> Value {
        self.pointer.swap(pointer, Relaxed)
    }

    /// Returns the module's estimate of the number of allocations in the value.
    pub fn get_free_effort(&self, location: KeyLocation) -> usize {
        let (methods, pointer) = (&self.data_type.methods, self.get_live_pointer());
        let context = KeyContext::new(location);
        // SAFETY: the pointer is a live value of this type.
        unsafe {
            match (methods.free_effort2, methods.free_effort) {
                (Some(get_effort), _) => get_effort(&context, pointer),
                (None, Some(get_effort)) => get_effort(context.source.get_name(), pointer),
                (None, None) => 1,
            }
        }
    }

    /// Lets the module move the value's allocations. Returns whether it has stopped early.
    pub fn defragment(&self, context: &DefragContext, key_name: *mut ModuleString) -> bool {
        let Some(defrag) = self.data_type.methods.defrag else { return false };
        let mut pointer = self.get_live_pointer();
        // SAFETY: the pointer is a live value of this type, and stays one.
        let has_more = unsafe { defrag(context, key_name, &mut pointer) } != 0;
        self.pointer.store(pointer, Relaxed);
        has_more
    }

    /// Gives up the ownership of the pointer, if it still has it.
    pub(super) fn take_pointer(&self) -> Option<Value> {
        let pointer = Some(self.pointer.swap(RELEASED, Relaxed)).filter(|&pointer| pointer != RELEASED)?;
        VALUE_COUNT.fetch_sub(1, Relaxed);
        Some(pointer)
    }

    fn take_allocation(&self) -> Option<Allocation> {
        Some(Allocation { data_type: self.data_type, pointer: AtomicPtr::new(self.take_pointer()?) })
    }

    /// Panics if the value was released, since the module would access freed memory.
    fn get_live_pointer(&self) -> Value {
        let pointer = self.get_pointer();
        assert_ne!(pointer, RELEASED, "a value of the type {} is used after it was freed", self.data_type.id);
        pointer
    }
}

impl ModuleObject for ModuleValue {
    fn module_type_id(&self) -> ModuleTypeId {
        self.data_type.id
    }

    fn get_address(&self) -> usize {
        self.get_pointer().addr()
    }

    fn save(&self, location: KeyLocation) -> ModuleRecord {
        // SAFETY: the pointer is a live value of this type.
        let fields =
            unsafe { self.data_type.save_fields(self.get_live_pointer(), CallbackKey::new(location)) };
        ModuleRecord { type_id: self.data_type.id, fields }
    }

    fn compute_digest(&self, location: KeyLocation) -> Option<[u8; 20]> {
        let digest = Digest { key: CallbackKey::new(location), state: Default::default() };
        // SAFETY: the pointer is a live value of this type.
        unsafe { self.data_type.methods.digest?(&digest, self.get_live_pointer()) };
        Some(digest.state.into_inner().finish())
    }

    fn estimate_memory(&self, location: KeyLocation, sample_count: usize) -> usize {
        let (methods, pointer) = (&self.data_type.methods, self.get_live_pointer());
        // SAFETY: the pointer is a live value of this type.
        unsafe {
            match (methods.mem_usage2, methods.mem_usage) {
                (Some(estimate), _) => estimate(&KeyContext::new(location), pointer, sample_count),
                (None, Some(estimate)) => estimate(pointer),
                (None, None) => 0,
            }
        }
    }

    fn copy(&self, source: KeyLocation, target: KeyLocation) -> Result<Entry, ModuleCopyError> {
        let (methods, pointer) = (&self.data_type.methods, self.get_live_pointer());
        let context = KeyContext { source: CallbackKey::new(source), target: CallbackKey::new(target) };
        // SAFETY: the pointer is a live value of this type, and each callback returns null or a new one.
        unsafe {
            let copy = match (methods.copy2, methods.copy) {
                (Some(copy), _) => copy(&context, pointer),
                (None, Some(copy)) => copy(context.source.get_name(), context.target.get_name(), pointer),
                (None, None) => return Err(ModuleCopyError::Unsupported),
            };
            if copy.is_null() {
                return Err(ModuleCopyError::Failed);
            }
            Ok(Entry::from_module_object(target.key, Self::new(self.data_type, copy)))
        }
    }

    fn unlink(&self, location: KeyLocation) {
        let (methods, pointer) = (&self.data_type.methods, self.get_pointer());
        // A flush has freed the value under the key that it was renamed to.
        if pointer == RELEASED {
            return;
        }
        let context = KeyContext::new(location);
        // SAFETY: the pointer is a live value of this type.
        unsafe {
            match (methods.unlink2, methods.unlink) {
                (Some(unlink), _) => unlink(&context, pointer),
                (None, Some(unlink)) => unlink(context.source.get_name(), pointer),
                (None, None) => {}
            }
        }
    }

    fn detach_if_large(&self, location: KeyLocation, max_inline_effort: usize) -> Option<DetachedValue> {
        // An effort of 0 asks for another thread.
        if self.get_pointer() == RELEASED || (1..=max_inline_effort).contains(&self.get_free_effort(location))
        {
            return None;
        }
        let byte_count =
            self.estimate_memory(location, DEFAULT_SAMPLE_COUNT).min(kvd_storage::memory::used_bytes());
        Some(DetachedValue { owner: Box::new(self.take_allocation()?), byte_count })
    }

    fn free(&self) {
        drop(self.take_allocation());
    }
}

impl Drop for ModuleValue {
    fn drop(&mut self) {
        if let Some(allocation) = self.take_allocation() {
            DROPPED_VALUES.lock().push(allocation);
        }
    }
}
