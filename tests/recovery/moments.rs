//! Which moment a time or an offset selects, and what the snapshot has.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvd_resp::encode_request;
use kvd_storage::aof::{Annotation, AnnotationLine, Span, SpanKind, Stamp, StreamPosition};

use crate::*;

/// 2027-01-01T00:00:00Z.
const START_SECONDS: u64 = 1_798_761_600;

/// A single-file AOF, whose stamps are seconds after `START_SECONDS`.
#[derive(Default)]
struct AofBuilder(Vec<u8>);

impl AofBuilder {
    fn append_line(&mut self, annotation: Annotation, seconds: u64, stamp: Stamp) {
        let stamp = Some(Stamp { unix_micros: (START_SECONDS + seconds) * 1_000_000, ..stamp });
        AnnotationLine { annotation, unsynced_bytes: 0, stamp }.write(self.0.len() as u64, &mut self.0);
    }

    fn add_position(mut self, seconds: u64, offset: u64, stamp: Stamp) -> Self {
        let position = StreamPosition { replication_id: "a".repeat(40), offset, ..StreamPosition::default() };
        self.append_line(Annotation::Position(position), seconds, stamp);
        self
    }

    /// Adds 21 bytes to the stream.
    fn add_increment(mut self, seconds: u64) -> Self {
        let mut bytes = Vec::new();
        encode_request(&mut bytes, ["INCR", "n"]);
        self.append_line(
            Annotation::Span(Span::from_bytes(&bytes, SpanKind::Stream)),
            seconds,
            Stamp::default(),
        );
        self.0.extend(bytes);
        self
    }

    fn write_directory(self) -> TempDir {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("appendonly.aof"), self.0).unwrap();
        directory
    }
}

fn format_time(seconds: u64) -> String {
    format!("2027-01-01T00:00:{seconds:02}Z")
}

#[track_caller]
fn find_offset(source: &TempDir, until: &str) -> Json {
    Snapshot::restore(source.path(), &["--until", until]).report["offset"].take()
}

#[test]
fn each_listed_time_and_offset_stops_exactly_before_its_write() {
    let server = start_kvd(&RETENTION_ARGS);
    let mut client = server.connect();
    client.assert_reply("SELECT 2", "OK");
    // Pipelined commands share a span and its stamp.
    client.call_pipeline([
        "INCR n",
        "INCR n",
        "MULTI",
        "INCR n",
        "SET other 1",
        "INCR n",
        "EXEC",
        "COPY n m",
    ]);
    rewrite_aof(&server);
    client.call_pipeline(["INCR n", "INCR n"]);

    let writes = list_writes(server.dir(), &["--key", "n"]);
    assert!(writes.iter().all(|write| write["command"] == "INCR n" && write["database"] == 2), "{writes:?}");
    let expected_values = ["nil", "'1'", "'2'", "'2'", "'4'", "'5'"];
    assert_eq!(writes.len(), expected_values.len());
    for (write, expected) in writes.iter().zip(expected_values) {
        let [time, offset] = get_until_values(write);
        assert_eq!(Snapshot::restore(server.dir(), &["--until", &offset]).report["time"], time);
        assert_restores(server.dir(), &time, &format!("SELECT 2 => OK\nGET n => {expected}"));
    }
    let offset = writes[2]["offset"].as_u64().unwrap();
    let expected_error = format!("is inside the command or transaction from offset {offset} to");
    assert_restore_fails(server.dir(), &["--until", &(offset + 15).to_string()], &expected_error);
    assert_eq!(get_digest(&Snapshot::restore(server.dir(), &[]).start_server()), get_digest(&server));
}

