//! The workloads and scenarios, a row each.

use std::time::Duration;

use super::{
    Dataset, Scenario, ScenarioKind, Transport, Workload, define_large_dataset, define_small_dataset,
    define_tiny_dataset, define_workload,
};

pub(super) const STRING: &[&str] = &["SET key:%k %v"];
const MILLION_STRINGS: Dataset = Dataset(1_000_000, 1, STRING);
pub(super) const STRINGS: Dataset = Dataset(100_000, 1, STRING);
pub(super) const EMPTY_DATASET: Dataset = Dataset(100_000, 1, &[]);
pub(super) const GET: &[&str] = &["GET key:%k"];

pub(super) const SESSION: &[&str] = &["SET session:%k %v EX 1800"];
pub(super) const HASH: &[&str] = &["HSET h:%k field%m %v"];
const HASH_MIX: &[&str] = &["HSET h:%k field%m %v", "HGET h:%k field%n", "HINCRBY h:%k count 1"];
pub(super) const LIST: &[&str] = &["RPUSH l:%k item%m"];
const QUEUE: &[&str] = &["LPUSH l:%k item%m", "RPOP l:%k"];
pub(super) const SET: &[&str] = &["SADD s:%k member%m"];
const SET_MIX: &[&str] = &["SREM s:%k member%m", "SADD s:%k member%m", "SISMEMBER s:%k member%n"];
const INTEGERS: &[&str] = &["SADD s:%k %m"];
pub(super) const ZSET: &[&str] = &["ZADD z:%k %n player%m"];
const ZSET_WRITE: &[&str] = &["ZADD z:%k %n player%m", "ZINCRBY z:%k 1 player%n"];
const ZSET_READ: &[&str] = &["ZSCORE z:%k player%m", "ZRANK z:%k player%n", "ZRANGE z:%k 0 9 REV WITHSCORES"];
const STREAM: &[&str] = &["XADD x:%k %m-1 field %v", "XGROUP CREATE x:%k workers 0"];
const STREAM_RANGE: &[&str] = &["XRANGE x:%k %m + COUNT 10"];
/// Rewinding the group gives the next entry a known id to acknowledge.
const STREAM_GROUP: &[&str] = &[
    "XGROUP SETID x:%k workers %m-0",
    "XREADGROUP GROUP workers w COUNT 1 STREAMS x:%k >",
    "XACK x:%k workers %m-1",
];
const BITMAP_MIX: &[&str] = &["SETBIT b:%k %m 1", "GETBIT b:%k %n", "BITFIELD b:%k INCRBY u8 %n 1"];
const HLL: &[&str] = &["PFADD u:%k user%m"];
const HLL_MIX: &[&str] = &["PFADD u:%k user%m", "PFCOUNT u:%k"];
const GEO: &[&str] = &["GEOADD g:%k %x %y place%m"];
const GEO_MIX: &[&str] = &[
    "GEOADD g:%k %x %y place%m",
    "GEODIST g:%k place%m place%n",
    "GEOSEARCH g:%k FROMLONLAT %x %y BYRADIUS 300 m ASC COUNT 10",
];
const BLOOM_ADD: &[&str] = &["BF.ADD b:%k item%m"];
const BLOOM_MIX: &[&str] = &["BF.ADD b:%k item%m", "BF.EXISTS b:%k item%n", "BF.EXISTS b:%k absent%n"];
const RESERVED_FILTER: Dataset =
    Dataset(1, 4_000_000, &["BF.RESERVE b:%k 0.01 4000000", "BF.ADD b:%k item%m"]);
/// Every item is new, because each pass ends by deleting its filter.
const BLOOM_CREATE: &[&str] = &[
    "BF.ADD b:%k a%m",
    "BF.ADD b:%k b%m",
    "BF.ADD b:%k c%m",
    "BF.ADD b:%k d%m",
    "BF.ADD b:%k e%m",
    "BF.ADD b:%k f%m",
    "BF.ADD b:%k g%m",
    "DEL b:%k",
];
const NUMBERS: &[&str] = &["RPUSH l:%k %m%n"];

