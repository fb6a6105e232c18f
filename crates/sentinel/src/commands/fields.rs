//! A group's nodes as `SENTINEL MASTER`, `REPLICAS` and `SENTINELS` list them, with Redis's fields.
//!
//! Some clients read fields by index, so Redis's come first and in Redis's order.

use std::fmt::Display;
use std::time::Duration;

use kvd_config::GroupSettings;
use kvd_failover::{
    Diagnostic, Endpoint, FailoverRecord, GroupStatus, LinkStatus, PeerStatus, SentinelId, ServerStatus,
    Upstream, UpstreamLinkState,
};
use kvd_resp::Reply;

use crate::asynchronous_replicas::ReplicaMode;
use crate::loopback::LoopbackMapping;

/// Writes a map reply field by field. Every value is a string, in RESP3 too.
struct FieldWriter<'a> {
    reply: &'a mut Reply,
    field_count: usize,
}

/// The values that differ between the common fields of a master, a replica and a sentinel.
struct NodeIdentity<'a> {
    role: &'static str,
    /// `None` if the node is named by its address.
    name: Option<&'a str>,
    run_id: &'a str,
    reports_master_down: bool,
}

impl FieldWriter<'_> {
    fn write_map(reply: &mut Reply, write_fields: impl FnOnce(&mut FieldWriter)) {
        let header = reply.defer_header();
        let mut fields = FieldWriter { reply, field_count: 0 };
        write_fields(&mut fields);
        fields.reply.finish_header(header, fields.field_count, Reply::begin_map);
    }

    fn write_field(&mut self, name: &str, value: impl Display) {
        self.reply.write_bulk(name);
        self.reply.write_display(value);
        self.field_count += 1;
    }

    fn write_millis(&mut self, name: &str, duration: impl Into<Option<Duration>>) {
        if let Some(duration) = duration.into() {
            self.write_field(name, duration.as_millis());
        }
    }

    /// Omits the field if `items` is empty.
    fn write_list(&mut self, name: &str, items: impl IntoIterator<Item: Display>) {
        let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
        if !items.is_empty() {
            self.write_field(name, items.join(Diagnostic::SEPARATOR));
        }
    }

    fn write_common_fields(
        &mut self,
        group: &GroupStatus,
        link: &LinkStatus,
        node: NodeIdentity,
        mapping: &LoopbackMapping,
    ) {
        let is_master = node.role == "master";
        let address = Endpoint::new(mapping.map_host(&link.addr.host), link.addr.port);
        let odown_duration = group.odown_duration.filter(|_| is_master);
        let failover_state = group.failover_state.filter(|_| is_master);
        self.write_field("name", node.name.map_or_else(|| address.to_string(), String::from));
        self.write_field("ip", &address.host);
        self.write_field("port", address.port);
        self.write_field("runid", node.run_id);
        let flags = [
            ("s_down", link.sdown_duration.is_some()),
            ("o_down", odown_duration.is_some()),
            (node.role, true),
            ("disconnected", link.is_disconnected || link.login_error.is_some()),
            ("master_down", node.reports_master_down),
            ("failover_in_progress", failover_state.is_some()),
        ];
        self.write_field(
            "flags",
            Vec::from_iter(flags.iter().filter(|flag| flag.1).map(|flag| flag.0)).join(","),
        );
        self.write_field("link-pending-commands", u8::from(link.is_ping_pending));
        self.write_field("link-refcount", 1);
        self.write_optional("failover-state", failover_state);
        self.write_millis("last-ping-sent", link.unanswered_ping_age);
        self.write_millis("last-ok-ping-reply", link.last_reply_age);
        self.write_millis("last-ping-reply", link.last_reply_age);
        self.write_millis("s-down-time", link.sdown_duration);
        self.write_millis("o-down-time", odown_duration);
        self.write_millis("down-after-milliseconds", group.options.down_after);
    }

    fn write_optional(&mut self, name: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.write_field(name, value));
    }

    fn write_link_diagnostics(&mut self, link: &LinkStatus) {
        self.write_optional("login-refused", link.login_error);
        self.write_optional("link-error", link.ping_error);
        self.write_list("trouble", &link.diagnostics);
    }

    fn write_server_diagnostics(&mut self, server: &ServerStatus) {
        self.write_link_diagnostics(&server.link);
        self.write_optional("replication-halted", server.halt_cause);
        self.write_field("responsive", u8::from(server.is_responsive));
    }

    fn write_role_fields(&mut self, server: &ServerStatus, is_master_by_default: bool) {
        let is_master = server.info.map_or(is_master_by_default, |info| info.upstream.is_none());
        self.write_millis("info-refresh", server.info_age);
        self.write_field("role-reported", if is_master { "master" } else { "slave" });
        self.write_millis("role-reported-time", server.role_age);
    }
}

fn get_run_id<'a>(server: &ServerStatus<'a>) -> &'a str {
    server.info.map_or("", |info| &info.run_id)
}

/// Clients must not read from a delayed replica, even before it has replied to INFO.
pub(super) fn is_announced(replica: &ServerStatus, mode: Option<ReplicaMode>) -> bool {
    mode != Some(ReplicaMode::Delayed) && replica.upstream().is_none_or(|upstream| upstream.is_announced)
}

