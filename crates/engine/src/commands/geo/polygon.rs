//! Polygons whose edges are straight in longitude and latitude. As in Valkey, no edge crosses the antimeridian.

use kvd_resp::{Args, parse_i64};

use super::area::convert_to_degrees;
use super::cell::{MAX_LATITUDE, Point};
use crate::{Error, Result};

#[derive(Debug)]
pub struct Polygon {
    /// At least three.
    vertices: Vec<Point>,
    /// The south-west corner of the bounding box.
    pub min: Point,
    /// The north-east corner of the bounding box.
    pub max: Point,
}

impl Polygon {
    /// Removes `numvertices longitude latitude ...` from the front of `remaining_args`.
    pub fn parse(remaining_args: &mut Args) -> Result<Self> {
        let vertex_count =
            remaining_args.pop_front().and_then(parse_i64).and_then(|count| i32::try_from(count).ok());
        let vertex_count = vertex_count.ok_or(Error::new("ERR invalid number of vertices"))?;
        let coordinate_count = 2 * usize::try_from(vertex_count).unwrap_or(0);
        if !(6..=remaining_args.len()).contains(&coordinate_count) {
            return Err(Error::new("ERR GEOSEARCH BYPOLYGON must have at least 3 vertices"));
        }
        let coordinates = remaining_args.slice(0..coordinate_count).iter_pairs();
        let vertices: Vec<_> = coordinates
            .map(|(longitude, latitude)| Point::parse(longitude, latitude))
            .collect::<Result<_>>()?;
        *remaining_args = remaining_args.skip(coordinate_count);
        let find_corner = |select: fn(f64, f64) -> f64| {
            vertices.iter().fold(vertices[0], |corner, vertex| Point {
                longitude: select(corner.longitude, vertex.longitude),
                latitude: select(corner.latitude, vertex.latitude),
            })
        };
        Ok(Self { min: find_corner(f64::min), max: find_corner(f64::max), vertices })
    }

    /// Returns the point from which distances are measured: the mean of the vertices on the sphere, or the
    /// middle of the bounding box if the mean is too close to a pole for a geohash.
    pub fn compute_center(&self) -> Point {
        let [x, y, z] = self.vertices.iter().fold([0.0; 3], |[x, y, z], vertex| {
            let longitude = vertex.longitude.to_radians();
            let latitude = vertex.latitude.to_radians();
            [x + latitude.cos() * longitude.cos(), y + latitude.cos() * longitude.sin(), z + latitude.sin()]
        });
        let latitude = convert_to_degrees(z.atan2((x * x + y * y).sqrt()));
        if latitude.abs() <= MAX_LATITUDE {
            return Point { longitude: convert_to_degrees(y.atan2(x)), latitude };
        }
        Point {
            longitude: (self.min.longitude + self.max.longitude) / 2.0,
            latitude: (self.min.latitude + self.max.latitude) / 2.0,
        }
    }

    /// Applies the even-odd rule to a ray from `point` to the east.
    pub fn contains(&self, point: Point) -> bool {
        let is_crossed = |from: &Point, to: &Point| {
            (from.latitude > point.latitude) != (to.latitude > point.latitude)
                && point.longitude
                    < (to.longitude - from.longitude) * (point.latitude - from.latitude)
                        / (to.latitude - from.latitude)
                        + from.longitude
        };
        let previous_vertices = self.vertices.last().into_iter().chain(&self.vertices);
        (self.min.latitude..=self.max.latitude).contains(&point.latitude)
            && self.vertices.iter().zip(previous_vertices).filter(|(from, to)| is_crossed(from, to)).count()
                % 2
                == 1
    }
}
