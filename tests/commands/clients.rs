//! CLIENT commands, idle timeouts and I/O threads.

use crate::common::*;

#[test]
fn clients_are_listed_and_closed() {
    let server = start_kvd(&[]);
    let mut worker = server.connect();
    let mut admin = server.connect();
    worker.assert_transcript(
        "
        CLIENT SETNAME 'a b' => -ERR Client names cannot contain spaces...
        CLIENT SETNAME worker => OK
        CLIENT SETINFO lib-name test => OK
        SELECT 2 => OK
        ",
    );
    let id = worker.call_int("CLIENT ID");
    admin.assert_reply(
        &format!("CLIENT LIST ID {id}"),
        "'id=...name=worker ...db=2 ...cmd=client|id ...lib-name=test ...'",
    );
    admin.assert_reply(&format!("CLIENT KILL TYPE normal ID {id}"), "1");
    assert_eq!(worker.wait_until_closed(), b"");
    admin.assert_reply("CLIENT KILL 127.0.0.1:1", "-ERR No such client");
}

#[test]
fn replies_can_be_skipped() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.send_raw("CLIENT REPLY SKIP\r\nINCR n\r\nINCR n\r\nCLIENT REPLY OFF\r\nINCR n\r\nCLIENT REPLY ON\r\nINCR n\r\n");
    ["2", "OK", "4"].into_iter().for_each(|reply| client.assert_next_reply(reply));
}

#[test]
fn write_pause_blocks_writes_in_order_and_allows_reads() {
    let server = start_kvd(&[]);
    let mut writer = server.connect();
    let mut admin = server.connect();
    admin.assert_reply("CLIENT PAUSE 600000 WRITE", "OK");
    writer.send_raw("SET k v\r\nGET k\r\n");
    wait_until("the writer is blocked", || admin.get_info_int("blocked_clients") == 1);
    admin.assert_transcript("GET k => nil\nCLIENT UNPAUSE => OK");
    ["OK", "'v'"].into_iter().for_each(|reply| writer.assert_next_reply(reply));
    admin.assert_transcript("CLIENT PAUSE 20 => OK\nDEL k => 1");
}

#[test]
fn blocked_client_can_be_unblocked_or_disconnect() {
    let server = start_kvd(&[]);
    let mut blocked_client = server.connect();
    let mut admin = server.connect();
    let id = blocked_client.call_int("CLIENT ID");
    blocked_client.send_raw("BLPOP list 0\r\nBLPOP list 0\r\n");
    admin.wait_for_reply(&format!("CLIENT UNBLOCK {id} ERROR"), "1");
    blocked_client.assert_next_reply("-UNBLOCKED ...");
    wait_until("the second request blocks", || admin.get_info_int("blocked_clients") == 1);
    drop(blocked_client);
    wait_until("no client is blocked", || admin.get_info_int("blocked_clients") == 0);
    admin.assert_transcript("RPUSH list a => 1\nLLEN list => 1");
}

#[test]
fn idle_clients_time_out_and_maxclients_is_enforced() {
    let server = start_kvd(&[]);
    let mut subscriber = server.connect().with_resp3();
    subscriber.call("SUBSCRIBE c");
    subscriber.assert_reply("CONFIG SET timeout 1", "OK");
    assert_eq!(server.connect().wait_until_closed(), b"");
    subscriber.assert_reply("CONFIG SET maxclients 1", "OK");
    assert_eq!(
        Client::connect(server.address()).wait_until_closed(),
        b"-ERR max number of clients reached\r\n"
    );
}

#[test]
fn multiple_io_threads_keep_one_command_order() {
    let server = start_kvd(&["--io-threads", "4", "--io-threads-always-active", "yes"]);
    let mut subscribers = [(); 4].map(|()| server.connect());
    subscribers
        .iter_mut()
        .for_each(|subscriber| subscriber.assert_reply("SUBSCRIBE news", "['subscribe', 'news', 1]"));
    std::thread::scope(|scope| {
        for mut client in (0..8).map(|_| server.connect()) {
            scope.spawn(move || (0..20).for_each(|_| _ = client.call_pipeline(["INCR n"; 100])));
        }
    });
    server.connect().assert_transcript("GET n => '16000'\nPUBLISH news x => 4");
    subscribers.iter_mut().for_each(|subscriber| subscriber.assert_next_reply("['message', 'news', 'x']"));
    assert_eq!(server.connect().get_info_int("io_threads_in_use"), 4);
}

#[test]
fn extra_io_threads_stay_idle_without_load() {
    let half_core_count = (std::thread::available_parallelism().unwrap().get() / 2).clamp(1, 8);
    for (flags, expected_count) in [(&[][..], half_core_count), (&["--io-threads", "3"], 3)] {
        let server = start_kvd(flags);
        assert_eq!(server.connect().get_info_field("io_threads"), expected_count.to_string());
        wait_until("one thread is in use", || server.connect().get_info_int("io_threads_in_use") == 1);
    }
}

#[test]
fn deferred_replies_are_skipped_too() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut other_client = server.connect();
    for command in ["FLUSHALL", "SAVE", "WAIT 1 1", "BLPOP list 0.001"] {
        client.assert_reply("DEBUG POPULATE 2000", "OK");
        client.send_raw(format!("CLIENT REPLY SKIP\r\n{command}\r\n"));
        client.assert_reply("ECHO next", "'next'");
    }
    client.send_raw("CLIENT REPLY OFF\r\nBLPOP list 0\r\n");
    wait_until("the client is blocked", || other_client.get_info_int("blocked_clients") == 1);
    other_client.assert_reply("RPUSH list a", "1");
    client.assert_transcript("CLIENT REPLY ON => OK\nLLEN list => 0");
}

#[test]
fn blocked_client_is_exempt_from_the_idle_timeout() {
    let server = start_kvd(&["--timeout", "2"]);
    let mut worker = server.connect();
    let mut idle_client = server.connect();
    worker.send("BLPOP list 0");
    idle_client.wait_until_closed();
    let mut producer = server.connect();
    producer.assert_reply("RPUSH list a", "1");
    worker.assert_next_reply("['list', 'a']");
    // Idle clients are closed in the same periodic task that expires keys.
    producer.assert_reply("SET volatile v PX 150", "OK");
    producer.wait_for_reply("DBSIZE", "0");
    worker.assert_reply("PING", "PONG");
}

#[test]
fn filters_select_among_several_clients() {
    let server = start_kvd(&[]);
    let mut admin = server.connect();
    let mut clients = ["a", "b", "c", "d"].map(|name| {
        let mut client = server.connect();
        client.assert_reply(&format!("CLIENT SETNAME {name}"), "OK");
        client
    });
    let [a, b, c, d] = clients.each_mut().map(|client| client.call_int("CLIENT ID"));
    admin.assert_reply(&format!("CLIENT LIST ID {b} {a}"), "'...name=b ...name=a ...'");
    admin.wait_for_reply("CLIENT LIST IDLE 1", "'...name=a ...name=d ...'");
    // Without an ID, the filter would select every client.
    admin.assert_reply("CLIENT KILL NOT-ID TYPE normal", "-ERR client-id should be greater than 0");
    admin.assert_reply(&format!("CLIENT KILL ID {a} {b} ID {c} NOT-ID {b} {d} NOT-NAME a"), "1");
    clients[2].wait_until_closed();
    admin.assert_reply("CLIENT KILL NOT-NAME a NOT-NAME b", "1");
    clients[3].wait_until_closed();
    clients[..2].iter_mut().for_each(|client| client.assert_reply("PING", "PONG"));
}
