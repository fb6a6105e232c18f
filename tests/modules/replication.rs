//! The replication of a module's effects, and the commit barrier.

use std::time::Duration;

use crate::common::{render_reply, wait_until};
use crate::failover_group::Group;
use crate::failover_group::load::WriteLoad;
use crate::prepare_kvd_with_module;

#[test]
fn only_what_a_module_replicates_reaches_replicas_and_the_aof() {
    let mut master = prepare_kvd_with_module("basic").args(["--appendonly", "yes"]).start();
    let replica = prepare_kvd_with_module("basic").replica_of(&master).start();
    replica.wait_for_master_link();
    master.connect().assert_transcript(
        r#"basic.add set a => 1
           # It is replicated although it fails, which must not halt the replica.
           basic.add set => -ERR wrong number of arguments ...
           basic.total incr => 1
           basic.call v SET local 1 => OK
           basic.call v EVAL "redis.call('SET', 'local', 2) redis.call('SET', 'local', 3)" 0 => nil
           basic.call !v INCR counter => 1
           basic.call !v basic.add set b => 1
           basic.call v basic.add local-set a => 1
           WAIT 1 0 => 1"#,
    );
    master.restart();
    for server in [&master, &replica] {
        let mut client = server.connect();
        client.wait_for_reply("SCARD set", "2");
        client.assert_transcript("basic.total get => 1\nGET counter => '1'\nEXISTS local local-set => 0");
    }
    replica.connect().assert_reply("basic.add set c", "-READONLY ...");
}

#[test]
fn replies_wait_until_a_module_write_is_committed() {
    let group = Group::start_with_servers(|_| prepare_kvd_with_module("basic"));
    group.keep_members(0);
    let master = &group.servers[0];
    group.block_replicas(0);
    let [mut writer, mut reader] = [master.connect(), master.connect()];
    writer.send("basic.total incr");
    wait_until("the write has run", || {
        master.connect().call_text("INFO commandstats").contains("basic.total|incr")
    });
    reader.send("basic.total get");
    for client in [&mut writer, &mut reader] {
        assert_eq!(client.receive_with_timeout(Duration::from_millis(100)).as_ref().map(render_reply), None);
    }
    group.allow_replicas(0);
    writer.assert_next_reply("1");
    reader.assert_next_reply("1");
}

#[test]
fn killed_master_loses_no_acknowledged_module_write() {
    let mut group = Group::start_with_servers(|_| prepare_kvd_with_module("basic"));
    let mut load = WriteLoad::start_with_command(&group, "basic.add");
    let new_master = load.crash_master(&mut group, 0);
    load.assert_no_lost_writes(&group.servers[new_master]);
    let expected_digest = render_reply(&group.servers[new_master].connect().call("DEBUG DIGEST"));
    group.servers.iter().for_each(|server| server.connect().wait_for_reply("DEBUG DIGEST", &expected_digest));
}
