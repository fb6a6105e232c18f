//! Decides what `--keep` and `--keep-for` delete. It does no I/O.

use std::num::NonZeroUsize;
use std::time::Duration;

use super::catalog::{Backup, Catalog, Segment};

/// A backup without a manifest may still be running until it has been unchanged for this long.
const INCOMPLETE_TIMEOUT: Duration = Duration::from_hours(24);

// A doc comment here would appear in --help.
#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Retention")]
pub(crate) struct RetentionPolicy {
    /// After a backup, delete all but the newest N, and the archive before those
    #[arg(long, value_name = "N", conflicts_with_all = ["list", "verify"])]
    keep: Option<NonZeroUsize>,
    /// Likewise, but keep what restores any time in this period, such as 7d. With --keep, both are kept
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, conflicts_with_all = ["list", "verify"])]
    keep_for: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Expired<'a> {
    pub backups: &'a [Backup],
    pub incomplete_ids: Vec<&'a str>,
    pub segments: Vec<&'a Segment>,
}

impl RetentionPolicy {
    /// `verified` is the backup that was just taken. It stays even if a clock has been set back.
    pub fn select_expired<'a>(&self, catalog: &'a Catalog, verified: &Backup) -> Expired<'a> {
        let subtract = |duration: Duration| {
            verified.end_micros.saturating_sub(duration.as_micros().try_into().unwrap_or(u64::MAX))
        };
        let incomplete = catalog.incomplete.iter().filter(|(_, time)| **time < subtract(INCOMPLETE_TIMEOUT));
        let incomplete_ids = incomplete.map(|(id, _)| id.as_str()).collect();
        let backups = &catalog.backups;
        let index_by_count = self.keep.map(|count| backups.len().saturating_sub(count.get()));
        // The start of the period needs the last backup before it.
        let index_by_age = self.keep_for.map(|period| {
            backups.partition_point(|backup| backup.end_micros <= subtract(period)).saturating_sub(1)
        });
        let verified_index = backups.iter().position(|backup| backup.id == verified.id);
        let (Some(index), Some(verified_index)) =
            (index_by_count.into_iter().chain(index_by_age).min(), verified_index)
        else {
            return Expired { incomplete_ids, ..Expired::default() };
        };
        let (expired_backups, kept_backups) = backups.split_at(index.min(verified_index));

        let archive = &catalog.archive;
        let mut is_needed = vec![false; archive.segments.len()];
        for part in kept_backups.iter().flat_map(|backup| &backup.parts) {
            for index in archive.iter_chain(&part.position) {
                if std::mem::replace(&mut is_needed[index], true) {
                    break;
                }
            }
        }
        let start_micros = kept_backups.iter().map(|backup| backup.start_micros).min().unwrap_or(0);
        let segments = archive.segments.iter().zip(is_needed);
        let segments =
            segments.filter(|(segment, is_needed)| !is_needed && segment.end_micros < start_micros);
        Expired {
            backups: expired_backups,
            incomplete_ids,
            segments: segments.map(|(segment, _)| segment).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::catalog::Archive;
    use crate::backup::catalog::tests::{create_backup, create_segment};

    #[test]
    fn kept_backups_keep_their_chains_and_the_start_of_the_period() {
        let segments = (1..5).map(|index| create_segment(('a', index * 10), ('a', index * 10 + 10)));
        let catalog = Catalog {
            backups: [12, 25, 33, 45].map(|offset| create_backup('a', offset)).into(),
            archive: Archive::new(segments.collect()),
            ..Catalog::default()
        };
        for (keep, keep_for, verified_index, expected) in [
            (0, None, 3, (0, 0)),
            (1, None, 3, (3, 3)),
            (9, None, 3, (0, 0)),
            (0, Some(0), 3, (3, 3)),
            (0, Some(15), 3, (1, 1)),
            (1, Some(15), 3, (1, 1)),
            (4, Some(15), 3, (0, 0)),
            (1, None, 1, (1, 1)),
        ] {
            let policy = RetentionPolicy {
                keep: NonZeroUsize::new(keep),
                keep_for: keep_for.map(Duration::from_micros),
            };
            let expired = policy.select_expired(&catalog, &catalog.backups[verified_index]);
            assert_eq!((expired.backups.len(), expired.segments.len()), expected, "{keep} {keep_for:?}");
        }
    }
}
