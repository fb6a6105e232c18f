//! Generates the arguments for the lower-case names in templates.txt.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub type Argument = Vec<u8>;

/// The keys intended for each type. Occasionally a key of another type is used instead.
const KEYS: &[(&str, &str)] = &[
    ("string", "s1 s2 s3"),
    ("list", "l1 l2"),
    ("hash", "h1 h2"),
    ("set", "t1 t2 t3"),
    ("zset", "z1 z2 z3"),
    ("stream", "x1 x2"),
    ("hll", "p1 p2 p3"),
    ("geo", "g1"),
];

/// Space-separated values. Two consecutive spaces denote an empty argument.
const VALUE_POOLS: &[(&str, &str)] = &[
    // No small positive number is here, as it could become a deadline that passes during the test.
    (
        "invalid",
        " x -1 0 -0 01 +1 1.5 1e3 nan inf -inf ( (1 1- 4294967296 9223372036854775807 \
             -9223372036854775808 9223372036854775808 18446744073709551616",
    ),
    ("bound", "-inf +inf -inf +inf (-inf (inf 0 (0 1 (1 2 (2 -1 1.5 (3 10 1e10"),
    ("consumer", "ann bob cy"),
    ("count", "0 1 1 2 2 3 5 10 200"),
    ("db", "0 0 1 2"),
    ("digest", "e0e1f9fabfc9d4800c877a703b823ac0578ff8db E0E1F9FABFC9D4800C877A703B823AC0578FF8DB ffff"),
    // The digests of `a`, `hello` and `12`.
    ("string_digest", "e6c632b61e964e1f 9555e8555c62dcfd 9555E8555C62DCFD 7ecd2e572c949f74 ffff"),
    ("digit", "0 1 2 3 4 5 6 7 8 9"),
    ("distance", "0 1 50 200 1000.5 5000 30000 1000000"),
    ("float", "0 1 -1 0.1 -2.5 3.0e3 1e-5 10.50 .5 1e17 123456789.123456789 1e300"),
    ("future_id", "4102444800000-0 4102444800000-1 4102444800000-2 4102444800000-5"),
    ("glob", "* * ? ?1 [a-c]* [^a]* *1* m?? \\a s[12"),
    ("group", "red red blue"),
    ("idle", "0 0 0 100000000"),
    ("index", "0 0 1 2 3 7 100 300 -1 -1 -2 -3 -8 -100"),
    ("int", "0 1 -1 2 7 -100 127 128 255 4096 -32769 2147483648 9223372036854775807 -9223372036854775808"),
    ("lex", "- + - + [a (a [b (c [d [ ( [1 (m3 [m5"),
    ("lookup", "# w* w* w*->F w*->none l*"),
    ("offset", "0 1 2 5 7 8 9 30 63 64 100 1000"),
    ("bit_offset", "0 1 7 8 13 64 100 #0 #1 #5"),
    // Sums of these are exact, so they do not depend on the order of addition.
    ("score", "0 0 1 1 2 3 -1 -0 1.5 -2.25 10 1e6 inf -inf"),
    ("type", "string list hash set zset stream STRING"),
    ("unit", "m km KM mi ft"),
    ("new_entries", ">"),
    ("weight", "w0 w1 w2 w3 w4 w5 w6"),
    ("width", "u1 i1 u4 i5 u8 i8 i16 u31 i32 u63 i64"),
];

const SCRIPTS: &[&str] = &[
    "return 1",
    "return {KEYS[1], ARGV[1], tonumber(ARGV[2]) % 1000, 1.9, true, false, {ok = 'fine'}, nil, 1}",
    "redis.setresp(3) return {{double = 1.5}, {map = {a = 1}}, {set = {a = true}}, false, {big_number = '12'}}",
    "redis.call('rpush', KEYS[1], ARGV[1]) return redis.call('incrby', KEYS[2], ARGV[2])",
    "redis.pcall('del', KEYS[1]) return redis.error_reply('MINE ' .. ARGV[2])",
    "redis.call('select', 1) return redis.call('set', KEYS[1], cjson.encode({ARGV[1], 0.1}))",
    "return redis.call('set', KEYS[1], cmsgpack.pack(ARGV, 300) .. struct.pack('>I2', bit.band(77, 12)))",
    "if redis.call('type', KEYS[1]).ok ~= 'set' then return redis.call('sort', KEYS[1], 'by', 'no', 'desc') end",
    "#!lua flags=no-writes\nreturn redis.call('append', KEYS[1], ARGV[1])",
];
pub const RESTORE_SCRIPT: &str = "local payload = redis.call('dump', KEYS[1]) \
    return payload and redis.pcall('restore', KEYS[2], ARGV[1], payload, unpack(ARGV, 2))";
const NONDETERMINISTIC_SCRIPT: &str =
    "redis.call('rpush', KEYS[1], redis.call('time')[2], redis.call('randomkey') or '')";
const LIBRARY: &str = "#!lua name=LIB\n\
    redis.register_function('PUSH', function(keys, args) return redis.call('rpush', keys[1], args[1]) end)";
