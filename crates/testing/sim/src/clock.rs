//! Each host's clock, and its process's timer.

use std::time::Duration;

use kvd_failover::Time;

use crate::Mutation;
use crate::simulation::{Node, Sim, SimEvent};

/// Rates are percentages of the global clock's rate.
pub(crate) const NOMINAL_RATE: u32 = 100;

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    /// The global time at which it was last set to `local_time`.
    set_at: Time,
    local_time: Time,
    rate_percent: u32,
}

impl Clock {
    pub fn new(set_at: Time, local_time: Time, rate_percent: u32) -> Self {
        Clock { set_at, local_time, rate_percent }
    }

    fn to_local_time(self, now: Time) -> Time {
        self.local_time + now.duration_since(self.set_at) * self.rate_percent / NOMINAL_RATE
    }

    /// The global time at which it reaches `deadline`.
    fn to_global_time(self, deadline: Time) -> Time {
        self.set_at
            + deadline.duration_since(self.local_time) * NOMINAL_RATE / self.rate_percent
            + Duration::from_nanos(2)
    }
}

impl Sim {
    pub(crate) fn read_clock(&self, node: Node) -> Time {
        self.host(node).clock.to_local_time(self.now)
    }

    pub(crate) fn get_wall_clock_ms(&self, node: Node) -> i64 {
        self.now.duration_since(Time::ZERO).as_millis() as i64 + self.host(node).wall_offset_ms
    }

    /// Call it before the host starts.
    pub fn set_wall_clock_offset(&mut self, node: Node, offset_ms: i64) {
        self.host_mut(node).wall_offset_ms = offset_ms;
    }

    /// How far the server's expiry clock is ahead of the global time.
    pub fn get_expiry_clock_error_ms(&self, node: Node) -> i64 {
        let ignores_offset = self.mutation == Some(Mutation::IgnoresClockOffset);
        self.host(node).wall_offset_ms
            + if ignores_offset { 0 } else { self.get_node(node).get_clock_offset_ms() }
    }

    /// Moves a clock forward by `jump`, and runs it at `rate_percent` from then on.
    pub fn skew_clock(&mut self, node: Node, jump: Duration, rate_percent: u32) {
        self.trace(format_args!("the clock of {node:?} jumps by {jump:?}, and runs at {rate_percent}%"));
        self.host_mut(node).clock = Clock::new(self.now, self.read_clock(node) + jump, rate_percent);
        if let Some(timer) = self.host_mut(node).timer.take() {
            self.set_timer(node, timer);
        }
        if matches!(node, Node::Server(_)) && !jump.is_zero() {
            self.invalidate_leases();
        }
    }

    /// Pauses a virtual machine, whose clock stops until it resumes.
    pub fn pause_with_clock(&mut self, node: Node) {
        if self.is_running(node) {
            self.host_mut(node).clock_stopped_at = Some(self.read_clock(node));
            self.pause(node);
        }
    }

    pub(crate) fn restart_clock(&mut self, node: Node) {
        let now = self.now;
        let host = self.host_mut(node);
        if let Some(stopped_at) = host.clock_stopped_at.take() {
            host.clock = Clock::new(now, stopped_at + Duration::from_nanos(1), host.clock.rate_percent);
            self.skew_clock(node, Duration::ZERO, self.host(node).clock.rate_percent);
        }
    }

    /// Only the earliest deadline is kept.
    pub(crate) fn set_timer(&mut self, node: Node, deadline: Time) {
        let host = self.host_mut(node);
        if host.timer.is_none_or(|timer| deadline < timer) {
            host.timer = Some(deadline);
            let fires_at = host.clock.to_global_time(deadline);
            self.schedule(fires_at.max(self.now), node, SimEvent::Timer(deadline));
        }
    }

    pub(crate) fn fire_timer(&mut self, node: Node, deadline: Time) {
        let local_time = self.read_clock(node);
        let host = self.host_mut(node);
        if host.timer.take_if(|timer| *timer == deadline && deadline <= local_time).is_none() {
            return;
        }
        let is_immediate = local_time.duration_since(std::mem::replace(&mut host.last_fired_at, local_time))
            < Duration::from_micros(1);
        host.spin_count = if is_immediate { host.spin_count + 1 } else { 0 };
        assert!(host.spin_count < 10, "{node:?} spins on a past deadline");
        match node {
            Node::Server(_) if self.is_cluster() => self.handle_cluster_timer(node),
            Node::Server(_) => self.step_node(node, kvd_failover::node::Input::Deadline),
            Node::Sentinel(_) => self.step_monitor(node, kvd_failover::Input::Deadline),
        }
    }
}
