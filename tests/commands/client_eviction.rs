//! `maxmemory-clients`.

use std::io::Write;
use std::net::TcpStream;

use crate::common::*;

const MIB: usize = 1 << 20;

/// Sends the first `byte_count` bytes of a larger value. The server may close the connection meanwhile.
fn send_incomplete_request(server: &Server, byte_count: usize) -> TcpStream {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    let header = format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${}\r\n", byte_count + 1);
    let _ = socket.write_all((header + &"x".repeat(byte_count)).as_bytes());
    socket
}

fn wait_for_eviction_count(client: &mut Client, expected_count: i64) {
    wait_until("the clients are evicted", || client.get_info_int("evicted_clients") >= expected_count);
    assert_eq!(client.get_info_int("evicted_clients"), expected_count);
}

/// Makes the connection hold 2 MiB in a transaction.
fn queue_large_transaction(client: &mut Client) {
    client.assert_reply("MULTI", "OK");
    client.assert_reply(&format!("SET k {}", "x".repeat(2 * MIB)), "QUEUED");
}

#[test]
fn largest_client_is_evicted_first() {
    let server = start_kvd(&["--maxmemory", "100mb"]);
    let mut admin = server.connect();
    let mut smaller_client = server.connect();
    queue_large_transaction(&mut smaller_client);
    let _larger_client = send_incomplete_request(&server, 10 * MIB);
    wait_until("the request is buffered", || admin.get_info_int("mem_clients_normal") > 12 * MIB as i64);
    admin.assert_reply("CONFIG SET maxmemory-clients 8%", "OK");
    wait_for_eviction_count(&mut admin, 1);
    server.wait_for_log("(maxmemory-clients is 8388608 bytes)");
    smaller_client.assert_reply("EXEC", "[OK]");
}

#[test]
fn every_kind_of_client_memory_counts() {
    let server = start_kvd(&[]);
    let mut admin = server.connect();
    let name = "x".repeat(2 * MIB);
    let commands = ["SUBSCRIBE", "SSUBSCRIBE", "WATCH", "CLIENT SETNAME", "CLIENT TRACKING ON BCAST PREFIX"];
    let mut clients = commands.map(|command| {
        let mut client = server.connect();
        client.call(&format!("{command} {name}"));
        client
    });
    admin.assert_reply("CONFIG SET maxmemory-clients 1mb", "OK");
    clients.iter_mut().for_each(|client| _ = client.wait_until_closed());
    wait_for_eviction_count(&mut admin, 5);
}

#[test]
fn subscriber_that_does_not_read_is_evicted() {
    let server = start_kvd(&["--maxmemory-clients", "4mb", "--client-output-buffer-limit", "pubsub 0 0 0"]);
    let mut publisher = server.connect();
    let mut subscriber = server.connect();
    subscriber.call("SUBSCRIBE news");
    let command = format!("PUBLISH news {}", "x".repeat(MIB / 4));
    wait_until("there is no subscriber", || publisher.call_int(&command) == 0);
    wait_for_eviction_count(&mut publisher, 1);
}

#[test]
fn released_memory_does_not_count() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut admin = server.connect();
    let name = "x".repeat(2 * MIB);
    for command in ["SUBSCRIBE", "UNSUBSCRIBE", "WATCH", "SET k"] {
        client.call(&format!("{command} {name}"));
    }
    client.assert_reply("UNWATCH", "OK");
    client.call(&format!("SET k {name}"));
    wait_until("the buffers are released", || admin.get_info_int("mem_clients_normal") < MIB as i64 / 4);
}

#[test]
fn exempt_clients_and_replication_links_are_not_evicted() {
    let master = start_kvd(&["--maxmemory-clients", "1mb"]);
    let replica = prepare_kvd().args(["--maxmemory-clients", "1mb"]).replica_of(&master).start();
    replica.wait_for_master_link();
    let mut admin = master.connect();
    let mut exempt_client = master.connect();
    exempt_client.assert_reply("CLIENT NO-EVICT ON", "OK");
    queue_large_transaction(&mut exempt_client);
    let _evicted_client = send_incomplete_request(&master, 2 * MIB);
    wait_for_eviction_count(&mut admin, 1);
    exempt_client.assert_reply("EXEC", "[OK]");
    replica.connect().wait_for_reply("STRLEN k", "2097152");
    assert_eq!(replica.connect().get_info_int("evicted_clients"), 0);
    assert_eq!([admin.get_info_int("sync_full"), admin.get_info_int("evicted_clients")], [1, 1]);
}
