use kvd_testkit::{Peer, Value, render_reply};

use super::*;

#[test]
#[ignore = "needs Redis and Valkey"]
fn every_redis_and_valkey_directive_is_known_with_its_default() {
    for peer in Peer::ALL {
        let server = peer.prepare_server().start();
        let reply = server.connect().call("CONFIG GET *");
        for pair in reply.as_list().unwrap().chunks(2) {
            let name = pair[0].as_str().unwrap();
            let value = pair[1].as_str().unwrap();
            let config = load_config(Program::Server, [&format!("--{name}"), value]).unwrap();
            assert_eq!(get_setting(&config.settings, name), value, "{name}");
            let set_by_harness =
                ["port", "bind", "dir", "save", "enable-debug-command", "repl-diskless-sync-delay"];
            let documented_differences = [
                "activedefrag",
                "active-defrag-ignore-bytes",
                "appendonly",
                "cluster-node-timeout",
                "io-threads",
                "lazyfree-lazy-eviction",
                "lazyfree-lazy-expire",
                "repl-backlog-size",
                "syslog-ident",
            ];
            if peer == Peer::Redis
                && !set_by_harness.contains(&name)
                && !documented_differences.contains(&name)
            {
                assert_eq!(get_setting(&Settings::default(), name), value, "{name}");
            }
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn config_set_replies_match_redis() {
    let server = Peer::Redis.prepare_server().start();
    let mut client = server.connect();
    let mut settings = Settings::default();
    for (name, values) in [
        ("nope", &["1"][..]),
        ("databases", &["1"]),
        ("timeout", &["5", "+1", "01", "-1", "1k", "2147483648"]),
        ("maxmemory", &["1Mb", "1m", "-1", "1 mb", "1.5gb"]),
        ("proto-max-bulk-len", &["2mb", "1"]),
        ("rdbcompression", &["NO", "true"]),
        ("loglevel", &["Warning", "loud"]),
        ("list-max-ziplist-size", &["-5", "2147483648"]),
        ("save", &["900 1 5 0", "", "0 1", "1", "a b"]),
        ("notify-keyspace-events", &["KA", "Elg", "mK$", ""]),
        ("client-output-buffer-limit", &["replica 1mb 2k 3", "normal 1", "master 1 1 1", "pubsub x 1 1"]),
        ("latency-tracking-info-percentiles", &["50.0 99.90", "", "x", "101"]),
    ] {
        for value in values {
            let actual = settings
                .set(&to_byte_pairs(&[(name, value)]))
                .map_or_else(|error| format!("-ERR {error}"), |()| "OK".into());
            assert_eq!(
                actual,
                render_reply(&client.call_args(&["CONFIG", "SET", name, value])),
                "{name} {value}"
            );
            if actual == "OK" {
                let redis_reply = client.call(&format!("CONFIG GET {name}"));
                assert_eq!(redis_reply.get_field(name), Some(&Value::bulk(get_setting(&settings, name))));
            }
        }
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn rewritten_files_are_compatible_in_both_directions() {
    for peer in Peer::ALL {
        let password = "a \"b\"\n#";
        let mut server = peer.prepare_server().config("k.conf", "masterauth x").password(password).start();
        server.connect().assert_reply("CONFIG REWRITE", "OK");
        let config = load_config(Program::Server, [server.dir().join("k.conf")]).unwrap();
        assert_eq!(config.settings.requirepass, password.as_bytes());
        config.rewrite(&Settings { masterauth: password.into(), ..config.settings.clone() }).unwrap();
        server.restart();
        assert_eq!(
            server.connect().call("CONFIG GET masterauth").get_field("masterauth"),
            Some(&Value::bulk(password))
        );

        let sentinel =
            peer.prepare_sentinel(&format!("sentinel monitor g 127.0.0.1 {} 2", server.port())).start();
        sentinel.connect().assert_reply("SENTINEL SET g auth-pass x parallel-syncs 3", "OK");
        let actual = load_config(Program::Sentinel, [sentinel.dir().join("sentinel.conf")]).unwrap().sentinel;
        assert_eq!(actual.myid, Some(sentinel.connect().call_text("SENTINEL MYID")));
        assert_eq!((&actual.groups[0].auth_pass[..], actual.groups[0].parallel_syncs), (&b"x"[..], 3));
    }
}
