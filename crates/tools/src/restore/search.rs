//! Selects the one point of the history that `--until` names. It does no I/O.

use super::error::UntilProblem;
use super::time::{Moment, UnixNanos, Until};
use super::timeline::Point;

/// An error lists at most this many points.
const MAX_MATCH_COUNT: usize = 8;

pub struct Search {
    until: Option<Until>,
    matches: Vec<Point>,
    /// The points before a unit that has exactly the time `until`.
    exact_matches: Vec<Point>,
    last_point: Option<Point>,
    /// The start and the end of a unit that has the offset `until` inside it.
    enclosing_offsets: Option<[u64; 2]>,
}

fn add_match(matches: &mut Vec<Point>, point: &Point) {
    let has_same_data =
        |other: &Point| (other.stream_number, other.offset) == (point.stream_number, point.offset);
    // The later of two such points also has the time of the next unit.
    matches.retain(|other| !has_same_data(other));
    if matches.len() < MAX_MATCH_COUNT {
        matches.push(*point);
    }
}

impl Point {
    fn get_last_time(&self) -> Option<UnixNanos> {
        self.next_unit_time.or(self.times.map(|[_, last_time]| last_time))
    }

    /// Whether the previous unit may have run after `time`.
    fn is_imprecise_at(&self, time: UnixNanos) -> bool {
        self.imprecise_until.is_some_and(|end| time < end)
            && self.next_unit_time != Some(time)
            && self.times.is_some_and(|[first_time, _]| time != first_time)
    }
}

impl Search {
    pub fn new(until: Option<Until>) -> Self {
        Self {
            until,
            matches: Vec::new(),
            exact_matches: Vec::new(),
            last_point: None,
            enclosing_offsets: None,
        }
    }

    pub fn visit_point(&mut self, point: &Point) {
        match self.until {
            Some(Until::Time(time)) if point.next_unit_time == Some(time) => {
                add_match(&mut self.exact_matches, point)
            }
            Some(Until::Time(time))
                if point.times.is_some_and(|[first, last]| (first..=last).contains(&time)) =>
            {
                add_match(&mut self.matches, point)
            }
            Some(Until::Offset(offset)) if point.offset == offset => add_match(&mut self.matches, point),
            Some(Until::Offset(offset)) => {
                let is_enclosing = |previous: &Point| {
                    previous.has_next_unit && previous.offset < offset && offset < point.offset
                };
                if let Some(previous) = self.last_point.filter(is_enclosing) {
                    self.enclosing_offsets = Some([previous.offset, point.offset]);
                }
            }
            _ => {}
        }
        self.last_point = Some(*point);
    }

    /// Returns the point, and the moment that it stands for.
    pub fn finish(self) -> Result<(Point, Moment), UntilProblem> {
        let to_moment = |point: &Point| Moment { time: point.get_last_time(), offset: point.offset };
        let matches = match self.until {
            None => Vec::from_iter(self.last_point),
            Some(_) if self.exact_matches.is_empty() => self.matches,
            Some(_) => self.exact_matches,
        };
        match (&matches[..], self.until) {
            ([point], Some(Until::Time(time))) if point.is_imprecise_at(time) => Err(UntilProblem::Imprecise),
            ([point], Some(Until::Time(time))) => {
                Ok((*point, Moment { time: Some(time), offset: point.offset }))
            }
            ([point], _) => Ok((*point, to_moment(point))),
            ([], _) => Err(self.enclosing_offsets.map_or(UntilProblem::NotCovered, UntilProblem::InsideUnit)),
            (_, Some(Until::Time(_))) => {
                Err(UntilProblem::RepeatedTime(matches.iter().map(to_moment).collect()))
            }
            _ => Err(UntilProblem::RepeatedOffset(matches.iter().map(to_moment).collect())),
        }
    }
}
