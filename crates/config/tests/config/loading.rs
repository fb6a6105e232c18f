use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn read_example(name: &str) -> String {
    fs::read_to_string(format!("{}/../../configs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn examples_load_identically_across_syntaxes_and_whitespace() {
    for stem in ["kvd", "replica", "sentinel"] {
        let baseline = ConfigFile::new(&format!("{stem}.conf"), read_example(&format!("{stem}.conf"))).load();
        assert!(baseline.settings.bind.is_explicit && baseline.notices.is_empty());
        for name in [format!("{stem}.conf"), format!("{stem}.yaml")] {
            let text = read_example(&name);
            let with_tabs =
                if name.ends_with("conf") { text.replace(' ', "\t") } else { text.replace(": ", ":\t") };
            let with_bom = format!("\u{feff}{text}");
            for variant in [
                text.replace('\n', "\r\n"),
                text.replace('\n', " \n"),
                text.trim().into(),
                with_tabs,
                with_bom,
            ] {
                let config = ConfigFile::new(&name, &variant).load();
                assert_eq!(
                    (&config.settings, &config.sentinel),
                    (&baseline.settings, &baseline.sentinel),
                    "{variant}"
                );
            }
        }
    }
}

#[test]
fn defaults_are_safe() {
    for (program, port) in [(Program::Server, 6379), (Program::Sentinel, 26379)] {
        let Config { settings, file, .. } = load_config(program, [""; 0]).unwrap();
        assert!(
            settings.protected_mode
                && !settings.bind.is_explicit
                && !settings.enable_debug_command.allows(true)
        );
        assert_eq!((settings.port, file), (port, None));
        assert_eq!(settings.dir, std::env::current_dir().unwrap());
    }
}

#[test]
fn value_parsing_matches_redis() {
    for (contents, name, value) in [
        ("  # it's a comment\nMaxMemory-Policy ALLKEYS-LRU", "maxmemory-policy", "allkeys-lru"),
        ("requirepass a#b", "requirepass", "a#b"),
        (r#"requirepass "\x41\n b""#, "requirepass", "A\n b"),
        (r"requirepass 'it\'s\n'", "requirepass", r"it's\n"),
        ("port 1\nport \"2\"", "port", "2"),
        ("maxmemory 1k", "maxmemory", "1000"),
        ("maxmemory 1GB", "maxmemory", "1073741824"),
        ("maxmemory 100b", "maxmemory", "100"),
        ("", "save", "3600 1 300 100 60 10000"),
        ("save \"900 1\"\nsave 60 1 30 2", "save", "900 1 60 1 30 2"),
        ("save 1 1\nsave\nsave 2 2", "save", "2 2"),
        ("save 1 1\nsave \"\"", "save", ""),
        ("slaveof localhost 7", "replicaof", "localhost 7"),
        ("replicaof h 7\nreplicaof NO ONE", "replicaof", ""),
        ("primaryauth x", "masterauth", "x"),
        ("unixsocketperm 0770", "unixsocketperm", "770"),
        ("oom-score-adj-values 0 1 2", "oom-score-adj-values", "0 1 2"),
        ("auto-aof-rewrite-min-size 1kb", "auto-aof-rewrite-min-size", "1024"),
        ("appendonly no\nsupervised NO\ntls-port 0", "appendonly", "no"),
        ("user default on nopass sanitize-payload ~* &* alldbs +@all", "requirepass", ""),
        (&format!("{DEFAULT_USER}requirepass secret"), "requirepass", "secret"),
    ] {
        assert_eq!(
            get_setting(&ConfigFile::new("k.conf", contents).load().settings, name),
            value,
            "{contents}"
        );
    }
}

#[test]
fn legacy_directive_names_load() {
    let lines = "slave-read-only yes, slave-priority 1, slave-serve-stale-data no, slave-lazy-flush no, \
        slave-announce-ip h, slave-announce-port 1, slave-ignore-maxmemory no, min-slaves-to-write 1, \
        min-slaves-max-lag 1, repl-ping-slave-period 1, client-output-buffer-limit slave 1 1 1, \
        hash-max-ziplist-entries 1, hash-max-ziplist-value 1, zset-max-ziplist-entries 1, \
        zset-max-ziplist-value 1, list-max-ziplist-size -2, list-max-ziplist-entries 1, \
        list-max-ziplist-value 1, lua-time-limit 1, lua-replicate-commands yes, io-threads-do-reads yes, \
        dynamic-hz no, activedefrag yes, cluster-node-timeout 1, syslog-facility LOCAL5, \
        tls-dh-params-file x, tls-session-caching no, locale-collate '', rename-command KEYS ''";
    let settings = ConfigFile::new("k.conf", lines.replace(", ", "\n")).load().settings;
    assert_eq!((settings.replica_priority, settings.busy_reply_threshold), (1, 1));
    for name in ["glueoutputbuf", "hash-max-zipmap-entries", "gopher-enabled", "sentinel can-failover g"] {
        assert!(ConfigFile::new("s.conf", format!("{name} no")).load_error().contains("unknown directive"));
    }
}

#[test]
fn syntax_is_detected_without_known_extension() {
    for contents in [
        "# a: b\nport 7",
        "\u{feff}# c\r\n\r\nport: 7\r\n",
        "---\nport: 7",
        "{port: 7}",
        "masterauth a: \nport 7",
    ] {
        for name in ["k", "k.conf.new"] {
            let file = ConfigFile::new(name, contents);
            assert_eq!(file.load().settings.port, 7, "{contents}");
        }
    }
    let file = ConfigFile::new("k", "port: 7\n");
    let mut settings = file.load().settings;
    settings.port = 8;
    file.load().rewrite(&settings).unwrap();
    assert_eq!(file.read_text(), "port: 8\n");
}

#[test]
fn yaml_scalars_keep_their_source_text() {
    for password in ["007", "1e3", "0x1F", "1.50", "true", "no", "a b", &"9".repeat(35), &"9".repeat(50)] {
        let settings = ConfigFile::new("k.yml", format!("requirepass: {password}")).load().settings;
        assert_eq!(settings.requirepass, password.as_bytes());
    }
    for (contents, name, value) in [
        ("replicaof: '[::1]:7'", "replicaof", "::1 7"),
        ("replicaof: {port: 7, host: h}", "replicaof", "h 7"),
        ("replicaof: no one", "replicaof", ""),
        ("---\nprotected-mode: false", "protected-mode", "no"),
        ("enable-debug-command: true", "enable-debug-command", "yes"),
        ("save: []", "save", ""),
        ("save: ''", "save", ""),
        ("# nothing", "port", "6379"),
        ("masterauth: &p x\nrequirepass: *p", "requirepass", "x"),
        (
            "client-output-buffer-limit:\n  slave: 1 2 3\n  pubsub: [4, 5, 6]",
            "client-output-buffer-limit",
            "normal 0 0 0 slave 1 2 3 pubsub 4 5 6",
        ),
    ] {
        assert_eq!(
            get_setting(&ConfigFile::new("k.yaml", contents).load().settings, name),
            value,
            "{contents}"
        );
    }
}

#[test]
fn errors_name_file_line_setting_and_value_but_no_secret() {
    for (name, contents, expected) in [
        ("k.conf", "\nmaxmemroy 1", "k.conf:2: unknown directive 'maxmemroy'; did you mean 'maxmemory'?"),
        ("k.conf", "vm-enabled no", "k.conf:1: unknown directive 'vm-enabled'"),
        ("k.conf", "port 1 # why", "a comment must be on its own line"),
        ("k.conf", "protected-mode True", "'protected-mode': argument must be 'yes' or 'no'"),
        (
            "k.conf",
            "maxmemory 1.5gb",
            "k.conf:1: 'maxmemory': argument must be a memory value (value: 1.5gb)",
        ),
        ("k.yaml", "save: x", "k.yaml:1: 'save': Invalid save parameters (value: x)"),
        ("k.conf", "replicaof h 1 hunter", "expected a host and a port"),
        ("k.conf", "replicaof me:hunter@h 1", "must be a host name"),
        ("k.conf", "save 1 1 requirepass hunter", "Invalid save parameters"),
        ("k.conf", "save 1 1 # hunter", "Invalid save parameters"),
        ("k.yaml", "port: 1\n  masterauth hunter", "parsed into an integer"),
        ("k.conf", "sentinel auth-pas g hunter", "run kvsentinel"),
        ("k.conf", "maxmemory 1tb", "must be a memory value"),
        ("k.conf", "maxmemory 99999999999gb", "must be a memory value"),
        ("k.conf", "port 65536", "between 0 and 65535"),
        ("k.conf", "bind", "expected a value"),
        ("s.conf", "sentinel monitor g h 1 2 # why", "a comment must be on its own line"),
        ("k.yaml", "replicaof: ::1", "write [ADDRESS]:PORT"),
        ("k.yaml", "replicaof: '[::1]'", "expected HOST:PORT"),
        ("s.yaml", "groups: {g: {master: 'fd00::7:6379', quorum: 1}}", "write [ADDRESS]:PORT"),
        ("s.yaml", "groups: {g: {master: h, quorum: 1}}", "expected HOST:PORT"),
        ("k.conf", "dir $DIR/none", "No such file"),
        ("k.conf", "dir $DIR/k.conf", "Not a directory"),
        ("k.conf", "dbfilename ../x", "can't be a path"),
        ("k.conf", "include $DIR/none", "k.conf:1: 'include': none: No such file"),
        ("k.conf", "include $DIR/k.conf", "includes itself"),
        ("k.conf", "import-mode yes\nport 1", "k.conf:1: 'import-mode': only 'no' is supported"),
        ("k.conf", "cluster-announce-human-nodename a,b", "at most 255 bytes of letters"),
        ("k.conf", "preload-file rdb:/backup.rdb", "only '' is supported"),
        ("k.conf", "tls-expected-peer-name node.example", "kvd does not have this TLS option"),
        ("k.conf", "tls-alt-key-file-pass hunter", "kvd does not have this TLS option"),
        ("k.conf", "rename-command CONFIG hunter 2", "expected a command"),
        ("k.conf", "sentinel monitor g h 1 1", "run kvsentinel"),
        ("k.conf", "requirepass hunter two", "expected one value"),
        ("k.conf", "requirepass \"hunter", "k.conf:1: unbalanced quotes"),
        ("k.conf", "requirepass=hunter", "write 'requirepass VALUE'"),
        ("k.conf", "hunter", "unknown directive"),
        ("k.conf", "# old Mac\rrequirepass hunter\r", "carriage return"),
        ("k.conf", "#\0 \0", "UTF-8"),
        ("k.conf", "user app on\nuser app on >hunter", "Duplicate user"),
        (
            "k.yaml",
            "port: 1\n\ntcp_backlog: 1",
            "k.yaml:3: unknown directive 'tcp_backlog'; did you mean 'tcp-backlog'?",
        ),
        ("k.yaml", "port: 1\nport: 2", "k.yaml:2: this key appears twice"),
        ("k.yaml", "requirepass: #hunter", "a value is required"),
        ("k.yaml", "requirepass: [hunter]", "expected one value"),
        ("k.yaml", "requirepass: !hunter", "quote"),
        ("k.yaml", "requirepass: *hunter", "not valid YAML"),
        ("k.yaml", "requirepass: !!int hunter", "not valid YAML"),
        ("s.yaml", "groups:\n\tg: {}", "s.yaml:2: not valid YAML: indent with spaces"),
        ("k.yaml", "port: 1\nhz:\u{a0}1\n", "no-break space"),
        ("k.yaml", "requirepass hunter", "expected 'name: value'"),
        ("k.yaml", "port: 1\nrequirepass: hunter: x", "k.yaml:2: not valid YAML"),
        ("s.conf", "sentinel auth-pass hunter", "no 'sentinel monitor' line"),
        ("s.conf", "sentinel monitor g h 1 0", "Quorum must be 1 or greater."),
        ("s.conf", "sentinel monitor g h 1 1\nsentinel monitor g h 2 1", "defined differently at s.conf:1"),
        (
            "s.conf",
            "sentinel monitor g h 1 1\nsentinel rename-command g hunter",
            "a command and its new name",
        ),
        ("s.conf", "sentinel auth-pas g hunter", "did you mean 'auth-pass'?"),
        (
            "s.yaml",
            "groups:\n  g:\n    quorum: 1",
            "s.yaml:2: 'sentinel monitor': the group requires the key 'master'",
        ),
        (
            "s.yaml",
            "groups:\n  g:\n    master: h 1\n    quorum: 1\n    auth_pass: hunter",
            "s.yaml:5: unknown",
        ),
    ] {
        let error = ConfigFile::new(name, contents).load_error();
        assert!(error.contains(expected) && !error.contains("hunter"), "{contents}: {error}");
    }
    let config = ConfigFile::new(
        "s.conf",
        "requirepass hunter\ntls-key-file-pass hunter\nsentinel sentinel-pass hunter",
    );
    assert!(!format!("{:?}", config.load()).contains("hunter"));
}

#[test]
fn invalid_value_is_omitted_unless_it_is_one_short_token() {
    let generated_password = "hunter".repeat(6);
    for (name, contents) in [
        ("k.conf", "replicaof h:6379 hunter"),
        ("k.conf", "save 1 1 requirepas hunter"),
        ("k.conf", "port 1requirepasshunter"),
        ("k.conf", "port password=hunter"),
        ("k.conf", &format!("port {generated_password}")),
        ("k.yaml", "port: 1\n  hunter"),
        ("k.yaml", "save:\n  password: hunter"),
        ("s.conf", "sentinel monitor g h:6379 2 hunter"),
        ("s.conf", "sentinel monitor g h 1 1\nsentinel known-sentinel g h 2 hunter"),
    ] {
        let error = ConfigFile::new(name, contents).load_error();
        assert!(!error.contains("value:") && !error.contains("hunter"), "{contents}: {error}");
    }
    for flags in [&["--save", "60", "1", "-a", "hunter"][..], &["--port", "--hunter"]] {
        let error = ConfigFile::new("k.conf", "").try_load(flags).unwrap_err().to_string();
        assert!(!error.contains("value:") && !error.contains("hunter"), "{flags:?}: {error}");
    }
}

#[test]
fn flags_override_the_file() {
    let file = ConfigFile::new("k.conf", "port 1\ndaemonize yes\nsave 9 9\nhz 50\nhz 60");
    let flags =
        ["--port=2", "--daemonize", "no", "--replicaof", "h 3", "--requirepass", "--x", "--timeout 4"];
    let Config { settings, notices, .. } = file.try_load(&flags).unwrap();
    assert_eq!((settings.port, settings.timeout, settings.replicaof), (2, 4, Some(make_endpoint("h", 3))));
    assert_eq!((&settings.requirepass[..], settings.save.len()), (&b"--x"[..], 1));
    assert_eq!(notices, ["No effect, because kvd schedules its own background work: hz"]);
    assert_eq!(file.try_load(&["--save", "--daemonize", "no"]).unwrap().settings.save, []);
    assert!(file.try_load(&["second.conf"]).unwrap_err().to_string().starts_with("command line: "));
}

#[test]
fn includes_apply_at_their_position() {
    let file =
        ConfigFile::new("k.conf", "dir $DIR\nport 1\nsave 1 1\ninclude *.inc\ninclude none*\ntimeout 9")
            .with_file("b.inc", "port 3\nsave 3 3\ntimeout 3")
            .with_file("a.inc", "port 2\nsave 2 2")
            .with_file(".swap.inc", "junk");
    let settings = file.load().settings;
    assert_eq!((settings.port, settings.timeout, &*get_setting(&settings, "save")), (3, 9, "1 1 2 2 3 3"));

    let file =
        ConfigFile::new("k.yaml", "save: 1 1\ninclude: [a.conf]").with_file("a.conf", "port 2\nsave 2 2");
    assert_eq!((file.load().settings.port, &*get_setting(&file.load().settings, "save")), (2, "1 1"));
}

#[test]
fn sentinel_lines_load_in_any_order_and_repeated() {
    let id = "a".repeat(40);
    let lines = format!(
        "SENTINEL known-slave g ::1 2\nsentinel known-replica g ::1 2\nsentinel known-sentinel g h 3 {id}\n\
         sentinel known-sentinel g h 4\nsentinel monitor g localhost 1 2\nsentinel config-epoch g 5\n\
         sentinel myid {id}\nsentinel master-reboot-down-after-period g 0\nmaxmemory 1mb\n"
    );
    let sentinel = ConfigFile::new("s.conf", lines.repeat(2)).load().sentinel;
    let [group] = &sentinel.groups[..] else { panic!("{sentinel:?}") };
    assert_eq!((&group.master, group.quorum, group.config_epoch), (&make_endpoint("localhost", 1), 2, 5));
    assert_eq!((&group.known_replica[..], group.known_sentinel.len()), (&[make_endpoint("::1", 2)][..], 2));
    let yaml = format!(
        "sentinel: {{myid: {id}}}\ngroups:\n  g:\n    master: localhost:1\n    quorum: 2\n    config-epoch: 5\n    \
         known-replica: ::1 2\n    known-sentinel: [h 3 {id}, h 4]"
    );
    assert_eq!(ConfigFile::new("s.yaml", yaml).load().sentinel, sentinel);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn arbitrary_value_round_trips_or_is_rejected(
        setting_index in any::<prop::sample::Index>(),
        value in "(-?[0-9]{1,20}(gb)?|yes|no|::1|[ -~]{0,4}|\"\\\\x[0-9a-f]{2}\")( (normal|[0-9]{1,3})){0,3}",
        (name, separator) in prop::sample::select(&[("k.conf", " "), ("k.yaml", ": ")][..]),
    ) {
        let names = Settings::default().get(|name| name != "dir");
        let file = ConfigFile::new(name, format!("{}{separator}{value}", setting_index.get(&names).0));
        match file.try_load(&[]) {
            Err(error) => prop_assert!(error.to_string().contains(name)),
            Ok(Config { settings, .. }) => {
                let copy = ConfigFile::new("k.conf", "");
                copy.load().rewrite(&settings).unwrap();
                prop_assert_eq!(copy.load().settings, settings);
            }
        }
    }

    #[test]
    fn corrupted_file_loads_or_error_names_the_file(
        name in "(kvd|sentinel)\\.(conf|yaml)",
        mutations in prop::collection::vec((any::<prop::sample::Index>(), "[-:#\"'{}\\[\\]&*!|?\n\r \u{e9}]{0,2}", 0..9usize), 1..6),
    ) {
        let mut bytes = read_example(&name).into_bytes();
        for (index, replacement, len) in mutations {
            let index = index.index(bytes.len());
            bytes.splice(index..bytes.len().min(index + len), replacement.bytes());
        }
        let file = ConfigFile::new(&name, bytes);
        match file.try_load(&[]) {
            Err(error) => prop_assert!(error.to_string().contains(&name)),
            Ok(Config { mut settings, .. }) => {
                let config = file.load();
                settings.set(&to_byte_pairs(&[("save", "7 7 8 8"), ("timeout", "7")])).unwrap();
                let expected = if config.rewrite(&settings).is_ok() { settings } else { config.settings };
                prop_assert_eq!(file.load().settings, expected);
            }
        }
    }
}

#[test]
fn directives_of_redis_8_12_and_valkey_9_2_load() {
    let contents = "rdbcompression no\nrdbcompression zstd\nrepl-compression lz4\nbitmap-default-roaring yes\n\
        hash-min-template-entries 4\nbackupdirname backups\noff-cpu-tracking no\nforkless-policy prefer-forkless";
    let settings = ConfigFile::new("k.conf", contents).load().settings;
    assert!(settings.rdbcompression);
    assert_eq!(get_setting(&settings, "repl-compression"), "lz4");
    assert!(
        ConfigFile::new("s.conf", "SENTINEL tls-verify-hostnames yes").load().settings.tls_verify_host_name
    );
}
