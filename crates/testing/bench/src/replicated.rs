//! Writes to a master with two replicas and three sentinels, with the AOF enabled on every server.
//!
//! All processes share the machine's cores, so the metric is throughput, measured until both replicas have
//! every write. kvd's group is protected. The peers replicate asynchronously.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvd_testkit::{Server, ServerBuilder, TIMEOUT, wait_until};

use crate::generator::Generator;
use crate::requests::Requests;
use crate::sampling::{Sample, sample_round_robin};
use crate::workloads::Workload;
use crate::{Bench, WARM_UP_DURATION, load_dataset, read_cpu_time};

/// Long enough to include AOF rewrites and the periodic fsync.
const MIN_SAMPLE_DURATION: Duration = Duration::from_secs(3);

pub struct Group {
    /// The master comes first.
    pub servers: Vec<Server>,
    pub sentinels: Vec<Server>,
}

impl Group {
    pub fn start(program: &Path, is_kvd: bool) -> Self {
        let create_builder =
            || ServerBuilder::server(program).args(["--appendonly", "yes", "--appendfsync", "everysec"]);
        let master = create_builder().start();
        let config = format!("sentinel monitor bench 127.0.0.1 {} 2\n", master.port());
        let replicas = [(); 2].map(|()| create_builder().replica_of(&master).start());
        let create_sentinel_builder = || match is_kvd {
            true => ServerBuilder::new(program.with_file_name("kvsentinel")).config("sentinel.conf", &config),
            false => ServerBuilder::new(program).config("sentinel.conf", &config).args(["--sentinel"]),
        };
        let sentinels = Vec::from_iter((0..3).map(|_| create_sentinel_builder().start()));
        let group = Self { servers: [master].into_iter().chain(replicas).collect(), sentinels };
        group.wait_for_replicas();
        wait_until("the group is protected", || !is_kvd || group.is_protected());
        group
    }

    pub fn master(&self) -> &Server {
        &self.servers[0]
    }

    fn is_protected(&self) -> bool {
        self.servers[0]
            .connect()
            .get_info_fields("replication")
            .get("sync_members")
            .is_some_and(|count| count == "3")
    }

    fn wait_for_replicas(&self) {
        self.servers[0].connect().assert_transcript("SET marker 1 => OK\nWAIT 2 0 => 2");
    }

    /// A rewrite that is still running would take CPU time from the next program's sample.
    fn wait_for_rewrites(&self) {
        for server in &self.servers {
            let mut client = server.connect();
            wait_until("the AOF rewrite has ended", || client.get_info_int("aof_rewrite_in_progress") == 0);
        }
    }

    fn read_cpu_time(&self) -> Result<Duration> {
        self.servers.iter().chain(&self.sentinels).map(read_cpu_time).sum()
    }
}

pub fn measure(
    workload: &Workload,
    peer_commands: &'static [&'static str],
    Bench { programs, options, .. }: &Bench,
) -> Result<Vec<Vec<Sample>>> {
    let sample_duration = options.seconds.max(MIN_SAMPLE_DURATION);
    let workloads = [*workload, Workload { commands: peer_commands, ..*workload }];
    let setup = Vec::from_iter(Requests::build_setup(workload));
    let loads = workloads.each_ref().map(Requests::build_load);
    let mut targets = Vec::new();
    for (index, (name, program)) in programs.iter().enumerate() {
        let group = Group::start(program, index == 0);
        let workload_index = index.min(1);
        let address = group.servers[0].address();
        load_dataset(&group.servers[0], &setup).context(name.to_string())?;
        let mut generator =
            Generator::new(address, &loads[workload_index], workload.connection_count, 0, false)?;
        generator.poll_timeout = TIMEOUT;
        generator.run_for(WARM_UP_DURATION)?;
        generator.take_p99();
        group.wait_for_replicas();
        group.wait_for_rewrites();
        targets.push((name, group, generator, workloads[workload_index].commands.len()));
    }
    sample_round_robin(programs.len(), options, |index| {
        let (name, group, generator, commands_per_write) = &mut targets[index];
        let cpu_before = group.read_cpu_time()?;
        let start = Instant::now();
        let write_count = generator.run_for(sample_duration).context(name.to_string())? / *commands_per_write;
        group.wait_for_replicas();
        let sample =
            Sample::new(write_count, group.read_cpu_time()? - cpu_before, start.elapsed(), generator);
        group.wait_for_rewrites();
        ensure!(index > 0 || group.is_protected(), "kvd's group has lost a member");
        Ok(sample)
    })
}
