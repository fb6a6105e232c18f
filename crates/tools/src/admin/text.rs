//! Formats a report as text.

use std::fmt::Display;

use comfy_table::{Table, presets};

use super::finding::{Advice, Finding};
use super::format::format_duration;
use super::report::{Health, NodeState, Report, Role, Sentinel, Server};
use crate::escape_line;

const LINE_WIDTH: usize = 100;

pub(crate) fn format_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.map(escape_line)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub(crate) fn format_optional(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn format_bool(value: bool) -> &'static str {
    if value { "yes" } else { "no" }
}

/// Formats `label` and `text`, wrapped at spaces.
pub(crate) fn format_entry(label: &str, text: &str) -> String {
    wrap_words(label, escape_line(text).split(' '))
}

/// The command is not wrapped, so that it can be copied into a shell.
fn format_advice(advice: &Advice) -> String {
    const LABEL: &str = "  Advice";
    let Some(command) = &advice.command else { return format_entry(LABEL, &advice.text) };
    let text = escape_line(format_args!("{}:", advice.text));
    wrap_words(LABEL, text.split(' ').chain([escape_line(command).as_str()]))
}

fn format_message(finding: &Finding) -> String {
    format_entry(if finding.is_problem() { "PROBLEM" } else { "Warning" }, &finding.message)
}

fn wrap_words<'a>(label: &str, words: impl Iterator<Item = &'a str>) -> String {
    const INDENT: usize = 12;
    let mut lines = String::new();
    let mut line = format!("{label:<0$}", INDENT - 1);
    for word in words {
        if line.len() + word.len() >= LINE_WIDTH && line.len() > INDENT {
            lines += &(std::mem::replace(&mut line, " ".repeat(INDENT - 1)) + "\n");
        }
        line += &format!(" {word}");
    }
    lines + &line
}

fn format_health(report: &Report) -> &'static str {
    match report.health {
        Health::Healthy => "healthy",
        Health::Degraded if !report.is_writable => "DEGRADED, NO WRITES",
        Health::Degraded => "DEGRADED",
        Health::NoMaster | Health::NoSentinel => "NO MASTER",
    }
}

fn format_server_row(server: &Server, master: &Server) -> [String; 8] {
    let link = match (&server.upstream, server.role) {
        _ if server.is_linked => "streaming".into(),
        (_, Role::Master) => "-".into(),
        _ if server.state != NodeState::Up => "-".into(),
        (Some(other), _) if *other != master.address.to_string() => format!("to {other}"),
        _ if server.info.get_text("master_sync_in_progress") == "1" => "full sync".into(),
        _ => "none".into(),
    };
    [
        server.address.to_string(),
        server.role.to_string(),
        server.state.to_string(),
        link,
        format_optional(server.lag_bytes.map(|bytes| format!("{bytes} B"))),
        format_optional(server.is_member.map(format_bool)),
        // A halted replica reports 0, regardless of its setting.
        format_optional(server.priority.filter(|_| server.state != NodeState::Halted)),
        format_optional(server.version.as_ref()),
    ]
}

fn format_asynchronous_row(replica: &Server) -> [String; 5] {
    let delay = match replica.delay_seconds {
        _ if !replica.is_delayed() => "none".into(),
        Some(seconds) if replica.info.get_text("replica_delay_paused") == "1" => {
            format!("{seconds} s, paused")
        }
        seconds => format_optional(seconds.map(|seconds| format!("{seconds} s"))),
    };
    let unapplied_bytes =
        replica.info.get("replica_delay_unapplied_bytes").filter(|_| replica.state == NodeState::Up);
    [
        replica.address.to_string(),
        format_optional(replica.lag_ms.map(format_duration)),
        format_optional(replica.round_trip_ms.map(|millis| format!("{millis:.1} ms"))),
        delay,
        format_optional(unapplied_bytes.map(|bytes| format!("{bytes} B"))),
    ]
}

fn format_sentinel_row(sentinel: &Sentinel) -> [String; 7] {
    let reachability = sentinel.view.as_ref().map(|view| {
        let iter_nodes = || view.servers().chain(&view.peers);
        format!("{} of {}", iter_nodes().filter(|node| node.is_usable()).count(), iter_nodes().count())
    });
    [
        sentinel.address.to_string(),
        if sentinel.is_paused { "paused".into() } else { sentinel.state.to_string() },
        format_optional(sentinel.master.as_ref()),
        format_optional(sentinel.epoch),
        format_optional(reachability),
        format_bool(sentinel.is_voter).into(),
        format_optional(sentinel.version.as_ref()),
    ]
}

