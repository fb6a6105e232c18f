//! The load generator: each connection sends a batch, waits for its replies, and sends the next.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use kvd_testkit::TIMEOUT;
use mio::{Events, Interest, Poll, Token};

use crate::replies::ReplyCounter;
use crate::requests::Requests;
use crate::socket::{ClientSocket, Target};

const SUBSCRIBE: &[u8] = b"SUBSCRIBE news\r\n";
const HELLO: &[u8] = b"HELLO 3\r\n";

pub struct Generator<'a> {
    requests: &'a Requests,
    next_batch: usize,
    poll: Poll,
    /// The senders, then the subscribers.
    connections: Vec<Connection<'a>>,
    sender_count: usize,
    buffer: Vec<u8>,
    /// Zero by default: waking a sleeping generator would count as the server's CPU time.
    pub poll_timeout: Duration,
    max_latency: Duration,
    /// In nanoseconds.
    latencies: Histogram<u32>,
}

impl<'a> Generator<'a> {
    /// Each subscriber must receive one message for every command.
    pub fn new(
        target: impl Into<Target>,
        requests: &'a Requests,
        sender_count: usize,
        subscriber_count: usize,
        allows_misses: bool,
    ) -> Result<Self> {
        let target = target.into();
        let poll = Poll::new()?;
        let mut connections = Vec::new();
        for index in 0..sender_count + subscriber_count {
            let mut socket = ClientSocket::open(&target)?;
            poll.registry().register(socket.source(), Token(index), Interest::READABLE)?;
            let (unsent, expected_reply_count) =
                if index < sender_count { (&[][..], 0) } else { (SUBSCRIBE, 1) };
            connections.push(Connection {
                socket,
                unsent,
                expected_reply_count,
                sent_at: Duration::ZERO,
                partial_line: Vec::new(),
                replies: ReplyCounter::new(allows_misses),
            });
        }
        let mut generator = Self {
            requests,
            next_batch: 0,
            poll,
            connections,
            sender_count,
            buffer: vec![0; 256 << 10],
            poll_timeout: Duration::ZERO,
            max_latency: Duration::ZERO,
            latencies: Histogram::new_with_max(TIMEOUT.as_nanos() as u64, 2)?,
        };
        generator.run(|_, _| false)?;
        Ok(generator)
    }

    pub fn enable_resp3(&mut self) -> Result<()> {
        self.send_to_connections(0, HELLO)
    }

    pub fn send_to_subscribers(&mut self, command: &'a str) -> Result<()> {
        self.send_to_connections(self.sender_count, command.as_bytes())
    }

    /// Sends `request` on each connection from `first_index` on, and waits for the replies.
    fn send_to_connections(&mut self, first_index: usize, request: &'a [u8]) -> Result<()> {
        for connection in &mut self.connections[first_index..] {
            connection.unsent = request;
            connection.expected_reply_count += 1;
        }
        self.run(|_, _| false).map(drop)
    }

    /// Sends every batch once.
    pub fn run_once(&mut self) -> Result<usize> {
        let batch_count = self.requests.batch_count();
        self.run(|next_batch, _| next_batch < batch_count)
    }

    /// Sends for `duration`, waits for all replies, and returns the number of commands.
    pub fn run_for(&mut self, duration: Duration) -> Result<usize> {
        self.run(|_, elapsed| elapsed < duration)
    }

    /// Returns the maximum batch latency since the last call.
    pub fn take_max_latency(&mut self) -> Duration {
        std::mem::take(&mut self.max_latency)
    }

    /// Returns the median batch latency since the last [`Generator::take_p99`].
    pub fn get_p50(&self) -> Duration {
        Duration::from_nanos(self.latencies.value_at_quantile(0.5))
    }

    /// Returns the 99th percentile of the batch latency since the last call.
    pub fn take_p99(&mut self) -> Duration {
        let p99 = Duration::from_nanos(self.latencies.value_at_quantile(0.99));
        self.latencies.reset();
        p99
    }

    fn run(&mut self, should_continue: impl Fn(usize, Duration) -> bool) -> Result<usize> {
        let mut events = Events::with_capacity(self.connections.len());
        let start = Instant::now();
        let mut elapsed = Duration::ZERO;
        let mut last_reply_at = Duration::ZERO;
        let mut command_count = 0;
        loop {
            for index in 0..self.connections.len() {
                if index < self.sender_count
                    && self.connections[index].is_idle()
                    && should_continue(self.next_batch, elapsed)
                {
                    command_count += self.start_batch(index);
                    self.connections[index].sent_at = elapsed;
                }
                self.connections[index].send()?;
            }
            if self.connections.iter().all(Connection::is_idle) {
                return Ok(command_count);
            }
            self.poll.poll(&mut events, Some(self.poll_timeout))?;
            elapsed = start.elapsed();
            for event in &events {
                let connection = &mut self.connections[event.token().0];
                connection.receive(&mut self.buffer)?;
                let latency = elapsed.saturating_sub(connection.sent_at);
                self.max_latency = self.max_latency.max(latency);
                if connection.is_idle() && event.token().0 < self.sender_count {
                    self.latencies.saturating_record(latency.as_nanos() as u64);
                }
                last_reply_at = elapsed;
            }
            ensure!(elapsed - last_reply_at < TIMEOUT, "the server sent no reply for {TIMEOUT:?}");
        }
    }

    fn start_batch(&mut self, index: usize) -> usize {
        let (bytes, command_count) = self.requests.get_batch(self.next_batch);
        self.next_batch += 1;
        self.connections[index].unsent = bytes;
        self.connections[index].expected_reply_count += command_count;
        self.connections[self.sender_count..]
            .iter_mut()
            .for_each(|subscriber| subscriber.expected_reply_count += command_count);
        command_count
    }
}

struct Connection<'a> {
    socket: ClientSocket,
    unsent: &'a [u8],
    /// The total since the connection was opened.
    expected_reply_count: usize,
    /// When the last batch was sent, relative to the start of the run.
    sent_at: Duration,
    /// The incomplete last line of the previous read.
    partial_line: Vec<u8>,
    replies: ReplyCounter,
}

impl Connection<'_> {
    fn is_idle(&self) -> bool {
        self.replies.reply_count == self.expected_reply_count
    }

    fn send(&mut self) -> Result<()> {
        self.unsent = &self.unsent[self.socket.send(self.unsent)?..];
        Ok(())
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<()> {
        loop {
            let partial_len = self.partial_line.len();
            buffer[..partial_len].copy_from_slice(&self.partial_line);
            let (len, has_more) = self.socket.receive(&mut buffer[partial_len..])?;
            self.replies.scan(&buffer[..partial_len + len])?.clone_into(&mut self.partial_line);
            ensure!(self.replies.reply_count <= self.expected_reply_count, "more replies than commands");
            if !has_more {
                return Ok(());
            }
        }
    }
}
