//! Stateright models around the shipped state machines of a protected group and of a cluster.
//!
//! [`register`] covers how the configuration is decided, [`group`] what servers do with it, and [`handover`] how
//! two shards move a slot.

pub mod group;
pub mod handover;
pub mod register;
mod shared;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::hash::Hash;

use kvd_failover::{Endpoint, GroupConfiguration, VoterInfo};
use stateright::{Checker, CheckerBuilder, HasDiscoveries, Model};

/// What a check has found.
#[derive(Debug)]
pub struct Report {
    pub state_count: usize,
    /// Each invariant that was violated, with the actions that lead there.
    pub violations: Vec<(&'static str, String)>,
    /// The `sometimes` properties that were reached.
    pub reached_scenarios: BTreeSet<&'static str>,
}

impl Report {
    fn from_checker<M: Model>(checker: impl Checker<M>) -> Report
    where
        M::State: Clone + PartialEq,
        M::Action: Clone + PartialEq + Debug,
    {
        let checker = checker.join();
        let mut report = Report {
            state_count: checker.unique_state_count(),
            violations: Vec::new(),
            reached_scenarios: BTreeSet::new(),
        };
        for (name, path) in checker.discoveries() {
            if checker.model().property(name).expectation.discovery_is_failure() {
                report.violations.push((name, format!("{:?}", path.into_actions())));
            } else {
                report.reached_scenarios.insert(name);
            }
        }
        report
    }
}

fn build_checker<M>(model: M) -> CheckerBuilder<M>
where
    M: Model + Send + Sync + 'static,
    M::State: Hash + Send + Sync,
{
    model.checker().finish_when(HasDiscoveries::AnyFailures)
}

fn build_id<T: TryFrom<String, Error: Debug>>(kind: &str, index: usize, incarnation: u8) -> T {
    let suffix = [char::from(b'0' + index as u8), char::from(b'a' + incarnation)];
    String::from_iter(kind.chars().chain(suffix)).try_into().expect("letters and digits are a valid id")
}

/// A sentinel that has lost its state file `incarnation` times.
fn build_voter(index: usize, incarnation: u8) -> VoterInfo {
    VoterInfo {
        acceptor_id: build_id("acceptor", index, incarnation),
        sentinel_id: build_id("s", index, 0),
        addr: build_addr(index),
    }
}

/// An empty host costs no allocation.
fn build_addr(index: usize) -> Endpoint {
    Endpoint::new("", index as u16)
}

/// Every configuration that any process has considered decided.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Decisions(Vec<GroupConfiguration>);

impl Decisions {
    /// Returns false if a different configuration has the same version.
    fn insert_if_consistent(&mut self, configuration: &GroupConfiguration) -> bool {
        match self.0.binary_search_by_key(&configuration.version, |existing| existing.version) {
            Ok(index) => self.0[index] == *configuration,
            Err(index) => {
                self.0.insert(index, configuration.clone());
                true
            }
        }
    }
}

pub const AGREEMENT: &str = "one configuration is decided for each version";
