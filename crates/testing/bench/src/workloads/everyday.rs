//! Common application patterns, and the commands that client libraries and monitoring agents send.

use super::table::{EMPTY_DATASET, GET, HASH, LIST, SESSION, SET, STRING, STRINGS, ZSET};
use super::{Dataset, Workload, define_small_dataset, define_workload};

const SESSIONS: Dataset = Dataset(100_000, 1, SESSION);
const MEDIUM_LISTS: Dataset = Dataset(1000, 200, LIST);
const OVERLAPPING_SETS: Dataset = Dataset(1000, 50, &["SADD s:%k member%m", "SADD all member1%m"]);
const OVERLAPPING_ZSETS: Dataset = Dataset(1000, 50, &["ZADD z:%k %n player%m", "ZADD all %m player1%m"]);
const BITMAPS: Dataset = Dataset(200, 1, &["SET b:%k %r", "SET all %r"]);
const PROFILE: &str = "HSET u:%k id %k name %v mail %v city Springfield plan pro visits 12 score 97 active 1";
/// The payload is a string of five bytes, with RDB version 9 and its checksum.
const RESTORE: &str = r#"RESTORE copy:%k 0 "\x00\x05hello\x09\x00\xb3\x80\x8e\xba\x31\xb2\x43\xbb" REPLACE"#;
const APPEND: &str = "APPEND log:%k %v";
const APPEND_AND_DELETE: &[&str] =
    &[APPEND, APPEND, APPEND, APPEND, APPEND, APPEND, APPEND, APPEND, APPEND, APPEND, APPEND, "DEL log:%k"];
const RATE_LIMITER: [&str; 4] = [
    "ZREMRANGEBYSCORE r:%k 17000000000%n 17000000000%n",
    "ZADD r:%k 17000000000%m request%m",
    "ZCARD r:%k",
    "EXPIRE r:%k 60",
];
const GET_AND_SET: &[&str] = &["GET key:%k", "SET key:%k %v"];
/// The rules that the Ansible role gives an application.
const APPLICATION_USER: &[&str] =
    &["SET key:%k %v", "ACL SETUSER default ~* &* +@all -@dangerous +role +info"];
