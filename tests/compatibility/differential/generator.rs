//! Seeded sequences of commands.

use std::fmt;

use super::arguments::{Argument, ArgumentGenerator, RESTORE_SCRIPT};
use super::audience::Audience;
use super::template::Template;
use crate::common::{Client, Peer, Value};

const SMALL_ENCODING_LIMITS: &str = "CONFIG SET hash-max-listpack-entries 4 hash-max-listpack-value 8 \
    set-max-intset-entries 5 set-max-listpack-entries 3 zset-max-listpack-entries 4 \
    list-max-listpack-size 3 stream-node-max-entries 3 hll-sparse-max-bytes 40";

const CONDITIONAL_EXEC: &str = "EXEC {<<IFEQ | IFNE> string value | <NX | XX> key>}";

const FORWARDING_SCRIPTS: &[&str] = &[
    "return redis.call(unpack(ARGV))",
    "return redis.pcall(unpack(ARGV))",
    "redis.setresp(3) return redis.pcall(unpack(ARGV))",
];

#[derive(Clone)]
pub struct Request {
    /// The script that runs the command, if one does.
    script: Option<&'static str>,
    pub args: Vec<Argument>,
}

impl Request {
    pub fn new(args: impl IntoIterator<Item = impl Into<Argument>>) -> Self {
        Self { script: None, args: args.into_iter().map(Into::into).collect() }
    }

    pub fn from_inline(command: &str) -> Self {
        Self::new(command.split(' '))
    }

    pub fn get_command_name(&self) -> String {
        String::from_utf8_lossy(&self.args[0]).to_uppercase()
    }

    pub fn has_arg(&self, arg: &str) -> bool {
        self.args.iter().any(|request_arg| request_arg.eq_ignore_ascii_case(arg.as_bytes()))
    }

    fn to_wire_args(&self) -> Vec<&[u8]> {
        let eval_prefix = self.script.into_iter().flat_map(|script| ["EVAL", script, "0"]).map(str::as_bytes);
        eval_prefix.chain(self.args.iter().map(Vec::as_slice)).collect()
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote_arg = |arg: &[u8]| match arg.escape_ascii().to_string() {
            text if text.is_empty() || text.contains([' ', '\\']) => format!("\"{text}\""),
            text => text,
        };
        f.write_str(&super::truncate_text(
            &Vec::from_iter(self.to_wire_args().into_iter().map(quote_arg)).join(" "),
        ))
    }
}

pub fn encode_pipeline(requests: &[Request]) -> Vec<u8> {
    let mut bytes = Vec::new();
    requests.iter().for_each(|request| kvd_resp::encode_request(&mut bytes, &request.to_wire_args()));
    bytes
}

/// Sends the requests as one pipeline. A queued command gets the reply that EXEC then gave for it.
pub fn send_pipeline(client: &mut Client, requests: &[Request]) -> Vec<Value> {
    client.send_raw(encode_pipeline(requests));
    let mut replies = Vec::new();
    let mut queued_indexes = Vec::new();
    for request in requests {
        let mut reply = client.try_receive().unwrap_or_else(|error| panic!("no reply to {request}: {error}"));
        match (&*request.get_command_name(), &mut reply) {
            ("MULTI", _) => queued_indexes.clear(),
            (_, Value::Status(status)) if status == "QUEUED" => queued_indexes.push(replies.len()),
            ("EXEC", Value::Array(items)) if items.len() == queued_indexes.len() => {
                queued_indexes.drain(..).zip(items.drain(..)).for_each(|(index, item)| replies[index] = item);
            }
            _ => {}
        }
        replies.push(reply);
    }
    replies
}

#[derive(Clone, Copy, PartialEq)]
pub enum Determinism {
    /// Any two servers must end with the same dataset.
    Deterministic,
    /// The dataset may depend on the clock and on randomness.
    Nondeterministic,
}

pub struct Generator {
    arg_generator: ArgumentGenerator,
    families: Vec<Vec<Template>>,
    /// Most commands come from one family, so that its values get a long history.
    focus_family_index: usize,
    determinism: Determinism,
    audience: Audience,
}