pub(super) fn write_master(
    reply: &mut Reply,
    group: &GroupStatus,
    settings: &GroupSettings,
    mapping: &LoopbackMapping,
) {
    FieldWriter::write_map(reply, |fields| {
        let identity = NodeIdentity {
            role: "master",
            name: Some(group.name),
            run_id: get_run_id(&group.master),
            reports_master_down: false,
        };
        fields.write_common_fields(group, &group.master.link, identity, mapping);
        fields.write_role_fields(&group.master, true);
        fields.write_field("config-epoch", group.config_epoch);
        fields.write_field("num-slaves", group.replicas.len());
        fields.write_field("num-other-sentinels", group.sentinels.len());
        fields.write_field("quorum", group.options.quorum);
        fields.write_millis("failover-timeout", group.options.failover_timeout);
        fields.write_field("parallel-syncs", group.options.parallel_syncs);
        let scripts = [
            ("notification-script", &settings.notification_script),
            ("client-reconfig-script", &settings.client_reconfig_script),
        ];
        for (name, script) in scripts {
            script.iter().for_each(|script| fields.write_field(name, script.display()));
        }
        fields.write_field("protection", group.protection.state);
        fields.write_field("protection-reason", group.protection.reason);
        let configuration = group.configuration.filter(|configuration| configuration.is_enabled());
        fields.write_field("sync-members", group.count_members());
        fields.write_field("voters", configuration.map_or(0, |configuration| configuration.voters.len()));
        fields.write_field("commit-offset", group.commit_offset.unwrap_or(0));
        if group.is_paused {
            fields.write_field("paused", 1);
        }
        let unconfirmed_hellos =
            group.unconfirmed_hellos.iter().map(|(sender, reason)| format!("{sender}: {reason}"));
        fields.write_list("unconfirmed-hellos", unconfirmed_hellos);
        fields.write_list("duplicate-id", &group.duplicate_id_addresses);
        fields.write_field("voter", u8::from(group.is_voter));
        fields.write_field("sentinel-process", group.process);
        fields.write_field("writable", u8::from(group.is_writable));
        fields.write_optional("write-blocker", group.write_blocker);
        fields.write_server_diagnostics(&group.master);
    });
}

pub(super) fn write_replica(
    reply: &mut Reply,
    group: &GroupStatus,
    replica: &ServerStatus,
    mode: Option<ReplicaMode>,
    mapping: &LoopbackMapping,
) {
    FieldWriter::write_map(reply, |fields| {
        let identity = NodeIdentity {
            role: "slave",
            name: None,
            run_id: get_run_id(replica),
            reports_master_down: false,
        };
        fields.write_common_fields(group, &replica.link, identity, mapping);
        fields.write_role_fields(replica, false);
        let upstream = replica.upstream();
        let link_state = upstream.map(|upstream| upstream.link_state);
        match link_state {
            Some(UpstreamLinkState::DownFor(duration)) => {
                fields.write_millis("master-link-down-time", duration)
            }
            Some(UpstreamLinkState::NeverUp) => fields.write_field("master-link-down-time", -1000),
            Some(UpstreamLinkState::Up) | None => fields.write_field("master-link-down-time", 0),
        }
        fields.write_field(
            "master-link-status",
            if link_state == Some(UpstreamLinkState::Up) { "ok" } else { "err" },
        );
        fields.write_field(
            "master-host",
            upstream.map_or("?", |upstream| mapping.map_host(&upstream.master.host)),
        );
        fields.write_field("master-port", upstream.map_or(0, |upstream| upstream.master.port));
        fields.write_field(
            "slave-priority",
            upstream.map_or(Upstream::DEFAULT_PRIORITY, |upstream| upstream.priority),
        );
        fields.write_field("slave-repl-offset", replica.info.map_or(0, |info| info.offset));
        fields.write_field("replica-announced", u8::from(is_announced(replica, mode)));
        fields.write_field("member", u8::from(replica.is_member));
        fields.write_optional("mode", mode.map(ReplicaMode::as_str));
        fields.write_server_diagnostics(replica);
    });
}

pub(super) fn write_sentinel(
    reply: &mut Reply,
    group: &GroupStatus,
    peer: &PeerStatus,
    mapping: &LoopbackMapping,
) {
    FieldWriter::write_map(reply, |fields| {
        let identity = NodeIdentity {
            role: "sentinel",
            name: Some(peer.id.as_str()),
            run_id: peer.id.as_str(),
            reports_master_down: peer.reports_master_down,
        };
        fields.write_common_fields(group, &peer.link, identity, mapping);
        fields.write_millis("last-hello-message", peer.last_hello_age);
        fields.write_field("voted-leader", peer.vote.leader.as_ref().map_or("?", SentinelId::as_str));
        fields.write_field("voted-leader-epoch", peer.vote.epoch);
        fields.write_field("voter", u8::from(peer.is_voter));
        fields.write_link_diagnostics(&peer.link);
    });
}

/// Writes one entry of `SENTINEL HISTORY`. Unknown values are empty strings.
pub(super) fn write_failover(reply: &mut Reply, record: &FailoverRecord) {
    FieldWriter::write_map(reply, |fields| {
        fields.write_field("epoch", record.epoch);
        fields.write_field("cause", record.cause);
        for (name, addr) in [("old-master", &record.old_master), ("new-master", &record.new_master)] {
            fields.write_field(name, addr.as_ref().map(ToString::to_string).unwrap_or_default());
        }
        fields.write_field("leader", record.leader.as_ref().map_or("", SentinelId::as_str));
        fields.write_field("outcome", &record.outcome);
        fields.field_count += 1;
        fields.reply.write_bulk("steps");
        fields.reply.begin_array(record.steps.len());
        for step in &record.steps {
            fields.reply.write_bulk_array([&step.unix_time_ms.to_string(), &step.event, &step.detail]);
        }
        fields.write_field("detection-ms", record.detection_ms);
    });
}
