//! `kvsentinel rollback` to replicas that lack commands or data. `procedure` covers the complete rollback.

use kvd_testkit::{Peer, wait_until};

use super::sentinels::for_each_peer;
use super::tools::run_script;
use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

#[test]
#[ignore = "needs Redis and Valkey"]
fn refused_rollback_names_the_cause_and_keeps_the_protection() {
    for_each_peer(|peer| {
        // The replica stands for a release that lacks SETRANGE and GETRANGE.
        let flags = ["--rename-command", "SETRANGE", "", "--rename-command", "GETRANGE", ""];
        let mut group = Group::start_stable(|index| match index {
            2 => peer.prepare_server().args(flags),
            _ => prepare_stable_kvd(),
        });
        let load = WriteLoad::start(&group);
        let assert_refusal = |group: &Group, flags: &str, reason: &str| {
            run_script(Some(&group.sentinels[0]), &format!("kvsentinel rollback {flags}"))
                .assert_matches(1, &[reason]);
            group.servers[0]
                .connect()
                .assert_reply("CONFIG GET lossless-failover", "['lossless-failover', 'yes']");
            group.wait_until_protected();
            group.wait_until_master(0);
        };
        assert_refusal(
            &group,
            &format!("--to {}", group.servers[1].address()),
            "is not a Redis or Valkey replica",
        );

        group.servers[0].connect().assert_reply("GETRANGE k 0 1", "''");
        assert_refusal(&group, "", "it lacks commands that the master's clients use: GETRANGE (1 call)");

        // This one fails only after the protection has ended.
        group.servers[0].connect().assert_reply("ACL SETUSER default -client|pause", "OK");
        assert_refusal(&group, "--ignore-commands getrange", "the failover ended without a new master");
        group.servers[0].connect().assert_reply("ACL SETUSER default +@all", "OK");

        group.servers[0].connect().assert_transcript("SETRANGE k 0 v => 1\nCONFIG RESETSTAT => OK");
        wait_until("the replica has rejected SETRANGE", || {
            group.servers[2].connect().get_info_int("unexpected_error_replies") > 0
        });
        assert_refusal(&group, "", "it has rejected commands from its master");

        group.servers[2].kill();
        run_script(Some(&group.sentinels[0]), "kvsentinel rollback")
            .assert_matches(1, &["it cannot be queried"]);
        load.assert_no_lost_writes(&group.servers[0]);
    });
}

fn start_group_with_valkey_replica() -> Group {
    Group::start_stable(|index| if index == 2 { Peer::Valkey.prepare_server() } else { prepare_stable_kvd() })
}

#[test]
#[ignore = "needs Valkey"]
fn rollback_refuses_a_restarted_replica_that_cannot_hold_the_data() {
    let mut group = start_group_with_valkey_replica();
    group.wait_until_protected();
    group.servers[0].connect().assert_transcript(
        "SADDEX s EX 1000 MEMBERS 1 m => ...
         MSET x c y a => OK
         BITOP ONE z x y => 1
         CONFIG RESETSTAT => OK",
    );
    group.servers[2].connect().wait_for_reply("BITCOUNT z", "1");
    group.servers[2].connect().assert_reply("SAVE", "OK");
    group.servers[2].restart();
    wait_until("the replica resumes", || {
        group.servers[2].connect().call_text("INFO").contains("master_link_status:up")
    });
    run_script(Some(&group.sentinels[0]), "kvsentinel rollback")
        .assert_matches(1, &["cannot hold the master's set members with TTLs"]);
}

#[test]
#[ignore = "needs Valkey"]
fn interrupted_rollback_restores_the_setting() {
    let group = start_group_with_valkey_replica();
    group.wait_until_protected();
    // The second line follows the change of the setting. The switchover may complete before the signal.
    let script = "/bin/sh -c 'echo $$; exec kvsentinel rollback' \
                  | (read pid; read line; read line; echo $line; kill $pid || :; while read line; do :; done)";
    run_script(Some(&group.sentinels[0]), script).assert_matches(0, &["Ending the protection"]);
    group.servers[0].connect().assert_reply("CONFIG GET lossless-failover", "['lossless-failover', 'yes']");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn rollback_repairs_a_replica_that_rejected_a_write_before_its_restart() {
    for_each_peer(|peer| {
        let mut group = Group::start_stable(|index| match index {
            2 => peer.prepare_server().args(["--rename-command", "SETRANGE", ""]),
            _ => prepare_stable_kvd(),
        });
        group.servers[0].connect().assert_transcript(
            "SETRANGE rejected 0 v => 1
             HSETEX hash PXAT 4102444800000 FIELDS 1 field v => 1
             CONFIG RESETSTAT => OK",
        );
        group.servers[2].connect().wait_for_reply("EXISTS hash", "1");
        group.servers[2].connect().wait_for_reply("SAVE", "OK");
        // Valkey's own snapshot can hold the TTL, so it resumes.
        group.servers[2].restart();
        group.wait_until_replicating(2, 0);
        group.servers[2].connect().assert_reply("GET rejected", "nil");

        // Without the permission, the replica keeps its role and its data.
        group.servers[2].connect().assert_reply("ACL SETUSER default -slaveof -replicaof", "OK");
        run_script(Some(&group.sentinels[0]), "kvsentinel rollback")
            .assert_matches(1, &["it refuses the commands that force a full sync", "NOPERM"]);
        group.servers[2].connect().assert_reply("ACL SETUSER default +@all", "OK");

        run_script(Some(&group.sentinels[0]), "kvsentinel rollback")
            .assert_matches(0, &["is the master of g"]);
        group.servers[2].connect().assert_transcript(
            "ROLE => ['master', ...]
             GET rejected => 'v'
             HPEXPIRETIME hash FIELDS 1 field => [4102444800000]",
        );
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn rollback_promotes_no_release_that_misreads_a_stream_value() {
    for_each_peer(|peer| {
        let group =
            Group::start_stable(
                |index| if index == 2 { peer.prepare_server() } else { prepare_stable_kvd() },
            );
        let [master, replica] = [0, 2].map(|index| &group.servers[index]);
        let value = "x".repeat(16_378);
        master.connect().assert_reply(&format!("XADD s 1-1 f {value} g v"), "'1-1'");
        let output = run_script(Some(&group.sentinels[0]), "kvsentinel rollback");
        assert!(master.connect().get_info_int("rdb_ambiguous_snapshots") > 0);
        let version = replica.connect().get_info_field(&format!("{}_version", peer.name()));
        if output.exit_code == 0 {
            replica.connect().assert_reply("XRANGE s - +", &format!("[['1-1', ['f', '{value}', 'g', 'v']]]"));
        } else {
            output.assert_matches(1, &[&format!("{version} would crash"), "the master is unchanged"]);
            group.wait_until_master(0);
            assert!(
                replica.connect().try_call("XRANGE s - +").is_err(),
                "{peer:?} {version} reads the value"
            );
        }
    });
}
