//! State files on a full file system, and the temporary files that SIGKILL leaves behind.

use super::*;

#[test]
#[ignore = "needs unshare, ip and user namespaces"]
fn state_files_are_replaced_on_a_full_file_system() {
    let script = r#"
        mkdir small && mount -t tmpfs -o size=1m tmpfs small
        start_server() { port=$1; shift; "$KVD" --port $port --dir small --dbfilename $port.rdb --save '' \
            --appendonly no "$@" >>$port.log & }
        has_members() { "$KVD" cli -p 26379 SENTINEL MASTER g | grep -A1 -x sync-members | grep -qx $1; }
        start_server 7001
        start_server 7002 --replicaof 127.0.0.1 7001
        start_server 7003 --replicaof 127.0.0.1 7001
        echo 'sentinel monitor g 127.0.0.1 7001 1' >sentinel.conf
        "$KVSENTINEL" sentinel.conf --dir small >sentinel.log &
        retry has_members 3
        # This writer takes every block that becomes free.
        (while :; do cat /dev/zero >>small/filler 2>/dev/null || sleep 0.01; done) &
        retry sh -c '[ $(stat -f -c %a small) = 0 ]'
        has_master() { "$KVD" cli -p 26379 SENTINEL GET-MASTER-ADDR-BY-NAME g | grep -qx $1; }
        for port in 7002 7003 7001 7002; do
            cat small/*.state >previous.state
            cat small/$port.group >previous.group
            retry "$KVSENTINEL" failover --to 127.0.0.1:$port >/dev/null
            retry has_master $port
            retry has_members 3
            retry sh -c "! cmp small/*.state previous.state && ! cmp small/$port.group previous.group"
            "$KVD" cli -p $port INCR counter
        done
        cat *.log
    "#;
    let output = run_in_namespaces(script, &[]);
    assert!(output.starts_with("1\n2\n3\n4\n") && !output.contains("cannot write"), "{output}");
}

/// Creates the files, restarts the daemon, and checks which of them remain.
fn assert_cleanup(daemon: &mut Server, temporary_names: &[&str], other_names: &[&str]) {
    daemon.kill();
    for name in temporary_names.iter().chain(other_names) {
        fs::write(daemon.dir().join(name), "data").unwrap();
    }
    daemon.restart();
    for name in temporary_names.iter().chain(other_names) {
        assert_eq!(daemon.dir().join(name).exists(), other_names.contains(name), "{name}");
    }
}

#[test]
fn a_start_removes_only_its_own_temporary_files() {
    let builder = ServerBuilder::server(KVD).config("kvd.conf", "aclfile users.acl").file("users.acl", "");
    assert_cleanup(
        &mut builder.start(),
        &[
            ".dump.rdb.aB3dE9",
            ".dump.group.aB3dE9",
            ".kvd.conf.aB3dE9",
            ".users.acl.aB3dE9",
            "appendonlydir/.appendonly.aof.snapshots.aB3dE9",
            "appendonlydir/.appendonly.aof.manifest.aB3dE9",
            "appendonlydir/appendonly.aof.7.unfinished",
            "appendonlydir/appendonly.aof.7.base.rdb",
        ],
        &[".other.rdb.aB3dE9", ".dump.rdb.backup", ".dump.rdb.270107", ".dump.rdb.old", "dump.rdb.aB3dE9"],
    );
    let mut sentinel = prepare_sentinel().start();
    let state_name = format!(".sentinel-{}.state.aB3dE9", sentinel.port());
    assert_cleanup(&mut sentinel, &[&state_name, ".sentinel.conf.aB3dE9"], &[".sentinel-1.state.aB3dE9"]);
}

#[test]
fn sigkill_during_a_save_or_a_first_aof_rewrite_leaves_no_copy_of_the_data() {
    fn contains_value(path: &Path) -> bool {
        match fs::read_dir(path) {
            Ok(entries) => entries.flatten().any(|entry| contains_value(&entry.path())),
            Err(_) => String::from_utf8_lossy_owned(fs::read(path).unwrap_or_default()).contains("my-value"),
        }
    }
    for command in ["SAVE", "CONFIG SET appendonly yes"] {
        let mut interrupted_count = 0;
        for operation in 1..20 {
            let disk = Disk::default();
            let mut server = ServerBuilder::server(KVD).args(["--appendonly", "no"]).disk(&disk).start();
            let mut client = server.connect();
            client.assert_reply("SET key my-value", "OK");
            disk.kill_at(disk.get_operation_count() + operation);
            let _ = client.try_call(command);
            wait_until("the command ends or the server is killed", || {
                client.try_call("INFO persistence").map_or(true, |info| {
                    let info = render_reply(&info);
                    info.contains("aof_rewrite_in_progress:0") && info.contains("aof_rewrite_scheduled:0")
                })
            });
            server.kill();
            disk.kill_at(0);
            interrupted_count += usize::from(contains_value(server.dir()));
            server.restart();
            server.connect().assert_transcript("FLUSHALL => OK\nSAVE => OK");
            assert!(!contains_value(server.dir()), "{command}, killed at operation {operation}");
        }
        assert!(interrupted_count > 0, "{command} never wrote the value");
    }
}
