//! Collapses fully resident ranges of the heap into huge pages.
//!
//! Huge pages reduce TLB misses. But a page fault on one can stall a command for milliseconds, and a new one
//! is mostly unused. So the heap grows by small pages, which are collapsed later.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::pages::{self, Collapser, HUGE_PAGE_SIZE, PAGE_SIZE};

const PAGES_PER_HUGE_PAGE: usize = HUGE_PAGE_SIZE / PAGE_SIZE;

/// The sleep between collapses, which frees the core and the kernel's address space lock for other threads.
const COLLAPSE_INTERVAL: Duration = Duration::from_micros(500);
/// Bounds one step, because the same thread also releases free pages.
const MAX_STEP_DURATION: Duration = Duration::from_millis(250);
/// The delay after the kernel failed to allocate a huge page.
const OUT_OF_MEMORY_BACKOFF: Duration = Duration::from_secs(30);

pub struct HugePages {
    collapser: Collapser,
    /// Ranges that were collapsed, or cannot be, and have stayed fully resident since.
    collapsed_ranges: BTreeSet<usize>,
    /// Whether `collapsed_ranges` has all fully resident ranges.
    is_finished: bool,
    /// The bytes in use at the last step.
    used_bytes: usize,
    /// The resident bytes at the last scan of the ranges.
    resident_bytes: usize,
    next_scan_at: Instant,
}

impl HugePages {
    /// Returns `None` if the system has no 2 MiB huge pages, or they are disabled.
    pub fn new() -> Option<Self> {
        let read_setting = |name| read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}")).ok();
        if read_setting("enabled")?.contains("[never]")
            || read_setting("hpage_pmd_size")?.trim().parse() != Ok(HUGE_PAGE_SIZE)
        {
            return None;
        }
        Some(Self {
            collapser: Collapser::new().ok()?,
            collapsed_ranges: BTreeSet::new(),
            is_finished: false,
            used_bytes: 0,
            resident_bytes: 0,
            next_scan_at: Instant::now(),
        })
    }

    pub fn step(&mut self) {
        let start = Instant::now();
        let resident_bytes = read_resident_bytes();
        let was_idle = self.is_idle();
        self.used_bytes = super::used_bytes();
        if start < self.next_scan_at
            || self.is_finished && resident_bytes.abs_diff(self.resident_bytes) < HUGE_PAGE_SIZE / 8
        {
            return;
        }
        let maps = read_to_string("/proc/self/maps").unwrap_or_default();
        let full_ranges = BTreeSet::from_iter(parse_heap_ranges(&maps).filter(|&range| is_full(range)));
        self.collapsed_ranges.retain(|range| full_ranges.contains(range));
        // Limits scanning to 2% of a core, whatever the size of the heap.
        self.resident_bytes = resident_bytes;
        self.next_scan_at = start + 50 * start.elapsed().min(MAX_STEP_DURATION);
        if was_idle {
            self.collapse(&full_ranges - &self.collapsed_ranges);
        }
        self.is_finished = self.collapsed_ranges.len() == full_ranges.len();
    }

    /// Whether memory use is stable. Only then does the next collapse reuse the pages that the last one
    /// freed: a growing heap would take them, and memory that is being freed is not worth copying.
    fn is_idle(&self) -> bool {
        super::used_bytes().abs_diff(self.used_bytes) < HUGE_PAGE_SIZE / 4
            && !super::IS_COLLAPSE_PAUSED.load(Relaxed)
    }

    fn collapse(&mut self, ranges: BTreeSet<usize>) {
        let start = Instant::now();
        for range in ranges.into_iter().filter(|&range| is_full(range)) {
            match self.collapser.collapse(range) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    return self.next_scan_at += OUT_OF_MEMORY_BACKOFF;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => _ = self.collapsed_ranges.insert(range),
            }
            std::thread::sleep(COLLAPSE_INTERVAL);
            if start.elapsed() > MAX_STEP_DURATION || !self.is_idle() {
                return;
            }
        }
    }
}

/// Whether nearly all pages of `range` are resident. Collapsing any other range would increase memory use.
fn is_full(range: usize) -> bool {
    pages::count_resident_pages(range) >= PAGES_PER_HUGE_PAGE - PAGES_PER_HUGE_PAGE / 32
}

fn read_resident_bytes() -> usize {
    let sizes = read_to_string("/proc/self/statm").unwrap_or_default();
    sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0) * PAGE_SIZE
}

/// Parses `/proc/self/maps`, and returns the start of each aligned 2 MiB range of private, writable,
/// anonymous memory.
fn parse_heap_ranges(maps: &str) -> impl Iterator<Item = usize> {
    let parse_mapping = |line: &str| {
        let [address_range, "rw-p", _, _, _] = Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        let (start, end) = address_range.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some((start?.next_multiple_of(HUGE_PAGE_SIZE)..end? & !(HUGE_PAGE_SIZE - 1)).step_by(HUGE_PAGE_SIZE))
    };
    maps.lines().filter_map(parse_mapping).flatten()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_aligned_anonymous_ranges_are_candidates() {
        let maps = "00100000-00700000 rw-p 00000000 00:00 0 \n\
                    00800000-00c00000 ---p 00000000 00:00 0\n\
                    00c00000-01000000 rw-p 00000000 fe:00 77    /usr/bin/kvd\n\
                    01001000-01002000 rw-p 00000000 00:00 0\n";
        assert_eq!(Vec::from_iter(super::parse_heap_ranges(maps)), [0x20_0000, 0x40_0000]);
    }
}
