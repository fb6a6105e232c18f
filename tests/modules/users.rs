//! The users of modules, their permission checks and their authentication.

use crate::common::*;
use crate::prepare_kvd_with_module;

/// Returns a connection that the module has authenticated as its user `guest`.
fn log_in(server: &Server) -> Client {
    let mut client = Client::connect(server.address());
    client.assert_reply("AUTH anybody valid", "OK");
    client
}

#[test]
fn callback_accepts_denies_or_defers_to_the_password() {
    let server = prepare_kvd_with_module("users").password("secret").start();
    let mut client = Client::connect(server.address());
    client.assert_transcript(
        "AUTH anybody expired => -ERR the token has expired
         AUTH anybody undecided => -WRONGPASS ...
         AUTH default wrong => -WRONGPASS ...
         # The module's user is disabled.
         AUTH anybody valid => -WRONGPASS ...
         PING => -NOAUTH ...
         AUTH secret => OK
         AUTH anybody undecided => -WRONGPASS ...
         USERS.RULES 'on +acl|whoami' => OK
         HELLO 2 AUTH anybody valid => ['server', ...]
         ACL WHOAMI => 'guest'",
    );
}

#[test]
fn blocked_login_holds_the_pipeline_until_the_module_decides() {
    let server = prepare_kvd_with_module("users").password("secret").start();
    let mut admin = server.connect();
    admin.assert_transcript("USERS.RULES 'on +@all' => OK\nACL SETUSER remote on >password +@all => OK");
    for (request, token, expected_reply, expected_user) in [
        ("AUTH remote x", "expired", "-ERR the token has expired", "-NOAUTH ..."),
        ("AUTH remote x", "unknown", "-WRONGPASS ...", "-NOAUTH ..."),
        ("AUTH remote password", "unknown", "OK", "'remote'"),
        ("HELLO 3 AUTH remote x", "valid", "{'server': ...}", "'guest'"),
    ] {
        let mut client = Client::connect(server.address());
        client.send_raw(format!("{request}\r\nACL WHOAMI\r\n"));
        admin.wait_for_reply(&format!("USERS.FINISH {token}"), "1");
        client.assert_next_reply(expected_reply);
        client.assert_next_reply(expected_user);
    }
    admin.assert_transcript(
        "MULTI => OK
         AUTH remote x => QUEUED
         EXEC => [-ERR Blocking module command called from transaction]",
    );
}

#[test]
fn module_user_is_distinct_from_acl_users_and_follows_its_roles() {
    let server = prepare_kvd_with_module("users").start();
    let mut admin = server.connect();
    admin.assert_transcript(
        "ACL SETROLE reader +get ~a* => OK
         USERS.RULES 'on role=reader' => OK
         USERS.RULES '+@all +nonsense' => 'Error in ACL SETUSER modifier ...'
         ACL USERS => ['default']
         USERS.GET a => nil
         USERS.GET b => -NOPERM ...
         ACL DELROLE reader => -ERR Role 'reader' is assigned ...",
    );
    let mut guest = log_in(&server);
    admin.assert_reply("ACL SETUSER guest on nopass ~* +@all", "OK");
    guest.assert_transcript("GET a => nil\nGET b => -NOPERM ...");
    admin.assert_transcript("ACL DELUSER guest => 1\nACL SETROLE reader ~b* => OK\nUSERS.GET b => nil");
    guest.assert_reply("GET b", "nil");
}

#[test]
fn module_is_notified_whenever_its_authentication_ends() {
    let server = prepare_kvd_with_module("users").start();
    let mut admin = server.connect();
    admin.assert_reply("USERS.RULES 'on +@all'", "OK");
    log_in(&server).assert_transcript(
        "USERS.LOGOUTS => 0
         AUTH default any => OK
         USERS.LOGOUTS => 1
         AUTH anybody valid => OK
         RESET => RESET
         USERS.LOGOUTS => 2",
    );
    drop(log_in(&server));
    admin.wait_for_reply("USERS.LOGOUTS", "3");
    let mut guest = log_in(&server);
    admin.assert_transcript("USERS.RECREATE => OK\nUSERS.LOGOUTS => 4\nUSERS.RULES on => OK");
    guest.wait_until_closed();
    let mut guest = log_in(&server);
    admin.assert_reply("MODULE UNLOAD users", "OK");
    guest.wait_until_closed();
    admin.assert_reply("AUTH anybody valid", "-WRONGPASS ...");
}

#[test]
fn module_checks_permissions_and_logs_denials() {
    prepare_kvd_with_module("users").start().connect().assert_transcript(
        r"ACL SETUSER default resetkeys %R~read:* ~exact '~escaped\*' -del => OK
          USERS.CHECK read read:1 => 1
          USERS.CHECK write read:1 => 0
          ACL LOG 1 => [['count', 1, 'reason', 'key', 'context', 'module', 'object', 'read:1', 'username', 'default', ...]]
          USERS.CHECK write exact => 1
          USERS.CHECK prefix read: => 1
          USERS.CHECK prefix read => 0
          USERS.CHECK prefix exact => 0
          USERS.CHECK prefix escaped* => 0
          USERS.CHECK command GET read:1 => 1
          USERS.CHECK command GET other => 0
          USERS.CHECK command DEL exact => 0
          USERS.CHECK command DEL => 0
          USERS.CHECK command NONSENSE => 0",
    );
}

#[test]
fn module_reads_the_client_certificate() {
    let certificates = Certificates::generate();
    let server = prepare_kvd_with_module("users").tls(&certificates).start();
    assert_eq!(server.connect().call_text("USERS.CERTIFICATE"), server.read_file("node.crt"));
    prepare_kvd_with_module("users").start().connect().assert_reply("USERS.CERTIFICATE", "nil");
}
