//! The outage that applications see through stock client libraries, for each common fault of the master.
//!
//! Each round starts a group with default settings on three hosts, which are network namespaces. The clients
//! write concurrently from a fourth. The master's host also has the first sentinel in the clients' lists.

use std::net::SocketAddr;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvd_testkit::blocks::read_block;
use kvd_testkit::network::{EXTERNAL_LOCATION, HOSTS, Network, get_ip, list_links};
use kvd_testkit::{
    Client, ClientLibrary, Port, Server, ServerBuilder, Signal, Writer, WriterOptions, render_reply,
    wait_for, wait_until,
};

use crate::{Bench, compute_median};

/// The group's name and its addresses are those of the examples in `PAGE`.
const GROUP_NAME: &str = "orders";
const SERVER_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;
const PASSWORD: &str = "bench-password";
const PAGE: &str = "docs/clients.md";

/// Each library, with the selector of its example in `PAGE`.
const LIBRARIES: [(ClientLibrary, &str); 3] = [
    (ClientLibrary::RedisPy, "redis.Sentinel("),
    (ClientLibrary::Ioredis, "new Redis({"),
    (ClientLibrary::NodeRedis, "createSentinel("),
];

const DEFAULT_ROUND_COUNT: u16 = 5;
/// A client that has not recovered this long after the fault counts as never recovering.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(12);
/// The number of acknowledgements that show that a client is writing steadily.
const STEADY_ACK_COUNT: usize = 50;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    Switchover,
    Freeze,
    HostLoss,
}

const FAULTS: [(Fault, &str); 4] = [
    (Fault::Crash, "Master crash"),
    (Fault::Switchover, "Switchover"),
    (Fault::Freeze, "Frozen master"),
    (Fault::HostLoss, "Lost host"),
];

/// A row of the table.
struct ClientSetup {
    library: ClientLibrary,
    /// `None` for the library's default settings.
    example: Option<String>,
}

impl ClientSetup {
    fn get_settings_label(&self) -> &'static str {
        if self.example.is_some() { "recommended" } else { "default" }
    }

    fn build_key(&self) -> String {
        format!("{}:{}", self.library.name(), self.get_settings_label())
    }
}

/// A server and a sentinel on each host. Host 0 has the initial master.
struct Group {
    servers: [Server; 3],
    sentinels: [Server; 3],
    network: Network,
}

impl Group {
    fn start(kvd: &Path) -> Self {
        let network = Network::create();
        let start_daemon = |host, program: &Path, port, config: &str| {
            network.run_in_namespace(host, || {
                let builder = ServerBuilder::new(program).config("daemon.conf", config).password(PASSWORD);
                builder.port(Port::reserve_in_namespace(port)).args(["--bind", "0.0.0.0"]).start()
            })
        };
        let master_address = format!("{} {SERVER_PORT}", get_ip(0));
        let servers = HOSTS.map(|host| {
            let role_line = if host == 0 { String::new() } else { format!("replicaof {master_address}\n") };
            start_daemon(host, kvd, SERVER_PORT, &format!("masterauth {PASSWORD}\n{role_line}"))
        });
        let config = format!(
            "sentinel monitor {GROUP_NAME} {master_address} 2\nsentinel auth-pass {GROUP_NAME} {PASSWORD}\n"
        );
        let sentinels =
            HOSTS.map(|host| start_daemon(host, &kvd.with_file_name("kvsentinel"), SENTINEL_PORT, &config));
        Self { servers, sentinels, network }
    }

    fn connect_to_sentinel(&self, host: usize) -> Client {
        self.network.run_in_namespace(host, || self.sentinels[host].connect())
    }

    fn wait_until_protected(&self) {
        let pattern = "[...'num-other-sentinels', '2', ...'protection', 'protected', \
                       ...'sync-members', '3', 'voters', '3', ...]";
        for host in HOSTS {
            self.connect_to_sentinel(host).wait_for_reply(&format!("SENTINEL MASTER {GROUP_NAME}"), pattern);
        }
    }

    fn start_writer(&self, setup: &ClientSetup) -> Writer {
        let options = WriterOptions {
            group_name: GROUP_NAME,
            password: PASSWORD,
            sentinels: &HOSTS.map(|host| SocketAddr::from((get_ip(host), SENTINEL_PORT))),
            key: &setup.build_key(),
            setup_code: setup.example.as_deref(),
        };
        self.network.run_in_namespace(EXTERNAL_LOCATION, || Writer::spawn(setup.library, &options))
    }

    fn inject_fault(&mut self, fault: Fault) {
        match fault {
            Fault::Crash => self.servers[0].kill(),
            Fault::Switchover => {
                self.connect_to_sentinel(0).wait_for_reply(&format!("SENTINEL FAILOVER {GROUP_NAME}"), "OK")
            }
            Fault::Freeze => self.servers[0].signal(Signal::SIGSTOP),
            Fault::HostLoss => self.network.cut_links(&list_links(0)),
        }
    }

