//! Scripts and functions.

use kvd_resp::quote;

use crate::common::*;

const COUNTER_LIBRARY: &str = "#!lua name=counter
    redis.register_function('bump', function(keys, args) return redis.call('INCRBY', keys[1], args[1]) end)
    redis.register_function{function_name='peek', flags={'no-writes'}, description='reads',
                            callback=function(keys) return redis.call('GET', keys[1]) end}";

fn build_eval_command(source: &str, args: &str) -> String {
    format!("EVAL {} {args}", quote(source.as_bytes()))
}

fn build_load_command(source: &str) -> String {
    format!("FUNCTION LOAD {}", quote(source.as_bytes()))
}

fn assert_recorded_replies(server: &Server) {
    let mut client = server.connect().with_resp3();
    for line in include_str!("script_replies.txt").lines().skip(1) {
        let (source, expected) = line.split_once(" => ").unwrap();
        client.assert_reply(&build_eval_command(source, "0"), expected);
    }
}

#[test]
fn api_and_libraries_return_the_recorded_replies() {
    assert_recorded_replies(&start_kvd(&[]));
}

#[test]
#[ignore = "needs redis-server"]
fn recorded_replies_match_redis() {
    assert_recorded_replies(&Peer::Redis.prepare_server().start());
}

#[test]
fn scripts_get_keys_and_arguments_and_preserve_connection_state() {
    let server = start_kvd(&[]);
    server.connect().assert_transcript(
        r#"EVAL "return {KEYS, ARGV}" 2 a b c => [['a', 'b'], ['c']]
           EVAL "KEYS.x = 1 ARGV[2] = 2 setmetatable(ARGV, {__index = type})" 1 a b => nil
           EVAL "return {#KEYS, #ARGV, KEYS.x == nil, ARGV.x == nil}" 0 => [0, 0, 1, 1]
           EVAL "return 1" 2 a => -ERR Number of keys can't be greater than number of args
           EVAL "return 1" -1 => -ERR Number of keys can't be negative
           EVAL "redis.call('SELECT', 1) return redis.call('SET', 'k', 'v')" 0 => OK
           GET k => nil
           EVAL "return redis.call('BLPOP', 'empty', 0)" 0 => nil
           EVAL "error('one\\r\\n+two', 0)" 0 => -ERR one  +two script: ...
           EVAL "return {server.REDIS_VERSION, {map={a=true}}, {double=1.5}}" 0 => ['8.12.0', ['a', 1], '1.5']
           EVAL_RO "return redis.call('DEL', 'k')" 0 => -ERR Write commands are not allowed from read-only scripts. ...
           SCRIPT DEBUG YES => -ERR This server has no Lua debugger"#,
    );
}

#[test]
fn script_cache_keeps_loaded_scripts_and_500_most_recent_eval_scripts() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let loaded_sha = client.call_text("SCRIPT LOAD 'return 0'");
    let compute_sha = |client: &mut Client, number| {
        client
            .call_text(&build_eval_command("return redis.sha1hex(ARGV[1])", &format!("0 'return {number}'")))
    };
    let first_sha = compute_sha(&mut client, 1);
    let second_sha = compute_sha(&mut client, 2);
    client.call_pipeline((1..=500).chain([1, 501]).map(|number| format!("EVAL 'return {number}' 0")));
    client.assert_reply(&format!("SCRIPT EXISTS {loaded_sha} {first_sha} {second_sha}"), "[1, 1, 0]");
    client.assert_reply(&format!("EVALSHA {} 0", first_sha.to_uppercase()), "1");
    assert_eq!(
        (client.get_info_int("number_of_cached_scripts"), client.get_info_int("evicted_scripts")),
        (501, 2)
    );
    client.assert_reply("SCRIPT FLUSH", "OK");
    client.assert_reply(&format!("EVALSHA {loaded_sha} 0"), "-NOSCRIPT ...");
    assert_eq!(client.get_info_int("used_memory_lua"), 0);
}

#[test]
fn out_of_memory_rejects_a_script_only_before_its_first_write() {
    let server = start_kvd(&["--maxmemory", "1"]);
    server.connect().assert_transcript(
        r##"EVAL "return redis.call('SET', 'k', 1)" 0 => -OOM ...
            EVAL "redis.call('DEL', 'k') return redis.call('SET', 'k', 1)" 0 => OK
            EVAL "#!lua\nreturn 1" 0 => -OOM ...
            EVAL "#!lua flags=no-writes\nreturn redis.call('GET', 'k')" 0 => '1'
            EVAL "#!lua flags=allow-oom\nreturn redis.call('INCR', 'k')" 0 => 2
            EVAL "#!lua flags=fast\nreturn 1" 0 => -ERR Unexpected flag in script shebang: fast"##,
    );
}

