//! Tells a request's keywords from its keys and values, by the argument list of `COMMAND DOCS`.

use kvd_resp::Value;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Only the token.
    Flag,
    Scalar,
    /// A scalar that gives the length of the next repeated argument, such as `numkeys`.
    Count,
    OneOf,
    Block,
}

pub(super) struct Argument {
    kind: Kind,
    /// In upper case.
    token: Option<String>,
    /// The argument repeats without its token.
    is_repeated: bool,
    parts: Vec<Argument>,
}

/// Parses the `arguments` field of a command or of a nested argument.
pub(super) fn parse_arguments(parent: &Value) -> Vec<Argument> {
    let parse_argument = |argument: &Value| {
        let get_text = |field| argument.get_field(field).and_then(Value::as_str);
        let flags = argument.get_field("flags").and_then(Value::as_list).unwrap_or_default();
        let has_flag = |name| flags.iter().any(|flag| flag.as_str() == Some(name));
        Argument {
            kind: match get_text("type") {
                Some("pure-token") => Kind::Flag,
                Some("oneof") => Kind::OneOf,
                Some("block") => Kind::Block,
                _ if get_text("name").is_some_and(|name| name.starts_with("num")) => Kind::Count,
                _ => Kind::Scalar,
            },
            token: get_text("token").map(str::to_ascii_uppercase),
            is_repeated: has_flag("multiple") && !has_flag("multiple_token"),
            parts: parse_arguments(argument),
        }
    };
    parent
        .get_field("arguments")
        .and_then(Value::as_list)
        .unwrap_or_default()
        .iter()
        .map(parse_argument)
        .collect()
}

/// Returns the tokens of `arguments` that are words, unlike `*` or `~`.
pub(super) fn list_keywords(arguments: &[Argument]) -> Vec<&str> {
    let mut keywords = Vec::new();
    for argument in arguments {
        keywords.extend(argument.token.as_deref().filter(|token| token.starts_with(char::is_alphabetic)));
        keywords.extend(list_keywords(&argument.parts));
    }
    keywords
}

impl Argument {
    /// Whether it always begins with a token. Servers accept adjacent arguments of that kind in any order.
    fn is_option(&self) -> bool {
        self.token.is_some()
            || match self.kind {
                Kind::OneOf => self.parts.iter().all(Self::is_option),
                Kind::Block => self.parts.first().is_some_and(Self::is_option),
                Kind::Flag | Kind::Scalar | Kind::Count => false,
            }
    }

    /// Whether `word` is a token that it can begin with.
    fn begins_with(&self, word: &[u8]) -> bool {
        match (&self.token, self.kind) {
            (Some(token), _) => word.eq_ignore_ascii_case(token.as_bytes()),
            (None, Kind::OneOf) => self.parts.iter().any(|part| part.begins_with(word)),
            (None, _) => {
                self.parts.iter().take_while(|part| part.is_option()).any(|part| part.begins_with(word))
            }
        }
    }
}

/// Returns the tokens of `arguments` that `words` uses as such. `words` excludes the command's name. The result
/// borrows from `arguments`, so it cannot contain a key or a value.
pub(super) fn find_used_tokens<'a>(arguments: &'a [Argument], words: &[Vec<u8>]) -> Vec<&'a str> {
    let mut matcher = Matcher { words, repeat_count: None, tokens: Vec::new() };
    matcher.match_sequence(arguments);
    matcher.tokens
}

struct Matcher<'a, 'w> {
    /// The words that are not matched yet.
    words: &'w [Vec<u8>],
    repeat_count: Option<usize>,
    tokens: Vec<&'a str>,
}

