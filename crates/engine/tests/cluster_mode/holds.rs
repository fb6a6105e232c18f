//! Requests that wait during a failover or a handover.

use kvd_engine::{AdmissionMode, Role, Route, Routing};

use crate::node::*;

#[test]
fn request_waits_for_the_next_route() {
    let mut node = Node::new(|_| ());
    assert_eq!(node.call(0, "INCR a"), NO_REPLY);
    node.set_route_of_a(Route::Held);
    assert_eq!(node.receive(0), NO_REPLY);
    node.assert_transcript(1, "SET b 1 => OK\nDBSIZE => 1");
    node.set_route_of_a(Route::Local);
    assert_eq!(node.receive(0), "1");
}

#[test]
fn hold_times_out_once_for_all_requests() {
    let mut node = Node::new(|settings| settings.cluster_node_timeout = 1500);
    node.advance_time(60_000);
    assert_eq!(node.call(0, "GET a"), NO_REPLY);
    node.advance_time(2999);
    assert_eq!(node.receive(0), NO_REPLY);
    node.advance_time(1);
    assert_eq!(node.receive(0), "-CLUSTERDOWN Hash slot 15495 is waiting for a failover or a handover");
    node.assert_transcript(0, "GET b => -CLUSTERDOWN...");
    node.set_route_of_a(Route::Local);
    node.set_route_of_a(Route::Held);
    assert_eq!(node.call(0, "GET a"), NO_REPLY);
}

#[test]
fn blocked_slot_holds_reads_transactions_and_scripts_until_it_is_unblocked() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "MULTI => OK\nINCR a => QUEUED");
    node.engine.block_slots(&build_slot_set(SLOT_A));
    node.assert_transcript(1, "SET b 1 => OK");
    let requests = ["EXEC", "GET a", "EVAL \"return redis.call('GET', 'a')\" 0"];
    (0..3).for_each(|index| assert_eq!(node.call(index, requests[index]), NO_REPLY));
    node.set_route_of_a(Route::Local);
    (0..3).for_each(|index| assert_eq!(node.receive(index), NO_REPLY));
    node.engine.unblock_slots(&build_slot_set(SLOT_A));
    assert_eq!([0, 1, 2].map(|index| node.receive(index)), ["[1]", "'1'", "'1'"]);

    node.engine.block_slots(&build_slot_set(SLOT_A));
    assert_eq!(node.call(0, "GET a"), NO_REPLY);
    node.set_route_of_a(Route::Remote(build_address()));
    assert_eq!(node.receive(0), "-MOVED 15495 10.0.0.2:7002");
}

#[test]
fn admission_mode_holds_requests_and_keeps_connections_open() {
    for mode in [AdmissionMode::Reject, AdmissionMode::PauseAll] {
        let mut node = Node::new(|_| ());
        node.set_route_of_a(Route::Remote(build_address()));
        node.engine.set_admission_mode(mode);
        node.assert_transcript(2, "GET a => -MOVED...\nPUBLISH news 1 => 0\nPING => PONG");
        assert_eq!([node.call(0, "SET b 1"), node.call(1, "DBSIZE")], [NO_REPLY; 2]);
        node.engine.set_admission_mode(AdmissionMode::Open);
        assert_eq!([node.receive(0), node.receive(1)], ["OK", "1"]);

        node.engine.set_admission_mode(mode);
        assert_eq!([node.call(0, "GET b"), node.call(1, "FLUSHALL")], [NO_REPLY; 2]);
        node.advance_time(2000);
        (0..2).for_each(|index| assert!(node.receive(index).starts_with("-CLUSTERDOWN")));
    }
}

#[test]
fn former_master_serves_nothing_until_it_has_a_new_routing() {
    let mut node = Node::start_master(|_| ());
    node.engine.set_role(REPLICA);
    assert_eq!(node.call(0, "SET a 1"), NO_REPLY);
    node.engine.set_role(Role::Master);
    assert_eq!(node.receive(0), NO_REPLY);
    node.set_route_of_a(Route::Local);
    assert_eq!(node.receive(0), "OK");
}

#[test]
fn promoted_replica_does_not_redirect_to_its_old_master() {
    let mut node = Node::start_replica();
    node.engine.set_admission_mode(AdmissionMode::PauseAll);
    assert_eq!(node.call(0, "SET a 1"), NO_REPLY);
    node.engine.set_role(Role::Master);
    node.engine.set_admission_mode(AdmissionMode::Open);
    assert_eq!(node.receive(0), NO_REPLY);
    node.set_route_of_a(Route::Local);
    assert_eq!(node.receive(0), "OK");
}

#[test]
fn flush_waits_for_the_handovers_and_then_removes_hidden_keys() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "SET a 1 => OK");
    node.engine.set_routing(Routing { has_handover: true, ..build_routing(Route::Remote(build_address())) });
    node.assert_transcript(
        1,
        r#"
        EVAL "return redis.call('FLUSHALL')" 0 => -CLUSTERDOWN Keys cannot be flushed...
        TRIMSLOTS RANGES 1 15495 15495 => -ERR slots cannot be trimmed...
        MULTI => OK
        FLUSHDB ASYNC => QUEUED"#,
    );
    assert_eq!([node.call(0, "FLUSHALL ASYNC"), node.call(1, "EXEC")], [NO_REPLY; 2]);
    assert_eq!(*node.daemon.events.lock(), ["flush held"; 3]);
    assert_eq!(node.engine.find_slots_with_keys(), build_slot_set(SLOT_A));
    node.set_route_of_a(Route::Remote(build_address()));
    assert_eq!([node.receive(0), node.receive(1)], ["OK", "[OK]"]);
    assert!(node.engine.find_slots_with_keys().is_empty());
}
