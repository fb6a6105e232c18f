//! The tools that people already use with Redis: redis-cli, redis-benchmark and the Prometheus exporter.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use crate::common::*;

const OUTPUT_FILE: &str = "tool.log";

/// Starts one of Redis's tools in the server's directory, with `input` to read.
fn spawn_tool(tool: &str, server: &Server, args: &str, input: &str) -> Process {
    fs::write(server.dir().join("input"), input).unwrap();
    let output = File::create(server.dir().join(OUTPUT_FILE)).unwrap();
    let mut command = Command::new(Peer::Redis.get_tool_path(tool));
    command.args(["-h", "127.0.0.1", "-p", &server.port().to_string()]).args(args.split(' '));
    command.current_dir(server.dir()).stdin(File::open(server.dir().join("input")).unwrap());
    Process::spawn(command.stdout(output.try_clone().unwrap()).stderr(output))
}

/// Runs a tool to a successful end, and returns what it printed.
fn run_tool(tool: &str, server: &Server, args: &str, input: &str) -> String {
    let status = spawn_tool(tool, server, args, input).wait();
    assert!(status.success(), "{args}: {status}\n{}", server.read_file(OUTPUT_FILE));
    server.read_file(OUTPUT_FILE)
}

#[track_caller]
fn assert_contains_all(output: &str, substrings: &[&str]) {
    substrings
        .iter()
        .for_each(|substring| assert!(output.contains(substring), "no {substring:?} in:\n{output}"));
}

fn start_with_all_types(args: &[&str]) -> Server {
    let server = start_kvd(args);
    server.connect().assert_transcript(
        r##"SETRANGE text 4999 x => 5000
        RPUSH list a b c => 3
        SADD set a b => 2
        HSET hash a 1 => 1
        ZADD zset 1 a 2 b => 2
        XADD stream 1-1 a 1 => '1-1'
        FUNCTION LOAD "#!lua name=lib\nredis.register_function('one', function() return 1 end)" => 'lib'"##,
    );
    server
}

#[test]
#[ignore = "needs redis-cli"]
fn redis_cli_finds_big_keys() {
    let server = start_with_all_types(&[]);
    let sizes = [
        "\"text\" has 5000 bytes",
        "\"list\" has 3 items",
        "\"set\" has 2 members",
        "\"hash\" has 1 fields",
        "\"zset\" has 2 members",
        "\"stream\" has 1 entries",
    ];
    assert_contains_all(&run_tool("cli", &server, "--bigkeys", ""), &sizes);
    let bytes = server.connect().call_int("MEMORY USAGE text");
    assert_contains_all(
        &run_tool("cli", &server, "--memkeys", ""),
        &["Sampled 6 keys", &format!("\"text\" has {bytes} bytes")],
    );
    assert_contains_all(
        &run_tool("cli", &server, "--keystats", ""),
        &["Keys sampled: 6", "\"text\"", "\"stream\""],
    );
}

#[test]
#[ignore = "needs redis-cli"]
fn redis_cli_finds_hot_keys() {
    let server = start_with_all_types(&["--maxmemory-policy", "allkeys-lfu", "--lfu-log-factor", "0"]);
    server.connect().call_pipeline(["LLEN list"; 100]);
    let output = run_tool("cli", &server, "--hotkeys", "");
    assert_contains_all(
        output.lines().find(|line| line.starts_with("hot key found")).expect(&output),
        &["\"list\""],
    );
}

#[test]
#[ignore = "needs redis-cli"]
fn redis_cli_pipes_and_scans_keys() {
    let server = start_kvd(&[]);
    let input = String::from_iter((0..5000).map(|index| format!("SET key:{index} x\r\n")));
    assert_contains_all(&run_tool("cli", &server, "--pipe", &input), &["errors: 0, replies: 5000"]);
    assert_eq!(run_tool("cli", &server, "--scan", "").lines().count(), 5000);
    assert_eq!(run_tool("cli", &server, "--scan --pattern key:49??", "").lines().count(), 100);
}