pub(crate) fn format_findings(findings: &[Finding]) -> impl Iterator<Item = String> {
    findings.iter().map(|finding| format!("{}\n{}", format_message(finding), format_advice(&finding.advice)))
}

/// Formats the summary and the node tables, without the findings.
pub(crate) fn format_nodes(report: &Report) -> String {
    let Report { epoch, quorum, available_votes, required_votes, .. } = report;
    let master = report.reported_master();
    let settings =
        format!("epoch {epoch}, quorum {quorum}, down after {} ms", format_optional(report.down_after_ms));
    let protection = match (&report.protection_reason, report.member_count) {
        (Some(reason), _) => format!("{}: {reason}", report.protection),
        (None, Some(member_count)) => {
            format!("{}: {member_count} members hold every acknowledged write", report.protection)
        }
        (None, None) => report.protection.to_string(),
    };
    let failover = match report.can_fail_over {
        true => format!("possible now: {available_votes} sentinels can vote, {required_votes} required"),
        false => format!("NOT POSSIBLE: {}", report.failover_blockers.join("; ")),
    };
    let heading = [
        format_entry("Group", &format!("{}: {}", report.name, format_health(report))),
        format_entry("Master", &format!("{} ({settings})", report.master.as_deref().unwrap_or("none"))),
        format_entry("Protection", &protection),
        format_entry("Failover", &failover),
    ];
    let mut servers = format_table(
        ["SERVER", "ROLE", "STATE", "LINK", "LAG", "MEMBER", "PRIORITY", "VERSION"],
        report.servers.iter().map(|server| format_server_row(server, master)),
    );
    let asynchronous_replicas = report.replicas().iter().filter(|replica| replica.is_asynchronous);
    if asynchronous_replicas.clone().next().is_some() {
        servers += "\n\n";
        servers += &format_table(
            ["ASYNCHRONOUS", "LAG", "ROUND TRIP", "DELAY", "UNAPPLIED"],
            asynchronous_replicas.map(format_asynchronous_row),
        );
    }
    let sentinels = format_table(
        ["SENTINEL", "STATE", "MASTER", "EPOCH", "REACHABLE", "VOTER", "VERSION"],
        report.sentinels.iter().map(format_sentinel_row),
    );
    format!("{}\n\n{servers}\n\n{sentinels}", heading.join("\n"))
}

/// Formats a single group in full, or several groups as one line each plus their findings.
pub(super) fn format_reports(reports: &[Report]) -> String {
    if let [report] = reports {
        let findings = Vec::from_iter(format_findings(&report.findings)).join("\n");
        return format!("{}\n\n{findings}", format_nodes(report)).trim_end().into();
    }
    let format_row = |report: &Report| {
        let linked_count = report.replicas().iter().filter(|replica| replica.is_linked).count();
        [
            report.name.clone(),
            format_health(report).into(),
            format_optional(report.master.as_ref()),
            report.protection.to_string(),
            format_bool(report.can_fail_over).into(),
            format!("{linked_count} of {}", report.replicas().len()),
            format!("{} of {}", report.views().count(), report.sentinels.len()),
        ]
    };
    let header = ["GROUP", "HEALTH", "MASTER", "PROTECTION", "CAN FAIL OVER", "REPLICAS", "SENTINELS"];
    // A sentinel's fault appears in every group, and is printed once.
    let mut distinct_findings: Vec<(&Finding, Vec<&str>)> = Vec::new();
    for report in reports {
        for finding in &report.findings {
            let is_same =
                |other: &Finding| other.severity == finding.severity && other.message == finding.message;
            match distinct_findings.iter_mut().find(|(existing, _)| is_same(existing)) {
                Some((_, groups)) => groups.push(&report.name),
                None => distinct_findings.push((finding, vec![&report.name])),
            }
        }
    }
    distinct_findings.sort_by_key(|(finding, _)| finding.severity);
    let mut text = format_table(header, reports.iter().map(format_row)) + "\n\n";
    for (finding, groups) in distinct_findings {
        let groups = if groups.len() == reports.len() { "every group".into() } else { groups.join(", ") };
        text += &format!("{}\n{}\n", format_message(finding), format_entry("  in", &groups));
    }
    text + "Pass a group's name to see its nodes and the advice."
}
