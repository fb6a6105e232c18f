//! Finds the drift between a master and its replicas, and refuses a switchover that it would break.
//!
//! A replica sends its profile on the replication link whenever that changes, and the master compares it with
//! its own. Only the result appears in INFO: even a digest of the users would allow offline password guessing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use kvd_config::{DriftSeverity, Endpoint, ReplicaDrift, ServerProfile};
use kvd_engine::{Engine, Error, Info, Result, Role, err};
use kvd_net::Client;
use kvd_resp::{Args, Value, encode_request};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Server;
use crate::replication::ReplicaLink;

const PROFILE_OPTION: &str = "kvd-profile";
/// Keeps a profile below the limit on a replica's requests.
const MAX_USERS_LEN: usize = 512 * 1024;
/// Limits the time that a long series of ACL SETUSER spends on building profiles.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(50);
/// A master that does not reply in this time may have failed, which must not prevent its replacement.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// What a replica has reported to this master.
struct ReplicaProfile {
    address: Endpoint,
    run_id: String,
    profile: ServerProfile,
}

#[derive(Default)]
pub(super) struct DriftState {
    /// `None` if the settings or users have changed since it was built.
    local_profile: Mutex<Option<Arc<ServerProfile>>>,
    /// The master is a kvd, which ignores a request on the link that it does not know.
    is_master_kvd: AtomicBool,
    unsent_report: Mutex<Option<String>>,
    report_needed: Notify,
    /// Wakes the link to the master.
    pub report_ready: Notify,
    /// By the client number of the replica's link.
    replica_profiles: Mutex<BTreeMap<u64, Arc<ReplicaProfile>>>,
}

impl DriftState {
    fn get_local_profile(&self, engine: &Engine) -> Arc<ServerProfile> {
        self.local_profile.lock().get_or_insert_with(|| engine.build_profile().into()).clone()
    }

    /// Call it when a link to a master is up.
    pub fn begin_link(&self, is_master_kvd: bool) {
        self.is_master_kvd.store(is_master_kvd, Relaxed);
        self.report_needed.notify_one();
    }

    /// Appends the report of this replica's profile to `requests`, unless the master has it.
    pub fn append_report(&self, requests: &mut Vec<u8>) {
        if let Some(report) = self.unsent_report.lock().take().filter(|_| self.is_master_kvd.load(Relaxed)) {
            encode_request(requests, ["REPLCONF", PROFILE_OPTION, report.as_str()]);
        }
    }
}

/// Builds the reports, because the replica's link must not wait for the engine.
pub(super) async fn run_reporter(server: Arc<Server>) {
    let drift = &server.drift;
    loop {
        drift.report_needed.notified().await;
        let profile = {
            let engine = server.daemon.engine.lock().await;
            (engine.role() != Role::Master).then(|| drift.get_local_profile(&engine))
        };
        if let Some(profile) = profile.filter(|_| drift.is_master_kvd.load(Relaxed)) {
            *drift.unsent_report.lock() = Some(profile.encode(MAX_USERS_LEN));
            drift.report_ready.notify_one();
            tokio::time::sleep(MIN_REPORT_INTERVAL).await;
        }
    }
}

impl DriftState {
    /// Call it after a change to the settings or the users.
    pub fn invalidate_profile(&self) {
        *self.local_profile.lock() = None;
        self.report_needed.notify_one();
    }

    /// Keeps the profile in `request`, if that is a report from the replica on `link`.
    pub(super) fn receive_profile(&self, link: &ReplicaLink, request: Args) {
        if request.len() == 3
            && request[1] == *PROFILE_OPTION.as_bytes()
            && let Some((run_id, profile)) = link.run_id.as_ref().zip(ServerProfile::decode(&request[2]))
        {
            let address = Endpoint::new(&link.host, link.port);
            let report = ReplicaProfile { address, run_id: run_id.as_str().into(), profile };
            let mut profiles = self.replica_profiles.lock();
            // A replica's new link may begin before its old one has ended.
            profiles.retain(|_, other| other.address != report.address);
            profiles.insert(link.client_number, report.into());
        }
    }