#[test]
#[ignore = "needs Redis"]
fn redis_cli_fetches_snapshots_that_redis_loads() {
    let server = start_with_all_types(&[]);
    for (flag, key_count) in [("--rdb", "6"), ("--functions-rdb", "0")] {
        run_tool("cli", &server, &format!("{flag} fetched.rdb"), "");
        let snapshot = fs::read(server.dir().join("fetched.rdb")).unwrap();
        let redis = Peer::Redis.prepare_server().file("dump.rdb", snapshot).start();
        redis.connect().assert_reply("DBSIZE", key_count);
        redis.connect().assert_reply("FCALL one 0", "1");
    }
}

#[test]
#[ignore = "needs redis-cli"]
fn redis_cli_prints_replication_stream() {
    let server = start_with_all_types(&[]);
    let _cli = spawn_tool("cli", &server, "--replica", "");
    wait_until("the snapshot has passed", || server.read_file(OUTPUT_FILE).contains("Logging commands"));
    // Enough to fill the tool's output buffer.
    server.connect().call_pipeline(["SET seen yes"; 2000]);
    wait_until("the write is shown", || server.read_file(OUTPUT_FILE).contains(r#""SET","seen","yes""#));
}

#[test]
#[ignore = "needs redis-benchmark"]
fn redis_benchmark_completes_default_run() {
    let server = start_kvd(&[]);
    server.connect().assert_reply("CONFIG RESETSTAT", "OK");
    let output = run_tool("benchmark", &server, "-n 200 --csv", "");
    assert_contains_all(&output, &["PING_INLINE", "SPOP", "ZPOPMIN", "LRANGE_600", "MSET", "XADD"]);
    assert!(!output.contains("WARNING"), "{output}");
    assert_eq!(server.connect().get_info_field("total_error_replies"), "0");
}

/// Returns the metrics that the exporter publishes for `daemon`.
fn scrape_exporter(daemon: &Server) -> String {
    let program =
        std::env::var_os("KVD_EXPORTER").expect("set KVD_EXPORTER to the exporter (.ci/run installs it)");
    let port = Port::reserve();
    let _exporter = Process::spawn(Command::new(program).args([
        format!("-redis.addr={}", daemon.address()),
        format!("-web.listen-address={}", port.address()),
    ]));
    let mut stream = wait_for("the exporter listens", || TcpStream::connect(port.address()).ok());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    page
}

#[test]
#[ignore = "needs the Prometheus exporter"]
fn exporter_scrapes_master_and_replica() {
    let master = start_with_all_types(&["--maxmemory", "100mb"]);
    let replica = ServerBuilder::server(KVD).replica_of(&master).start();
    replica.wait_for_master_link();
    assert_contains_all(
        &scrape_exporter(&master),
        &[
            "\nredis_up 1\n",
            "redis_exporter_last_scrape_error{err=\"\"} 0\n",
            "redis_db_keys{db=\"db0\"} 6\n",
            "redis_commands_total{cmd=\"rpush\"} 1\n",
            "\nredis_config_maxmemory 1.048576e+08\n",
            "\nredis_memory_used_bytes ",
            "\nredis_slowlog_length ",
            "\nredis_connected_slaves 1\n",
            "\nredis_connected_slave_offset_bytes{",
        ],
    );
    let link_metric =
        format!("redis_master_link_up{{master_host=\"127.0.0.1\",master_port=\"{}\"}} 1\n", master.port());
    assert_contains_all(&scrape_exporter(&replica), &[&link_metric, "\nredis_slave_repl_offset{"]);
}

#[test]
#[ignore = "needs the Prometheus exporter"]
fn exporter_scrapes_sentinel() {
    let master = start_kvd(&[]);
    let sentinel = start_kvsentinel(&format!("sentinel monitor main 127.0.0.1 {} 1\n", master.port()));
    let labels = format!("master_address=\"{}\",master_name=\"main\"", master.address());
    assert_contains_all(
        &scrape_exporter(&sentinel),
        &[
            "\nredis_up 1\n",
            "\nredis_sentinel_masters 1\n",
            &format!("redis_sentinel_master_status{{{labels},master_status=\"ok\"}} 1\n"),
            &format!("redis_sentinel_master_ok_sentinels{{{labels}}} 1\n"),
            "redis_sentinel_master_ckquorum_status{",
        ],
    );
}
