//! Hellos that no sentinel of the group sent.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread;

use kvd_resp::Reply;
use kvd_testkit::{Client, Peer, Port, Server, ServerBuilder, Value, wait_until};

use crate::failover_group::*;
use crate::{SENTINEL_ID_A, SENTINEL_ID_B};

fn publish_hello(node: &Server, hello: &str) {
    node.connect().assert_reply(&format!("PUBLISH __sentinel__:hello {hello}"), "...");
}

#[test]
fn forged_hellos_on_a_server_are_ignored() {
    let mut group = Group::start();
    let foreign_port = Port::reserve();
    let unused_ports = [(); 3].map(|()| Port::reserve());
    let listener = TcpListener::bind(foreign_port.address()).unwrap();
    listener.set_nonblocking(true).unwrap();
    let master = group.servers[0].port();
    let replica = group.servers[1].port();
    let peer_port = group.sentinels[1].port();
    let id = group.sentinels[1].connect().call_text("SENTINEL MYID");
    let max_epoch = i64::MAX;
    let hellos = [
        format!("127.0.0.1,{peer_port},{id},9,g,127.0.0.1,{foreign_port},9"),
        format!("127.0.0.1,{peer_port},{id},9,g,127.0.0.1,{replica},9"),
        format!("127.0.0.1,{peer_port},{id},{max_epoch},g,127.0.0.1,{master},0"),
        format!("127.0.0.1,{peer_port},{id},{max_epoch},g,127.0.0.1,{master},{max_epoch}"),
        format!("127.0.0.1,{peer_port},{SENTINEL_ID_A},0,g,127.0.0.1,{master},0"),
        format!("127.0.0.1,{replica},{SENTINEL_ID_B},0,g,127.0.0.1,{master},0"),
    ];
    hellos.iter().for_each(|hello| publish_hello(&group.servers[0], hello));
    for port in &unused_ports {
        publish_hello(
            &group.servers[0],
            &format!("127.0.0.1,{port},id{port},9,g,127.0.0.1,{foreign_port},9"),
        );
    }
    for sentinel in [&group.sentinels[0], &group.sentinels[2]] {
        let expected_reply = format!("[...'unconfirmed-hellos', '...{}...']", unused_ports[2].address());
        sentinel.connect().wait_for_reply("SENTINEL MASTER g", &expected_reply);
        assert_eq!(
            ["config-epoch", "num-slaves", "num-other-sentinels"].map(|name| get_group_field(sentinel, name)),
            ["0", "2", "2"]
        );
        assert!(
            !sentinel.read_log().contains("+switch-master") && !sentinel.read_log().contains("-dup-sentinel")
        );
    }
    assert!(listener.accept().is_err(), "a sentinel connected to the foreign server");
    group.crash_and_restart_master();
}

#[test]
fn huge_epoch_from_a_sentinels_client_does_not_block_elections() {
    let mut group = Group::start();
    let master = group.servers[0].port();
    let max_epoch = i64::MAX;
    let peer_port = group.sentinels[1].port();
    let id = group.sentinels[1].connect().call_text("SENTINEL MYID");
    publish_hello(
        &group.sentinels[0],
        &format!("127.0.0.1,{peer_port},{id},{max_epoch},g,127.0.0.1,{master},{max_epoch}"),
    );
    for sentinel_index in [0, 0, 1] {
        let request =
            format!("SENTINEL IS-MASTER-DOWN-BY-ADDR 127.0.0.1 {master} {max_epoch} {SENTINEL_ID_A}");
        group.sentinels[sentinel_index].connect().assert_reply(&request, "[0, '*', 0]");
    }
    group.crash_and_restart_master();
}

const SENTINEL_PASSWORD: &str = "between-us";

