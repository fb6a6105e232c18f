//! Commands on individual members of a sorted set.

use kvd_resp::Args;
use kvd_storage::types::SortedSet;

use crate::parse::{self, to_keyword};
use crate::{Change, Context, Error, Result};

/// The options of ZADD.
#[derive(Default, Clone, Copy)]
pub struct AddOptions {
    /// NX.
    pub only_new: bool,
    /// XX.
    pub only_existing: bool,
    /// GT.
    pub only_greater: bool,
    /// LT.
    pub only_less: bool,
    /// CH.
    pub counts_changed: bool,
    /// INCR.
    pub is_increment: bool,
}

impl AddOptions {
    /// Removes the options from the front of `remaining_args`.
    #[inline]
    fn parse(mut self, remaining_args: &mut Args) -> Result<Self> {
        // Most requests have no option, and a score rarely starts with a letter.
        while let Some(arg) =
            remaining_args.get(0).filter(|arg| arg.first().is_some_and(u8::is_ascii_alphabetic))
        {
            *match &*to_keyword(arg) {
                b"nx" => &mut self.only_new,
                b"xx" => &mut self.only_existing,
                b"gt" => &mut self.only_greater,
                b"lt" => &mut self.only_less,
                b"ch" => &mut self.counts_changed,
                b"incr" => &mut self.is_increment,
                _ => break,
            } = true;
            remaining_args.pop_front();
        }
        if remaining_args.is_empty() || !remaining_args.len().is_multiple_of(2) {
            Err(Error::SYNTAX)
        } else if self.only_new && self.only_existing {
            Err(Error::new("ERR XX and NX options at the same time are not compatible"))
        } else if u8::from(self.only_new) + u8::from(self.only_greater) + u8::from(self.only_less) > 1 {
            Err(Error::new("ERR GT, LT, and/or NX options at the same time are not compatible"))
        } else if self.is_increment && remaining_args.len() > 2 {
            Err(Error::new("ERR INCR option supports a single increment-element pair"))
        } else {
            Ok(self)
        }
    }

    /// Returns the member's new score, or `None` if the options exclude the update.
    #[inline]
    pub fn compute_new_score(self, old_score: Option<f64>, score: f64) -> Result<Option<f64>> {
        let Some(old_score) = old_score else { return Ok((!self.only_existing).then_some(score)) };
        match if self.is_increment { old_score + score } else { score } {
            _ if self.only_new => Ok(None),
            new_score if new_score.is_nan() => Err(Error::new("ERR resulting score is not a number (NaN)")),
            new_score
                if self.only_greater && new_score <= old_score
                    || self.only_less && new_score >= old_score =>
            {
                Ok(None)
            }
            new_score => Ok(Some(new_score)),
        }
    }

    /// Adds `elements`, writes the reply and returns whether the set changed. With `is_increment` there is
    /// one element.
    #[inline]
    pub(crate) fn apply<'a>(
        self,
        cx: &mut Context,
        key: &[u8],
        elements: impl Iterator<Item = (&'a [u8], f64)>,
    ) -> Result<bool> {
        let encoding_limits = cx.db.encoding_limits;
        let mut added_count = 0;
        let mut changed_count = 0;
        let mut last_score = None;
        cx.db.upsert(key, |set: &mut SortedSet| {
            for (member, score) in elements {
                let (old_score, new_score) = set
                    .update(member, &encoding_limits, |old_score| self.compute_new_score(old_score, score))?;
                added_count += usize::from(new_score.is_some() && old_score.is_none());
                changed_count += usize::from(new_score.is_some() && new_score != old_score);
                last_score = new_score;
            }
            Ok(((), Change::with_count(if self.is_increment { "zincr" } else { "zadd" }, changed_count)))
        })?;
        if self.is_increment {
            write_score(&mut cx.reply, last_score);
        } else {
            cx.reply.write_count(if self.counts_changed { changed_count } else { added_count });
        }
        Ok(changed_count > 0)
    }
}

#[inline]
fn write_score(reply: &mut kvd_resp::Reply, score: Option<f64>) {
    match score {
        Some(score) => reply.write_double(score),
        None => reply.write_null(),
    }
}

fn add_members(cx: &mut Context, args: Args, options: AddOptions) -> Result {
    let mut remaining_args = args.skip(2);
    let options = options.parse(&mut remaining_args)?;
    let first_element = (remaining_args.get_required(1), parse::parse_float(&remaining_args[0])?);
    let mut other_elements = Vec::with_capacity(remaining_args.len() / 2 - 1);
    for (score, member) in remaining_args.skip(2).iter_pairs() {
        other_elements.push((member, parse::parse_float(score)?));
    }
    options.apply(cx, &args[1], std::iter::once(first_element).chain(other_elements)).map(drop)
}

pub fn zadd(cx: &mut Context, args: Args) -> Result {
    add_members(cx, args, AddOptions::default())
}

pub fn zincrby(cx: &mut Context, args: Args) -> Result {
    add_members(cx, args, AddOptions { is_increment: true, ..AddOptions::default() })
}

pub fn zrem(cx: &mut Context, args: Args) -> Result {
    let removed_count = cx.db.update(&args[1], |set: &mut SortedSet| {
        let removed_count = args.skip(2).iter().filter(|member| set.remove(member)).count();
        Ok((removed_count, Change::with_count("zrem", removed_count)))
    })?;
    cx.reply.write_count(removed_count.unwrap_or(0));
    Ok(())
}

pub fn zcard(cx: &mut Context, args: Args) -> Result {
    cx.reply.write_count(cx.db.read(&args[1])?.map_or(0, SortedSet::len));
    Ok(())
}

pub fn zscore(cx: &mut Context, args: Args) -> Result {
    let set = cx.db.read::<SortedSet>(&args[1])?;
    write_score(&mut cx.reply, set.and_then(|set| set.get_score(&args[2])));
    Ok(())
}

pub fn zmscore(cx: &mut Context, args: Args) -> Result {
    let set = cx.db.read::<SortedSet>(&args[1])?;
    cx.reply.begin_array(args.len() - 2);
    for member in args.skip(2).iter() {
        write_score(&mut cx.reply, set.and_then(|set| set.get_score(member)));
    }
    Ok(())
}

pub fn zrank<const REVERSE: bool>(cx: &mut Context, args: Args) -> Result {
    let with_score = match args.len() {
        3 => false,
        4 if args[3].eq_ignore_ascii_case(b"withscore") => true,
        4 => return Err(Error::SYNTAX),
        _ => return Err(Error::wrong_arity(if REVERSE { "zrevrank" } else { "zrank" })),
    };
    let rank_and_score = cx.db.read::<SortedSet>(&args[1])?.and_then(|set| {
        let (rank, score) = set.get_rank(&args[2])?;
        Some((if REVERSE { set.len() - 1 - rank } else { rank }, score))
    });
    match rank_and_score {
        Some((rank, score)) if with_score => {
            cx.reply.begin_array(2);
            cx.reply.write_count(rank);
            cx.reply.write_double(score);
        }
        Some((rank, _)) => cx.reply.write_count(rank),
        None if with_score => cx.reply.write_null_array(),
        None => cx.reply.write_null(),
    }
    Ok(())
}
