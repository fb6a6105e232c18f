//! A client that discovers the master through the sentinels or a cluster's nodes, and records which of its writes were
//! acknowledged.
//!
//! Write number N sets bit N of one key, so even a long run takes almost no memory on the servers.

use std::fmt::{self, Display};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use kvd_config::Endpoint;
use kvd_slots::Slot;
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::fields::ReplyFields;
use super::survey::SentinelClient;
use super::to_millis;
use crate::Error;
use crate::cluster::survey::query_topology;
use crate::connect::Connector;
use crate::session::Session;

const WRITE_INTERVAL: Duration = Duration::from_millis(2);
const STEADY_STATE_DURATION: Duration = Duration::from_millis(500);
const DISCOVERY_PERIOD: Duration = Duration::from_millis(10);
/// How long a request to a replaced master may stay pending. Like most clients, the canary uses a master
/// while it replies.
const STALE_MASTER_TIMEOUT: Duration = Duration::from_millis(50);
/// The key expires if no cleanup runs. Each connection refreshes the TTL at its first write, and periodically
/// after that.
const KEY_TTL_SECONDS: &str = "86400";
const WRITES_PER_TTL_REFRESH: u64 = 10_000;

/// An acknowledged write.
#[derive(Clone)]
pub(crate) struct Ack {
    sequence_number: u64,
    pub server: Endpoint,
    pub received_at: Instant,
}

#[derive(Serialize)]
pub(crate) struct WriteStats {
    #[serde(rename = "acknowledged")]
    pub acknowledged_count: usize,
    #[serde(rename = "kept")]
    pub retained_count: usize,
    #[serde(rename = "lost")]
    pub lost_count: usize,
    /// The longest time without an acknowledgement.
    pub outage_ms: u64,
}

impl Display for WriteStats {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} acknowledged, {} kept, {} lost",
            self.acknowledged_count, self.retained_count, self.lost_count
        )
    }
}

/// A process that reports the master.
pub(crate) enum MasterSource {
    Sentinel { address: Endpoint, group: String },
    ClusterNode { address: Endpoint, slot: Slot },
}

impl MasterSource {
    async fn connect(&self, connector: &Connector) -> Result<Session, Error> {
        match self {
            Self::Sentinel { address, .. } => connector.connect_to_sentinel(address).await,
            Self::ClusterNode { address, .. } => connector.connect_to_server(address).await,
        }
    }

    async fn query_master(&self, session: &mut Session) -> Option<ReportedMaster> {
        Some(match self {
            Self::Sentinel { group, .. } => {
                let master =
                    ReplyFields::from_reply(&session.call(&["SENTINEL", "MASTER", group]).await.ok()?);
                ReportedMaster {
                    epoch: master.get_number("config-epoch").unwrap_or(0),
                    address: master.get_address(),
                }
            }
            Self::ClusterNode { slot, .. } => {
                let topology = query_topology(session).await.ok()?;
                let master = topology.find_slot_owner(*slot)?;
                ReportedMaster { epoch: master.epoch, address: master.address.clone() }
            }
        })
    }
}

pub(crate) struct Canary {
    pub key: String,
    pub initial_master: Endpoint,
    acks: watch::Receiver<Vec<Ack>>,
    connector: Connector,
    tasks: JoinSet<()>,
    stopped_at: Option<Instant>,
}

impl Canary {
    /// Starts writing to `group`.
    pub async fn start_in_group(
        sentinels: &SentinelClient,
        group: &str,
        master: &Endpoint,
    ) -> Result<Self, Error> {
        let to_source =
            |address: &Endpoint| MasterSource::Sentinel { address: address.clone(), group: group.into() };
        Self::start(
            &sentinels.connector,
            "kvsentinel:drill:",
            master,
            sentinels.seed_addresses.iter().map(to_source),
        )
        .await
    }

    /// Starts writing. Fails if `master` rejects any command that the canary needs.
    pub async fn start(
        connector: &Connector,
        key_prefix: &str,
        master: &Endpoint,
        sources: impl Iterator<Item = MasterSource>,
    ) -> Result<Self, Error> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let key = format!("{key_prefix}{}-{}", now.as_millis(), std::process::id());
        let connector = connector.clone();
        let mut session = connector.connect_to_server(master).await?;
        let preflight_commands: [&[&str]; 5] = [
            &["DEL", &key],
            &["GET", &key],
            &["EXPIRE", &key, KEY_TTL_SECONDS],
            &["SETBIT", &key, "0", "0"],
            &["DEL", &key],
        ];
        for args in preflight_commands {
            session.call(args).await?;
        }