impl<'a> Matcher<'a, '_> {
    fn find_next(&self, candidates: &'a [Argument]) -> Option<&'a Argument> {
        let word = self.words.first()?;
        candidates.iter().find(|candidate| candidate.begins_with(word))
    }

    fn match_sequence(&mut self, mut arguments: &'a [Argument]) {
        while let Some(first) = arguments.first() {
            let option_count = arguments.iter().take_while(|argument| argument.is_option()).count();
            let (options, later_arguments) = arguments.split_at(option_count.max(1));
            if option_count == 0 {
                self.match_argument(first, later_arguments);
            }
            while option_count > 0
                && let Some(option) = self.find_next(options)
            {
                self.match_argument(option, later_arguments);
            }
            arguments = later_arguments;
        }
    }

    fn match_argument(&mut self, argument: &'a Argument, later_arguments: &'a [Argument]) {
        if let Some(token) = &argument.token {
            self.tokens.push(token);
            self.words.split_off_first();
        }
        if !argument.is_repeated || argument.token.is_none() && argument.is_option() {
            return self.match_value(argument);
        }
        // Without a count, the repetition ends at the token of a later argument.
        let repeat_count = self.repeat_count;
        for index in 0..repeat_count.unwrap_or(usize::MAX) {
            let remaining_count = self.words.len();
            if index == 0 || repeat_count.is_some() || self.find_next(later_arguments).is_none() {
                self.match_value(argument);
            }
            if self.words.len() == remaining_count {
                break;
            }
        }
    }

    fn match_value(&mut self, argument: &'a Argument) {
        match argument.kind {
            Kind::Flag => {}
            Kind::Scalar => _ = self.words.split_off_first(),
            Kind::Count => {
                let count = self.words.split_off_first().and_then(|word| kvd_resp::parse_u64(word));
                self.repeat_count = count.and_then(|count| count.try_into().ok());
            }
            Kind::Block => self.match_sequence(&argument.parts),
            Kind::OneOf => {
                let positional_part = argument.parts.iter().find(|part| !part.is_option());
                if let Some(part) = self.find_next(&argument.parts).or(positional_part) {
                    self.match_argument(part, &[]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build(kind: Kind, token: &str, parts: Vec<Argument>) -> Argument {
        Argument { kind, token: (!token.is_empty()).then(|| token.into()), is_repeated: false, parts }
    }

    fn build_scalar(token: &str) -> Argument {
        build(Kind::Scalar, token, Vec::new())
    }

    fn build_flag(token: &str) -> Argument {
        build(Kind::Flag, token, Vec::new())
    }

    fn repeat(argument: Argument) -> Argument {
        Argument { is_repeated: true, ..argument }
    }

    fn find_tokens(arguments: &[Argument], request: &str) -> String {
        find_used_tokens(arguments, &kvd_resp::split_args(request.as_bytes()).unwrap()).join(" ")
    }

    #[test]
    fn options_match_in_any_order_and_values_are_not_tokens() {
        let condition = build(Kind::OneOf, "", vec![build_flag("NX"), build_scalar("IFEQ")]);
        let set = [build_scalar(""), build_scalar(""), condition, build_flag("GET"), build_scalar("EX")];
        assert_eq!(find_tokens(&set, "k v ex 5 get ifeq NX"), "EX GET IFEQ");
        assert_eq!(find_tokens(&set, "NX IFEQ"), "");
        assert_eq!(find_tokens(&set, "k"), "");
        assert_eq!(list_keywords(&set), ["NX", "IFEQ", "GET", "EX"]);
    }

    #[test]
    fn repeated_arguments_end_at_their_count_or_at_a_later_token() {
        let count = build(Kind::Count, "", Vec::new());
        let union =
            [count, repeat(build_scalar("")), repeat(build_scalar("WEIGHTS")), build_flag("WITHSCORES")];
        assert_eq!(find_tokens(&union, "2 a WITHSCORES"), "");
        assert_eq!(find_tokens(&union, "2 a b WEIGHTS 1 2 WITHSCORES"), "WEIGHTS WITHSCORES");
        assert_eq!(find_tokens(&union, "18446744073709551615 a"), "");

        let claim = [build_scalar(""), repeat(build_scalar("")), build_flag("FORCE")];
        assert_eq!(find_tokens(&claim, "k 1 2 3 FORCE"), "FORCE");

        let id = build(Kind::OneOf, "", vec![build_flag("*"), build_scalar("")]);
        let pair = build(Kind::Block, "", vec![build_scalar(""), build_scalar("")]);
        let add = [build_scalar(""), build_flag("ACKED"), id, repeat(pair)];
        assert_eq!(find_tokens(&add, "k 1-1 ACKED ACKED"), "");
        assert_eq!(find_tokens(&add, "k ACKED * f v"), "ACKED *");
    }
}
