//! Replicas and snapshots have the same dataset as their master.

use super::arguments::Argument;
use super::audience::Audience;
use super::compare::{ClockMode, find_first_difference};
use super::dataset::dump_dataset;
use super::generator::{Determinism, Generator, Request, send_pipeline};
use super::{for_each_seed, format_related_history};
use crate::common::{Peer, Server, ServerBuilder, prepare_kvd, wait_for, wait_until};

const ROUND_COUNT: usize = 6;
const STEPS_PER_ROUND: usize = 120;

/// Removes what equal datasets digest differently, after it has been compared. A peer may drop the sign of a zero
/// score or print a further digit, and Valkey's digest leaves out the TTLs of fields.
const DIGEST_PREPARATION_SCRIPT: &str = "for db = 0, 2 do redis.call('select', db) \
    for _, key in ipairs(redis.call('keys', '*')) do local kind = redis.call('type', key).ok \
    if kind == 'zset' then local items = redis.call('zrange', key, 0, -1, 'withscores') for i = 2, #items, 2 do \
    if tonumber(items[i]) == 0 or #items[i] > 13 then redis.call('zadd', key, i, items[i - 1]) end end \
    elseif kind == 'hash' and ARGV[1] == 'yes' then for _, field in ipairs(redis.call('hkeys', key)) do \
    redis.call('hpersist', key, 'fields', 1, field) end end end end return 1";

/// Runs a command sequence on `chain[0]`. Partway through, each other server becomes a replica of its
/// predecessor.
fn run_replicated_sequence(
    seed: u64,
    chain: &[Server],
    audience: Audience,
    adapt_request: fn(Request) -> Vec<Request>,
) -> Vec<Request> {
    let mut generator = Generator::new(seed, Determinism::Nondeterministic, audience);
    let mut client = chain[0].connect();
    let mut history = generator.generate_settings();
    chain.iter().for_each(|server| drop(send_pipeline(&mut server.connect(), &history)));
    for round in 0..ROUND_COUNT {
        for step in 0..STEPS_PER_ROUND {
            if (round, step) == (1, STEPS_PER_ROUND / 2) {
                for pair in chain.windows(2) {
                    pair[1].connect().assert_reply(&format!("REPLICAOF 127.0.0.1 {}", pair[0].port()), "OK");
                }
            }
            let requests = Vec::from_iter(generator.generate_step().into_iter().flat_map(adapt_request));
            send_pipeline(&mut client, &requests);
            history.extend(requests);
        }
        for (index, replica) in chain.iter().enumerate().skip(1).filter(|_| round > 0) {
            let catch_up = || wait_for_replication(&chain[0], replica);
            assert_same_dataset(&format!("replica {index}"), &chain[0], replica, catch_up, &history);
        }
    }
    if audience != Audience::OnlyKvd {
        let removes_field_ttls = if audience == Audience::Server(Peer::Valkey) { "yes" } else { "no" };
        chain[0]
            .connect()
            .assert_reply(&format!("EVAL \"{DIGEST_PREPARATION_SCRIPT}\" 0 {removes_field_ttls}"), "1");
    }
    for replica in &chain[1..] {
        // A key with a short TTL may expire between the two calls.
        wait_until("the replica has the master's digest", || {
            wait_for_replication(&chain[0], replica);
            chain[0].connect().call_text("DEBUG DIGEST") == replica.connect().call_text("DEBUG DIGEST")
        });
    }
    history
}

fn keep_request(request: Request) -> Vec<Request> {
    vec![request]
}

/// A lagging Redis replica can lose a field whose deadline passes while the replication stream is in transit.
fn drop_short_field_ttls(request: Request) -> Vec<Request> {
    let is_short_ttl = |pair: &[Argument]| pair[0].len() <= 2 && pair[1].eq_ignore_ascii_case(b"FIELDS");
    let sets_deadline = request.has_arg("HPEXPIRE") || request.has_arg("PX");
    if sets_deadline && request.args.windows(2).any(is_short_ttl) { Vec::new() } else { vec![request] }
}

