//! `kvsentinel config` and `kvsentinel user`, drift, and the refusal of a switchover.

use std::os::unix::fs::PermissionsExt;

use kvd_testkit::blocks::read_block;
use kvd_testkit::{Client, Cluster, ServerBuilder};

use super::*;
use crate::common::KVD;
use crate::failover_group::{SENTINEL_CONFIG_FILE, SERVER_CONFIG_FILE};

const NEW_PASSWORD: &str = "new secret";

/// Runs `command` in a directory whose password files have [`NEW_PASSWORD`], and checks its output.
#[track_caller]
fn assert_command(command: &mut Command, exit_code: i32, expected: &str) {
    let directory = tempfile::tempdir().unwrap();
    for name in ["new", "replica", "sentinel", "peer"] {
        fs::write(directory.path().join(format!("{name}-password")), NEW_PASSWORD).unwrap();
    }
    let (actual_exit_code, text) = run_command(command.args(["--timeout", "30"]).current_dir(&directory));
    assert!(
        actual_exit_code == exit_code && text.contains(expected),
        "{command:?}: {actual_exit_code}\n{text}"
    );
    let has_hash = text.split(|character: char| !character.is_ascii_hexdigit()).any(|word| word.len() == 64);
    assert!(!has_hash && !text.contains(NEW_PASSWORD), "{text}");
}

#[track_caller]
fn assert_tool(group: &Group, args: &str, exit_code: i32, expected: &str) {
    assert_command(
        build_command(&group.sentinels[0], args).env("KVD_PASSWORD", PASSWORD),
        exit_code,
        expected,
    );
}

fn make_read_only(node: &Server, file_name: &str) {
    fs::set_permissions(node.dir().join(file_name), fs::Permissions::from_mode(0o444)).unwrap();
}

/// Reconnects until `AUTH` has a reply, because a restarted member closes its connections when it gets its role.
fn log_in(node: &Server, user: &str, password: &str) -> Option<Client> {
    let (reply, client) = wait_for("the node replies to AUTH", || {
        let mut client = Client::connect(node.address());
        let reply = client.try_call_args(&["AUTH", user, password]).ok()?;
        Some((reply, client))
    });
    (reply.as_str() == Some("OK")).then_some(client)
}

