//! Redis and Valkey directives that kvd accepts without effect. Their values are stored for `CONFIG GET`.

mod directives;

use std::collections::BTreeMap;
use std::fmt;

pub(crate) use directives::{DEFAULT_ONLY, IGNORED};

use crate::codecs::{self, ArgumentForm};
use crate::{Arg, to_arg};
use crate::{DirectiveError, ValueError};

pub(crate) struct UnusedDirective {
    pub name: &'static str,
    alias: Option<&'static str>,
    pub default: &'static str,
    value_type: ValueType,
}

enum ValueType {
    Boolean,
    Number,
    Any,
}

const fn define_any(name: &'static str, default: &'static str) -> UnusedDirective {
    UnusedDirective { name, alias: None, default, value_type: ValueType::Any }
}

const fn define_boolean(name: &'static str, default: &'static str) -> UnusedDirective {
    UnusedDirective { value_type: ValueType::Boolean, ..define_any(name, default) }
}

const fn define_number(name: &'static str, default: &'static str) -> UnusedDirective {
    UnusedDirective { value_type: ValueType::Number, ..define_any(name, default) }
}

impl UnusedDirective {
    const fn with_alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    pub fn iter_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        std::iter::once(self.name).chain(self.alias)
    }

    /// If only the default value is accepted, returns the reason.
    pub fn find_default_only_reason(&self) -> Option<&'static str> {
        let group = DEFAULT_ONLY
            .iter()
            .find(|(_, directives)| directives.iter().any(|directive| directive.name == self.name));
        group.map(|(reason, _)| *reason)
    }

    fn normalize_value(&self, args: &[Arg]) -> Result<Arg, DirectiveError> {
        let get_single_arg = || ArgumentForm::Token.normalize_args(args).map(|args| args.concat());
        Ok(match self.value_type {
            ValueType::Boolean => codecs::format_bool(codecs::parse_bool(&get_single_arg()?)?),
            ValueType::Number => {
                let arg = get_single_arg()?;
                to_arg(
                    codecs::parse_size(&arg)
                        .map_or_else(|| codecs::parse_integer(&arg), |size| Ok(size.into()))?,
                )
            }
            ValueType::Any if args.is_empty() => get_single_arg()?,
            ValueType::Any => args.join(&b' '),
        })
    }
}

pub(crate) fn iter_directives() -> impl Iterator<Item = &'static UnusedDirective> {
    IGNORED.iter().chain(DEFAULT_ONLY).flat_map(|(_, directives)| *directives)
}

pub(crate) fn find_directive(name: &[u8]) -> Option<&'static UnusedDirective> {
    iter_directives().find(|directive| {
        directive.iter_names().any(|candidate| name.eq_ignore_ascii_case(candidate.as_bytes()))
    })
}

/// The values of the directives without effect that differ from their defaults.
#[derive(Clone, Default, PartialEq)]
pub struct UnusedValues(BTreeMap<&'static str, Arg>);

impl UnusedValues {
    pub(crate) fn get(&self, directive: &UnusedDirective) -> &[u8] {
        self.0.get(directive.name).map_or(directive.default.as_bytes(), Vec::as_slice)
    }

    pub(crate) fn set(&mut self, directive: &UnusedDirective, args: &[Arg]) -> Result<(), DirectiveError> {
        let value = directive.normalize_value(args)?;
        if value.eq_ignore_ascii_case(directive.default.as_bytes()) {
            self.0.remove(directive.name);
        } else {
            self.0.insert(directive.name, value);
        }
        Ok(())
    }

    /// Separate from `set`, because a later line or a flag may override an unsupported value.
    pub(crate) fn check(&self, directive: &UnusedDirective) -> Result<(), ValueError> {
        match directive.find_default_only_reason() {
            Some(reason) if self.0.contains_key(directive.name) => {
                Err(ValueError::NotDefault { default: directive.default, reason })
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for UnusedValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
