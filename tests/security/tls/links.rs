use super::*;

fn check_replication(master: ServerBuilder, replica: ServerBuilder) {
    let master = master.start();
    let mut writer = master.connect();
    writer.assert_reply("DEBUG POPULATE 5000 key 500", "OK");
    let replica = replica.replica_of(&master).start();
    replica.wait_for_master_link();
    writer.assert_reply("CLIENT KILL TYPE replica", "1");
    writer.assert_reply("SET after v", "OK");
    wait_until("the replica has every key", || replica.connect().call_int("DBSIZE") == 5001);
    wait_until("the replica announces its TLS port", || {
        writer.call_text("INFO replication").contains(&format!("port={},", replica.port()))
    });
    assert_eq!(writer.get_info_int("sync_full"), 1);
}

#[test]
fn replica_does_full_and_partial_sync_over_tls() {
    let certificates = Certificates::generate();
    check_replication(launch_tls_server(&certificates), launch_tls_server(&certificates));
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn redis_and_valkey_replicate_over_tls_in_both_directions() {
    let certificates = Certificates::generate();
    for (peer, protocol) in [(Peer::Redis, "TLSv1.2"), (Peer::Redis, "TLSv1.3"), (Peer::Valkey, "")] {
        let launch_peer = || peer.prepare_server().tls(&certificates).args(["--tls-protocols", protocol]);
        check_replication(launch_peer(), launch_tls_server(&certificates));
        check_replication(launch_tls_server(&certificates), launch_peer());
    }
}

#[test]
fn replica_logs_why_it_rejects_the_master_certificate() {
    let certificates = Certificates::generate();
    let untrusted_certificates = Certificates::generate();
    let master = launch_tls_server(&certificates).start();
    launch_tls_server(&untrusted_certificates)
        .replica_of(&master)
        .start()
        .wait_for_log("is not signed by a trusted CA");

    let replica =
        launch_tls_server(&certificates).args(["--tls-verify-host-name", "yes"]).replica_of(&master).start();
    replica.wait_for_log("does not list 127.0.0.1 as a subject alternative name");
    let address = rcgen::SanType::IpAddress(master.address().ip());
    certificates.issue_certificate("named", |params| params.subject_alt_names.push(address));
    let [cert, key] = ["named.crt", "named.key"].map(|file| get_certificate_path(&certificates, file));
    master.connect().assert_reply(&format!("CONFIG SET tls-cert-file {cert} tls-key-file {key}"), "OK");
    replica.wait_for_master_link();
}

#[test]
fn migrate_follows_tls_cluster() {
    let certificates = Certificates::generate();
    let source = launch_tls_server(&certificates).start();
    let target = launch_tls_server(&certificates).start();
    let plain_server = start_kvd(&[]);
    let port = target.port();
    let plain_port = plain_server.port();
    source.connect().assert_transcript(&format!(
        "MSET a 1 b 2 => OK
         SETRANGE c 3000000 x => 3000001
         MIGRATE 127.0.0.1 {plain_port} a 0 30000 COPY => OK
         CONFIG SET tls-cluster yes => OK
         MIGRATE 127.0.0.1 {plain_port} b 0 200 => -IOERR ...
         MIGRATE 127.0.0.1 {port} a 0 30000 => OK
         MIGRATE 127.0.0.1 {port} c 0 30000 => OK"
    ));
    target.connect().assert_transcript("GET a => '1'\nSTRLEN c => 3000001");
    plain_server.connect().assert_reply("KEYS *", "['a']");
}

fn check_failover(
    launch_server: impl Fn() -> ServerBuilder,
    launch_sentinel: impl Fn(usize, &str) -> ServerBuilder,
) {
    let certificates = Certificates::generate();
    let mut master = launch_server().tls(&certificates).start();
    let replica = launch_server().tls(&certificates).replica_of(&master).start();
    replica.wait_for_master_link();
    let config = format!(
        "sentinel monitor g 127.0.0.1 {} 2\nsentinel down-after-milliseconds g 2000\nsentinel failover-timeout g 3000",
        master.port()
    );
    let sentinels = [0, 1, 2].map(|index| launch_sentinel(index, &config).tls(&certificates).start());
    let has_field = |sentinel: &Server, field: &str, value: &str| {
        sentinel.connect().call("SENTINEL MASTER g").get_field(field).and_then(Value::as_str) == Some(value)
    };
    for (field, value) in [("num-other-sentinels", "2"), ("num-slaves", "1")] {
        wait_until("the sentinels have discovered the group", || {
            sentinels.iter().all(|sentinel| has_field(sentinel, field, value))
        });
    }
    if master.connect().get_info_fields("server").contains_key("kvd_version") {
        for (field, value) in [("protection", "protected"), ("voters", "3")] {
            wait_until("the group is protected", || {
                sentinels.iter().all(|sentinel| has_field(sentinel, field, value))
            });
        }
    }
    master.connect().assert_transcript("SET k v => OK\nWAIT 1 0 => 1");
    master.kill();
    let port = replica.port().to_string();
    wait_until("the replica is the master", || {
        sentinels.iter().all(|sentinel| has_field(sentinel, "port", &port))
    });
    let mut client = replica.connect();
    client.wait_for_reply("ROLE", "['master', ...]");
    client.assert_reply("GET k", "'v'");
}

fn launch_kvsentinel(config: &str) -> ServerBuilder {
    ServerBuilder::new(KVSENTINEL).config("sentinel.conf", config)
}

#[test]
fn tls_only_group_fails_over() {
    check_failover(|| ServerBuilder::server(KVD), |_, config| launch_kvsentinel(config));
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvd_redis_and_valkey_sentinels_fail_over_together() {
    let launch_sentinel = |index, config: &str| {
        Peer::ALL
            .get(index)
            .map_or_else(|| launch_kvsentinel(config), |peer: &Peer| peer.prepare_sentinel(config))
    };
    check_failover(|| Peer::Redis.prepare_server(), launch_sentinel);
}
