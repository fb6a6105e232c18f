//! The AOF: its contents, startup from it, and disk faults.

mod disk_faults;
mod peers;
mod power_loss;
mod replicas;
mod startup;

use std::path::PathBuf;

use crate::common::*;

const AOF_DIRECTORY: &str = "appendonlydir";

/// Writes every type, in two databases, with a transaction, a script and a library.
fn write_sample(client: &mut Client, tag: &str) {
    let commands = format!(
        r##"SET s{tag} v EX 100000
        RPUSH l a b {tag}
        HSET h {tag} 1
        SADD set 1 2 {tag}
        SPOP set
        ZADD z 1.5 {tag}
        XADD x * f {tag}
        XGROUP CREATE x g{tag} 0
        XREADGROUP GROUP g{tag} c STREAMS x >
        FUNCTION LOAD "#!lua name=lib{tag}\nredis.register_function('f{tag}', function() return 7 end)"
        PUBLISH news {tag}
        MULTI
        INCR n
        SELECT 3
        INCRBYFLOAT f 0.25
        EXEC
        EVAL "redis.call('incr', 'a'); return redis.call('incr', 'b')" 0"##
    );
    let replies = client.call_pipeline(commands.lines().map(str::trim));
    assert!(!replies.iter().any(|reply| matches!(reply, Value::Error(_))), "{replies:?}");
}

fn get_digest(server: &Server) -> String {
    server.connect().call_text("DEBUG DIGEST")
}

fn wait_for_rewrite(client: &mut Client) {
    wait_until("the rewrite ends", || {
        let fields = client.get_info_fields("persistence");
        fields["aof_rewrite_in_progress"] == "0" && fields["aof_rewrite_scheduled"] == "0"
    });
}

fn rewrite_aof(client: &mut Client) {
    client.assert_reply("BGREWRITEAOF", "Background append only file rewriting started");
    wait_for_rewrite(client);
    assert_eq!(client.get_info_field("aof_last_bgrewrite_status"), "ok");
}

fn list_aof_files(server: &Server) -> Vec<String> {
    let entries = std::fs::read_dir(server.dir().join(AOF_DIRECTORY)).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn find_incremental_file(server: &Server) -> PathBuf {
    server
        .dir()
        .join(AOF_DIRECTORY)
        .join(list_aof_files(server).iter().rfind(|name| name.ends_with("incr.aof")).unwrap())
}

fn edit_file(path: PathBuf, modify: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(&path).unwrap();
    modify(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

#[track_caller]
fn assert_restart_fails(server: &mut Server, expected_error: &str) {
    server.respawn();
    assert!(!server.wait().success());
    assert!(server.read_log().contains(expected_error), "the log does not contain {expected_error:?}");
}
