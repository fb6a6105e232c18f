//! Spreads each shard's nodes, and the masters, over zones and hosts. It does no I/O.

/// The failure domains of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Location {
    /// Empty if it has no `availability-zone`.
    pub zone: String,
    pub host: String,
}

impl Location {
    /// Counts the `others` that are on the same host, and those in the same zone.
    fn count_colocated(&self, others: &[Location]) -> (usize, usize) {
        let count_others = |predicate: &dyn Fn(&&Location) -> bool| others.iter().filter(predicate).count();
        (count_others(&|other| other.host == self.host), count_others(&|other| other.zone == self.zone))
    }
}

/// Returns the indexes of each shard's nodes, with its master first.
pub(super) fn form_shards(locations: &[Location], shard_count: usize) -> Vec<Vec<usize>> {
    // The nodes of a domain are adjacent, so assigning them in turn gives each shard as few as possible.
    let mut indexes = Vec::from_iter(0..locations.len());
    indexes.sort_by_key(|&index| &locations[index]);
    let mut master_locations = Vec::new();
    let form_shard = |shard_index| {
        let mut shard = Vec::from_iter(indexes.iter().copied().skip(shard_index).step_by(shard_count));
        let position = select_master(shard.iter().map(|&index| &locations[index]), &master_locations);
        shard.swap(0, position);
        master_locations.push(locations[shard[0]].clone());
        shard
    };
    (0..shard_count).map(form_shard).collect()
}

/// Returns the index of the candidate that is near the fewest other masters.
pub(super) fn select_master<'a>(
    candidates: impl Iterator<Item = &'a Location>,
    masters: &[Location],
) -> usize {
    candidates
        .enumerate()
        .min_by_key(|(_, location)| location.count_colocated(masters))
        .map_or(0, |(index, _)| index)
}

/// Returns the index of the shard that gains the most from a replica at `location`.
pub(super) fn select_shard(location: &Location, shards: &[Vec<Location>]) -> Option<usize> {
    let compute_cost = |shard: &[Location]| {
        let (host_count, zone_count) = location.count_colocated(shard);
        (host_count, shard.len(), zone_count)
    };
    (0..shards.len()).min_by_key(|&index| compute_cost(&shards[index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_locations(hosts: &str) -> Vec<Location> {
        hosts.chars().map(|host| Location { zone: String::new(), host: host.into() }).collect()
    }

    #[test]
    fn shards_and_masters_are_spread_over_hosts() {
        for (hosts, shard_count, expected) in [
            ("abcabc", 3, "ab ca bc"),
            ("aaabbbccc", 3, "abc bac cba"),
            ("abcdef", 2, "ace bdf"),
            ("aaaab", 2, "aab aa"),
        ] {
            let locations = build_locations(hosts);
            let format_shard =
                |shard: Vec<usize>| String::from_iter(shard.iter().map(|&index| &*locations[index].host));
            let shards = Vec::from_iter(form_shards(&locations, shard_count).into_iter().map(format_shard));
            assert_eq!(shards.join(" "), expected);
        }
    }

    #[test]
    fn replica_joins_the_smallest_shard_that_lacks_its_host() {
        let shards = ["abc", "d", "ab"].map(build_locations);
        let indexes =
            build_locations("dea").iter().map(|location| select_shard(location, &shards)).collect::<Vec<_>>();
        assert_eq!(indexes, [Some(2), Some(1), Some(1)]);
    }
}
