//! Real processes and a blocking client, for tests and benchmarks.
//!
//! Every failure panics with its cause, and a failing test prints the logs of its servers.
//!
//! ```no_run
//! use kvd_testkit::{ServerBuilder, wait_until};
//!
//! let master = ServerBuilder::server("target/debug/kvd").start();
//! let replica = ServerBuilder::server("target/debug/kvd").replica_of(&master).start();
//! let mut client = master.connect();
//! client.assert_reply("HSET h a 1", "1");
//! client.assert_transcript(
//!     "HGETALL h => ['a', '1']
//!      GET h => -WRONGTYPE ...
//!      GET missing => nil",
//! );
//! replica.wait_for_master_link();
//! wait_until("the replica has the hash", || replica.connect().call_int("EXISTS h") == 1);
//! ```

pub mod blocks;
mod client;
mod cluster;
mod cluster_client;
mod disk;
mod files;
mod namespace;
pub mod network;
mod peer;
mod port;
mod preload;
mod process;
mod proxy;
mod render;
mod server;
mod tls;
mod writer;

use std::time::{Duration, Instant};

pub use client::Client;
pub use cluster::{Cluster, NodeLine, read_cluster_nodes};
pub use cluster_client::{ClusterClient, ClusterWriter};
pub use disk::{Disk, PowerLossMode};
pub use files::{copy_data_files, erase_data_files};
pub use kvd_resp::Value;
pub use namespace::NetworkNamespace;
pub use nix::sys::signal::Signal;
pub use peer::{MissingToolError, Peer};
pub use port::Port;
pub use process::{Process, run_program};
pub use proxy::{LinkProfile, Proxy};
pub use render::render_reply;
pub use server::{Server, ServerBuilder};
pub use tls::{CERTIFICATE_HOST_NAME, Certificates, TlsClient};
pub use writer::{ClientLibrary, Writer, WriterOptions};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../..");

/// The timeout of every wait. Only a failing test reaches it, so it is long enough for an overloaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Returns [`TIMEOUT`], multiplied by `KVD_TIMEOUT_FACTOR` if that is set, as it is under valgrind.
fn get_timeout() -> Duration {
    let factor = std::env::var("KVD_TIMEOUT_FACTOR").map(|text| text.parse());
    TIMEOUT * factor.unwrap_or(Ok(1)).expect("KVD_TIMEOUT_FACTOR must be a positive integer")
}

/// Polls until `condition` is true. Panics with `description` after [`TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}

/// Polls until `probe` returns a value. Panics with `description` after [`TIMEOUT`].
#[track_caller]
pub fn wait_for<T>(description: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll_until_timeout(probe) else {
        panic!("timed out after {:?} while waiting until {description}", get_timeout())
    };
    value
}

fn poll_until_timeout<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started_at = Instant::now();
    loop {
        let result = probe();
        if result.is_some() || started_at.elapsed() > get_timeout() {
            return result;
        }
        std::thread::sleep(
            (started_at.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
}
