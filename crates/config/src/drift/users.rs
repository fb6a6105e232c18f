//! Compares the definitions of one ACL user on two nodes.

use std::collections::BTreeSet;

/// A user as `ACL LIST` describes it.
#[derive(Clone, PartialEq, Eq)]
pub struct UserDefinition {
    /// Whether it is `on`.
    pub is_enabled: bool,
    /// Whether it has `nopass`.
    pub accepts_any_password: bool,
    /// The SHA-256 of each password, in hex.
    pub password_hashes: BTreeSet<Vec<u8>>,
    /// All other tokens, in order.
    pub permissions: Vec<Vec<u8>>,
}

impl UserDefinition {
    /// Parses the tokens that follow the name in a line of `ACL LIST`.
    pub fn parse(tokens: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut user = Self {
            is_enabled: false,
            accepts_any_password: false,
            password_hashes: BTreeSet::new(),
            permissions: Vec::new(),
        };
        for token in tokens {
            match token.as_ref() {
                b"on" => user.is_enabled = true,
                b"nopass" => user.accepts_any_password = true,
                [b'#', hash @ ..] => _ = user.password_hashes.insert(hash.into()),
                // Products and releases differ in whether they list these defaults.
                b"off" | b"sanitize-payload" | b"skip-sanitize-payload" | b"alldbs" => {}
                rule => user.permissions.push(rule.into()),
            }
        }
        user
    }

    /// Returns the rules that turn a user without any into this one.
    pub fn format_rules(&self) -> Vec<Vec<u8>> {
        let state = if self.is_enabled { "on" } else { "off" };
        let flags = [state].into_iter().chain(self.accepts_any_password.then_some("nopass")).map(Vec::from);
        let passwords = self.password_hashes.iter().map(|hash| [b"#", &hash[..]].concat());
        flags.chain(passwords).chain(self.permissions.iter().cloned()).collect()
    }

    /// Whether every login that `other` accepts is accepted here too.
    pub fn accepts_logins_of(&self, other: &Self) -> bool {
        let has_passwords =
            !other.accepts_any_password && self.password_hashes.is_superset(&other.password_hashes);
        !other.is_enabled || self.is_enabled && (self.accepts_any_password || has_passwords)
    }

    /// Whether the rules evidently allow all that those of `other` do. In doubt, it is false.
    pub(super) fn has_permissions_of(&self, other: &Self) -> bool {
        let [own_selectors, other_selectors] = [self, other].map(Self::split_selectors);
        other_selectors.iter().all(|other| own_selectors.iter().any(|own| includes_selector(own, other)))
    }

    fn split_selectors(&self) -> Vec<Vec<&[u8]>> {
        let mut selectors = vec![Vec::new()];
        for token in &self.permissions {
            let is_nested = selectors.len() > 1 || token.starts_with(b"(");
            selectors.extend(token.starts_with(b"(").then(Vec::new));
            let rule = token.strip_prefix(b"(").unwrap_or(token);
            let rule = rule.strip_suffix(b")").filter(|_| is_nested).unwrap_or(rule);
            selectors.last_mut().into_iter().for_each(|selector| selector.push(rule));
        }
        selectors
    }
}

fn includes_selector(own: &[&[u8]], other: &[&[u8]]) -> bool {
    let [own, other] = [own, other].map(|rules| BTreeSet::from_iter(rules.iter().copied()));
    let is_restriction = |rule: &[u8]| match rule {
        b"-@all" => false,
        _ => rule.starts_with(b"-") || rule.starts_with(b"db=") || rule == b"resetdbs",
    };
    let has_new_restriction = own.difference(&other).any(|rule| is_restriction(rule));
    let has_command_restriction = own.iter().any(|rule| rule.starts_with(b"-"));
    let is_covered = |rule: &&[u8]| match rule.first() {
        Some(b'+') => own.contains(&b"+@all"[..]) && !has_command_restriction,
        Some(b'~' | b'%') => own.contains(&b"~*"[..]),
        Some(b'&') => own.contains(&b"&*"[..]),
        _ => true,
    };
    !has_new_restriction && other.difference(&own).all(is_covered)
}