#[test]
fn flush_is_undone_across_rewrites_and_restarts() {
    let mut server = start_kvd(&RETENTION_ARGS);
    let time_before_start = "2020-01-01T00:00:00Z";
    server.connect().assert_transcript(
        r##"RPUSH list a b => 2
        XADD stream 1-1 f v => '1-1'
        FUNCTION LOAD "#!lua name=lib\nredis.register_function('f', function() return 7 end)" => 'lib'
        SELECT 9 => OK
        HSET hash f v => 1"##,
    );
    rewrite_aof(&server);
    server.connect().assert_reply("ZADD scores 1.5 a", "1");
    let (digest, time) = (get_digest(&server), get_current_time());
    server.connect().assert_transcript("FLUSHALL => OK\nFUNCTION FLUSH => OK\nSWAPDB 0 1 => OK");
    for _ in 0..2 {
        rewrite_aof(&server);
        server.kill();
        server.restart();
    }

    let listing = list_history(server.dir(), &["--flushes"]);
    let commands =
        Vec::from_iter(listing["writes"].as_array().unwrap().iter().map(|write| &write["command"]));
    assert_eq!(commands, ["FLUSHALL", "FUNCTION FLUSH", "SWAPDB 0 1"]);
    assert_eq!(listing["ranges"].as_array().unwrap().len(), 1, "{listing}");
    let restored = Snapshot::restore(server.dir(), &["--until", &time]).start_server();
    assert_eq!(get_digest(&restored), digest);
    restored.connect().assert_reply("FCALL f 0", "7");

    let [[start, _], [end, _]] = ["start", "end"].map(|name| get_until_values(&listing["ranges"][0][name]));
    assert_restores(server.dir(), &start, "DBSIZE => 0");
    assert_restores(server.dir(), &end, "FUNCTION LIST => []");
    for until in [time_before_start, &get_current_time(), "999999"] {
        let error = assert_restore_fails(server.dir(), &["--until", until], "is not in the history");
        assert!(error.contains(&start) && error.contains(&end), "{error}");
    }
}

#[test]
fn time_needs_a_zone_and_may_have_any() {
    let aof = AofBuilder::default().add_position(0, 0, Stamp::default()).add_increment(10).add_increment(20);
    let source = aof.write_directory();
    for time in ["2027-01-01T00:00:15Z", "2027-01-01 05:30:15.5+05:30", "2026-12-31t23:00:15-01:00"] {
        assert_eq!(find_offset(&source, time), 21, "{time}");
    }
    for time in
        ["2027-01-01T00:00:15", "2027-01-01", "-5", "2027-01-01T00:00:15+01:00Z", "9999-01-01T00:00:00Z"]
    {
        let mut command = prepare_restore(source.path(), &source.path().join("a.rdb"), &[]);
        let (exit_code, _, stderr) = run_command(command.arg(format!("--until={time}")));
        assert!(exit_code == 2 && stderr.contains("with a zone"), "{time}: {stderr}");
    }
}

#[test]
fn time_that_the_clock_has_repeated_is_refused() {
    let aof = AofBuilder::default().add_position(0, 0, Stamp::default());
    let source = [10, 30, 20, 40].into_iter().fold(aof, AofBuilder::add_increment).write_directory();
    let error = assert_restore_fails(source.path(), &["--until", &format_time(25)], "the clock stepped back");
    assert!(error.contains("(offset 21), ") && error.contains("(offset 63). "), "{error}");
    for (seconds, expected_offset) in [(15, 21), (30, 21), (20, 42), (35, 63)] {
        assert_eq!(find_offset(&source, &format_time(seconds)), expected_offset, "{seconds}");
    }
}

#[test]
fn time_before_a_replica_has_caught_up_is_refused() {
    let link_up = Stamp { follows_gap: true, is_replica: true, master_offset: Some(63), ..Stamp::default() };
    let aof = AofBuilder::default()
        .add_position(0, 0, Stamp::default())
        .add_increment(10)
        .add_position(20, 21, link_up);
    let source = [30, 40, 50].into_iter().fold(aof, AofBuilder::add_increment).write_directory();
    for seconds in [15, 25, 35] {
        assert_restore_fails(source.path(), &["--until", &format_time(seconds)], "is not in the history");
    }
    for (until, expected_offset) in
        [(format_time(40), 42), ("42".into(), 42), ("21".into(), 21), (format_time(45), 63)]
    {
        assert_eq!(find_offset(&source, &until), expected_offset, "{until}");
    }
}

