//! Streams and consumer groups.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::common::*;

fn add_entries(client: &mut Client, key: &str, entry_count: u32) {
    client.call_pipeline((1..=entry_count).map(|ms| format!("XADD {key} {ms} n {ms}")));
}

fn start_blocked_client(server: &Server, command: &str) -> Client {
    let mut observer = server.connect();
    let mut client = server.connect();
    let blocked_count_before = observer.get_info_int("blocked_clients");
    client.send(command);
    wait_until("the client blocks", || observer.get_info_int("blocked_clients") > blocked_count_before);
    client
}

#[test]
fn ids_are_strictly_increasing() {
    start_kvd(&[]).connect().assert_transcript(
        "XADD s 0-0 a 1 => -ERR The ID specified in XADD must be greater than 0-0
         XADD s NOMKSTREAM * a 1 => nil
         XADD s 1-1 a => -ERR wrong number of arguments for 'xadd' command
         XADD s 1-x a 1 => -ERR Invalid stream ID ...
         EXISTS s => 0
         XADD s 0-* a 1 => '0-1'
         XADD s 5-* a 1 => '5-0'
         XADD s +5-007 a 1 => '5-7'
         XADD s 5-* a 1 => '5-8'
         XADD s 4-* a 1 => -ERR The ID specified in XADD is equal or smaller ...
         XSETID s 5-7 => -ERR The ID specified in XSETID is smaller than the target stream top item
         XSETID s 99999999999999-18446744073709551615 => OK
         XADD s 99999999999999-* a 1 => -ERR The ID specified in XADD is equal or smaller ...
         XADD s * a 1 => '100000000000000-0'
         XADD s 18446744073709551615-18446744073709551615 a 1 => '18446744073709551615-18446744073709551615'
         XADD s * a 1 => -ERR The stream has exhausted ...
         XREAD STREAMS s 18446744073709551615-18446744073709551615 => *nil
         XLEN s => 6",
    );
}