const UNLOCK_SCRIPT: &str =
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0";
const JSON_SCRIPT: &str = "local job = cjson.decode(ARGV[1]) \
    for i = 1, 10 do job.tries = redis.call('hincrby', KEYS[1], 'tries', 1) end return cjson.encode(job)";
const LIBRARY: &[&str] = &[r##"FUNCTION LOAD "#!lua name=bench\n
    redis.register_function('add', function(keys, args) return redis.call('incrby', keys[1], args[1]) end)""##];
/// RedisJSON or valkey-json.
const JSON_MODULE: &str = "KVD_JSON_MODULE";
const JSON_SET: &[&str] = &[
    r#"JSON.SET j:%k $ '{"id":"%k","name":"%v","active":true,"score":97.5,"tags":["new","paid","mobile"],"address":{"street":"12 Main Street","city":"Springfield","zip":49007},"visits":[3,14,15,92]}'"#,
];
const JSON_DOCUMENTS: Dataset = Dataset(100_000, 1, JSON_SET);
const AOF_FLAGS: &[&str] = &["--appendonly", "yes", "--auto-aof-rewrite-percentage", "0"];
const LRU_FLAGS: &[&str] = &["--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lru"];
const LFU_FLAGS: &[&str] = &["--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lfu"];

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    define_workload("basic-get-p32", MILLION_STRINGS, GET),
    define_workload("basic-set-p32", MILLION_STRINGS, STRING),
    define_workload("basic-get-p1", MILLION_STRINGS, GET).pipeline(1),
    define_workload("basic-set-p1", MILLION_STRINGS, STRING).pipeline(1),
    define_workload("basic-get-p256", STRINGS, GET).pipeline(256),
    define_workload("basic-one-client", MILLION_STRINGS, GET).one_client(),

    define_workload("cluster-get-p32", MILLION_STRINGS, GET).cluster(),
    define_workload("cluster-set-p32", MILLION_STRINGS, STRING).cluster(),
    define_workload("cluster-get-p1", MILLION_STRINGS, GET).pipeline(1).cluster(),
    define_workload("cluster-sessions", Dataset(500_000, 1, SESSION), &["SET session:%k %v EX 1800", "GET session:%k"]).cluster(),
    define_workload("cluster-tagged-mget", Dataset(100_000, 1, &["MSET {%k}a %v {%k}b %v {%k}c %v"]), &["MGET {%k}a {%k}b {%k}c"]).cluster(),
    define_workload("cluster-evict-lru", MILLION_STRINGS, STRING).flags(LRU_FLAGS).value_len(64).cluster(),

    define_workload("app-logged-set", MILLION_STRINGS, STRING).flags(AOF_FLAGS),
    define_workload("app-sessions", Dataset(500_000, 1, SESSION), &["SET session:%k %v EX 1800", "GET session:%k", "EXPIRE session:%k 3600"]).value_len(200),
    define_workload("app-counters", Dataset(1_000_000, 1, &["SET n:%k 1"]), &["INCR n:%k"]),
    define_workload("app-hashes", Dataset(100_000, 8, HASH), &["HSET h:%k field%m %v", "HGET h:%k field%n"]),
    define_workload("app-queues", Dataset(1000, 200, LIST), QUEUE),
    define_workload("app-leaderboards", Dataset(20, 20_000, ZSET), &["ZINCRBY z:%k 7 player%m", "ZREVRANK z:%k player%n", "ZADD z:%k %m player%n", "ZREVRANGE z:%k 0 9 WITHSCORES"]),
    define_workload("app-sets", Dataset(1000, 500, SET), SET_MIX),
    define_workload("app-streams", Dataset(1000, 200, STREAM), &["XADD x:%k MAXLEN ~ 200 * field %v"]),

    define_workload("value-get-16", MILLION_STRINGS, GET).value_len(16),
    define_workload("value-set-16", MILLION_STRINGS, STRING).value_len(16),
    define_workload("value-get-256", Dataset(300_000, 1, STRING), GET).value_len(256),
    define_workload("value-set-256", Dataset(300_000, 1, STRING), STRING).value_len(256),
    define_workload("value-get-2k", Dataset(40_000, 1, STRING), GET).value_len(2 << 10).pipeline(16),
    define_workload("value-set-2k", Dataset(40_000, 1, STRING), STRING).value_len(2 << 10).pipeline(16),
    define_workload("value-get-16k", Dataset(4000, 1, STRING), GET).value_len(16 << 10).pipeline(4),
    define_workload("value-set-16k", Dataset(4000, 1, STRING), STRING).value_len(16 << 10).pipeline(4),
    define_workload("value-get-64k", Dataset(1200, 1, STRING), GET).value_len(64 << 10).pipeline(1),
    define_workload("value-set-64k", Dataset(1200, 1, STRING), STRING).value_len(64 << 10).pipeline(1),
    define_workload("value-get-100k", Dataset(800, 1, STRING), GET).value_len(100_000).pipeline(1),
    define_workload("value-set-100k", Dataset(800, 1, STRING), STRING).value_len(100_000).pipeline(1),
    define_workload("value-get-1m", Dataset(80, 1, STRING), GET).value_len(1_000_000).pipeline(1),
    define_workload("value-set-1m", Dataset(80, 1, STRING), STRING).value_len(1_000_000).pipeline(1),
    define_workload("value-logged-64k", Dataset(1200, 1, STRING), STRING).value_len(64 << 10).pipeline(1).flags(AOF_FLAGS),
    define_workload("value-logged-100k", Dataset(800, 1, STRING), STRING).value_len(100_000).pipeline(1).flags(AOF_FLAGS),
    define_workload("value-logged-1m", Dataset(80, 1, STRING), STRING).value_len(1_000_000).pipeline(1).flags(AOF_FLAGS),

    define_workload("unix-get-p32", STRINGS, GET).transport(Transport::Unix),
    define_workload("unix-set-p1", STRINGS, STRING).transport(Transport::Unix).pipeline(1),
    define_workload("tls-get-p32", STRINGS, GET).transport(Transport::Tls),
    define_workload("tls-set-p1", STRINGS, STRING).transport(Transport::Tls).pipeline(1),
    define_workload("tls-get-100k", Dataset(800, 1, STRING), GET).transport(Transport::Tls).value_len(100_000).pipeline(1),
    define_workload("tls-set-100k", Dataset(800, 1, STRING), STRING).transport(Transport::Tls).value_len(100_000).pipeline(1),
    define_workload("resp3-get", Dataset(1000, 1, STRING), GET).resp3(),
    define_workload("resp3-hash", define_small_dataset(HASH), &["HGETALL h:%k"]).resp3(),
    define_workload("resp3-zset", define_small_dataset(ZSET), ZSET_READ).resp3(),

    define_workload("replicated-set-p32", MILLION_STRINGS, STRING).replicated(STRING),
    define_workload("replicated-set-p1", MILLION_STRINGS, STRING).replicated(STRING).pipeline(1),
    define_workload("replicated-one-client", MILLION_STRINGS, STRING).replicated(STRING).one_client(),
    define_workload("replicated-one-client-wait", MILLION_STRINGS, STRING).replicated(&["SET key:%k %v", "WAIT 2 0"]).one_client(),

    define_workload("string-ttl", STRINGS, &["SET key:%k %v EX 3600", "GET key:%k", "EXPIRE key:%k 7200", "TTL key:%k"]),
    define_workload("string-create-delete", EMPTY_DATASET, &["SET key:%k %v", "DEL key:%k"]),
    define_workload("string-lock", EMPTY_DATASET, &["SET lock:%k %v NX PX 30000", "SET lock:%k %v IFEQ %v PX 30000", "DELEX lock:%k IFEQ %v"]).allows_misses(),
    define_workload("string-delifeq", EMPTY_DATASET, &["SET lock:%k %v NX PX 30000", "DELIFEQ lock:%k %v"]).allows_misses(),
    define_workload("string-digest", STRINGS, &["DIGEST key:%k", "SET key:%k %v IFDNE 0000000000000000"]).value_len(200),
    define_workload("string-increx", EMPTY_DATASET, &["INCREX n:%k BYINT 1 UBOUND 1000000 EX 3600 ENX"]),
    define_workload("string-increx-float", EMPTY_DATASET, &["INCREX n:%k BYFLOAT 0.5 UBOUND 1000000"]),
    define_workload("string-bless", STRINGS, &["BLESS SET key:%k NO-EVICT", "BLESS GET key:%k", "BLESS CLEAR key:%k NO-EVICT"]).allows_misses(),
    define_workload("string-multi-key", EMPTY_DATASET, &["MSET a:%k %v b:%k %v c:%k %v d:%k %v", "MGET a:%k b:%k c:%k d:%k"]),

    define_workload("hash-tiny", define_tiny_dataset(HASH), HASH_MIX),
    define_workload("hash-small", define_small_dataset(HASH), HASH_MIX),
    define_workload("hash-small-getall", define_small_dataset(HASH), &["HGETALL h:%k"]),
    define_workload("hash-large", define_large_dataset(HASH), HASH_MIX),
    define_workload("hash-large-getall", Dataset(10, 10_000, HASH), &["HGETALL h:%k"]).pipeline(1),
    define_workload("hash-import", Dataset(10_000, 1, &[]), &["HIMPORT PREPARE user name mail age city", "HIMPORT SET a:%k user %v %v 30 %v", "HIMPORT SET b:%k user %v %v 31 %v", "HIMPORT SET c:%k user %v %v 32 %v"]),
    define_workload("set-member-ttl", define_small_dataset(SET), &["SEXPIRE s:%k 3600 MEMBERS 1 member%m", "STTL s:%k MEMBERS 1 member%n"]),
    define_workload("set-large-member-ttl", define_large_dataset(SET), &["SADDEX s:%k EX 3600 MEMBERS 1 member%m", "SISMEMBER s:%k member%n", "SPERSIST s:%k MEMBERS 1 member%n"]),
    define_workload("hash-field-ttl", define_small_dataset(HASH), &["HEXPIRE h:%k 3600 FIELDS 1 field%m", "HTTL h:%k FIELDS 1 field%n"]),

    define_workload("list-tiny", define_tiny_dataset(LIST), QUEUE),
    define_workload("list-small", define_small_dataset(LIST), QUEUE),
    define_workload("list-small-range", define_small_dataset(LIST), &["LRANGE l:%k 0 -1"]),
    define_workload("list-large", define_large_dataset(LIST), QUEUE),
    define_workload("list-large-range", define_large_dataset(LIST), &["LRANGE l:%k 0 99", "LINDEX l:%k %m"]),
    define_workload("list-long-range", Dataset(10, 10_000, LIST), &["LRANGE l:%k 0 -1"]).pipeline(1),
    define_workload("list-medium", Dataset(1000, 100, LIST), &["LPUSH l:%k item%m", "LTRIM l:%k 0 99"]),
    define_workload("list-medium-search", Dataset(1000, 500, LIST), &["LREM l:%k 1 item%m", "RPUSH l:%k item%m", "LPOS l:%k item%n"]),
    define_workload("list-move", define_small_dataset(LIST), &["LMOVE l:%k busy RIGHT LEFT", "BLMOVE busy l:%k LEFT LEFT 0"]),
    define_workload("list-move-many", define_small_dataset(LIST), &["LMOVEM l:%k busy RIGHT LEFT COUNT 8 BULK", "BLMOVEM busy l:%k LEFT LEFT 0 EXACTLY 8 OBO"]).allows_misses(),
    define_workload("list-large-values", Dataset(1, 10_000, &["RPUSH l:%k %m%v"]), &["LPUSH l:%k %v", "RPOP l:%k"]).value_len(1000),

    define_workload("set-tiny", define_tiny_dataset(SET), SET_MIX),
    define_workload("set-small", define_small_dataset(SET), SET_MIX),
    define_workload("set-small-integers", define_small_dataset(INTEGERS), &["SREM s:%k %m", "SADD s:%k %m", "SISMEMBER s:%k %n"]),
    define_workload("set-small-intersect", define_small_dataset(&["SADD s:%k member%m", "SADD all member%m"]), &["SINTER s:%k all"]),
    define_workload("set-large", define_large_dataset(SET), SET_MIX),
    define_workload("set-large-random", define_large_dataset(SET), &["SRANDMEMBER s:%k"]),
    define_workload("set-medium", Dataset(1000, 120, SET), SET_MIX),
    define_workload("set-medium-intersect-integers", Dataset(1000, 400, &["SADD s:%k 1%m", "SADD all 1%m"]), &["SINTERCARD 2 s:%k all"]),
    define_workload("set-cardinality", Dataset(1000, 120, &["SADD s:%k member%m", "SADD all member1%m"]), &["SUNIONCARD 2 s:%k all", "SDIFFCARD 2 s:%k all"]),
    define_workload("set-cardinality-approx", Dataset(4, 5000, &["SADD s:%k member%m", "SADD all member1%m"]), &["SUNIONCARD 2 s:%k all APPROX"]).pipeline(4),
    define_workload("set-small-members", define_small_dataset(SET), &["SMEMBERS s:%k"]),
    define_workload("set-large-combine", Dataset(4, 5000, &["SADD s:%k member%m", "SADD all member%m"]), &["SINTERSTORE out s:%k all", "SUNION s:%k all", "SDIFF s:%k all"]).pipeline(1).allows_misses(),

    define_workload("zset-tiny", define_tiny_dataset(ZSET), ZSET_WRITE),
    define_workload("zset-medium", Dataset(1000, 120, ZSET), ZSET_WRITE),
    define_workload("zset-move", define_small_dataset(ZSET), &["ZMOVE z:%k busy:%k MIN COUNT 4", "BZMOVE busy:%k z:%k MAX 0 COUNT 4"]).allows_misses(),
    define_workload("zset-move-member", define_small_dataset(ZSET), &["ZMOVEMEMBER z:%k busy:%k MEMBERS 1 player%m", "ZMOVEMEMBER busy:%k z:%k MEMBERS 1 player%m"]).allows_misses(),
    define_workload("zset-aggregate-count", define_small_dataset(&["ZADD z:%k %n player%m", "ZADD all 1 player%m"]), &["ZUNION 2 z:%k all AGGREGATE COUNT WITHSCORES"]),
    define_workload("zset-long-range", Dataset(10, 10_000, ZSET), &["ZRANGE z:%k 0 -1 WITHSCORES"]).pipeline(1),
    define_workload("zset-small-write", define_small_dataset(ZSET), ZSET_WRITE),
    define_workload("zset-small-read", define_small_dataset(ZSET), ZSET_READ),
    define_workload("zset-large-write", define_large_dataset(ZSET), ZSET_WRITE),
    define_workload("zset-large-read", define_large_dataset(ZSET), ZSET_READ),
    define_workload("zset-large-lex", define_large_dataset(&["ZADD z:%k 0 index:word:%m:suffix"]), &["ZREM z:%k index:word:%m:suffix", "ZADD z:%k 0 index:word:%m:suffix", "ZRANGE z:%k [index:word:%n + BYLEX LIMIT 0 10"]).allows_misses(),

    define_workload("stream-small-add", define_small_dataset(STREAM), &["XADD x:%k MAXLEN 16 * field %v"]),
    define_workload("stream-small-range", define_small_dataset(STREAM), STREAM_RANGE),
    define_workload("stream-small-group", define_small_dataset(STREAM), STREAM_GROUP).allows_misses(),
    define_workload("stream-idempotent", define_small_dataset(STREAM), &["XADD x:%k IDMP producer order%k-%m-%n MAXLEN ~ 200 * field %v"]),
    define_workload("stream-idempotent-auto", define_small_dataset(STREAM), &["XADD x:%k IDMPAUTO producer MAXLEN ~ 200 * field %m-%n"]),
    define_workload("stream-trim-delref", define_small_dataset(STREAM), &["XADD x:%k DELREF MAXLEN 16 * field %v", "XREADGROUP GROUP workers w COUNT 1 STREAMS x:%k >"]).allows_misses(),
    define_workload("stream-trim-acked", define_small_dataset(STREAM), &["XADD x:%k ACKED MAXLEN 16 * field %v", "XREADGROUP GROUP workers w NOACK STREAMS x:%k >"]).allows_misses(),
    define_workload("stream-nack-claim", define_small_dataset(STREAM), &["XNACK x:%k workers FAIL IDS 1 %m-1 FORCE", "XREADGROUP GROUP workers w COUNT 1 CLAIM 60000 STREAMS x:%k >"]).allows_misses(),
    define_workload("stream-ackdel", define_large_dataset(STREAM), &["XCLAIM x:%k workers w 0 %m-1 FORCE JUSTID", "XACKDEL x:%k workers ACKED IDS 1 %m-1"]).allows_misses(),
    define_workload("stream-delex", define_large_dataset(STREAM), &["XDELEX x:%k DELREF IDS 1 %m-1"]).allows_misses(),
    define_workload("stream-maxcount", define_small_dataset(STREAM), &["XREAD MAXCOUNT 10 MAXSIZE 4096 STREAMS x:%k 0"]),
    define_workload("stream-large-add", define_large_dataset(STREAM), &["XADD x:%k MAXLEN ~ 1000000 * field %v"]),
    define_workload("stream-large-range", define_large_dataset(STREAM), STREAM_RANGE),
    define_workload("stream-large-group", define_large_dataset(STREAM), STREAM_GROUP).allows_misses(),

    define_workload("bitmap-small", Dataset(10_000, 1000, &["SETBIT b:%k 1024 1"]), BITMAP_MIX),
    define_workload("bitmap-large", Dataset(1, 100_000_000, &["SETBIT b:%k 100000024 1"]), BITMAP_MIX),
    define_workload("bitmap-positions", Dataset(1000, 100, &["SETBIT b:%k 1%m0 1"]), &["BITRANGEINTARRAY b:%k 0 -1"]),
    define_workload("bitmap-large-count", Dataset(16, 1, &["SET b:%k %v"]), &["BITCOUNT b:%k"]).value_len(128 << 10).pipeline(4),

    define_workload("hll-small", define_small_dataset(HLL), HLL_MIX),
    define_workload("hll-large", define_large_dataset(HLL), HLL_MIX),
    define_workload("hll-large-union", Dataset(4, 50_000, &["PFADD u:%k user%m", "PFADD all user%m"]), &["PFCOUNT u:%k all"]).pipeline(4),

    define_workload("geo-small", define_small_dataset(GEO), GEO_MIX),
    define_workload("geo-polygon", define_small_dataset(GEO), &["GEOSEARCH g:%k BYPOLYGON 4 -90 -80 90 -80 90 80 -90 80 ASC COUNT 10"]),
    define_workload("geo-large", define_large_dataset(GEO), GEO_MIX),

    define_workload("sort-small", define_small_dataset(NUMBERS), &["SORT l:%k"]),
    define_workload("sort-large", Dataset(1, 10_000, NUMBERS), &["SORT l:%k DESC LIMIT 0 100"]).pipeline(1),
    define_workload("sort-by", Dataset(1, 1000, &["RPUSH l:%k %m", "SET weight:%m %n"]), &["SORT l:%k BY weight:* GET weight:*"]).pipeline(1),

    define_workload("scan-small", define_small_dataset(HASH), &["HSCAN h:%k 0"]),
    define_workload("scan-large", Dataset(200_000, 200_000, STRING), &["SCAN %m MATCH key:*1 COUNT 100"]).pipeline(4),

    define_workload("multi-small", STRINGS, &["MULTI", "INCR n:%k", "EXPIRE n:%k 60", "EXEC"]),
    define_workload("multi-condition", STRINGS, &["MULTI", "INCR n:%k", "EXEC IFNE key:%k other"]),
    define_workload("multi-watch", STRINGS, &["WATCH key:%k", "GET key:%k", "MULTI", "SET key:%k %v", "EXEC"]).allows_misses(),

    define_workload("script-lock", EMPTY_DATASET, &["SET lock:%k %v NX PX 30000", "EVALSHA %s 1 lock:%k %v"]).script(UNLOCK_SCRIPT).allows_misses(),
    define_workload("script-json", Dataset(10_000, 1, &[]), &[r#"EVALSHA %s 1 job:%k '{"name":"%v","tags":[1,2,3]}'"#]).script(JSON_SCRIPT),
    define_workload("script-function", Dataset(100_000, 1, LIBRARY), &["FCALL add 1 n:%k 2"]),

    define_workload("bloom-add", RESERVED_FILTER, BLOOM_ADD),
    define_workload("bloom-exists", RESERVED_FILTER, &["BF.EXISTS b:%k item%m"]),
    define_workload("bloom-exists-absent", RESERVED_FILTER, &["BF.EXISTS b:%k absent%m"]),
    define_workload("bloom-many", RESERVED_FILTER, &["BF.MADD b:%k item%m item%n", "BF.MEXISTS b:%k a%m b%m c%m d%m e%m f%m item%m item%n"]),
    define_workload("bloom-scaled", define_large_dataset(BLOOM_ADD), BLOOM_MIX),
    define_workload("bloom-small", Dataset(100_000, 16, BLOOM_ADD), BLOOM_MIX),
    define_workload("bloom-create", EMPTY_DATASET, BLOOM_CREATE),

    define_workload("module-json-set", JSON_DOCUMENTS, JSON_SET).module(JSON_MODULE),
    define_workload("module-json-get", JSON_DOCUMENTS, &["JSON.GET j:%k"]).module(JSON_MODULE),
    define_workload("module-json-set-path", JSON_DOCUMENTS, &["JSON.SET j:%k $.address.zip 10001"]).module(JSON_MODULE),
    define_workload("module-json-get-path", JSON_DOCUMENTS, &["JSON.GET j:%k $.address.city"]).module(JSON_MODULE),

    define_workload("pubsub-one", EMPTY_DATASET, &["PUBLISH news %v"]).subscriber_count(1),
    define_workload("pubsub-fan-out", EMPTY_DATASET, &["PUBLISH news %v"]).subscriber_count(50).pipeline(8),

    define_workload("evict-lru", MILLION_STRINGS, STRING).flags(LRU_FLAGS).value_len(64),
    define_workload("evict-lfu", MILLION_STRINGS, STRING).flags(LFU_FLAGS).value_len(64),
    define_workload("evict-lrm", Dataset(1_000_000, 1, &["CONFIG SET maxmemory-policy allkeys-lrm", "SET key:%k %v"]), STRING).flags(LRU_FLAGS).value_len(64),

    define_workload("admin-hotkeys-session", Dataset(100_000, 1, &["SET key:%k %v", "HOTKEYS START METRICS 2 CPU NET"]), GET),
    define_workload("admin-hotkeys-top-k", Dataset(100_000, 1, &["SET key:%k %v", "CONFIG SET hotkeys-top-k 16"]), GET),
    define_workload("admin-client-limit", STRINGS, GET).flags(&["--maxmemory-clients", "64mb"]),
    define_workload("admin-acl-role", Dataset(100_000, 1, &["SET key:%k %v", "ACL SETROLE app ~key:* +get db=0", "ACL SETUSER default resetkeys role=app"]), GET),
];

/// One value of ten million elements.
const fn define_snapshot_scenario(
    name: &'static str,
    setup: &'static [&'static str],
    commands: &'static [&'static str],
) -> Scenario {
    let workload = define_workload(name, Dataset(1, 10_000_000, setup), commands).value_len(8).pipeline(4);
    Scenario { kind: ScenarioKind::Snapshot, workload }
}

