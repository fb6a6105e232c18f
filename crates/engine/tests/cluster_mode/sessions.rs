//! Blocked clients, watches, cached keys and subscriptions when a slot leaves.

use kvd_engine::{AdmissionMode, Route};

use crate::node::*;

#[test]
fn blocked_client_waits_through_a_hold_and_is_redirected_when_its_slot_leaves() {
    let mut node = Node::start_master(|_| ());
    assert_eq!([node.call(0, "BLPOP a 0"), node.call(1, "BLPOP b 0")], [NO_REPLY; 2]);
    node.set_route_of_a(Route::Held);
    assert_eq!(node.receive(0), NO_REPLY);
    node.set_route_of_a(Route::Remote(build_address()));
    assert_eq!(node.receive(0), "-MOVED 15495 10.0.0.2:7002");
    node.assert_transcript(0, "RPUSH b x => 1");
    assert_eq!(node.receive(1), "['b', 'x']");
}

#[test]
fn blocked_client_fails_after_the_hold_timeout() {
    let mut node = Node::start_master(|_| ());
    assert_eq!(node.call(0, "BLPOP a 0"), NO_REPLY);
    node.engine.set_admission_mode(AdmissionMode::Reject);
    node.advance_time(2000);
    assert!(node.receive_without_dependency(0).starts_with("-CLUSTERDOWN"));
}

#[test]
fn blocked_client_does_not_write_to_a_blocked_slot() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(
        0,
        "
        XADD a 1-1 field value => '1-1'
        XGROUP CREATE a group 0 => OK
        XREADGROUP GROUP group first STREAMS a > => [['a', [['1-1'...",
    );
    assert_eq!(node.call(0, "XREADGROUP GROUP group second BLOCK 0 CLAIM 100 STREAMS a >"), NO_REPLY);
    node.take_stream();
    node.engine.block_slots(&build_slot_set(SLOT_A));
    node.advance_time(200);
    assert_eq!([node.receive(0), render_values(&node.take_stream())], [NO_REPLY; 2]);
    node.engine.unblock_slots(&build_slot_set(SLOT_A));
    node.advance_time(100);
    assert!(node.receive(0).starts_with("[['a', [['1-1'"));
}

#[test]
fn watch_fails_if_its_slot_has_left_or_may_be_leaving() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "WATCH a => OK\nMULTI => OK\nSET a 1 => QUEUED");
    node.assert_transcript(1, "WATCH b => OK\nMULTI => OK\nSET b 1 => QUEUED");
    node.set_route_of_a(Route::Remote(build_address()));
    node.set_route_of_a(Route::Local);
    assert_eq!([node.call(0, "EXEC"), node.call(1, "EXEC")], ["*nil", "[OK]"]);

    node.assert_transcript(0, "WATCH a => OK\nMULTI => OK\nSET b 2 => QUEUED");
    node.engine.block_slots(&build_slot_set(SLOT_A));
    node.assert_transcript(0, "EXEC => *nil");
}

#[test]
fn cached_keys_are_invalidated_when_a_slot_leaves_or_the_master_stops_serving() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "HELLO 3 => {...\nCLIENT TRACKING ON => OK\nGET a => nil");
    node.set_route_of_a(Route::Held);
    assert_eq!(node.receive(0), NO_REPLY);
    node.set_route_of_a(Route::Remote(build_address()));
    assert_eq!(node.receive(0), ">['invalidate', nil]");
    node.engine.set_admission_mode(AdmissionMode::Reject);
    assert_eq!(node.receive_without_dependency(0), ">['invalidate', nil]");
}

#[test]
fn shard_subscription_ends_when_its_slot_leaves() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(
        0,
        "SSUBSCRIBE a => ['ssubscribe', 'a', 1]\nSSUBSCRIBE b => ['ssubscribe', 'b', 2]",
    );
    node.set_route_of_a(Route::Held);
    node.set_route_of_a(Route::Replicated(build_address()));
    assert_eq!(node.receive(0), NO_REPLY);
    node.set_route_of_a(Route::Remote(build_address()));
    assert_eq!(node.receive(0), "['sunsubscribe', 'a', 1]");
    node.assert_transcript(1, "SPUBLISH a 1 => -MOVED...\nSSUBSCRIBE a => -MOVED...\nSPUBLISH b 1 => 1");
}

#[test]
fn messages_go_to_the_bus_instead_of_the_stream() {
    let mut node = Node::start_master(|_| ());
    node.assert_transcript(0, "SUBSCRIBE a => ['subscribe', 'a', 1]\nSSUBSCRIBE a => ['ssubscribe', 'a', 1]");
    node.assert_transcript(1, "PUBLISH a 1 => 1\nSPUBLISH a 2 => 1");
    node.engine.deliver_message(false, b"a", b"3");
    node.engine.deliver_message(true, b"a", b"4");
    let expected =
        "['message', 'a', '1']; ['smessage', 'a', '2']; ['message', 'a', '3']; ['smessage', 'a', '4']";
    assert_eq!(node.receive(0), expected);
    assert_eq!(*node.daemon.events.lock(), ["publish a 1", "spublish a 2"]);
    assert_eq!(node.take_stream(), b"");
}
