//! The order of keyspace events, which is that of Redis 8.8.

use crate::common::*;

#[test]
fn rename_move_and_copy_emit_the_new_event_first() {
    let server = start_kvd(&["--notify-keyspace-events", "Egn"]);
    let mut client = server.connect();
    let mut subscriber = server.connect();
    client.assert_reply("MSET a 1 b 2 c 3", "OK");
    subscriber.assert_reply("PSUBSCRIBE *", "['psubscribe', '*', 1]");
    for (command, events) in [
        ("RENAME a b", &["0__:new', 'b", "0__:rename_from', 'a", "0__:rename_to', 'b"][..]),
        ("COPY b c REPLACE", &["0__:new', 'c", "0__:copy_to', 'c"]),
        ("MOVE c 1", &["1__:new', 'c", "0__:move_from', 'c", "1__:move_to', 'c"]),
    ] {
        client.call(command);
        events.iter().for_each(|event| {
            subscriber.assert_next_reply(&format!("['pmessage', '*', '__keyevent@{event}']"))
        });
    }
}