    pub fn remove_profile(&self, link: &ReplicaLink) {
        self.replica_profiles.lock().remove(&link.client_number);
    }

    /// Returns the drift of each replica that has reported its profile, and its priority.
    fn list_drift(&self, engine: &Engine) -> Vec<(ReplicaDrift, u64)> {
        let reports = Vec::from_iter(self.replica_profiles.lock().values().cloned());
        if reports.is_empty() || engine.role() != Role::Master {
            return Vec::new();
        }
        let (master, load) = (self.get_local_profile(engine), engine.measure_load());
        let compare = |report: Arc<ReplicaProfile>| {
            let drift = report.profile.compute_drift(&master, load);
            (
                ReplicaDrift { address: report.address.clone(), run_id: report.run_id.clone(), drift },
                report.profile.get_priority().unwrap_or(0),
            )
        };
        reports.into_iter().map(compare).collect()
    }

    pub fn write_info(&self, engine: &Engine, info: &mut Info) {
        for (index, (entry, _)) in self.list_drift(engine).iter().enumerate() {
            info.add_field(ReplicaDrift::format_field_name(index), entry);
        }
    }

    /// Checks a switchover from this master to `target`. Without a `target`, it returns one if the default
    /// choice could be a replica that must be refused. The error is the reason for a refusal.
    pub fn select_switchover_target(
        &self,
        engine: &Engine,
        target: Option<Endpoint>,
    ) -> std::result::Result<Option<Endpoint>, String> {
        let mut candidates = self.list_drift(engine);
        candidates.retain(|(entry, priority)| {
            target.as_ref().map_or(*priority > 0, |target| *target == entry.address)
        });
        let Some(refusal) =
            candidates.iter().find_map(|(entry, _)| entry.drift.format_refusal(&entry.address))
        else {
            return Ok(target);
        };
        let alternatives =
            candidates.into_iter().filter(|(entry, _)| entry.drift.severity < DriftSeverity::Blocker);
        alternatives
            .min_by_key(|(_, priority)| *priority)
            .map(|(entry, _)| Some(entry.address))
            .ok_or(refusal)
    }
}

/// `GROUP DRIFT profile`: replies with the reason to refuse a switchover to the sender, or with null.
pub fn check_sender_drift(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    engine.require_permission(args, &["psync"])?;
    let profile =
        ServerProfile::decode(&args[2]).ok_or(Error::new("ERR The profile has an unknown format"))?;
    if engine.role() != Role::Master {
        return Err(err!("This server is not a master"));
    }
    let drift = profile.compute_drift(&server.drift.get_local_profile(engine), engine.measure_load());
    match drift.format_refusal("this replica") {
        Some(refusal) => engine.reply().write_bulk(refusal),
        None => engine.reply().write_null(),
    }
    Ok(())
}

/// Asks the master for a reason to refuse a switchover to this replica. There is none without a reply.
pub fn query_switchover_refusal(
    server: &Server,
    engine: &Engine,
) -> impl Future<Output = Option<String>> + use<> {
    let settings = engine.settings();
    let master = settings.replicaof.clone().filter(|_| engine.role() == Role::Replica { is_link_up: true });
    let master = master.filter(|_| server.drift.is_master_kvd.load(Relaxed));
    let (user, password) = (settings.masteruser.clone(), settings.masterauth.clone());
    let (dialer, profile) = (server.daemon.create_dialer(), server.drift.get_local_profile(engine));
    async move {
        let master = master?;
        let query = async {
            let mut client = Client::connect(&dialer, &master.host, master.port).await?;
            client.authenticate(&user, &password).await?;
            client.call(&["GROUP", "DRIFT", &profile.encode(MAX_USERS_LEN)]).await
        };
        match tokio::time::timeout(QUERY_TIMEOUT, query).await {
            Ok(Ok(Value::Bulk(refusal))) => Some(String::from_utf8_lossy(&refusal).into()),
            _ => None,
        }
    }
}
