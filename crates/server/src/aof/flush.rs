//! Waits until the AOF is on disk, and closes it.

use std::sync::Arc;

use kvd_storage::aof::Annotation;

use super::incremental_file::IncrementalFile;
use super::{Aof, AofFailure};

impl Aof {
    /// Waits until everything that was appended is on disk, or the AOF fails.
    ///
    /// A rewrite may be committed meanwhile, so this covers each file that a manifest may list. A file that
    /// starts later has all of the data in its base.
    pub async fn flush(&self) -> Result<(), AofFailure> {
        let get_target = |file: &mut IncrementalFile| (Arc::downgrade(&file.segment), file.end.file_offset);
        let targets = Vec::from_iter(self.state.lock().iter_files_mut().map(get_target));
        let is_behind = |file: &mut IncrementalFile| {
            let target = targets.iter().find(|target| target.0.as_ptr() == Arc::as_ptr(&file.segment));
            file.is_required && target.is_some_and(|target| file.synced.file_offset < target.1)
        };
        self.sync_now();
        let mut failure = None;
        self.wait_until(|aof| {
            let state = &mut *aof.state.lock();
            failure = match &state.current {
                _ if !state.is_enabled => None,
                Some(current) => current.failure.clone(),
                None => state.rewrites.failure.clone().map(AofFailure::Sync),
            };
            !state.is_enabled
                || failure.is_some()
                || state.current.is_some() && !state.iter_files_mut().any(is_behind)
        })
        .await;
        failure.map_or(Ok(()), Err)
    }

    /// Waits until every write that was acknowledged is on disk, which needs no free space.
    pub async fn sync_acknowledged(&self) -> Result<(), AofFailure> {
        let Err(cause) = self.flush().await else { return Ok(()) };
        // Bytes that a failed write did not store were never acknowledged.
        let written_offset = self.written_offset();
        let mut result = Ok(());
        self.wait_until(|aof| {
            let state = aof.state.lock();
            if state.current.is_none() || matches!(state.get_failure(), Some(AofFailure::Sync(_))) {
                result = Err(cause.clone());
            }
            result.is_err() || aof.synced_offset() >= written_offset
        })
        .await;
        result
    }

    /// Fails if acknowledged writes might not be on disk. Otherwise nothing more is appended.
    pub async fn close(&self) -> Result<(), AofFailure> {
        if let Err(cause) = self.flush().await {
            let is_write_failure = matches!(self.state.lock().get_failure(), Some(AofFailure::Write(_)));
            return if is_write_failure { self.sync_acknowledged().await } else { Err(cause) };
        }
        self.state.lock().is_closed = true;
        if self.flush().await.is_ok() {
            self.state
                .lock()
                .iter_files_mut()
                .for_each(|file| file.append_annotation(Annotation::Closed, None));
            let _ = self.flush().await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::{Pin, pin};
    use std::task::{Context, Waker};

    use kvd_config::Settings;

    use super::*;
    use crate::aof::directory::AofDirectory;
    use crate::aof::stream_reader::{OffsetIndex, OffsetPair, Segment};
    use crate::aof::{AofState, StreamBytes};

    #[test]
    fn flush_waits_across_a_rewrite() {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings { dir: dir.path().into(), ..Settings::default() };
        let directory = Arc::new(AofDirectory::open(&settings).unwrap());
        let aof = Aof::new(Arc::default());
        let create_file = |name: &str| {
            let segment = Segment::new(
                AofDirectory::create_file(&dir.path().join(name)).unwrap(),
                name.into(),
                OffsetIndex::default(),
            );
            let mut file = IncrementalFile::new(
                segment,
                directory.clone(),
                OffsetPair { file_offset: 0, stream_offset: 0 },
            );
            file.is_required = true;
            Some(file)
        };
        let mark_synced =
            |file: &mut Option<IncrementalFile>| file.iter_mut().for_each(|file| file.synced = file.end);
        let is_done_after = |flush: Pin<&mut dyn Future<Output = _>>, change: &dyn Fn(&mut AofState)| {
            change(&mut aof.state.lock());
            aof.publish_state(&mut aof.state.lock());
            flush.poll(&mut Context::from_waker(Waker::noop())).is_ready()
        };
        *aof.state.lock() = AofState {
            is_enabled: true,
            current: create_file("a"),
            next: create_file("b"),
            ..AofState::default()
        };
        aof.append([StreamBytes::Copied(b"units")], false);
        aof.write_appended();
        let mut flush = pin!(aof.flush());
        assert!(!is_done_after(flush.as_mut(), &|_| {}));
        assert!(!is_done_after(flush.as_mut(), &|state| mark_synced(&mut state.current)));
        assert!(!is_done_after(flush.as_mut(), &|state| state.current = state.next.take()));
        assert!(is_done_after(flush, &|state| mark_synced(&mut state.current)));

        aof.append([StreamBytes::Copied(b"units")], false);
        aof.write_appended();
        let mut flush = pin!(aof.flush());
        assert!(!is_done_after(flush.as_mut(), &|_| {}));
        assert!(!is_done_after(flush.as_mut(), &|state| state.current = None));
        assert!(is_done_after(flush, &|state| state.current = create_file("c")));
    }
}