const fn define_load_scenario(name: &'static str, dataset: Dataset, value_len: usize) -> Scenario {
    Scenario {
        kind: ScenarioKind::RestartAndSync,
        workload: define_workload(name, dataset, &[]).value_len(value_len),
    }
}

const RANDOM_STRING: &[&str] = &["SET key:%k %r"];

/// 1 GB of incompressible values.
pub const REJOIN_DATASET: Workload =
    define_workload("rejoin", Dataset(1_000_000, 1, RANDOM_STRING), &[]).value_len(1000);

const REJOIN_LOAD: Workload =
    define_workload("SET, pipeline 32", Dataset(1_000_000, 1, &[]), &["SET load:%k %v"]);

pub const REJOIN_LOADS: [Workload; 2] =
    [Workload { name: "SET, no pipeline", ..REJOIN_LOAD.pipeline(1) }, REJOIN_LOAD];

#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    Scenario { kind: ScenarioKind::Snapshot, workload: define_workload("snapshot-keys", Dataset(5_000_000, 1, RANDOM_STRING), RANDOM_STRING).value_len(100) },
    define_snapshot_scenario("snapshot-hash", HASH, HASH),
    define_snapshot_scenario("snapshot-list", LIST, QUEUE),
    define_snapshot_scenario("snapshot-set", SET, &["SREM s:%k member%m", "SADD s:%k member%m"]),
    define_snapshot_scenario("snapshot-zset", ZSET, &["ZADD z:%k %n player%m"]),
    define_snapshot_scenario("snapshot-stream", &["XADD x:%k %m-1 field %v"], &["XADD x:%k * field %v", "XDEL x:%k %m-1"]),
    define_snapshot_scenario("snapshot-string", &["APPEND b:%k %m%r"], &["SETRANGE b:%k 1%m %v"]),

    define_load_scenario("load-strings", Dataset(3_000_000, 1, STRING), 100),
    define_load_scenario("load-noise", Dataset(3_000_000, 1, RANDOM_STRING), 100),
    define_load_scenario("load-hashes", Dataset(1_000_000, 1, &["HSET h:%k id %k name %r a %v b %v c %v d 1 e 22 f 333"]), 12),
    define_load_scenario("load-lists", Dataset(1_000_000, 1, &["RPUSH l:%k %k %r a%v b%v c%v 1 22 333"]), 12),
    define_load_scenario("load-sets", Dataset(1_000_000, 1, &["SADD s:%k %k %r a%v b%v c%v 1 22 333"]), 12),
    define_load_scenario("load-zsets", Dataset(1_000_000, 1, &["ZADD z:%k 1 %k 2 %r 3.5 a%v 40 b%v 500 c%v 6 d 7 e 8 f"]), 12),
];

/// Each with the pause between two batches.
#[rustfmt::skip]
pub const READ_LEASE_WORKLOADS: &[(Workload, Duration)] = &[
    (define_workload("One client, pausing for 1 ms", STRINGS, GET).one_client(), Duration::from_millis(1)),
    (define_workload("One client", STRINGS, GET).one_client(), Duration::ZERO),
    (define_workload("48 clients", STRINGS, GET).pipeline(1), Duration::ZERO),
    (define_workload("48 clients, pipeline 32", STRINGS, GET), Duration::ZERO),
];