const READ_ONLY_LIBRARY: &str = "#!lua name=LIB\nredis.register_function{function_name = 'PEEK', \
    callback = function(keys) return redis.call('lindex', keys[1], 0) end, flags = {'no-writes'}}";

/// 1 January 2100, in seconds.
const FAR_FUTURE_SECONDS: usize = 4_102_444_800;

pub struct ArgumentGenerator {
    rng: Xoshiro256PlusPlus,
    /// Set within a long repeat, whose members should mostly differ.
    pub is_in_long_repeat: bool,
    /// The time part of the latest stream ID.
    latest_id_ms: usize,
}

impl ArgumentGenerator {
    pub fn new(seed: u64) -> Self {
        Self { rng: Xoshiro256PlusPlus::seed_from_u64(seed), is_in_long_repeat: false, latest_id_ms: 1 }
    }

    pub fn generate_index(&mut self, upper_bound: usize) -> usize {
        self.rng.random_range(0..upper_bound)
    }

    pub fn roll_one_in(&mut self, denominator: usize) -> bool {
        self.generate_index(denominator) == 0
    }

    pub fn choose_item<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.generate_index(items.len())]
    }

    fn choose_from_pool(&mut self, pool: &str) -> String {
        self.choose_item(&Vec::from_iter(pool.split(' '))).to_string()
    }

    pub fn generate_arg(&mut self, name: &str) -> Argument {
        match name {
            "member" | "value" if self.roll_one_in(30) => b"\xff\x00\r\n".into(),
            _ if name.starts_with(|character: char| character.is_ascii_lowercase()) => {
                self.generate_text(name).into()
            }
            literal => literal.into(),
        }
    }

    fn generate_text(&mut self, name: &str) -> String {
        let find_pool = |table: &[(&str, &'static str)]| {
            table.iter().find(|(pool_name, _)| *pool_name == name).map(|(_, pool)| *pool)
        };
        if let Some(typed_keys) = find_pool(KEYS) {
            return if self.roll_one_in(25) {
                self.generate_text("key")
            } else {
                self.choose_from_pool(typed_keys)
            };
        }
        match name {
            "key" => {
                let (_, keys) = self.choose_item(KEYS);
                self.choose_from_pool(keys)
            }
            "member" if self.is_in_long_repeat => format!("m{}", self.generate_index(1000)),
            "digit" if self.is_in_long_repeat => self.generate_index(2000).to_string(),
            "member" if self.roll_one_in(25) => "long".repeat(*self.choose_item(&[16, 17, 70])),
            "member" => self.choose_from_pool("a a b b c d e  1 2 -7 01 m5"),
            "value" if !self.is_in_long_repeat && self.roll_one_in(10) => {
                "large ".repeat(*self.choose_item(&[8, 11, 50, 200, 1500]))
            }
            "value" => {
                self.choose_from_pool("a hello ohmytext mynewtext  0 12 -5 3.5 007 9223372036854775807")
            }
            "seconds" | "millis" | "unix_seconds" | "unix_millis" if self.roll_one_in(12) => {
                self.choose_from_pool("0 -5")
            }
            // Far in the future, and so far apart that no comparison of two depends on when they were set.
            "seconds" => (1_000_000 + 1000 * self.generate_index(1_000_000)).to_string(),
            "millis" => self.generate_text("seconds") + "499",
            "unix_seconds" => (FAR_FUTURE_SECONDS + 1000 * self.generate_index(4)).to_string(),
            "unix_millis" => self.generate_text("unix_seconds") + &self.choose_from_pool("000 500"),
            "short_ttl" => (1 + self.generate_index(30)).to_string(),
            "longitude" if self.roll_one_in(8) => format!("{:.4}", self.rng.random_range(-180.0..180.0)),
            "latitude" if self.roll_one_in(8) => format!("{:.4}", self.rng.random_range(-85.0..85.0)),
            "longitude" | "latitude" => format!("{:.6}", self.rng.random_range(40.0..43.0)),
            "new_id" => {
                self.latest_id_ms += self.generate_index(2);
                self.latest_id_ms.to_string() + &self.choose_from_pool("-* -* -* -1 ")
            }
            "id" => {
                self.latest_id_ms.saturating_sub(self.generate_index(8)).to_string()
                    + &self.choose_from_pool("-0 -0 -1 -2 ")
            }
            "id_bound" => self.choose_from_pool("  (") + &self.generate_text("id"),
            "script" => self.choose_item(SCRIPTS).to_string(),
            "library" => self.choose_item(&[LIBRARY, READ_ONLY_LIBRARY]).to_string(),
            "restore" => RESTORE_SCRIPT.into(),
            "random_script" => NONDETERMINISTIC_SCRIPT.into(),
            _ => self.choose_from_pool(
                find_pool(VALUE_POOLS)
                    .unwrap_or_else(|| panic!("unknown argument kind {name} in templates.txt")),
            ),
        }
    }
}
