//! An I/O error, a crash or a power loss at every file operation, and SIGKILL at random times.

use std::io;
use std::time::Duration;

use rand::{RngExt, SeedableRng};

use super::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    /// The operation fails, and the power is cut after the workload ends.
    IoError,
    Kill,
    PowerLoss(PowerLossMode),
}

const FAULTS: [Fault; 4] = [
    Fault::IoError,
    Fault::Kill,
    Fault::PowerLoss(PowerLossMode::Data),
    Fault::PowerLoss(PowerLossMode::DataAndMetadata),
];

/// Increments two keys atomically. Its methods return an error once the server is dead.
struct Writer {
    client: Client,
    acknowledged_count: i64,
}

impl Writer {
    fn new(server: &Server) -> io::Result<Self> {
        Ok(Self { client: Client::try_connect(server.address())?, acknowledged_count: 0 })
    }

    /// Retries while writes are rejected.
    fn increment_counters(&mut self) -> io::Result<()> {
        let command = ["EVAL", "redis.call('incr', 'twin') return redis.call('incr', 'n')", "0"];
        self.acknowledged_count =
            wait_for("a write is accepted", || match self.client.try_call_args(&command) {
                Ok(Value::Int(counter)) => Some(Ok(counter)),
                Ok(_) => None,
                Err(error) => Some(Err(error)),
            })?;
        Ok(())
    }

    fn wait_for_info(&mut self, lines: &[&str]) -> io::Result<()> {
        let has_all_lines = |reply: Value| lines.iter().all(|line| render_reply(&reply).contains(line));
        wait_for("INFO has the expected lines", || {
            self.client.try_call("INFO").map(|reply| has_all_lines(reply).then_some(())).transpose()
        })
    }

