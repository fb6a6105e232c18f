//! Loading and unloading.

use crate::common::{Peer, prepare_kvd, render_reply, start_kvd, wait_until};
use crate::{build_module, prepare_kvd_with_module};

fn get_module_path() -> String {
    build_module("basic").display().to_string()
}

#[test]
fn module_command_is_disabled_by_default() {
    start_kvd(&[]).connect().assert_transcript(&format!(
        "MODULE LOAD {} => -ERR MODULE command not allowed. Set enable-module-command ...
         MODULE UNLOAD basic => -ERR MODULE command not allowed...
         CONFIG SET enable-module-command yes => -ERR ...
         MODULE LIST => []",
        get_module_path()
    ));
}

#[test]
fn failed_load_names_its_cause_and_leaves_nothing() {
    let log = prepare_kvd().args(["--loadmodule", "/missing/module.so"]).expect_startup_failure();
    assert!(log.contains("loadmodule /missing/module.so: "), "{log}");
    let path = get_module_path();
    start_kvd(&["--enable-module-command", "local"]).connect().assert_transcript(&format!(
        "MODULE LOAD /missing/module.so => -ERR Error loading module: /missing/module.so: ...
         MODULE LOAD libm.so.6 => -ERR Error loading module: the library exports neither ...
         MODULE LOADEX {path} CONFIG name => -ERR Error loading module: invalid LOADEX arguments
         # A core command cannot be replaced.
         MODULE LOAD {path} get => -ERR Error loading module: module initialization failed
         basic.echo text => -ERR unknown command ...
         ACL CAT sample => -ERR Unknown category ...
         MODULE LOADEX {path} ARGS other.echo => OK
         other.echo text => 'text'
         MODULE LOAD {path} => -ERR Error loading module: ...module name is busy
         MODULE LIST => [['name', 'basic', 'ver', 1, 'path', '{path}', 'args', ['other.echo']]]"
    ));
}

#[test]
fn requests_that_are_already_parsed_or_queued_see_the_change() {
    let server = start_kvd(&["--enable-module-command", "yes"]);
    let [mut client, mut other_client] = [server.connect(), server.connect()];
    let load_command = format!("MODULE LOAD {}", get_module_path());
    let replies = client.call_pipeline([
        &load_command,
        "basic.echo a",
        "MODULE UNLOAD basic",
        "basic.echo b",
        &load_command,
    ]);
    let expected = ["OK", "'a'", "OK", "-ERR unknown command 'basic.echo'", "OK"];
    assert_eq!(Vec::from_iter(replies.iter().map(render_reply)), expected);
    other_client.assert_transcript("MULTI => OK\nbasic.echo c => QUEUED\nPING => QUEUED");
    client.assert_reply("MODULE UNLOAD basic", "OK");
    other_client.assert_reply("EXEC", "[-ERR unknown command 'basic.echo', PONG]");
}

#[test]
fn module_replaces_a_builtin_command_until_it_is_unloaded() {
    start_kvd(&["--enable-module-command", "yes"]).connect().assert_transcript(&format!(
        "MODULE LOAD {} bf.exists => OK
         BF.EXISTS text => 'text'
         MULTI => OK
         MODULE UNLOAD basic => QUEUED
         BF.EXISTS text => QUEUED
         EXEC => [OK, -ERR wrong number of arguments for 'bf.exists' command]
         BF.EXISTS filter item => 0",
        get_module_path()
    ));
}

#[test]
fn config_rewrite_records_the_loaded_modules() {
    let mut server = prepare_kvd().config("kvd.conf", "enable-module-command yes\n").start();
    let path = get_module_path();
    server.connect().assert_transcript(&format!("MODULE LOAD {path} other.echo => OK\nCONFIG REWRITE => OK"));
    server.restart();
    server
        .connect()
        .assert_transcript("other.echo text => 'text'\nMODULE UNLOAD basic => OK\nCONFIG REWRITE => OK");
    assert!(!server.read_file("kvd.conf").contains("loadmodule"));
}

#[test]
fn yaml_config_lists_modules() {
    let path = get_module_path();
    let mut server = prepare_kvd()
        .config("kvd.yaml", format!("enable-module-command: yes\nloadmodule:\n  - {path} other.echo\n"))
        .start();
    let other_path = server.dir().join("other.so");
    std::fs::copy(&path, &other_path).unwrap();
    server.connect().assert_transcript(&format!(
        "other.echo text => 'text'
         MODULE UNLOAD basic => OK
         MODULE LOAD {} 'third.echo' => OK
         CONFIG REWRITE => OK",
        other_path.display()
    ));
    server.restart();
    server.connect().assert_reply("MODULE LIST", "[[...other.so', 'args', ['third.echo']]]");
}

