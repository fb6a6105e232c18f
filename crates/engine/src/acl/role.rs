//! An ACL role: named selectors that several users can hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rule::{self, InvalidRule, RuleContext, RuleError};
use super::selector_list::SelectorList;

/// All roles, by name.
pub(super) type Roles = BTreeMap<Vec<u8>, Arc<AclRole>>;

/// It is immutable, like a user: ACL SETROLE creates a new one and assigns it to the users of the old one.
#[derive(Clone)]
pub struct AclRole {
    pub name: Vec<u8>,
    pub selectors: SelectorList,
    /// The rules of its `role` line in the config file, until the role is modified.
    pub config_rules: Option<Vec<Vec<u8>>>,
}

impl AclRole {
    /// Creates a role without permissions.
    pub fn new(name: &[u8], parser_context: &RuleContext) -> Self {
        let selectors = SelectorList::new(parser_context.table, parser_context.allows_all_channels);
        Self { name: name.to_vec(), selectors, config_rules: None }
    }

    pub fn with_rules<'a>(
        mut self,
        tokens: impl Iterator<Item = &'a [u8]>,
        parser_context: &mut RuleContext,
    ) -> Result<Self, RuleError> {
        validate_name(&self.name).map_err(RuleError::InvalidRoleName)?;
        rule::apply_rules("SETROLE", tokens, |rule| self.selectors.apply_rule(rule, parser_context))?;
        self.config_rules = None;
        Ok(self)
    }

    /// Formats the role as a line of ACL LIST or of the ACL file.
    pub fn format_line(&self) -> Vec<u8> {
        [vec![b"role".to_vec(), self.name.clone()], self.selectors.format_rules()].concat().join(&b' ')
    }
}

/// A name must be usable in a `role=` list without quoting. The error is the violated requirement.
fn validate_name(name: &[u8]) -> Result<(), &'static str> {
    match name.iter().find(|byte| !byte.is_ascii_graphic() || b",\"'\\".contains(byte)) {
        None if name.is_empty() => Err("can't be empty"),
        None => Ok(()),
        Some(b',') => Err("can't contain commas"),
        Some(b'"' | b'\'' | b'\\') => Err("can't contain quotes or backslashes"),
        Some(_) => Err("can only contain printable ASCII characters"),
    }
}

/// Looks up the comma-separated names after `role=`, in order and without duplicates.
pub(super) fn resolve_role_list(list: &[u8], roles: &Roles) -> Result<Vec<Arc<AclRole>>, InvalidRule> {
    let mut resolved_roles = Vec::new();
    for name in list.split(|&byte| byte == b',') {
        let error = if name.is_empty() { InvalidRule::Syntax } else { InvalidRule::UnknownRole };
        let role = roles.get(name).ok_or(error)?;
        if !resolved_roles.iter().any(|other_role| Arc::ptr_eq(other_role, role)) {
            resolved_roles.push(role.clone());
        }
    }
    Ok(resolved_roles)
}
