//! Users in config files and in the ACL file.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::log_in;
use crate::common::*;

const COMPLEX_USER_COMMAND: &str =
    r#"ACL SETUSER odd on >odd-pass %R~a"b ~'\xff ~#x &c) +@read -get +select|1 -xnack (+set ~s:*) ()"#;

fn prepare_server_with_config(name: &str, contents: &str) -> ServerBuilder {
    ServerBuilder::server(KVD).config(name, contents)
}

fn add_complex_user(server: &Server) {
    assert_eq!(
        render_reply(&server.connect().call_args(&Vec::from_iter(COMPLEX_USER_COMMAND.split(' ')))),
        "OK"
    );
}

#[test]
fn both_config_syntaxes_define_users_that_survive_a_rewrite() {
    for (name, contents) in [
        ("k.conf", "# comment\nuser app on >app-pass ~app:* +get (+set ~x)\nuser deleted on\n"),
        ("k.yaml", "# comment\nuser:\n  app: on >app-pass ~app:* +get (+set ~x)\n  deleted: \"on\"\n"),
        ("k.yaml", "# comment\nuser:\n  - app on >app-pass ~app:* +get (+set ~x)\n  - deleted on\n"),
    ] {
        let mut server = prepare_server_with_config(name, contents).start();
        log_in(&server, "app").assert_transcript("GET app:1 => nil\nSET x 1 => OK\nGET x => -NOPERM ...");
        add_complex_user(&server);
        let mut admin = server.connect();
        admin.assert_transcript("ACL DELUSER deleted => 1\nCONFIG REWRITE => OK\nCONFIG GET user => []");
        let users = admin.call("ACL LIST");
        let rewritten_config = server.read_file(name);
        assert!(
            rewritten_config.starts_with("# comment\n")
                && rewritten_config.contains("app on >app-pass ~app:* +get"),
            "{rewritten_config}"
        );
        assert!(
            !rewritten_config.contains("odd-pass") && !rewritten_config.contains("default"),
            "{rewritten_config}"
        );
        server.restart();
        assert_eq!(server.connect().call("ACL LIST"), users);
    }
}

#[test]
fn default_user_password_survives_a_rewrite() {
    let valkey_config = "user default on nopass sanitize-payload ~* &* alldbs +@all\n";
    for contents in ["", valkey_config] {
        let mut server = prepare_server_with_config("k.conf", contents).start();
        server.connect().assert_transcript("CONFIG SET requirepass first => OK\nCONFIG REWRITE => OK");
        server.restart();
        server.connect().assert_transcript(
            "PING => -NOAUTH ...
             AUTH first => OK
             ACL SETUSER default resetpass >second => OK
             CONFIG REWRITE => OK",
        );
        server.restart();
        server.connect().assert_transcript(
            "AUTH first => -WRONGPASS ...
             AUTH second => OK
             ACL SETUSER default nopass => OK
             CONFIG REWRITE => OK",
        );
        server.restart();
        server.connect().assert_reply("PING", "PONG");
    }
}

#[test]
fn rewrite_leaves_users_in_an_included_file() {
    let mut server = prepare_server_with_config("k.conf", "include shared\n")
        .file("shared", "user app on >app-pass +ping\n")
        .start();
    server.connect().assert_transcript(
        "ACL SETUSER more => OK
         CONFIG REWRITE => OK
         ACL SETUSER app +get => OK
         CONFIG REWRITE => -ERR ...shared:1: 'user' is in an included file; change it there",
    );
    server.restart();
    server.connect().assert_reply("ACL USERS", "['app', 'default', 'more']");
}

#[test]
fn rule_with_an_unknown_name_is_rejected_only_if_it_may_grant_more() {
    let rules = "+@all -xdelex -json.set -@search -cluster|reset +no-such +@no-such";
    let server = prepare_server_with_config("k.conf", &format!("user app on {rules}")).start();
    server.connect().assert_reply("ACL LIST", &format!("['user app on ... {rules}', ...]"));
    server
        .wait_for_log("No effect for user app, as there is no such command or category: +no-such +@no-such");
    for (contents, expected_error) in [
        ("\nuser app on +@all -flushal", "k.conf:2: user 'app': in the rule '-flushal': Unknown command"),
        ("user app on +@all -@dangerus", "k.conf:1: user 'app': in the rule '-@dangerus': Unknown"),
        ("user app on db=x +@all", "in the rule 'db=x': Syntax error"),
        ("user app on hunter2 +@all", "in the rule '***': Syntax error"),
        ("user app on\nuser app off", "k.conf:2: 'user': Duplicate user"),
        (
            "requirepass hunter2\nuser default on nopass +@all",
            "k.conf:2: user 'default': 'nopass' would let anybody",
        ),
        ("aclfile k.conf\nuser app on", "not in both"),
        ("aclfile missing.acl", "missing.acl: No such file"),
    ] {
        let log = prepare_server_with_config("k.conf", contents).expect_startup_failure();
        assert!(log.contains(expected_error) && !log.contains("hunter2"), "{log}");
    }
}