    fn wait_for_rewrite(&mut self) -> io::Result<()> {
        self.wait_for_info(&["loading:0", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"])
    }
}

#[track_caller]
fn assert_counters(server: &Server, acknowledged_count: i64) {
    let mut client = server.connect();
    let [counter, twin_counter] = ["n", "twin"].map(|key| client.call_int(&format!("INCRBY {key} 0")));
    assert!(
        counter == twin_counter && (0..=1).contains(&(counter - acknowledged_count)),
        "{counter} and {twin_counter} after {acknowledged_count}"
    );
}

/// Runs `run_workload` with the fault at operation 1, 2 and so on, until the workload ends before the fault
/// triggers. `run_workload` gets a function that arms the fault and one that stops the server as the fault
/// requires.
fn sweep_disk_operations(
    dump: Option<&[u8]>,
    run_workload: impl Fn(ServerBuilder, &dyn Fn(), &dyn Fn(&mut Server)) + Sync,
) {
    let sweep_fault = |fault| {
        for step in 1.. {
            let disk = Disk::default();
            let fault_operation = std::cell::Cell::new(0);
            let has_triggered = std::cell::Cell::new(false);
            let arm_fault = || {
                fault_operation.set(disk.get_operation_count() + step);
                if fault == Fault::IoError {
                    disk.fail_at(fault_operation.get())
                } else {
                    disk.kill_at(fault_operation.get())
                }
            };
            let stop_server = |server: &mut Server| {
                server.kill();
                has_triggered.set(disk.get_operation_count() >= fault_operation.get());
                disk.fail_at(0);
                disk.kill_at(0);
                match fault {
                    Fault::Kill => {}
                    Fault::IoError => disk.simulate_power_loss(server, PowerLossMode::DataAndMetadata),
                    Fault::PowerLoss(mode) => disk.simulate_power_loss(server, mode),
                }
            };
            println!("{fault:?} at operation {step}");
            let policy = if fault == Fault::Kill { "no" } else { "always" };
            let builder =
                dump.iter().fold(ServerBuilder::server(KVD), |builder, dump| builder.file("dump.rdb", dump));
            run_workload(
                builder.args(["--appendfsync", policy, "--lossless-failover", "no"]).disk(&disk),
                &arm_fault,
                &stop_server,
            );
            if !has_triggered.get() {
                return assert!(step > 8, "only {step} disk operations were intercepted, expected over 8");
            }
        }
    };
    std::thread::scope(|scope| {
        FAULTS.into_iter().for_each(|fault| _ = scope.spawn(move || sweep_fault(fault)))
    });
}

#[test]
fn appends_rewrites_and_saves_lose_nothing() {
    sweep_disk_operations(None, |builder, arm_fault, stop_server| {
        let mut server = builder.start();
        let mut writer = Writer::new(&server).unwrap();
        arm_fault();
        let _ = ["BGREWRITEAOF", "SAVE"].into_iter().try_for_each(|command| {
            writer.increment_counters()?;
            writer.client.try_call(command)?;
            writer.increment_counters()?;
            writer.wait_for_rewrite()
        });
        stop_server(&mut server);
        server.restart();
        assert_counters(&server, writer.acknowledged_count);
    });
}

#[test]
fn a_first_start_from_a_snapshot_loses_nothing() {
    let source = start_kvd(&[]);
    source.connect().assert_transcript("MSET n 5 twin 5 => OK\nSAVE => OK");
    let dump = std::fs::read(source.dir().join("dump.rdb")).unwrap();
    sweep_disk_operations(Some(&dump), |builder, arm_fault, stop_server| {
        arm_fault();
        let mut server = builder.spawn();
        let mut acknowledged_count = 5;
        let writer = wait_for("the server listens or exits", || {
            Writer::new(&server).ok().map(Some).or((!server.is_running()).then_some(None))
        });
        if let Some(mut writer) = writer
            && writer.increment_counters().is_ok()
        {
            acknowledged_count = writer.acknowledged_count;
        }
        stop_server(&mut server);
        server.restart();
        assert_counters(&server, acknowledged_count);
    });
}

#[test]
fn disabling_the_aof_loses_no_logged_write() {
    sweep_disk_operations(None, |builder, arm_fault, stop_server| {
        let mut server = builder.start();
        let mut writer = Writer::new(&server).unwrap();
        writer.increment_counters().unwrap();
        arm_fault();
        let result = writer.client.try_call("CONFIG SET appendonly no");
        let _ = result.and_then(|_| writer.wait_for_info(&["rdb_bgsave_in_progress:0"]));
        stop_server(&mut server);
        server.restart();
        assert_counters(&server, 1);
    });
}

#[test]
fn a_full_sync_leaves_the_old_data_or_the_new() {
    sweep_disk_operations(None, |builder, arm_fault, stop_server| {
        let master = start_kvd(&["--appendonly", "no", "--lossless-failover", "no"]);
        let mut server = builder.start();
        master.connect().assert_reply("MSET n 50 twin 50", "OK");
        let mut writer = Writer::new(&server).unwrap();
        writer.increment_counters().unwrap();
        arm_fault();
        let _ = (|| {
            writer.client.try_call(&format!("REPLICAOF 127.0.0.1 {}", master.port()))?;
            writer.wait_for_info(&["master_link_status:up"])?;
            writer.client.try_call("REPLICAOF NO ONE")?;
            writer.increment_counters()
        })();
        stop_server(&mut server);
        server.restart();
        let has_synced = writer.acknowledged_count > 1 || server.connect().call_text("GET n") != "1";
        assert_counters(&server, if has_synced { writer.acknowledged_count.max(50) } else { 1 });
    });
}

#[test]
fn sigkill_at_random_times_loses_no_write() {
    let mut rng = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1);
    let mut server = start_kvd(&[
        "--auto-aof-rewrite-min-size",
        "1",
        "--io-threads",
        "2",
        "--io-threads-always-active",
        "yes",
        "--lossless-failover",
        "no",
    ]);
    for _ in 0..15 {
        let mut writer = Writer::new(&server).unwrap();
        writer.increment_counters().unwrap();
        let mut bulk_client = server.connect();
        std::thread::scope(|scope| {
            scope.spawn(|| while writer.increment_counters().is_ok() {});
            scope.spawn(|| while bulk_client.try_call_args(&["SET", "big", &"x".repeat(400_000)]).is_ok() {});
            std::thread::sleep(Duration::from_millis(rng.random_range(0..200)));
            server.kill();
        });
        server.restart();
        assert_counters(&server, writer.acknowledged_count);
    }
}