#[test]
fn stream_with_missing_bytes_is_not_replayed_past_them() {
    let aof = AofBuilder::default().add_position(0, 0, Stamp::default()).add_increment(10);
    let source = aof.add_position(20, 500, Stamp::default()).add_increment(30).write_directory();
    for args in [&[][..], &["--until", "521"]] {
        assert_restore_fails(source.path(), args, "continues at offset 500 instead of 21");
    }
    assert_eq!(find_offset(&source, "21"), 21);
}

#[test]
fn expired_keys_are_kept_and_their_ttls_can_be_shifted() {
    // Two hours ago, everything had one hour left.
    let server = prepare_kvd().offset_clock(-7200).start();
    server.connect().assert_transcript(
        "SET key v EX 3600 => OK
        SET permanent v => OK
        HSET hash field v other v => 2
        HEXPIRE hash 3600 FIELDS 1 field => [1]
        SADD set member other => 2
        SEXPIRE set 3600 MEMBERS 1 member => [1]",
    );
    let snapshot = Snapshot::restore(server.dir(), &[]);
    assert_eq!([&snapshot.report["keys"], &snapshot.report["expired_keys"]], [4, 1]);
    snapshot.start_server().connect().assert_transcript("EXISTS key => 0\nHLEN hash => 1\nSCARD set => 1");

    // A restored snapshot has the time of its data.
    for source in [server.dir(), &snapshot.path] {
        let restored = Snapshot::restore(source, &["--shift-ttls"]).start_server();
        let mut client = restored.connect();
        client.assert_transcript("TTL permanent => -1\nHTTL hash FIELDS 1 other => [-1]");
        for command in ["TTL key", "HTTL hash FIELDS 1 field", "STTL set MEMBERS 1 member"] {
            let reply = client.call(command);
            let seconds = reply.as_list().map_or(&reply, |items| &items[0]).as_i64().unwrap();
            assert!((1800..=3601).contains(&seconds), "{command}: {seconds}");
        }
    }
}

#[test]
fn damage_affects_only_the_rest_of_its_generation() {
    let mut server = start_kvd(&RETENTION_ARGS);
    for values in [["first", "damaged"], ["third", "damaged"]] {
        rewrite_aof(&server);
        values.iter().for_each(|value| server.connect().assert_reply(&format!("SET k {value}"), "OK"));
    }
    server.stop();
    let writes = list_writes(server.dir(), &["--key", "k"]);
    for path in &list_aof_files(&server, "incr.aof")[1..] {
        fs::write(path, fs::read_to_string(path).unwrap().replace("damaged", "DAMAGED")).unwrap();
    }
    assert_restores(server.dir(), &writes[1]["offset"].to_string(), "GET k => 'first'");
    assert_restores(server.dir(), &writes[3]["offset"].to_string(), "GET k => 'third'");
    assert_restore_fails(
        server.dir(),
        &["--until", &get_until_values(&writes[1])[0]],
        "do not match their checksum",
    );
    assert_restore_fails(server.dir(), &[], "the end of the AOF cannot be restored");
    let (exit_code, stdout, _) =
        run_command(Command::new(KVD).arg("check").arg(server.dir()).arg("--history"));
    assert!(exit_code == 1 && stdout.matches("A part cannot be read").count() == 2, "{stdout}");
}

