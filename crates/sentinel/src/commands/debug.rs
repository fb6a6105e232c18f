//! The subcommands that inspect a sentinel, or change its timing for a test.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_engine::{Engine, Result, err, parse};
use kvd_failover::{NodeEvent, Timing};
use kvd_resp::Args;

use crate::shared_state::{Core, Sentinel};

/// The failures that can be simulated, each with the event at which the process exits.
pub(crate) const SIMULATED_FAILURES: [(&str, NodeEvent); 2] =
    [("crash-after-election", NodeEvent::ElectedLeader), ("crash-after-promotion", NodeEvent::Promoted)];

/// Returns each period that `SENTINEL DEBUG` can change, with its Redis name.
fn list_periods<'a>(core: &'a mut Core, timing: &'a mut Timing) -> [(&'static str, &'a mut Duration); 13] {
    [
        ("INFO-PERIOD", &mut timing.info_period),
        ("PING-PERIOD", &mut timing.max_ping_period),
        ("ASK-PERIOD", &mut timing.max_ask_period),
        ("PUBLISH-PERIOD", &mut timing.hello_period),
        ("DEFAULT-DOWN-AFTER", &mut core.default_down_after),
        ("DEFAULT-FAILOVER-TIMEOUT", &mut core.default_failover_timeout),
        ("TILT-TRIGGER", &mut timing.tilt_trigger),
        ("TILT-PERIOD", &mut timing.tilt_period),
        ("SLAVE-RECONF-TIMEOUT", &mut timing.replica_reconf_timeout),
        ("MIN-LINK-RECONNECT-PERIOD", &mut timing.min_reply_timeout),
        ("ELECTION-TIMEOUT", &mut timing.election_timeout),
        ("SCRIPT-MAX-RUNTIME", &mut core.scripts.max_runtime),
        ("SCRIPT-RETRY-DELAY", &mut core.scripts.retry_delay),
    ]
}

pub(crate) fn debug(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    sentinel.update(|core, now| {
        let mut timing = core.monitor.timing();
        let periods = list_periods(core, &mut timing);
        if args.len() == 2 {
            engine.reply().begin_map(periods.len());
            for (name, period) in periods {
                engine.reply().write_bulk(name);
                engine.reply().write_display(period.as_millis());
            }
            return Ok(());
        }
        let mut changes = Vec::new();
        for argument_index in (2..args.len()).step_by(2) {
            let name = parse::truncate_for_error(args.get_required(argument_index));
            let index = periods.iter().position(|(period_name, _)| {
                args.get_required(argument_index).eq_ignore_ascii_case(period_name.as_bytes())
            });
            let index = index
                .filter(|_| argument_index + 1 < args.len())
                .ok_or_else(|| err!("Unknown option or number of arguments for SENTINEL DEBUG '{name}'"))?;
            let value = args.get_required(argument_index + 1);
            let millis = parse::parse_int(value).ok().filter(|millis| (1..=i32::MAX.into()).contains(millis));
            let millis = millis.ok_or_else(|| {
                err!("Invalid argument '{}' for SENTINEL DEBUG '{name}'", parse::truncate_for_error(value))
            })?;
            changes.push((index, Duration::from_millis(millis.unsigned_abs())));
        }
        for (index, period) in changes {
            *periods[index].1 = period;
        }
        core.monitor.set_timing(now, timing);
        engine.reply().write_ok();
        Ok(())
    })
}

pub(crate) fn simulate_failure(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let mut flags = 0;
    for argument in args.skip(2).iter() {
        if argument.eq_ignore_ascii_case(b"help") {
            engine.reply().write_bulk_array(SIMULATED_FAILURES.map(|(name, _)| name));
            sentinel.lock().0.simulated_failures = 0;
            return Ok(());
        }
        let bit_index =
            SIMULATED_FAILURES.iter().position(|(name, _)| argument.eq_ignore_ascii_case(name.as_bytes()));
        flags |= 1 << bit_index.ok_or_else(|| err!("Unknown failure simulation specified"))?;
    }
    sentinel.lock().0.simulated_failures = flags;
    engine.reply().write_ok();
    Ok(())
}

pub(crate) fn pending_scripts(sentinel: &Arc<Sentinel>, engine: &mut Engine, _: Args) -> Result {
    let (core, _) = sentinel.lock();
    let reply = engine.reply();
    let now = Instant::now();
    reply.begin_array(core.scripts.jobs().len());
    for job in core.scripts.jobs() {
        reply.begin_map(5);
        reply.write_bulk("argv");
        reply.begin_array(1 + job.args.len());
        reply.write_display(job.program.display());
        job.args.iter().for_each(|arg| reply.write_bulk(arg));
        let (flags, pid, duration_field, duration) = match &job.child {
            Some(child) => ("running", child.id(), "run-time", now - job.start_time),
            None => ("scheduled", 0, "run-delay", job.start_time - now),
        };
        reply.write_bulk("flags");
        reply.write_bulk(flags);
        for (name, value) in
            [("pid", pid.into()), (duration_field, duration.as_millis()), ("retry-num", job.run_count.into())]
        {
            reply.write_bulk(name);
            reply.write_display(value);
        }
    }
    Ok(())
}

pub(crate) fn info_cache(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let (core, now) = sentinel.lock();
    let is_requested = |name: &str| args.skip(2).iter().any(|argument| argument == name.as_bytes());
    let groups: Vec<_> =
        core.monitor.iter_group_statuses(now).filter(|group| is_requested(group.name)).collect();
    engine.reply().begin_array(2 * groups.len());
    for group in groups {
        engine.reply().write_bulk(group.name);
        engine.reply().begin_array(1 + group.replicas.len());
        for server in [&group.master].into_iter().chain(&group.replicas) {
            engine.reply().begin_array(2);
            engine.reply().write_int(server.info.map_or(0, |_| server.info_age.as_millis() as i64));
            engine.reply().write_bulk_or_null(server.info.map(|info| &info.text));
        }
    }
    Ok(())
}
