//! The status page. `html!` escapes every value.

use kvd_engine::KVD_VERSION;
use kvd_failover::{Endpoint, FailoverOutcome, FailoverRecord, GroupStatus, ProtectionState, SentinelId};
use maud::{DOCTYPE, Markup, html};

use super::overview::{
    Node, compute_switch_duration_ms, count_promotable_replicas, count_required_sentinels,
    count_usable_sentinels, get_priority, is_protected, is_replicating, iter_nodes,
};

/// The part of the page for one group.
pub(super) struct GroupSection {
    has_warnings: bool,
    markup: Markup,
}

/// Groups with warnings come first.
pub(super) fn render_page(id: SentinelId, mut sections: Vec<GroupSection>) -> Markup {
    sections.sort_by_key(|section| !section.has_warnings);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "kvsentinel" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                header {
                    h1 { "kvsentinel" }
                    p { "Sentinel " code title=(id) { (format_short_id(id)) } " · " (KVD_VERSION) " · " a href="metrics" { "metrics" } }
                }
                p #stale .warning.bad role="alert" hidden { "The sentinel does not reply. This is its last known status." }
                main {
                    @for section in &sections { (section.markup) }
                    @if sections.is_empty() { section { p { "No group is monitored." } } }
                    footer { "As of " (format_date(kvd_net::unix_millis())) }
                }
            }
        }
    }
}

pub(super) fn render_group(group: &GroupStatus, id: SentinelId) -> GroupSection {
    let warnings = list_warnings(group);
    let reason = group.protection.reason.to_string();
    let (severity, summary) = match () {
        () if group.protection.state == ProtectionState::Waiting => ("bad", "Waiting"),
        () if group.failover_state.is_some() => ("warn", "Failing over"),
        () if group.master.link.sdown_duration.is_some() && !Node::Master(group).is_up() => {
            ("bad", "Master down")
        }
        () if !group.is_writable => ("bad", "No writes"),
        () if !warnings.is_empty() => ("warn", "Degraded"),
        () => ("good", "Healthy"),
    };
    let records = group.failover_history.records();
    let markup = html! {
        section {
            .heading {
                h2 { (group.name) }
                span .badge.(severity) { (summary) }
                @if is_protected(group) { span .badge.good { "Protected" } } @else { span .badge { "Unprotected" } }
            }
            p .details {
                "Epoch " (group.config_epoch) " · quorum " (group.options.quorum)
                " · down after " (group.options.down_after.as_millis()) " ms · "
                @if is_protected(group) { "a failover keeps every acknowledged write" }
                @else { "a failover may lose the latest writes" }
                @if !is_protected(group) && !reason.is_empty() { ": " (reason) }
            }
            @for warning in &warnings { p .warning.(severity) { (warning) } }
            h3 { "Servers" }
            .topology {
                (render_node(Node::Master(group)))
                @if !group.replicas.is_empty() {
                    ul { @for replica in &group.replicas { li { (render_node(Node::Replica(replica))) } } }
                }
            }
            h3 { "Sentinels " small { (count_usable_sentinels(group)) " reachable, " (count_required_sentinels(group)) " required" } }
            .sentinels {
                .node.good { .role { "Sentinel" span { "up" } } code { "this sentinel" } p { (format_short_id(id)) } }
                @for peer in &group.sentinels { (render_node(Node::Sentinel(peer))) }
            }
            h3 { "Failovers" }
            @for (index, record) in records.iter().rev().enumerate() { (render_failover(group.name, record, index == 0)) }
            @if records.is_empty() { p .details { "None recorded." } }
        }
    };
    GroupSection { has_warnings: !warnings.is_empty(), markup }
}

fn list_warnings(group: &GroupStatus) -> Vec<String> {
    let mut warnings = Vec::new();
    if !group.is_writable {
        let cause = match group.write_blocker {
            Some(blocker) => blocker.as_code(),
            None if !group.master.is_responsive => "it does not reply",
            None => "it does not serve",
        };
        warnings.push(format!("The master takes no writes: {cause}."));
    }
    for address in &group.duplicate_id_addresses {
        warnings.push(format!("Sentinel {address} has this sentinel's id."));
    }
    let reason = group.protection.reason.to_string();
    if is_protected(group) && !reason.is_empty() {
        warnings.push(format!("The group is {}: {reason}.", group.protection.state));
    }
    let usable_count = count_usable_sentinels(group);
    let required_count = count_required_sentinels(group);
    if usable_count < required_count {
        warnings.push(format!(
            "No failover is possible: it requires {required_count} sentinels, and only {usable_count} can be reached."
        ));
    }
    if count_promotable_replicas(group) == 0 {
        warnings.push(
            "No replica can be promoted: none has both a replication link and a priority above 0.".into(),
        );
    }
    if group.is_paused {
        warnings.push("Automatic failover is paused on this sentinel.".into());
    }
    let faulty_count = iter_nodes(group).filter(|node| !is_healthy(*node)).count();
    if faulty_count > 0 {
        let verb = if faulty_count == 1 { "needs" } else { "need" };
        warnings.push(format!("{faulty_count} of {} nodes {verb} attention.", iter_nodes(group).count() + 1));
    }
    warnings
}