#[test]
fn write_pause_blocks_only_scripts_that_may_write() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut writer = server.connect();
    client.assert_reply("CLIENT PAUSE 100000 WRITE", "OK");
    writer.send("EVAL 'return 1' 0");
    wait_until("the script is blocked", || client.get_info_int("blocked_clients") == 1);
    client.assert_reply(&build_eval_command("#!lua flags=no-writes\nreturn 2", "0"), "2");
    client.assert_reply("CLIENT UNPAUSE", "OK");
    writer.assert_next_reply("1");
}

#[test]
fn blocked_client_is_served_only_after_a_script_ends() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut waiter = server.connect();
    waiter.send("BRPOP queue 0");
    wait_until("the client is blocked", || client.get_info_int("blocked_clients") == 1);
    client.assert_reply(
        &build_eval_command(
            "redis.call('RPUSH', 'queue', 'a') return redis.call('RPUSH', 'queue', 'b')",
            "0",
        ),
        "2",
    );
    waiter.assert_next_reply("['queue', 'b']");
}

#[test]
fn pipeline_continues_after_its_busy_script() {
    let server = start_kvd(&["--busy-reply-threshold", "5"]);
    let mut client = server.connect();
    let mut script_client = server.connect();
    script_client.send_raw("INCR n\r\nINCR n\r\nEVAL 'while true do end' 0\r\nINCR n\r\n");
    client.wait_for_reply("PING", "-BUSY ...");
    client.assert_reply("SCRIPT KILL", "OK");
    ["1", "2", "-ERR Script killed by user ...", "3"]
        .into_iter()
        .for_each(|reply| script_client.assert_next_reply(reply));
}

#[test]
fn busy_script_can_be_killed_until_it_has_written() {
    let mut server = start_kvd(&["--busy-reply-threshold", "5"]);
    let mut client = server.connect();
    let mut script_client = server.connect();
    client.assert_reply("SCRIPT KILL", "-NOTBUSY ...");
    script_client.send(&build_eval_command("while true do pcall(function() while true do end end) end", "0"));
    client.wait_for_reply("PING", "-BUSY ... SCRIPT KILL ...");
    client.assert_reply("FUNCTION KILL", "-BUSY ...");
    client.assert_reply("SCRIPT KILL", "OK");
    script_client.assert_next_reply("-ERR Script killed by user ...");

    script_client.assert_reply(
        &build_load_command(
            "#!lua name=l\nredis.register_function('spin', function() while true do end end)",
        ),
        "'l'",
    );
    script_client.send("FCALL spin 0 x");
    client.wait_for_reply(
        "FUNCTION STATS",
        "['running_script', ['name', 'spin', 'command', ['FCALL', 'spin', '0', 'x'], ...",
    );
    client.assert_reply("FUNCTION KILL", "OK");
    script_client.assert_next_reply("-ERR Script killed by user ...");

    script_client.send(&build_eval_command("redis.call('SET', 'k', 1) while true do end", "0"));
    client.wait_for_reply("SCRIPT KILL", "-UNKILLABLE ...");
    client.assert_reply("SHUTDOWN", "-BUSY ...");
    client.send("SHUTDOWN NOSAVE");
    assert!(server.wait().success());
}