#[test]
fn output_is_never_replaced_or_left_incomplete() {
    let server = start_kvd(&[]);
    let value = String::from_iter((0..50_000).map(|number| format!("{number:x}")));
    server.connect().assert_reply(&format!("SET k {value}"), "OK");
    let directory = TempDir::new().unwrap();
    let output = directory.path().join("a.rdb");
    // The limit on the file size makes a write fail, as a full disk does.
    let mut command = Command::new("sh");
    command.args(["-c", r#"trap "" XFSZ; ulimit -f 8; exec "$0" restore "$1" --output "$2""#, KVD]);
    assert_fails(command.arg(server.dir()).arg(&output), "a.rdb: File too large");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

    fs::write(&output, "other data").unwrap();
    assert_fails(&mut prepare_restore(server.dir(), &output, &[]), "a.rdb exists");
    assert_eq!(fs::read_to_string(&output).unwrap(), "other data");
}

#[test]
fn directory_is_readable_while_the_server_writes_and_rewrites() {
    for retention in ["0", "86400"] {
        let server = start_kvd(&["--aof-retention", retention]);
        let is_done = AtomicBool::new(false);
        let write_and_rewrite = || {
            let mut client = server.connect();
            while !is_done.load(Relaxed) {
                client.call_pipeline(["MULTI", "INCR a", "INCR b", "EXEC", "BGREWRITEAOF"]);
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        };
        let restore_repeatedly = || {
            for _ in 0..4 {
                let mut client = server.connect();
                let acknowledged_count = client.call_int("INCRBY a 0");
                let restored = Snapshot::restore(server.dir(), &[]).start_server();
                let [a, b] = ["a", "b"].map(|key| restored.connect().call_int(&format!("INCRBY {key} 0")));
                assert!(a == b && a >= acknowledged_count, "{a}, {b}, {acknowledged_count}");
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(write_and_rewrite);
            let result = scope.spawn(restore_repeatedly).join();
            is_done.store(true, Relaxed);
            result.unwrap();
        });
        if retention != "0" {
            // The generations overlap, and each write is listed once.
            let count = server.connect().call_int("INCRBY b 0") as usize;
            let listing = list_history(server.dir(), &["--key", "b"]);
            let writes = listing["writes"].as_array().unwrap();
            assert_eq!(writes.iter().filter(|write| write["command"] == "INCR b").count(), count);
            assert_eq!(listing["ranges"].as_array().unwrap().len(), 1, "{}", listing["ranges"]);
        }
    }
}

#[test]
fn signal_removes_the_temporary_files() {
    let [source, directory] = [(); 2].map(|()| TempDir::new().unwrap());
    // Opening a FIFO without a writer blocks the restore.
    assert!(Command::new("mkfifo").arg(source.path().join("a.1.incr.aof")).status().unwrap().success());
    let path = source.path().join("a.manifest");
    fs::write(&path, "file a.1.incr.aof seq 1 type i\n").unwrap();
    let mut tool = Process::spawn(&mut prepare_restore(&path, &directory.path().join("a.rdb"), &[]));
    let count_entries = || fs::read_dir(&directory).unwrap().count();
    wait_until("the temporary directory exists", || count_entries() == 1);
    tool.signal(Signal::SIGTERM);
    assert_eq!((tool.wait().code(), count_entries()), (Some(1), 0));
}

#[test]
fn killed_restore_leaves_no_server() {
    let server = start_kvd(&[]);
    server.connect().assert_reply("SET key 1", "OK");
    let directory = TempDir::new().unwrap();
    // The temporary server blocks while it opens this module.
    let module_path = directory.path().join("module.so");
    assert!(Command::new("mkfifo").args(["-m", "755"]).arg(&module_path).status().unwrap().success());
    let args = ["--loadmodule", module_path.to_str().unwrap()];
    let source = server.dir().join("appendonlydir");
    let mut tool = Process::spawn(&mut prepare_restore(&source, &directory.path().join("a.rdb"), &args));
    let is_server_running = || {
        let mut command_lines = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("cmdline")).ok());
        command_lines
            .any(|line| line.contains(directory.path().to_str().unwrap()) && line.contains("kvd.conf"))
    };
    wait_until("the temporary server runs", is_server_running);
    tool.kill();
    wait_until("the temporary server has ended", || !is_server_running());
}
