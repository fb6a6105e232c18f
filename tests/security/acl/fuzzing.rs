//! Fuzzes every command of both daemons with seeded arguments. `KVD_FUZZ_ROUNDS` sets the number of
//! rounds.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus as Random;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::common::*;

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0", "1", "1", "2", "2", "3", "-1", "-2", "255", "65536", "2147483648", "4294967296", "9223372036854775807",
    "9223372036854775806", "-9223372036854775807", "-9223372036854775808", "18446744073709551615", "1e308", "-inf", "nan", "0.5",
];
#[rustfmt::skip]
const STRINGS: &[&str] = &[
    "", "a", "g", "g", "*", "$", ">", "+", "-", "(", "(1", "[", "[^a-", "\\", "#", "1-1", "0-*", "u8", "i64", "\r\n", "\0", "é", "%R~",
    "18446744073709551615-18446744073709551615", "return redis.call(unpack(ARGV))",
];
const KEYS: &[&str] = &["string", "list", "set", "zset", "hash", "stream", "none"];
const SETUP_COMMANDS: &str = "FLUSHALL\nSET string 12\nRPUSH list 1 a 2\nSADD set 1 a\nZADD zset 1 a 2 g\nHSET hash a 1 g 2\n\
                    XADD stream 1-1 a 1\nXGROUP CREATE stream g 0\nXREADGROUP GROUP g a STREAMS stream >";

/// Commands whose purpose is to stop or block the daemon.
const EXCLUDED_COMMANDS: &[&str] =
    &["shutdown", "client|pause", "debug", "pfselftest", "sentinel|simulate-failure", "sentinel|debug"];
/// Commands that connect to a host in their arguments. They get only the test's own loopback address.
const OUTBOUND_COMMANDS: &[&str] = &["migrate", "replicaof", "slaveof", "sentinel|monitor"];

/// Returns each command's name with its argument specifications from `COMMAND DOCS`.
fn parse_command_specs(docs: &Value) -> Vec<(String, Vec<Value>)> {
    let parse_entry = |pair: &[Value]| match (pair[0].as_str().unwrap(), pair[1].get_field("subcommands")) {
        (name, _) if EXCLUDED_COMMANDS.contains(&name) => Vec::new(),
        (_, Some(subcommands)) => parse_command_specs(subcommands),
        (name, None) => {
            vec![(
                name.to_owned(),
                pair[1].get_field("arguments").and_then(Value::as_list).unwrap_or_default().to_vec(),
            )]
        }
    };
    docs.as_list().unwrap().chunks(2).flat_map(parse_entry).collect()
}

/// Generates arguments that mostly follow the specification, so that they pass the parser.
fn generate_args(argument: &Value, rng: &mut Random, args: &mut Vec<String>) {
    let get_field = |name| argument.get_field(name).and_then(Value::as_str);
    let flags = argument.get_field("flags").map(render_reply).unwrap_or_default();
    let nested_arguments = argument.get_field("arguments").and_then(Value::as_list).unwrap_or_default();
    let max_repeat_count = if flags.contains("multiple") { 3 } else { 1 };
    for _ in 0..rng.random_range(usize::from(!flags.contains("optional"))..=max_repeat_count) {
        args.extend(get_field("token").map(String::from));
        let name = get_field("name").unwrap_or_default();
        let pool: &[&str] = match get_field("type") {
            Some("pure-token") => continue,
            Some("oneof") => return generate_args(nested_arguments.choose(rng).unwrap(), rng, args),
            Some("block") => {
                nested_arguments.iter().for_each(|argument| generate_args(argument, rng, args));
                continue;
            }
            _ if ["host", "ip"].contains(&name) => &["127.0.0.1"],
            _ if name == "port" => &["0", "65536"],
            _ if rng.random_ratio(1, 12) => [NUMBERS, STRINGS, KEYS].choose(rng).unwrap(),
            _ if ["key", "source", "destination"].contains(&name) => KEYS,
            _ if ["group", "name"].contains(&name) => &["g"],
            _ if name.starts_with("num") => &["1", "2"],
            _ => [NUMBERS, NUMBERS, STRINGS].choose(rng).unwrap(),
        };
        args.push(pool.choose(rng).unwrap().to_string());
    }
}

