//! Trimming, and the options that XTRIM shares with XADD.

use kvd_resp::Args;
use kvd_storage::types::stream::Retention;
use kvd_storage::types::{EncodingLimits, Stream};

use super::deletion::{ReferencePolicy, RemovedReferences};
use super::ids;
use crate::parse::{self, to_keyword};
use crate::{Change, Context, Db, Error, Result, err};

/// Without LIMIT, an approximate trim removes at most the entries of this many full nodes.
const DEFAULT_LIMIT_NODES: usize = 100;

#[derive(Default)]
pub struct TrimOptions {
    strategy: Option<Retention>,
    is_approximate: bool,
    limit: Option<usize>,
    policy: Option<ReferencePolicy>,
}

impl TrimOptions {
    /// Consumes the option at the front of `remaining_args` if it is a trim option, and returns whether it
    /// was.
    #[inline]
    pub fn parse_option(&mut self, remaining_args: &mut Args) -> Result<bool> {
        let Some(name @ [b'A'..=b'z', ..]) = remaining_args.get(0) else { return Ok(false) };
        let name = to_keyword(name);
        let mut lookahead_args = remaining_args.skip(1);
        match &*name {
            _ if self.policy.is_none()
                && let Some(policy) = ReferencePolicy::from_keyword(&name) =>
            {
                self.policy = Some(policy)
            }
            _ if lookahead_args.is_empty() => return Ok(false),
            b"limit" => {
                self.limit =
                    Some(parse_non_negative(parse::take_option_value(&mut lookahead_args)?, "LIMIT")?)
            }
            b"maxlen" | b"minid" => {
                if self.strategy.is_some() {
                    return Err(err!(
                        "syntax error, MAXLEN and MINID options at the same time are not compatible"
                    ));
                }
                if lookahead_args.len() > 1 && matches!(&lookahead_args[0], b"~" | b"=") {
                    self.is_approximate = parse::take_option_value(&mut lookahead_args)? == b"~";
                }
                let threshold = parse::take_option_value(&mut lookahead_args)?;
                self.strategy = Some(match &*name {
                    b"maxlen" => Retention::MaxLen(parse_non_negative(threshold, "MAXLEN")?),
                    _ => Retention::MinId(ids::parse_exact(threshold)?),
                });
            }
            _ => return Ok(false),
        }
        *remaining_args = lookahead_args;
        Ok(true)
    }

    /// Validates the combination of options. `needs_strategy` is set for XTRIM.
    #[inline]
    pub fn finish(self, cx: &Context, needs_strategy: bool) -> Result<Option<Trim>> {
        if self.strategy.is_none() && self.limit.is_some_and(|limit| limit > 0) {
            return Err(err!("syntax error, LIMIT cannot be used without specifying a trimming strategy"));
        }
        if self.strategy.is_none() && needs_strategy {
            return Err(err!("syntax error, XTRIM must be called with a trimming strategy"));
        }
        // Redis replicates an approximate trim as an exact one, but leaves its LIMIT in.
        if self.limit.is_some() && !self.is_approximate && !cx.is_from_stream() {
            return Err(err!("syntax error, LIMIT cannot be used without the special ~ option"));
        }
        let limit = self.is_approximate.then(|| match self.limit {
            Some(0) => usize::MAX,
            Some(limit) => limit,
            None => compute_default_trim_limit(&cx.db.encoding_limits),
        });
        Ok(self.strategy.map(|strategy| Trim { strategy, limit, policy: self.policy.unwrap_or_default() }))
    }
}

/// Returns how many entries an approximate trim without LIMIT may remove.
pub fn compute_default_trim_limit(limits: &EncodingLimits) -> usize {
    match limits.max_stream_node_entries {
        0 => DEFAULT_LIMIT_NODES * 100,
        node_entries => DEFAULT_LIMIT_NODES * node_entries.min(10_000),
    }
}

fn parse_non_negative(arg: &[u8], option: &str) -> Result<usize> {
    parse::parse_int(arg)?.try_into().map_err(|_| err!("The {option} argument must be >= 0."))
}

#[derive(Clone, Copy)]
pub struct Trim {
    strategy: Retention,
    /// The maximum number of entries to remove. `None` for an exact trim.
    limit: Option<usize>,
    policy: ReferencePolicy,
}

/// What a trim has removed.
#[derive(Default)]
pub struct TrimEffects {
    pub removed_count: usize,
    remaining_count: usize,
    /// ACKED has skipped an entry and removed a later one.
    has_gap: bool,
    references: RemovedReferences,
}

impl Trim {
    #[inline]
    pub fn apply(self, stream: &mut Stream) -> TrimEffects {
        let removed_count = match (self.policy, self.limit) {
            (ReferencePolicy::KeepReferences, Some(limit)) => {
                stream.log_mut().trim_nodes(self.strategy, limit)
            }
            (ReferencePolicy::KeepReferences, None) => stream.log_mut().trim(self.strategy),
            _ => return self.apply_to_each_entry(stream),
        };
        TrimEffects { removed_count, remaining_count: stream.log().len(), ..TrimEffects::default() }
    }

    fn apply_to_each_entry(self, stream: &mut Stream) -> TrimEffects {
        let retains_referenced = self.policy == ReferencePolicy::RequireAcknowledged;
        let ids =
            stream.trim_listing_ids(self.strategy, self.limit.unwrap_or(usize::MAX), retains_referenced);
        let mut references = RemovedReferences::default();
        if !retains_referenced {
            ids.iter().for_each(|&id| references.remove_from(stream, id));
        }
        let entry_log = stream.log();
        TrimEffects {
            removed_count: ids.len(),
            remaining_count: entry_log.len(),
            has_gap: !entry_log.is_empty() && ids.last().is_some_and(|&id| entry_log.first_id() < id),
            references,
        }
    }
}

impl TrimEffects {
    /// Returns the MAXLEN that has the same effects, if entries were removed and there is one.
    #[inline]
    pub fn to_max_len(&self) -> Option<usize> {
        (self.removed_count > 0 && !self.has_gap && self.references.is_empty())
            .then_some(self.remaining_count)
    }

    /// Replicates an exact trim, because a replica's node boundaries may differ.
    pub fn replicate(self, db: &mut Db, key: &[u8]) {
        let mut digit_buffer = itoa::Buffer::new();
        let len = digit_buffer.format(self.remaining_count).as_bytes();
        if self.has_gap {
            // XDEL would also change the stream's `max-deleted-entry-id`, so no older command is equivalent.
            db.replicate([b"XTRIM", key, b"MAXLEN", len, b"ACKED"]);
        } else if self.removed_count > 0 {
            db.replicate([b"XTRIM", key, b"MAXLEN", len]);
        }
        self.references.replicate(db, key);
    }
}

pub fn xtrim(cx: &mut Context, args: Args) -> Result {
    let key = args.get_required(1);
    let mut remaining_args = args.skip(2);
    let mut options = TrimOptions::default();
    while options.parse_option(&mut remaining_args)? {}
    let trim =
        if remaining_args.is_empty() { options.finish(cx, true)? } else { None }.ok_or(Error::SYNTAX)?;
    let outcome = cx.db.update(key, |stream: &mut Stream| {
        let effects = trim.apply(stream);
        let change = Change::with_count("xtrim", effects.removed_count);
        Ok((effects, change))
    })?;
    let effects = outcome.unwrap_or_default();
    cx.reply.write_count(effects.removed_count);
    effects.replicate(&mut cx.db, key);
    Ok(())
}
