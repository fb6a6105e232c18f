//! Lua programs that exercise the interpreter with seeded random input. Their output must equal Redis's.

use crate::common::*;

/// The name and source of each program, and the SHA-1 of its output on Redis.
const PROGRAMS: [(&str, &str, &str); 5] = [
    ("control_flow", include_str!("control_flow.lua"), "8474a323e0f387e55d117b7023a0c0204cf389ca"),
    ("numbers", include_str!("numbers.lua"), "4bc177186d7057292bc384bb91ac16970e95879f"),
    ("operators", include_str!("operators.lua"), "c48eceef7439cf84796ebb1c0ebb480114a8da9a"),
    ("patterns", include_str!("patterns.lua"), "bb3343ec80682f03af5f2757a82a894fed2f31d1"),
    ("tables", include_str!("tables.lua"), "6979ace132b90e04cc72165d4b876b1c5395acb0"),
];

/// Runs `source`, and returns the value of `result`, an expression of its `output`.
fn run_program(client: &mut Client, source: &str, result: &str) -> String {
    let prelude = include_str!("prelude.lua");
    let script = format!("{prelude}{source} local output = table.concat(lines, '\\n') return {result}");
    client.call_text(&format!("EVAL {} 0", kvd_resp::quote(script.as_bytes())))
}

#[test]
fn programs_produce_the_recorded_output() {
    let server = start_kvd(&[]);
    for (name, source, expected_digest) in PROGRAMS {
        let digest = run_program(&mut server.connect(), source, "redis.sha1hex(output)");
        assert_eq!(
            digest, expected_digest,
            "program {name}: `programs_match_redis` shows the first difference"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn programs_match_redis() {
    // Redis compares strings by its locale.
    let servers = [start_kvd(&[]), Peer::Redis.prepare_server().args(["--locale-collate", "C"]).start()];
    for (name, source, _) in PROGRAMS {
        let [actual, expected] = servers.each_ref().map(|server| {
            run_program(&mut server.connect(), source, "(output:gsub('[\\128-\\255]', string.byte))")
        });
        for (actual_line, expected_line) in actual.lines().zip(expected.lines()) {
            assert_eq!(actual_line, expected_line, "program {name}");
        }
        assert_eq!(actual.len(), expected.len(), "program {name}");
    }
}

#[test]
fn error_in_a_callback_is_reported_with_its_line() {
    let server = start_kvd(&[]);
    for call in [
        "string.gsub('a', 'a', raise)",
        "string.gsub('a', 'a', setmetatable({}, {__index = raise}))",
        "table.sort({1, 2}, raise)",
        "for _ in raise do end",
    ] {
        let script = format!("local function raise()\\n error('failed')\\n end\\n {call}");
        let expected = "-ERR user_script:2: failed script: ..., on @user_script:2.";
        server.connect().assert_reply(&format!("EVAL \"{script}\" 0"), expected);
    }
}
