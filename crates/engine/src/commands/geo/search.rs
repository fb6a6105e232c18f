//! GEOSEARCH and the older GEORADIUS commands.

use kvd_resp::{Args, Reply, parse_f64};
use kvd_storage::types::SortedSet;

use super::area::{DistancePrefilter, SearchArea, Shape};
use super::cell::{Cell, Point};
use super::polygon::Polygon;
use super::{find_point, parse_unit, write_distance, write_point};
use crate::commands::sorted_sets::store_result;
use crate::parse::{self, to_keyword};
use crate::{Context, Error, Result, err};

#[derive(Clone, Copy, PartialEq)]
pub enum SearchSyntax {
    Search,
    SearchStore,
    Radius { by_member: bool, may_store: bool },
}

#[derive(Clone, Copy)]
enum Center {
    Point(Point),
    /// `None` if the key does not exist.
    Member(Option<Point>),
}

#[derive(Clone, Copy, PartialEq)]
enum SortOrder {
    NearestFirst,
    FarthestFirst,
}

#[derive(Default)]
struct SearchQuery<'a> {
    center: Option<Center>,
    shape: Option<Shape>,
    /// The scale of the unit in which the request gave the shape.
    meters_per_unit: f64,
    order: Option<SortOrder>,
    max_matches: Option<usize>,
    /// ANY: stop after the first `max_matches` matches.
    accepts_any: bool,
    with_distance: bool,
    with_hash: bool,
    with_point: bool,
    destination: Option<&'a [u8]>,
    stores_distance: bool,
}

struct SearchMatch<'a> {
    member: &'a [u8],
    score: f64,
    meters: f64,
}

/// Removes and returns the first `N` arguments.
fn take_args<'a, const N: usize>(remaining_args: &mut Args<'a>) -> Result<[&'a [u8]; N]> {
    let taken_args =
        (remaining_args.len() >= N).then(|| std::array::from_fn(|index| remaining_args.get_required(index)));
    *remaining_args = remaining_args.skip(N);
    taken_args.ok_or(Error::SYNTAX)
}

fn parse_length(arg: &[u8], name: &str) -> Result<f64> {
    parse_f64(arg).ok_or_else(|| err!("need numeric {name}"))
}

impl<'a> SearchQuery<'a> {
    fn set_point(&mut self, [longitude, latitude]: [&[u8]; 2]) -> Result {
        self.center = Some(Center::Point(Point::parse(longitude, latitude)?));
        Ok(())
    }

    fn set_member(&mut self, [member]: [&[u8]; 1], set: Option<&SortedSet>) -> Result {
        let unknown_member_error = Error::new("ERR could not decode requested zset member");
        self.center = Some(Center::Member(
            set.map(|_| find_point(set, member).ok_or(unknown_member_error)).transpose()?,
        ));
        Ok(())
    }

    fn set_circle(&mut self, [radius, unit]: [&[u8]; 2]) -> Result {
        let radius = parse_length(radius, "radius")?;
        if radius < 0.0 {
            return Err(Error::new("ERR radius cannot be negative"));
        }
        self.meters_per_unit = parse_unit(unit)?;
        self.shape = Some(Shape::Circle { radius: radius * self.meters_per_unit });
        Ok(())
    }

    fn set_box(&mut self, [width, height, unit]: [&[u8]; 3]) -> Result {
        let width = parse_length(width, "width")?;
        let height = parse_length(height, "height")?;
        if width < 0.0 || height < 0.0 {
            return Err(Error::new("ERR height or width cannot be negative"));
        }
        self.meters_per_unit = parse_unit(unit)?;
        self.shape =
            Some(Shape::Box { width: width * self.meters_per_unit, height: height * self.meters_per_unit });
        Ok(())
    }

    fn parse(args: Args<'a>, syntax: SearchSyntax, set: Option<&SortedSet>) -> Result<Self> {
        let mut query = Self::default();
        let mut remaining_args = args.skip(2);
        match syntax {
            SearchSyntax::Search => {}
            SearchSyntax::SearchStore => (query.destination, remaining_args) = (args.get(1), args.skip(3)),
            // If the key does not exist, Redis does not validate the radius.
            SearchSyntax::Radius { by_member: true, .. } if set.is_none() => {
                remaining_args = remaining_args.skip(3)
            }
            SearchSyntax::Radius { by_member, .. } => {
                if by_member {
                    query.set_member(take_args(&mut remaining_args)?, set)?
                } else {
                    query.set_point(take_args(&mut remaining_args)?)?
                }
                query.set_circle(take_args(&mut remaining_args)?)?;
            }
        }
        while let Some(option) = remaining_args.pop_front() {
            query.parse_option(&to_keyword(option), &mut remaining_args, syntax, set)?;
        }
        query.validate(syntax, &args[0])?;
        Ok(query)
    }

