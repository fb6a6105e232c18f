//! The sandbox and its limits. The API as clients see it is tested through a real server.

use kvd_resp::{Args, OwnedArgs, Reply};

use crate::{Call, Host, Interpreter, InvalidRequest, Kind, StopReason};

const MEMORY_LIMIT: usize = 4 << 20;

/// Replies to each command with its first argument as raw RESP, and kills the script after `remaining_polls`
/// polls.
struct EchoHost {
    remaining_polls: u32,
    calls_after_stop: u32,
}

impl Host for EchoHost {
    fn call(&mut self, request: Args, reply: &mut Reply) {
        self.calls_after_stop += u32::from(self.remaining_polls == 0);
        reply.write_raw(&request[0]);
    }

    fn is_permitted(&mut self, _: Args) -> Result<bool, InvalidRequest> {
        Ok(true)
    }

    fn set_replicated(&mut self, _: bool) {}

    fn count_error(&mut self, _: &[u8]) {}

    fn poll(&mut self) -> Result<(), StopReason> {
        self.remaining_polls = self.remaining_polls.saturating_sub(1);
        if self.remaining_polls == 0 { Err(StopReason::Killed) } else { Ok(()) }
    }
}

struct TestInterpreter(Interpreter);

impl TestInterpreter {
    fn new() -> Self {
        Self(Interpreter::new(Kind::Scripts, 1, MEMORY_LIMIT))
    }

    /// Returns the RESP3 reply, with each CRLF replaced by a space.
    fn eval_with_poll_limit(&mut self, max_polls: u32, source: &str) -> String {
        let compiled = self.0.compile(source.as_bytes()).unwrap();
        let no_args = OwnedArgs::default();
        let call = Call {
            code: compiled.id(),
            name: b"test",
            keys: no_args.as_args(),
            arguments: no_args.as_args(),
        };
        let mut host = EchoHost { remaining_polls: max_polls, calls_after_stop: 0 };
        let mut reply = Reply::new(kvd_resp::Protocol::Resp3);
        self.0.run(call, &mut host, &mut reply);
        assert_eq!(host.calls_after_stop, 0, "{source}");
        String::from_utf8_lossy(&reply.bytes).replace("\r\n", " ").trim_end().to_owned()
    }

    fn eval(&mut self, source: &str) -> String {
        self.eval_with_poll_limit(u32::MAX, source)
    }

    #[track_caller]
    fn assert_fails(&mut self, source: &str, expected_error: &str) {
        let reply = self.eval(source);
        assert!(reply.starts_with('-') && reply.contains(expected_error), "{source}: {reply:.200}");
        assert_eq!(self.eval("return 1"), ":1");
    }
}

#[test]
fn every_resp3_type_round_trips() {
    let resp = "*9 :-3 $2 ab +OK -ERR_x #t ,1.5 (12 =5 txt:a %1 ~1 :1 *0";
    let call = format!(
        "redis.setresp(3) return redis.call('|1\\r\\n:1\\r\\n:2\\r\\n{}\\r\\n')",
        resp.replace(' ', "\\r\\n")
    );
    assert_eq!(TestInterpreter::new().eval(&call), resp);
}

#[test]
fn reachable_tables_are_read_only() {
    let reply = TestInterpreter::new().eval(
        "local seen, count = {}, 0
         local function visit(t)
           if type(t) ~= 'table' or seen[t] then return end
           seen[t], count = true, count + 1
           local key = next(t) or 'x'
           assert(not pcall(function() t[key] = 1 end) and not pcall(function() t.new = 1 end))
           assert(not pcall(rawset, t, key, 1) and not pcall(table.insert, t, 1))
           assert(not pcall(setmetatable, t, nil) and table.remove(t) == nil)
           visit(getmetatable(t)) visit((select(2, pairs(t))))
           for k, v in pairs(t) do visit(v) visit(rawget(t, k)) visit(getmetatable(v)) end
         end
         visit(getmetatable(''))
         seen[KEYS], seen[ARGV] = true, true
         visit(_G)
         return count",
    );
    assert_eq!(reply, ":13");
}

#[test]
fn files_processes_environments_and_bytecode_are_inaccessible() {
    let mut lua = TestInterpreter::new();
    for name in "io dofile loadfile require package module debug print getfenv setfenv newproxy".split(' ') {
        lua.assert_fails(&format!("return {name}"), "nonexistent global variable");
    }
    assert_eq!(lua.eval("return {next(os), (next(os, 'clock'))}"), "*1 $5 clock");
    lua.assert_fails("assert(loadstring(string.dump(function() end)))", "unexpected symbol");
    lua.assert_fails(
        "local s = {string.dump(function() end)} assert(load(function() return table.remove(s) end))",
        "unexpected symbol",
    );
    lua.assert_fails("loadstring('x = 1')()", "readonly table");
    assert!(lua.0.compile(b"\x1bLuaQ").is_err());
}