/// A listener that records the requests that it receives.
struct MockServer {
    port: Port,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockServer {
    fn start(write_reply: impl Fn(&[&[u8]], &mut Reply) + Clone + Send + 'static) -> Self {
        let mock = MockServer { port: Port::reserve(), requests: Arc::default() };
        let listener = TcpListener::bind(mock.port.address()).unwrap();
        let requests = mock.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let write_reply = write_reply.clone();
                let requests = requests.clone();
                thread::spawn(move || {
                    let mut input = Vec::new();
                    let mut buffer = [0; 4096];
                    while let Ok(length @ 1..) = stream.read(&mut buffer) {
                        input.extend(&buffer[..length]);
                        while let Some((request, length)) = Value::parse(&input).unwrap() {
                            input.drain(..length);
                            let args =
                                Vec::from_iter(request.as_list().unwrap().iter().filter_map(Value::as_bytes));
                            requests.lock().unwrap().push(String::from_utf8_lossy_owned(args.join(&b' ')));
                            let mut reply = Reply::default();
                            write_reply(&args, &mut reply);
                            let _ = stream.write_all(&reply.bytes);
                        }
                    }
                });
            }
        });
        mock
    }

    /// Replies like a sentinel with `id` that monitors `master` in epoch 9.
    fn start_sentinel(id: String, master: SocketAddr) -> Self {
        Self::start(move |args, reply| match args {
            [b"PING"] => reply.write_status("PONG"),
            [_, b"myid"] => reply.write_bulk(&id),
            [_, b"master", _] => {
                reply.write_bulk_array(["config-epoch", "9", "sentinel-process", "1-1", "voter", "1"])
            }
            [_, b"get-master-addr-by-name", _] => {
                reply.write_bulk_array([master.ip().to_string(), master.port().to_string()])
            }
            _ => reply.write_ok(),
        })
    }

    fn count_requests(&self, text: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|request| request.contains(text)).count()
    }
}

fn check_hello_does_not_leak_sentinel_password(create_server: impl Fn() -> ServerBuilder) {
    let mut group = Group::start_with(
        |_| create_server(),
        |_, config| prepare_kvsentinel(config).password(SENTINEL_PASSWORD),
    );
    let master = group.servers[0].address();
    let real_sentinel = group.sentinels[1].address();
    // The relay forwards each challenge to a real sentinel, with that sentinel's address.
    let relay = MockServer::start(move |args, reply| match args {
        [b"SENTINEL", b"PROVE", _, user, nonce] => {
            let address = real_sentinel.to_string();
            let proofs = Client::connect(real_sentinel).call_args(&[
                b"SENTINEL",
                &b"PROVE"[..],
                address.as_bytes(),
                user,
                nonce,
            ]);
            reply.write_bulk_array(proofs.as_list().unwrap().iter().map(|proof| proof.as_bytes().unwrap()));
        }
        _ => reply.write_ok(),
    });
    let mock_sentinel = MockServer::start_sentinel(SENTINEL_ID_B.into(), master);
    let known_id = group.sentinels[2].connect().call_text("SENTINEL MYID");
    wait_until("both senders are reported", || {
        for (mock, id) in
            [(&relay, SENTINEL_ID_A), (&mock_sentinel, SENTINEL_ID_B), (&mock_sentinel, &known_id)]
        {
            publish_hello(
                &group.servers[0],
                &format!("127.0.0.1,{},{id},0,g,127.0.0.1,{},0", mock.port, master.port()),
            );
        }
        let reply = kvd_testkit::render_reply(&group.sentinels[0].connect().call("SENTINEL MASTER g"));
        [&relay, &mock_sentinel]
            .iter()
            .all(|mock| reply.contains(&format!("{}: it has neither logged in", mock.port)))
    });
    assert!(group.sentinels.iter().all(|sentinel| get_group_field(sentinel, "num-other-sentinels") == "2"));
    let request = format!("SENTINEL PROVE {} default nonce", relay.port.address());
    Client::connect(real_sentinel)
        .assert_reply(&request, "-ERR This sentinel has not announced that address");
    group.crash_and_restart_master();
    for mock in [relay, mock_sentinel] {
        assert!(mock.count_requests("PROVE") > 0);
        assert_eq!([SENTINEL_PASSWORD, PASSWORD].map(|password| mock.count_requests(password)), [0, 0]);
    }
}

