//! Distances on the globe, and the cells that cover a search.
//!
//! The constants and the order of floating-point operations decide the last digits of replies, and the
//! choice of cells decides the order of unsorted ones. Both agree with Redis.

use std::f64::consts::PI;

use super::cell::{Cell, MAX_DEPTH, Point};
use super::polygon::Polygon;

/// In meters, like all lengths in this module.
const EARTH_RADIUS: f64 = 6_372_797.560_856;
/// Half the width of the Mercator map.
const MERCATOR_HALF_WIDTH: f64 = 20_037_726.37;

/// The (east, north) offsets of the cells that a search may need, in visiting order.
const NEIGHBOR_OFFSETS: [(i32, i32); 9] =
    [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];

/// Not `f64::to_degrees`, which multiplies and so rounds differently.
pub fn convert_to_degrees(radians: f64) -> f64 {
    radians / (PI / 180.0)
}

#[inline]
fn compute_latitude_distance(from: Point, to: Point) -> f64 {
    EARTH_RADIUS * (to.latitude.to_radians() - from.latitude.to_radians()).abs()
}

/// Computes the great-circle distance with the haversine formula.
#[inline]
pub fn compute_distance(from: Point, to: Point) -> f64 {
    let longitude_term = ((to.longitude.to_radians() - from.longitude.to_radians()) / 2.0).sin();
    if longitude_term == 0.0 {
        return compute_latitude_distance(from, to);
    }
    let from = from.latitude.to_radians();
    let to = to.latitude.to_radians();
    let latitude_term = ((to - from) / 2.0).sin();
    let haversine = latitude_term * latitude_term + from.cos() * to.cos() * longitude_term * longitude_term;
    2.0 * EARTH_RADIUS * haversine.sqrt().min(1.0).asin()
}

#[derive(Debug)]
pub enum Shape {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
    Polygon(Polygon),
}

#[derive(Debug, Clone, Copy)]
pub struct SearchArea<'a> {
    pub center: Point,
    pub shape: &'a Shape,
}

/// Rejects most points beyond a maximum distance from the center, without trigonometry.
#[derive(Debug, Clone, Copy)]
pub struct DistancePrefilter {
    center: Point,
    latitude_cosine: f64,
    /// An upper bound for the haversine of the maximum distance.
    max_haversine: f64,
}

impl DistancePrefilter {
    pub fn new(area: &SearchArea) -> Self {
        let mut prefilter = Self {
            center: area.center,
            latitude_cosine: area.center.latitude.to_radians().cos(),
            max_haversine: 0.0,
        };
        prefilter.set_max_distance(match *area.shape {
            Shape::Circle { radius } => radius,
            // Upper bound: the path along the box's central meridian and then along a parallel.
            Shape::Box { width, height } => (width + height) / 2.0,
            Shape::Polygon(_) => f64::INFINITY,
        });
        prefilter
    }

    /// Adds a margin, so that the exact test decides points near the boundary.
    pub fn set_max_distance(&mut self, meters: f64) {
        self.max_haversine = ((meters * 1.001 + 0.01) / (2.0 * EARTH_RADIUS)).powi(2);
    }

    /// Uses the haversine formula with a lower bound for each of its factors.
    #[inline]
    pub fn is_out_of_range(&self, point: Point) -> bool {
        let compute_sine_lower_bound = |angle: f64| (angle - angle.powi(3) * (1.0 / 6.0)).max(0.0);
        let latitude_term = (point.latitude - self.center.latitude).abs().to_radians();
        let longitude_term = (point.longitude - self.center.longitude).abs().to_radians();
        let cosine_product = self.latitude_cosine * (self.latitude_cosine - latitude_term).max(0.0);
        compute_sine_lower_bound(latitude_term / 2.0).powi(2)
            + cosine_product * compute_sine_lower_bound(longitude_term / 2.0).powi(2)
            > self.max_haversine
    }
}