const PREFIX_USER: &[&str] =
    &["SET key:%k %v", "ACL SETUSER default resetkeys ~cache:* ~key:* +@all -@dangerous +info"];

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    define_workload("everyday-capped-list", Dataset(10_000, 100, LIST), &["LPUSH l:%k %v", "LTRIM l:%k 0 99"]),
    define_workload("everyday-timeline", Dataset(200, 1000, LIST), &["LPUSH l:%k %k%m", "LTRIM l:%k 0 999", "LRANGE l:%k 0 19"]),
    define_workload("everyday-blocking-pop", MEDIUM_LISTS, &["RPUSH l:%k %v", "BLPOP l:%k 1"]),
    define_workload("everyday-reliable-queue", Dataset(1000, 1, &["RPUSH l:%k %v %v %v %v %v %v %v %v"]), &["LPUSH l:%k %v", "BLMOVE l:%k busy:%k RIGHT LEFT 1", "LREM busy:%k 1 %v"]),
    define_workload("everyday-list-index", MEDIUM_LISTS, &["LSET l:%k %m item%m", "LINDEX l:%k %n", "LLEN l:%k"]),
    define_workload("everyday-list-insert", MEDIUM_LISTS, &["LINSERT l:%k BEFORE item%m new", "LPOS l:%k item%n", "LREM l:%k 1 new"]),

    define_workload("everyday-priority-queue", Dataset(1000, 100, ZSET), &["ZADD z:%k -1%n job%m", "ZPOPMIN z:%k"]),
    define_workload("everyday-priority-queue-large", Dataset(4, 50_000, ZSET), &["ZADD z:%k -1%n job%m", "ZPOPMIN z:%k"]),
    define_workload("everyday-delayed-jobs", Dataset(20, 5000, ZSET), &["ZRANGEBYSCORE z:%k %n +inf LIMIT 0 1", "ZREM z:%k player%m", "ZADD z:%k %n player%m"]).allows_misses(),
    define_workload("everyday-sliding-window", Dataset(10_000, 64, &[RATE_LIMITER[1]]), &RATE_LIMITER),
    define_workload("everyday-sliding-window-multi", Dataset(10_000, 64, &[RATE_LIMITER[1]]), &["MULTI", RATE_LIMITER[0], RATE_LIMITER[1], RATE_LIMITER[2], RATE_LIMITER[3], "EXEC"]),
    define_workload("everyday-zset-union", OVERLAPPING_ZSETS, &["ZUNIONSTORE out 2 z:%k all WEIGHTS 1 2"]).pipeline(8),
    define_workload("everyday-zset-intersect", OVERLAPPING_ZSETS, &["ZINTERSTORE out 2 z:%k all"]).pipeline(8),
    define_workload("everyday-zset-range-store", Dataset(100, 1000, ZSET), &["ZRANGESTORE top:%k z:%k 0 19 REV"]),

    define_workload("everyday-fixed-window", EMPTY_DATASET, &["INCR n:%k", "EXPIRE n:%k 60"]),
    define_workload("everyday-lock", EMPTY_DATASET, &["SET lock:%k %v NX PX 30000", "GET lock:%k", "DEL lock:%k"]),
    define_workload("everyday-cache", SESSIONS, &["GETEX session:%k EX 600", "GET absent:%k", "SETEX session:%k 600 %v"]).allows_misses(),
    define_workload("everyday-append", Dataset(10_000, 1, &[]), APPEND_AND_DELETE).value_len(100),
    define_workload("everyday-append-large", Dataset(1000, 1, &[]), APPEND_AND_DELETE).value_len(4000).pipeline(12),
    define_workload("everyday-substring", Dataset(10_000, 1000, &["SETRANGE b:%k 1000 %v"]), &["SETRANGE b:%k %m %v", "GETRANGE b:%k %n 1023"]),
    define_workload("everyday-float", EMPTY_DATASET, &["INCRBYFLOAT n:%k 0.25", "HINCRBYFLOAT h:%k total 19.99"]),
    define_workload("everyday-mget", Dataset(100_000, 100_000, &["SET a:%m %v", "SET b:%m %v", "SET c:%m %v"]), &["MGET a:%m b:%m c:%m a:%n b:%n c:%n"]),

    define_workload("everyday-bitop", BITMAPS, &["BITOP AND out b:%k all", "BITCOUNT out"]).value_len(8 << 10).pipeline(8),
    define_workload("everyday-bitop-large", BITMAPS, &["BITOP OR out b:%k all"]).value_len(128 << 10).pipeline(2),
    define_workload("everyday-bitfield", Dataset(10_000, 64, &[]), &["BITFIELD b:%k OVERFLOW SAT INCRBY u16 #%m 1 GET u16 #%n"]),
    define_workload("everyday-bitpos", Dataset(10_000, 1, &["SETBIT b:%k 8000 1"]), &["BITPOS b:%k 1", "BITCOUNT b:%k"]),
    define_workload("everyday-hll-merge", Dataset(8, 10_000, &["PFADD u:%k user%m", "PFADD all other%m"]), &["PFMERGE out u:%k all"]).pipeline(4),
    define_workload("everyday-hll-merge-sparse", Dataset(100, 200, &["PFADD u:%k user%m", "PFADD all other%m"]), &["PFMERGE out:%k u:%k all"]).pipeline(4),

    define_workload("everyday-hash-read", define_small_dataset(HASH), &["HMGET h:%k field1 field%m field%n field15"]),
    define_workload("everyday-hash-write", Dataset(100_000, 1, &[PROFILE]), &[PROFILE]),
    define_workload("everyday-hash-create", EMPTY_DATASET, &[PROFILE, "EXPIRE u:%k 600", "HGETALL u:%k", "DEL u:%k"]),

    define_workload("everyday-set-union", OVERLAPPING_SETS, &["SUNION s:%k all"]).pipeline(8),
    define_workload("everyday-set-difference", OVERLAPPING_SETS, &["SDIFF s:%k all", "SINTERCARD 2 s:%k all"]).pipeline(8),
    define_workload("everyday-set-pop", Dataset(1000, 100, SET), &["SADD s:%k %k-%m-%n", "SPOP s:%k"]).allows_misses(),
    define_workload("everyday-set-tags", Dataset(100_000, 1, &[]), &["SADD t:%k red green blue new paid mobile", "SMISMEMBER t:%k blue black", "SMEMBERS t:%k", "DEL t:%k"]),

    define_workload("everyday-rename", STRINGS, &["RENAME key:%k old:%k", "RENAME old:%k key:%k"]),
    define_workload("everyday-copy", define_small_dataset(HASH), &["COPY h:%k copy:%k REPLACE"]),
    define_workload("everyday-dump-restore", define_small_dataset(HASH), &["DUMP h:%k", RESTORE]),
    define_workload("everyday-metadata", SESSIONS, &["EXISTS session:%k", "TYPE session:%k", "TTL session:%k"]),
    define_workload("everyday-keys", Dataset(10_000, 1, STRING), &["KEYS key:*77"]).pipeline(1),
    define_workload("everyday-scan", Dataset(100_000, 100_000, STRING), &["SCAN %m MATCH *:*99* COUNT 1000"]).pipeline(1),

    define_workload("everyday-stream-capped", Dataset(1000, 100, &["XADD x:%k %m-1 field %v"]), &["XADD x:%k MAXLEN 100 * user %k action login", "XREVRANGE x:%k + - COUNT 1", "XLEN x:%k"]),
    define_workload("everyday-stream-claim", Dataset(1000, 100, &["XADD x:%k %m-1 field %v", "XGROUP CREATE x:%k workers 0", "XREADGROUP GROUP workers a STREAMS x:%k >"]), &["XAUTOCLAIM x:%k workers b 0 %m COUNT 5", "XPENDING x:%k workers"]),

    define_workload("everyday-publish-pattern", EMPTY_DATASET, &["PUBLISH events:%k %v"]).subscriber_count(1).subscription("PSUBSCRIBE events:*\r\n"),
    define_workload("everyday-notifications", STRINGS, STRING).flags(&["--notify-keyspace-events", "E$"]).subscriber_count(1).subscription("PSUBSCRIBE __keyevent@*\r\n"),
    define_workload("everyday-transaction", define_small_dataset(HASH), &["MULTI", "HSET h:%k field%m %v", "SADD seen:%k %n", "INCR n:%k", "EXEC"]),
    define_workload("everyday-acl-application", Dataset(100_000, 1, APPLICATION_USER), GET_AND_SET),
    define_workload("everyday-acl-prefix", Dataset(100_000, 1, PREFIX_USER), GET_AND_SET),
    define_workload("everyday-maxmemory", STRINGS, GET).flags(&["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]),
    define_workload("everyday-ping", EMPTY_DATASET, &["PING"]),
    define_workload("everyday-select", STRINGS, &["SELECT 1", "SELECT 0", "GET key:%k"]),
    define_workload("everyday-handshake", EMPTY_DATASET, &["HELLO 2", "CLIENT SETNAME worker", "CLIENT SETINFO LIB-NAME client", "CLIENT SETINFO LIB-VER 1.2.3"]),

    define_workload("info-default", Dataset(1000, 1, STRING), &["INFO"]).pipeline(4),
    define_workload("info-all", Dataset(1000, 1, STRING), &["INFO all"]).pipeline(4),
    define_workload("info-server", EMPTY_DATASET, &["INFO server"]),
    define_workload("info-clients", EMPTY_DATASET, &["INFO clients"]),
    define_workload("info-memory", EMPTY_DATASET, &["INFO memory"]),
    define_workload("info-replication", EMPTY_DATASET, &["INFO replication"]),
    define_workload("info-keyspace", Dataset(1000, 1, STRING), &["INFO keyspace"]),
    define_workload("config-name", EMPTY_DATASET, &["CONFIG GET maxmemory"]),
    define_workload("config-prefix", EMPTY_DATASET, &["CONFIG GET maxmemory*"]),
    define_workload("config-substring", EMPTY_DATASET, &["CONFIG GET *timeout*"]).pipeline(4),
    define_workload("config-all", EMPTY_DATASET, &["CONFIG GET *"]).pipeline(4),
];
