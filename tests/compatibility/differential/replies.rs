//! Sends the same sequence to kvd and to a peer, and compares the replies.

use super::audience::Audience;
use super::compare::{
    ClockMode, are_replies_equivalent, describe_difference, find_first_difference, sort_reply,
};
use super::dataset::dump_dataset;
use super::generator::{Determinism, Generator, Request, send_pipeline};
use super::template::Template;
use super::{for_each_seed, format_related_history};
use crate::common::{Client, Peer, Server, Value, start_kvd};

const ROUND_COUNT: usize = 8;
const STEPS_PER_ROUND: usize = 100;

/// Whether kvd's reply differs deliberately. None of these differences affects the dataset.
fn is_known_difference(actual: &Value) -> bool {
    const ERROR_PREFIXES: &[&str] = &[
        // Worded as by Valkey and by Redis 7.2.
        "ERR Unbalanced 'xread' list of streams",
        // Quotes no more than 128 bytes of the option.
        "ERR Unknown option given: #!lua",
    ];
    matches!(actual, Value::Error(error) if ERROR_PREFIXES.iter().any(|prefix| error.starts_with(prefix)))
}

struct Target {
    server: Server,
    client: Client,
    subscriber: Client,
}

impl Target {
    fn new(server: Server, settings: &[Request]) -> Self {
        let mut client = server.connect();
        let mut subscriber = server.connect();
        for reply in send_pipeline(&mut client, settings) {
            assert!(!matches!(reply, Value::Error(_)), "{reply:?}");
        }
        subscriber.assert_reply("PSUBSCRIBE *", "['psubscribe', '*', 1]");
        Self { server, client, subscriber }
    }

    /// The keyspace events up to the end of the next step.
    fn receive_events(&mut self) -> Value {
        let receive_next = || {
            let message = self.subscriber.receive();
            let [channel, payload] = [2, 3].map(|index| {
                message.as_list().unwrap()[index].as_bytes().unwrap().escape_ascii().to_string()
            });
            (channel != "step").then(|| Value::Status(format!("{channel} {payload}")))
        };
        Value::Array(std::iter::from_fn(receive_next).collect())
    }
}

fn compare_with_redis(seed: u64, protocol: u8) {
    let mut generator = Generator::new(seed, Determinism::Deterministic, Audience::Server(Peer::Redis));
    let mut settings = generator.generate_settings();
    settings.push(Request::from_inline(&format!("HELLO {protocol}")));
    // Without `m`: how often a command looks for a missing key differs even between the peers.
    let event_flags = ["EAn", "KA", "KEAn", "EA", ""][seed as usize % 5];
    settings.push(Request::new(["CONFIG", "SET", "notify-keyspace-events", event_flags]));
    // Redis times out a blocked command only on a timer tick.
    let redis = Peer::Redis.prepare_server().args(["--hz", "500"]).start();
    let mut targets = [start_kvd(&[]), redis].map(|server| Target::new(server, &settings));

    let mut history = Vec::new();
    let mut differences = Vec::new();
    for _ in 0..ROUND_COUNT {
        let steps =
            Vec::from_iter((0..STEPS_PER_ROUND).map(|_| {
                [generator.generate_step(), vec![Request::from_inline("PUBLISH step end")]].concat()
            }));
        let replies = targets.each_mut().map(|target| send_pipeline(&mut target.client, &steps.concat()));
        let mut replies = replies[0].iter().zip(&replies[1]);
        for step in &steps {
            for (request, (actual, expected)) in step.iter().zip(&mut replies) {
                if !are_replies_equivalent(request, actual, expected, ClockMode::Separate)
                    && !is_known_difference(actual)
                {
                    differences.push(format!(
                        "reply to {}\n  after:{}",
                        describe_difference(request, actual, expected),
                        format_related_history(&history, request)
                    ));
                }
                history.push(request.clone());
            }
            let end_marker = history.pop().unwrap();
            let [mut actual, mut expected] = targets.each_mut().map(Target::receive_events);
            // As in Valkey, and like SET in all servers, MSETEX emits `set` before `expire`.
            if step.iter().any(|request| request.get_command_name() == "MSETEX") {
                [&mut actual, &mut expected].into_iter().for_each(|events| sort_reply(events, 1));
            }
            if actual != expected {
                let step = Vec::from_iter(step[..step.len() - 1].iter().map(Request::to_string)).join("; ");
                differences.push(format!(
                    "events of {step}; {}",
                    describe_difference(&end_marker, &actual, &expected)
                ));
            }
        }
        let [actual, expected] = targets.each_ref().map(|target| dump_dataset(&target.server));
        if let Some((query, difference)) = find_first_difference(&actual, &expected, ClockMode::Separate) {
            differences
                .push(format!("data of {difference}\n  after:{}", format_related_history(&history, query)));
            break;
        }
    }
    assert!(differences.is_empty(), "kvd differs from Redis in the\n{}", differences.join("\n"));
}

#[test]
#[ignore = "needs Redis"]
fn replies_match_redis_in_resp2() {
    for_each_seed(28, |seed| compare_with_redis(seed, 2));
}

#[test]
#[ignore = "needs Redis"]
fn replies_match_redis_in_resp3() {
    for_each_seed(28, |seed| compare_with_redis(seed, 3));
}

/// They create the data for Valkey's additions, and behave the same in Valkey and Redis.
const VALKEY_SETUP_TEMPLATES: &[&str] = &[
    "<SELECT db | DEL key>",
    "SET string <value | int | float>",
    "HSET hash {member value}",
    "XADD stream new_id member value",
    "<XGROUP CREATE stream group 0 | XREADGROUP GROUP group consumer STREAMS stream new_entries>",
    "SADD set {member}",
    "ZADD zset {digit member}",
    "ZADD NAMES {0 member}",
    "GEOADD geo {longitude latitude member}",
];

/// Valkey words its errors differently, so any two errors count as equal.
fn compare_with_valkey(seed: u64) {
    let mut generator = Generator::new(seed, Determinism::Deterministic, Audience::Server(Peer::Valkey));
    let setup_templates = Vec::from_iter(VALKEY_SETUP_TEMPLATES.iter().copied().map(Template::parse));
    let mut requests = vec![Request::from_inline(&format!("HELLO {}", 2 + seed % 2))];
    for _ in 0..60 {
        requests.extend(generator.generate_recent_samples(&setup_templates));
        requests.extend(["MULTI", "INCR transactions"].map(Request::from_inline));
        requests.push(generator.generate_transaction_end());
    }
    let servers = [start_kvd(&[]), Peer::Valkey.prepare_server().start()];
    let replies = servers.each_ref().map(|server| send_pipeline(&mut server.connect(), &requests));
    for (index, request) in requests.iter().enumerate().skip(1) {
        let [actual, expected] = replies.each_ref().map(|replies| &replies[index]);
        assert!(
            matches!((actual, expected), (Value::Error(_), Value::Error(_)))
                || are_replies_equivalent(request, actual, expected, ClockMode::Separate),
            "kvd differs from Valkey in the reply to {}\n  after:{}",
            describe_difference(request, actual, expected),
            format_related_history(&requests[..index], request)
        );
    }
    let [actual, expected] = servers.each_ref().map(dump_dataset);
    if let Some((_, difference)) = find_first_difference(&actual, &expected, ClockMode::Separate) {
        panic!("kvd differs from Valkey in the data of {difference}");
    }
}

#[test]
#[ignore = "needs Valkey"]
fn replies_to_recent_commands_match_valkey() {
    for_each_seed(6, compare_with_valkey);
}
