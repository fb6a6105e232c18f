//! Refuses a switchover from Redis or Valkey to a kvd replica that reports `switchover_blocker`, and one
//! to a replica that would refuse the master's load or users.

use kvd_engine::{Result, err};
use kvd_failover::{Endpoint, FailoverRequest, Monitor, ServerStatus, Time};

/// Refuses `request` because of drift, or gives it a target that avoids the refusal. A master that is failing
/// can always be replaced.
pub(super) fn check_drift(monitor: &Monitor, now: Time, name: &str, request: &mut FailoverRequest) -> Result {
    let Ok(group) = monitor.get_group_status(now, name) else { return Ok(()) };
    let Some(master_info) = group.master.info.filter(|_| group.is_writable && !request.is_forced) else {
        return Ok(());
    };
    let mut refusal = None;
    let mut alternatives = Vec::new();
    for replica in group.replicas.iter().filter(|replica| is_candidate(monitor, request, replica)) {
        let Some(info) = replica.info else { continue };
        let priority = info.upstream.as_ref().map(|upstream| upstream.priority);
        match kvd_config::Drift::from_infos(&master_info.text, &info.text).format_refusal(&replica.link.addr)
        {
            None => alternatives.push((
                !replica.is_member,
                priority,
                std::cmp::Reverse(info.offset),
                &replica.link.addr,
            )),
            reason => refusal = reason,
        }
    }
    if let Some(reason) = refusal {
        let (.., address) =
            alternatives.into_iter().min().ok_or_else(|| err!("The switchover is refused: {reason}"))?;
        request.target = Some(address.clone());
    }
    Ok(())
}

/// A forced request passes, and so does any request while the master is failing.
pub(super) fn check_switchover(
    monitor: &Monitor,
    now: Time,
    name: &str,
    request: &FailoverRequest,
) -> Result {
    let Ok(group) = monitor.get_group_status(now, name) else { return Ok(()) };
    let is_master_kvd = group.master.info.is_some_and(|info| info.supports_protection);
    if request.is_forced || is_master_kvd || !group.master.link.is_usable {
        return Ok(());
    }
    for replica in group.replicas.iter().filter(|replica| is_candidate(monitor, request, replica)) {
        let info_text = replica.info.map_or("", |info| &info.text);
        if let Some(blocker) = info_text.lines().find_map(|line| line.strip_prefix("switchover_blocker:")) {
            return Err(err!("A switchover to {} is refused: {blocker}", replica.link.addr));
        }
    }
    Ok(())
}

fn is_candidate(monitor: &Monitor, request: &FailoverRequest, replica: &ServerStatus) -> bool {
    let resolve = |address: &Endpoint| monitor.dns_cache().get_socket_address(address);
    // Without a target, the selection comes later, and any eligible replica may win it.
    match &request.target {
        Some(target) => {
            *target == replica.link.addr
                || resolve(target).is_some_and(|ip| resolve(&replica.link.addr) == Some(ip))
        }
        None => {
            let upstream = replica.info.and_then(|info| info.upstream.as_ref());
            replica.link.is_usable && upstream.is_some_and(|upstream| upstream.priority != 0)
        }
    }
}