    fn parse_option(
        &mut self,
        option: &[u8],
        remaining_args: &mut Args<'a>,
        syntax: SearchSyntax,
        set: Option<&SortedSet>,
    ) -> Result {
        match (option, syntax) {
            (b"withdist", _) => self.with_distance = true,
            (b"withhash", _) => self.with_hash = true,
            (b"withcoord", _) => self.with_point = true,
            (b"any", _) => self.accepts_any = true,
            (b"asc", _) => self.order = Some(SortOrder::NearestFirst),
            (b"desc", _) => self.order = Some(SortOrder::FarthestFirst),
            (b"count", _) => match parse::parse_int(parse::take_option_value(remaining_args)?)? {
                ..1 => return Err(Error::new("ERR COUNT must be > 0")),
                count => self.max_matches = Some(count as usize),
            },
            (b"store" | b"storedist", SearchSyntax::Radius { may_store: true, .. }) => {
                self.destination = Some(parse::take_option_value(remaining_args)?);
                self.stores_distance = option == b"storedist";
            }
            (b"storedist", SearchSyntax::SearchStore) => self.stores_distance = true,
            (_, SearchSyntax::Radius { .. }) => return Err(Error::SYNTAX),
            (b"bypolygon", _)
                if remaining_args.len() >= 2
                    && (self.has_polygon() || self.center.is_none() && self.shape.is_none()) =>
            {
                let polygon = Polygon::parse(remaining_args)?;
                self.center = Some(Center::Point(polygon.compute_center()));
                self.shape = Some(Shape::Polygon(polygon));
                self.meters_per_unit = 1.0;
            }
            _ if self.has_polygon() => return Err(Error::SYNTAX),
            (b"frommember", _) if !matches!(self.center, Some(Center::Point(_))) => {
                self.set_member(take_args(remaining_args)?, set)?
            }
            (b"fromlonlat", _) if !matches!(self.center, Some(Center::Member(_))) => {
                self.set_point(take_args(remaining_args)?)?
            }
            (b"byradius", _) if !matches!(self.shape, Some(Shape::Box { .. })) => {
                self.set_circle(take_args(remaining_args)?)?
            }
            (b"bybox", _) if !matches!(self.shape, Some(Shape::Circle { .. })) => {
                self.set_box(take_args(remaining_args)?)?
            }
            _ => return Err(Error::SYNTAX),
        }
        Ok(())
    }

    fn has_polygon(&self) -> bool {
        matches!(self.shape, Some(Shape::Polygon(_)))
    }

