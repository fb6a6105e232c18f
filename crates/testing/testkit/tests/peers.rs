//! Tests the harness itself against Redis and Valkey.

use std::time::Duration;

use kvd_testkit::{Client, Peer, Signal};

#[test]
#[ignore = "needs Redis and Valkey"]
fn harness_starts_queries_restarts_and_stops_a_server() {
    for peer in Peer::ALL {
        let mut master = peer.prepare_server().password("secret").start();
        let replica = peer.prepare_server().replica_of(&master).args(["--masterauth", "secret"]).start();
        Client::connect(master.address()).assert_reply("GET k", "-NOAUTH ...");
        let mut client = master.connect();
        client.assert_transcript(
            "SADD s b a => 2
             SET k \"\\x00 \" => OK
             MGET k none => ['\\x00 ', nil]",
        );
        // Refused while the replica's snapshot is being written.
        client.wait_for_reply("SAVE", "OK");
        client.assert_sorted_reply("SMEMBERS s", "['a', 'b']");
        assert_eq!(client.call_pipeline((0..1000).map(|_| "INCR n"))[999].as_i64(), Some(1000));
        replica.connect().wait_for_reply("GET n", "'1000'");
        assert_eq!(client.get_info_int("connected_slaves"), 1);

        client.send("BLPOP list 0");
        assert_eq!(client.receive_with_timeout(Duration::from_millis(10)), None);
        master.connect().with_resp3().assert_reply("RPUSH list x", "1");
        client.assert_next_reply("['list', 'x']");

        master.signal(Signal::SIGSTOP);
        master.restart();
        assert_eq!(client.wait_until_closed(), b"");
        master.connect().assert_reply("DBSIZE", "2");
        assert!(master.stop().success());
        assert!(
            peer.prepare_server().args(["--no-such", "flag"]).expect_startup_failure().contains("no-such")
        );

        let sentinel =
            peer.prepare_sentinel(&format!("sentinel monitor g 127.0.0.1 {} 1", master.port())).start();
        assert_eq!(sentinel.connect().get_info_field("sentinel_masters"), "1");
    }
}
