//! Host names, resolved by the C library's `getaddrinfo`.
//!
//! That call cannot be cancelled, and blocks while a DNS server does not respond. So each lookup has its own
//! thread, outside tokio's blocking pool, and callers share recent lookups to bound the thread count.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A caller joins a running lookup that is younger than this. An older one may be waiting for a lost reply.
const SHARING_PERIOD: Duration = Duration::from_secs(1);

/// A failed lookup, which every caller that shares the lookup gets a clone of.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot resolve {host}: {cause}")]
struct LookupError {
    host: String,
    cause: Arc<io::Error>,
}

type LookupResult = Result<Vec<IpAddr>, LookupError>;
type Callback = Box<dyn FnOnce(LookupResult) + Send>;

struct Lookup {
    host: String,
    started_at: Instant,
    callbacks: Vec<Callback>,
}

static RUNNING_LOOKUPS: Mutex<Vec<Lookup>> = Mutex::new(Vec::new());

/// Returns the addresses of a host name, IPv4 first, or `host` itself if it is an IP address. Nothing is
/// cached: lookups are made when an address may just have changed.
pub async fn resolve_host(host: &str) -> io::Result<Vec<IpAddr>> {
    let (sender, receiver) = oneshot::channel();
    start_lookup(host, Box::new(|result| _ = sender.send(result)))?;
    receiver.await.map_err(io::Error::other)?.map_err(io::Error::other)
}

/// Like [`resolve_host`], but blocks the calling thread for at most `timeout`.
pub(crate) fn resolve_host_blocking(host: &str, timeout: Duration) -> io::Result<Vec<IpAddr>> {
    let (sender, receiver) = mpsc::channel();
    start_lookup(host, Box::new(move |result| _ = sender.send(result)))?;
    let result = receiver.recv_timeout(timeout).map_err(|_| {
        io::Error::new(io::ErrorKind::TimedOut, format!("cannot resolve {host} within {timeout:?}"))
    })?;
    result.map_err(io::Error::other)
}

fn start_lookup(host: &str, callback: Callback) -> io::Result<()> {
    if let Ok(address) = host.parse() {
        return Ok(callback(Ok(vec![address])));
    }
    let mut lookups = RUNNING_LOOKUPS.lock();
    let is_shareable =
        |lookup: &&mut Lookup| lookup.host == host && lookup.started_at.elapsed() < SHARING_PERIOD;
    if let Some(lookup) = lookups.iter_mut().find(is_shareable) {
        return Ok(lookup.callbacks.push(callback));
    }
    let thread_host = host.to_owned();
    let started_at = Instant::now();
    std::thread::Builder::new().name("dns".into()).spawn(move || run_lookup(&thread_host, started_at))?;
    lookups.push(Lookup { host: host.into(), started_at, callbacks: vec![callback] });
    Ok(())
}

fn run_lookup(host: &str, started_at: Instant) {
    let result =
        (host, 0).to_socket_addrs().map_err(|error| LookupError { host: host.into(), cause: error.into() });
    let result = result.map(|addresses| {
        let mut addresses = Vec::from_iter(addresses.map(|address| address.ip()));
        addresses.sort_by_key(IpAddr::is_ipv6);
        addresses
    });
    let mut lookups = RUNNING_LOOKUPS.lock();
    // A success answers every caller. Otherwise one whose timeout is shorter than a lookup, as when the
    // first of two DNS servers does not respond, would never get an answer.
    for lookup in lookups.iter_mut().filter(|lookup| lookup.host == host) {
        if result.is_ok() || lookup.started_at == started_at {
            lookup.callbacks.drain(..).for_each(|callback| callback(result.clone()));
        }
    }
    // A lookup that was answered early stays listed, and later callers may still join it.
    lookups.retain(|lookup| lookup.host != host || lookup.started_at != started_at);
}
