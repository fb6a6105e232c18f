//! LCS.

mod subsequence;

use kvd_resp::{Args, Reply};
use kvd_storage::types::Str;

use crate::parse::{self, to_keyword};
use crate::{Command, Context, Error, KeyAccess, Result};
use subsequence::CommonRun;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("lcs", -3, lcs).keys(1, 2, 1, KeyAccess::READ)
        .doc("key1 key2 [LEN] [IDX] [MINMATCHLEN length] [WITHMATCHLEN]", "Finds the longest common subsequence of two strings."),
];

fn lcs(cx: &mut Context, args: Args) -> Result {
    let strings = cx.db.read_all::<Str>(args.slice(1..3));
    let strings = strings.map_err(|_| Error::new("ERR The specified keys must contain string values"))?;
    let [a, b] = [0, 1].map(|index| strings[index].map_or(&[][..], Str::bytes));

    let mut returns_len = false;
    let mut returns_indexes = false;
    let mut with_match_len = false;
    let mut min_match_len = 0;
    let mut options = args.skip(3);
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"len" => returns_len = true,
            b"idx" => returns_indexes = true,
            b"withmatchlen" => with_match_len = true,
            b"minmatchlen" => {
                min_match_len = parse::parse_int(parse::take_option_value(&mut options)?)?.max(0) as usize
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    if returns_len && returns_indexes {
        return Err(Error::new("ERR If you want both the length and indexes, please just use IDX."));
    }
    // Redis needs four bytes for each pair of positions. This algorithm needs less, but the same limit bounds
    // its running time.
    if (a.len() + 1).saturating_mul(b.len() + 1) > cx.settings.proto_max_bulk_len / 4 {
        return Err(Error::new(
            "ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len",
        ));
    }

    if returns_len {
        cx.reply.write_count(subsequence::compute_length(a, b));
    } else if returns_indexes {
        write_indexes(&mut cx.reply, &subsequence::find_matches(a, b), min_match_len, with_match_len);
    } else {
        let matches = subsequence::find_matches(a, b);
        let parts = matches.iter().rev().flat_map(|common_run| &a[common_run.starts[0]..][..common_run.len]);
        cx.reply.write_bulk(parts.copied().collect::<Vec<u8>>());
    }
    Ok(())
}

fn write_indexes(reply: &mut Reply, matches: &[CommonRun], min_match_len: usize, with_match_len: bool) {
    let reported_matches = matches.iter().filter(|common_run| common_run.len >= min_match_len);
    reply.begin_map(2);
    reply.write_bulk("matches");
    reply.begin_array(reported_matches.clone().count());
    for &CommonRun { starts, len } in reported_matches {
        reply.begin_array(2 + usize::from(with_match_len));
        for start in starts {
            reply.begin_array(2);
            reply.write_count(start);
            reply.write_count(start + len - 1);
        }
        if with_match_len {
            reply.write_count(len);
        }
    }
    reply.write_bulk("len");
    reply.write_count(matches.iter().map(|common_run| common_run.len).sum());
}
