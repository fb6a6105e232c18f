//! Compatibility with Redis, Valkey and released versions of kvd.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;

mod administration;
mod differential;
mod golden;
mod migration;
mod upgrade;
