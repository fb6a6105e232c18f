//! A master that loses its replicas, but not its sentinels.

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use crate::{start_stable_group, wait_for_reason};

/// The servers log in to each other as this user, so a server that deletes it loses only the other servers.
const REPLICATION_USER: &str = "replication";

fn start_group_with_replication_user() -> Group {
    let password_rule = format!(">{PASSWORD}");
    start_stable_group(|_, builder| {
        builder
            .args(["--user", REPLICATION_USER, "on", &password_rule, "~*", "&*", "+@all"])
            .args(["--masteruser", REPLICATION_USER])
    })
}

fn reject_other_servers(group: &Group, index: usize) {
    group.servers[index].connect().assert_reply(&format!("ACL DELUSER {REPLICATION_USER}"), "1");
}

#[test]
fn the_role_moves_to_replicas_that_reach_each_other_and_the_group_survives_the_old_master() {
    let mut group = start_group_with_replication_user();
    let load = WriteLoad::start(&group);
    reject_other_servers(&group, 0);
    let new_master = group.wait_for_new_master(0);
    group.servers[0].wait_for_log("transferring the master role");
    group.servers[0].kill();
    wait_for_reason(&group.sentinels[0], "protected", "");
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[new_master]);
    group.assert_no_data_loss_event();
}

#[test]
fn the_master_continues_alone_if_its_replicas_do_not_reach_each_other() {
    let group = start_group_with_replication_user();
    let load = WriteLoad::start(&group);
    [2, 1, 0].into_iter().for_each(|index| reject_other_servers(&group, index));
    wait_for_reason(&group.sentinels[0], "degraded", "the master is the only member");
    load.wait_for_progress();
    group.wait_until_master(0);
    load.assert_no_lost_writes(&group.servers[0]);
}