#[test]
fn setting_reaches_all_nodes_or_none_and_lasts() {
    let mut group = start_protected_group();
    make_read_only(&group.servers[1], SERVER_CONFIG_FILE);
    make_read_only(&group.sentinels[1], SENTINEL_CONFIG_FILE);
    assert_tool(&group, "config set maxmemory 1gb --dry-run", 0, "would change");
    assert_tool(&group, "config set maxmemory 1gb maxmemory-policy x", 1, "maxmemory-policy");
    assert_tool(&group, "config set maxmemory 1kb", 1, "would refuse its load");
    assert_tool(&group, "config set quorum 4", 1, "with quorum 4 and 3 sentinels");
    assert_tool(&group, "config set databases 4", 1, "restart");
    assert_tool(&group, "config set replica-priority 4", 1, "--only");
    assert_tool(&group, "config set masterauth x", 64, "--from-file");
    assert_tool(&group, "config set --from-file masterauth=new-password", 1, "would be rejected");
    // Only the master, which is last, refuses it.
    group.servers[0].connect().assert_reply("ACL SETUSER default -config|set", "OK");
    assert_tool(&group, "config set maxmemory 1gb", 1, "undone");
    group.servers[0].connect().assert_reply("ACL SETUSER default +@all", "OK");
    assert_tool(&group, "config get maxmemory", 0, "servers  0");

    group.servers[2].kill();
    assert_tool(&group, "config set maxmemory 1gb parallel-syncs 2", 4, "MISSED");
    group.servers[2].restart();
    group.wait_until_protected();
    wait_for_status(&group.sentinels[0], 0, &["drift"]);
    assert_tool(&group, "config diff", 1, "1073741824");
    assert_tool(&group, "config sync", 0, "maxmemory becomes 1073741824");
    assert!(group.servers[2].read_file(SERVER_CONFIG_FILE).contains("maxmemory 1"));
    group.servers[1].restart();
    group.sentinels[1].restart();
    group.wait_until_protected();
    assert_tool(&group, "config diff", 0, "same settings");
    assert_tool(&group, "config set maxmemory 1gb --json", 0, r#""format":1,"changed":false"#);
    group.servers[1].restart_with_args(&["--maxmemory", "2gb"]);
    // Rejoining the group closes its connections.
    group.wait_until_protected();
    group.servers[1].connect().assert_reply("CONFIG GET maxmemory", "['maxmemory', '2147483648']");
}

#[test]
fn stored_changes_last_with_every_kind_of_config() {
    let old_user = "user old on >pw +@all\n";
    let builders = [
        prepare_kvd(),
        prepare_kvd().args(["--timeout", "5"]).config("k.yaml", "maxclients: 50\n"),
        prepare_kvd().file("users.conf", old_user).config("k.conf", "include users.conf\n"),
        prepare_kvd().file("users.acl", old_user).args(["--aclfile", "users.acl"]),
        prepare_kvd().file("fixed.acl", old_user).args(["--aclfile", "fixed.acl"]),
    ];
    for builder in builders {
        let mut server = builder.start();
        if server.dir().join("fixed.acl").exists() {
            make_read_only(&server, "fixed.acl");
        }
        server.connect().assert_transcript(
            "CONFIG SET timeout 700 tcp-keepalive 7 => OK
             CONFIG STORE timeout => OK
             CONFIG STORE dir => -ERR ...
             ACL SETROLE reader ~* +get => OK
             ACL SETUSER app on >pw role=reader => OK
             ACL STORE app => OK
             ACL SETROLE unassigned +ping => OK
             ACL STOREROLE unassigned => OK
             ACL DELUSER old => ...
             ACL STORE old => OK",
        );
        server.restart();
        server.connect().assert_transcript(
            "CONFIG GET timeout => ['timeout', '700']
             CONFIG GET tcp-keepalive => ['tcp-keepalive', '300']
             ACL USERS => ['app', 'default']
             ACL ROLES => ['reader', 'unassigned']
             AUTH app pw => OK
             GET k => nil",
        );
    }
}

#[test]
fn sync_defines_changes_and_deletes_roles() {
    let mut group = start_protected_group();
    for server in &group.servers[..2] {
        server.connect().assert_transcript(
            "ACL SETROLE reader ~app:* +get (~log:* +strlen) => OK
             ACL SETROLE writer ~app:* +set => OK
             ACL SETROLE unassigned +ping => OK
             ACL SETUSER app on >pw role=reader,writer => OK",
        );
    }
    group.servers[2].connect().assert_transcript(
        "ACL SETROLE reader ~* &news db=1 +del (~other +get) => OK
         ACL SETROLE obsolete +ping => OK
         ACL SETUSER app on >pw role=reader,obsolete => OK",
    );
    assert_tool(&group, "config diff --json", 1, r#""kind":"role""#);
    assert_tool(&group, "config sync", 0, "obsolete becomes (missing)");
    assert_tool(&group, "config diff", 0, "same settings");
    group.servers[2].restart();
    group.wait_until_protected();
    assert_tool(&group, "config diff", 0, "same settings");

    // Only a role differs, and the replicas' user depends on it.
    for server in &group.servers {
        server.connect().assert_transcript(
            "ACL SETROLE admin ~* &* +@all => OK
             ACL SETUSER default role=admin -psync => OK",
        );
    }
    group.servers[2].connect().assert_reply("ACL SETROLE admin -psync", "OK");
    let args = format!("config sync --from {}", group.servers[2].address());
    assert_tool(&group, &args, 1, "the permission for `PSYNC");
    assert_tool(&group, "config sync", 0, "admin becomes ~* &* +@all");
    assert_tool(&group, "config diff", 0, "same settings");
}

#[test]
fn switchover_avoids_a_replica_that_lacks_a_user_but_a_failover_does_not() {
    let mut group = start_protected_group();
    group.servers[0].connect().assert_reply("ACL SETUSER app on >pw +get", "OK");
    let wait_for_blockers = |group: &Group, count| {
        for sentinel in &group.sentinels {
            wait_until("the sentinel knows the drift", || {
                let cache = kvd_testkit::render_reply(&sentinel.connect().call("SENTINEL INFO-CACHE g"));
                cache.matches("severity=blocker").count() == count
            });
        }
    };
    wait_for_blockers(&group, 2);
    wait_for_status(&group.sentinels[0], 1, &["drift"]);
    assert_tool(&group, "status --ignore-drift", 0, "user app is missing");
    assert_tool(&group, "failover", 1, "user app is missing");
    let refusal = "-ERR ...user app is missing...";
    group.servers[0].connect().assert_reply("FAILOVER", refusal);
    group.servers[0]
        .connect()
        .assert_reply(&format!("REPLICAOF 127.0.0.1 {}", group.servers[1].port()), refusal);
    group.servers[1].connect().assert_reply("REPLICAOF NO ONE", refusal);

    group.servers[2].connect().assert_reply("ACL SETUSER app on >pw +get", "OK");
    wait_for_blockers(&group, 1);
    assert_tool(&group, "failover", 0, &format!("{} is the master", group.servers[2].address()));
    group.wait_until_protected();
    assert_tool(
        &group,
        &format!("failover --ignore-drift --to {}", group.servers[1].address()),
        0,
        "is the master",
    );
    group.wait_until_protected();
    group.servers[1].connect().assert_reply("ACL SETUSER other on >pw +get", "OK");
    group.servers[1].stop();
    group.wait_for_new_master(1);
}

/// Follows docs/runbooks/rotating-passwords.md in a group with the users of docs/security.md.
#[test]
fn runbook_rotates_every_password_without_a_failed_login() {
    let admin_line = format!("user default on >{PASSWORD} ~* &* +@all");
    let read_users =
        |selector| read_block("docs/security.md", selector).replace("user default off", &admin_line);
    let start_server = |line: &str| {
        let builder = ServerBuilder::server(KVD).args(["--sync-timeout", "5000"]);
        builder.config("k.conf", format!("{}\n{line}\n", read_users("masteruser"))).start()
    };
    let master = start_server("");
    let replicaof_line = format!("replicaof 127.0.0.1 {}", master.port());
    let config = format!(
        "{}\nsentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 10000\n",
        read_users("sentinel-user"),
        master.port()
    );
    let servers = vec![master, start_server(&replicaof_line)];
    let mut group = Group {
        servers,
        sentinels: Vec::from_iter((0..3).map(|_| prepare_kvsentinel(&config).start())),
        is_protected: true,
    };
    make_read_only(&group.servers[1], "k.conf");
    make_read_only(&group.sentinels[1], SENTINEL_CONFIG_FILE);
    wait_until("the group is protected", || {
        let mut command = build_command(&group.sentinels[0], "status --protected --json");
        let (exit_code, text) = run_command(command.env("KVD_PASSWORD", PASSWORD));
        exit_code == 0 && text.matches(r#""voter":true"#).count() == 3
    });
    assert_tool(&group, "user delete replica", 1, "the replicas log in");
    assert_tool(&group, "user set sentinel +ping", 1, "the permission for `INFO`");
    assert_tool(&group, "user set app >pw", 64, "--new-password-file");
    assert_tool(&group, "user set app +gte", 1, "+gte");
    assert_tool(&group, "user set extra +get", 1, "no password");
    assert_tool(&group, "user set extra +get --new-password-file new-password", 0, ": changed");
    assert_tool(&group, "user list", 0, "on >*** resetchannels -@all +get");
    assert_tool(&group, "user delete extra", 0, ": changed");

    let mut app = log_in(&group.servers[0], "app", "app-pass").unwrap();
    for selector in ["new-password\n", "new-password --retire", "rotate replica"] {
        for line in read_block("docs/runbooks/rotating-passwords.md", selector).lines() {
            assert_tool(&group, line.strip_prefix("h1# kvgroup ").unwrap(), 0, ": changed");
            app.assert_reply("SET app:k 1", "OK");
            assert!(group.servers.iter().all(|server| log_in(server, "app", NEW_PASSWORD).is_some()));
        }
        if selector.ends_with('\n') {
            assert!(group.servers.iter().all(|server| log_in(server, "app", "app-pass").is_some()));
        }
    }
    for args in ["status --user monitor", "history --user monitor"] {
        assert_command(build_command(&group.sentinels[0], args).env("KVD_PASSWORD", "monitor-pass"), 0, "");
    }
    let mut monitor = log_in(&group.servers[0], "monitor", "monitor-pass").unwrap();
    monitor.assert_transcript(
        "INFO replication => '...role:master...'\nSLOWLOG GET 0 => []\nLATENCY LATEST => []",
    );
    for node in group.servers.iter().chain(&group.sentinels) {
        log_in(node, "default", PASSWORD).unwrap().assert_reply("ACL LOG", "[]");
    }
    group.servers[1].restart();
    group.sentinels[1].restart();
    assert!(log_in(&group.servers[1], "app", "app-pass").is_none());
    assert!(log_in(&group.sentinels[1], "peer", "peer-pass").is_none());
    assert_tool(&group, "status --wait 60 --protected", 0, "healthy");
    assert_tool(&group, "failover", 0, "is the master");
}

#[test]
fn user_files_add_no_unintended_password_and_a_disabled_user_stays_disabled() {
    let server = prepare_kvd().start();
    let sentinel = prepare_kvsentinel(&format!("sentinel monitor g 127.0.0.1 {} 2\n", server.port())).start();
    let assert_with_file = |args: &str, contents: &str, exit_code, expected: &str| {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        let args = format!("user {args} {}", file.path().display());
        assert_command(&mut build_command(&sentinel, &args), exit_code, expected);
    };
    wait_until("the sentinel has connected", || server.connect().call_text("CLIENT LIST").contains("-cmd "));
    let rules = "# nopass allkeys\ruser app ~app:* +get # +set\r\n>first\n";
    assert_with_file("set app --rules-file", rules, 0, ": changed");
    assert_with_file("set app --new-password-file", "\u{feff}first\r\n   \r\nsecond word\n", 0, ": changed");
    assert!(log_in(&server, "app", "   ").is_none() && log_in(&server, "app", "first").is_some());
    log_in(&server, "app", "second word")
        .unwrap()
        .assert_transcript("GET app:k => nil\nGET k => -NOPERM ...\nSET app:k 1 => -NOPERM ...");
    for contents in ["third \n", "third\rfourth\r", "t\0h\0"] {
        assert_with_file("rotate app --retire --new-password-file", contents, 1, "password 1 in");
    }
    assert_with_file("rotate app --force --new-password-file", "third \n", 0, ": changed");
    assert!(log_in(&server, "app", "third ").is_some());
    assert_with_file("set a\tb --dry-run --new-password-file", "first", 64, "without spaces");

    server.connect().assert_reply("ACL SETUSER app off", "OK");
    for (rules, is_enabled) in [("+ping", false), ("on +ping", true)] {
        assert_with_file("set app --rules-file", rules, 0, ": changed");
        assert_eq!(log_in(&server, "app", "first").is_some(), is_enabled);
    }
}

#[test]
fn cluster_rotates_requirepass_and_refuses_a_switchover() {
    let mut cluster = Cluster::start(1, 2, |_| {
        prepare_kvd().cluster_node().args(["--masterauth", PASSWORD]).password(PASSWORD)
    });
    let seed_address = format_address(&cluster.nodes[0]);
    let assert_cluster_tool = |args: &str, password: &str, exit_code, expected: &str| {
        let mut command = Command::new(KVD);
        command.env_clear().env("KVD_PASSWORD", password).arg("cluster").args(args.split(' '));
        assert_command(command.args(["--node", &seed_address]), exit_code, expected);
    };
    let master_index = cluster.find_master(0);
    cluster.connect(master_index).assert_reply("ACL SETUSER app on >pw +get", "OK");
    let replica_index = (master_index + 1) % 3;
    cluster.connect(replica_index).assert_reply("CLUSTER FAILOVER", "-ERR ...user app is missing...");
    cluster.connect(master_index).wait_for_reply("INFO replication", "'...severity=blocker...'");
    assert_cluster_tool("status", PASSWORD, 1, "would refuse");
    assert_cluster_tool(
        &format!("config sync --from {}", cluster.nodes[master_index].address()),
        PASSWORD,
        0,
        "app becomes",
    );
    assert_cluster_tool(
        "user rotate default --new-password-file new-password --retire",
        PASSWORD,
        0,
        "Only the new",
    );
    cluster.nodes[replica_index].kill();
    cluster.nodes[replica_index].restart();
    assert_cluster_tool("status --wait 60", NEW_PASSWORD, 0, "healthy");
    assert!(log_in(&cluster.nodes[replica_index], "default", PASSWORD).is_none());
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peer_group_is_changed_through_its_config_files() {
    for peer in [kvd_testkit::Peer::Redis, kvd_testkit::Peer::Valkey] {
        let group = Group::start_with(|_| peer.prepare_server(), |_, config| prepare_kvsentinel(config));
        assert_tool(&group, "config set maxmemory 1gb", 0, ": changed");
        assert_tool(&group, "user set app +get --new-password-file new-password", 0, ": changed");
        assert_tool(
            &group,
            "user rotate default --new-password-file new-password --retire",
            0,
            "Only the new",
        );
        for server in &group.servers {
            let config = server.read_file(SERVER_CONFIG_FILE);
            assert!(config.contains("maxmemory 1gb") && config.contains("user app on"), "{config}");
            assert!(!config.contains(PASSWORD), "{config}");
        }
    }
}
