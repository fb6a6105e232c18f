//! A switchover in an unprotected group: the master's writes are paused until the target has them all.
//!
//! The pause lasts until the old master is demoted, and expires by itself if this sentinel crashes. No client
//! is sent to the target before the switch, so an abort at any step loses no write.

use std::time::Duration;

use crate::monitor::context::Context;
use crate::monitor::election::Election;
use crate::monitor::reconfiguration::point_at_master;
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::topology::{NodeKind, Topology};
use crate::monitor::{Call, Reply, Request, UpstreamLinkState};
use crate::time::ms;
use crate::{AbortReason, CallError, Endpoint, NodeEvent, Time};

/// The longest time that writers wait for the target to catch up and be promoted.
const MAX_SWITCHOVER_TIMEOUT: Duration = ms(5000);
/// How much longer the pause lasts by itself, so that the demotion can reach the old master.
const DEMOTION_MARGIN: Duration = ms(10_000);
const REQUEST_RETRY_PERIOD: Duration = ms(100);
const DEMOTION_RETRY_PERIOD: Duration = ms(500);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Switchover {
    write_pause: Option<WritePause>,
}

/// A `CLIENT PAUSE` that this sentinel has requested, and has not ended yet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct WritePause {
    server: Endpoint,
    started_at: Time,
    /// Schedules `CLIENT PAUSE`, and then `CLIENT UNPAUSE`.
    timer: RequestTimer,
    /// The server's replication id and offset, once it has paused.
    final_position: Option<(String, u64)>,
}

impl WritePause {
    fn includes(&self, call: &Call) -> bool {
        self.server == call.address && self.started_at <= call.sent_at
    }
}

pub(super) enum CatchUpResult {
    Pending,
    Ready,
    Failed(AbortReason),
}

impl Switchover {
    pub fn start(&mut self, now: Time, master: Endpoint) {
        self.write_pause = Some(WritePause {
            server: master,
            started_at: now,
            timer: RequestTimer::default(),
            final_position: None,
        });
    }

    pub fn has_paused(&self, server: &Endpoint) -> bool {
        self.write_pause.as_ref().is_some_and(|pause| pause.server == *server)
    }

    /// Call this if the paused server accepts no writes anyway.
    pub fn discard_write_pause(&mut self) {
        self.write_pause = None;
    }

    /// Pauses the master, and checks whether `target` has reached its offset.
    pub fn poll_catch_up(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        target: &Endpoint,
    ) -> CatchUpResult {
        let Some(pause) = &mut self.write_pause else { return CatchUpResult::Pending };
        let timeout = get_timeout(topology);
        let has_timed_out = cx.poll_deadline(pause.started_at + timeout);
        let Some((replication_id, final_offset)) = &pause.final_position else {
            // A frozen master applies the pause when it resumes, so it is still to be unpaused.
            if topology.is_master_down() {
                return CatchUpResult::Ready;
            }
            if has_timed_out {
                return CatchUpResult::Failed(AbortReason::PauseTimeout);
            }
            if pause.timer.try_start(cx, REQUEST_RETRY_PERIOD) {
                let request = Request::PauseWrites(timeout + DEMOTION_MARGIN);
                topology.send_request(cx, NodeKind::Server, topology.master_address.clone(), request);
            }
            return CatchUpResult::Pending;
        };
        let Some(server) = topology.servers.get(target).filter(|server| server.link.is_usable()) else {
            return CatchUpResult::Failed(AbortReason::TargetUnreachable(target.clone()));
        };
        let is_linked =
            server.info.upstream().is_some_and(|upstream| upstream.link_state == UpstreamLinkState::Up);
        let info = server.info.current().filter(|info| info.replication_id == *replication_id);
        match info.map(|info| final_offset.saturating_sub(info.offset)) {
            Some(0) if !has_timed_out => CatchUpResult::Ready,
            _ if !has_timed_out => CatchUpResult::Pending,
            Some(lag_bytes) if is_linked => {
                CatchUpResult::Failed(AbortReason::TargetLagging { target: target.clone(), lag_bytes })
            }
            _ => CatchUpResult::Failed(AbortReason::TargetNotSynced(target.clone())),
        }
    }

