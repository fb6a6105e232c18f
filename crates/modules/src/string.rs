//! The reference-counted strings that modules receive and create.

use std::cell::{Cell, UnsafeCell};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use kvd_resp::Args;
use smallvec::SmallVec;

/// With it, a string with a short text is one allocation of 64 bytes.
const INLINE_CAPACITY: usize = 48;
const MAX_POOLED_COUNT: usize = 64;
const MAX_POOLED_CAPACITY: usize = 4096;

type Buffer = SmallVec<u8, INLINE_CAPACITY>;

/// Bytes that are followed by a NUL. They change only while there is one reference.
pub(crate) struct ModuleString {
    reference_count: AtomicUsize,
    buffer: UnsafeCell<Buffer>,
}

fn build_buffer(bytes: &[u8]) -> Buffer {
    let mut buffer = Buffer::with_capacity(bytes.len() + 1);
    buffer.extend_from_slice_copy(bytes);
    buffer.push(0);
    buffer
}

impl ModuleString {
    /// Returns a string with one reference.
    #[inline]
    pub fn create(bytes: &[u8]) -> *mut Self {
        OwnedString::new(bytes).into_raw()
    }

    /// Gives up one reference.
    ///
    /// # Safety
    ///
    /// The caller owns a reference to `pointer`, and does not use it afterwards.
    #[inline]
    pub unsafe fn release(pointer: *mut Self) {
        // SAFETY: the caller's reference keeps the string alive.
        let string = unsafe { &*pointer };
        if !string.is_shared() || string.reference_count.fetch_sub(1, Ordering::AcqRel) == 1 {
            // SAFETY: it was the last reference to a box from `OwnedString::new`.
            drop(unsafe { Box::from_raw(pointer) });
        }
    }

    #[inline]
    fn buffer(&self) -> &Buffer {
        // SAFETY: the callers of `modify` guarantee that nothing reads the buffer meanwhile.
        unsafe { &*self.buffer.get() }
    }

    /// The bytes, without the NUL that follows them.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        let buffer = self.buffer();
        &buffer[..buffer.len() - 1]
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.reference_count.load(Ordering::Acquire) > 1
    }

    /// Whether the bytes are stored in the string's own allocation.
    #[inline]
    pub fn is_inline(&self) -> bool {
        !self.buffer().spilled()
    }

    pub fn count_allocated_bytes(&self) -> usize {
        size_of::<Self>() + if self.is_inline() { 0 } else { self.buffer().capacity() }
    }

    /// Runs `edit` on the buffer, which must end with a NUL afterwards. Returns false if the string is shared.
    ///
    /// # Safety
    ///
    /// The caller owns a reference, and holds no borrow of the bytes.
    #[inline]
    pub unsafe fn modify(&self, edit: impl FnOnce(&mut Buffer)) -> bool {
        let is_unique = !self.is_shared();
        if is_unique {
            // SAFETY: the only reference is the caller's.
            edit(unsafe { &mut *self.buffer.get() });
        }
        is_unique
    }
}

/// One reference to a [`ModuleString`]. It has the layout of the pointer.
#[repr(transparent)]
pub(crate) struct OwnedString(NonNull<ModuleString>);

// SAFETY: the reference count is atomic, and a shared string is immutable.
unsafe impl Send for OwnedString {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedString {}

impl OwnedString {
    #[inline]
    pub fn new(bytes: &[u8]) -> Self {
        let string = ModuleString { reference_count: 1.into(), buffer: build_buffer(bytes).into() };
        Self(Box::leak(Box::new(string)).into())
    }

    /// Adds a reference to `string`.
    #[inline]
    pub fn retain(string: &ModuleString) -> Self {
        string.reference_count.fetch_add(1, Ordering::Relaxed);
        Self(string.into())
    }

    /// # Safety
    ///
    /// The caller owns a reference to `pointer`, and gives it to the result.
    #[inline]
    pub unsafe fn from_raw(pointer: *mut ModuleString) -> Self {
        // SAFETY: a pointer with a reference is not null.
        Self(unsafe { NonNull::new_unchecked(pointer) })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ModuleString {
        self.0.as_ptr()
    }

    #[inline]
    pub fn into_raw(self) -> *mut ModuleString {
        std::mem::ManuallyDrop::new(self).as_ptr()
    }

    /// Replaces the bytes. The buffer is reused unless it is much too large, since a module may retain it.
    #[inline]
    fn assign(&mut self, bytes: &[u8]) {
        let edit = |buffer: &mut Buffer| {
            if (bytes.len() + 1..=INLINE_CAPACITY.max(2 * bytes.len())).contains(&buffer.capacity()) {
                buffer.clear();
                buffer.extend_from_slice_copy(bytes);
                buffer.push(0);
            } else {
                *buffer = build_buffer(bytes);
            }
        };
        // SAFETY: `self` is a reference, and `&mut self` excludes borrows through it.
        if !unsafe { self.modify(edit) } {
            *self = Self::new(bytes);
        }
    }
}

impl Deref for OwnedString {
    type Target = ModuleString;

    #[inline]
    fn deref(&self) -> &ModuleString {
        // SAFETY: this reference keeps the string alive.
        unsafe { self.0.as_ref() }
    }
}

impl Clone for OwnedString {
    fn clone(&self) -> Self {
        Self::retain(self)
    }
}

impl Drop for OwnedString {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is a reference, and it ends here.
        unsafe { ModuleString::release(self.as_ptr()) }
    }
}

thread_local! {
    static ARGUMENT_POOL: Cell<Vec<OwnedString>> = const { Cell::new(Vec::new()) };
}

/// The `argv` of a callback. Its strings are reused by the thread's next one, unless the module retains them.
pub(crate) struct ArgumentVector {
    strings: Vec<OwnedString>,
    len: usize,
}

impl ArgumentVector {
    #[inline]
    pub fn new(args: Args) -> Self {
        let mut strings = ARGUMENT_POOL.take();
        for (index, arg) in args.iter().enumerate() {
            match strings.get_mut(index) {
                Some(string) => string.assign(arg),
                None => strings.push(OwnedString::new(arg)),
            }
        }
        Self { strings, len: args.len() }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&ModuleString> {
        self.strings[..self.len].get(index).map(Deref::deref)
    }

    /// Returns the array for the module, which may reorder it.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut [*mut ModuleString] {
        std::ptr::slice_from_raw_parts_mut(self.strings.as_mut_ptr().cast(), self.len)
    }
}

impl Drop for ArgumentVector {
    #[inline]
    fn drop(&mut self) {
        let mut strings = std::mem::take(&mut self.strings);
        if strings.len() > MAX_POOLED_COUNT {
            strings.truncate(MAX_POOLED_COUNT);
            strings.shrink_to_fit();
        }
        // A retained string must lose this reference now, or the module could not modify it.
        for string in strings.iter_mut().take(self.len) {
            if string.is_shared() || string.buffer().capacity() > MAX_POOLED_CAPACITY {
                *string = OwnedString::new(b"");
            }
        }
        ARGUMENT_POOL.set(strings);
    }
}
