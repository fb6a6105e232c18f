//! A replica that is declared asynchronous: how it notifies its master, and how it measures its lag.
//!
//! It asks the master for its offset on a second connection. Once it has received the offset of a reply, it has
//! every write from before that request. So the lag needs no synchronised clocks, and is known when the master is
//! lost.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::{Endpoint, Settings};
use kvd_engine::{ClientKind, Engine, Info};
use kvd_failover::RunId;
use kvd_net::{Client, unix_millis};
use kvd_resp::{Args, Value};
use tokio::time::{sleep, timeout};

use super::error::LinkError;
use super::{LinkState, Replication, ReplicationState};
use crate::Server;

/// `REPLCONF kvd-probe RUN_ID MODE_OPTION MODE` replies with the end of the stream.
pub const PROBE_OPTION: &str = "kvd-probe";
/// The option with which a probe and each acknowledgement declare the mode. Redis ignores it.
const MODE_OPTION: &str = "kvd-mode";

const PROBE_PERIOD: Duration = Duration::from_millis(500);
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Beyond this many, the lag is overestimated.
const MAX_SAMPLES: usize = 10_000;

/// How a replica declares itself.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum ReplicaMode {
    #[default]
    Ordinary,
    Asynchronous,
    /// It acknowledges bytes that it has not applied.
    Delayed,
}

impl ReplicaMode {
    pub fn from_settings(settings: &Settings) -> Self {
        match (settings.replica_asynchronous, settings.replica_delay) {
            (_, 1..) => Self::Delayed,
            (true, 0) => Self::Asynchronous,
            (false, 0) => Self::Ordinary,
        }
    }

    /// Reads the mode among the options of a REPLCONF `request`.
    pub fn from_request(request: Args) -> Self {
        let option = request.skip(1).iter_pairs().find(|(name, _)| *name == MODE_OPTION.as_bytes());
        match option.map(|(_, value)| value) {
            None => Self::Ordinary,
            Some(b"delayed") => Self::Delayed,
            Some(_) => Self::Asynchronous,
        }
    }

    pub fn is_asynchronous(self) -> bool {
        self != Self::Ordinary
    }

    /// Returns `None` for an ordinary replica.
    pub fn get_name(self) -> Option<&'static str> {
        match self {
            Self::Ordinary => None,
            Self::Asynchronous => Some("asynchronous"),
            Self::Delayed => Some("delayed"),
        }
    }

    /// The arguments that declare it in a REPLCONF request.
    pub fn to_arguments<'a>(self) -> impl Iterator<Item = &'a str> + Clone {
        self.get_name().into_iter().flat_map(|name| [MODE_OPTION, name])
    }
}

/// The results of the probes.
#[derive(Default)]
pub struct LagMeter {
    /// The time of the last reply, and its round trip.
    last_reply: Option<(Instant, Duration)>,
    master_offset: Option<u64>,
    /// The time of each request, and the offset in its reply, until that offset is received.
    samples: VecDeque<(Instant, u64)>,
    /// The replica has every write from before this time.
    complete_at: Option<Instant>,
}

impl LagMeter {
    fn advance(&mut self, received_offset: u64) {
        while let Some((sent_at, _)) = self.samples.pop_front_if(|(_, offset)| *offset <= received_offset) {
            self.complete_at = Some(sent_at);
        }
    }
}

impl Replication {
    /// The end of the received stream, which may be in the delay log.
    pub(super) fn get_received_offset(&self, state: &ReplicationState) -> u64 {
        self.delay.get_received_offset().unwrap_or_else(|| state.end_offset())
    }

    /// Call it before the link's state changes, since offsets are comparable only within one link.
    pub(super) fn finish_lag_samples(&self, state: &mut ReplicationState) {
        let received_offset = self.get_received_offset(state);
        state.lag_meter.advance(received_offset);
        state.lag_meter.samples.clear();
    }

    /// Notifies the master if the replica's declaration has changed. A delayed stream needs a link of its own kind.
    pub fn apply_replica_mode(&self, engine: &mut Engine) {
        let mode = ReplicaMode::from_settings(engine.settings());
        let old_mode = std::mem::replace(&mut self.state.lock().declared_mode, mode);
        if old_mode != mode {
            if mode == ReplicaMode::Delayed {
                engine.sessions().close_clients(|client| client.kind == ClientKind::Master);
            }
            self.ack_signal.notify_one();
            self.mode_changed.notify_one();
        }
    }

