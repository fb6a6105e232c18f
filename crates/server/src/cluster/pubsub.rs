//! Sends published messages to the other nodes: `PUBLISH` to all of them, and `SPUBLISH` to those of this shard.
//!
//! They are not replicated, so a replica gets each one once. As on one server, delivery is at most once, in the
//! order of publication, and after the commit of the writes that precede the message.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kvd_cluster::{Health, NodeId};
use kvd_config::Endpoint;
use kvd_net::Client;
use kvd_resp::{Value, encode_request};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::AbortHandle;

use super::bus::LinkKind;
use crate::Server;

const PUBLISH: &[u8] = b"publish";
const SHARD_PUBLISH: &[u8] = b"spublish";
/// Messages are dropped while more than this waits for the commit, or for one node. The nodes share the buffers.
const MAX_QUEUED_BYTES: usize = 256 * 1024 * 1024;
/// The channel, the framing, and what one read may bring of the next message.
const MESSAGE_OVERHEAD_FACTOR: usize = 4;
const RECONNECT_DELAY: Duration = Duration::from_millis(100);

/// The messages that this node's clients have published, and that no link has yet.
#[derive(Default)]
pub struct Publisher {
    queue: Mutex<PendingMessages>,
    message_added: Notify,
    /// Counts each time that messages were dropped because a queue was full.
    pub overflow_count: AtomicUsize,
}

/// Encoded messages.
#[derive(Default)]
struct PendingMessages {
    /// Those for the nodes of other shards.
    cluster_bytes: Vec<u8>,
    /// Those for the nodes of this shard, which are all of them.
    shard_bytes: Vec<u8>,
    /// That of the commit barrier when they were published.
    generation: u64,
}

struct OutgoingLink {
    address: Endpoint,
    sender: UnboundedSender<Bytes>,
    queued_bytes: Arc<AtomicUsize>,
    task: AbortHandle,
    opened_at: Instant,
}

