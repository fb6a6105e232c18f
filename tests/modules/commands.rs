//! A module's commands: replies, calls, introspection, permissions and routing.

use crate::common::{Cluster, Server};
use crate::prepare_kvd_with_module;

fn start_server() -> Server {
    prepare_kvd_with_module("basic").start()
}

#[test]
fn replies_follow_the_protocol_and_errors_are_counted() {
    let server = start_server();
    server.connect().with_resp3().assert_reply("basic.nested", "[{'key-7-0.5': 1.5}, true, -CUSTOM line  2]");
    server.connect().assert_transcript(
        "basic.nested => [['key-7-0.5', '1.5'], 1, -CUSTOM line  2]
         BASIC.ECHO text => 'text'
         basic.echo => -ERR wrong number of arguments for 'basic.echo' command
         basic.total => -ERR wrong number of arguments for 'basic.total' command
         basic.total other => -ERR unknown subcommand 'other'...
         basic.double 0.00000000000000001 => ['0.00000000000000002', '2e-17']
         basic.double 1e4000 => ['...', '2e+4000']
         basic.double 1e5000 => -ERR not a number
         basic.double nan => -ERR not a number
         basic.double 1x => -ERR not a number
         INFO errorstats => '...errorstat_CUSTOM:count=2...'
         INFO commandstats => '...cmdstat_basic.echo:calls=2,...rejected_calls=0,failed_calls=1...'",
    );
}

#[test]
fn retained_argument_outlives_its_command() {
    let server = start_server();
    let mut client = server.connect();
    client.assert_reply("basic.swap first", "nil");
    let mut previous_text = String::from("first");
    for len in [1, 47, 48, 100, 5000, 2] {
        let text = "x".repeat(len);
        client.assert_reply(&format!("basic.echo {text}y"), &format!("'{text}y'"));
        client.assert_reply(&format!("basic.swap {text}"), &format!("'{previous_text}!'"));
        previous_text = text;
    }
    client.assert_reply("MODULE UNLOAD basic", "OK");
}

#[test]
fn allocations_count_towards_used_memory() {
    const MIB: i64 = 1 << 20;
    let server = start_server();
    let mut client = server.connect();
    let initial_bytes = client.get_info_int("used_memory");
    for size in [16 * MIB, 32 * MIB, 0] {
        client.assert_reply(&format!("basic.resize {size}"), "OK");
        let added_bytes = client.get_info_int("used_memory") - initial_bytes;
        assert!((added_bytes - size).abs() < 2 * MIB, "{added_bytes} bytes are counted for {size}");
    }
}

#[test]
fn blocks_are_zeroed_aligned_and_resized_at_every_size() {
    prepare_kvd_with_module("allocator").start().connect().assert_reply("allocator.check", "0");
}

#[test]
fn small_blocks_of_exited_threads_count_towards_used_memory() {
    let server = prepare_kvd_with_module("allocator").start();
    let mut client = server.connect();
    let initial_bytes = client.get_info_int("used_memory");
    for expected_bytes in [128 * 100_000, 0] {
        client.assert_reply("allocator.toggle", "0");
        let added_bytes = client.get_info_int("used_memory") - initial_bytes;
        assert!(
            (added_bytes - expected_bytes).abs() < 2 << 20,
            "{added_bytes} bytes are counted for {expected_bytes}"
        );
    }
}

#[test]
fn state_that_a_keyspace_callback_changes_applies_to_the_next_pipelined_request() {
    let server = prepare_kvd_with_module("write_guard").start();
    let mut client = server.connect();
    client.send_raw("SET first 1\r\nSET last 1\r\nSET rejected 1\r\n");
    ["OK", "OK", "-NOREPLICAS ..."].into_iter().for_each(|reply| client.assert_next_reply(reply));
}

#[test]
fn calls_apply_only_the_checks_that_their_flags_request() {
    start_server().connect().assert_transcript(
        "basic.call v RPUSH list a b => 2
         basic.last list => 'b'
         basic.call v GET list => -WRONGTYPE ...
         basic.call v basic.call v basic.echo nested => 'nested'
         basic.call v missing => -ERRNO ENOENT
         basic.call Ev missing => -ERR unknown command 'missing'
         basic.call v GET => -ERRNO EINVAL
         basic.call ?v GET k => -ERRNO EBADF
         basic.call Wv SET k v => -ERRNO ENOSPC
         basic.call 3v CONFIG GET port => -ERR the reply needs RESP3
         basic.call v BLPOP empty 0 => *nil
         basic.call v SUBSCRIBE channel => -ERR SUBSCRIBE isn't allowed ...
         basic.call v SELECT 1 => OK
         basic.call v MULTI => OK
         basic.call v LLEN list => 2
         basic.call v MODULE UNLOAD basic => -ERR Error unloading module: the module is running a command
         INFO clients => '...connected_clients:1\\r\\n...'
         CONFIG SET maxmemory 1 => OK
         basic.add set a => -OOM ...
         basic.call Mv SET k v => -ERRNO ENOSPC
         basic.call v SET k v => OK
         CONFIG SET maxmemory 0 => OK
         ACL SETUSER default resetkeys ~allowed => OK
         basic.call v GET k => 'v'
         basic.call Cv GET allowed => nil
         basic.call Cv GET k => -ERRNO EACCES
         ACL LOG 1 => [[...'context', 'module', 'object', 'k', 'username', 'default'...]]",
    );
}

