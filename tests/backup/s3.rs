//! A repository on a real S3 server.

use std::io::{Read, Write};
use std::net::TcpStream;

use kvd_testkit::Process;
use rand::{RngExt, SeedableRng};
use sandbox::{get_tool_path, run_in_sandbox};

use super::*;

const S3_ADDRESS: &str = "127.0.0.1:8333";
const SECRET: &str = "s3-secret";

/// Only the anonymous requests that create the bucket are unsigned.
const IDENTITIES: &str = r#"{"identities": [
    {"name": "backup", "credentials": [{"accessKey": "backup", "secretKey": "s3-secret"}], "actions": ["Read", "Write", "List"]},
    {"name": "anonymous", "actions": ["Admin"]}
]}"#;

fn send_put_request(path: &str) -> Option<()> {
    let mut stream = TcpStream::connect(S3_ADDRESS).ok()?;
    write!(stream, "PUT {path} HTTP/1.0\r\nHost: {S3_ADDRESS}\r\nContent-Length: 0\r\n\r\n").ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    matches!(response.split(' ').nth(1)?, "200" | "409").then_some(())
}

fn start_seaweedfs(directory: &Path) -> Process {
    fs::write(directory.join("s3.json"), IDENTITIES).unwrap();
    let flags = "server -dir=. -ip=127.0.0.1 -master.telemetry=false -master.raftHashicorp -master.electionTimeout=1s \
                 -master.volumeSizeLimitMB=64 -volume.max=32 -volume.minFreeSpace=1MiB -filer.localSocket=filer.sock \
                 -s3 -s3.config=s3.json -s3.localSocket=s3.sock -s3.port.iceberg=0";
    let log = fs::File::create(directory.join("log")).unwrap();
    // It creates sockets with fixed names in /tmp, so `directory` becomes its own /tmp.
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-c", r#"mount --bind . /tmp && cd /tmp && exec "$0" "$@""#])
        .arg(get_tool_path("KVD_WEED"));
    command.args(flags.split(' ')).current_dir(directory).stdout(log.try_clone().unwrap()).stderr(log);
    let process = Process::spawn(&mut command);
    wait_for("the bucket exists", || send_put_request("/bucket"));
    process
}

#[test]
#[ignore = "needs root, iproute2 and SeaweedFS"]
fn backup_archive_retention_and_restore_work_on_s3() {
    run_in_sandbox(|_| {
        let (master, _sentinel, mut tools) = start_single_server(prepare_server());
        tools.restrict_user(&master);
        let directory = TempDir::with_prefix("kvd-s3-").unwrap();
        let _server = start_seaweedfs(directory.path());
        let variables = [
            ("KVD_REPOSITORY", "s3://bucket/a/prefix"),
            ("AWS_ENDPOINT_URL", &format!("http://{S3_ADDRESS}")),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", "backup"),
            ("AWS_SECRET_ACCESS_KEY", "wrong"),
        ];
        tools.variables.extend(variables.map(|(name, value)| (name, value.into())));
        tools.spawn("backup").assert_exit(1, "SignatureDoesNotMatch");
        tools.variables.push(("AWS_SECRET_ACCESS_KEY", SECRET.into()));

        let archiver = tools.start_archiver();
        // It does not compress, so the snapshot is uploaded in two chunks.
        let mut value = vec![0u8; 9 << 20];
        rand::rngs::StdRng::seed_from_u64(1).fill(&mut value[..]);
        let mut client = master.connect();
        client.call_args(&[&b"SET"[..], b"large", &value]);
        assert_eq!(tools.run_json("backup --keep 1")["deleted"].as_array().unwrap().len(), 1);
        client.assert_reply("SET archived 1", "OK");
        let expected_digest = compute_digest(&master);
        let until = client.get_info_int("master_repl_offset");
        client.assert_reply("FLUSHALL", "OK");
        tools.wait_until_archived();
        stop_archiver(archiver);
        tools.spawn("backup --verify").assert_exit(0, "Verified 1 backups");
        tools.run_json(&format!("restore s3://bucket/a/prefix --yes --until {until}"));
        assert_eq!(compute_digest(&master), expected_digest);
    });
}