    fn validate(&self, syntax: SearchSyntax, command: &[u8]) -> Result {
        let is_search = !matches!(syntax, SearchSyntax::Radius { .. });
        if self.destination.is_some() && self.count_extra_fields() > 0 {
            let subject = if is_search { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            Err(err!("{subject} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"))
        } else if is_search && self.center.is_none() {
            Err(err!(
                "exactly one of FROMMEMBER or FROMLONLAT can be specified for {}",
                parse::truncate_for_error(command)
            ))
        } else if is_search && self.shape.is_none() {
            Err(err!(
                "exactly one of BYRADIUS and BYBOX can be specified for {}",
                parse::truncate_for_error(command)
            ))
        } else if self.accepts_any && self.max_matches.is_none() {
            Err(Error::new("ERR the ANY argument requires COUNT argument"))
        } else {
            Ok(())
        }
    }

    /// Returns the number of fields in each reply item, excluding the member's name.
    fn count_extra_fields(&self) -> usize {
        usize::from(self.with_distance) + usize::from(self.with_hash) + usize::from(self.with_point)
    }

    fn find_matches<'s>(&self, set: Option<&'s SortedSet>, count: Option<usize>) -> Vec<SearchMatch<'s>> {
        let (Some(set), Some(Center::Point(center) | Center::Member(Some(center))), Some(shape)) =
            (set, self.center, &self.shape)
        else {
            return Vec::new();
        };
        let area = SearchArea { center, shape };
        let count = count.unwrap_or(usize::MAX);
        let order = self
            .order
            .or((self.max_matches.is_some() && !self.accepts_any).then_some(SortOrder::NearestFirst));
        let mut prefilter = DistancePrefilter::new(&area);
        let mut matches = Vec::with_capacity(count.min(16) * 2);
        'search: for scores in area.find_covering_cells().into_iter().map(Cell::to_score_range) {
            let start = set.find_rank_by_score(|score| score < scores.start);
            for (member, score) in set.range(start..set.len()).take_while(|&(_, score)| score < scores.end) {
                let point = Some(Point::from_score(score)).filter(|&point| !prefilter.is_out_of_range(point));
                let Some(meters) = point.and_then(|point| area.compute_distance_if_inside(point)) else {
                    continue;
                };
                matches.push(SearchMatch { member, score, meters });
                if self.accepts_any && matches.len() == count {
                    break 'search;
                }
                // A point that is farther than `count` other matches cannot be in the reply.
                if order == Some(SortOrder::NearestFirst) && matches.len() / 2 == count {
                    retain_smallest(&mut matches, count, |candidate| candidate.meters.to_bits());
                    prefilter.set_max_distance(matches[count - 1].meters);
                }
            }
        }
        match order {
            Some(SortOrder::NearestFirst) => {
                retain_smallest(&mut matches, count, |candidate| candidate.meters.to_bits())
            }
            Some(SortOrder::FarthestFirst) => {
                retain_smallest(&mut matches, count, |candidate| !candidate.meters.to_bits())
            }
            None => {}
        }
        matches
    }

    /// Whether COUNT leaves out a match that another implementation might keep instead of one of `matches`.
    fn has_unspecified_cutoff(&self, set: Option<&SortedSet>, matches: &[SearchMatch]) -> bool {
        let Some(count) = self.max_matches.filter(|&count| count == matches.len()) else { return false };
        let extended_matches = self.find_matches(set, Some(count + 1));
        extended_matches
            .get(count)
            .is_some_and(|next| self.accepts_any || next.meters == matches[count - 1].meters)
    }

    fn write_reply(&self, reply: &mut Reply, matches: &[SearchMatch]) {
        reply.begin_array(matches.len());
        for candidate in matches {
            if self.count_extra_fields() > 0 {
                reply.begin_array(1 + self.count_extra_fields());
            }
            reply.write_bulk(candidate.member);
            if self.with_distance {
                write_distance(reply, candidate.meters / self.meters_per_unit);
            }
            if self.with_hash {
                reply.write_int(candidate.score as i64);
            }
            if self.with_point {
                write_point(reply, Point::from_score(candidate.score));
            }
        }
    }
}

/// Keeps the `count` matches with the smallest sort keys, in sorted order. The sort is stable.
fn retain_smallest(matches: &mut Vec<SearchMatch>, count: usize, key: impl Fn(&SearchMatch) -> u64) {
    if count < matches.len() / 2 {
        let mut keys: Vec<u64> = matches.iter().map(&key).collect();
        let cutoff = *keys.select_nth_unstable(count - 1).1;
        matches.retain(|candidate| key(candidate) <= cutoff);
    }
    matches.sort_by_key(key);
    matches.truncate(count);
}

pub fn run_search(cx: &mut Context, args: Args, syntax: SearchSyntax) -> Result {
    let encoding_limits = cx.db.encoding_limits;
    let set = cx.db.read::<SortedSet>(&args[if syntax == SearchSyntax::SearchStore { 2 } else { 1 }])?;
    let query = SearchQuery::parse(args, syntax, set)?;
    let matches = query.find_matches(set, query.max_matches);
    let Some(destination) = query.destination else {
        query.write_reply(&mut cx.reply, &matches);
        return Ok(());
    };
    let is_unspecified = query.has_unspecified_cutoff(set, &matches);
    let score = |candidate: &SearchMatch| {
        if query.stores_distance { candidate.meters / query.meters_per_unit } else { candidate.score }
    };
    let mut elements: Vec<_> = matches.iter().map(|candidate| (candidate.member, score(candidate))).collect();
    SortedSet::sort(&mut elements);
    let result = SortedSet::from_sorted(destination, elements.into_iter(), &encoding_limits);
    store_result(
        cx,
        destination,
        result,
        if syntax == SearchSyntax::SearchStore { "geosearchstore" } else { "georadiusstore" },
    );
    if is_unspecified {
        cx.handle_unspecified_result(
            destination,
            "a stored geo search with COUNT and either ANY or equal distances",
        );
    } else if query.has_polygon() {
        // Not every replica knows BYPOLYGON.
        cx.db.replicate_value(destination);
    }
    Ok(())
}

/// Returns the positions of the keys after STORE and STOREDIST. Options start at `FIRST_OPTION_INDEX`.
pub fn find_destination_positions<const FIRST_OPTION_INDEX: usize>(args: Args) -> Vec<usize> {
    let mut options = args.skip(FIRST_OPTION_INDEX);
    let mut positions = Vec::new();
    while let Some(option) = options.pop_front() {
        if matches!(&*to_keyword(option), b"store" | b"storedist") && options.pop_front().is_some() {
            positions.push(args.len() - options.len() - 1);
        }
    }
    positions
}