#[test]
fn resolved_global_reads_the_arguments_of_each_run() {
    let mut lua = Interpreter::new(Kind::Scripts, 1, MEMORY_LIMIT);
    let compiled = lua.compile(b"return (KEYS.missing or string).upper(ARGV[1]) .. ARGV[1]:len()").unwrap();
    for (argument, expected) in [("a", "$2\r\nA1\r\n"), ("bc", "$3\r\nBC2\r\n")] {
        let mut args = OwnedArgs::default();
        args.push(argument.as_bytes());
        let call =
            Call { code: compiled.id(), name: b"test", keys: args.as_args(), arguments: args.as_args() };
        let mut reply = Reply::new(kvd_resp::Protocol::Resp2);
        lua.run(call, &mut EchoHost { remaining_polls: u32::MAX, calls_after_stop: 0 }, &mut reply);
        assert_eq!(reply.bytes, expected.as_bytes());
    }
}

#[test]
fn settings_are_reset_after_each_run() {
    let mut lua = TestInterpreter::new();
    let random_script = "return math.random(1e9)";
    let seeded = lua.eval(&format!("math.randomseed(7) math.random() {random_script}"));
    lua.eval("cjson.encode_max_depth(1) redis.setresp(3) math.randomseed(7) math.random() KEYS[1] = 1 collectgarbage('stop')");
    assert_ne!(lua.eval(random_script), seeded);
    assert_eq!(lua.eval("return {cjson.encode({{}}), true, #KEYS}"), "*3 $4 [{}] :1 :0");
}

#[test]
fn killed_script_always_terminates() {
    let mut lua = TestInterpreter::new();
    for source in [
        "spin()",
        "while true do pcall(spin) redis.pcall(':1\\r\\n') end",
        "while true do xpcall(spin, spin) end",
        "while true do xpcall(error, spin) end",
        "while true do load(spin) end",
        "while true do coroutine.resume(coroutine.create(spin)) redis.pcall(':1\\r\\n') end",
        "coroutine.resume(coroutine.create(spin)) return 1",
        "local function fork(n) if n > 0 then for i = 1, 2 do coroutine.resume(coroutine.create(fork), n - 1) end end end fork(90)",
        "table.sort({1, 2, 3}, spin)",
        "local function recurse(...) return recurse(...) end recurse()",
        "local n = 0 repeat n = n + 1 until n < 0",
        "for i = 1, 2, 0 do end for i = 2, 1, 0 do end",
        "for _ in tostring, 1 do end",
        "string.gsub('a', 'a', spin)",
        "while true do pcall(string.find, ('a'):rep(99), ('a*'):rep(20) .. 'b') end",
        "string.find(('('):rep(1e6), '%b()')",
        "string.find(('a'):rep(1e4), '[' .. ('b'):rep(1e4) .. ']')",
        "string.find(('a'):rep(1e4), '^[^' .. ('b'):rep(1e4) .. ']*')",
        "string.find(('a'):rep(1e4), '^[^' .. ('b'):rep(1e4) .. ']-x')",
        "loadstring('local a, b = ... ' .. ('a = b + 1 '):rep(2e4))(1, '1')",
        "local t = {} for i = 1, 99 do t = {t, t} end pcall(cjson.encode, t) spin()",
        "local t = {} for i = 1, 99 do t = {t, t} end return t",
    ] {
        let reply =
            lua.eval_with_poll_limit(20, &format!("local function spin() while true do end end {source}"));
        assert!(reply.starts_with("-ERR Script killed"), "{source}: {reply}");
        assert_eq!(lua.eval_with_poll_limit(20, "for i = 1, 1000 do end return 1"), ":1");
    }
}

#[test]
fn long_patterns_match() {
    let mut lua = TestInterpreter::new();
    for (arguments, expected) in [
        ("('-'):rep(2000), ('%-'):rep(2000)", "*2 :1 :2000"),
        ("'b', ('a?a*a-'):rep(2000) .. 'b'", "*2 :1 :1"),
        ("('a'):rep(1000), ('a?'):rep(1000)", "*2 :1 :1000"),
        ("'aabbba', '[' .. ('b'):rep(100) .. ']+'", "*2 :3 :5"),
        ("'baaa', '[^' .. ('b'):rep(100) .. ']+'", "*2 :2 :4"),
    ] {
        assert_eq!(lua.eval(&format!("return {{string.find({arguments})}}")), expected, "{arguments}");
    }
    lua.assert_fails("string.find(('a'):rep(1001), ('a?'):rep(1001))", "pattern too complex");
}