#[test]
fn commands_run_in_transactions_and_scripts() {
    let server = start_server();
    let mut watcher = server.connect();
    watcher.assert_transcript("WATCH set => OK\nMULTI => OK");
    server.connect().assert_transcript(
        r#"basic.flags => 4
           MULTI => OK
           basic.flags => QUEUED
           basic.add set a => QUEUED
           EXEC => [6, 1]
           EVAL "return redis.call('basic.flags')" 0 => 5
           EVAL_RO "return redis.call('basic.total', 'get')" 0 => 0
           EVAL_RO "return redis.call('basic.add', 'set', 'b')" 0 => -ERR Write commands are not allowed...
           EVAL "return redis.call('basic.select', 1)" 0 => -ERR This Redis command is not allowed from script...
           basic.select 16 => 1
           SCARD set => 1
           basic.select 1 => 0
           SCARD set => 0"#,
    );
    watcher.assert_reply("EXEC", "*nil");
}

#[test]
fn introspection_describes_module_commands() {
    start_server().connect().assert_transcript(
        "COMMAND INFO basic.add => [['basic.add', -1, [write, denyoom, module], 1, 1, 1, [], [], [[...]], []]]
         COMMAND INFO basic.last => [['basic.last', -1, [readonly, module], 1, 1, 1, [@read, @sample], ...]]
         COMMAND INFO basic.keyword => [['basic.keyword', -2, [readonly, module, movablekeys], 0, 0, 0, [], ['a_tip'], ...'keyword', 'KEYS'...]]
         COMMAND DOCS basic.keyword => ['basic.keyword', ['summary', 'Has keys.', 'group', 'module', 'module', 'basic']]
         COMMAND GETKEYS basic.keyword x keys 2 a b c => ['a', 'b']
         COMMAND GETKEYS basic.keyword keys 18446744073709551615 a => ['a']
         COMMAND GETKEYSANDFLAGS basic.lastkey a b => [['b', [RW, access, update]]]
         COMMAND LIST FILTERBY MODULE basic => [...'basic.total|incr'...]
         ACL CAT sample => ['basic.last']
         HELLO => [...'modules', [['name', 'basic', 'ver', 1, ...]]...]
         INFO modules => '...module:name=basic,ver=1,api=1,filters=0,usedby=[],using=[],options=[]...'",
    );
}

#[test]
fn acl_rules_apply_to_module_commands_and_their_keys() {
    let server = start_server();
    server.connect().assert_transcript(
        "ACL SETUSER reader on nopass ~a* +@sample +basic.lastkey +basic.keyword +basic.total|get => OK
         ACL DRYRUN reader basic.last a => OK
         ACL DRYRUN reader basic.last b => '...the \\'b\\' key'
         ACL DRYRUN reader basic.lastkey b a => OK
         ACL DRYRUN reader basic.lastkey a b => '...the \\'b\\' key'
         ACL DRYRUN reader basic.keyword keys 3 a b => '...the \\'b\\' key'
         ACL DRYRUN reader basic.total get => OK
         ACL DRYRUN reader basic.total incr => '...no permissions to run...'
         ACL SETUSER restricted on nopass ~* +@all -@write => OK
         AUTH restricted any => OK
         basic.echo text => 'text'
         basic.add set a => -NOPERM ...",
    );
}

#[test]
fn redacted_argument_stays_out_of_monitor_and_slowlog() {
    let server = start_server();
    let mut monitor = server.connect();
    monitor.assert_reply("MONITOR", "OK");
    server.connect().assert_transcript(
        "CONFIG SET slowlog-log-slower-than 0 => OK
         basic.redact secret public => 0
         SLOWLOG GET 1 => [[...['basic.redact', '(redacted)', 'public']...]]",
    );
    monitor.assert_next_reply(r#"..."basic.redact" "(redacted)" "public""#);
}

#[test]
fn cluster_routes_module_commands_by_their_keys() {
    let cluster = Cluster::start(2, 0, |_| prepare_kvd_with_module("basic").cluster_node());
    // The first node has the slots of `b` and `c`, and the second that of `a`.
    cluster.connect(0).assert_transcript(
        "basic.add b member => 1
         basic.add a member => -MOVED 15495 ...
         basic.lastkey b a => -MOVED 15495 ...
         basic.keyword keys 2 b c => -CROSSSLOT ...
         basic.call v SCARD b => 1
         basic.call v SCARD a => -ERRNO EPERM",
    );
}
