//! The ACL roles of a node, and the permissions that they give to a user.

use std::collections::BTreeMap;

use kvd_config::UserDefinition;
use kvd_resp::Value;

use super::nodes::parse_definitions;

/// The rules of each role, by name.
pub(super) type AclRoles = BTreeMap<Vec<u8>, Vec<Vec<u8>>>;

/// `ACL SETROLE` rejects `reset`. These rules remove all permissions instead.
pub(super) const RESET_RULES: [&str; 5] = ["clearselectors", "resetkeys", "resetchannels", "alldbs", "-@all"];

pub(super) fn parse_acl_roles(acl_list: &Value) -> AclRoles {
    parse_definitions(acl_list, b"role ").into_iter().map(|(name, role)| (name, role.permissions)).collect()
}

/// Returns `user` with the selectors of its `roles` instead of their names.
pub(super) fn expand_roles(user: &UserDefinition, roles: &AclRoles) -> UserDefinition {
    let mut permissions = Vec::new();
    for rule in &user.permissions {
        let Some(names) = rule.strip_prefix(b"role=") else {
            permissions.push(rule.clone());
            continue;
        };
        for rules in names.split(|&byte| byte == b',').filter_map(|name| roles.get(name)) {
            let root_len = rules.iter().take_while(|token| !token.starts_with(b"(")).count();
            permissions.push([b"(", &rules[..root_len].join(&b' ')[..], b")"].concat());
            permissions.extend_from_slice(&rules[root_len..]);
        }
    }
    UserDefinition { permissions, ..user.clone() }
}
