//! Geospatial indexes: sorted sets whose scores are geohashes.

mod area;
mod cell;
mod polygon;
mod search;

use kvd_resp::{Args, FloatText, Reply};
use kvd_storage::types::SortedSet;

use super::sorted_sets::AddOptions;
use crate::parse::to_keyword;
use crate::{Command, Context, Error, KeyAccess, Result};
use cell::Point;
use search::{SearchSyntax, find_destination_positions, run_search};

/// Builds the syntax line of a search command from its own prefix and suffix and the shared options.
macro_rules! syntax {
    (search $start:literal $end:literal) => {
        concat!(
            $start,
            " [FROMMEMBER member | FROMLONLAT longitude latitude]",
            " <BYRADIUS radius <M | KM | FT | MI> | BYBOX width height <M | KM | FT | MI>",
            " | BYPOLYGON numvertices longitude latitude [longitude latitude ...]>",
            " [ASC | DESC] [COUNT count [ANY]] ",
            $end
        )
    };
    (radius $start:literal $($end:literal)?) => {
        concat!(
            $start,
            " radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]",
            $(" ", $end)?
        )
    };
}

fn georadius<const BY_MEMBER: bool, const MAY_STORE: bool>(cx: &mut Context, args: Args) -> Result {
    run_search(cx, args, SearchSyntax::Radius { by_member: BY_MEMBER, may_store: MAY_STORE })
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("geoadd", -5, geoadd).deny_oom().prefetch_last_arg().key(1, KeyAccess::UPDATE).doc(
        "key [NX | XX] [CH] longitude latitude member [longitude latitude member ...]",
        "Adds members with coordinates, or updates their coordinates.",
    ),
    Command::read("geopos", -2, geopos).prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key [member [member ...]]", "Returns the coordinates of members."),
    Command::read("geohash", -2, geohash).prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key [member [member ...]]", "Returns the geohashes of members."),
    Command::read("geodist", -4, geodist).prefetch_last_arg().key(1, KeyAccess::READ)
        .doc("key member1 member2 [M | KM | FT | MI]", "Returns the distance between two members."),
    Command::read("geosearch", -7, |cx, args| run_search(cx, args, SearchSyntax::Search))
        .key(1, KeyAccess::READ)
        .doc(syntax!(search "key" "[WITHCOORD] [WITHDIST] [WITHHASH]"), "Finds the members in a circle, box or polygon."),
    Command::write("geosearchstore", -8, |cx, args| run_search(cx, args, SearchSyntax::SearchStore))
        .deny_oom().key(1, KeyAccess::OVERWRITE).key(2, KeyAccess::READ)
        .doc(syntax!(search "destination source" "[STOREDIST]"), "Stores the members in a circle, box or polygon."),
    Command::write("georadius", -6, georadius::<false, true>)
        .deny_oom().key(1, KeyAccess::READ).dynamic_keys(find_destination_positions::<6>, KeyAccess::OVERWRITE)
        .doc(syntax!(radius "key longitude latitude" "[STORE key | STOREDIST key]"), "Finds or stores the members within a radius of a point."),
    Command::read("georadius_ro", -6, georadius::<false, false>)
        .key(1, KeyAccess::READ)
        .doc(syntax!(radius "key longitude latitude"), "Finds the members within a radius of a point."),
    Command::write("georadiusbymember", -5, georadius::<true, true>)
        .deny_oom().key(1, KeyAccess::READ).dynamic_keys(find_destination_positions::<5>, KeyAccess::OVERWRITE)
        .doc(syntax!(radius "key member" "[STORE key | STOREDIST key]"), "Finds or stores the members within a radius of a member."),
    Command::read("georadiusbymember_ro", -5, georadius::<true, false>)
        .key(1, KeyAccess::READ)
        .doc(syntax!(radius "key member"), "Finds the members within a radius of a member."),
];