#[test]
fn configured_rules_apply_to_configured_modules() {
    let prepare_server = |rules: &str| {
        let config = format!("rename-command basic.echo renamed\nuser reader on nopass ~* {rules}\n");
        prepare_kvd_with_module("basic").config("kvd.conf", config)
    };
    prepare_server("+@all -@sample -basicfork").start().connect().assert_transcript(
        "basic.echo text => -ERR unknown command ...
         renamed text => 'text'
         MODULE UNLOAD basic => -ERR Error unloading module: one or more ACL users reference commands ...
         AUTH reader any => OK
         basic.flags => 4
         basic.last list => -NOPERM ...
         basicfork => -NOPERM ...",
    );
    let log = prepare_server("+@all -basicfrok").expect_startup_failure();
    assert!(log.contains("'-basicfrok': Unknown command"), "{log}");
}

#[test]
fn existing_rules_apply_to_a_module_that_is_loaded_later() {
    start_kvd(&["--enable-module-command", "yes"]).connect().assert_transcript(&format!(
        "ACL SETUSER reader on nopass ~* +@read => OK
         ACL SETUSER operator on nopass ~* +@all -basic.echo => OK
         MODULE LOAD {} => OK
         ACL DRYRUN reader basic.last list => OK
         ACL DRYRUN reader basic.flags => '...no permissions to run...'
         ACL DRYRUN operator basic.flags => OK
         ACL DRYRUN operator basic.echo text => '...no permissions to run...'",
        get_module_path()
    ));
}

#[test]
fn module_whose_function_is_in_use_cannot_be_unloaded() {
    prepare_kvd_with_module("basic").start().connect().assert_transcript(&format!(
        "MODULE LOAD {} user => OK
         INFO modules => '...name=basic,...usedby=[user],using=[]...name=user,...usedby=[],using=[basic]...'
         MODULE UNLOAD basic => -ERR Error unloading module: the module exports APIs used by other modules...
         MODULE UNLOAD user => OK
         MODULE UNLOAD basic => OK",
        get_module_path()
    ));
}

#[test]
fn filter_changes_requests_until_its_module_is_unloaded() {
    let server = prepare_kvd_with_module("basic").args(["filter"]).start();
    let mut client = server.connect();
    let replies = client.call_pipeline(["store a 1", "basic.call v store b 2", "MGET a b"]);
    assert_eq!(Vec::from_iter(replies.iter().map(render_reply)), ["OK", "OK", "['1', '2']"]);
    client.assert_transcript(
        r#"EVAL "return redis.call('store', 'c', 3)" 0 => OK
           MODULE UNLOAD basic => OK
           store a 1 => -ERR unknown command ..."#,
    );
}

#[test]
fn unsupported_function_fails_and_is_logged_by_name() {
    let server = prepare_kvd_with_module("basic").start();
    server.connect().assert_reply("basicfork", "-1");
    server.wait_for_log("a module has called Fork, which kvd does not support");
}

#[test]
fn valkey_module_links_to_functions_of_the_executable() {
    prepare_kvd_with_module("linked").start().connect().assert_transcript(
        "linked.forward RPUSH list a b => 2
         linked.forward LRANGE list 0 -1 => ['a', 'b']
         linked.forward GET => -ERR wrong number of arguments for 'get' command
         linked.abort BLPOP other 0 => 0
         RPUSH other a => 1
         LLEN other => 1",
    );
}

#[test]
#[ignore = "needs Redis"]
fn command_of_a_loaded_module_does_not_block_a_switchover_from_redis() {
    let master = Peer::Redis.prepare_server().args(["--loadmodule", &get_module_path()]).start();
    master.connect().assert_reply("basic.echo text", "'text'");
    let replicas =
        [prepare_kvd(), prepare_kvd_with_module("basic")].map(|builder| builder.replica_of(&master).start());
    replicas.iter().for_each(|replica| replica.wait_for_master_link());
    let get_blocker =
        |index: usize| replicas[index].connect().get_info_fields("replication").remove("switchover_blocker");
    wait_until("the replica without the module names the command", || {
        get_blocker(0).is_some_and(|blocker| blocker.contains("BASIC.ECHO"))
    });
    wait_until("the replica with the module has no blocker", || get_blocker(1).is_none());
}