/// Avoids the cases in which a peer's replication stream omits some effects of a command.
fn adapt_for_peer_master(request: Request) -> Vec<Request> {
    let args = &request.args;
    let build_create_consumer = |key: &[Argument]| {
        Request::new([&Request::from_inline("XGROUP CREATECONSUMER").args, key, &args[2..4]].concat())
    };
    let streams_index = args.iter().position(|arg| arg.eq_ignore_ascii_case(b"STREAMS"));
    let setup_requests = match (&*request.get_command_name(), streams_index) {
        // A consumer that receives no entries is created only on the master.
        ("XCLAIM" | "XAUTOCLAIM", _) if args.len() > 3 => vec![build_create_consumer(&args[1..2])],
        ("XREADGROUP", Some(index @ 4..)) => {
            let (keys, ids) = args[index + 1..].split_at((args.len() - index - 1) / 2);
            // The delivery count of a redelivery is not replicated either.
            if ids.iter().any(|id| id != b">") {
                return Vec::new();
            }
            keys.chunks(1).map(build_create_consumer).collect()
        }
        // In a large set, Valkey takes a negative offset from the end. Redis and kvd find nothing there.
        ("ZRANGESTORE", _)
            if args
                .windows(2)
                .any(|pair| pair[0].eq_ignore_ascii_case(b"LIMIT") && pair[1].starts_with(b"-")) =>
        {
            return Vec::new();
        }
        _ => Vec::new(),
    };
    [setup_requests, vec![request]].concat()
}

pub fn wait_for_replication(master: &Server, replica: &Server) {
    let marker_value = master.connect().call_pipeline(["SELECT 9", "INCR marker"])[1].as_i64();
    // A replica closes its connections when a command with an unspecified result makes it request a full sync.
    wait_until("the replica catches up", || {
        let replies = replica.connect().try_call_pipeline(["SELECT 9", "GET marker"]);
        replies.is_ok_and(|replies| replies[1].as_i64() == marker_value)
    });
}

pub fn assert_same_dataset(
    description: &str,
    master: &Server,
    copy: &Server,
    catch_up: impl Fn(),
    history: &[Request],
) {
    let (master_dump, copy_dump) = wait_for("no key expires during a dump", || {
        let dump_before = dump_dataset(master);
        catch_up();
        let copy_dump = dump_dataset(copy);
        find_first_difference(&dump_before, &dump_dataset(master), ClockMode::Shared)
            .is_none()
            .then_some((dump_before, copy_dump))
    });
    if let Some((query, difference)) = find_first_difference(&copy_dump, &master_dump, ClockMode::Shared) {
        panic!(
            "{description} differs from the master in {difference}\n  after:{}",
            format_related_history(history, query)
        );
    }
}

#[test]
fn replicas_and_a_reloaded_snapshot_equal_their_master() {
    for_each_seed(14, |seed| {
        let chain = [prepare_kvd(), prepare_kvd(), prepare_kvd()].map(ServerBuilder::start);
        let history = run_replicated_sequence(seed, &chain, Audience::OnlyKvd, keep_request);
        chain[0].connect().assert_reply("SAVE", "OK");
        let reloaded_server =
            prepare_kvd().file("dump.rdb", std::fs::read(chain[0].dir().join("dump.rdb")).unwrap()).start();
        assert_same_dataset("the snapshot", &chain[0], &reloaded_server, || {}, &history);
    });
}

#[test]
#[ignore = "needs Redis"]
fn redis_replicates_from_kvd() {
    for_each_seed(14, |seed| {
        drop(run_replicated_sequence(
            seed,
            &[prepare_kvd(), Peer::Redis.prepare_server()].map(ServerBuilder::start),
            Audience::Replica(Peer::Redis),
            drop_short_field_ttls,
        ))
    });
}

fn replicate_from_peer(peer: Peer, seed: u64) {
    run_replicated_sequence(
        seed,
        &[peer.prepare_server().args(["--hz", "500"]), prepare_kvd()].map(ServerBuilder::start),
        Audience::Server(peer),
        adapt_for_peer_master,
    );
}

#[test]
#[ignore = "needs Redis"]
fn kvd_replicates_from_redis() {
    for_each_seed(14, |seed| replicate_from_peer(Peer::Redis, seed));
}

#[test]
#[ignore = "needs Valkey"]
fn kvd_replicates_from_valkey() {
    for_each_seed(14, |seed| replicate_from_peer(Peer::Valkey, seed));
}
