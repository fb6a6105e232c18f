//! The commands that move the keys of slots to another master.

use std::convert::Infallible;

use kvd_engine::{ImportApplier, ImportError, Route, Routing, SlotSnapshot, WriteFilter};
use kvd_slots::{LAST_SLOT, SlotSet};
use rand::{RngExt, SeedableRng};

use crate::node::*;

const START_TIME: i64 = 1_700_000_000_000;
const DEADLINE: i64 = START_TIME + 100_000;

/// A source, a target, and the target's replica.
struct Transfer {
    source: Node,
    target: Node,
    replica: Node,
    filter: WriteFilter,
    applier: ImportApplier,
}

fn start_master() -> Node {
    Node::start_master(|settings| settings.cluster_databases = 2)
}

fn start_target() -> Node {
    let mut target = start_master();
    let routes = vec![(0..=LAST_SLOT, Route::Remote(build_address()))];
    target.engine.set_routing(Routing { routes, ..Routing::default() });
    target
}

fn apply_commands(applier: &mut ImportApplier, target: &mut Node, bytes: &[u8]) -> Result<(), ImportError> {
    applier.add_input(bytes)?;
    while applier.parse_batch()? {
        applier.apply_batch(&mut target.engine)?;
    }
    Ok(())
}

fn encode_slots(source: &Node, slots: &SlotSet, has_clock_offset: bool) -> Vec<Vec<u8>> {
    let snapshot = SlotSnapshot::capture(&source.engine, slots);
    assert_eq!(snapshot.slots(), slots);
    let mut chunks = Vec::new();
    let Ok(()) = snapshot.encode(has_clock_offset, |chunk| Ok::<_, Infallible>(chunks.push(chunk.to_vec())));
    chunks
}

#[track_caller]
fn run_commands(node: &mut Node, commands: impl IntoIterator<Item = impl AsRef<str>>) {
    for command in commands {
        let reply = node.call(0, command.as_ref().trim());
        assert!(!reply.starts_with('-'), "{}: {reply}", command.as_ref());
    }
}

impl Transfer {
    /// Sends the keys of the slot of `a`.
    fn start(mut source: Node, clock_offset_ms: i64) -> Self {
        let (mut target, mut replica) = (start_target(), start_master());
        replica.engine.set_role(REPLICA);
        replica.engine.db_mut().stream_mut().set_mode(kvd_engine::StreamMode::Off);
        let slots = build_slot_set(SLOT_A);
        source.take_stream();
        let mut filter = WriteFilter::new(&source.engine);
        filter.add_slots(&slots);
        let mut applier = ImportApplier::new(&target.engine, slots.clone());
        applier.clock_offset_ms = clock_offset_ms;
        for chunk in encode_slots(&source, &slots, clock_offset_ms != 0) {
            assert!(chunk.len() < 256 * 1024, "a chunk has {} bytes", chunk.len());
            apply_commands(&mut applier, &mut target, &chunk).unwrap();
        }
        Self { source, target, replica, filter, applier }
    }

    /// Sends the writes. Returns the source, and the two other servers as masters of the slot.
    fn finish(mut self) -> [Node; 3] {
        self.filter.add_stream(&self.source.take_stream()).unwrap();
        apply_commands(&mut self.applier, &mut self.target, &self.filter.take_output()).unwrap();
        assert!(!self.applier.has_partial_command());
        self.replica.apply_stream(&self.target.take_stream());
        self.replica.engine.set_role(kvd_engine::Role::Master);
        [&mut self.target, &mut self.replica].into_iter().for_each(|node| node.set_route_of_a(Route::Local));
        [self.source, self.target, self.replica]
    }
}