#[test]
fn deep_recursion_returns_error() {
    let mut lua = TestInterpreter::new();
    for (source, expected_error) in [
        ("local function f() return 1 + f() end f()", "stack overflow"),
        ("local function f() ('a'):gsub('a', f) end f()", "stack overflow"),
        ("local function f() assert(pcall(f)) end f()", "stack overflow"),
        ("local function f() coroutine.wrap(f)() end f()", "stack overflow"),
        ("local function f() table.sort({1, 2}, f) end f()", "stack overflow"),
        ("assert(loadstring(('('):rep(1e5)))", "too many syntax levels"),
        ("('a'):rep(3e5):find(('a?'):rep(3e5))", "pattern too complex"),
        ("cjson.decode(('['):rep(1e5))", "nested data structures (1001)"),
        ("local t = {} t.t = t cjson.encode(t)", "excessive nesting (1001)"),
        ("cjson.decode_max_depth(1e9) cjson.decode(('{\"a\":'):rep(1e5))", "nested data structures"),
        ("cjson.encode_max_depth(1e9) local t = {} t.t = t cjson.encode(t)", "excessive nesting"),
        ("cmsgpack.unpack(('\\145'):rep(1e5))", "stack overflow"),
        ("cmsgpack.unpack(('\\1'):rep(1e5))", "too many return values"),
        ("struct.unpack(('b'):rep(1e5), ('b'):rep(1e5))", "too many results"),
        ("unpack({}, 0, 2^31 - 1)", "too many results"),
        ("unpack({}, -2^31, 2^31 - 1)", "too many results"),
    ] {
        lua.assert_fails(source, expected_error);
    }
    assert!(lua.eval("local t = {} t.map = {[t] = 1} return t").contains("-ERR reached lua stack limit"));
    let combined_source = "local deep = ('('):rep(190) .. 1 .. (')'):rep(190)
        local function f(n) if n > 0 then pcall(string.gsub, 'a', 'a', function() f(n - 1) end) end
          pcall(string.find, ('a'):rep(1000), ('a-'):rep(999) .. 'a') loadstring(deep) end
        local function g(n) if n > 0 then ('a'):gsub('a', function() g(n - 1) end) else f(20) end end
        pcall(g, 100) return 1";
    assert_eq!(lua.eval(combined_source), ":1");
}

#[test]
fn memory_limit_returns_error_and_frees_memory() {
    let mut lua = TestInterpreter::new();
    let shared_table_source = "local t = {('x'):rep(1e5)} for i = 1, 12 do t = {t, t} end";
    for source in [
        "('x'):rep(2^40)",
        "local s = 'x' while true do s = s .. s end",
        "local t = {} for i = 1, 1e9 do t[i] = i end",
        "local t while true do pcall(function() for i = 1, 1e9 do t = {t} end end) end",
        "local t = {} for i = 1, 1e9 do t[i] = tostring(i):rep(1e5) end",
        "loadstring('return {' .. ('{},'):rep(7e4) .. '}')()",
        "local s = ('x'):rep(1e5) local function f() s:gsub('$', f) end f()",
        "table.concat({1, 2, 3, 4, 5, 6}, ('x'):rep(1e6))",
        "cjson.decode('[' .. ('{},'):rep(2e5) .. '1]')",
        &format!("{shared_table_source} cjson.encode(t)"),
        &format!("{shared_table_source} cmsgpack.pack(t)"),
        &format!("{shared_table_source} return t"),
    ] {
        lua.assert_fails(&format!("local _ = 1; {source}"), "memory");
        assert!(lua.0.used_memory() < MEMORY_LIMIT / 2, "{source}");
    }
    lua.eval("local s = ('x'):rep(6e5) return #(s .. s)");
    assert!(lua.0.used_memory() < 100_000);
    lua.assert_fails("local s = ('x'):rep(1e6) redis.call(s, s, s, s, s)", "too long");
    lua.assert_fails("cmsgpack.unpack('\\221\\255\\255\\255\\255')", "Missing bytes");
}

#[test]
fn results_of_inlined_functions_are_collected() {
    let source = "for i = 1, 5e4 do local _ = math.abs(tonumber(tostring(i))) end return collectgarbage('count') < 1024";
    assert_eq!(TestInterpreter::new().eval(source), ":1");
}

#[test]
fn decoders_handle_random_input() {
    let reply = TestInterpreter::new().eval(
        r#"math.randomseed(1)
        local function text(alphabet)
          local out = {}
          for i = 1, math.random(0, 12) do
            out[i] = alphabet and alphabet[math.random(#alphabet)] or string.char(math.random(0, 255))
          end
          return table.concat(out)
        end
        local json = {'[', ']', '{', '}', '"', ':', ',', '\\', '\\u', 'd83d', '0', '1', 'x', 'e', '-', '.', 'null', 'inf'}
        local format = {'b', 'H', 'i', 'I', 'c', 's', 'd', 'f', 'x', '!', '>', '0', '3', '16'}
        local decoded = 0
        for i = 1, 5000 do
          local ok, value = pcall(cjson.decode, text(json))
          if ok then decoded = decoded + 1 pcall(cjson.encode, value) end
          pcall(function() cmsgpack.pack(cmsgpack.unpack_limit(text(), math.random(0, 3), math.random(0, 3))) end)
          local layout = text(format)
          pcall(function() struct.pack(layout, struct.unpack(layout, text(), math.random(-1, 3))) end)
          pcall(struct.size, layout)
        end
        return decoded > 50"#,
    );
    assert_eq!(reply, ":1");
}

#[test]
fn dropped_scripts_are_freed() {
    let mut lua = TestInterpreter::new();
    for index in 0..200 {
        lua.eval(&format!("return #'{}'", index.to_string().repeat(20_000)));
    }
    lua.eval("collectgarbage()");
    assert!(lua.0.used_memory() < 200_000);
}
