//! A replica that lacks a module of its master is not a member.

use crate::common::*;
use crate::failover_group::Group;
use crate::{build_module, prepare_kvd_with_module};

const REPLICA_REASON: &str = "this server cannot be a member: it lacks the master's module 'words'";

fn prepare_server() -> ServerBuilder {
    prepare_kvd().args(["--enable-module-command", "yes"])
}

fn load_module(server: &Server) {
    server.connect().assert_reply(&format!("MODULE LOAD {}", build_module("info").display()), "OK");
}

/// Tolerates connection errors, because a server closes its connections when its role changes.
fn wait_for_info(server: &Server, field: &str, expected: &str) {
    let expected_line = format!("\n{field}:{expected}\r");
    wait_until(&format!("{field} is {expected:?} on port {}", server.port()), || {
        let info = Client::try_connect(server.address()).and_then(|mut client| {
            client.try_call_args(&["AUTH", crate::failover_group::PASSWORD])?;
            client.try_call("INFO replication")
        });
        info.is_ok_and(|info| info.as_str().is_some_and(|info| info.contains(&expected_line)))
    });
}

fn wait_until_excluded(master: &Server, replica: &Server) {
    wait_for_info(replica, "protection_reason", REPLICA_REASON);
    wait_for_info(replica, "sync_member", "0");
    wait_for_info(master, "sync_member", "1");
}

/// Its timeout is long enough that a stall of the machine starts no failover.
fn prepare_sentinel(config: &str) -> ServerBuilder {
    prepare_kvsentinel(&config.replace("down-after-milliseconds g 1000", "down-after-milliseconds g 30000"))
}

#[test]
fn group_replica_is_a_member_only_with_the_modules_of_its_master() {
    // An extra module on a replica is allowed, so that a module can be installed on the master last.
    let mut group = Group::start_with(
        |index| if index == 2 { prepare_kvd_with_module("info") } else { prepare_server() },
        |_, config| prepare_sentinel(config),
    );
    load_module(&group.servers[0]);
    wait_until_excluded(&group.servers[0], &group.servers[1]);
    group.sentinels[0].wait_for_log("it lacks the master's module 'words'");
    group.servers[0].connect().assert_reply("SET key value", "OK");

    group.servers[2].kill();
    let reason = format!(
        "the master is the only member: replica {} lacks the module 'words'",
        group.servers[1].address()
    );
    wait_for_info(&group.servers[0], "protection_reason", &reason);
    load_module(&group.servers[1]);
    wait_for_info(&group.servers[1], "sync_member", "1");
    wait_for_info(&group.servers[0], "protection", "protected");
}

#[test]
fn cluster_replica_is_a_member_only_with_the_modules_of_its_master() {
    let prepare_node = |_| prepare_server().cluster_node().args(["--cluster-node-timeout", "30000"]);
    let mut cluster = Cluster::start(1, 2, prepare_node);
    load_module(&cluster.nodes[2]);
    load_module(&cluster.nodes[0]);
    wait_until_excluded(&cluster.nodes[0], &cluster.nodes[1]);
    load_module(&cluster.nodes[1]);
    cluster.wait_until_stable();
}

#[test]
#[ignore = "needs the released binaries in KVD_RELEASED_BIN"]
fn released_replica_is_a_member_only_while_its_master_has_no_module() {
    let released_kvd = find_released_program("kvd");
    let group = Group::start_with(
        |index| if index == 1 { ServerBuilder::server(&released_kvd) } else { prepare_server() },
        |_, config| prepare_sentinel(config),
    );
    load_module(&group.servers[2]);
    load_module(&group.servers[0]);
    wait_for_info(&group.servers[1], "sync_member", "0");
    group.servers[0].connect().assert_reply("MODULE UNLOAD words", "OK");
    group.wait_until_protected();
}
