//! Roles and `db=` rules in files, and changes to them while clients are connected.
//! `tests/compatibility/administration/` has their syntax and errors.

use super::{create_user_and_log_in, log_in};
use crate::common::*;

fn assert_app_permissions(server: &Server) {
    log_in(server, "app").assert_transcript(
        "GET app:1 => -NOPERM ...
         SELECT 1 => OK
         GET app:1 => nil
         SET app:1 v => -NOPERM ...",
    );
}

#[test]
fn roles_survive_a_rewrite_of_each_kind_of_file() {
    let lines =
        "user app on >app-pass role=reader\nrole reader ~app:* +get +select db=1\nrole deleted +ping\n";
    let yaml = "user:\n  app: on >app-pass role=reader\nrole:\n  reader: ~app:* +get +select db=1\n  deleted: +ping\n";
    for (name, contents, rewrite_command) in [
        ("k.conf", lines, "CONFIG REWRITE"),
        ("k.yaml", yaml, "CONFIG REWRITE"),
        ("k.conf", "aclfile users.acl", "ACL SAVE"),
    ] {
        let mut server = prepare_kvd().config(name, contents).file("users.acl", lines).start();
        assert_app_permissions(&server);
        let mut admin = server.connect();
        let initial_digest = admin.call_text("ACL DIGEST");
        admin.assert_transcript(
            "ACL DELROLE deleted => 1
             ACL SETROLE reader (+ping resetdbs) => OK
             ACL SETROLE #added &news +subscribe => OK
             ACL SETUSER other role=#added,reader => OK",
        );
        admin.assert_reply(rewrite_command, "OK");
        let state = admin.call_pipeline(["ACL LIST", "ACL DIGEST"]);
        assert_ne!(state[1].as_str(), Some(&*initial_digest));
        server.restart();
        assert_eq!(server.connect().call_pipeline(["ACL LIST", "ACL DIGEST"]), state);
        assert_app_permissions(&server);
    }
}

#[test]
fn role_of_an_included_file_is_not_duplicated_by_a_rewrite() {
    let mut server =
        prepare_kvd().config("k.conf", "include roles.conf\n").file("roles.conf", "role a +get\n").start();
    server.connect().assert_transcript("ACL SETROLE b +set => OK\nCONFIG REWRITE => OK");
    server.restart();
    server.connect().assert_reply("ACL ROLES", "['a', 'b']");
}

#[test]
fn invalid_role_line_is_reported_with_its_location() {
    for (contents, expected_error) in [
        ("\nrole r >hunter2", "k.conf:2: role 'r': in the rule '***': Syntax error"),
        ("role r +get\nrole r +set", "k.conf:2: 'role': Duplicate role"),
        ("role a,b", "k.conf:1: role 'a,b': Role names can't contain commas"),
        (
            "user app role=r",
            "k.conf:1: user 'app': in the rule 'role=r': The specified ACL role does not exist",
        ),
        ("aclfile users.acl\nrole r", "not in both"),
    ] {
        let log = prepare_kvd().config("k.conf", contents).file("users.acl", "").expect_startup_failure();
        assert!(log.contains(expected_error) && !log.contains("hunter2"), "{log}");
    }
}

#[test]
fn acl_load_replaces_roles_atomically() {
    let server = prepare_kvd()
        .config("k.conf", "aclfile users.acl")
        .file("users.acl", "role app +ping\nuser app on >app-pass role=app")
        .start();
    let mut admin = server.connect();
    let mut app = log_in(&server, "app");
    for (contents, expected_reply, expected_ping_reply) in [
        ("role app\nrole app", "-ERR users.acl:2: Duplicate role 'app' found, first on line 1...", "PONG"),
        ("user app on role=app", "-ERR users.acl:1: in the rule 'role=app': The specified...", "PONG"),
        ("role app +echo\nuser app on role=app", "OK", "-NOPERM ..."),
    ] {
        std::fs::write(server.dir().join("users.acl"), contents).unwrap();
        admin.assert_reply("ACL LOAD", expected_reply);
        app.assert_reply("PING", expected_ping_reply);
    }
}

#[test]
fn subscriber_is_closed_when_its_role_loses_the_channel() {
    let server = start_kvd(&[]);
    let mut admin = server.connect();
    admin.assert_reply("ACL SETROLE listener &news &sport +subscribe", "OK");
    let mut subscriber = create_user_and_log_in(&server, "app", "role=listener");
    subscriber.assert_reply("SUBSCRIBE news", "['subscribe', 'news', 1]");
    admin.assert_transcript("ACL SETROLE listener resetchannels &news => OK\nPUBLISH news x => 1");
    admin.assert_transcript("ACL SETROLE listener resetchannels => OK\nPUBLISH news x => 0");
    subscriber.wait_until_closed();
}

#[test]
fn revoked_database_applies_to_queued_and_blocked_commands() {
    let server = start_kvd(&[]);
    let mut admin = server.connect();
    let mut queuing_client = create_user_and_log_in(&server, "app", "~* +@all db=0,1");
    let mut blocked_client = log_in(&server, "app");
    queuing_client.assert_transcript("SELECT 1 => OK\nMULTI => OK\nSET k v => QUEUED");
    blocked_client.assert_reply("SELECT 1", "OK");
    blocked_client.send("BLPOP list 0");
    wait_until("the client is blocked", || admin.get_info_int("blocked_clients") == 1);
    // The command that makes the key ready runs in a database that the user keeps.
    admin.assert_transcript("ACL SETUSER app db=0 => OK\nRPUSH list a => 1\nMOVE list 1 => 1");
    blocked_client.assert_next_reply("-NOPERM No permissions to access database");
    queuing_client
        .assert_reply("EXEC", "[-NOPERM ACLs rules changed ... no permission to access the database]");
    admin.assert_transcript("SELECT 1 => OK\nKEYS * => ['list']");
    assert_eq!(admin.get_info_int("acl_access_denied_db"), 2);
}

#[test]
fn sentinel_has_roles() {
    let mut sentinel = start_kvsentinel("role client +ping\nuser app on >app-pass role=client\n");
    sentinel.connect().assert_transcript("ACL SETROLE client +role => OK\nSENTINEL FLUSHCONFIG => OK");
    sentinel.restart();
    log_in(&sentinel, "app").assert_transcript("PING => PONG\nROLE => ['sentinel', []]\nINFO => -NOPERM ...");
}