/// Creates a value of each type with `element_count` elements, under keys that end in `suffix`.
fn create_values(node: &mut Node, suffix: &str, element_count: usize) {
    for index in 1..=element_count {
        let commands = format!(
            "APPEND {{a}}string{suffix} {index:064}
             RPUSH {{a}}list{suffix} {index:032}
             SADD {{a}}set{suffix} member-{index:024}
             ZADD {{a}}zset{suffix} {index}.5 {index:032}
             HSET {{a}}hash{suffix} f{index} {index:032}
             XADD {{a}}stream{suffix} {index}-1 field {index:032}"
        );
        run_commands(node, commands.lines());
    }
    let commands = format!(
        "ZADD {{a}}zset{suffix} -inf lowest
         HPEXPIREAT {{a}}hash{suffix} {DEADLINE} FIELDS 1 f1
         SADDEX {{a}}set{suffix} PXAT {DEADLINE} MEMBERS 1 m
         XADD {{a}}stream{suffix} IDMP producer first * field value
         XGROUP CREATE {{a}}stream{suffix} group 0
         XGROUP CREATE {{a}}stream{suffix} unused $
         XREADGROUP GROUP group first COUNT 3 STREAMS {{a}}stream{suffix} >
         XREADGROUP GROUP group second STREAMS {{a}}stream{suffix} >
         XNACK {{a}}stream{suffix} group FAIL IDS 1 1-1
         XDEL {{a}}stream{suffix} 2-1"
    );
    run_commands(node, commands.lines());
    let filter = format!("{{a}}bloom{suffix}");
    run_commands(node, [format!("BF.INSERT {filter} CAPACITY {} ITEMS x y z", element_count * 200)]);
    for kind in KINDS {
        let key = format!("{{a}}{kind}{suffix}");
        run_commands(node, [format!("PEXPIREAT {key} {DEADLINE}"), format!("BLESS SET {key} NO-EVICT")]);
    }
}

const KINDS: [&str; 7] = ["string", "list", "set", "zset", "hash", "stream", "bloom"];

/// Returns the deadlines of the values that [`create_values`] has created.
fn read_deadlines(node: &mut Node, suffix: &str) -> Vec<String> {
    let element_queries = [
        format!("HPEXPIRETIME {{a}}hash{suffix} FIELDS 1 f1"),
        format!("SPEXPIRETIME {{a}}set{suffix} MEMBERS 1 m"),
    ];
    let queries = KINDS.iter().map(|kind| format!("PEXPIRETIME {{a}}{kind}{suffix}")).chain(element_queries);
    queries.map(|query| node.call(0, &query).replace(['[', ']'], "")).collect()
}

#[test]
fn small_and_large_values_arrive_with_all_attributes() {
    let mut source = start_master();
    create_values(&mut source, "-small", 4);
    create_values(&mut source, "-large", 5000);
    run_commands(&mut source, ["MSET {a}1 x {a}2 '' {a}3 7", "SELECT 1", "SET {a}1 other", "SELECT 0"]);
    let mut nodes = Transfer::start(source, 0).finish();
    let descriptions = nodes.each_mut().map(|node| {
        let mut replies = vec![node.call(0, "DEBUG DIGEST")];
        for suffix in ["-small", "-large"] {
            assert_eq!(read_deadlines(node, suffix), vec![DEADLINE.to_string(); 9]);
            let stream = format!("{{a}}stream{suffix}");
            // The fields before this one count the stream's nodes.
            let info = node.call(0, &format!("XINFO STREAM {stream} FULL COUNT 0"));
            replies.push(info.split_once("last-generated-id").unwrap().1.into());
            replies.push(node.call(0, &format!("XADD {stream} IDMP producer first * field value")));
            replies.extend(KINDS.map(|kind| node.call(0, &format!("BLESS GET {{a}}{kind}{suffix}"))));
        }
        assert!(replies.iter().all(|reply| !reply.starts_with('-')), "{replies:?}");
        replies
    });
    for other_description in &descriptions[1..] {
        for (expected, actual) in descriptions[0].iter().zip(other_description) {
            assert!(expected == actual, "expected: {expected:.2000}\n  actual: {actual:.2000}");
        }
    }
}

#[test]
fn times_are_converted_to_the_clock_of_the_target() {
    let mut source = start_master();
    create_values(&mut source, "-copied", 4);
    let mut transfer = Transfer::start(source, -5000);
    create_values(&mut transfer.source, "-written", 4);
    let [_, target, replica] = transfer.finish();
    for mut node in [target, replica] {
        for suffix in ["-copied", "-written"] {
            assert_eq!(read_deadlines(&mut node, suffix), vec![(DEADLINE - 5000).to_string(); 9]);
            let query = format!("XPENDING {{a}}stream{suffix} group 3-1 3-1 1");
            assert_eq!(node.call(0, &query), "[['3-1', 'first', 5000, 1]]");
        }
    }
}

