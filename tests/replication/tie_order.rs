//! Writes whose result depends on how ties are ordered give the same value on a master and its replica.

use super::*;

/// Returns the master's `sync_full` count, after checking each stored result.
fn check_stored_results(master: ServerBuilder, replica: ServerBuilder) -> i64 {
    let master = master.start();
    let replica = replica.replica_of(&master).start();
    let mut client = master.connect();
    for index in 0..200 {
        let member = format!("m{}", index * 7 % 200);
        client.call_pipeline([
            format!("SET weight:{member} {}", index % 3),
            format!("RPUSH list {member}"),
            format!("SADD set {member}"),
            format!("ZADD zset {index} {member}"),
            format!("GEOADD points 10.{} 50 {member}", index % 3),
        ]);
    }
    let sorts = ["list", "set", "zset"].into_iter().flat_map(|key| {
        ["", "DESC", "LIMIT 60 20", "LIMIT 5 1"].map(|options| {
            (format!("SORT {key} BY weight:* ALPHA {options} STORE result"), "LRANGE result 0 -1")
        })
    });
    let searches = ["COUNT 70", "COUNT 70 DESC", "COUNT 5 ANY"].map(|options| {
        let request = format!("GEOSEARCHSTORE result points FROMLONLAT 10 50 BYRADIUS 99 km {options}");
        (request, "ZRANGE result 0 -1 WITHSCORES")
    });
    for (request, read_request) in sorts.chain(searches) {
        replica.wait_for_master_link();
        client.call_int(&request);
        let expected = client.call(read_request);
        wait_until(&format!("the replica has the result of {request}"), || {
            replica.connect().try_call(read_request).is_ok_and(|reply| reply == expected)
        });
    }
    client.get_info_int("sync_full")
}

#[test]
fn a_kvd_master_replicates_the_result_without_a_full_sync() {
    assert_eq!(check_stored_results(ServerBuilder::server(KVD), ServerBuilder::server(KVD)), 1);
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn ties_are_stored_identically_by_kvd_redis_and_valkey() {
    for peer in Peer::ALL {
        check_stored_results(peer.prepare_server(), ServerBuilder::server(KVD));
        assert_eq!(check_stored_results(ServerBuilder::server(KVD), peer.prepare_server()), 1);
    }
}