#[test]
fn acl_file_loads_atomically() {
    let contents_with_bom_and_crlf =
        "\u{feff}# comment\r\n\r\n  user\tapp  on >app-pass +@all \r\nuser deleted on >deleted-pass +ping";
    let mut server = prepare_server_with_config("k.conf", "aclfile users.acl\n")
        .file("users.acl", contents_with_bom_and_crlf)
        .password("root")
        .start();
    let mut admin = server.connect();
    let mut app = log_in(&server, "app");
    let mut deleted_user = log_in(&server, "deleted");
    let path = server.dir().join("users.acl");
    for (contents, error) in [
        ("user app off\nuser b on -nope", "users.acl:2: in the rule '-nope'..."),
        ("user app off\nuser app on", "users.acl:2: Duplicate user 'app' found..."),
        (
            "hunter2",
            "users.acl:1: a line should start with 'user' or 'role' and a name. No user has changed.",
        ),
        ("# old Mac\ruser default off\r", "users.acl:1: save the file as ..."),
    ] {
        fs::write(&path, contents).unwrap();
        admin.assert_reply("ACL LOAD", &format!("-ERR {error}"));
    }
    deleted_user.assert_reply("PING", "PONG");

    fs::write(&path, "user app on >app-pass +get ~*").unwrap();
    admin.assert_reply("ACL LOAD", "OK");
    deleted_user.wait_until_closed();
    app.assert_transcript("GET k => nil\nPING => -NOPERM ...");
    Client::connect(server.address()).assert_reply("PING", "-NOAUTH ...");

    add_complex_user(&server);
    fs::remove_file(&path).unwrap();
    admin.assert_transcript("ACL SAVE => OK\nCONFIG REWRITE => OK");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let users = admin.call("ACL LIST");
    server.restart();
    assert_eq!(server.connect().call("ACL LIST"), users);
}

#[test]
fn no_rule_can_forge_a_line_of_the_acl_file() {
    start_kvd(&[]).connect().assert_transcript(
        r#"ACL SETUSER app "+select|0\nuser evil on nopass +@all" => -ERR Error in ACL SETUSER modifier...
           ACL SETUSER "app\nuser" => -ERR Usernames can't contain ...
           ACL SETUSER app "(~a) +@all)" => -ERR Error in ACL SETUSER modifier...
           ACL USERS => ['default']"#,
    );
}

#[test]
fn new_users_follow_acl_pubsub_default() {
    let server = prepare_server_with_config(
        "k.conf",
        "user app on >app-pass +publish\nacl-pubsub-default allchannels",
    )
    .start();
    log_in(&server, "app").assert_reply("PUBLISH c m", "0");
    server.connect().assert_reply("CONFIG SET acl-pubsub-default resetchannels", "OK");
    super::create_user_and_log_in(&server, "new", "+publish").assert_reply("PUBLISH c m", "-NOPERM ...");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn acl_files_round_trip_between_kvd_and_peers() {
    for (contents, command, file_name) in
        [("", "CONFIG REWRITE", "k.conf"), ("aclfile u.acl", "ACL SAVE", "u.acl")]
    {
        for peer in [Peer::Redis, Peer::Valkey] {
            let add_files = |builder: ServerBuilder| builder.config("k.conf", contents).file("u.acl", "");
            let source_peer = add_files(peer.prepare_server()).start();
            source_peer
                .connect()
                .assert_reply("ACL SETUSER app on >app-pass %R~a &c +@read -strlen (+set ~b)", "OK");
            source_peer.connect().assert_reply(command, "OK");
            // Copy only the `user` lines, because the others contain the source server's directory.
            let read_user_lines = |server: &Server| -> String {
                server
                    .read_file(file_name)
                    .split_inclusive('\n')
                    .filter(|line| line.starts_with("user "))
                    .collect()
            };
            let kvd_server =
                add_files(ServerBuilder::server(KVD)).file(file_name, read_user_lines(&source_peer)).start();
            kvd_server.connect().assert_transcript(&format!("ACL SETUSER app +ping => OK\n{command} => OK"));
            let target_peer =
                add_files(peer.prepare_server()).file(file_name, read_user_lines(&kvd_server)).start();
            for server in [&kvd_server, &target_peer] {
                log_in(server, "app")
                    .assert_transcript("PING => PONG\nGET a => nil\nSET b 1 => OK\nSTRLEN a => -NOPERM ...\nSET a 1 => -NOPERM ...");
            }
        }
    }
}

#[test]
fn a_sentinel_stores_its_users() {
    let mut sentinel = start_kvsentinel("user deleted on\n");
    sentinel.connect().assert_transcript(
        "ACL SETUSER app on >app-pass +sentinel|masters => OK
         ACL DELUSER deleted => 1
         SENTINEL FLUSHCONFIG => OK",
    );
    sentinel.restart();
    sentinel.connect().assert_reply("ACL USERS", "['app', 'default']");
    log_in(&sentinel, "app").assert_transcript("SENTINEL MASTERS => []\nSENTINEL MYID => -NOPERM ...");
}
