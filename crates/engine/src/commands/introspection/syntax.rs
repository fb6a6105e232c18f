//! Parses a command's syntax line into the argument list of COMMAND DOCS, which command-line clients use for
//! hints.

use kvd_resp::Reply;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Argument {
    name: String,
    kind: &'static str,
    /// The keyword before the argument.
    token: Option<&'static str>,
    is_optional: bool,
    is_multiple: bool,
    repeats_token: bool,
    parts: Vec<Argument>,
}

/// One alternative between `|` separators, and whether it ends in `...`.
type Alternative = (Vec<Argument>, bool);

pub fn parse(mut syntax: &'static str) -> Vec<Argument> {
    match parse_alternatives(&mut syntax) {
        mut alternatives if alternatives.len() == 1 => alternatives.remove(0).0,
        alternatives => vec![build_one_of(alternatives)],
    }
}

/// Parses alternatives up to and including the closing bracket.
fn parse_alternatives(text: &mut &'static str) -> Vec<Alternative> {
    let mut alternatives = vec![(Vec::new(), false)];
    loop {
        *text = text.trim_start();
        let len = text.find([' ', '[', ']', '<', '>', '|']).unwrap_or(text.len()).max(1).min(text.len());
        let (word, remainder) = text.split_at(len);
        *text = remainder;
        let last_index = alternatives.len() - 1;
        let (sequence, is_repeated) = &mut alternatives[last_index];
        match word {
            "" | "]" | ">" => return alternatives,
            "|" => alternatives.push((Vec::new(), false)),
            "..." => *is_repeated = true,
            "<" => push_argument(sequence, build_one_of(parse_alternatives(text))),
            "[" => push_optional(sequence, parse_alternatives(text)),
            _ if word.bytes().any(|byte| byte.is_ascii_lowercase()) => {
                let kind = if word == "key" { "key" } else { "string" };
                push_argument(sequence, Argument { name: word.into(), kind, ..Argument::default() });
            }
            _ => sequence.push(Argument {
                name: word.to_lowercase(),
                kind: "pure-token",
                token: Some(word),
                ..Argument::default()
            }),
        }
    }
}

/// Appends `argument`. A keyword that directly precedes it becomes its token.
fn push_argument(sequence: &mut Vec<Argument>, mut argument: Argument) {
    if argument.token.is_none() {
        argument.token = sequence
            .pop_if(|last| last.kind == "pure-token" && !last.is_optional)
            .and_then(|last| last.token);
    }
    sequence.push(argument);
}

/// `a b [a b ...]` is one block that repeats.
fn push_optional(sequence: &mut Vec<Argument>, alternatives: Vec<Alternative>) {
    if let [(repeated, true)] = &alternatives[..]
        && let Some(start) = sequence.len().checked_sub(repeated.len())
        && sequence[start..]
            .iter()
            .map(|argument| &argument.name)
            .eq(repeated.iter().map(|argument| &argument.name))
    {
        let mut parts = sequence.split_off(start);
        let repeats_token = repeated.first().is_some_and(|first| first.token.is_some());
        let token = parts.first_mut().and_then(|first| first.token.take());
        return sequence.push(Argument {
            token,
            is_multiple: true,
            repeats_token,
            ..build_group("block", parts)
        });
    }
    sequence.push(Argument { is_optional: true, ..build_one_of(alternatives) });
}

fn build_group(kind: &'static str, mut parts: Vec<Argument>) -> Argument {
    if parts.len() == 1 {
        parts.remove(0)
    } else {
        Argument { name: kind.into(), kind, parts, ..Argument::default() }
    }
}

fn build_one_of(alternatives: Vec<Alternative>) -> Argument {
    let build_alternative = |(sequence, is_repeated): Alternative| {
        let argument = build_group("block", sequence);
        Argument { is_multiple: argument.is_multiple || is_repeated, ..argument }
    };
    build_group("oneof", alternatives.into_iter().map(build_alternative).collect())
}

pub fn write_arguments(reply: &mut Reply, arguments: &[Argument]) {
    reply.begin_array(arguments.len());
    for argument in arguments {
        let flags = [
            ("optional", argument.is_optional),
            ("multiple", argument.is_multiple),
            ("multiple_token", argument.repeats_token),
        ];
        reply.begin_map(3 + usize::from(argument.token.is_some()) + usize::from(!argument.parts.is_empty()));
        ["name", &argument.name, "type", argument.kind].into_iter().for_each(|word| reply.write_bulk(word));
        argument.token.into_iter().flat_map(|token| ["token", token]).for_each(|word| reply.write_bulk(word));
        reply.write_bulk("flags");
        super::write_status_set(reply, flags.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)));
        if !argument.parts.is_empty() {
            reply.write_bulk("arguments");
            write_arguments(reply, &argument.parts);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_repeats_keywords_and_alternatives() {
        let arguments = parse("key field value [field value ...] [NX | EX seconds] GET <A | B>");
        let summarize = |a: &Argument| (a.kind, a.token, a.is_optional, a.is_multiple, a.parts.len());
        let expected = [
            ("key", None, false, false, 0),
            ("block", None, false, true, 2),
            ("oneof", None, true, false, 2),
            ("oneof", Some("GET"), false, false, 2),
        ];
        assert_eq!(Vec::from_iter(arguments.iter().map(summarize)), expected);
        assert_eq!(summarize(&arguments[2].parts[1]), ("string", Some("EX"), false, false, 0));
    }
}
