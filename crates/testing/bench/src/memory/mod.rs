//! Measurements of resident memory, and of the stalls that allocating and freeing it cause.

pub mod churn;
pub mod sizes;
pub mod stalls;

use std::fmt::Write as _;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvd_testkit::{Client, Server, ServerBuilder, TIMEOUT};

use crate::Bench;
use crate::replies::ReplyCounter;
use crate::scenarios::read_memory_bytes;

/// A batch ends at whichever limit it reaches first.
const BATCH_KEYS: usize = 100;
const BATCH_BYTES: usize = 64 * 1024;

/// A server, and a connection that sends it one batch at a time.
struct MeasuredServer {
    server: Server,
    client: Client,
    socket: TcpStream,
    is_peer: bool,
    /// Resident bytes before it had any data.
    baseline_bytes: f64,
    /// The latency of each batch.
    latencies: Vec<Duration>,
}

impl MeasuredServer {
    fn start(builder: ServerBuilder, is_peer: bool) -> Result<Self> {
        let server = builder.start();
        let client = server.connect();
        let socket = TcpStream::connect(server.address())?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { server, client, socket, is_peer, baseline_bytes: 0.0, latencies: Vec::new() })
    }

    /// Sends `command` for each of `indexes`. In it, `%k` is the index divided by `member_count`, as ten
    /// digits, `%m` is the remainder, and `%v` is a value. An `MSET` takes all the keys of its batch.
    fn send(
        &mut self,
        command: &str,
        shape: DataShape,
        indexes: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        let value = "v".repeat(shape.value_len);
        let mut indexes = indexes.into_iter().peekable();
        let mut bytes = Vec::new();
        let mut text = String::new();
        let mset_arguments = command.strip_prefix("MSET");
        let parts = Vec::from_iter(mset_arguments.unwrap_or(command).split('%'));
        while indexes.peek().is_some() {
            text.replace_range(.., if mset_arguments.is_some() { "MSET" } else { "" });
            for index in indexes.by_ref().take(BATCH_KEYS.min(BATCH_BYTES / value.len().max(1) + 1)) {
                text.push_str(parts[0]);
                for (placeholder, suffix) in parts[1..].iter().map(|part| part.split_at(1)) {
                    match placeholder {
                        "k" => write!(text, "{:010}", index / shape.member_count)?,
                        "m" => write!(text, "{}", index % shape.member_count)?,
                        _ => text.push_str(&value),
                    }
                    text.push_str(suffix);
                }
                text.extend(mset_arguments.is_none().then_some('\n'));
            }
            bytes.clear();
            let encode = |line: &&str| kvd_resp::encode_request(&mut bytes, line.split(' '));
            let command_count = text.lines().inspect(encode).count();
            self.send_batch(&bytes, command_count)?;
        }
        Ok(())
    }

    fn send_batch(&mut self, requests: &[u8], command_count: usize) -> Result<()> {
        let mut replies = ReplyCounter::new(true);
        let mut input = Vec::new();
        let mut buffer = [0; 4096];
        let start = Instant::now();
        self.socket.write_all(requests)?;
        while replies.reply_count < command_count {
            let len = match self.socket.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && start.elapsed() < TIMEOUT => continue,
                result => result?,
            };
            ensure!(len > 0, "the server closed the connection");
            input.extend_from_slice(&buffer[..len]);
            input = replies.scan(&input)?.to_vec();
        }
        self.latencies.push(start.elapsed());
        Ok(())
    }

    /// Returns the resident bytes above the baseline, after `settle_duration`. Peers get `MEMORY PURGE`
    /// first.
    fn measure_resident_bytes(&mut self, settle_duration: Duration) -> Result<f64> {
        std::thread::sleep(settle_duration);
        if self.is_peer {
            self.client.assert_reply("MEMORY PURGE", "OK");
        }
        Ok(read_memory_bytes(&self.server, "VmRSS:")? - self.baseline_bytes)
    }
}

#[derive(Clone, Copy)]
struct DataShape {
    member_count: usize,
    value_len: usize,
}

const fn build_string_shape(value_len: usize) -> DataShape {
    DataShape { member_count: 1, value_len }
}

/// Each column's name, how its server is started, and whether that is a peer.
fn build_columns(bench: &Bench) -> Vec<(&'static str, ServerBuilder, bool)> {
    let create_builder_without_aof = |program| ServerBuilder::server(program).args(["--appendonly", "no"]);
    let mut columns = vec![("kvd", create_builder_without_aof(bench.kvd_path()), false)];
    columns.extend(
        (!bench.options.no_log).then(|| ("kvd with AOF", ServerBuilder::server(bench.kvd_path()), false)),
    );
    columns.extend(
        bench.programs[1..].iter().map(|(name, program)| (*name, create_builder_without_aof(program), true)),
    );
    columns
}

fn print_heading(bench: &Bench, labels: [&str; 2]) {
    let names = Vec::from_iter(build_columns(bench).into_iter().map(|(name, ..)| name));
    println!("| {} | {} | Ratio |", labels.join(" | "), names.join(" | "));
    println!("|---|---|{}", "--:|".repeat(names.len() + 1));
}

/// Prints a row for each label, from each column's values. The ratio is kvd's value divided by the better
/// peer's.
fn print_rows(bench: &Bench, name: &str, labels: impl IntoIterator<Item: AsRef<str>>, columns: &[Vec<f64>]) {
    for (row, label) in labels.into_iter().enumerate() {
        let cells = String::from_iter(columns.iter().map(|column| format!(" {:.1} |", column[row])));
        let peers = columns.iter().rev().take(bench.programs.len() - 1);
        let best_peer = peers.map(|column| column[row]).reduce(f64::min).filter(|&best_peer| best_peer > 0.0);
        let ratio =
            best_peer.map(|best_peer| format!("{:.2}", columns[0][row] / best_peer)).unwrap_or_default();
        println!("| {name} | {} |{cells} {ratio} |", label.as_ref());
    }
}

/// Measures all servers concurrently, which does not affect memory measurements.
fn measure_concurrently(
    bench: &Bench,
    measure: impl Fn(&mut MeasuredServer) -> Result<Vec<f64>> + Sync,
) -> Result<Vec<Vec<f64>>> {
    measure_in_mode(bench, false, measure)
}

/// [`measure_concurrently`], with each server as a cluster of one node if `is_cluster`.
fn measure_in_mode(
    bench: &Bench,
    is_cluster: bool,
    measure: impl Fn(&mut MeasuredServer) -> Result<Vec<f64>> + Sync,
) -> Result<Vec<Vec<f64>>> {
    let run = |name, builder, is_peer| {
        let builder = if is_cluster { crate::cluster::enable_cluster_mode(name, builder) } else { builder };
        let mut server = MeasuredServer::start(crate::bloom::add_module(name, builder), is_peer)?;
        if is_cluster {
            crate::cluster::assign_all_slots(&server.server);
        }
        server.baseline_bytes = server.measure_resident_bytes(Duration::from_millis(200))?;
        measure(&mut server)
    };
    std::thread::scope(|scope| {
        let spawn_measurement =
            |(name, builder, is_peer)| scope.spawn(move || run(name, builder, is_peer).context(name));
        let threads = Vec::from_iter(build_columns(bench).into_iter().map(spawn_measurement));
        threads.into_iter().map(|thread| thread.join().expect("a measurement does not panic")).collect()
    })
}

fn scale_count(bench: &Bench, count: usize) -> usize {
    ((count as f64 * bench.options.scale) as usize).max(1)
}
