//! Stream commands that depend on the groups' pending lists, and the limits on the replies of reads.

use crate::common::*;

/// Creates the stream `s` with the entries 1 to 6. The group `fast` has read all, and `slow` the first four.
fn populate_stream(client: &mut Client) {
    client.call_pipeline((1..=6).map(|ms| format!("XADD s {ms} n {ms}")));
    client.assert_transcript(
        "XGROUP CREATE s fast 0 => OK
         XGROUP CREATE s slow 0 => OK
         XREADGROUP GROUP fast c STREAMS s > => [...]
         XREADGROUP GROUP slow c COUNT 4 STREAMS s > => [...]",
    );
}

/// Runs `transcript` on a populated master. Checks that a replica ends with the same streams and pending
/// lists, and returns the replica's command statistics.
fn run_replicated_transcript(transcript: &str) -> String {
    let master = start_kvd(&["--stream-node-max-entries", "2"]);
    let replica = prepare_kvd().replica_of(&master).start();
    let mut clients = [&master, &replica].map(Server::connect);
    clients[0].assert_reply("SET step 1", "OK");
    clients[1].wait_for_reply("GET step", "'1'");
    populate_stream(&mut clients[0]);
    clients[0].assert_transcript(transcript);
    clients[0].assert_reply("SET step 2", "OK");
    clients[1].wait_for_reply("GET step", "'2'");
    let [expected, actual] = clients.each_mut().map(|client| {
        let info = render_reply(&client.call("XINFO STREAM s FULL"));
        let groups = info.split_once("'last-generated-id'").unwrap().1.split("'seen-time'");
        Vec::from_iter(
            groups.map(|text| text.split_once("'pel-count'").map_or(text, |parts| parts.1).to_owned()),
        )
    });
    assert_eq!(actual, expected);
    clients[1].call_text("INFO commandstats")
}

#[test]
fn deletions_follow_their_policy_and_replicate_as_xack_and_xdel() {
    let command_stats = run_replicated_transcript(
        "XDELEX s ACKED IDS 2 1 5 => [2, 2]
         XACKDEL s fast ACKED IDS 3 1 5 9 => [2, 2, -1]
         XACKDEL s slow ACKED IDS 2 1 1 => [1, -1]
         XDELEX s IDS 2 2 2 => [1, -1]
         XPENDING s slow => [3, '2-0', '4-0', [['c', '3']]]
         XDELEX s IDS 2 2 3 DELREF => [-1, 1]
         XPENDING s slow => [1, '4-0', '4-0', [['c', '1']]]
         XACKDEL s fast DELREF IDS 1 4 => [1]
         XPENDING s slow => [0, nil, nil, *nil]
         XDELEX s IDS 2 5 x => -ERR Invalid stream ID ...
         XDELEX s IDS 3 5 6 => -ERR The `numids` parameter must match the number of arguments
         XDELEX s ACKED DELREF IDS 1 5 => -ERR syntax error
         XACKDEL s missing IDS 2 5 6 => [-1, -1]
         XDELEX missing IDS 1 5 => [-1]
         XLEN s => 2
         XTRIM s MAXLEN 0 DELREF => 2
         XPENDING s fast => [0, nil, nil, *nil]",
    );
    assert!(!command_stats.contains("xdelex") && !command_stats.contains("xackdel"), "{command_stats}");
}

#[test]
fn trim_with_acked_removes_only_entries_that_every_group_has_acknowledged() {
    run_replicated_transcript(
        "XTRIM s MAXLEN 0 ACKED => 0
         XACK s fast 1 2 3 4 5 6 => 6
         XACK s slow 2 4 => 2
         XTRIM s ACKED MAXLEN 5 => 1
         XADD s ACKED MINID 9 7 n 7 => '7-0'
         XRANGE s - 5 => [['1-0', ['n', '1']], ['3-0', ['n', '3']], ['5-0', ['n', '5']]]
         XADD s DELREF MAXLEN 5 8 n 8 => '8-0'
         XPENDING s slow => [1, '3-0', '3-0', [['c', '1']]]
         XTRIM s ACKED DELREF MAXLEN 0 => -ERR syntax error",
    );
}

