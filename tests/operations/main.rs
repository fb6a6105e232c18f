//! What operators use: the command-line tools, monitoring, service managers, containers and the manual.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;
#[path = "../support/sandbox/mod.rs"]
mod sandbox;

mod check;
mod cli;
mod containers;
mod demo;
mod examples;
mod monitoring;
mod process;
mod recipes;
mod redis_tools;
mod sentinel_tools;
