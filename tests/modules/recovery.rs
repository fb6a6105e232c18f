//! `kvd restore` on an AOF that has a module's values and commands.

use std::fs;
use std::process::Command;

use super::common::*;
use super::{build_module, prepare_kvd_with_module};

#[test]
fn restore_copies_values_and_needs_the_module_only_for_commands() {
    let server = prepare_kvd_with_module("counters").start();
    let mut client = server.connect();
    client.assert_transcript("COUNTER.ADD a 5 => 5\nBGREWRITEAOF => Background ...");
    wait_until("the rewrite ends", || client.get_info_int("aof_rewrite_in_progress") == 0);
    client.assert_reply("RENAME a b", "OK");
    let offset_after_rename = client.get_info_field("master_repl_offset");
    client.assert_transcript("COUNTER.ADD b 1 => 6\nEXPIRE b 100000 => 1");
    let offset_before_flush = client.get_info_field("master_repl_offset");
    client.assert_reply("FLUSHALL", "OK");

    let module_path = build_module("counters");
    let restore = |offset: &str, module_path: Option<&str>| {
        let builder = prepare_kvd_with_module("counters");
        let mut command = Command::new(KVD);
        command.arg("restore").arg(server.dir()).args(["--until", offset, "--output"]);
        command
            .arg(builder.dir().join("dump.rdb"))
            .args(module_path.map(|path| format!("--loadmodule={path}")));
        let output = command.output().unwrap();
        assert_eq!(fs::read_dir(builder.dir()).unwrap().count(), usize::from(output.status.success()));
        output.status.success().then(|| builder.start()).ok_or(String::from_utf8(output.stderr).unwrap())
    };
    let restored = restore(&offset_after_rename, None).unwrap();
    restored.connect().assert_transcript("COUNTER.GET b => 5\nCOUNTER.STAT writes => 1");
    assert!(restore(&offset_before_flush, None).unwrap_err().contains("--loadmodule"));
    assert!(restore(&offset_before_flush, Some("missing.so")).unwrap_err().contains("missing.so"));
    let restored = restore(&offset_before_flush, module_path.to_str()).unwrap();
    restored.connect().assert_transcript("COUNTER.GET b => 6\nCOUNTER.STAT writes => 2\nPERSIST b => 1");
}
