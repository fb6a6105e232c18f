//! Hashes and the expiry of their fields.

use std::collections::BTreeSet;

use crate::common::*;

/// Enough fields that a lookup does not remove the expired ones.
const LARGE_FIELD_COUNT: usize = 5000;

fn add_fields(client: &mut Client, command: &str, prefix: &str, field_count: usize) {
    let pairs: String = (0..field_count).map(|id| format!(" {prefix}{id} {id}")).collect();
    client.assert_reply(&format!("{command} FIELDS {field_count}{pairs}"), "1");
}

fn into_items(reply: Value) -> Vec<Value> {
    let Value::Array(items) = reply else { panic!("not an array: {reply:?}") };
    items
}

fn collect_distinct(items: &[Value]) -> BTreeSet<String> {
    items.iter().map(render_reply).collect()
}

/// Waits until everything with a TTL of 1 ms has expired, without accessing it.
fn wait_one_millisecond(client: &mut Client) {
    client.assert_reply("SET clock x PX 1", "OK");
    client.wait_for_reply("EXISTS clock", "0");
}

#[test]
fn fields_are_set_read_and_deleted_in_both_encodings() {
    for max_listpack_entries in ["512", "0"] {
        let server = start_kvd(&["--hash-max-listpack-entries", max_listpack_entries]);
        let mut client = server.connect();
        client.assert_transcript(
            "HSET h a 1 b 2 a 3 => 2
             HMSET h c 444 => OK
             HSETNX h c 5 => 0
             HSETNX h d '' => 1
             HSET h a 1 b => -ERR wrong number of arguments for 'hset' command
             HMGET h a z c d => ['3', nil, '444', '']
             HSTRLEN h c => 3
             HEXISTS h z => 0
             HDEL h d z d => 1
             HLEN h => 3",
        );
        client.assert_sorted_reply("HKEYS h", "['a', 'b', 'c']");
        client.assert_sorted_reply("HVALS h", "['2', '3', '444']");
        client.assert_transcript(
            "HGETDEL h FIELDS 3 a a b => ['3', nil, '2']
             HGETALL h => ['c', '444']
             HSCAN h 0 NOVALUES COUNT 100 => ['0', ['c']]
             HSCAN h 0 MATCH z* COUNT 100 => ['0', []]
             GET h => -WRONGTYPE ...",
        );
        client.with_resp3().assert_transcript(
            "HGETALL h => {'c': '444'}
             HRANDFIELD h -2 WITHVALUES => [['c', '444'], ['c', '444']]
             HDEL h c => 1
             EXISTS h => 0
             HGETALL h => {}",
        );
    }
}

#[test]
fn increments_are_exact_or_change_nothing() {
    start_kvd(&[]).connect().assert_transcript(
        "HINCRBY h n 9223372036854775807 => 9223372036854775807
         HINCRBY h n 1 => -ERR increment or decrement would overflow
         HGET h n => '9223372036854775807'
         HINCRBYFLOAT h x 0.1 => '0.1'
         HINCRBYFLOAT h x 0.2 => '0.3'
         HINCRBYFLOAT h x 1000 => '1000.29999999999999999'
         HINCRBY h x 1 => -ERR hash value is not an integer
         HINCRBYFLOAT other x inf => -ERR value is NaN or Infinity
         INCRBYFLOAT other inf => -ERR increment would produce NaN or Infinity
         EXISTS other => 0
         SET s 10.5 EXAT 4000000000 => OK
         INCRBYFLOAT s 5.0e3 => '5010.5'
         INCRBYFLOAT s 1e => -ERR value is not a valid float
         EXPIRETIME s => 4000000000",
    );
}

#[test]
fn field_expiry_commands_apply_their_conditions() {
    start_kvd(&[]).connect().assert_transcript(
        "HSET h a 1 b 2 c 3 => 3
         HPEXPIREAT h 4000000000001 FIELDS 2 a z => [1, -2]
         HEXPIRETIME h FIELDS 3 a b z => [4000000001, -1, -2]
         HEXPIREAT h 4100000000 GT FIELDS 2 a b => [1, 0]
         HEXPIREAT h 4200000000 FIELDS 2 a b LT => [0, 1]
         HEXPIRE h 100000 NX FIELDS 2 a c => [0, 1]
         HPERSIST h FIELDS 3 c c z => [1, -1, -2]
         HEXPIRE h 100000 XX FIELDS 1 c => [0]
         HINCRBY h a 1 => 2
         HSET h b 3 => 0
         HPEXPIRETIME h FIELDS 2 a b => [4100000000000, -1]
         HSETEX h FXX KEEPTTL FIELDS 1 a 5 => 1
         HSETEX h FNX FIELDS 2 a 6 d 6 => 0
         HGETEX h EXAT 4300000000 FIELDS 2 b d => ['3', nil]
         HEXPIRETIME h FIELDS 2 a b => [4100000000, 4300000000]
         HGETEX h PERSIST FIELDS 1 a => ['5']
         HTTL h FIELDS 1 a => [-1]
         HEXPIRE h 0 FIELDS 2 a a => [2, -2]
         HGETEX h PXAT 1 FIELDS 1 b => ['3']
         HSETEX h EX 0 FIELDS 1 c 1 => 1
         EXISTS h => 0",
    );
}

