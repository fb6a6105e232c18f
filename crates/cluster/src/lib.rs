//! A node's part in a cluster, as a state machine without I/O.
//!
//! A shard is a protected group, whose configuration also holds its slots. So failover is that of
//! [`kvd_failover`], and there is no global consensus: the topology is the set of decided configurations.
//!
//! | Module | Its job |
//! |---|---|
//! | `topology` | The node records, configurations and slot owners that this node knows, merged by version |
//! | `gossip` | The links that spread the topology |
//! | `membership` | This node's identity and shard: `MEET`, `FORGET`, `RESET` and `REPLICATE` |
//! | `monitor` | A voter, a coordinator and a failure detector for each shard that has selected this node |
//! | `slots` | A master's changes to its shard's slots: claims and handovers |
//! | `routing`, `view` | What the engine and the commands need to know |
//! | `nodes_file`, `persistence` | What the node stores |

#![warn(missing_docs)]

mod cluster;
mod context;
mod gossip;
mod io;
mod log_event;
mod membership;
mod monitor;
mod nodes_file;
mod persistence;
mod record;
mod request;
mod routing;
mod slots;
mod topology;
mod view;

pub use kvd_failover::{HandoverId, NodeId};

pub use self::cluster::Cluster;
pub use self::gossip::{BusMessage, GossipLinkStatus};
pub use self::io::{Action, Input, LinkKind, Settings};
pub use self::log_event::LogEvent;
pub use self::nodes_file::{NodesFile, NodesFileError};
pub use self::persistence::PersistentState;
pub use self::record::{NodeAddress, NodeRecord};
pub use self::request::{FailoverMode, Request, RequestError, RequestId};
pub use self::routing::{Route, Routing, TermRouting};
pub use self::slots::{
    HandoverDirection, HandoverError, HandoverState, HandoverStatus, SlotRules, TransferOffer,
};
pub use self::topology::Health;
pub use self::view::{ClusterView, NodeView, ShardView};

/// Identifies a shard. It is the id of its protected group.
pub type ShardId = kvd_failover::GroupId;

const fn ms(millis: u64) -> std::time::Duration {
    std::time::Duration::from_millis(millis)
}

/// A hash that is equal on every node, whatever its platform or release.
fn compute_stable_hash(texts: &[&str], numbers: &[u64]) -> u64 {
    use std::hash::Hasher;
    let mut hasher = siphasher::sip::SipHasher13::new();
    texts.iter().for_each(|text| hasher.write(text.as_bytes()));
    numbers.iter().for_each(|number| hasher.write(&number.to_le_bytes()));
    hasher.finish()
}