#[test]
fn hello_does_not_leak_sentinel_password() {
    check_hello_does_not_leak_sentinel_password(prepare_kvd);
}

#[test]
#[ignore = "needs Valkey"]
fn hello_on_a_valkey_server_does_not_leak_sentinel_password() {
    check_hello_does_not_leak_sentinel_password(|| Peer::Valkey.prepare_server());
}

#[test]
fn hello_from_untrusted_sender_does_not_switch_master() {
    let mut master = start_data_node(prepare_unprotected_kvd(), None);
    let replica = start_data_node(prepare_unprotected_kvd(), Some(&master));
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
    sentinel.connect().wait_for_reply("SENTINEL REPLICAS g", "[[...'master-link-status', 'ok'...]]");
    let fake_master = MockServer::start(|_, reply| reply.write_ok());
    for (id, announced_master, is_master_down) in
        [(SENTINEL_ID_A, replica.address(), false), (SENTINEL_ID_B, fake_master.port.address(), true)]
    {
        if is_master_down {
            master.kill();
            sentinel.wait_for_log("+sdown master");
        }
        let mock_sentinel = MockServer::start_sentinel(id.into(), announced_master);
        wait_until("the sender has received several verification requests", || {
            publish_hello(
                &replica,
                &format!("127.0.0.1,{},{id},9,g,127.0.0.1,{},9", mock_sentinel.port, announced_master.port()),
            );
            mock_sentinel.count_requests("myid") > 2
        });
        assert_eq!(
            (get_master_port(&sentinel), get_group_field(&sentinel, "config-epoch")),
            (master.port(), "0".into())
        );
    }
    assert_eq!(fake_master.count_requests(""), 0);
}

#[test]
fn hello_with_a_voters_id_does_not_change_that_id() {
    let group = Group::start();
    let id = group.sentinels[0].connect().call_text("SENTINEL MYID");
    let master = group.servers[0].address();
    let mock_sentinel = MockServer::start_sentinel(id.clone(), master);
    wait_until("the duplicate is reported", || {
        publish_hello(
            &group.servers[0],
            &format!("127.0.0.1,{},{id},0,g,127.0.0.1,{},0", mock_sentinel.port, master.port()),
        );
        kvd_testkit::render_reply(&group.sentinels[0].connect().call("SENTINEL MASTER g"))
            .contains("duplicate-id")
    });
    assert_eq!(group.sentinels[0].connect().call_text("SENTINEL MYID"), id);
}

#[test]
fn sentinels_with_separate_acl_users_discover_each_other() {
    let users = String::from_iter((0..3).map(|index| format!("user peer{index} on >pass{index} &* +@all\n")));
    let mut group = Group::start_with(
        |_| prepare_kvd(),
        |index, config| {
            let login = format!("sentinel sentinel-user peer{index}\nsentinel sentinel-pass pass{index}\n");
            prepare_kvsentinel(&format!("{config}{users}{login}")).password(SENTINEL_PASSWORD)
        },
    );
    group.crash_and_restart_master();
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn sentinels_without_prove_command_are_discovered_by_their_login() {
    let create_sentinel = |index: usize, config: &str| match Peer::ALL.get(index) {
        Some(peer) => peer.prepare_sentinel(config).password(SENTINEL_PASSWORD),
        None => prepare_kvsentinel(config).password(SENTINEL_PASSWORD),
    };
    let group = Group::start_with(|_| prepare_kvd(), create_sentinel);
    group.sentinels[2].connect().wait_for_reply("SENTINEL CKQUORUM g", "OK 3 usable...");
}
