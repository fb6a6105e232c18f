//! Decides how many I/O threads are in use.
//!
//! CPU load alone does not show whether a thread helps: it may take its core from the clients, or spend it on
//! cache misses between cores. So a thread stays active only while throughput is higher than without it.

/// A thread must raise the throughput by this factor to stay active.
const MIN_THROUGHPUT_GAIN: f64 = 1.05;
/// The number of periods in which no thread is added, after one brought no gain in its first period. It
/// doubles with each consecutive failure.
const MIN_BACKOFF_PERIODS: u32 = 10;
const MAX_BACKOFF_PERIODS: u32 = 160;

/// The I/O threads' load and throughput in one period.
#[derive(Clone, Copy)]
pub(crate) struct LoadSample {
    /// In cores.
    pub cpu_load: f64,
    /// The part of `cpu_load` that was spent with the engine locked.
    pub engine_load: f64,
    /// Bytes per second, in and out.
    pub throughput: f64,
}

#[derive(Default)]
pub(crate) struct ThreadScaler {
    /// For each active thread but the first, the estimated maximum throughput of the threads before it.
    baseline_throughputs: Vec<f64>,
    has_new_thread: bool,
    last_backoff_periods: u32,
    remaining_backoff_periods: u32,
}

impl ThreadScaler {
    /// Returns how many threads to use in the next period.
    pub fn choose_thread_count(
        &mut self,
        max_threads: usize,
        LoadSample { cpu_load, engine_load, throughput }: LoadSample,
    ) -> usize {
        let active_count = self.count_active_threads() as f64;
        let is_first_period = std::mem::take(&mut self.has_new_thread);
        self.remaining_backoff_periods = self.remaining_backoff_periods.saturating_sub(1);
        if cpu_load < 0.6 * (active_count - 1.0) {
            self.baseline_throughputs.pop();
        } else if self
            .baseline_throughputs
            .pop_if(|baseline| throughput < MIN_THROUGHPUT_GAIN * *baseline)
            .is_some()
        {
            // If the thread helped before, the workload may have changed, so it is retried without backoff.
            self.last_backoff_periods = if is_first_period {
                (2 * self.last_backoff_periods).clamp(MIN_BACKOFF_PERIODS, MAX_BACKOFF_PERIODS)
            } else {
                0
            };
            self.remaining_backoff_periods = self.last_backoff_periods;
        } else if cpu_load > 0.9 * active_count
            && engine_load < 0.7
            && self.remaining_backoff_periods == 0
            && self.count_active_threads() < max_threads
        {
            self.baseline_throughputs.push(throughput * active_count / cpu_load);
            self.has_new_thread = true;
        }
        self.count_active_threads()
    }

    fn count_active_threads(&self) -> usize {
        1 + self.baseline_throughputs.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Yields the thread count of each period, where `n` saturated threads reach `throughputs[n - 1]`.
    fn simulate_saturation<'a>(
        scaler: &'a mut ThreadScaler,
        throughputs: &'a [f64],
    ) -> impl Iterator<Item = usize> + 'a {
        std::iter::repeat_with(|| {
            let active_count = scaler.count_active_threads();
            scaler.choose_thread_count(
                throughputs.len(),
                LoadSample {
                    cpu_load: active_count as f64,
                    engine_load: 0.2,
                    throughput: throughputs[active_count - 1],
                },
            )
        })
    }

    #[test]
    fn thread_is_added_only_if_io_is_saturated_and_engine_is_not() {
        let choose_count = |cpu_load, engine_load| {
            ThreadScaler::default()
                .choose_thread_count(4, LoadSample { cpu_load, engine_load, throughput: 1.0 })
        };
        assert_eq!(
            [choose_count(0.0, 0.0), choose_count(0.8, 0.2), choose_count(0.95, 0.2), choose_count(1.0, 0.9)],
            [1, 1, 2, 1]
        );
    }

    #[test]
    fn threads_that_raise_throughput_stay_active_until_idle() {
        let mut scaler = ThreadScaler::default();
        assert_eq!(Vec::from_iter(simulate_saturation(&mut scaler, &[1.0, 1.8, 2.4]).take(4)), [2, 3, 3, 3]);
        let idle_sample = LoadSample { cpu_load: 0.0, engine_load: 0.0, throughput: 0.0 };
        assert_eq!([(); 3].map(|()| scaler.choose_thread_count(3, idle_sample)), [2, 1, 1]);
        assert_eq!(simulate_saturation(&mut scaler, &[1.0, 1.8, 2.4]).next(), Some(2));
    }

    #[test]
    fn thread_without_throughput_gain_is_retried_with_backoff() {
        for (throughputs, optimal_count) in
            [(&[1.0, 0.6][..], 1), (&[1.0, 1.02], 1), (&[1.0, 1.8, 1.7, 1.5], 2)]
        {
            let mut scaler = ThreadScaler::default();
            let suboptimal_periods = simulate_saturation(&mut scaler, throughputs)
                .take(1000)
                .filter(|&thread_count| thread_count != optimal_count)
                .count();
            assert_eq!(suboptimal_periods, 10, "{throughputs:?}");
        }
    }

    #[test]
    fn workload_change_deactivates_a_useful_thread_for_one_period() {
        let mut scaler = ThreadScaler::default();
        assert_eq!(simulate_saturation(&mut scaler, &[10.0, 18.0]).nth(5), Some(2));
        assert_eq!(Vec::from_iter(simulate_saturation(&mut scaler, &[1.0, 1.8]).take(4)), [1, 2, 2, 2]);
    }
}