        let discovery = Discovery {
            current_master: watch::Sender::new(ReportedMaster { epoch: 0, address: master.clone() }),
            is_active: Default::default(),
        };
        let (ack_sender, acks) = watch::channel(Vec::new());
        let mut tasks = JoinSet::new();
        for source in sources {
            tasks.spawn(discovery.clone().poll_source(connector.clone(), source));
        }
        tasks.spawn(
            Writer {
                connector: connector.clone(),
                discovery,
                key: key.clone(),
                next_sequence_number: 0,
                ack_sender,
            }
            .run(),
        );
        Ok(Canary { key, initial_master: master.clone(), acks, connector, tasks, stopped_at: None })
    }

    /// Waits for `STEADY_STATE_DURATION`, and then for one more acknowledgement.
    pub async fn wait_for_steady_writes(&self) {
        sleep(STEADY_STATE_DURATION).await;
        let write_count = self.acks.borrow().len();
        let _ = self.acks.clone().wait_for(|acks| acks.len() > write_count).await;
    }

    /// Waits for a write that a server other than `old_master` acknowledges.
    pub fn wait_for_new_master(&self, old_master: &Endpoint) -> impl Future<Output = Option<Ack>> + use<> {
        let mut acks = self.acks.clone();
        let old_master = old_master.clone();
        async move {
            acks.wait_for(|acks| acks.last().is_some_and(|ack| ack.server != old_master))
                .await
                .ok()?
                .last()
                .cloned()
        }
    }

    pub async fn stop(&mut self) {
        self.stopped_at = Some(Instant::now());
        self.tasks.shutdown().await;
    }

    /// Counts the acknowledged writes that `master` holds, and deletes the key.
    pub async fn collect_stats(&self, master: &Endpoint) -> Result<WriteStats, Error> {
        let mut session = self.connector.connect_to_server(master).await?;
        let bitmap = session.call(&["GET", &self.key]).await?;
        session.call(&["DEL", &self.key]).await?;
        let bitmap = bitmap.as_bytes().unwrap_or_default();
        let acks = self.acks.borrow();
        let is_set = |bit_index: u64| {
            bitmap.get((bit_index / 8) as usize).is_some_and(|byte| byte & (0x80 >> (bit_index % 8)) != 0)
        };
        let retained_count = acks.iter().filter(|ack| is_set(ack.sequence_number)).count();
        let timestamps = Vec::from_iter(acks.iter().map(|ack| ack.received_at).chain(self.stopped_at));
        let outage = timestamps
            .array_windows()
            .map(|[earlier, later]| later.saturating_duration_since(*earlier))
            .max();
        let outage_ms = to_millis(outage.unwrap_or_default());
        Ok(WriteStats {
            acknowledged_count: acks.len(),
            retained_count,
            lost_count: acks.len() - retained_count,
            outage_ms,
        })
    }
}

/// The master that a source reports for a configuration epoch.
#[derive(Clone, PartialEq)]
struct ReportedMaster {
    epoch: u64,
    address: Endpoint,
}

#[derive(Clone)]
struct Discovery {
    /// The highest epoch that any source has reported, and its master.
    current_master: watch::Sender<ReportedMaster>,
    /// False while writes succeed, so that the sources are not polled.
    is_active: watch::Sender<bool>,
}

impl Discovery {
    async fn poll_source(self, connector: Connector, source: MasterSource) {
        let mut is_active = self.is_active.subscribe();
        let mut last_reported = None;
        loop {
            if let Ok(mut session) = source.connect(&connector).await {
                while let Some(reported) = source.query_master(&mut session).await {
                    // Redis increments the epoch before it changes the address, so an equal epoch may have a
                    // new address.
                    if last_reported.replace(reported.clone()) != last_reported
                        && reported.epoch >= self.current_master.borrow().epoch
                    {
                        self.current_master.send_replace(reported);
                    }
                    sleep(DISCOVERY_PERIOD).await;
                    let _ = is_active.wait_for(|is_active| *is_active).await;
                }
            }
            sleep(DISCOVERY_PERIOD).await;
        }
    }

    fn set_active(&self, is_active: bool) {
        self.is_active.send_if_modified(|current| std::mem::replace(current, is_active) != is_active);
    }

    async fn run_until_master_changes<T>(
        &self,
        master: &Endpoint,
        future: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let master_changed = async {
            sleep(STALE_MASTER_TIMEOUT).await;
            self.set_active(true);
            let _ = self.current_master.subscribe().wait_for(|reported| reported.address != *master).await;
        };
        tokio::select! {
            biased;
            result = future => result.ok(),
            () = master_changed => None,
        }
    }
}

struct Writer {
    connector: Connector,
    discovery: Discovery,
    key: String,
    next_sequence_number: u64,
    ack_sender: watch::Sender<Vec<Ack>>,
}

impl Writer {
    async fn run(mut self) {
        loop {
            let master = self.discovery.current_master.borrow().address.clone();
            self.write_to(&master).await;
            self.discovery.set_active(true);
            sleep(DISCOVERY_PERIOD / 2).await;
        }
    }

    /// Ends at the first error.
    async fn write_to(&mut self, master: &Endpoint) -> Option<()> {
        let discovery = &self.discovery;
        let mut session =
            discovery.run_until_master_changes(master, self.connector.connect_to_server(master)).await?;
        for write_count in 0.. {
            let sequence_number = self.next_sequence_number;
            // A sequence number is never reused, because an unacknowledged write may have been applied.
            self.next_sequence_number += 1;
            let command = ["SETBIT", &self.key, &sequence_number.to_string(), "1"];
            discovery.run_until_master_changes(master, session.call(&command)).await?;
            self.ack_sender.send_modify(|acks| {
                acks.push(Ack { sequence_number, server: master.clone(), received_at: Instant::now() })
            });
            discovery.set_active(false);
            if write_count % WRITES_PER_TTL_REFRESH == 0 {
                discovery
                    .run_until_master_changes(master, session.call(&["EXPIRE", &self.key, KEY_TTL_SECONDS]))
                    .await?;
            }
            sleep(WRITE_INTERVAL).await;
        }
        None
    }
}
