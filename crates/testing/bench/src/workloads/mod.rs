//! Workload definitions. Each workload keeps its dataset at a constant size, so a faster server does the same
//! work per command.

mod everyday;
mod scripts;
mod table;

use std::fmt;
use std::sync::LazyLock;

pub use table::{READ_LEASE_WORKLOADS, REJOIN_DATASET, REJOIN_LOADS, SCENARIOS};

pub static WORKLOADS: LazyLock<Vec<Workload>> =
    LazyLock::new(|| [table::WORKLOADS, everyday::WORKLOADS, scripts::WORKLOADS].concat());

/// Placeholders in commands: `%k` is a key number, as ten digits; `%m` and `%n` are member numbers; `%x %y`
/// are the coordinates of `%m`; `%v` is a value, and `%r` an incompressible one; `%s` is the script's SHA-1.
/// All commands of one pass use the same values.
#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub key_count: usize,
    pub member_count: usize,
    /// Each runs for every key if it has `%k`, and for every member if it has `%m`.
    pub setup: &'static [&'static str],
    pub commands: &'static [&'static str],
    /// The number of commands per batch, rounded up to complete passes.
    pub pipeline: usize,
    pub value_len: usize,
    pub flags: &'static [&'static str],
    pub script: Option<&'static str>,
    /// The environment variable with the path of a module that every server loads.
    pub module_variable: Option<&'static str>,
    /// Connections that listen to the channel `news`.
    pub subscriber_count: usize,
    /// An inline command with which the subscribers add one more subscription.
    pub subscription: Option<&'static str>,
    /// Otherwise a null or empty reply fails the workload, as an error always does.
    pub allows_misses: bool,
    pub connection_count: usize,
    pub transport: Transport,
    pub is_resp3: bool,
    /// Each server is a cluster of one node.
    pub is_cluster: bool,
    /// Set if the workload runs on a replicated group: the commands to send to the peers.
    pub replicated_peer_commands: Option<&'static [&'static str]>,
}

#[derive(Clone, Copy)]
pub enum Transport {
    Tcp,
    Unix,
    Tls,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, key_count, member_count, pipeline, value_len, .. } = self;
        writeln!(
            f,
            "{name}: {key_count} keys of {member_count} members, {value_len}-byte values, pipeline {pipeline}"
        )?;
        write!(f, "    {}", self.commands.join("; "))
    }
}

/// The key count, the member count of each key, and the commands that create them.
struct Dataset(usize, usize, &'static [&'static str]);

const fn define_workload(
    name: &'static str,
    Dataset(key_count, member_count, setup): Dataset,
    commands: &'static [&'static str],
) -> Workload {
    let pipeline = 32;
    let value_len = 24;
    Workload {
        name,
        key_count,
        member_count,
        setup,
        commands,
        pipeline,
        value_len,
        flags: &[],
        script: None,
        module_variable: None,
        subscriber_count: 0,
        subscription: None,
        allows_misses: false,
        connection_count: crate::CONNECTION_COUNT,
        transport: Transport::Tcp,
        is_resp3: false,
        is_cluster: false,
        replicated_peer_commands: None,
    }
}

const fn define_small_dataset(setup: &'static [&'static str]) -> Dataset {
    Dataset(10_000, 16, setup)
}

const fn define_tiny_dataset(setup: &'static [&'static str]) -> Dataset {
    Dataset(100_000, 3, setup)
}

const fn define_large_dataset(setup: &'static [&'static str]) -> Dataset {
    Dataset(1, 1_000_000, setup)
}

impl Workload {
    /// Multiplies the key count by `scale`, or the member count if there is only one key.
    pub fn with_scale(self, scale: f64) -> Self {
        let scale_count = |count: usize| ((count as f64 * scale) as usize).max(1);
        match self.key_count {
            1 => Self { member_count: scale_count(self.member_count), ..self },
            key_count => Self { key_count: scale_count(key_count), ..self },
        }
    }

    const fn pipeline(self, pipeline: usize) -> Self {
        Self { pipeline, ..self }
    }

    const fn value_len(self, value_len: usize) -> Self {
        Self { value_len, ..self }
    }

    const fn flags(self, flags: &'static [&'static str]) -> Self {
        Self { flags, ..self }
    }

    const fn script(self, script: &'static str) -> Self {
        Self { script: Some(script), ..self }
    }

    const fn module(self, variable: &'static str) -> Self {
        Self { module_variable: Some(variable), flags: &["--enable-module-command", "yes"], ..self }
    }

    /// Returns `None` if the workload needs no module, or if its variable is not set.
    pub fn find_module_path(&self) -> Option<String> {
        Some(std::path::absolute(std::env::var_os(self.module_variable?)?).ok()?.display().to_string())
    }

    const fn subscriber_count(self, subscriber_count: usize) -> Self {
        Self { subscriber_count, ..self }
    }

    const fn subscription(self, command: &'static str) -> Self {
        Self { subscription: Some(command), ..self }
    }

    const fn one_client(self) -> Self {
        Self { connection_count: 1, pipeline: 1, ..self }
    }

    const fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    const fn resp3(self) -> Self {
        Self { is_resp3: true, ..self }
    }

    const fn cluster(self) -> Self {
        Self { is_cluster: true, ..self }
    }

    const fn replicated(self, peer_commands: &'static [&'static str]) -> Self {
        Self { replicated_peer_commands: Some(peer_commands), ..self }
    }

    const fn allows_misses(self) -> Self {
        Self { allows_misses: true, ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScenarioKind {
    /// While the workload's commands run.
    Snapshot,
    RestartAndSync,
}

/// A snapshot, or a restart and a full sync, of a workload's dataset.
pub struct Scenario {
    pub kind: ScenarioKind,
    pub workload: Workload,
}