    /// Records the mode of a replica that cannot declare it in an acknowledgement until its full sync is complete.
    pub(super) fn handle_probe(&self, run_id: RunId, mode: ReplicaMode) {
        for replica in self.state.lock().replicas.values_mut() {
            if replica.run_id == Some(run_id) && replica.acknowledged_offset.is_none() {
                replica.mode = mode;
            }
        }
    }

    pub(super) fn write_asynchronous_info(&self, state: &mut ReplicationState, info: &mut Info) {
        if !state.declared_mode.is_asynchronous() && !self.delay.is_active() {
            return;
        }
        let received_offset = self.get_received_offset(state);
        let meter = &mut state.lag_meter;
        meter.advance(received_offset);
        info.add_field("replica_asynchronous", 1);
        if let Some((received_at, round_trip)) = meter.last_reply {
            info.add_field("master_round_trip_ms", format_args!("{:.3}", round_trip.as_secs_f64() * 1e3));
            info.add_field("master_last_reply_ms_ago", received_at.elapsed().as_millis());
        }
        if let Some(offset) = meter.master_offset {
            info.add_field("master_last_seen_offset", offset);
        }
        if let Some(age) = meter.complete_at.map(|complete_at| complete_at.elapsed()) {
            // This is the age of the first request whose offset has not arrived.
            info.add_field("replica_lag_ms", age.saturating_sub(PROBE_PERIOD).as_millis());
            info.add_field("replica_complete_until_ms", unix_millis().saturating_sub(age.as_millis() as u64));
        }
        self.delay.write_info(info);
    }
}

pub async fn run_lag_probes(server: Arc<Server>) {
    let replication = &server.replication;
    let mut master_watch = replication.master.subscribe();
    loop {
        let master = master_watch.borrow_and_update().clone();
        let mode = replication.state.lock().declared_mode;
        let probe = async {
            let Some(master) = master.filter(|_| mode.is_asynchronous()) else {
                return std::future::pending().await;
            };
            // The replication link reports why the master is unreachable.
            let _ = probe_master(&server, &master, mode).await;
            sleep(PROBE_PERIOD).await;
        };
        tokio::select! {
            biased;
            _ = master_watch.changed() => {}
            () = replication.mode_changed.notified() => {}
            () = probe => {}
        }
    }
}

/// Opens a connection beside the replication link. Also returns this server's run id.
pub(super) async fn connect_to_master(server: &Server, master: &Endpoint) -> io::Result<(Client, String)> {
    let (settings, run_id) = {
        let engine = server.daemon.engine.lock().await;
        (engine.settings().clone(), engine.run_id().to_owned())
    };
    let dialer = server.daemon.create_dialer();
    let mut client = timeout(REPLY_TIMEOUT, Client::connect(&dialer, &master.host, master.port)).await??;
    match timeout(REPLY_TIMEOUT, client.authenticate(&settings.masteruser, &settings.masterauth)).await?? {
        Some(error) => Err(io::Error::other(LinkError::LoginRefused(error))),
        None => Ok((client, run_id)),
    }
}

async fn probe_master(server: &Server, master: &Endpoint, mode: ReplicaMode) -> io::Result<!> {
    let replication = &server.replication;
    let (mut client, run_id) = connect_to_master(server, master).await?;
    let mut request = vec!["REPLCONF", PROBE_OPTION, &run_id];
    request.extend(mode.to_arguments());
    loop {
        let sent_at = Instant::now();
        let reply = timeout(REPLY_TIMEOUT, client.call(&request)).await??;
        match &reply {
            // Redis, Valkey and kvd 0.1.0 lack the option.
            Value::Error(error) if error.starts_with("ERR") => request = vec!["PING"],
            Value::Error(error) => return Err(io::Error::other(error.clone())),
            _ => {}
        }
        {
            let state = &mut *replication.state.lock();
            let received_offset = replication.get_received_offset(state);
            let meter = &mut state.lag_meter;
            meter.last_reply = Some((Instant::now(), sent_at.elapsed()));
            if let Some(offset) = reply.as_i64().and_then(|offset| u64::try_from(offset).ok()) {
                meter.master_offset = Some(offset);
                if state.upstream.state == LinkState::Connected && meter.samples.len() < MAX_SAMPLES {
                    meter.samples.push_back((sent_at, offset));
                }
            }
            meter.advance(received_offset);
        }
        sleep(PROBE_PERIOD.saturating_sub(sent_at.elapsed())).await;
    }
}
