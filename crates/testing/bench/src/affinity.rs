//! Pins the servers and the load generator to separate cores.

use anyhow::{Context, Result};
use kvd_testkit::{Server, ServerBuilder};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

pub struct CpuAffinity {
    server_core: usize,
    generator_core: usize,
}

impl CpuAffinity {
    /// Selects the first two cores in this process's affinity mask. Use `taskset` to select others.
    pub fn find() -> Result<Self> {
        let allowed_cores = sched_getaffinity(Pid::from_raw(0))?;
        let mut cores = (0..CpuSet::count()).filter(|&core| allowed_cores.is_set(core) == Ok(true));
        let (server_core, generator_core) =
            cores.next().zip(cores.next()).context("the benchmark needs two cores")?;
        Ok(Self { server_core, generator_core })
    }

    /// Lets this process and its future children use both cores.
    pub fn use_both_cores(&self) -> Result<()> {
        set_affinity(&[self.server_core, self.generator_core])
    }

    /// Starts a server on the server core. All of its threads inherit that affinity.
    pub fn start_server(&self, builder: ServerBuilder) -> Result<Server> {
        self.run_on_server_core(|| builder.start())
    }

    /// The threads and processes that `start` creates stay on the server core. The caller moves to the other.
    pub fn run_on_server_core<T>(&self, start: impl FnOnce() -> T) -> Result<T> {
        set_affinity(&[self.server_core])?;
        let result = start();
        set_affinity(&[self.generator_core])?;
        Ok(result)
    }
}

fn set_affinity(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|&core| set.set(core))?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}
