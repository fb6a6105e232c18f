//! Idempotent XADD, with XCFGSET and XIDMPRECORD.

use crate::common::*;

/// Returns the values of the fields of XINFO STREAM from `idmp-duration` to `iids-duplicates`.
fn get_producer_info(client: &mut Client, key: &str) -> Vec<i64> {
    let info = client.call(&format!("XINFO STREAM {key}"));
    let pairs =
        info.as_list().unwrap().chunks(2).skip_while(|pair| pair[0].as_str() != Some("idmp-duration"));
    pairs.take(6).map(|pair| pair[1].as_i64().unwrap()).collect()
}

fn copy_key(source: &mut Client, target: &mut Client, key: &str) {
    let payload = source.call(&format!("DUMP {key}"));
    let reply =
        target.call_args(&[b"RESTORE", key.as_bytes(), b"0", payload.as_bytes().unwrap(), b"REPLACE"]);
    assert_eq!(render_reply(&reply), "OK");
}

#[test]
fn duplicate_returns_the_id_of_the_original_entry() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let explicit_id = client.call_text("XADD s IDMP p order-1 * a 1");
    let automatic_id = client.call_text("XADD s IDMPAUTO p * a 1 b 2");
    client.assert_transcript(&format!(
        "XADD s IDMP p order-1 MAXLEN 0 * other fields => '{explicit_id}'
         XADD s IDMPAUTO p * b 2 a 1 => '{automatic_id}'
         XLEN s => 2
         XADD s IDMP other-producer order-1 * a 1 => '...'
         XADD s IDMPAUTO p * a1 '' b 2 => '...'
         XLEN s => 4
         XDEL s {explicit_id} => 1
         COPY s copy => 1
         XADD copy IDMP p order-1 * a 1 => '{explicit_id}'
         XADD missing NOMKSTREAM IDMP p i * a 1 => nil
         XADD s IDMP p i 5-* a 1 => -ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs
         XADD s IDMP p '' * a 1 => -ERR syntax error, IDMP requires a non-empty idempotent ID
         XADD s IDMPAUTO '' * a 1 => -ERR syntax error, IDMPAUTO requires a non-empty producer ID
         XADD s IDMPAUTO p IDMP p i * a 1 => -ERR syntax error, IDMP/IDMPAUTO specified multiple times
         XIDMPRECORD s p order-2 {automatic_id} => OK
         XADD s IDMP p order-2 * a 1 => '{automatic_id}'
         XIDMPRECORD s p order-1 {automatic_id} => -ERR IID already exists ...
         XIDMPRECORD s p order-3 1-1 => -ERR No such message in stream"
    ));
    assert_eq!(get_producer_info(&mut client, "s"), [100, 100, 2, 5, 5, 3]);
}

#[test]
fn stream_takes_the_default_limits_until_it_sets_its_own() {
    let server = start_kvd(&["--stream-idmp-duration", "500", "--stream-idmp-maxsize", "2"]);
    let mut client = server.connect();
    let ids = [1, 2, 3].map(|number| client.call_text(&format!("XADD s IDMP p {number} * a 1")));
    assert_eq!(client.call_text("XADD s IDMP p 2 * a 1"), ids[1]);
    assert_ne!(client.call_text("XADD s IDMP p 1 * a 1"), ids[0]);
    client.assert_transcript(
        "CONFIG SET stream-idmp-duration 7 => OK
         XCFGSET s IDMP-MAXSIZE 2 => OK
         XCFGSET s => -ERR At least one parameter must be specified
         XCFGSET s IDMP-DURATION 86401 => -ERR IDMP-DURATION must be between 1 and 86400 seconds
         XCFGSET s IDMP-MAXSIZE 0 => -ERR IDMP-MAXSIZE must be between 1 and 10000 entries
         XCFGSET missing IDMP-MAXSIZE 1 => -ERR no such key",
    );
    assert_eq!(get_producer_info(&mut client, "s"), [500, 2, 1, 2, 4, 1]);
    client.assert_reply("XCFGSET s IDMP-MAXSIZE 3", "OK");
    assert_eq!(get_producer_info(&mut client, "s"), [500, 3, 0, 0, 4, 1]);
}