fn is_healthy(node: Node) -> bool {
    node.is_up() && node.format_faults().is_empty() && !lacks_replication_link(node)
}

fn lacks_replication_link(node: Node) -> bool {
    matches!(node, Node::Replica(replica) if !is_replicating(replica))
}

fn render_node(node: Node) -> Markup {
    let faults = node.format_faults();
    let (severity, state) = match node.link().sdown_duration {
        Some(_) if node.as_server().is_some_and(|server| server.halt_cause.is_some()) => {
            ("bad", "halted".into())
        }
        Some(_) if node.is_up() => ("bad", "not serving".into()),
        Some(duration) => ("bad", format!("down for {}", format_duration(duration.as_millis() as u64))),
        None if !node.is_up() => ("warn", "unreachable".into()),
        None if !faults.is_empty() => ("warn", "faulty".into()),
        None if lacks_replication_link(node) => ("warn", "not replicating".into()),
        None => ("good", "up".into()),
    };
    let title = match node {
        Node::Master(_) => "Master",
        Node::Replica(replica) if replica.is_member => "Replica · member",
        Node::Replica(_) => "Replica",
        Node::Sentinel(peer) if peer.is_voter => "Sentinel · voter",
        Node::Sentinel(_) => "Sentinel",
    };
    html! {
        .node.(severity) {
            .role { (title) span { (state) } }
            code { (node.link().addr) }
            p { @if node.is_up() { (render_node_details(node)) } @else { (node.link().ping_error.unwrap_or_default()) } }
            @for fault in &faults { p .fault { (fault) } }
        }
    }
}

fn render_node_details(node: Node) -> Markup {
    html! {
        @match node {
            Node::Master(group) => { @if group.master.upstream().is_some() { "reports the replica role" } }
            Node::Replica(replica) => {
                @if replica.info.is_some_and(|info| info.upstream.is_none()) { "reports the master role" }
                @else { "offset " (replica.info.map_or(0, |info| info.offset)) " · priority " (get_priority(replica)) }
            }
            Node::Sentinel(peer) => { (format_short_id(peer.id)) @if peer.reports_master_down { " · finds the master down" } }
        }
    }
}

fn render_failover(group: &str, record: &FailoverRecord, is_expanded: bool) -> Markup {
    let start_ms = record.steps.first().map_or(0, |step| step.unix_time_ms);
    let total_ms = record.steps.last().map_or(0, |step| step.unix_time_ms).saturating_sub(start_ms);
    let severity = if record.outcome == FailoverOutcome::Switched { "good" } else { "warn" };
    html! {
        details data-key={ (start_ms) " " (group) } open[is_expanded] {
            summary {
                span .badge.(severity) { (record.outcome) }
                code {
                    (record.old_master.as_ref().map_or("?".into(), Endpoint::to_string))
                    @if let Some(new_master) = &record.new_master { " → " (new_master) }
                }
                span .details {
                    (record.cause)
                    @if let Some(millis) = compute_switch_duration_ms(record) { " · switched after " (format_duration(record.detection_ms + millis)) }
                    " · " (format_date(start_ms))
                }
            }
            ol {
                @for step in &record.steps {
                    @let elapsed_ms = step.unix_time_ms.saturating_sub(start_ms);
                    li {
                        time { "+" (format_duration(elapsed_ms)) }
                        progress value=(elapsed_ms) max=(total_ms.max(1)) {}
                        code { (step.event) }
                        span { (step.detail) }
                    }
                }
            }
        }
    }
}

fn format_short_id(id: SentinelId) -> String {
    format!("{id:.8}")
}

fn format_duration(millis: u64) -> String {
    match millis {
        ..2_000 => format!("{millis} ms"),
        2_000..120_000 => format!("{} s", millis / 1000),
        120_000..7_200_000 => format!("{} min", millis / 60_000),
        _ => format!("{} h", millis / 3_600_000),
    }
}

fn format_date(unix_millis: u64) -> String {
    let date_time = time::UtcDateTime::from_unix_timestamp((unix_millis / 1000).cast_signed());
    date_time.map_or("?".into(), |time| {
        format!("{} {:02}:{:02}:{:02} UTC", time.date(), time.hour(), time.minute(), time.second())
    })
}
