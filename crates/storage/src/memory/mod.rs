//! The process's heap: usage accounting, the allocators for entries and for modules, and page maintenance.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
#[deny(unsafe_code)]
mod huge_pages;
pub mod module_heap;
pub(crate) mod module_prefetch;
mod pages;
pub(crate) mod pool;
pub(crate) mod pool_arc;
pub(crate) mod shared_slice;
#[deny(unsafe_code)]
pub(crate) mod slabs;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::time::Duration;

pub use self::pool::{drop_with_yields, reclaimable_bytes};

/// How far a thread's counter may drift before it is added to the shared counter, which costs more to update.
const MAX_UNPUBLISHED_BYTES: isize = 16 * 1024;

static USED_BYTES: AtomicIsize = AtomicIsize::new(0);
static IS_COLLAPSE_PAUSED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static UNPUBLISHED_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// Returns the bytes that jemalloc allocates for `size`: steps of 16, then four size classes per doubling.
#[inline]
pub fn round_to_size_class(size: usize) -> usize {
    if size <= 8 { 8 } else { round_up(size, 2) }
}

/// Rounds `size` up to one of `1 << bits` sizes per doubling. Sizes below 64 use the step of the range 64 to
/// 128.
#[inline]
pub(crate) fn round_up(size: usize, bits: u32) -> usize {
    let step = 1 << ((size - 1).ilog2().max(6) - bits);
    (size + step - 1) & !(step - 1)
}

/// The size of the host's memory, in bytes.
pub(crate) fn get_physical_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let [page_count, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    (page_count as usize).saturating_mul(page_bytes as usize)
}

/// Heap bytes in use: exact for this thread, and within 16 KiB for each other thread. Only entries are
/// counted unless [`CountingAllocator`] is the global allocator.
#[inline]
pub fn used_bytes() -> usize {
    (USED_BYTES.load(Relaxed) + UNPUBLISHED_BYTES.get()).max(0) as usize
}

/// Publishes this thread's part of [`used_bytes`], and returns its cached blocks to their slabs.
pub fn flush_thread_state() {
    pool::flush();
    module_heap::flush();
    publish_used_bytes();
}

/// Publishes this thread's part of [`used_bytes`].
pub fn publish_used_bytes() {
    USED_BYTES.fetch_add(UNPUBLISHED_BYTES.replace(0), Relaxed);
}

/// For a thread-local variable: publishes the thread's part of [`used_bytes`] when it exits. Some modules start a
/// thread for each command.
pub struct ThreadExitHook;

impl Drop for ThreadExitHook {
    fn drop(&mut self) {
        publish_used_bytes();
    }
}

/// Changes [`used_bytes`] by `delta`. It is public for memory that bypasses the global allocator.
#[inline]
pub fn add_used_bytes(delta: isize) {
    let unpublished_bytes = UNPUBLISHED_BYTES.get() + delta;
    UNPUBLISHED_BYTES.set(unpublished_bytes);
    if unpublished_bytes.abs() > MAX_UNPUBLISHED_BYTES {
        publish_used_bytes();
    }
}

/// Starts the thread that releases the pages of empty slabs to the kernel, and collapses full ranges into huge
/// pages.
pub fn spawn_page_maintenance() -> std::io::Result<()> {
    let run_maintenance = || {
        #[cfg(target_os = "linux")]
        let mut huge_pages = huge_pages::HugePages::new();
        loop {
            std::thread::sleep(Duration::from_millis(200));
            pool::release_idle_slabs();
            module_heap::release_idle_slabs();
            #[cfg(target_os = "linux")]
            huge_pages.iter_mut().for_each(huge_pages::HugePages::step);
        }
    };
    std::thread::Builder::new().name("pages".into()).spawn(run_maintenance).map(drop)
}

/// Runs `action` with huge page collapsing paused. A collapse can occupy a core for milliseconds, which is
/// too much in addition to other background work.
pub fn with_collapse_paused<T>(action: impl FnOnce() -> T) -> T {
    IS_COLLAPSE_PAUSED.store(true, Relaxed);
    let result = action();
    IS_COLLAPSE_PAUSED.store(false, Relaxed);
    result
}

/// An allocator wrapper that maintains [`used_bytes`].
pub struct CountingAllocator<A>(pub A);

// SAFETY: every call goes unchanged to the inner allocator. Counting neither allocates nor unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        add_used_bytes(round_to_size_class(layout.size()) as isize);
        // SAFETY: both allocators have the same preconditions.
        unsafe { self.0.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        add_used_bytes(round_to_size_class(layout.size()) as isize);
        // SAFETY: as in `alloc`.
        unsafe { self.0.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        add_used_bytes(-(round_to_size_class(layout.size()) as isize));
        // SAFETY: as in `alloc`.
        unsafe { self.0.dealloc(pointer, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        add_used_bytes(round_to_size_class(size) as isize - round_to_size_class(layout.size()) as isize);
        // SAFETY: as in `alloc`.
        unsafe { self.0.realloc(pointer, layout, size) }
    }
}

/// Starts loading the cache line at `address`.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint. It reads nothing and cannot fault, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn size_classes_match_jemalloc() {
        let classes = [1, 8, 9, 17, 65, 128, 129, 257, 4096, 4097].map(super::round_to_size_class);
        assert_eq!(classes, [8, 8, 16, 32, 80, 128, 160, 320, 4096, 5120]);
    }
}