#[test]
fn library_changes_are_atomic() {
    let server = start_kvd(&[]);
    let mut client = server.connect().with_resp3();
    client.assert_reply(&build_load_command(COUNTER_LIBRARY), "'counter'");
    client.assert_reply(&build_load_command(COUNTER_LIBRARY), "-ERR Library 'counter' already exists");
    let conflicting_library =
        "#!lua name=conflicting\nredis.register_function('BUMP', function() return 0 end)";
    client.assert_reply(&build_load_command(conflicting_library), "-ERR Function BUMP already exists");
    client.assert_transcript(
        r##"FUNCTION LOAD REPLACE "#!lua name=counter\nwhile true do end" => -ERR Error registering functions: ERR FUNCTION LOAD timeout
            FUNCTION LOAD REPLACE "#!lua name=counter\nredis.call('PING')" => -ERR Error registering functions: ... 'call'
            FCALL Bump 1 n 5 => 5
            FCALL_RO peek 1 n => '5'
            FCALL_RO bump 1 n 1 => -ERR Can not execute a script with write flag using *_ro command.
            FUNCTION LIST LIBRARYNAME C* => [{'library_name': 'counter', ... {'name': 'peek', 'description': 'reads', 'flags': ~[no-writes]}]}]"##,
    );
    let dump = client.call("FUNCTION DUMP");
    let build_restore_command =
        |policy| format!("FUNCTION RESTORE {} {policy}", quote(dump.as_bytes().unwrap()));
    client.assert_reply(&build_restore_command("APPEND"), "-ERR Library counter already exists");
    client.assert_reply("FUNCTION DELETE counter", "OK");
    client.assert_reply(&build_load_command(conflicting_library), "'conflicting'");
    client.assert_reply(&build_restore_command("REPLACE"), "-ERR Function bump already exists");
    client.assert_reply("FCALL peek 1 n", "-ERR Function not found");
    client.assert_reply(&build_restore_command("FLUSH"), "OK");
    client.assert_reply("FCALL bump 1 n 1", "6");
    client.assert_reply("FUNCTION STATS", "... {'libraries_count': 1, 'functions_count': 2}}}");
}

#[test]
fn libraries_survive_a_restart() {
    let mut server = start_kvd(&[]);
    server.connect().assert_reply(&build_load_command(COUNTER_LIBRARY), "'counter'");
    server.connect().assert_reply("SAVE", "OK");
    server.restart();
    server.connect().assert_reply("FCALL bump 1 n 2", "2");
}

fn assert_script_replication(master: ServerBuilder, replica: ServerBuilder) {
    let master = master.start();
    let mut client = master.connect();
    client.assert_reply(&build_load_command(COUNTER_LIBRARY), "'counter'");
    client.assert_reply("FCALL bump 1 n 2", "2");
    let replica = replica.replica_of(&master).start();
    let mut reader = replica.connect();
    reader.wait_for_reply("FCALL_RO peek 1 n", "'2'");
    reader.assert_reply("FCALL bump 1 n 1", "-READONLY ...");
    reader
        .assert_reply(&build_eval_command("return redis.call('DEL', 'n')", "0"), "-READONLY ... script: ...");

    let script = "redis.call('SET', 'random', math.random(1e9))
                  redis.set_repl(redis.REPL_NONE) redis.call('SET', 'private', 1) redis.set_repl(redis.REPL_ALL)
                  redis.call('INCR', 'n') error('late')";
    client.assert_reply(&build_eval_command(script, "0"), "-ERR ... late ...");
    reader.wait_for_reply(
        "MGET random private n",
        &format!("['{}', nil, '3']", client.call_text("GET random")),
    );
    client.assert_reply("FUNCTION FLUSH", "OK");
    reader.wait_for_reply("FUNCTION LIST", "[]");
    client.assert_reply(&build_load_command(COUNTER_LIBRARY), "'counter'");
    reader.wait_for_reply("FCALL peek 1 n", "'3'");
}

#[test]
fn effects_and_libraries_replicate() {
    assert_script_replication(ServerBuilder::server(KVD), ServerBuilder::server(KVD));
}

#[test]
#[ignore = "needs redis-server"]
fn effects_and_libraries_replicate_to_and_from_redis() {
    assert_script_replication(ServerBuilder::server(KVD), Peer::Redis.prepare_server());
    assert_script_replication(Peer::Redis.prepare_server(), ServerBuilder::server(KVD));
}

/// `next` iterates over a table in hash order, so its order shows whether a byte affects the hash: keys that all
/// have one hash come out in the same order whatever their contents.
#[test]
fn every_byte_of_a_string_affects_its_hash() {
    let script = "
        local function get_order(length, position, first_byte)
            local keys, order = {}, {}
            for index = 1, 24 do
                keys[('x'):rep(position - 1) .. string.char(first_byte + index) .. ('x'):rep(length - position)] = index
            end
            for _, index in pairs(keys) do order[#order + 1] = index end
            return table.concat(order, ' ')
        end
        for _, length in ipairs({31, 32, 33, 64, 257, 1000, 70000}) do
            for position = 1, length, length > 1000 and 997 or 1 do
                if get_order(length, position, 0) == get_order(length, position, 101) then
                    return {length, position}
                end
            end
        end
        return ('ab'):rep(500) == ('a' .. ('ba'):rep(499) .. 'b')";
    let server = start_kvd(&[]);
    assert_eq!(render_reply(&server.connect().call_args(&["EVAL", script, "0"])), "1");
}
