//! The RDB version that a master sends to each kind of replica.

use super::dataset;
use super::encoding::*;
use super::files::prepare_server_with_rdb;
use super::peers::wait_until_replicated;
use crate::common::*;

/// This master accepts replicas at once, and sends them no PING.
fn start_master() -> Server {
    start_kvd(&["--lossless-failover", "no", "--repl-ping-replica-period", "9999"])
}

/// Requests a full sync as this version of Valkey, or as Redis.
fn request_full_sync(master: &Server, valkey_version: Option<&str>) -> Client {
    let mut link = master.connect();
    if let Some(version) = valkey_version {
        link.assert_reply(&format!("REPLCONF version {version}"), "OK");
    }
    link.send("SYNC");
    link
}

fn receive_first_line(link: &mut Client) -> String {
    let mut lines = std::iter::repeat_with(|| link.receive_line());
    lines.find(|line| !line.trim().is_empty()).unwrap().trim().to_owned()
}

fn receive_snapshot(link: &mut Client) -> Vec<u8> {
    let len = receive_first_line(link)[1..].parse().unwrap();
    link.receive_raw(len)
}

#[test]
fn each_replica_gets_field_ttls_in_its_own_encoding() {
    let master = start_master();
    let contents = dataset::populate_dataset(&master, true);
    assert_eq!(master.connect().get_info_int("rdb_required_version"), 12);
    // These requests wait for the running save, and then for the same snapshot.
    master.connect().call("BGSAVE");
    let cases = [(Some("9.0.0"), "VALKEY080"), (None, "REDIS0012"), (Some("9.2.2"), "VALKEY080")];
    let links = cases.map(|(valkey_version, _)| request_full_sync(&master, valkey_version));
    for (mut link, (_, signature)) in links.into_iter().zip(cases) {
        let file = receive_snapshot(&mut link);
        assert!(file.starts_with(signature.as_bytes()), "expected {signature}");
        dataset::assert_dataset_equals(&prepare_server_with_rdb(&file).start(), &contents);
    }
    master.wait_for_log("has RDB version 12, as there are hash fields with TTLs");
}

#[test]
fn replica_that_cannot_hold_the_data_is_reported_and_refused() {
    const CAUSE: &str = "Valkey 8.1 cannot hold hash fields with TTLs (RDB version 12)";
    let master = start_master();
    let mut link = request_full_sync(&master, Some("8.1.4"));
    assert!(receive_snapshot(&mut link).starts_with(b"REDIS0011"));
    master.connect().assert_reply("HSETEX h EX 9999 FIELDS 1 f v", "1");
    master.wait_for_log(&format!("lacks some of this server's data: {CAUSE}"));

    let mut refused_link = request_full_sync(&master, Some("8.1.4"));
    assert_eq!(receive_first_line(&mut refused_link), format!("-ERR {CAUSE}"));
    refused_link.wait_until_closed();
    master.wait_for_log(&format!("is refused: {CAUSE}"));

    master.connect().assert_reply("HPERSIST h FIELDS 1 f", "[1]");
    assert!(receive_snapshot(&mut request_full_sync(&master, Some("8.1.4"))).starts_with(b"REDIS0011"));
}

#[test]
fn restored_field_ttls_replicate_as_commands() {
    let master = start_master();
    let replica = prepare_kvd().replica_of(&master).start();
    replica.wait_for_master_link();
    let mut link = request_full_sync(&master, Some("9.0.0"));
    receive_snapshot(&mut link);
    let restore = |key: &str, expiry: u64| {
        let value = encode_value(24, &[&expiry.to_le_bytes(), b"\x02\x01\x01a\x01x\0\x01b\x01y"]);
        let command = format!("RESTORE {key} 0 {}", quote_bytes(&encode_payload(12, &value)));
        master.connect().assert_reply(&command, "OK");
        wait_until_replicated(&master, &replica);
        replica
            .connect()
            .assert_reply(&format!("HPEXPIRETIME {key} FIELDS 2 a b"), &format!("[{expiry}, -1]"));
    };
    restore("h", FAR_FUTURE_MS);
    let commands = Vec::from_iter((0..5).map(|_| link.receive()));
    let find_command = |name: &str| {
        let mut lists = commands.iter().map(|command| command.as_list().unwrap());
        lists.find(|args| args[0].as_str() == Some(name)).unwrap()
    };
    let payload = encode_payload(11, b"\x04\x02\x01a\x01x\x01b\x01y");
    assert_eq!(find_command("RESTORE")[3], Value::Bulk(payload));
    assert_eq!(find_command("HPEXPIREAT")[2], Value::bulk(FAR_FUTURE_MS.to_string()));
    assert_eq!(render_reply(&commands[4]), "['EXEC']");
    // HPEXPIREAT does not accept this expiry, so it stays in the payload.
    restore("late", 1 << 47);
}
