//! Pub/sub, keyspace events and client tracking.

use crate::common::*;

#[test]
fn messages_reach_channels_patterns_and_shards() {
    let server = start_kvd(&[]);
    let mut resp2_client = server.connect();
    let mut resp3_client = server.connect().with_resp3();
    let mut publisher = server.connect();
    resp2_client.assert_transcript(
        "
        SUBSCRIBE +sdown => ['subscribe', '+sdown', 1]
        SSUBSCRIBE +sdown => ['ssubscribe', '+sdown', 1]
        GET k => -ERR Can't execute 'get'...
        PING => ['pong', '']
        ",
    );
    resp3_client.assert_transcript("PSUBSCRIBE [-+]sdown => >['psubscribe', '[-+]sdown', 1]\nGET k => nil");
    publisher.assert_transcript(
        "
        PUBLISH +sdown a => 2
        SPUBLISH +sdown b => 1
        PUBSUB CHANNELS => ['+sdown']
        PUBSUB NUMSUB +sdown x => ['+sdown', 1, 'x', 0]
        PUBSUB NUMPAT => 1
        ",
    );
    resp2_client.assert_next_reply("['message', '+sdown', 'a']");
    resp2_client.assert_next_reply("['smessage', '+sdown', 'b']");
    resp3_client.assert_next_reply(">['pmessage', '[-+]sdown', '+sdown', 'a']");
    resp2_client.assert_reply("UNSUBSCRIBE", "['unsubscribe', '+sdown', 0]");
    drop(resp3_client);
    publisher.wait_for_reply("PUBLISH +sdown c", "0");
}

#[test]
fn subscriber_over_the_output_limit_is_disconnected() {
    let server = start_kvd(&["--client-output-buffer-limit", "pubsub 1mb 0 0"]);
    let mut subscriber = server.connect();
    let mut publisher = server.connect();
    subscriber.call("SUBSCRIBE c");
    let publish_command = format!("PUBLISH c {}", "m".repeat(50_000));
    wait_until("the subscriber is disconnected", || {
        publisher.call_pipeline([&publish_command; 20])[19].as_i64() == Some(0)
    });
    assert_eq!(publisher.get_info_int("client_output_buffer_limit_disconnections"), 1);
}

#[test]
fn keyspace_events_report_writes_and_expiry() {
    let server = start_kvd(&["--notify-keyspace-events", "KAn"]);
    let mut subscriber = server.connect();
    let mut client = server.connect();
    subscriber.call("PSUBSCRIBE __keyspace@0__:*");
    client.call_pipeline(["RPUSH k a", "LPOP k", "GET k", "SET k v PX 1"]);
    for event in ["new", "rpush", "lpop", "del", "new", "set", "expire", "expired"] {
        subscriber.assert_next_reply(&format!("['pmessage', ..., '__keyspace@0__:k', '{event}']"));
    }
}

#[test]
fn tracked_key_is_invalidated_once() {
    let server = start_kvd(&[]);
    let mut tracking_client = server.connect().with_resp3();
    let mut writer = server.connect();
    tracking_client.assert_transcript("CLIENT TRACKING ON => OK\nMGET a b => [nil, nil]");
    writer.call_pipeline(["SET a 1", "SET a 2", "SET unread 1", "SET b 1", "FLUSHALL"]);
    [">['invalidate', ['a']]", ">['invalidate', ['b']]", ">['invalidate', nil]"]
        .into_iter()
        .for_each(|push| tracking_client.assert_next_reply(push));
    tracking_client.assert_reply("PING", "PONG");
}

#[test]
fn unblocked_command_replies_before_it_invalidates() {
    let server = start_kvd(&[]);
    let mut tracking_client = server.connect().with_resp3();
    let mut writer = server.connect();
    tracking_client.assert_transcript("CLIENT TRACKING ON => OK\nLLEN done => 0");
    tracking_client.send("BLMOVE jobs done LEFT LEFT 0");
    wait_until("the client blocks", || writer.get_info_int("blocked_clients") == 1);
    writer.assert_reply("RPUSH jobs a", "1");
    ["'a'", ">['invalidate', ['done']]"]
        .into_iter()
        .for_each(|reply| tracking_client.assert_next_reply(reply));
}

#[test]
fn prefixes_are_broadcast_to_a_resp2_listener() {
    let server = start_kvd(&[]);
    let mut subscriber = server.connect();
    let mut client = server.connect();
    let id = subscriber.call_int("CLIENT ID");
    subscriber.call("SUBSCRIBE __redis__:invalidate");
    client.assert_transcript(&format!(
        "
        CLIENT TRACKING ON BCAST PREFIX user PREFIX user:1 => -ERR Prefix 'user' overlaps with another provided prefix 'user:1'...
        CLIENT TRACKING ON BCAST PREFIX user: REDIRECT {id} => OK
        MSET user:2 a other b user:1 c => OK
        "
    ));
    subscriber.assert_next_reply("['message', '__redis__:invalidate', ['user:1', 'user:2']]");
}
