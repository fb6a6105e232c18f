//! What ACL rules allow. Redis and Valkey return the same replies.

use super::{create_user_and_log_in, log_in};
use crate::common::*;

const KEY_DENIED: &str = "-NOPERM No permissions to access a key";
const CHANNEL_DENIED: &str = "-NOPERM No permissions to access a channel";

macro_rules! define_cases {
    ($($case:ident),*) => {
        mod on_kvd {
            $(#[test] fn $case() { super::$case(&crate::common::start_kvd(&[])) })*
        }

        #[test]
        #[ignore = "needs Redis and Valkey"]
        fn peers_return_the_same_replies() {
            for peer in [Peer::Redis, Peer::Valkey] {
                $($case(&peer.prepare_server().start());)*
            }
        }
    };
}

define_cases!(
    authentication_follows_the_user_state,
    command_rules_are_enforced,
    key_patterns_are_enforced,
    channel_patterns_are_enforced,
    selectors_grant_permissions_independently,
    permissions_apply_within_scripts,
    permission_changes_apply_to_queued_and_blocked_commands,
    acl_log_records_each_denial,
    invalid_rules_are_rejected
);

fn authentication_follows_the_user_state(server: &Server) {
    let mut admin = server.connect();
    admin.assert_transcript(
        "ACL SETUSER app >one >two +acl|whoami => OK
         AUTH app one => -WRONGPASS ...
         ACL SETUSER app on <one => OK
         AUTH app one => -WRONGPASS ...
         AUTH nobody two => -WRONGPASS ...
         ACL USERS => ['app', 'default']
         ACL DELUSER app default => -ERR The 'default' user cannot be removed
         CONFIG SET requirepass root => OK
         ACL GETUSER default => ['flags', ['on'...'passwords', ['4813494d137e1631bba301d5acab6e7bb7aa74ce1185d456565ef51d737677b2']...",
    );
    let mut client = server.connect();
    client.assert_transcript(
        "PING => -NOAUTH ...
         HELLO 2 AUTH app two => ['server', ...
         ACL WHOAMI => 'app'
         RESET => RESET
         ACL WHOAMI => -NOAUTH ...
         AUTH root => OK
         AUTH app two => OK",
    );
    admin.assert_transcript("CLIENT LIST => '...user=app...'\nACL SETUSER app off => OK");
    client.assert_reply("ACL WHOAMI", "'app'");
    admin.assert_transcript("ACL DELUSER app nobody => 1\nACL SETUSER default nopass off => OK");
    client.wait_until_closed();
    server.connect().assert_reply("PING", "-NOAUTH ...");
}

fn command_rules_are_enforced(server: &Server) {
    create_user_and_log_in(
        server,
        "app",
        "~* +@read +@connection -@dangerous -client|id -select +select|1 +set -strlen",
    )
    .assert_transcript(
        "SET k v => OK
         GET k => 'v'
         STRLEN k => -NOPERM User app has no permissions to run the 'strlen' command
         DEL k => -NOPERM ...
         KEYS * => -NOPERM ...
         CLIENT GETNAME => nil
         CLIENT ID => -NOPERM User app has no permissions to run the 'client|id' command
         SELECT 1 => OK
         SELECT 2 => -NOPERM ...",
    );
    create_user_and_log_in(server, "app", "~* +@write").assert_reply("DEBUG POPULATE 1", "-NOPERM ...");
    server.connect().assert_transcript(
        "ACL SETUSER app reset +GET +@hash +config|get -get +config +@hash => OK
         ACL GETUSER app => [...'commands', '-@all -get +config +@hash', ...
         ACL DRYRUN app hget h f => 'User app has no permissions to access the ...h... key'
         ACL DRYRUN app config resetstat => OK",
    );
}

fn key_patterns_are_enforced(server: &Server) {
    server.connect().assert_transcript("RPUSH r:list 1 => 1\nSET hidden1 7 => OK");
    create_user_and_log_in(server, "app", "+@all %R~r:* %W~w:* ~rw:*").assert_transcript(&format!(
        "GET r:a => nil
         SET r:a 1 => {KEY_DENIED}
         SET w:a 1 => OK
         GET w:a => {KEY_DENIED}
         SET w:a 1 GET => {KEY_DENIED}
         SET rw:a 1 GET => nil
         EXISTS r:a w:a => 1
         EXISTS hidden1 => {KEY_DENIED}
         MGET r:a hidden1 => {KEY_DENIED}
         MSET w:a hidden1 w:b hidden1 => OK
         COPY r:list w:list => 1
         COPY w:list rw:list => {KEY_DENIED}
         BITFIELD r:a OVERFLOW SAT GET u8 0 => [0]
         BITFIELD r:a GET u8 0 SET u8 0 1 => {KEY_DENIED}
         ZUNIONSTORE w:z 2 r:z hidden1 => {KEY_DENIED}
         XREAD STREAMS r:x hidden1 0 0 => {KEY_DENIED}
         SORT r:list STORE r:out => {KEY_DENIED}
         SORT r:list BY nosort => ['1']
         SORT r:list BY hidden* => -ERR BY option of SORT denied ...
         SORT_RO r:list GET hidden* => -ERR GET option of SORT denied ..."
    ));
    create_user_and_log_in(server, "app", "+@all %R~*").assert_reply("SORT r:list GET hidden*", "['7']");
}

fn channel_patterns_are_enforced(server: &Server) {
    let mut app = create_user_and_log_in(server, "app", "+@all &news:*");
    app.assert_transcript(&format!(
        "PUBLISH news:a 1 => 0
         PUBLISH other 1 => {CHANNEL_DENIED}
         SPUBLISH other 1 => {CHANNEL_DENIED}
         SUBSCRIBE news:a other => {CHANNEL_DENIED}
         PSUBSCRIBE news:a* => {CHANNEL_DENIED}
         PSUBSCRIBE news:* => ['psubscribe', 'news:*', 1]"
    ));
    server.connect().assert_reply("ACL SETUSER app &more", "OK");
    app.assert_reply("PING", "['pong', '']");
    server.connect().assert_reply("ACL SETUSER app resetchannels &news:a", "OK");
    app.wait_until_closed();
}

fn selectors_grant_permissions_independently(server: &Server) {
    create_user_and_log_in(server, "app", "+ping (+get +copy %R~a) \"(+set +copy %W~b)\"").assert_transcript(
        &format!(
            "GET a => nil
         SET b 1 => OK
         GET b => {KEY_DENIED}
         COPY a b => {KEY_DENIED}
         DEL b => -NOPERM User app has no permissions to run the 'del' command"
        ),
    );
    server.connect().assert_transcript(
        "ACL LIST => ['user app on ... +ping (%R~a resetchannels ...-@all +get +copy) (%W~b ...
         ACL SETUSER app clearselectors => OK
         ACL DRYRUN app get a => 'User app has no permissions to run the ...get... command'",
    );
}

fn permissions_apply_within_scripts(server: &Server) {
    let library =
        "#!lua name=l\\nredis.register_function('get', function(_, a) return redis.call('get', a[1]) end)";
    server.connect().assert_reply(&format!("FUNCTION LOAD \"{library}\""), "'l'");
    create_user_and_log_in(server, "app", "+@scripting +get ~a").assert_transcript(&format!(
        "EVAL 'return 1' 1 b => {KEY_DENIED}
         EVAL \"return redis.call('get', 'a')\" 0 => nil
         EVAL \"return redis.call('get', 'b')\" 0 => -ERR ACL failure in script: No permissions to access a key...
         EVAL \"return redis.call('del', 'a')\" 0 => -ERR ACL failure in script: User app has no permissions to run the 'del'...
         EVAL \"return {{redis.acl_check_cmd('get', 'a'), redis.acl_check_cmd('get', 'b')}}\" 0 => [1, nil]
         FCALL get 0 a => nil
         FCALL get 0 b => -...No permissions to access a key..."
    ));
}

fn permission_changes_apply_to_queued_and_blocked_commands(server: &Server) {
    let mut transaction_client = create_user_and_log_in(server, "app", "+@all ~*");
    let mut admin = server.connect();
    let mut blocked_client = log_in(server, "app");
    transaction_client.assert_transcript("MULTI => OK\nSET a 1 => QUEUED\nINCR b => QUEUED");
    blocked_client.send("BLPOP list 0");
    wait_until("the client is blocked", || admin.get_info_int("blocked_clients") == 1);
    admin.assert_transcript("ACL SETUSER app resetkeys ~a -incr => OK\nRPUSH list x => 1");
    blocked_client.assert_next_reply(KEY_DENIED);
    transaction_client.assert_reply(
        "EXEC",
        "[OK, -NOPERM ACLs rules changed ... no permission to execute the command or subcommand]",
    );
    admin.assert_transcript("EXISTS b => 0\nLLEN list => 1");
    transaction_client
        .assert_transcript(&format!("MULTI => OK\nGET b => {KEY_DENIED}\nEXEC => -EXECABORT ..."));
}

fn acl_log_records_each_denial(server: &Server) {
    let mut app = create_user_and_log_in(server, "app", "+get +publish +eval +multi");
    app.call_pipeline([
        "AUTH app wrong",
        "GET k",
        "GET k",
        "PUBLISH c m",
        "EVAL \"redis.call('ping')\" 0",
        "MULTI",
        "DEL k",
    ]);
    let mut admin = server.connect();
    let summarize_entry = |entry: &Value| {
        ["count", "reason", "context", "object", "username"]
            .map(|name| render_reply(entry.get_field(name).unwrap()))
            .join(" ")
    };
    assert_eq!(
        Vec::from_iter(admin.call("ACL LOG").as_list().unwrap().iter().map(summarize_entry)),
        [
            "1 'command' 'multi' 'del' 'app'",
            "1 'command' 'lua' 'ping' 'app'",
            "1 'channel' 'toplevel' 'c' 'app'",
            "2 'key' 'toplevel' 'k' 'app'",
            "1 'auth' 'toplevel' 'AUTH' 'app'",
        ]
    );
    let get_denial_count = |reason| admin.get_info_int(&format!("acl_access_denied_{reason}"));
    assert_eq!(["auth", "cmd", "key", "channel"].map(get_denial_count), [1, 2, 2, 1]);
    admin.assert_transcript("ACL LOG RESET => OK\nACL LOG => []");
}

fn invalid_rules_are_rejected(server: &Server) {
    server.connect().assert_transcript(
        "ACL SETUSER app on +get -flushal => -ERR Error in ACL SETUSER modifier '-flushal': Unknown command...
         ACL SETUSER app +@nope => -ERR ...Unknown command or category...
         ACL SETUSER app +config|get|x => -ERR ...first-arg of a subcommand...
         ACL SETUSER app -select|0 => -ERR ...Unknown command or category...
         ACL SETUSER app ~* ~a => -ERR ...Adding a pattern after the * pattern...
         ACL SETUSER app %X~a => -ERR ...Syntax error
         ACL SETUSER app \"~a\\nuser\" => -ERR ...Syntax error
         ACL SETUSER app #abc => -ERR ...exactly 64 characters...
         ACL SETUSER app (+get => -ERR Unmatched parenthesis in acl selector starting at '(+get'.
         ACL SETUSER 'a b' => -ERR Usernames can't contain ...
         ACL GETUSER app => nil
         ACL GENPASS 4097 => -ERR ACL GENPASS argument ...",
    );
    let [first_password, second_password] = [(); 2].map(|()| server.connect().call_text("ACL GENPASS"));
    assert!(
        first_password.len() == 64 && first_password != second_password,
        "{first_password} {second_password}"
    );
}

/// Valkey 9.2 omits `sanitize-payload`, so the cases that also run on the peers accept any flags after `on`.
#[test]
fn acl_getuser_lists_the_flags_of_redis() {
    start_kvd(&[]).connect().assert_transcript(
        "CONFIG SET requirepass root => OK
         ACL GETUSER default => ['flags', ['on', 'sanitize-payload'], 'passwords', ...",
    );
}

#[test]
fn permission_changes_apply_within_a_transaction() {
    let server = start_kvd(&[]);
    create_user_and_log_in(&server, "app", "+@all ~*").assert_transcript(
        "MULTI => OK
         ACL SETUSER app resetkeys ~other => QUEUED
         SET k v => QUEUED
         ACL DELUSER app => QUEUED
         PING => QUEUED
         EXEC => [OK, -NOPERM ... touch the specified keys, 1, -NOPERM ...]",
    );
    server.connect().assert_reply("EXISTS k", "0");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn every_command_and_category_of_a_peer_is_accepted_in_rules() {
    let daemons = [start_kvd(&[]), start_kvsentinel("")];
    for peer in [Peer::Redis, Peer::Valkey]
        .into_iter()
        .flat_map(|peer| [peer.prepare_server(), peer.prepare_sentinel("")])
    {
        let peer = peer.start();
        for (list_command, rule_prefix) in [("COMMAND LIST", "-"), ("ACL CAT", "-@")] {
            let names = peer.connect().call(list_command);
            let build_rule_command =
                |name: &Value| format!("ACL SETUSER app {rule_prefix}{}", name.as_str().unwrap());
            for daemon in &daemons {
                let mut replies =
                    daemon.connect().call_pipeline(names.as_list().unwrap().iter().map(build_rule_command));
                replies.retain(|reply| matches!(reply, Value::Error(_)));
                assert_eq!(replies, []);
            }
        }
    }
}

#[test]
fn rules_may_name_commands_that_only_newer_peers_have() {
    for daemon in [start_kvd(&[]), start_kvsentinel("")] {
        daemon.connect().assert_transcript(
            "ACL SETUSER app -backup +backup|list -config|info -phget -@pathhash => OK
             ACL SETUSER app -bakup => -ERR ...",
        );
    }
}

#[test]
fn setting_requirepass_again_restores_authentication() {
    let server = ServerBuilder::server(KVD).password("root").start();
    server.connect().assert_transcript("ACL SETUSER default nopass => OK\nCONFIG SET requirepass root => OK");
    Client::connect(server.address()).assert_transcript("GET k => -NOAUTH...\nAUTH root => OK");
}