impl SearchArea<'_> {
    /// Returns the distance of `point` from the center, or `None` if it is outside the area.
    #[inline]
    pub fn compute_distance_if_inside(&self, point: Point) -> Option<f64> {
        match *self.shape {
            Shape::Polygon(ref polygon) => {
                polygon.contains(point).then(|| compute_distance(self.center, point))
            }
            Shape::Circle { radius } => {
                Some(compute_distance(self.center, point)).filter(|&distance| distance <= radius)
            }
            Shape::Box { width, height } => {
                let same_latitude_point = Point { longitude: self.center.longitude, ..point };
                (compute_latitude_distance(point, self.center) <= height / 2.0
                    && compute_distance(point, same_latitude_point) <= width / 2.0)
                    .then(|| compute_distance(self.center, point))
            }
        }
    }

    /// Returns the grid depth whose cells are about as large as `search_radius`. Cells are narrower near the
    /// poles.
    fn estimate_depth(&self, mut search_radius: f64) -> u32 {
        let mut doubling_count = 0;
        while search_radius < MERCATOR_HALF_WIDTH && doubling_count < 2 * MAX_DEPTH {
            search_radius *= 2.0;
            doubling_count += 1;
        }
        let polar_adjustment =
            [66.0, 80.0].iter().filter(|&&latitude| self.center.latitude.abs() > latitude).count();
        doubling_count.saturating_sub(1 + polar_adjustment as u32).clamp(1, MAX_DEPTH)
    }

    /// Returns the south-west and north-east corners of the bounding box, and a radius that covers the area.
    fn compute_bounds(&self) -> ([Point; 2], f64) {
        let (half_width, half_height, search_radius) = match *self.shape {
            Shape::Circle { radius } => (radius, radius, radius),
            Shape::Box { width, height } => (width / 2.0, height / 2.0, width.hypot(height) / 2.0),
            Shape::Polygon(Polygon { min, max, .. }) => {
                let corners = [
                    min,
                    max,
                    Point { latitude: max.latitude, ..min },
                    Point { latitude: min.latitude, ..max },
                ];
                let distances = corners.map(|corner| compute_distance(self.center, corner));
                return ([min, max], distances.into_iter().fold(0.0, f64::max));
            }
        };
        let Point { longitude, latitude } = self.center;
        let latitude_delta = convert_to_degrees(half_height / EARTH_RADIUS);
        let longitude_delta = convert_to_degrees(
            half_width / EARTH_RADIUS / (latitude.abs() + latitude_delta).to_radians().cos(),
        );
        let min = Point { longitude: longitude - longitude_delta, latitude: latitude - latitude_delta };
        let max = Point { longitude: longitude + longitude_delta, latitude: latitude + latitude_delta };
        ([min, max], search_radius)
    }

    /// Returns the center's cell and the neighboring cells that intersect the area.
    pub fn find_covering_cells(&self) -> Vec<Cell> {
        let ([min, max], search_radius) = self.compute_bounds();
        let Point { longitude: west, latitude: south } = min;
        let Point { longitude: east, latitude: north } = max;

        let mut depth = self.estimate_depth(search_radius);
        let center_cell = Cell::from_point(self.center, depth);
        let south_west = center_cell.translate(-1, -1);
        let north_east = center_cell.translate(1, 1);
        let is_coverage_incomplete = north_east.to_latitude_range().end < north
            || south_west.to_latitude_range().start > south
            || north_east.to_longitude_range().end < east
            || south_west.to_longitude_range().start > west;
        if is_coverage_incomplete && depth > 1 {
            depth -= 1;
        }

        let center_cell = Cell::from_point(self.center, depth);
        let longitudes = center_cell.to_longitude_range();
        let latitudes = center_cell.to_latitude_range();
        let mut cells = Vec::with_capacity(NEIGHBOR_OFFSETS.len());
        for (column, row) in NEIGHBOR_OFFSETS {
            let is_outside_area = column < 0 && longitudes.start < west
                || column > 0 && longitudes.end > east
                || row < 0 && latitudes.start < south
                || row > 0 && latitudes.end > north;
            let cell = center_cell.translate(column, row);
            // On the coarsest grid, neighbors wrap around and can be the same cell.
            if (depth == 1 || !is_outside_area) && !cells.contains(&cell) {
                cells.push(cell);
            }
        }
        cells
    }
}
