//! kvd's CPU time per command, relative to that of a server that only replies.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use kvd_resp::{Protocol, Reply};
use kvd_testkit::ServerBuilder;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use nix::time::ClockId;

use crate::generator::Generator;
use crate::requests::Requests;
use crate::sampling::{Sample, sample_round_robin};
use crate::workloads::{WORKLOADS, Workload};
use crate::{Bench, WARM_UP_DURATION, compute_median, load_dataset, read_cpu_time};

const SELECTED_WORKLOADS: &[&str] = &["basic-get-p32", "basic-set-p32", "basic-get-p1", "basic-set-p1"];
const LISTENER_TOKEN: Token = Token(usize::MAX);
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// An epoll loop that parses nothing: it sends the same reply for every `request_len` bytes.
struct ReplyOnlyServer {
    address: SocketAddr,
    should_stop: Arc<AtomicBool>,
    thread: JoinHandle<Result<()>>,
}

impl ReplyOnlyServer {
    fn start(request_len: usize, reply: Vec<u8>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = listener.local_addr()?;
        let should_stop = Arc::<AtomicBool>::default();
        let stop_flag = should_stop.clone();
        let thread = std::thread::spawn(move || serve_clients(listener, request_len, &reply, &stop_flag));
        Ok(Self { address, should_stop, thread })
    }

    fn stop(self) -> Result<()> {
        self.should_stop.store(true, Relaxed);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// The server is this process's only thread other than the caller, so its time is the difference.
fn read_reply_only_cpu_time() -> Result<Duration> {
    let process_time = Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?);
    Ok(process_time.saturating_sub(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into()))
}

fn serve_clients(
    mut listener: TcpListener,
    request_len: usize,
    reply: &[u8],
    should_stop: &AtomicBool,
) -> Result<()> {
    let mut poll = Poll::new()?;
    poll.registry().register(&mut listener, LISTENER_TOKEN, Interest::READABLE)?;
    let mut events = Events::with_capacity(1024);
    let mut input = vec![0; 64 << 10];
    let replies = reply.repeat(input.len() / request_len + 1);
    // Each with the length of its incomplete request.
    let mut connections: Vec<(TcpStream, usize)> = Vec::new();
    while !should_stop.load(Relaxed) {
        poll.poll(&mut events, Some(STOP_CHECK_INTERVAL))?;
        for event in &events {
            let Some((stream, partial_len)) = connections.get_mut(event.token().0) else {
                while let Ok((mut stream, _)) = listener.accept() {
                    stream.set_nodelay(true)?;
                    poll.registry().register(&mut stream, Token(connections.len()), Interest::READABLE)?;
                    connections.push((stream, 0));
                }
                continue;
            };
            let len = match stream.read(&mut input) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                result => *partial_len + result?,
            };
            *partial_len = len % request_len;
            stream.write_all(&replies[..len / request_len * reply.len()])?;
        }
    }
    Ok(())
}

/// Returns the samples of kvd and those of the server that only replies.
fn measure(workload: &Workload, bench: &Bench) -> Result<Vec<Vec<Sample>>> {
    let requests = Requests::build_load(workload);
    let (batch, command_count) = requests.get_batch(0);
    let mut reply = Reply::new(Protocol::Resp2);
    match workload.commands[0].starts_with("GET") {
        true => reply.write_bulk(vec![b'x'; workload.value_len]),
        false => reply.write_status("OK"),
    }
    let builder = ServerBuilder::server(bench.kvd_path()).args(["--appendonly", "no"]);
    let kvd = bench.affinity.start_server(builder)?;
    load_dataset(&kvd, Requests::build_setup(workload))?;
    let reply_only = bench
        .affinity
        .run_on_server_core(|| ReplyOnlyServer::start(batch.len() / command_count, reply.bytes))??;
    let mut generators = Vec::new();
    for address in [kvd.address(), reply_only.address] {
        let mut generator = Generator::new(address, &requests, workload.connection_count, 0, false)?;
        generator.run_for(WARM_UP_DURATION)?;
        generators.push(generator);
    }
    let samples = sample_round_robin(generators.len(), &bench.options, |index| {
        let read_cpu_time = || if index == 0 { read_cpu_time(&kvd) } else { read_reply_only_cpu_time() };
        let cpu_before = read_cpu_time()?;
        let start = Instant::now();
        let command_count = generators[index].run_for(bench.options.seconds)?;
        let cpu_time = read_cpu_time()?.saturating_sub(cpu_before);
        Ok(Sample::new(command_count, cpu_time, start.elapsed(), &mut generators[index]))
    });
    reply_only.stop().and(samples)
}

pub fn run(bench: &Bench) -> Result<()> {
    println!("| Workload | kvd, ns | Only replying, ns | Ratio |\n|---|--:|--:|--:|");
    for workload in WORKLOADS.iter().filter(|workload| SELECTED_WORKLOADS.contains(&workload.name)) {
        let samples = measure(workload, bench)?;
        let [kvd_ns, reply_only_ns] =
            [0, 1].map(|index| compute_median(samples[index].iter().map(|sample| sample.cpu_ns).collect()));
        println!("| {} | {kvd_ns:.0} | {reply_only_ns:.0} | {:.2} |", workload.name, kvd_ns / reply_only_ns);
    }
    Ok(())
}
