//! Compares the values of a sample of keys between a fenced source and the target.

use std::collections::BTreeMap;

use kvd_engine::compute_value_digest;
use kvd_resp::Value;
use kvd_storage::rdb::ValueOptions;
use kvd_storage::rdb::payload::Payload;
use kvd_storage::types::Str;
use kvd_storage::{Entry, Kind};
use ref_cast::RefCast;

use super::error::ImportError;
use super::router::Router;
use super::target::TargetWriter;
use crate::Error;
use crate::session::Session;

/// Larger values would prolong the write outage.
const MAX_VALUE_BYTES: i64 = 64 * 1024;
/// The source has resumed expiry, so fields that expire within this time are not compared.
const EXPIRY_MARGIN_MS: u64 = 3_600_000;
/// A HyperLogLog has several encodings of the same registers.
const HYPERLOGLOG_SIGNATURE: &[u8] = b"HYLL";

/// Returns the number of values that were compared. It changes the databases that `writer` has selected.
pub(super) async fn verify_values(
    source: &mut Session,
    router: &Router,
    writer: &mut TargetWriter,
) -> Result<u64, Error> {
    let mut key_groups: BTreeMap<_, Vec<&[u8]>> = BTreeMap::new();
    for key in router.collect_sample() {
        let batch_index = router.outbox.get_batch_index(&key.name);
        key_groups.entry((batch_index, key.source_db, key.target_db)).or_default().push(&key.name);
    }
    let options = ValueOptions {
        drop_expired_at: Some(kvd_net::unix_millis() + EXPIRY_MARGIN_MS),
        ..Default::default()
    };
    let mut verified_count = 0;
    for ((batch_index, source_db, target_db), mut keys) in key_groups {
        let target = &mut writer.sessions[batch_index];
        source.call(&["SELECT", &source_db.to_string()]).await?;
        target.call(&["SELECT", &target_db.to_string()]).await?;
        let mut sizes =
            target.pipeline(keys.iter().map(|key| [b"MEMORY", &b"USAGE"[..], key])).await?.into_iter();
        keys.retain(|_| sizes.next().and_then(|size| size.as_i64()) <= Some(MAX_VALUE_BYTES));
        let build_requests = || keys.iter().map(|&key| [&b"DUMP"[..], key]);
        let source_replies = source.pipeline(build_requests()).await?;
        let target_replies = target.pipeline(build_requests()).await?;
        for (key, replies) in keys.iter().zip(source_replies.iter().zip(&target_replies)) {
            match replies {
                // It was deleted, which the key count verifies, or it has expired since.
                (Value::Null, _) => {}
                (Value::Bulk(expected), Value::Bulk(actual))
                    if are_values_equal(expected, actual, options) =>
                {
                    verified_count += 1;
                }
                (Value::Error(_), _) => return Err(source.build_reply_error("DUMP", replies.0)),
                (_, Value::Error(_)) => return Err(target.build_reply_error("DUMP", replies.1)),
                _ => return Err(ImportError::ValueMismatch(key.to_vec()).into()),
            }
        }
    }
    Ok(verified_count)
}

fn are_values_equal(expected_payload: &[u8], actual_payload: &[u8], options: ValueOptions) -> bool {
    let compute_digest = |payload| {
        let entry = Payload::verify(payload)?.decode_value(b"", options, usize::MAX).ok()?;
        let is_hyperloglog = |entry: &Entry| {
            entry.kind() == Kind::String && Str::ref_cast(entry).bytes().starts_with(HYPERLOGLOG_SIGNATURE)
        };
        Some(entry.filter(|entry| !is_hyperloglog(entry)).as_ref().map(compute_value_digest))
    };
    compute_digest(expected_payload).is_some_and(|digest| Some(digest) == compute_digest(actual_payload))
}