#[test]
fn invalid_expiry_arguments_change_nothing() {
    start_kvd(&[]).connect().assert_transcript(
        "HSET h a 1 => 1
         HEXPIRE h -1 FIELDS 1 a => -ERR invalid expire time, must be >= 0
         HPEXPIREAT h 70368744177664 FIELDS 1 a => -ERR invalid expire time in 'hpexpireat' command
         HEXPIRE h 0 NX XX FIELDS 1 a => -ERR Multiple condition flags specified
         HEXPIRE h 0 FIELDS 2 a => -ERR wrong number of arguments
         HEXPIRE h 0 FIELDS 1 a b => -ERR unknown argument: b
         HGETDEL h FIELDS 2 a => -ERR The `numfields` parameter must match the number of arguments
         HGETEX h EX 0 PERSIST FIELDS 1 a => -ERR Only one of ...
         HSETEX h FIELDS 9223372036854775807 a 2 => -ERR invalid number of fields
         HSETEX h FIELDS 1 a 2 EX => -ERR missing expire time
         HGETALL h => ['a', '1']
         HTTL h FIELDS 1 a => [-1]",
    );
}

#[test]
fn lookup_removes_the_expired_fields_of_a_small_hash() {
    let server = start_kvd(&["--notify-keyspace-events", "Khg"]);
    let mut client = server.connect();
    let mut subscriber = server.connect();
    client.assert_transcript(
        "DEBUG SET-ACTIVE-EXPIRE 0 => OK
         HSETEX h PX 1 FIELDS 2 a 1 b 2 => 1",
    );
    subscriber.assert_reply("SUBSCRIBE __keyspace@0__:h", "['subscribe', ...]");
    wait_one_millisecond(&mut client);
    client.assert_reply("EXISTS h", "0");
    subscriber.assert_next_reply("['message', '__keyspace@0__:h', 'hexpired']");
    subscriber.assert_next_reply("['message', '__keyspace@0__:h', 'del']");
    assert_eq!(client.get_info_int("expired_subkeys"), 2);
}

#[test]
fn large_hash_hides_expired_fields_until_they_are_removed() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("DEBUG SET-ACTIVE-EXPIRE 0", "OK");
    client.assert_reply("HSET h kept 1", "1");
    add_fields(&mut client, "HSETEX h PX 1", "f", LARGE_FIELD_COUNT);
    wait_one_millisecond(&mut client);
    client.assert_transcript(
        "HGET h f1 => nil
         HTTL h FIELDS 1 f1 => [-2]
         HGETALL h => ['kept', '1']
         HSCAN h 0 COUNT 100000 => ['0', ['kept', '1']]
         HRANDFIELD h => 'kept'
         HRANDFIELD h 5 => ['kept']
         HRANDFIELD h -2 => ['kept', 'kept']
         HDEL h f1 kept => 1
         HRANDFIELD h -2 => []
         HEXPIRE h 100000 FIELDS 1 f2 => [-2]
         HINCRBY h f3 1 => 1
         HSETEX h KEEPTTL FIELDS 1 f4 x => 1
         HSET h f5 x => 1
         HTTL h FIELDS 3 f3 f4 f5 => [-1, -1, -1]
         DEBUG SET-ACTIVE-EXPIRE 1 => OK",
    );
    client.wait_for_reply("HLEN h", "3");
}

#[test]
fn active_expiry_covers_copied_renamed_and_swapped_hashes() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("DEBUG SET-ACTIVE-EXPIRE 0", "OK");
    add_fields(&mut client, "HSETEX large PX 1", "f", LARGE_FIELD_COUNT);
    client.assert_transcript(
        "COPY large copy DB 3 => 1
         RENAME large renamed => OK
         SWAPDB 0 1 => OK",
    );
    client.call_pipeline((0..300).map(|id| format!("HSETEX small{id} PX 1 FIELDS 1 a 1")));
    client.assert_reply("DEBUG SET-ACTIVE-EXPIRE 1", "OK");
    wait_until("all keys have expired", || client.get_info_fields("keyspace").is_empty());
    assert_eq!(client.get_info_int("expired_subkeys"), 2 * LARGE_FIELD_COUNT as i64 + 300);
}

#[test]
fn hrandfield_and_hscan_cover_all_fields() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    for len in [20, 2000] {
        add_fields(&mut client, &format!("HSETEX h{len}"), "f", len);
        for sample_count in [0, 5, len - 1, len + 1] {
            let sampled_fields = into_items(client.call(&format!("HRANDFIELD h{len} {sample_count}")));
            assert_eq!(
                (sampled_fields.len(), collect_distinct(&sampled_fields).len()),
                (sample_count.min(len), sample_count.min(len))
            );
        }
        assert_eq!(
            collect_distinct(&into_items(client.call(&format!("HRANDFIELD h{len} -{}", len * 40)))).len(),
            len
        );

        let mut cursor = "0".to_owned();
        let mut scanned_fields = Vec::new();
        while cursor != "0" || scanned_fields.is_empty() {
            let [next_cursor, names] =
                into_items(client.call(&format!("HSCAN h{len} {cursor} NOVALUES"))).try_into().unwrap();
            cursor = render_reply(&next_cursor).replace('\'', "");
            scanned_fields.extend(into_items(names));
        }
        assert_eq!((scanned_fields.len(), collect_distinct(&scanned_fields).len()), (len, len));
    }
    client.assert_reply("HRANDFIELD h20 -9223372036854775807", "-ERR value is out of range...");
}