#[test]
fn idempotent_ids_expire_on_the_master_and_its_replica() {
    let master = start_kvd(&["--stream-idmp-duration", "1"]);
    let replica = prepare_kvd().replica_of(&master).start();
    let mut clients = [&master, &replica].map(Server::connect);
    let original_id = clients[0].call_text("XADD s IDMP p i * a 1");
    clients[1].wait_for_reply("XLEN s", "1");
    for client in &mut clients {
        wait_until("the idempotent ID expires", || get_producer_info(client, "s") == [1, 100, 0, 0, 1, 0]);
    }
    assert_ne!(clients[0].call_text("XADD s IDMP p i * a 1"), original_id);
    clients[1].wait_for_reply("XLEN s", "2");
}

#[test]
fn duplicates_are_detected_after_a_promotion_and_a_restart() {
    let master = start_kvd(&["--stream-idmp-duration", "9000"]);
    let mut client = master.connect();
    let commands =
        ["XADD synced IDMP p i * a 1", "XADD s IDMP p i MAXLEN 0 * a 1", "XADD s IDMPAUTO p * a 1"];
    let mut ids = vec![client.call(commands[0])];
    let replica = prepare_kvd().replica_of(&master).start();
    replica.connect().wait_for_reply("XLEN synced", "1");
    ids.extend(client.call_pipeline(&commands[1..]));
    replica.connect().wait_for_reply("XINFO STREAM s", "[...'iids-added', 2, ...]");
    replica.connect().assert_transcript("REPLICAOF NO ONE => OK\nSAVE => OK");
    let restarted =
        prepare_kvd().file("dump.rdb", std::fs::read(replica.dir().join("dump.rdb")).unwrap()).start();
    for mut client in [replica.connect(), restarted.connect()] {
        assert_eq!(client.call_pipeline(commands), ids);
        assert_eq!(get_producer_info(&mut client, "s"), [9000, 100, 1, 2, 2, 2]);
    }
}

#[test]
#[ignore = "needs Redis"]
fn duplicates_are_detected_after_a_copy_to_or_from_redis() {
    let servers = [start_kvd(&[]), Peer::Redis.prepare_server().start()];
    let long_value = "v".repeat(300);
    let commands = ["XADD s IDMP p i * a 1".into(), format!("XADD s IDMPAUTO p * a 1 b {long_value} a 1")];
    for [source, target] in [[0, 1], [1, 0]] {
        let [mut source, mut target] = [source, target].map(|index| servers[index].connect());
        source.call("DEL s");
        let ids = source.call_pipeline(&commands);
        copy_key(&mut source, &mut target, "s");
        assert_eq!(target.call_pipeline(&commands), ids);
        assert_eq!(get_producer_info(&mut target, "s"), [100, 100, 1, 2, 2, 2]);
    }
}

#[test]
fn explicit_limits_survive_a_reload_with_other_defaults() {
    let server = start_kvd(&["--stream-idmp-duration", "5"]);
    let mut client = server.connect();
    client.assert_transcript(
        "XADD s 1-1 a b => '1-1'
         XCFGSET s IDMP-DURATION 100 IDMP-MAXSIZE 100 => OK",
    );
    copy_key(&mut server.connect(), &mut client, "s");
    assert_eq!(get_producer_info(&mut client, "s"), [100, 100, 0, 0, 0, 0]);
}

#[test]
#[ignore = "needs Redis"]
fn redis_replica_keeps_an_entry_whose_idempotent_id_has_just_expired() {
    let master = start_kvd(&["--stream-idmp-duration", "1"]);
    let replica = Peer::Redis.prepare_server().replica_of(&master).start();
    let mut client = master.connect();
    client.call("XADD s * a 0");
    replica.connect().wait_for_reply("XLEN s", "1");
    wait_until("the idempotent ID has expired twice", || {
        client.call("XADD s IDMP p i * a 1");
        client.call_int("XLEN s") >= 4
    });
    replica.connect().wait_for_reply("XLEN s", "4");
}