/// Returns the number of meters per unit.
fn parse_unit(arg: &[u8]) -> Result<f64> {
    match &*to_keyword(arg) {
        b"m" => Ok(1.0),
        b"km" => Ok(1000.0),
        b"ft" => Ok(0.3048),
        b"mi" => Ok(1609.34),
        _ => Err(Error::new("ERR unsupported unit provided. please use M, KM, FT, MI")),
    }
}

fn find_point(set: Option<&SortedSet>, member: &[u8]) -> Option<Point> {
    set?.get_score(member).map(Point::from_score)
}

fn write_point(reply: &mut Reply, point: Point) {
    reply.begin_array(2);
    reply.write_double(point.longitude);
    reply.write_double(point.latitude);
}

/// Writes `distance` with four decimals. No distance on Earth has more than eight integer digits, even in
/// feet.
fn write_distance(reply: &mut Reply, distance: f64) {
    let mut scaled_distance = (distance * 1e4).round_ties_even() as u64;
    let mut text = *b"00000000.0000";
    for digit in text.iter_mut().rev().filter(|byte| **byte != b'.') {
        *digit = b'0' + (scaled_distance % 10) as u8;
        scaled_distance /= 10;
    }
    let padding = text.iter().take(7).take_while(|&&digit| digit == b'0').count();
    reply.write_bulk(&text[padding..]);
}

fn geoadd(cx: &mut Context, args: Args) -> Result {
    let mut options = AddOptions::default();
    let mut remaining_args = args.skip(2);
    while let Some(arg) = remaining_args.get(0) {
        match &*to_keyword(arg) {
            b"nx" => options.only_new = true,
            b"xx" => options.only_existing = true,
            b"ch" => options.counts_changed = true,
            _ => break,
        }
        remaining_args.pop_front();
    }
    if remaining_args.is_empty()
        || !remaining_args.len().is_multiple_of(3)
        || options.only_new && options.only_existing
    {
        return Err(Error::SYNTAX);
    }
    let parse_element = |index: usize| {
        Ok((
            remaining_args.get_required(index + 2),
            Point::parse(&remaining_args[index], &remaining_args[index + 1])?.to_score(),
        ))
    };
    let elements: Vec<_> = (0..remaining_args.len()).step_by(3).map(parse_element).collect::<Result<_>>()?;
    if options.apply(cx, &args[1], elements.iter().copied())? && cx.db.is_replicating() {
        let leading_args =
            [&b"zadd"[..]].into_iter().chain(args.slice(1..args.len() - remaining_args.len()).iter());
        let scores: Vec<_> = elements.iter().map(|&(_, score)| FloatText::new(score)).collect();
        cx.db.replicate(
            leading_args
                .chain(scores.iter().zip(&elements).flat_map(|(score, (member, _))| [&**score, member])),
        );
    }
    Ok(())
}

/// Writes an array with one item for each member that the request names.
fn write_member_points(
    cx: &mut Context,
    args: Args,
    write_found: fn(&mut Reply, Point),
    write_missing: fn(&mut Reply),
) -> Result {
    let set = cx.db.read(&args[1])?;
    cx.reply.begin_array(args.len() - 2);
    for member in args.skip(2).iter() {
        match find_point(set, member) {
            Some(point) => write_found(&mut cx.reply, point),
            None => write_missing(&mut cx.reply),
        }
    }
    Ok(())
}

fn geopos(cx: &mut Context, args: Args) -> Result {
    write_member_points(cx, args, write_point, Reply::write_null_array)
}

fn geohash(cx: &mut Context, args: Args) -> Result {
    write_member_points(cx, args, |reply, point| reply.write_bulk(point.to_geohash()), Reply::write_null)
}

fn geodist(cx: &mut Context, args: Args) -> Result {
    let unit = match args.len() {
        4 => 1.0,
        5 => parse_unit(&args[4])?,
        _ => return Err(Error::SYNTAX),
    };
    let set = cx.db.read(&args[1])?;
    match find_point(set, &args[2]).zip(find_point(set, &args[3])) {
        Some((from, to)) => write_distance(&mut cx.reply, area::compute_distance(from, to) / unit),
        None => cx.reply.write_null(),
    }
    Ok(())
}