#[test]
fn replica_hides_expired_fields_until_its_master_removes_them() {
    let master = start_kvd(&[]);
    let replica = ServerBuilder::server(KVD).replica_of(&master).start();
    let mut writer = master.connect();
    let mut reader = replica.connect();
    replica.wait_for_master_link();
    writer.assert_transcript(
        "DEBUG SET-ACTIVE-EXPIRE 0 => OK
         HSET h kept 1 => 1
         HSETEX h PX 1 FIELDS 1 volatile 5 => 1",
    );
    reader.wait_for_reply("HLEN h", "2");
    reader.wait_for_reply("HGET h volatile", "nil");
    reader.assert_transcript(
        "HGETALL h => ['kept', '1']
         HRANDFIELD h -2 => ['kept', 'kept']
         HLEN h => 2",
    );
    writer.assert_reply("HINCRBY h volatile 1", "1");
    reader.wait_for_reply("HGETALL h", "['kept', '1', 'volatile', '1']");
}

#[test]
fn replicas_get_the_same_values_and_deadlines() {
    let master = start_kvd(&[]);
    let replica = ServerBuilder::server(KVD).replica_of(&master).start();
    let mut writer = master.connect();
    let mut reader = replica.connect();
    replica.wait_for_master_link();
    writer.assert_transcript(
        "HSET h a 1 b 2 c 3 d 4 e 5 f 6 => 6
         HEXPIRE h 1000 FIELDS 2 a b => [1, 1]
         HEXPIRE h 2000 NX FIELDS 2 a c => [0, 1]
         HEXPIRE h 0 XX FIELDS 2 c d => [2, 0]
         HINCRBYFLOAT h a 0.1 => '1.1'
         HGETEX h PERSIST FIELDS 1 b => ['2']
         HGETEX h PX 3000000 FIELDS 1 d => ['4']
         HGETDEL h FIELDS 1 e => ['5']
         HSETEX h EX 0 FIELDS 1 f 7 => 1
         HSETEX h FIELDS 1 g 8 FNX EX 4000 => 1
         HSETEX h KEEPTTL FIELDS 1 g 9 => 1",
    );
    add_fields(&mut writer, "HSETEX h PX 1", "volatile", LARGE_FIELD_COUNT);
    writer.wait_for_reply("HLEN h", "4");
    writer.assert_reply("WAIT 1 0", "1");
    // WAIT covers only the writes of its connection, and not the HDELs of active expiry.
    reader.wait_for_reply("HLEN h", "4");
    for command in ["HMGET h a b d g", "HPEXPIRETIME h FIELDS 4 a b d g"] {
        assert_eq!(reader.call(command), writer.call(command));
    }
}

#[test]
fn hsetex_conditions_apply_to_the_key() {
    start_kvd(&[]).connect().assert_transcript(
        "
        HSETEX h XX FIELDS 1 a 1 => 0
        EXISTS h => 0
        HSETEX h NX FIELDS 1 a 1 => 1
        HSETEX h NX FIELDS 1 b 2 => 0
        HSETEX h XX FNX FIELDS 1 b 2 => 1
        HSETEX h XX NX FIELDS 1 b 2 => -ERR Only one of XX or NX arguments can be specified
        HLEN h => 2
        ",
    );
}

#[test]
fn himport_replaces_hashes_from_the_fieldsets_of_its_connection() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript(
        r#"
        HIMPORT PREPARE user name name => -ERR duplicate field name in fieldset
        HIMPORT PREPARE user name age => OK
        HSET h old 1 => 1
        EXPIRE h 1000 => 1
        HIMPORT SET h user ann => -ERR value count does not match fieldset field count
        HIMPORT SET h user ann 30 => OK
        HMGET h name age old => ['ann', '30', nil]
        TTL h => -1
        SET text a => OK
        HIMPORT SET text user ann 30 => -WRONGTYPE ...
        EVAL "return redis.pcall('himport', 'set', 'h', 'user', 1, 2)" 0 => -ERR no such fieldset
        EVAL "redis.call('himport', 'prepare', 's', 'f') return redis.call('himport', 'set', 'h', 's', 1)" 0 => OK
        EVAL "return redis.call('himport', 'discardall')" 0 => 0
        HGETALL h => ['f', '1']
        "#,
    );
    server.connect().assert_reply("HIMPORT SET h user ann 30", "-ERR no such fieldset");
    client.assert_transcript(
        "
        HIMPORT DISCARD other => 0
        HIMPORT DISCARD user => 1
        HIMPORT PREPARE user name => OK
        RESET => RESET
        HIMPORT DISCARDALL => 0
        ",
    );
}
