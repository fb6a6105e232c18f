//! Unmodified client libraries that have their default settings and know only the sentinels.

use kvd_testkit::{ClientLibrary, Server, Writer, WriterOptions, wait_until};

use crate::failover_group::{Group, PASSWORD, prepare_kvd, prepare_kvsentinel};

fn wait_for_more_acks(writer: &mut Writer) {
    let expected_count = writer.read_ack_times().len() + 50;
    wait_until("writes are acknowledged", || writer.read_ack_times().len() >= expected_count);
}

fn assert_client_survives_failover(library: ClientLibrary) {
    let mut group =
        Group::start_with(|_| prepare_kvd(), |_, config| prepare_kvsentinel(config).password(PASSWORD));
    let sentinels = &Vec::from_iter(group.sentinels.iter().map(Server::address));
    let options =
        WriterOptions { group_name: "g", password: PASSWORD, sentinels, key: "numbers", setup_code: None };
    let mut writer = Writer::spawn(library, &options);
    wait_for_more_acks(&mut writer);
    group.servers[0].kill();
    wait_for_more_acks(&mut writer);
    let mut master = group.servers[group.wait_for_new_master(0)].connect();
    assert_eq!(writer.count_lost_writes(&mut master), 0);
}

#[test]
#[ignore = "needs Python with tests/clients/requirements.txt installed"]
fn redis_py_continues_writing_after_a_master_crash() {
    assert_client_survives_failover(ClientLibrary::RedisPy);
}

#[test]
#[ignore = "needs Node, and npm ci in tests/clients"]
fn ioredis_continues_writing_after_a_master_crash() {
    assert_client_survives_failover(ClientLibrary::Ioredis);
}

#[test]
#[ignore = "needs Node, and npm ci in tests/clients"]
fn node_redis_continues_writing_after_a_master_crash() {
    assert_client_survives_failover(ClientLibrary::NodeRedis);
}