impl Generator {
    pub fn new(seed: u64, determinism: Determinism, audience: Audience) -> Self {
        let mut families: Vec<Vec<_>> = Vec::new();
        for line in include_str!("templates.txt").lines() {
            let (requirement, line) =
                line.split_once(' ').filter(|_| line.starts_with('@')).unwrap_or(("", line));
            match line.chars().next() {
                None | Some('#') => {}
                Some('=') => families.push(Vec::new()),
                Some('!') if determinism == Determinism::Deterministic => {}
                _ if !requirement.is_empty() && !audience.satisfies(requirement) => {}
                _ => {
                    let mut template = Template::parse(line.trim_start_matches('!'));
                    template.is_recent = !requirement.is_empty();
                    families.last_mut().unwrap().push(template);
                }
            }
        }
        Self {
            arg_generator: ArgumentGenerator::new(seed),
            focus_family_index: seed as usize % families.len(),
            families,
            determinism,
            audience,
        }
    }

    /// Settings for the server that runs the sequence.
    pub fn generate_settings(&mut self) -> Vec<Request> {
        // Prevents a huge offset from creating a string of 512 MiB.
        let limit_request = Request::from_inline("CONFIG SET proto-max-bulk-len 2mb");
        [limit_request]
            .into_iter()
            .chain(self.arg_generator.roll_one_in(2).then(|| Request::from_inline(SMALL_ENCODING_LIMITS)))
            .collect()
    }

    /// Generates one valid request from each template.
    pub fn generate_samples(&mut self) -> Vec<Request> {
        self.families
            .iter()
            .flatten()
            .map(|template| Request::new(template.expand(&mut self.arg_generator)))
            .collect()
    }

    /// Generates one valid request from each template with a version requirement, and from each of
    /// `extra_templates`.
    pub fn generate_recent_samples(&mut self, extra_templates: &[Template]) -> Vec<Request> {
        let recent_templates = self.families.iter().flatten().filter(|template| template.is_recent);
        let templates = extra_templates.iter().chain(recent_templates);
        templates.map(|template| Request::new(template.expand(&mut self.arg_generator))).collect()
    }

    /// Generates the request that ends a transaction.
    pub fn generate_transaction_end(&mut self) -> Request {
        if self.arg_generator.roll_one_in(10) {
            Request::from_inline("DISCARD")
        } else if self.audience.satisfies("@valkey=9.2") && self.arg_generator.roll_one_in(3) {
            Request::new(Template::parse(CONDITIONAL_EXEC).expand(&mut self.arg_generator))
        } else {
            Request::from_inline("EXEC")
        }
    }

    /// Generates one command or one transaction.
    pub fn generate_step(&mut self) -> Vec<Request> {
        let mut step = Vec::new();
        if self.arg_generator.roll_one_in(15) {
            if self.arg_generator.roll_one_in(2) {
                step.push(Request::new([
                    b"WATCH".into(),
                    self.arg_generator.generate_arg("key"),
                    self.arg_generator.generate_arg("key"),
                ]));
                step.extend(self.generate_command());
            }
            let body = Vec::from_iter(
                (0..self.arg_generator.generate_index(5)).flat_map(|_| self.generate_command()),
            );
            step.push(Request::from_inline("MULTI"));
            step.extend(
                body.into_iter()
                    .filter(|request| !["MULTI", "EXEC", "DISCARD"].contains(&&*request.get_command_name())),
            );
            step.push(self.generate_transaction_end());
        } else {
            step = self.generate_command();
        }
        step
    }

    /// Generates one command, with the requests that must surround it.
    fn generate_command(&mut self) -> Vec<Request> {
        let family = if self.arg_generator.roll_one_in(3) {
            self.arg_generator.choose_item(&self.families)
        } else {
            &self.families[self.focus_family_index]
        };
        let template = self.arg_generator.choose_item(family);
        let mut request = Request::new(template.expand(&mut self.arg_generator));
        let may_block = request.has_arg("0.001") || request.has_arg("BLOCK");
        let needs_equal_scores = request.get_command_name() == "ZADD" && request.has_arg("NAMES");
        let is_mutated = self.arg_generator.roll_one_in(6) && !needs_equal_scores;
        if is_mutated {
            let donor_args = template.expand(&mut self.arg_generator);
            mutate_args(&mut request.args, &donor_args, &mut self.arg_generator);
        }
        if triggers_redis_quirk(&request)
            || self.audience == Audience::Server(Peer::Redis) && has_valkey_arity(&request)
        {
            return Vec::new();
        }
        if is_mutated && (may_use_the_clock_for_ids(&request) || restores_with_short_ttl(&request)) {
            return Vec::new();
        }
        // Lua would shuffle XINFO's fields, of which Redis has more.
        if self.arg_generator.roll_one_in(12) && request.get_command_name() != "XINFO" {
            request.script = Some(*self.arg_generator.choose_item(FORWARDING_SCRIPTS));
        }
        match &request.args[..] {
            // A mutated timeout may be infinite, but nothing blocks within a transaction.
            _ if may_block && is_mutated => {
                vec![Request::from_inline("MULTI"), request, Request::from_inline("EXEC")]
            }
            [name, key, ..] if name == b"SPOP" && self.determinism == Determinism::Deterministic => {
                let delete_request = Request::new([b"DEL", &key[..]]);
                vec![request, delete_request]
            }
            // After a lowered count, a read can take Redis's entries-read above entries-added, which its own
            // replicas and snapshots cannot store. So the groups' counts are compared, and then reset.
            [_, key, ..]
                if request.has_arg("ENTRIESADDED") && self.audience == Audience::Server(Peer::Redis) =>
            {
                let info_request = Request::new([&b"XINFO"[..], b"GROUPS", key]);
                let reset_requests = ["red", "blue"]
                    .map(|group| Request::new([&b"XGROUP"[..], b"SETID", key, group.as_bytes(), b"0"]));
                [request, info_request].into_iter().chain(reset_requests).collect()
            }
            _ => vec![request],
        }
    }
}

