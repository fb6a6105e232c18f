//! Finds the keys with the highest total weight in bounded memory: the Space-Saving algorithm, with half of
//! the counters evicted at a time, so that an update takes amortized constant time.

use kvd_storage::Key;

use crate::FastMap;
use crate::stats::command_log::abbreviate_arg;

const MIN_CAPACITY: usize = 2048;
const COUNTERS_PER_RESULT: usize = 16;
/// A client chooses the key name, so the stored length must be bounded.
const MAX_NAME_LEN: usize = 1024;

pub struct KeyCounter {
    pub db: usize,
    pub name: Vec<u8>,
    /// The weight since the counter was created, which is a lower bound on the key's total.
    pub weight: u64,
    /// An upper bound on the key's weight before that.
    max_missed_weight: u64,
}

impl KeyCounter {
    fn get_upper_bound(&self) -> u64 {
        self.weight + self.max_missed_weight
    }
}

pub struct TopKeys {
    /// By database and by the keyed 64-bit hash of the name.
    counters: FastMap<(usize, u64), KeyCounter>,
    result_count: usize,
    /// An upper bound on the weight of any key without a counter.
    max_evicted_weight: u64,
}

impl TopKeys {
    pub fn new(result_count: usize) -> Self {
        Self { counters: FastMap::default(), result_count, max_evicted_weight: 0 }
    }

    pub fn add_weight(&mut self, db: usize, key: Key, weight: u64) {
        let counter = self.counters.entry((db, key.hash)).or_insert_with(|| KeyCounter {
            db,
            name: abbreviate_arg(key.bytes, MAX_NAME_LEN),
            weight: 0,
            max_missed_weight: self.max_evicted_weight,
        });
        counter.weight += weight;
        if self.counters.len() > MIN_CAPACITY.max(self.result_count * COUNTERS_PER_RESULT) {
            self.evict_lower_half();
        }
    }

    fn evict_lower_half(&mut self) {
        let mut ranks =
            Vec::from_iter(self.counters.iter().map(|(id, counter)| (counter.get_upper_bound(), *id)));
        let (_, &mut median, _) = ranks.select_nth_unstable(self.counters.len() / 2);
        self.max_evicted_weight = median.0;
        self.counters.retain(|id, counter| (counter.get_upper_bound(), *id) > median);
    }

    /// Returns up to `result_count` counters, in descending order of weight.
    pub fn list_top(&self) -> Vec<&KeyCounter> {
        let mut counters = Vec::from_iter(self.counters.values());
        counters
            .sort_unstable_by_key(|&counter| (std::cmp::Reverse(counter.weight), &counter.name, counter.db));
        counters.truncate(self.result_count);
        counters
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_hot_keys_are_found_among_many_cold_keys() {
        let mut top_keys = TopKeys::new(2);
        for index in 0..100_000 {
            top_keys.add_weight(0, Key::new(format!("cold:{index}").as_bytes()), 10);
            if index >= 50_000 && index % 100 == 0 {
                top_keys.add_weight(0, Key::new(b"hot"), 30);
                top_keys.add_weight(1, Key::new(b"hot"), 20);
            }
            assert!(top_keys.counters.len() <= MIN_CAPACITY);
        }
        let top =
            top_keys.list_top().into_iter().map(|counter| (counter.db, &counter.name[..], counter.weight));
        assert_eq!(Vec::from_iter(top), [(0, &b"hot"[..], 15_000), (1, b"hot", 10_000)]);
    }
}