fn generate_request(
    (name, arguments): &(String, Vec<Value>),
    target_port: &Port,
    rng: &mut Random,
) -> Vec<String> {
    let mut args: Vec<String> = name.split('|').map(String::from).collect();
    let name_len = args.len();
    arguments.iter().for_each(|argument| generate_args(argument, rng, &mut args));
    match rng.random_range(0..12) {
        0 => args.truncate(rng.random_range(name_len..=args.len())),
        1 => args.push(STRINGS.choose(rng).unwrap().to_string()),
        _ => {}
    }
    if OUTBOUND_COMMANDS.contains(&name.as_str()) {
        let host_index = if name == "sentinel|monitor" { 3 } else { 1 };
        let address = ["127.0.0.1".into(), target_port.number().to_string()];
        args.iter_mut().skip(host_index).zip(address).for_each(|(arg, replacement)| *arg = replacement);
    }
    args
}

/// Sends `requests` on a new connection. The connection may fail, but the daemon must keep running.
fn send_requests(server: &Server, requests: &[Vec<String>]) {
    let Ok(mut socket) = TcpStream::connect(server.address()) else { return };
    let mut bytes = Vec::new();
    requests.iter().for_each(|args| kvd_resp::encode_request(&mut bytes, args));
    kvd_resp::encode_request(&mut bytes, ["QUIT"]);
    // The connection may block or be closed, so I/O errors are ignored.
    let _ = socket.set_read_timeout(Some(Duration::from_millis(20)));
    let _ = socket.write_all(&bytes).and_then(|()| io::copy(&mut socket, &mut io::sink()));
}

fn get_round_count() -> usize {
    std::env::var("KVD_FUZZ_ROUNDS").map_or(8, |round_count| round_count.parse().unwrap())
}

fn fetch_command_specs(server: &Server) -> Vec<(String, Vec<Value>)> {
    let mut specs = parse_command_specs(&server.connect().call("COMMAND DOCS"));
    specs.sort_by(|a, b| a.0.cmp(&b.0));
    assert!(specs.len() > 50);
    specs
}

fn fuzz_daemon(builder: ServerBuilder, reset_commands: &str) {
    let target_port = Port::reserve();
    let mut rng = Random::seed_from_u64(1);
    let mut server = builder.start();
    let reset_commands = reset_commands.replace("TARGET", &target_port.number().to_string());
    let reset_commands =
        Vec::from_iter(reset_commands.lines().map(|line| line.split(' ').map(String::from).collect()));
    for spec in &fetch_command_specs(&server) {
        let mut sent_requests = Vec::new();
        for round in 0..get_round_count() {
            let mut requests: Vec<_> =
                (0..4).map(|_| generate_request(spec, &target_port, &mut rng)).collect();
            // The replies that follow this one exceed the output buffer limit.
            if round % 4 == 1 {
                requests.insert(0, ["MGET", "big", "big"].map(String::from).into());
            }
            // In a transaction nothing blocks.
            if round % 4 != 0 {
                requests = [vec![vec!["MULTI".into()]], requests, vec![vec!["EXEC".into()]]].concat();
            }
            if round % 4 == 0 {
                send_requests(&server, &reset_commands);
            }
            send_requests(&server, &requests);
            sent_requests.push(requests);
        }
        // A request may close other connections, so retry on failure.
        wait_until(&format!("the daemon replies to PING after {sent_requests:?}"), || {
            assert!(
                server.is_running() && !server.read_log().contains("panicked"),
                "after {sent_requests:?}"
            );
            Client::try_connect(server.address()).and_then(|mut client| client.try_call("PING")).is_ok()
        });
    }
    assert!(server.stop().success() && !server.read_log().contains("panicked"));
}

#[test]
fn server_survives_fuzzed_requests() {
    let limit_flags = ["--proto-max-bulk-len", "1mb", "--client-output-buffer-limit", "normal 1mb 0 0"];
    fuzz_daemon(
        ServerBuilder::server(KVD).args(limit_flags),
        &format!("REPLICAOF NO ONE\n{SETUP_COMMANDS}\nSETRANGE big 999999 x"),
    );
}

