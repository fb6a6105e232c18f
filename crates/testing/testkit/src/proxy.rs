//! A TCP proxy on loopback that adds latency and limits bandwidth.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const CHUNK_BYTES: usize = 16 * 1024;
const MAX_QUEUED_CHUNKS: usize = 256;

/// The latency and bandwidth limit that a proxy applies to each direction of each connection.
#[derive(Debug, Clone, Copy, Default)]
pub struct LinkProfile {
    pub round_trip: Duration,
    pub bytes_per_second: Option<u32>,
}

/// A running proxy. It accepts connections until it is dropped.
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
}

impl Proxy {
    pub fn start(target: SocketAddr, profile: LinkProfile) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("cannot listen on loopback");
        let address = listener.local_addr().expect("a listener has an address");
        let is_stopped = Arc::new(AtomicBool::new(false));
        let proxy = Self { address, is_stopped: is_stopped.clone() };
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !is_stopped.load(SeqCst)).flatten() {
                let Ok(server) = TcpStream::connect(target) else { continue };
                let client = Arc::new(client);
                let server = Arc::new(server);
                // The TCP handshake takes one round trip.
                let established_at = Instant::now() + profile.round_trip;
                forward_bytes(client.clone(), server.clone(), profile, established_at);
                forward_bytes(server, client, profile, established_at);
            }
        });
        proxy
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn forward_bytes(
    source: Arc<TcpStream>,
    destination: Arc<TcpStream>,
    profile: LinkProfile,
    established_at: Instant,
) {
    let (sender, chunks) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
    let _ = destination.set_nodelay(true);
    thread::spawn(move || {
        let mut buffer = [0; CHUNK_BYTES];
        while let Ok(length @ 1..) = (&*source).read(&mut buffer) {
            let deliver_at = Instant::now().max(established_at) + profile.round_trip / 2;
            if sender.send((deliver_at, buffer[..length].to_vec())).is_err() {
                return;
            }
        }
    });
    thread::spawn(move || {
        for (deliver_at, chunk) in chunks {
            let transfer_time =
                profile.bytes_per_second.map(|rate| Duration::from_secs(chunk.len() as u64) / rate);
            thread::sleep(
                deliver_at.saturating_duration_since(Instant::now()) + transfer_time.unwrap_or_default(),
            );
            if (&*destination).write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = destination.shutdown(Shutdown::Both);
    });
}
