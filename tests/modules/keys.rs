//! The key API, on the built-in types.

use super::common::*;
use super::{build_module, prepare_kvd_with_module};

fn check_key_api(client: &mut Client) {
    client.assert_transcript(
        "CHECK.STRING s => OK
        GET s => 'Abc'
        PEXPIRETIME s => 99999999999999
        CHECK.LIST l => OK
        LRANGE l 0 -1 => ['a', 'b', '4999']
        CHECK.HASH h => OK
        HGETALL h => ['a', '1', 'c', '4']
        CHECK.ZSET z => OK
        ZRANGE z 0 -1 WITHSCORES => ['2', '2.5', '3', '3', '4', '4']
        CHECK.STREAM x => OK
        XRANGE x - + => [['2-0', ['name', 'value']], ['4-0', ['name', 'value']]]",
    );
    client.call_pipeline(
        (0..1000).map(|number| format!("SADD set{} member{number}", number % 300 / 200 * number)),
    );
    client.assert_reply("CHECK.SCAN", "1005");
}

#[test]
fn key_api_changes_keys_on_the_master_and_its_replica() {
    let master = prepare_kvd_with_module("keys").start();
    let replica = prepare_kvd_with_module("keys").replica_of(&master).start();
    replica.wait_for_master_link();
    let mut client = master.connect();
    check_key_api(&mut client);
    replica.connect().wait_for_reply("DEBUG DIGEST", &client.call_text("DEBUG DIGEST"));
}

#[test]
fn key_api_aborts_transactions_and_unblocks_clients() {
    let server = prepare_kvd_with_module("keys").start();
    let (mut client, mut blocked_client) = (server.connect(), server.connect());
    blocked_client.send("BLPOP l 0");
    wait_until("the client is blocked", || client.get_info_int("blocked_clients") == 1);
    client.assert_transcript(
        "WATCH h => OK\nCHECK.HASH h => OK\nMULTI => OK\nEXEC => *nil\nCHECK.LIST l => OK",
    );
    blocked_client.assert_next_reply("['l', 'a']");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_pass_the_same_checks() {
    for peer in Peer::ALL {
        let server = peer.prepare_server().args(["--loadmodule"]).args([build_module("keys")]).start();
        check_key_api(&mut server.connect());
    }
}
