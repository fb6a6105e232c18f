//! Fault injection on a protected group of three hosts, verified from its clients' histories.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;
#[path = "../support/history.rs"]
mod history;

mod history_checker;
mod hosts;
mod random;
mod scenarios;
mod workload;

use kvd_testkit::network;