#[test]
fn forward_and_reverse_ranges_span_nodes() {
    let server = start_kvd(&["--stream-node-max-entries", "2"]);
    let mut client = server.connect();
    add_entries(&mut client, "s", 4);
    client.assert_transcript(
        "XADD s 4-1 other x other y => '4-1'
         XRANGE s 2 3 => [['2-0', ['n', '2']], ['3-0', ['n', '3']]]
         XRANGE s (4 + => [['4-1', ['other', 'x', 'other', 'y']]]
         XREVRANGE s (4-0 - COUNT 2 => [['3-0', ['n', '3']], ['2-0', ['n', '2']]]
         XRANGE s 3 2 => []
         XRANGE s - + COUNT 0 => *nil
         XRANGE s - (0-0 => -ERR invalid end ID for the interval
         XDEL s 1 bad => -ERR Invalid stream ID ...
         XDEL s 2 3 3 4-1 9 => 3
         XRANGE s - + => [['1-0', ['n', '1']], ['4-0', ['n', '4']]]
         XREAD STREAMS missing s 0 + => [['s', [['4-0', ['n', '4']]]]]",
    );
    client.with_resp3().assert_reply("XREAD COUNT 1 STREAMS s 0", "{'s': [['1-0', ['n', '1']]]}");
}

#[test]
fn approximate_trim_removes_complete_nodes_up_to_its_limit() {
    let server = start_kvd(&["--stream-node-max-entries", "10"]);
    let mut client = server.connect();
    add_entries(&mut client, "s", 100);
    client.assert_transcript(
        "XTRIM s MAXLEN ~ 91 => 0
         XTRIM s MAXLEN ~ 0 LIMIT 29 => 20
         XTRIM s MINID ~ 45 => 20
         XTRIM s MINID 45 => 4
         XTRIM s MAXLEN 1 LIMIT 1 => -ERR syntax error, LIMIT cannot be used without the special ~ option
         XADD s MAXLEN = 1 101 n 101 => '101-0'
         XTRIM s MAXLEN 0 => 1
         XINFO STREAM s => ['length', 0, ... 'last-generated-id', '101-0', ... 'entries-added', 101, ...]",
    );
}

#[test]
fn group_tracks_deliveries_until_they_are_acknowledged() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    add_entries(&mut client, "s", 4);
    client.assert_transcript(
        "XGROUP CREATE s g 0 => OK
         XGROUP CREATE s g $ => -BUSYGROUP ...
         XREADGROUP GROUP g ann STREAMS s missing > > => -NOGROUP No such key 'missing' ...
         XINFO GROUPS s => [['name', 'g', 'consumers', 0, 'pending', 0, ... 'entries-read', nil, 'lag', 4]]
         XREADGROUP GROUP g ann COUNT 2 STREAMS s > => [['s', [['1-0', ['n', '1']], ['2-0', ['n', '2']]]]]
         XREADGROUP GROUP g bob COUNT 1 NOACK STREAMS s > => [['s', [['3-0', ['n', '3']]]]]
         XINFO GROUPS s => [['name', 'g', 'consumers', 2, 'pending', 2, ... 'entries-read', 3, 'lag', 1]]
         XDEL s 1 => 1
         XREADGROUP GROUP g ann STREAMS s 0 => [['s', [['1-0', *nil], ['2-0', ['n', '2']]]]]
         XPENDING s g - + 9 ann => [['1-0', 'ann', ..., 1], ['2-0', 'ann', ..., 2]]
         XCLAIM s g bob 3600000 2 => []
         XCLAIM s g bob 0 2 IDLE 7200000 JUSTID => ['2-0']
         XPENDING s g => [2, '1-0', '2-0', [['ann', '1'], ['bob', '1']]]
         XAUTOCLAIM s g cat 3600000 - => ['0-0', [['2-0', ['n', '2']]], ['1-0']]
         XPENDING s g - + 9 => [['2-0', 'cat', ..., 3]]
         XCLAIM s g bob 0 3 4 FORCE JUSTID => ['3-0', '4-0']
         XACK s g 2 bad => -ERR Invalid stream ID ...
         XACK s g 2 2 9 => 1
         XGROUP DELCONSUMER s g bob => 2
         XPENDING s g => [0, nil, nil, *nil]
         XGROUP DESTROY s g => 1",
    );
}

#[test]
fn new_entry_wakes_every_reader_and_one_consumer() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    add_entries(&mut client, "s", 1);
    client.assert_reply("XGROUP CREATE s g $", "OK");
    let readers = [(); 2].map(|()| start_blocked_client(&server, "XREAD BLOCK 0 STREAMS other s $ $"));
    let mut first_consumer = start_blocked_client(&server, "XREADGROUP GROUP g first BLOCK 0 STREAMS s >");
    let mut second_consumer = start_blocked_client(&server, "XREADGROUP GROUP g second BLOCK 0 STREAMS s >");
    client.assert_reply("XADD s 2 n 2", "'2-0'");
    let expected_reply = "[['s', [['2-0', ['n', '2']]]]]";
    readers.into_iter().for_each(|mut reader| reader.assert_next_reply(expected_reply));
    first_consumer.assert_next_reply(expected_reply);
    client.assert_reply("XGROUP DESTROY s g", "1");
    second_consumer.assert_next_reply("-NOGROUP ...");
    client.assert_reply("XREAD BLOCK 1 STREAMS s $", "*nil");
}

/// Generates a command on the keys `a` and `b`. Apart from idle times, its reply does not depend on the clock.
fn generate_command(rng: &mut Xoshiro256PlusPlus, step: u32) -> String {
    const TEMPLATES: &[&str] = &[
        "XADD %k %new-* f %n",
        "XADD %k %new-* f %n",
        "XADD %k %new-* f %n",
        "XADD %k %new-* f %n other text",
        "XADD %k NOMKSTREAM MAXLEN 1%n %id f %n",
        "XADD %k MAXLEN ~ 1%n %new-%n f %n",
        "XTRIM %k MAXLEN ~ %n LIMIT %n",
        "XTRIM %k MAXLEN %n",
        "XDEL %k %id %id",
        "XSETID %k %id ENTRIESADDED %step MAXDELETEDID %id",
        "XRANGE %k (%id %id",
        "XREVRANGE %k %id - COUNT %n",
        "XREAD COUNT %n STREAMS a b %id +",
        "XGROUP CREATE %k %g %id MKSTREAM",
        "XGROUP SETID %k %g %id",
        "XGROUP SETID %k %g $ ENTRIESREAD %n",
        "XGROUP DELCONSUMER %k %g %c",
        "XREADGROUP GROUP %g %c COUNT %n STREAMS %k >",
        "XREADGROUP GROUP %g %c COUNT 1 STREAMS a b > >",
        "XREADGROUP GROUP %g %c COUNT 1 NOACK STREAMS %k >",
        "XREADGROUP GROUP %g %c COUNT %n STREAMS %k %id",
        "XACK %k %g %id %id",
        "XCLAIM %k %g %c 0 %id %id FORCE TIME %n",
        "XCLAIM %k %g %c 3600000 %id %id RETRYCOUNT %n JUSTID LASTID %id",
        "XAUTOCLAIM %k %g %c 0 %id COUNT %n",
        "XAUTOCLAIM %k %g %c 3600000 - COUNT 2 JUSTID",
        "XPENDING %k %g",
        "XPENDING %k %g IDLE 3600000 - + 0 %c",
        "XINFO GROUPS %k",
    ];
    let mut command = TEMPLATES.choose(rng).unwrap().replace("%new", &(step / 10).to_string());
    command = command.replace("%step", &step.to_string());
    while command.contains('%') {
        let id = format!("{}-{}", (step / 10).saturating_sub(rng.random_range(0..6)), rng.random_range(0..2));
        let number = rng.random_range(0..10).to_string();
        let mut choose_name = |names: &[&'static str]| *names.choose(rng).unwrap();
        let key = choose_name(&["a", "b"]);
        let group = choose_name(&["g", "h"]);
        let consumer = choose_name(&["x", "y", "z"]);
        for (placeholder, replacement) in
            [("%id", &*id), ("%n", &number), ("%k", key), ("%g", group), ("%c", consumer)]
        {
            command = command.replacen(placeholder, replacement, 1);
        }
    }
    command
}

/// Drops clock readings, and the fields that describe one server's layout or extensions.
fn normalize_reply(value: &mut Value) {
    const IMPLEMENTATION_FIELDS: &[&str] =
        &["radix", "idmp", "pids", "iids", "nacked", "seen-time", "active-time"];
    match value {
        Value::Map(pairs) => {
            pairs.retain(|(name, _)| {
                !IMPLEMENTATION_FIELDS.iter().any(|field_name| render_reply(name).contains(field_name))
            });
            pairs.iter_mut().for_each(|(_, value)| normalize_reply(value));
        }
        Value::Array(items) => items.iter_mut().for_each(normalize_reply),
        Value::Int(time @ 1_000_000_000_000..) => *time = -1,
        _ => {}
    }
}

/// `client` must use RESP3.
fn dump_streams(client: &mut Client) -> String {
    let mut streams =
        Value::Array(client.call_pipeline(["a", "b"].map(|key| format!("XINFO STREAM {key} FULL COUNT 0"))));
    normalize_reply(&mut streams);
    render_reply(&streams)
}

const SMALL_NODE_FLAGS: [&str; 2] = ["--stream-node-max-entries", "3"];

fn run_random_commands(client: &mut Client, seed: u64, steps: std::ops::Range<u32>) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    client.call_pipeline(steps.map(|step| generate_command(&mut rng, step)));
}

fn copy_streams(source: &mut Client, target: &mut Client) {
    for key in ["a", "b"] {
        let Value::Bulk(payload) = source.call(&format!("DUMP {key}")) else { panic!("{key} is missing") };
        let restored = target.call_args(&[b"RESTORE", key.as_bytes(), b"0", &payload, b"REPLACE"]);
        assert_eq!(render_reply(&restored), "OK");
    }
}

#[test]
fn dump_restores_the_same_streams() {
    let source = start_kvd(&SMALL_NODE_FLAGS);
    let target = start_kvd(&[]);
    let mut source = source.connect().with_resp3();
    let mut target = target.connect().with_resp3();
    for round in 0..10 {
        run_random_commands(&mut source, round.into(), round * 200..(round + 1) * 200);
        copy_streams(&mut source, &mut target);
        assert_eq!(dump_streams(&mut target), dump_streams(&mut source), "round {round}");
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn dumps_are_compatible_with_redis_and_valkey() {
    for peer in [Peer::Redis, Peer::Valkey] {
        let peer_server = peer.prepare_server().args(SMALL_NODE_FLAGS).start();
        let kvd_server = start_kvd(&SMALL_NODE_FLAGS);
        let mut peer_client = peer_server.connect().with_resp3();
        let mut kvd_client = kvd_server.connect().with_resp3();
        for round in 0..20 {
            let (source, target) = if round % 2 == 0 {
                (&mut peer_client, &mut kvd_client)
            } else {
                (&mut kvd_client, &mut peer_client)
            };
            run_random_commands(source, round.into(), round * 200..(round + 1) * 200);
            copy_streams(source, target);
            // Valkey estimates the lag differently.
            let [source, target] = [source, target].map(|client| strip_lag(&dump_streams(client)));
            assert_eq!(target, source, "{}, round {round}", peer.name());
        }
    }
}

fn strip_lag(contents: &str) -> String {
    contents.split(", ").filter(|part| !part.starts_with("'lag'")).collect()
}

#[test]
#[ignore = "needs Redis"]
fn random_command_replies_match_redis() {
    let servers = [Peer::Redis.prepare_server().args(SMALL_NODE_FLAGS).start(), start_kvd(&SMALL_NODE_FLAGS)];
    let mut observers = servers.each_ref().map(|server| server.connect().with_resp3());
    for seed in 0..8 {
        let mut clients = servers.each_ref().map(Server::connect);
        if seed % 2 == 1 {
            clients = clients.map(Client::with_resp3);
        }
        clients.iter_mut().for_each(|client| client.assert_reply("FLUSHALL", "OK"));
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        for step in 0..1000 {
            let command = generate_command(&mut rng, step);
            let [expected, actual] = clients.each_mut().map(|client| render_reply(&client.call(&command)));
            assert_eq!(actual, expected, "seed {seed}, step {step}: {command}");
            if step % 20 == 19 {
                let [expected, actual] = observers.each_mut().map(dump_streams);
                assert_eq!(actual, expected, "seed {seed}, after step {step}");
            }
        }
    }
}

/// Asserts that `replicas`, whose stream nodes have another size, match `master` after each batch of
/// commands.
fn assert_replicas_match(master: &Server, replicas: &[Server]) {
    let mut client = master.connect().with_resp3();
    let mut replicas: Vec<_> = replicas.iter().map(|replica| replica.connect().with_resp3()).collect();
    for round in 0..30 {
        run_random_commands(&mut client, round.into(), round * 100..(round + 1) * 100);
        client.assert_reply(&format!("SET round {round}"), "OK");
        let expected = strip_lag(&dump_streams(&mut client));
        for replica in &mut replicas {
            replica.wait_for_reply("GET round", &format!("'{round}'"));
            assert_eq!(strip_lag(&dump_streams(replica)), expected, "round {round}");
        }
    }
}

#[test]
fn replica_reaches_the_same_state() {
    let master = start_kvd(&SMALL_NODE_FLAGS);
    let replicas = [ServerBuilder::server(KVD).replica_of(&master).start()];
    assert_replicas_match(&master, &replicas);

    let mut client = master.connect();
    client.assert_reply("XGROUP CREATE timed g $ MKSTREAM", "OK");
    client.call_pipeline(["XADD timed * a 1", "XREADGROUP GROUP g c STREAMS timed >", "SET round last"]);
    replicas[0].connect().wait_for_reply("GET round", "'last'");
    let [master_info, replica_info] = [client, replicas[0].connect()].map(|mut client| {
        let info = client.call("XINFO STREAM timed FULL");
        render_reply(&info).split_once("'consumers'").unwrap().0.to_owned()
    });
    assert_eq!(replica_info, master_info, "generated IDs and delivery times");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn redis_and_valkey_replicas_reach_the_same_state() {
    let master = start_kvd(&SMALL_NODE_FLAGS);
    assert_replicas_match(
        &master,
        &[Peer::Redis, Peer::Valkey].map(|peer| peer.prepare_server().replica_of(&master).start()),
    );
}
