//! The selectors of one user or role.

use kvd_resp::Reply;

use super::rule::{self, InvalidRule, RuleContext};
use super::selector::Selector;
use crate::CommandTable;

/// The root selector, then those in parentheses.
#[derive(Clone)]
pub struct SelectorList(Vec<Selector>);

impl SelectorList {
    pub fn new(table: &CommandTable, allows_all_channels: bool) -> Self {
        Self(vec![Selector::new(table, allows_all_channels)])
    }

    #[inline]
    pub fn iter(&self) -> std::slice::Iter<'_, Selector> {
        self.0.iter()
    }

    pub fn recompile(&mut self, table: &CommandTable) {
        self.0.iter_mut().for_each(|selector| selector.recompile(table));
    }

    pub fn apply_rule(&mut self, rule: &[u8], parser_context: &mut RuleContext) -> Result<(), InvalidRule> {
        match rule {
            [] => {}
            _ if rule.eq_ignore_ascii_case(b"clearselectors") => self.0.truncate(1),
            [b'(', rules @ .., b')'] => {
                let mut selector = Selector::new(parser_context.table, parser_context.allows_all_channels);
                for rule in rule::split_tokens(rules) {
                    // When read back from a file, this token would close the selector.
                    if rule.ends_with(b")") {
                        return Err(InvalidRule::Syntax);
                    }
                    selector.apply_rule(rule, parser_context)?;
                }
                self.0.push(selector);
            }
            _ => self.0[0].apply_rule(rule, parser_context)?,
        }
        Ok(())
    }

    /// Returns whitespace-free tokens that recreate this list from a new one.
    pub fn format_rules(&self) -> Vec<Vec<u8>> {
        let mut tokens = self.0[0].format_rules();
        for selector in &self.0[1..] {
            let parenthesized = [b"(", &selector.format_rules().join(&b' ')[..], b")"].concat();
            tokens.extend(rule::split_tokens(&parenthesized).map(Vec::from));
        }
        tokens
    }

    /// Returns the number of map entries that [`Self::write_fields`] writes.
    pub fn count_fields(includes_databases: bool) -> usize {
        4 + usize::from(includes_databases)
    }

    /// Writes the map entries of ACL GETUSER and ACL GETROLE that describe the selectors.
    pub fn write_fields(&self, reply: &mut Reply, includes_databases: bool) {
        let write_selector = |reply: &mut Reply, selector: &Selector| {
            let fields = [
                ("commands", selector.command_rules().join(&b' ')),
                ("keys", selector.format_key_rules().join(&b' ')),
                ("channels", selector.format_channel_rules().join(&b' ')),
            ];
            let databases = includes_databases.then(|| ("databases", selector.describe_databases()));
            for (name, rules) in fields.into_iter().chain(databases) {
                reply.write_bulk(name);
                reply.write_bulk(rules);
            }
        };
        write_selector(reply, &self.0[0]);
        reply.write_bulk("selectors");
        reply.begin_array(self.0.len() - 1);
        for selector in &self.0[1..] {
            reply.begin_map(Self::count_fields(includes_databases) - 1);
            write_selector(reply, selector);
        }
    }
}