    /// Fails if the master's pause may end before the promotion is complete, which could lose writes.
    pub fn check_write_pause(&self, cx: &mut Context, topology: &Topology) -> Result<(), AbortReason> {
        let pause = self.write_pause.as_ref().filter(|pause| pause.server == topology.master_address);
        let Some(WritePause { final_position: Some((replication_id, _)), started_at, .. }) = pause else {
            return Ok(());
        };
        let info = topology.master().info.latest();
        if info.is_some_and(|info| info.upstream.is_none() && info.replication_id != *replication_id) {
            Err(AbortReason::MasterRestarted)
        } else if cx.poll_deadline(*started_at + get_timeout(topology)) {
            Err(AbortReason::SwitchoverTimeout)
        } else {
            Ok(())
        }
    }

    pub fn handle_pause_reply(
        &mut self,
        cx: &mut Context,
        topology: &mut Topology,
        call: &Call,
        result: Result<Reply, CallError>,
        is_catching_up: bool,
    ) -> Result<(), AbortReason> {
        let Some(pause) = self.write_pause.as_mut().filter(|pause| pause.includes(call)) else {
            return Ok(());
        };
        pause.timer.finish();
        match result {
            Ok(Reply::Info(info)) if is_catching_up => {
                pause.final_position = Some((info.replication_id.clone(), info.offset));
                // CLIENT UNPAUSE need not wait for the retry period.
                pause.timer = RequestTimer::default();
                if let Some(server) = topology.servers.get_mut(&call.address) {
                    server.info.replace(*info);
                }
                topology.publish(cx, NodeEvent::WritesPaused);
                Ok(())
            }
            Ok(Reply::Rejected(error)) | Err(CallError::LoginRefused(error)) if is_catching_up => {
                Err(AbortReason::PauseRejected(error))
            }
            _ => Ok(()),
        }
    }

    /// Sends `CLIENT UNPAUSE` if the switchover was aborted, or once the old master has been demoted.
    pub fn end_write_pause(
        &mut self,
        cx: &mut Context,
        topology: &mut Topology,
        election: &Election,
        is_failing_over: bool,
    ) {
        let Some(pause) = &mut self.write_pause else { return };
        let is_still_master = pause.server == topology.master_address;
        if is_failing_over && is_still_master {
            return;
        }
        if cx.poll_deadline(pause.started_at + get_timeout(topology) + DEMOTION_MARGIN) {
            return self.discard_write_pause();
        }
        let can_unpause = if is_still_master {
            // Another leader may rely on the same pause.
            !election.poll_other_leader(cx, topology)
        } else {
            let Some(old_master) = topology.servers.get(&pause.server) else { return };
            let is_demoted = old_master.info.upstream().is_some();
            // The repair of misconfigured servers may be too slow for the pause, or be disabled.
            let sent_at =
                old_master.role_assignment.sent_at().filter(|sent_at| *sent_at >= topology.master_since);
            if old_master.info.is_confirmed_master()
                && sent_at.is_some_and(|sent_at| cx.poll_deadline(sent_at + DEMOTION_RETRY_PERIOD))
            {
                point_at_master(cx, topology, &pause.server, NodeEvent::ConvertedToReplica);
            }
            is_demoted
        };
        if can_unpause && pause.timer.try_start(cx, REQUEST_RETRY_PERIOD) {
            topology.send_request(cx, NodeKind::Server, pause.server.clone(), Request::UnpauseWrites);
        }
    }

    pub fn handle_unpause_reply(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        call: &Call,
        result: Result<Reply, CallError>,
    ) {
        let Some(pause) = self.write_pause.as_mut().filter(|pause| pause.includes(call)) else { return };
        if let Err(CallError::Unavailable(_)) = result {
            pause.timer.finish();
            return;
        }
        if pause.final_position.is_some() && result == Ok(Reply::Ok) {
            topology.publish_for_server(cx, &call.address, NodeEvent::WritesResumed);
        }
        self.discard_write_pause();
    }
}

fn get_timeout(topology: &Topology) -> Duration {
    topology.options.failover_timeout.min(MAX_SWITCHOVER_TIMEOUT)
}
