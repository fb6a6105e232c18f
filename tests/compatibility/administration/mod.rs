//! Transcripts of administrative commands. kvd and the peer that defines a command must both give the expected
//! replies.

use crate::common::*;

struct Transcript {
    text: &'static str,
    peer: Peer,
    /// The first major and minor version of `peer` that gives these replies.
    min_version: [u32; 2],
}

const TRANSCRIPTS: &[Transcript] = &[
    Transcript { text: include_str!("acl_databases.txt"), peer: Peer::Valkey, min_version: [9, 2] },
    Transcript { text: include_str!("acl_roles.txt"), peer: Peer::Valkey, min_version: [9, 2] },
    Transcript { text: include_str!("client_filters.txt"), peer: Peer::Valkey, min_version: [9, 1] },
    Transcript { text: include_str!("clients.txt"), peer: Peer::Redis, min_version: [8, 8] },
    Transcript { text: include_str!("command_log.txt"), peer: Peer::Valkey, min_version: [9, 1] },
    Transcript { text: include_str!("hot_keys.txt"), peer: Peer::Redis, min_version: [8, 12] },
    Transcript { text: include_str!("server.txt"), peer: Peer::Valkey, min_version: [9, 1] },
];

#[test]
fn kvd_gives_the_expected_replies() {
    for transcript in TRANSCRIPTS {
        start_kvd(&[]).connect().assert_transcript(transcript.text);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_give_the_expected_replies() {
    for Transcript { text, peer, min_version } in TRANSCRIPTS {
        let server = peer.prepare_server().start();
        let mut client = server.connect();
        let version = client.get_info_field(&format!("{}_version", peer.name()));
        if version.split('.').map(|part| part.parse::<u32>().unwrap()).ge(*min_version) {
            client.assert_transcript(text);
        } else {
            let title = text.lines().next().unwrap();
            eprintln!("not run on {} {version}, as it needs {min_version:?}: {title}", peer.name());
        }
    }
}

fn assert_overwrite_events(server: &Server) {
    let mut client = server.connect();
    let mut subscriber = server.connect();
    client.assert_transcript(
        "CONFIG SET notify-keyspace-events coaE => OK
         CONFIG GET notify-keyspace-events => ['notify-keyspace-events', 'aocE']",
    );
    subscriber.call("PSUBSCRIBE *");
    for (command, events) in [
        ("MSET a 1 b 1", &[][..]),
        ("INCR a", &[]),
        ("SET a 2", &["overwritten"]),
        ("SADD set x", &[]),
        ("SUNIONSTORE a set", &["overwritten", "type_changed"]),
        ("COPY set a REPLACE", &["overwritten"]),
        ("RENAME b a", &["overwritten", "type_changed"]),
        ("RENAME set a", &["overwritten", "type_changed"]),
        ("SET a 3", &["overwritten", "type_changed"]),
    ] {
        client.call_pipeline([command, "PUBLISH end ''"]);
        for event in events {
            subscriber.assert_next_reply(&format!("['pmessage', '*', '__keyevent@0__:{event}', 'a']"));
        }
        subscriber.assert_next_reply("['pmessage', '*', 'end', '']");
    }
}

#[test]
fn kvd_publishes_overwrite_events() {
    assert_overwrite_events(&start_kvd(&[]));
}

#[test]
#[ignore = "needs Redis"]
fn redis_publishes_the_same_overwrite_events() {
    assert_overwrite_events(&Peer::Redis.prepare_server().start());
}