/// Whether Redis would change its data, or break the protocol, in a way that kvd deliberately does not.
fn triggers_redis_quirk(request: &Request) -> bool {
    let has_any = |options: &[&str]| options.iter().any(|arg| request.has_arg(arg));
    match &*request.get_command_name() {
        // Redis overflows, and saturates at the wrong end.
        "BITFIELD" => request.has_arg("SAT") && request.has_arg("-9223372036854775808"),
        // In a small list, Redis truncates the index to 32 bits.
        "LSET" => has_any(&["4294967296", "9223372036854775807", "-9223372036854775808"]),
        // Redis stores keys whose deadline has passed, and expires them later.
        "MSETEX" => request.has_arg("PXAT") && request.has_arg("4294967296"),
        // Redis sends two replies: the old value, and the error for the digest's length.
        "SET" => {
            let is_invalid_digest =
                |pair: &[Argument]| pair[0].to_ascii_uppercase().starts_with(b"IFD") && pair[1].len() != 16;
            request.has_arg("GET") && request.args.windows(2).any(is_invalid_digest)
        }
        _ => false,
    }
}

/// Whether Redis rejects the number of arguments, while Valkey and kvd have an option for it.
fn has_valkey_arity(request: &Request) -> bool {
    matches!(
        (&*request.get_command_name(), request.args.len()),
        ("BITCOUNT", 3) | ("MOVE" | "SISMEMBER", 4..) | ("EXEC", 2..)
    )
}

/// Whether a mutation has moved the argument of IDLETIME or FREQ to the position of the TTL.
fn restores_with_short_ttl(request: &Request) -> bool {
    let ttl = request.args.get(5).and_then(|ttl| str::from_utf8(ttl).ok()?.parse::<u16>().ok());
    request.has_arg(RESTORE_SCRIPT) && ttl.is_some_and(|ttl| ttl > 0)
}

/// Whether a mutated XADD may generate an ID from the clock, or create the stream FUTURE with an ID in the past.
fn may_use_the_clock_for_ids(request: &Request) -> bool {
    let has_safe_prefix = matches!(&request.args[..], [_, key, option, ..]
        if key == b"FUTURE" && (option == b"NOMKSTREAM" || option == b"4102444800000-*"));
    request.get_command_name() == "XADD"
        && (request.has_arg("FUTURE") || request.has_arg("*"))
        && !has_safe_prefix
}

/// Applies one or two mutations to `request`. `donor_args` is another request from the same template.
fn mutate_args(request: &mut Vec<Argument>, donor_args: &[Argument], arg_generator: &mut ArgumentGenerator) {
    let is_keyword = |arg: &&Argument| arg.len() > 1 && arg.iter().all(u8::is_ascii_uppercase);
    for _ in 0..*arg_generator.choose_item(&[1, 1, 1, 2]) {
        if request.len() == 1 {
            return request.push(arg_generator.generate_arg("invalid"));
        }
        let index = 1 + arg_generator.generate_index(request.len() - 1);
        match arg_generator.generate_index(9) {
            0 => request.truncate(index),
            1 => drop(request.remove(index)),
            2 => request.push(arg_generator.generate_arg("invalid")),
            3 => request.extend(
                donor_args[1..]
                    .iter()
                    .skip(arg_generator.generate_index(donor_args.len()))
                    .skip_while(|arg| !is_keyword(arg))
                    .cloned(),
            ),
            4 => request[index].make_ascii_lowercase(),
            _ => request[index] = arg_generator.generate_arg("invalid"),
        }
    }
}
