//! Sentinels that start with different master addresses, or with the same id.

use std::collections::BTreeSet;

use kvd_testkit::{Port, Server, ServerBuilder, wait_until};

use crate::SENTINEL_ID_A;
use crate::failover_group::*;

fn get_id(sentinel: &Server) -> String {
    sentinel.connect().call_text("SENTINEL MYID")
}

fn wait_until_ids_differ(group: &Group) {
    wait_until("all ids differ", || {
        BTreeSet::from_iter(group.sentinels.iter().map(get_id)).len() == group.sentinels.len()
    });
}

fn check_discovery_from_different_monitor_addresses(
    create_server: fn() -> ServerBuilder,
    is_protected: bool,
) {
    let master = start_data_node(create_server(), None);
    let replicas = [(); 2].map(|()| start_data_node(create_server(), Some(&master)));
    let servers = Vec::from_iter([master].into_iter().chain(replicas));
    let sentinels =
        servers.iter().map(|server| prepare_kvsentinel(&build_sentinel_config(server)).start()).collect();
    let mut group = Group { servers, sentinels, is_protected };
    group.wait_until_discovered();
    // A sentinel that joins the running group finds the master too.
    let late_sentinel = prepare_kvsentinel(&build_sentinel_config(&group.servers[2])).start();
    late_sentinel
        .connect()
        .wait_for_reply("SENTINEL MASTER g", "[...'num-slaves', '2', 'num-other-sentinels', '3'...]");
    for sentinel in group.sentinels.iter().chain([&late_sentinel]) {
        assert_eq!(get_master_port(sentinel), group.servers[0].port());
        assert!(!sentinel.read_log().contains("+try-failover"));
    }
    group.sentinels[1].connect().assert_reply("SENTINEL HISTORY g", "[]");
    group.crash_and_restart_master();
}

#[test]
fn sentinels_follow_replicas_to_the_master_of_a_protected_group() {
    check_discovery_from_different_monitor_addresses(prepare_kvd, true);
}

#[test]
fn sentinels_follow_replicas_to_the_master_of_an_unprotected_group() {
    check_discovery_from_different_monitor_addresses(prepare_unprotected_kvd, false);
}

#[test]
fn sentinel_follows_a_chain_of_replicas() {
    let master = start_data_node(prepare_unprotected_kvd(), None);
    let replica = start_data_node(prepare_unprotected_kvd(), Some(&master));
    let subreplica = start_data_node(prepare_unprotected_kvd(), Some(&replica));
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&subreplica)).start();
    wait_until("the sentinel reports the master", || get_master_port(&sentinel) == master.port());
}

#[test]
fn duplicate_myid_is_reported_and_replaced() {
    for (create_server, password) in
        [(prepare_kvd as fn() -> ServerBuilder, Some("between-us")), (prepare_unprotected_kvd, None)]
    {
        let create_sentinel = |_, config: &str| {
            let builder = prepare_kvsentinel(&format!("{config}sentinel myid {SENTINEL_ID_A}\n"));
            match password {
                Some(password) => builder.password(password),
                None => builder,
            }
        };
        let mut group = Group::start_with(|_| create_server(), create_sentinel);
        wait_until_ids_differ(&group);
        let changed_sentinel =
            group.sentinels.iter_mut().find(|sentinel| get_id(sentinel) != SENTINEL_ID_A).unwrap();
        changed_sentinel.wait_for_log("+duplicate-id");
        changed_sentinel.wait_for_log("+new-id");
        let id = get_id(changed_sentinel);
        changed_sentinel.connect().assert_reply("SENTINEL FLUSHCONFIG", "OK");
        changed_sentinel.restart();
        assert_eq!(get_id(changed_sentinel), id);
        group.wait_until_discovered();
        group.crash_and_restart_master();
    }
}

#[test]
fn copied_state_file_gets_a_new_id_and_a_new_acceptor_id() {
    let mut group = Group::start();
    let original_id = get_id(&group.sentinels[0]);
    let format_name = |port: u16| format!("sentinel-{port}.state");
    let state = group.sentinels[0].read_file(&format_name(group.sentinels[0].port()));
    let port = Port::reserve();
    let cloned_sentinel = prepare_kvsentinel(&build_sentinel_config(&group.servers[0]))
        .file(&format_name(port.number()), state)
        .port(port)
        .start();
    cloned_sentinel.wait_for_log("+new-id");
    group.sentinels.push(cloned_sentinel);
    wait_until_ids_differ(&group);
    group.wait_until_protected();
    assert_eq!(get_id(&group.sentinels[0]), original_id);
    let configuration: serde_json::Value =
        serde_json::from_str(&group.sentinels[0].connect().call_text("SENTINEL RECORD g")).unwrap();
    let acceptor_ids =
        configuration["voters"].as_array().unwrap().iter().map(|voter| voter["seat"].to_string());
    assert_eq!(BTreeSet::from_iter(acceptor_ids).len(), 4, "{configuration}");
    group.crash_and_restart_master();
}

#[test]
fn sentinel_restarted_on_a_new_address_keeps_its_configured_id() {
    let add_id = |config: &str| format!("{config}sentinel myid {SENTINEL_ID_A}\n");
    let mut group = Group::start_with(
        |_| prepare_kvd(),
        |index, config| prepare_kvsentinel(&if index == 2 { add_id(config) } else { config.into() }),
    );
    group.sentinels[2].kill();
    let _old_port_holder = std::mem::replace(
        &mut group.sentinels[2],
        prepare_kvsentinel(&add_id(&build_sentinel_config(&group.servers[0]))).start(),
    );
    group.sentinels[2].connect().wait_for_reply("SENTINEL MASTER g", "[...'voter', '1'...]");
    group.wait_until_discovered();
    group.crash_and_restart_master();
    assert_eq!(get_id(&group.sentinels[2]), SENTINEL_ID_A);
    assert!(group.sentinels.iter().all(|sentinel| !sentinel.read_log().contains("+duplicate-id")));
}
