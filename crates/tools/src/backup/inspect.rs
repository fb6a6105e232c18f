//! `--list` and `--verify`.

use futures_util::{StreamExt, stream};
use indicatif::DecimalBytes;
use serde_json::json;

use super::catalog::{Backup, Catalog, format_time};
use super::repository::{MAX_CONCURRENT_REQUESTS, Repository};
use super::task::Progress;
use super::verify::verify_part;
use crate::Error;
use crate::admin::Output;

pub(super) fn describe_backup(backup: &Backup) -> serde_json::Value {
    json!({
        "id": backup.id,
        "start": format_time(backup.start_micros),
        "end": format_time(backup.end_micros),
        "keys": backup.count_keys(),
        "size_bytes": backup.count_bytes(),
        "servers": Vec::from_iter(backup.parts.iter().map(|part| &part.server)),
    })
}

/// Reads every file, and moves the backups that fail to `damaged`. Returns the problems of the segments.
async fn verify_files(repository: &Repository, catalog: &mut Catalog) -> Vec<String> {
    let progress = &Progress::default();
    let total_bytes = catalog.backups.iter().map(Backup::count_bytes).sum();
    let verify_backups = async {
        for backup in &catalog.backups {
            for part in &backup.parts {
                if let Err(error) = verify_part(repository, &backup.id, part, progress).await {
                    catalog.damaged.insert(backup.id.clone(), error.to_string());
                }
            }
        }
    };
    progress.report_during("verifying the backups", Some(total_bytes), verify_backups).await;
    catalog.backups.retain(|backup| !catalog.damaged.contains_key(&backup.id));

    let progress = &Progress::default();
    let checks = stream::iter(std::mem::take(&mut catalog.archive).segments).map(async |segment| {
        let result =
            repository.read_segment(&segment).await.map(|contents| progress.add_bytes(contents.len()));
        result.map(|()| segment)
    });
    let checks = checks.buffer_unordered(MAX_CONCURRENT_REQUESTS).collect::<Vec<_>>();
    let (mut segments, mut problems) = (Vec::new(), Vec::new());
    for result in progress.report_during("verifying the archive", None, checks).await {
        match result {
            Ok(segment) => segments.push(segment),
            Err(error) => problems.push(error.to_string()),
        }
    }
    catalog.archive = super::catalog::Archive::new(segments);
    problems
}

/// Returns the exit code.
pub(super) async fn list_backups(
    repository: &Repository,
    should_verify: bool,
    output: Output,
) -> Result<u8, Error> {
    let mut catalog = repository.read_catalog().await?;
    if catalog.backups.is_empty() && catalog.damaged.is_empty() {
        return Err(repository.build_no_backup_error().await);
    }
    let mut problems = if should_verify { verify_files(repository, &mut catalog).await } else { Vec::new() };
    problems.extend(
        catalog.damaged.iter().map(|(id, problem)| format!("the backup {id} is unusable: {problem}")),
    );
    if let Some(backup) = catalog.find_latest().filter(|backup| catalog.archive.has_writes_after(backup)) {
        let end = format_time(catalog.archive.find_end_micros(backup));
        problems.push(format!("the archive has a gap after {end}, and no later backup. Take one"));
    }
    let windows = Vec::from_iter(
        catalog.list_windows().iter().map(|window| [window.start_micros, window.end_micros].map(format_time)),
    );
    output.print_json(json!({
        "name": repository.get_name(),
        "backups": Vec::from_iter(catalog.backups.iter().map(describe_backup)),
        "incomplete": Vec::from_iter(catalog.incomplete.keys()),
        "windows": Vec::from_iter(windows.iter().map(|[start, end]| json!({ "start": start, "end": end }))),
        "segments": catalog.archive.segments.len(),
        "problems": problems,
    }));
    output.print_text(format_args!("{:<25}  {:>10}  {:>10}  FROM", "BACKUP", "KEYS", "SIZE"));
    for backup in &catalog.backups {
        let source = match &backup.parts[..] {
            [part] => part.server.clone(),
            parts => format!("{} snapshots", parts.len()),
        };
        let size = DecimalBytes(backup.count_bytes()).to_string();
        output.print_text(format_args!("{}  {:>10}  {size:>10}  {source}", backup.id, backup.count_keys()));
    }
    for id in catalog.incomplete.keys() {
        output.print_text(format_args!("{id}  incomplete: running or interrupted"));
    }
    if !catalog.archive.segments.is_empty() {
        output.print_text("");
        for (index, [start, end]) in windows.iter().enumerate() {
            if let Some([_, gap_start]) = index.checked_sub(1).map(|index| &windows[index]) {
                output.print_text(format_args!("Gap         {gap_start} to {start}"));
            }
            output.print_text(format_args!("Restorable  {start} to {end}"));
        }
    }
    problems.iter().for_each(|problem| output.print_text(format_args!("Problem: {problem}")));
    if should_verify && problems.is_empty() {
        let (backup_count, segment_count) = (catalog.backups.len(), catalog.archive.segments.len());
        output.print_text(format_args!("Verified {backup_count} backups and {segment_count} segments."));
    }
    Ok(u8::from(!problems.is_empty()))
}
