//! The system calls that map, release and collapse pages.
//!
//! Only [`release`] changes the contents of memory. The other calls are advice, which may fail.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ptr::{null_mut, with_exposed_provenance_mut as to_pointer};

/// Maps `size` zeroed bytes, aligned to `size`. They are never unmapped, and take no pages until they are
/// touched.
pub(super) fn map_aligned(size: usize) -> usize {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: the kernel chooses the address, so no mapping is replaced. The unmapped head and tail were
    // never used.
    unsafe {
        let mapped = libc::mmap(null_mut(), 2 * size, protection, flags, -1, 0);
        if mapped == libc::MAP_FAILED {
            handle_alloc_error(Layout::from_size_align(size, size).expect("the size is a power of two"));
        }
        let head_len = mapped.expose_provenance().next_multiple_of(size) - mapped.addr();
        libc::munmap(mapped, head_len);
        libc::munmap(mapped.byte_add(head_len + size), size - head_len);
        mapped.addr() + head_len
    }
}

/// # Safety
/// If `advice` discards data, the range meets the conditions of [`release`].
unsafe fn advise(start: usize, len: usize, advice: libc::c_int) -> std::io::Result<()> {
    // SAFETY: guaranteed by the caller.
    let result = unsafe { libc::madvise(to_pointer(start), len, advice) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

/// Returns the pages of the `len` bytes at `start` to the kernel, which discards their contents.
///
/// # Safety
/// The range is page-aligned and lies in a mapping from [`map_aligned`]. Nothing refers to its bytes.
pub(super) unsafe fn release(start: usize, len: usize) {
    // SAFETY: guaranteed by the caller.
    let _ = unsafe { advise(start, len, libc::MADV_DONTNEED) };
}

/// Prefaults a range. One call costs less than a page fault for each page.
pub(super) fn populate(_start: usize, _len: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: `MADV_POPULATE_WRITE` preserves the contents.
    let _ = unsafe { advise(_start, _len, libc::MADV_POPULATE_WRITE) };
}

#[cfg(target_os = "linux")]
pub(super) use linux::*;

#[cfg(target_os = "linux")]
mod linux {
    use super::*;

    pub const HUGE_PAGE_SIZE: usize = 2 << 20;
    pub const PAGE_SIZE: usize = 4096;

    /// Available from Linux 6.1. Not every C library defines it.
    const MADV_COLLAPSE: libc::c_int = 25;

    /// Counts the resident small pages in the `HUGE_PAGE_SIZE` bytes at `start`.
    pub fn count_resident_pages(start: usize) -> usize {
        let mut states = [0; HUGE_PAGE_SIZE / PAGE_SIZE];
        // SAFETY: `mincore` writes one byte per page, and no page is smaller than `PAGE_SIZE`.
        unsafe { libc::mincore(to_pointer(start), HUGE_PAGE_SIZE, states.as_mut_ptr()) };
        states.iter().filter(|&&state| state & 1 == 1).count()
    }

    /// Replaces small pages with huge ones.
    pub struct Collapser {
        scratch_address: usize,
    }

    impl Collapser {
        /// Fails if the kernel does not support `MADV_COLLAPSE`.
        pub fn new() -> std::io::Result<Self> {
            let scratch_address = map_aligned(HUGE_PAGE_SIZE);
            // SAFETY: both kinds of advice preserve the contents.
            unsafe {
                advise(scratch_address, HUGE_PAGE_SIZE, libc::MADV_HUGEPAGE)?;
                advise(scratch_address, 0, MADV_COLLAPSE)?;
            }
            Ok(Self { scratch_address })
        }

        /// Collapses the range at `start`. Threads that use the range block while the kernel copies it, and a
        /// hypervisor can take milliseconds to back the new page. So a scratch huge page is touched and freed
        /// first, which the kernel then reuses.
        pub fn collapse(&mut self, start: usize) -> std::io::Result<()> {
            // SAFETY: `new` mapped the scratch page, and this is its only use.
            unsafe {
                to_pointer::<u8>(self.scratch_address).write_volatile(1);
                release(self.scratch_address, HUGE_PAGE_SIZE);
            }
            // SAFETY: `MADV_COLLAPSE` preserves the contents, and fails for a range that is not mapped.
            unsafe { advise(start, HUGE_PAGE_SIZE, MADV_COLLAPSE) }
        }
    }
}
