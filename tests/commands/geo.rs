//! GEO commands, through a real server. The transcripts' replies are those of Redis 8.8.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::common::*;

fn assert_transcript_on_cities(transcript: &str) {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply(
        "GEOADD places 10.7522 59.9139 oslo 18.0686 59.3293 stockholm 12.5683 55.6761 copenhagen",
        "3",
    );
    client.assert_transcript(transcript);
}

#[test]
fn positions_and_distances_match_redis_digits() {
    assert_transcript_on_cities(
        "ZSCORE places oslo => '3684363714920782'
        GEOPOS places oslo nowhere => [['10.752200782299042', '59.91389982425302'], *nil]
        GEOHASH places oslo nowhere => ['u4xsudvxb20', nil]
        GEODIST places oslo stockholm => '416416.0505'
        GEODIST places oslo copenhagen MI => '300.3995'
        GEODIST places oslo oslo ft => '0.0000'
        GEODIST places oslo nowhere => nil
        GEOADD places NX 0 0 oslo 180 85.05112878 corner => 1
        GEOPOS places corner => [['180', '85.05112878']]
        GEOADD places XX CH -0.1 -0.1 oslo 1 1 nowhere => 1
        GEOPOS places oslo nowhere => [['-0.10000079870223999', '-0.10000108653881767'], *nil]",
    );
}

#[test]
fn searches_filter_sort_and_return_attributes() {
    assert_transcript_on_cities(
        "GEOSEARCH places FROMMEMBER oslo BYRADIUS 450 km DESC => ['stockholm', 'oslo']
        GEOSEARCH places FROMLONLAT 13 57 BYRADIUS 900 km COUNT 1 WITHHASH WITHDIST => [['copenhagen', '149.6377', 3685973396205428]]
        GEOSEARCH places FROMLONLAT 17 59 BYRADIUS 100 km WITHCOORD => [['stockholm', ['18.0686017870903', '59.32929934022657']]]
        GEOSEARCH places FROMMEMBER oslo BYBOX 300 1000 km ASC => ['oslo', 'copenhagen']
        GEOSEARCH places FROMMEMBER oslo BYBOX 1000 300 km ASC => ['oslo', 'stockholm']
        GEOSEARCH places FROMMEMBER oslo BYRADIUS 0 m => ['oslo']
        GEORADIUS_RO places 0 0 inf km => ['oslo', 'copenhagen', 'stockholm']
        GEORADIUS places 0 0 9000 km COUNT 2 ANY => ['oslo', 'copenhagen']
        GEORADIUSBYMEMBER_RO places stockholm 300 mi ASC WITHDIST => [['stockholm', '0.0000'], ['oslo', '258.7496']]
        GEORADIUSBYMEMBER missing oslo 1 km => []
        GEOADD edge 179.99 0 west -179.99 0 east => 2
        GEORADIUS edge 179.999 0 5 km ASC => ['west', 'east']",
    );
}

#[test]
fn results_can_be_stored() {
    assert_transcript_on_cities(
        "GEOSEARCHSTORE near places FROMMEMBER oslo BYRADIUS 450 km => 2
        GEOHASH near stockholm copenhagen => ['u6sce0t4hz0', nil]
        GEORADIUSBYMEMBER places oslo 450 km STOREDIST near => 2
        ZCOUNT near 416 417 => 1
        COMMAND GETKEYS GEORADIUS places 0 0 1 km STORE store STOREDIST near => ['places', 'store', 'near']
        GEORADIUS places 0 0 1 km STORE near => 0
        EXISTS near => 0",
    );
}

#[test]
fn invalid_input_is_rejected_without_changes() {
    assert_transcript_on_cities(
        "GEOADD places 1 1 new 0 86 pole => -ERR invalid longitude,latitude pair 0.000000,86.000000
        GEOADD places NX XX 1 1 new => -ERR syntax error
        GEOADD places NX CH CH => -ERR syntax error
        GEODIST places oslo oslo yards => -ERR unsupported unit provided. please use M, KM, FT, MI
        GEORADIUS places 0 0 -1 km STORE places => -ERR radius cannot be negative
        GEORADIUS places 0 0 1 km COUNT 0 => -ERR COUNT must be > 0
        GEORADIUS places 0 0 1 km ANY => -ERR the ANY argument requires COUNT argument
        GEORADIUS_RO places 0 0 1 km STORE places => -ERR syntax error
        GEORADIUSBYMEMBER places nowhere 1 km STORE places => -ERR could not decode requested zset member
        GEOSEARCH places FROMMEMBER oslo FROMLONLAT 0 0 BYRADIUS 1 m => -ERR syntax error
        GEOSEARCH places FROMMEMBER oslo BYBOX 1 x m => -ERR need numeric height
        GEOSEARCH places BYRADIUS 1 m ASC WITHDIST => -ERR exactly one of FROMMEMBER or FROMLONLAT can be specified for GEOSEARCH
        GEOSEARCHSTORE places places FROMMEMBER oslo BYRADIUS 1 m WITHDIST => -ERR GEOSEARCHSTORE is not compatible with WITHDIST, WITHHASH and WITHCOORD options
        ZCARD places => 3",
    );
}

#[test]
fn search_returns_exactly_the_members_within_its_radius() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    client.call_pipeline((0..400).map(|member| {
        format!("GEOADD g {} {} {member}", rng.random_range(-20.0..20.0), rng.random_range(-60.0..60.0))
    }));
    for center_member in 0..20 {
        let radius = rng.random_range(10.0..3000.0);
        let distances =
            client.call_pipeline((0..400).map(|member| format!("GEODIST g {center_member} {member} km")));
        let is_within_radius = |member: &usize| {
            render_reply(&distances[*member]).trim_matches('\'').parse::<f64>().unwrap() <= radius
        };
        let mut expected_members: Vec<_> =
            (0..400).filter(is_within_radius).map(|member| format!("'{member}'")).collect();
        expected_members.sort();
        client.assert_sorted_reply(
            &format!("GEORADIUSBYMEMBER g {center_member} {radius} km"),
            &format!("[{}]", expected_members.join(", ")),
        );
    }
}

#[test]
fn polygon_search_excludes_a_concave_part() {
    start_kvd(&[]).connect().assert_transcript(
        "
        GEOADD g 1 1 west 5 1 east 3 3 notch 9 9 outside => 4
        GEOSEARCH g BYPOLYGON 5 0 0 7 0 7 4 3 2 0 4 ASC => ['east', 'west']
        GEOSEARCHSTORE result g BYPOLYGON 3 0 0 0 3 3 0 => 1
        GEOSEARCH g BYPOLYGON 3 0 0 0 3 3 => -ERR GEOSEARCH BYPOLYGON must have at least 3 vertices
        GEOSEARCH g BYPOLYGON 3 0 0 0 3 3 90 => -ERR invalid longitude,latitude pair...
        GEOSEARCH g FROMLONLAT 0 0 BYPOLYGON 3 0 0 0 3 3 0 => -ERR syntax error
        GEOSEARCH g BYPOLYGON 3 0 0 0 3 3 0 BYRADIUS 1 km => -ERR syntax error
        ",
    );
}