#[test]
fn released_entries_are_claimed_first_in_the_order_of_their_release() {
    run_replicated_transcript(
        "XCLAIM s slow c 0 1 IDLE 500000 JUSTID => ['1-0']
         XNACK s slow FAIL IDS 2 4 9 => 1
         XNACK s slow SILENT IDS 1 2 => 1
         XNACK s slow FATAL IDS 2 6 9 FORCE => 1
         XPENDING s slow IDLE 900000 - + 9 => [['2-0', '', -1, 0], ['4-0', '', -1, 1], ['6-0', '', -1, 9223372036854775807]]
         XPENDING s slow => [5, '1-0', '6-0', [['c', '2']]]
         XINFO STREAM s FULL => [...'pel-count', 5, 'nacked-count', 3, ...]
         XCLAIM s slow d 900000 3 6 JUSTID => ['6-0']
         EVAL \"return redis.call('restore', 'copy', 0, redis.call('dump', 's'))\" 0 => OK
         XREADGROUP GROUP slow d CLAIM 900000 STREAMS copy > => [['copy', [['4-0', ...], ['2-0', ...], ['5-0', ...], ['6-0', ...]]]]
         XREADGROUP GROUP slow d COUNT 4 CLAIM 400000 STREAMS s > => [['s', [['4-0', ['n', '4'], ..., 1], ['2-0', ['n', '2'], ..., 0], ['1-0', ['n', '1'], 5..., 1], ['5-0', ['n', '5'], 0, 0]]]]
         XPENDING s slow => [6, '1-0', '6-0', [['c', '1'], ['d', '5']]]
         XNACK s slow FAIL RETRYCOUNT 7 IDS 1 3 => 1
         XNACK s slow LATER IDS 1 3 => -ERR mode must be SILENT, FAIL, or FATAL
         XNACK s missing FAIL IDS 1 3 => -NOGROUP ...
         XREAD CLAIM 1 STREAMS s 0 => -ERR The CLAIM option is only supported by XREADGROUP. ...",
    );
}

#[test]
fn blocked_claim_wakes_when_an_entry_is_released_or_becomes_idle() {
    let server = start_kvd(&[]);
    let [mut client, mut consumer] = [server.connect(), server.connect()];
    populate_stream(&mut client);
    consumer.send("XREADGROUP GROUP fast d BLOCK 0 CLAIM 900000 STREAMS s >");
    wait_until("the consumer blocks", || client.get_info_int("blocked_clients") == 1);
    client.assert_transcript("XNACK s fast FAIL IDS 1 3 => 1\nXACK s fast 1 2 4 5 6 => 5");
    consumer.assert_next_reply("[['s', [['3-0', ['n', '3'], ..., 1]]]]");
    consumer.assert_reply(
        "XREADGROUP GROUP fast e BLOCK 0 CLAIM 300 STREAMS s >",
        "[['s', [['3-0', ['n', '3'], ..., 2]]]]",
    );
}

#[test]
fn maxcount_and_maxsize_limit_the_entire_reply() {
    run_replicated_transcript(
        "XADD t 1 n 1 => '1-0'
         XADD t 2 n 2 => '2-0'
         XREAD COUNT 2 MAXCOUNT 3 STREAMS s t s 4 0 0 => [['s', [['5-0', ['n', '5']], ['6-0', ['n', '6']]]], ['t', [['1-0', ['n', '1']]]]]
         XREAD MAXSIZE 1 STREAMS s t 0 0 => [['s', [['1-0', ['n', '1']]]]]
         XREAD MAXSIZE 50 STREAMS s t 0 0 => [['s', [['1-0', ['n', '1']], ['2-0', ['n', '2']]]]]
         XREAD MAXCOUNT 1 STREAMS s t 0 x => -ERR Invalid stream ID ...
         XREAD COUNT 2 MAXCOUNT 1 STREAMS s 0 => -ERR MAXCOUNT must be greater than or equal to COUNT
         XREAD MAXSIZE 0 STREAMS s 0 => -ERR MAXSIZE must be a positive integer
         XREADGROUP GROUP slow d MAXSIZE 1 STREAMS s > => [['s', [['5-0', ['n', '5']]]]]
         XREADGROUP GROUP slow c MAXCOUNT 1 STREAMS s s 0 > => [['s', [['1-0', ['n', '1']]]]]
         XPENDING s slow => [5, '1-0', '5-0', [['c', '4'], ['d', '1']]]",
    );
}

#[test]
fn lowering_entries_added_also_lowers_entries_read() {
    run_replicated_transcript(
        "XDEL s 1 2 => 2
         XSETID s 6 ENTRIESADDED 5 => OK
         XINFO GROUPS s => [['name', 'fast', ...'entries-read', 5, ...], ['name', 'slow', ...'entries-read', 4, ...]]",
    );
}
