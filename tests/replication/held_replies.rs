//! Which replies a protected master holds while a member is behind.

use std::time::Duration;

use crate::*;

/// A pending write, what must wait for it, and what must not. `;` separates the requests of one connection.
const CASES: &[(&str, &[&str], &[&str])] = &[
    (
        "SET k new",
        &[
            "GET k",
            "MGET other k",
            "SETNX k x",
            "LPUSH k x",
            "DBSIZE",
            "KEYS x",
            "SCAN 0",
            "RANDOMKEY",
            "OBJECT ENCODING k",
            "EVAL 'return redis.call([[get]], [[k]])' 0",
            "MULTI;GET k;EXEC",
            "PUBLISH news x",
        ],
        &[
            "GET other",
            "GET missing",
            "DEL missing",
            "SETNX other x",
            "EVAL 'return redis.call([[get]], [[other]])' 0",
            "MULTI;GET other;EXEC",
            "FUNCTION LIST",
        ],
    ),
    ("DEL k", &["GET k", "EXISTS k", "DEL k"], &["GET other"]),
    ("PEXPIRE other 999999", &["TTL other"], &["GET k"]),
    ("RENAME list moved", &["LLEN list", "BLPOP moved 0"], &["GET other"]),
    ("SWAPDB 0 1", &["GET other", "GET missing"], &[]),
    ("FLUSHALL", &["GET other", "SELECT 1;GET other"], &[]),
    ("FUNCTION FLUSH", &["FUNCTION LIST", "FCALL missing 0"], &[]),
];

const DATALESS_COMMANDS: &[&str] = &[
    "PING",
    "INFO",
    "ROLE",
    "HELLO 3",
    "CLIENT LIST",
    "CONFIG GET port",
    "REPLCONF capa eof",
    "SUBSCRIBE other",
    "PUBLISH __sentinel__:hello x",
];

struct Group {
    master: Server,
    member: Server,
    _sentinel: Server,
}

impl Group {
    fn start() -> Self {
        let launch =
            || ServerBuilder::server(KVD).args(["--sync-timeout", "60000", "--sync-read-lease", "60000"]);
        let master = launch().start();
        let member = launch().replica_of(&master).start();
        let config = format!(
            "sentinel monitor m 127.0.0.1 {} 1\nsentinel down-after-milliseconds m 60000\n",
            master.port()
        );
        let _sentinel = start_kvsentinel(&config);
        Self { master, member, _sentinel }
    }

    /// Sends `write` while the member is suspended, and returns its connection once it has run.
    fn suspend_member_and_send(&mut self, write: &str) -> Client {
        self.master.connect().wait_for_reply("INFO replication", "'...sync_members:2...'");
        self.member.signal(Signal::SIGSTOP);
        self.send_requests(write)
    }

    /// Returns once the requests have run, with all but the last reply read.
    fn send_requests(&self, requests: &str) -> Client {
        let mut client = self.master.connect();
        let mut admin = self.master.connect();
        let id = client.call_int("CLIENT ID");
        let requests = Vec::from_iter(requests.split(';'));
        let (last_request, leading_requests) = requests.split_last().unwrap();
        leading_requests.iter().for_each(|request| _ = client.call(request));
        client.send(last_request);
        let name = last_request.split(' ').next().unwrap().to_lowercase();
        admin.wait_for_reply(&format!("CLIENT LIST ID {id}"), &format!("'...cmd={name}...'"));
        client
    }

    /// Checks that no reply arrives while the member is suspended. Then resumes it, and returns the replies.
    #[track_caller]
    fn resume_member(&mut self, mut held_clients: Vec<(&str, Client)>) -> Vec<String> {
        for (description, client) in &mut held_clients {
            assert_eq!(
                client.receive_with_timeout(Duration::from_millis(2)),
                None,
                "{description} was not held"
            );
        }
        self.member.signal(Signal::SIGCONT);
        held_clients.iter_mut().map(|(_, client)| render_reply(&client.receive())).collect()
    }
}

#[test]
fn reply_waits_only_for_the_writes_that_it_depends_on() {
    let mut group = Group::start();
    for &(write, dependent_requests, independent_requests) in CASES {
        group.master.connect().call_pipeline(["FLUSHALL", "MSET k old other old", "RPUSH list a"]);
        let mut held_clients = vec![(write, group.suspend_member_and_send(write))];
        for requests in independent_requests.iter().chain(DATALESS_COMMANDS) {
            let mut client = group.master.connect();
            requests.split(';').for_each(|request| _ = client.call(request));
        }
        held_clients
            .extend(dependent_requests.iter().map(|&requests| (requests, group.send_requests(requests))));
        group.resume_member(held_clients);
    }
}

#[test]
fn push_messages_wait_for_commit_but_sentinel_hellos_do_not() {
    let mut group = Group::start();
    let [mut sentinel, mut subscriber, mut tracker, mut watcher] =
        [(); 4].map(|()| group.master.connect().with_resp3());
    sentinel.call("SUBSCRIBE __sentinel__:hello");
    subscriber.assert_reply("CONFIG SET notify-keyspace-events KA", "OK");
    subscriber.call("SUBSCRIBE __keyspace@0__:k");
    tracker.call_pipeline(["CLIENT TRACKING on", "LLEN k"]);
    watcher.call_pipeline(["WATCH k", "MULTI"]);
    let pop_client = group.send_requests("BLPOP k 0");
    let push_client = group.suspend_member_and_send("RPUSH k v");
    watcher.send("EXEC");
    group.master.connect().call("PUBLISH __sentinel__:hello marker");
    while !render_reply(&sentinel.receive()).contains("marker") {}
    let replies = group.resume_member(vec![
        ("a push", push_client),
        ("a pop", pop_client),
        ("a notification", subscriber),
        ("an invalidation", tracker),
        ("a failed transaction", watcher),
    ]);
    assert_eq!(replies[..2], ["1", "['k', 'v']"]);
}

#[test]
fn half_closed_client_receives_its_held_replies() {
    use std::io::{Read, Write};

    let mut group = Group::start();
    let _writer = group.suspend_member_and_send("SET k v");
    let sockets = ["INCR a\r\n", "INCR b\r\nBLPOP list 0\r\n"].map(|requests| {
        let mut socket = std::net::TcpStream::connect(group.master.address()).unwrap();
        socket
            .write_all(requests.as_bytes())
            .and_then(|()| socket.shutdown(std::net::Shutdown::Write))
            .unwrap();
        socket
    });
    group.master.connect().wait_for_reply("INFO keyspace", "'...keys=3,...'");
    group.resume_member(Vec::new());
    for mut socket in sockets {
        let mut replies = String::new();
        socket.read_to_string(&mut replies).unwrap();
        assert_eq!(replies, ":1\r\n");
    }
}

#[test]
fn key_that_expires_during_a_pause_is_not_reported_missing_before_deletion() {
    let group = Group::start();
    let mut admin = group.master.connect();
    admin.wait_for_reply("INFO replication", "'...sync_members:2...'");
    admin.call_pipeline(["SET other v", "MULTI", "SET k v PX 1", "CLIENT PAUSE 600000 WRITE", "EXEC"]);
    std::thread::sleep(Duration::from_millis(3));
    let mut reader = group.send_requests("GET k");
    admin.assert_reply("GET other", "'v'");
    assert_eq!(reader.receive_with_timeout(Duration::from_millis(2)), None);
    admin.assert_reply("CLIENT UNPAUSE", "OK");
    reader.assert_next_reply("nil");
    group.member.connect().wait_for_reply("DBSIZE", "1");
}
