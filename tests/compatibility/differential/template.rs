//! The syntax of templates.txt.
//!
//! | Form | Meaning |
//! |---|---|
//! | `name` | a generated argument of that kind |
//! | `[a \| b]` | one of these, or nothing |
//! | `<a \| b>` | one of these |
//! | `{a}` | a few times, and occasionally hundreds of times |
//! | `#{a}` | the same, after its count |
//! | `={a}` | as many times as the last repeat |
//!
//! Any other token is a literal.

use super::arguments::{Argument, ArgumentGenerator};

type Sequence = Vec<TemplateNode>;

#[derive(Debug)]
enum TemplateNode {
    Argument(&'static str),
    Choice(Vec<Sequence>),
    Optional(Vec<Sequence>),
    Repeat { operator: &'static str, body: Sequence },
}

#[derive(Debug)]
pub struct Template {
    nodes: Sequence,
    /// Its line has a version requirement.
    pub is_recent: bool,
}

impl Template {
    pub fn parse(mut text: &'static str) -> Self {
        Self { nodes: parse_alternatives(&mut text).remove(0), is_recent: false }
    }

    pub fn expand(&self, arg_generator: &mut ArgumentGenerator) -> Vec<Argument> {
        let mut out = Vec::new();
        expand_nodes(&self.nodes, arg_generator, &mut 1, &mut out);
        out
    }
}

/// Reads up to and including a closing bracket, or to the end.
fn parse_alternatives(text: &mut &'static str) -> Vec<Sequence> {
    let mut alternatives = Vec::new();
    let mut sequence = Vec::new();
    loop {
        match take_token(text) {
            "" | "]" | ">" | "}" => break,
            "|" => alternatives.push(std::mem::take(&mut sequence)),
            "[" => sequence.push(TemplateNode::Optional(parse_alternatives(text))),
            "<" => sequence.push(TemplateNode::Choice(parse_alternatives(text))),
            operator @ ("{" | "#{" | "={") => {
                sequence.push(TemplateNode::Repeat { operator, body: parse_alternatives(text).remove(0) })
            }
            name => sequence.push(TemplateNode::Argument(name)),
        }
    }
    alternatives.push(sequence);
    alternatives
}

fn take_token(text: &mut &'static str) -> &'static str {
    let remaining = text.trim_start();
    let len = match remaining.find(|character| " []<>{}|".contains(character)) {
        Some(end) if end == 0 || remaining[end..].starts_with('{') => end + 1,
        end => end.unwrap_or(remaining.len()),
    };
    *text = &remaining[len..];
    &remaining[..len]
}

fn expand_nodes(
    nodes: &[TemplateNode],
    arg_generator: &mut ArgumentGenerator,
    repeat_count: &mut usize,
    out: &mut Vec<Argument>,
) {
    for node in nodes {
        match node {
            TemplateNode::Argument(name) => out.push(arg_generator.generate_arg(name)),
            TemplateNode::Optional(_) if arg_generator.roll_one_in(2) => {}
            TemplateNode::Choice(alternatives) | TemplateNode::Optional(alternatives) => expand_nodes(
                &alternatives[arg_generator.generate_index(alternatives.len())],
                arg_generator,
                repeat_count,
                out,
            ),
            TemplateNode::Repeat { operator, body } => {
                if *operator != "={" {
                    *repeat_count = if arg_generator.roll_one_in(40) {
                        arg_generator.generate_index(700) + 1
                    } else {
                        *arg_generator.choose_item(&[1, 1, 2, 2, 3, 5])
                    };
                }
                if *operator == "#{" {
                    out.push(repeat_count.to_string().into());
                }
                arg_generator.is_in_long_repeat = *repeat_count > 10;
                (0..*repeat_count).for_each(|_| expand_nodes(body, arg_generator, repeat_count, out));
                arg_generator.is_in_long_repeat = false;
            }
        }
    }
}