impl Drop for OutgoingLink {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Server {
    pub fn queue_published_message(&self, is_sharded: bool, channel: &[u8], message: &[u8]) {
        let publisher = &self.cluster().publisher;
        let queue = &mut *publisher.queue.lock();
        let generation = self.daemon.barrier.generation();
        if queue.generation != generation {
            *queue = PendingMessages { generation, ..PendingMessages::default() };
        }
        let start = queue.shard_bytes.len();
        if start > MAX_QUEUED_BYTES {
            publisher.overflow_count.fetch_add(1, Relaxed);
            return;
        }
        encode_request(
            &mut queue.shard_bytes,
            [if is_sharded { SHARD_PUBLISH } else { PUBLISH }, channel, message],
        );
        if !is_sharded {
            queue.cluster_bytes.extend_from_slice(&queue.shard_bytes[start..]);
        }
        if start == 0 {
            publisher.message_added.notify_one();
        }
    }
}

pub async fn forward_messages(server: Arc<Server>) {
    let publisher = &server.cluster().publisher;
    let mut links = HashMap::new();
    loop {
        publisher.message_added.notified().await;
        // Under the lock, the offset includes the rest of a transaction or script that has published.
        let (messages, offset) = {
            let engine = server.daemon.engine.lock().await;
            (std::mem::take(&mut *publisher.queue.lock()), engine.db().stream().offset())
        };
        if server.daemon.barrier.wait_for_commit(offset, messages.generation).await {
            distribute_messages(&server, &mut links, messages);
        }
    }
}

fn distribute_messages(
    server: &Arc<Server>,
    links: &mut HashMap<NodeId, OutgoingLink>,
    messages: PendingMessages,
) {
    let view = server.build_cluster_view();
    let [cluster_bytes, shard_bytes] = [messages.cluster_bytes, messages.shard_bytes].map(Bytes::from);
    // The links that are not taken from here close, since their nodes have left or failed.
    let mut previous_links = std::mem::take(links);
    for (shard, node) in view.iter_nodes().filter(|_| !view.is_removed) {
        let node_id = node.record.id;
        if node_id == view.node_id || node.health == Health::Failed {
            continue;
        }
        let address = node.record.address.to_bus_endpoint();
        let bytes = if shard.id == view.shard_id { &shard_bytes } else { &cluster_bytes };
        let previous_link = previous_links.remove(&node_id).filter(|link| link.address == address);
        if bytes.is_empty() {
            links.extend(previous_link.map(|link| (node_id, link)));
            continue;
        }
        let link = match previous_link {
            Some(link) if !link.sender.is_closed() => link,
            closed_link => {
                let elapsed = closed_link.map_or(RECONNECT_DELAY, |link| link.opened_at.elapsed());
                open_link(server, node_id, address, RECONNECT_DELAY.saturating_sub(elapsed))
            }
        };
        if link.queued_bytes.fetch_add(bytes.len(), Relaxed) > MAX_QUEUED_BYTES {
            server.cluster().publisher.overflow_count.fetch_add(1, Relaxed);
            tracing::warn!(
                "dropping the pub/sub messages for the node at {}: more than {MAX_QUEUED_BYTES} bytes are unsent",
                link.address
            );
        } else {
            let _ = link.sender.send(bytes.clone());
            links.insert(node_id, link);
        }
    }
}

fn open_link(server: &Arc<Server>, node_id: NodeId, address: Endpoint, delay: Duration) -> OutgoingLink {
    let (sender, queue) = unbounded_channel();
    let queued_bytes = Arc::<AtomicUsize>::default();
    let (server, task_address, task_queued_bytes) = (server.clone(), address.clone(), queued_bytes.clone());
    let task = tokio::spawn(async move {
        tokio::time::sleep(delay).await;
        let result = match server.log_in_to_bus(&task_address, LinkKind::Publish(node_id)).await {
            Ok(client) => send_messages(client, queue, &task_queued_bytes).await,
            Err(error) => Err(io::Error::other(error)),
        };
        if let Err(error) = result {
            tracing::debug!("the pub/sub link to {task_address} ended: {error}");
        }
    });
    OutgoingLink {
        address,
        sender,
        queued_bytes,
        task: task.abort_handle(),
        opened_at: Instant::now() + delay,
    }
}

async fn send_messages(
    client: Client,
    mut queue: UnboundedReceiver<Bytes>,
    queued_bytes: &AtomicUsize,
) -> io::Result<()> {
    let (mut socket, _) = client.into_parts();
    loop {
        tokio::select! {
            biased;
            // The other node sends nothing. Noticing its restart at once saves the next message.
            _ = socket.read_u8() => return Err(io::ErrorKind::UnexpectedEof.into()),
            bytes = queue.recv() => {
                let Some(bytes) = bytes else { return Ok(()) };
                socket.write_all(&bytes).await?;
                queued_bytes.fetch_sub(bytes.len(), Relaxed);
            }
        }
    }
}

/// Delivers the messages of an accepted link to this node's subscribers, until the link closes.
pub async fn receive_messages(server: &Server, client: Client) -> io::Result<()> {
    let max_len = server.daemon.engine.lock().await.settings().proto_max_bulk_len;
    let mut client = client.with_reply_limit(max_len.saturating_mul(MESSAGE_OVERHEAD_FACTOR));
    loop {
        let mut messages = vec![client.receive().await?];
        while let Some(message) = client.take_buffered_value()? {
            messages.push(message);
        }
        let mut engine = server.daemon.engine.lock().await;
        for message in &messages {
            match message.as_list() {
                Some([Value::Bulk(kind), Value::Bulk(channel), Value::Bulk(payload)])
                    if [PUBLISH, SHARD_PUBLISH].contains(&kind.as_slice()) =>
                {
                    engine.deliver_message(kind == SHARD_PUBLISH, channel, payload);
                }
                _ => return Err(io::Error::other("a pub/sub message is malformed")),
            }
        }
    }
}
