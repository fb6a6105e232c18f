//! Valkey's form of HOTKEYS: ranks keys by accesses per second in consecutive time windows.

use kvd_config::Settings;
use kvd_resp::Reply;
use kvd_storage::{Key, Prng};
use rand::RngExt;

use super::top_keys::TopKeys;

/// The `hotkeys-*` settings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WindowOptions {
    key_count: usize,
    sampling_percentage: u32,
    window_millis: u64,
}

impl WindowOptions {
    /// Returns `None` if `hotkeys-top-k` is 0.
    pub fn from_settings(settings: &Settings) -> Option<Self> {
        (settings.hotkeys_top_k > 0).then_some(Self {
            key_count: settings.hotkeys_top_k,
            sampling_percentage: settings.hotkeys_sampling_percentage,
            window_millis: settings.hotkeys_window_seconds * 1000,
        })
    }
}

pub struct Windows {
    pub options: WindowOptions,
    current: TopKeys,
    /// The start of the current window, in Unix milliseconds.
    started_at: u64,
    /// The last complete window, and its actual length in milliseconds.
    completed: Option<(TopKeys, u64)>,
}

impl Windows {
    pub fn new(options: WindowOptions, now: u64) -> Self {
        Self { options, current: TopKeys::new(options.key_count), started_at: now, completed: None }
    }

    pub fn advance_time(&mut self, now: u64) {
        let elapsed_millis = now.abs_diff(self.started_at);
        if elapsed_millis >= self.options.window_millis {
            let previous = std::mem::replace(self, Self::new(self.options, now));
            self.completed = Some((previous.current, elapsed_millis));
        }
    }

    /// Decides whether to count the keys of a command.
    pub fn should_sample(&self, rng: &mut Prng) -> bool {
        rng.random_ratio(self.options.sampling_percentage, 100)
    }

    pub fn count_accesses(&mut self, db: usize, keys: &[&[u8]]) {
        keys.iter().for_each(|key| self.current.add_weight(db, Key::new(key), 1));
    }

    /// Writes the reply of HOTKEYS GET.
    pub fn write_report(&self, reply: &mut Reply) {
        let Some((top_keys, elapsed_millis)) = &self.completed else { return reply.begin_array(0) };
        let sampled_seconds = (elapsed_millis * u64::from(self.options.sampling_percentage)) as f64 / 1e5;
        let counters = top_keys.list_top();
        reply.begin_array(counters.len());
        for counter in counters {
            reply.begin_map(3);
            reply.write_bulk("key");
            reply.write_bulk(&counter.name);
            reply.write_bulk("db");
            reply.write_count(counter.db);
            reply.write_bulk("qps");
            reply.write_int((counter.weight as f64 / sampled_seconds).round() as i64);
        }
    }
}