#[test]
fn sentinel_survives_fuzzed_requests() {
    fuzz_daemon(
        ServerBuilder::new(KVSENTINEL).config("sentinel.conf", ""),
        "SENTINEL MONITOR g 127.0.0.1 TARGET 2",
    );
}

/// Each key has a counterpart with the prefix `x`, which the user may not access.
#[test]
fn fuzzed_requests_cannot_access_forbidden_keys() {
    let server = start_kvd(&["--proto-max-bulk-len", "1mb"]);
    let target_port = Port::reserve();
    let mut rng = Random::seed_from_u64(2);
    let forbidden_key_commands = "SET xstring classified\nRPUSH xlist classified\nSADD xset classified\nZADD xzset 1 classified\n\
                 HSET xhash a classified\nXADD xstream 1-1 a classified\nXGROUP CREATE xstream g 0";
    let mut admin = server.connect();
    super::create_user_and_log_in(
        &server,
        "app",
        "~[^x]* +@all -@admin -@connection -@pubsub -@transaction -flushall -flushdb -swapdb +multi +exec",
    );
    for spec in fetch_command_specs(&server) {
        admin.call_pipeline(SETUP_COMMANDS.lines().chain(forbidden_key_commands.lines()));
        let digest_command = "DEBUG DIGEST-VALUE xstring xlist xset xzset xhash xstream xnone";
        let digest_before = admin.call(digest_command);
        let mut app = super::log_in(&server, "app");
        for _ in 0..get_round_count() * 2 {
            let mut args = generate_request(&spec, &target_port, &mut rng);
            let keys = args.iter_mut().skip(1).filter(|arg| KEYS.contains(&arg.as_str()));
            keys.filter(|_| rng.random()).for_each(|key| key.insert(0, 'x'));
            // ACL cannot deny these, which would end or change the session.
            if !args.iter().skip(1).any(|arg| arg.starts_with('x')) || ["quit", "reset"].contains(&&*spec.0) {
                continue;
            }
            app.send("MULTI");
            app.send_args(&args);
            app.send("EXEC");
            let replies = render_reply(&Value::Array(vec![app.receive(), app.receive(), app.receive()]));
            assert!(!replies.contains("classified"), "{args:?}: {replies}");
        }
        assert_eq!(admin.call(digest_command), digest_before, "after {}", spec.0);
    }
}

/// A connection starts in database 0. The user may access only database 2.
#[test]
fn fuzzed_requests_cannot_access_forbidden_databases() {
    let server = start_kvd(&["--proto-max-bulk-len", "1mb"]);
    let target_port = Port::reserve();
    let mut rng = Random::seed_from_u64(3);
    let mut admin = server.connect();
    let key_commands = || SETUP_COMMANDS.lines().skip(1);
    for select_command in ["SELECT 0", "SELECT 1"] {
        admin.call_pipeline([select_command, "SET classified classified"].into_iter().chain(key_commands()));
    }
    admin.assert_reply("SELECT 2", "OK");
    let expected_digest = admin.call("DEBUG DIGEST");
    let mut clients = [(); 2].map(|()| {
        super::create_user_and_log_in(
            &server,
            "app",
            "~* db=2 +@all -@admin -@connection -@pubsub -@transaction -migrate +select +multi +exec",
        )
    });
    clients[1].assert_reply("SELECT 2", "OK");
    // ACL cannot deny these, which would end or change the session.
    let session_commands = ["quit", "reset", "hello", "select", "multi", "exec"];
    for spec in fetch_command_specs(&server).iter().filter(|spec| !session_commands.contains(&&*spec.0)) {
        admin.call_pipeline(key_commands());
        for round in 0..get_round_count() {
            let client = &mut clients[round % 2];
            let mut bytes = Vec::new();
            for args in
                [vec!["MULTI".into()], generate_request(spec, &target_port, &mut rng), vec!["EXEC".into()]]
            {
                kvd_resp::encode_request(&mut bytes, &args);
            }
            client.send_raw(bytes);
            let replies =
                render_reply(&Value::Array(vec![client.receive(), client.receive(), client.receive()]));
            assert!(!replies.contains("classified"), "{}: {replies}", spec.0);
        }
        assert_eq!(admin.call_pipeline(["FLUSHDB", "DEBUG DIGEST"])[1], expected_digest, "after {}", spec.0);
    }
}
