//! Starts the writeback of a large file while it is being written.
//!
//! Otherwise the final fsync would write everything in one burst, and the AOF's writes would queue behind it.
//! A separate thread does this, so that the writer does not wait for the disk.

use std::fs::File;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};

use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
use nix::fcntl::posix_fadvise;

const STEP_BYTES: i64 = 1024 * 1024;
const MAX_FOLIO_STEPS: i64 = 2;

#[derive(Default)]
pub struct WriteBehind {
    /// Evicts written pages, since reusing them is cheaper than allocating new ones in the page cache.
    pub evicts_cache: bool,
    /// The file that the new one will replace.
    replaced_path: Option<PathBuf>,
    written_bytes: i64,
    /// Takes a message for each step. A small file never needs the thread.
    step_sender: Option<Sender<()>>,
}

impl WriteBehind {
    /// Also evicts the file at `replaced_path` from the page cache, as fast as the new one is written. Otherwise the
    /// rename would free all of its pages at once, and keep a shared core from clients for milliseconds at a time.
    pub fn for_replacement(replaced_path: PathBuf) -> Self {
        Self { replaced_path: Some(replaced_path), ..Self::default() }
    }

    /// Call it after appending `len` bytes. Errors are left for the fsync to report.
    pub fn record_write(&mut self, file: &File, len: usize) {
        let previous_step = self.written_bytes / STEP_BYTES;
        self.written_bytes += len as i64;
        for _ in previous_step..self.written_bytes / STEP_BYTES {
            let step_sender = self.step_sender.get_or_insert_with(|| {
                let (step_sender, queue) = channel();
                let evicts_cache = self.evicts_cache;
                let replaced_path = self.replaced_path.take();
                let thread = std::thread::Builder::new().name("write-behind".into());
                let _ = file.try_clone().and_then(|file| {
                    thread.spawn(move || start_writeback(&file, &queue, evicts_cache, replaced_path))
                });
                step_sender
            });
            let _ = step_sender.send(());
        }
    }
}

fn start_writeback(
    file: &File,
    step_receiver: &Receiver<()>,
    evicts_cache: bool,
    replaced_path: Option<PathBuf>,
) {
    let replaced_file = replaced_path.filter(|path| path.is_file()).and_then(|path| File::open(path).ok());
    for (step, ()) in (0..).zip(step_receiver) {
        if let Some(replaced_file) = &replaced_file {
            // A large folio is evicted only by a range that contains all of it.
            let first_step = (step - MAX_FOLIO_STEPS).max(0);
            let len = (step + 1 - first_step) * STEP_BYTES;
            let _ = posix_fadvise(replaced_file, first_step * STEP_BYTES, len, POSIX_FADV_DONTNEED);
        }
        // This starts the write of the pages that are dirty, and frees the others.
        let first_step = if evicts_cache && step % 8 == 0 { 0 } else { step };
        let _ = posix_fadvise(
            file,
            first_step * STEP_BYTES,
            (step + 1 - first_step) * STEP_BYTES,
            POSIX_FADV_DONTNEED,
        );
    }
}