    /// Returns the host of the master that has replaced the initial one.
    fn wait_for_new_master(&self) -> usize {
        let mut sentinel = self.connect_to_sentinel(1);
        wait_for("the group has a new master", || {
            let reply =
                render_reply(&sentinel.call_args(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", GROUP_NAME]));
            HOSTS.into_iter().skip(1).find(|&host| reply.contains(&format!("'{}'", get_ip(host))))
        })
    }
}

/// Returns each client's outage in milliseconds, which is infinite if the client does not recover.
fn measure_round(kvd: &Path, fault: Fault, setups: &[ClientSetup]) -> Result<Vec<f64>> {
    let mut group = Group::start(kvd);
    group.wait_until_protected();
    let mut writers = Vec::from_iter(setups.iter().map(|setup| group.start_writer(setup)));
    let count_acks = |writers: &mut [Writer]| {
        Vec::from_iter(writers.iter_mut().map(|writer| writer.read_ack_times().len()))
    };
    wait_until("every client writes", || {
        count_acks(&mut writers).iter().all(|&count| count >= STEADY_ACK_COUNT)
    });
    // The load of the clients' startup may have removed a member.
    group.wait_until_protected();

    let counts_at_fault = count_acks(&mut writers);
    let deadline = Instant::now() + RECOVERY_TIMEOUT;
    group.inject_fault(fault);
    let new_master = group.wait_for_new_master();
    let counts_at_switch = count_acks(&mut writers);
    let recovery_flags = loop {
        sleep(Duration::from_millis(200));
        let counts = count_acks(&mut writers).into_iter().zip(&counts_at_switch);
        let flags = Vec::from_iter(counts.map(|(count, old_count)| count >= old_count + STEADY_ACK_COUNT));
        if !flags.contains(&false) || Instant::now() > deadline {
            break flags;
        }
    };

    let mut master = group.network.run_in_namespace(new_master, || group.servers[new_master].connect());
    let mut outages = Vec::new();
    for (index, writer) in writers.iter_mut().enumerate() {
        outages.push(match recovery_flags[index] {
            true => find_longest_gap(&writer.read_ack_times()[counts_at_fault[index] - 1..]),
            false => f64::INFINITY,
        });
        let lost_count = writer.count_lost_writes(&mut master);
        let key = setups[index].build_key();
        ensure!(
            lost_count == 0,
            "after {fault:?}, the master lacks {lost_count} acknowledged writes of {key}"
        );
    }
    Ok(outages)
}

/// Splits `setups` into those that run concurrently. node-redis uses over 100 ms of CPU time to reconnect, which
/// would lengthen the other clients' outages where those are as short as that.
fn split_into_batches(setups: &[ClientSetup], fault: Fault) -> Vec<&[ClientSetup]> {
    let is_short = matches!(fault, Fault::Crash | Fault::Switchover);
    let runs_alone = |setup: &ClientSetup| is_short && matches!(setup.library, ClientLibrary::NodeRedis);
    setups.chunk_by(|first, second| !runs_alone(first) && !runs_alone(second)).collect()
}

fn find_longest_gap(times: &[f64]) -> f64 {
    times.array_windows().map(|[earlier, later]| later - earlier).fold(0.0, f64::max)
}

fn format_outage(milliseconds: f64) -> String {
    match milliseconds {
        ..999.5 => format!("{milliseconds:.0} ms"),
        f64::INFINITY => format!("over {} s", RECOVERY_TIMEOUT.as_secs()),
        _ => format!("{:.1} s", milliseconds / 1e3),
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let setups = Vec::from_iter(LIBRARIES.into_iter().flat_map(|(library, selector)| {
        [None, Some(read_block(PAGE, selector))].map(|example| ClientSetup { library, example })
    }));
    let mut rows = Vec::from_iter(
        setups.iter().map(|setup| format!("| {} | {} |", setup.library.name(), setup.get_settings_label())),
    );
    for (fault, label) in FAULTS {
        let mut rounds = Vec::new();
        for _ in 0..bench.options.rounds.unwrap_or(DEFAULT_ROUND_COUNT) {
            let mut outages = Vec::new();
            for batch in split_into_batches(&setups, fault) {
                outages.extend(measure_round(bench.kvd_path(), fault, batch)?);
            }
            eprintln!("{label}: {}", Vec::from_iter(outages.iter().copied().map(format_outage)).join(", "));
            rounds.push(outages);
        }
        for (index, row) in rows.iter_mut().enumerate() {
            let median = compute_median(rounds.iter().map(|outages| outages[index]).collect());
            *row += &format!(" {} |", format_outage(median));
        }
    }
    println!("| Client | Settings | {} |", FAULTS.map(|(_, label)| label).join(" | "));
    println!("|---|---|{}\n{}", "--:|".repeat(FAULTS.len()), rows.join("\n"));
    println!("\nNo acknowledged write was lost.");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outage_is_the_longest_gap_between_acknowledgements() {
        assert_eq!(format_outage(find_longest_gap(&[10.0, 15.0, 47.2, 52.0])), "32 ms");
        assert_eq!(format_outage(find_longest_gap(&[10.0, 1240.0, 1245.0])), "1.2 s");
    }

    #[test]
    fn median_is_capped_if_most_rounds_do_not_recover() {
        assert_eq!(format_outage(compute_median(vec![f64::INFINITY, 20.0, f64::INFINITY])), "over 12 s");
    }

    #[test]
    fn every_library_has_an_example() {
        for (_, selector) in LIBRARIES {
            assert!(read_block(PAGE, selector).contains("master"));
        }
    }
}
