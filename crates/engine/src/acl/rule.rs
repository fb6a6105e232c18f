//! Tokenizing of ACL rules, and the errors that user rules and selector rules share.

use super::role::Roles;
use crate::CommandTable;
use crate::parse::truncate_for_error;

/// Why one rule is invalid. The texts are Redis's and Valkey's.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum InvalidRule {
    #[error("Syntax error")]
    Syntax,
    #[error("Unknown command or category name in ACL")]
    UnknownName,
    #[error("The provided database ID is out of range")]
    DatabaseRange,
    #[error("The specified ACL role does not exist")]
    UnknownRole,
    #[error(
        "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not have any \
         effect. Try 'resetkeys' to start with an empty list of patterns"
    )]
    KeyPatternAfterWildcard,
    #[error(
        "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does not have any \
         effect. Try 'resetchannels' to start with an empty list of channels"
    )]
    ChannelPatternAfterWildcard,
    #[error("Allowing first-arg of a subcommand is not supported")]
    SubcommandFirstArg,
    #[error(
        "The password hash must be exactly 64 characters and contain only lowercase hexadecimal characters"
    )]
    MalformedPasswordHash,
    #[error("The password you are trying to remove from the user does not exist")]
    UnknownPassword,
}

/// What parsing a rule depends on.
pub struct RuleContext<'a> {
    pub table: &'a CommandTable,
    pub(super) roles: &'a Roles,
    /// `acl-pubsub-default` is `allchannels`.
    pub allows_all_channels: bool,
    /// Collects the rules that grant an unknown command or category. It is set for files, which may have been
    /// written for a server with other commands. If `None`, such rules are errors.
    pub unknown_grants: Option<Vec<String>>,
    /// Any name may belong to a configured module that is not loaded yet.
    pub accepts_unknown_names: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("Usernames can't contain spaces or null characters")]
    InvalidUserName,
    #[error("Role names {0}")]
    InvalidRoleName(&'static str),
    #[error("Unmatched parenthesis in acl selector starting at '{0}'.")]
    UnmatchedParenthesis(String),
    #[error("Error in ACL {subcommand} modifier '{rule}': {reason}")]
    InvalidRule { subcommand: &'static str, rule: String, reason: InvalidRule },
}

/// A token with a separator cannot be written to an ACL file, or would inject a line into it.
pub fn has_separator(token: &[u8]) -> bool {
    token.iter().any(|byte| byte.is_ascii_whitespace() || [0, 0x0b].contains(byte))
}

pub fn split_tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}

/// Passes each rule of `tokens` to `apply_rule`. An error names the ACL `subcommand`.
pub fn apply_rules<'a>(
    subcommand: &'static str,
    mut tokens: impl Iterator<Item = &'a [u8]>,
    mut apply_rule: impl FnMut(&[u8]) -> Result<(), InvalidRule>,
) -> Result<(), RuleError> {
    while let Some(rule) = parse_next_rule(&mut tokens).transpose()? {
        apply_rule(&rule).map_err(|reason| RuleError::InvalidRule {
            subcommand,
            rule: redact_rule(&rule),
            reason,
        })?;
    }
    Ok(())
}

/// Returns the next rule. A selector extends to the token that closes its parenthesis.
fn parse_next_rule<'a>(tokens: &mut impl Iterator<Item = &'a [u8]>) -> Option<Result<Vec<u8>, RuleError>> {
    let first_token = tokens.next()?;
    let mut rule = first_token.to_vec();
    while rule.starts_with(b"(") && !rule.ends_with(b")") {
        let Some(token) = tokens.next() else {
            return Some(Err(RuleError::UnmatchedParenthesis(redact_rule(first_token))));
        };
        rule.push(b' ');
        rule.extend(token);
    }
    Some(Ok(rule))
}

/// Formats a rule for an error message. A token that is not a permission may be a password, with or without
/// its `>`.
fn redact_rule(rule: &[u8]) -> String {
    let redact_token = |token: &[u8]| match token {
        [b'+' | b'-' | b'~' | b'%' | b'&', ..]
        | [b'd', b'b', b'=', ..]
        | [b'r', b'o', b'l', b'e', b'=', ..]
        | [] => truncate_for_error(token).into_owned(),
        _ => "***".into(),
    };
    let Some(inner) = rule.strip_prefix(b"(") else { return redact_token(rule) };
    let (inner, suffix) = inner.strip_suffix(b")").map_or((inner, ""), |inner| (inner, ")"));
    format!("({}{suffix}", split_tokens(inner).take(32).map(redact_token).collect::<Vec<_>>().join(" "))
}