#[test]
fn only_writes_to_the_moving_slots_are_sent_and_only_the_source_expires_keys() {
    let mut source = start_master();
    run_commands(
        &mut source,
        ["SET {a}expired 1 PX 10", "SET {a}persisted 1 PX 10", "SET {a}moved 1", "SET b 1"],
    );
    let mut transfer = Transfer::start(source, 0);
    transfer.target.advance_time(1000);
    let script = "redis.call('INCR', 'b') redis.call('INCR', '{a}counter') redis.call('INCR', 'c')";
    let commands =
        ["PERSIST {a}persisted", "MULTI", "MOVE {a}moved 1", "INCR {a}counter", "EXEC", "PUBLISH a hello"];
    run_commands(&mut transfer.source, commands);
    run_commands(&mut transfer.source, [format!("EVAL \"{script}\" 0")]);
    transfer.source.advance_time(20);
    transfer.source.engine.delete_slots(&build_slot_set(SLOT_B));
    let [_, target, replica] = transfer.finish();
    for mut node in [target, replica] {
        node.assert_transcript(
            0,
            "DBSIZE => 2\nMGET {a}persisted {a}counter => ['1', '2']\nSELECT 1 => OK\nKEYS * => ['{a}moved']",
        );
    }
}

#[test]
fn flush_of_a_moving_slot_fails_the_transfer() {
    let mut transfer = Transfer::start(start_master(), 0);
    run_commands(&mut transfer.source, ["FLUSHALL"]);
    let error = transfer.filter.add_stream(&transfer.source.take_stream()).unwrap_err();
    assert!(error.to_string().contains("FLUSHALL"), "{error}");
}

#[test]
fn target_runs_only_writes_to_the_imported_slots() {
    for (request, expected) in [
        ("SET b 1", "SET is not a write to the imported slots"),
        ("MSET a 1 b 1", "MSET is not a write"),
        ("GET a", "GET is not a write"),
        ("SET a", "SET is not a write"),
        ("FLUSHALL", "FLUSHALL is not a write"),
        ("EVAL return 1 a", "EVAL is not a write"),
        ("SELECT 2", "database 2, but cluster-databases is 2"),
        ("INCRBY a x", "cannot apply incrby"),
    ] {
        let mut target = start_target();
        let mut applier = ImportApplier::new(&target.engine, build_slot_set(SLOT_A));
        let error =
            apply_commands(&mut applier, &mut target, format!("{request}\r\n").as_bytes()).unwrap_err();
        assert!(error.to_string().contains(expected), "{request}: {error}");
        assert_eq!(target.take_stream(), b"");
    }
}

#[test]
fn damaged_commands_never_reach_another_slot() {
    let mut source = start_master();
    create_values(&mut source, "", 4);
    let slots = build_slot_set(SLOT_A);
    let inputs =
        [false, true].map(|has_clock_offset| encode_slots(&source, &slots, has_clock_offset).concat());
    let mut target = start_target();
    let mut rng = kvd_storage::Prng::seed_from_u64(1);
    let mut failure_count = 0;
    for iteration in 0..1000 {
        let mut input = inputs[iteration % 2].clone();
        for _ in 0..rng.random_range(1..4) {
            let index = rng.random_range(0..input.len());
            input[index] = if rng.random() { rng.random() } else { rng.random_range(b'0'..=b'9') };
        }
        let mut applier = ImportApplier::new(&target.engine, slots.clone());
        failure_count += usize::from(apply_commands(&mut applier, &mut target, &input).is_err());
        target.engine.delete_slots(&slots);
        assert_eq!(target.engine.db().keyspace().key_count(), 0, "{}", input.escape_ascii());
        target.take_stream();
    }
    assert!(failure_count > 500, "only {failure_count} inputs were rejected");
}
