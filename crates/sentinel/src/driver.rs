//! The task that passes inputs to the monitor and executes its actions.

use std::time::SystemTime;

use kvd_failover::{Action, Event, Input, SentinelState};
use kvd_runtime::Daemon;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::commands::debug::SIMULATED_FAILURES;
use crate::conversions::to_state_lines;
use crate::disk_writer::ConfigRewrite;
use crate::links::LinkPool;
use crate::loopback::LoopbackMapping;
use crate::shared_state::{Core, Sentinel};

/// Runs until it is cancelled.
pub(crate) async fn run_driver(daemon: &Daemon, sentinel: &Sentinel) {
    // Each node has at most one call of each kind in flight, which bounds the length of this channel.
    let (input_sender, mut input_receiver) = mpsc::unbounded_channel();
    let proofs = sentinel.proofs.clone();
    let mut links = LinkPool::new(
        daemon.config(),
        daemon.create_dialer(),
        proofs,
        sentinel.lock().0.monitor.id(),
        input_sender,
    );
    let mut stored_revision = sentinel.disk.stored_revision.clone();
    let mut inputs = Vec::new();
    loop {
        let (events, deadline) = run_step(sentinel, &mut links, &mut inputs);
        if !events.is_empty() {
            let mut engine = daemon.engine.lock().await;
            let announced_host = sentinel.lock().0.settings.announce_ip.clone();
            for event in events {
                engine.sessions().publish_per_connection(event.name().as_bytes(), |peer| {
                    LoopbackMapping::new(peer, announced_host.as_deref()).format_event(&event)
                });
                sentinel.disk.log_event(event);
            }
        }
        tokio::select! {
            _ = input_receiver.recv_many(&mut inputs, 1024) => {}
            Ok(()) = stored_revision.changed() => inputs.push(Input::Stored(*stored_revision.borrow_and_update())),
            () = sentinel.change_notifier.notified() => {}
            () = sleep_until(deadline) => {}
        }
    }
}

fn run_step(sentinel: &Sentinel, links: &mut LinkPool, inputs: &mut Vec<Input>) -> (Vec<Event>, Instant) {
    let (mut core, now) = sentinel.lock();
    let started_at = Instant::now();
    core.monitor.set_wall_clock(now, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    for input in inputs.drain(..).chain([Input::Deadline]) {
        // Tasks that wait for this revision continue only after the core is unlocked.
        if let Input::Stored(revision) = input {
            sentinel.applied_revision.send_replace(revision);
        }
        core.monitor.handle(now, input);
    }
    let mut events = Vec::new();
    let core = &mut *core;
    while let Some(action) = core.monitor.poll_action() {
        match action {
            Action::SendRequest(call) => links.send_request(call, core),
            Action::OpenLink { group, link, address } => links.open_control_link(group, link, &address, core),
            Action::SendMessage(link, message) => links.send_message(link, message),
            Action::CloseLink(link) => links.close_control_link(link),
            Action::StartResolving(name) => links.start_resolving(name),
            Action::StopResolving(name) => links.stop_resolving(&name),
            Action::Publish(event) => {
                handle_event(core, &event);
                events.push(event);
            }
            Action::MasterSwitched(switch) => {
                if let Some(group) = core.groups.get(&switch.group) {
                    core.scripts.queue_reconfiguration(group, switch);
                }
            }
            Action::Store(revision, state) => {
                rewrite_config(sentinel, core, &state);
                sentinel.disk.store_state(revision, state);
            }
        }
    }
    core.delayed_lookups.release_finished(&core.monitor, now);
    core.scripts.poll_jobs(&mut events);
    links.close_idle_links();
    (events, started_at + core.monitor.next_deadline().duration_since(now))
}

fn handle_event(core: &mut Core, event: &Event) {
    core.tilt_count += u64::from(*event == Event::TiltEntered);
    if let Some(group) = event.group().and_then(|name| core.groups.get(name)) {
        core.scripts.queue_notification(group, event);
    }
    let Event::Node(_, node_event) = event else { return };
    let failure_index = SIMULATED_FAILURES.iter().position(|(_, trigger)| trigger == node_event);
    if failure_index.is_some_and(|bit_index| core.simulated_failures & (1 << bit_index) != 0) {
        eprintln!("exiting at {} because of SENTINEL SIMULATE-FAILURE", event.name());
        std::process::exit(99);
    }
}

fn rewrite_config(sentinel: &Sentinel, core: &mut Core, state: &SentinelState) {
    // The state lines are written first, so that the file never lists the master among the replicas.
    if core.settings.myid.is_some() {
        sentinel.disk.queue_background_rewrite(ConfigRewrite::State(Box::new(to_state_lines(state))));
    }
    for (name, group) in &mut core.groups {
        let master = state.groups.get(name).map(|group_state| group_state.master.clone());
        if let Some(master) = master.filter(|master| *master != group.master) {
            group.master = master.clone();
            sentinel.disk.queue_background_rewrite(ConfigRewrite::Master(name.clone(), master));
        }
    }
}
