//! The settings that modules define. Their names and types are known only once the module is loaded.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use crate::codecs::{format_bool, parse_bool, parse_integer, parse_size};
use crate::load::find_intended_name;
use crate::table::find_setting;
use crate::{Arg, DirectiveError, Settings, ValueError, to_arg, to_text};

/// The values of module settings as text, by their names in lower case.
#[derive(Clone, Default, PartialEq)]
pub struct ModuleConfigs(pub BTreeMap<String, Vec<u8>>);

impl ModuleConfigs {
    /// Returns the names, separated by commas, each with the built-in directive that it seems to misspell.
    pub fn list_names(&self) -> String {
        let describe = |name: &String| match find_intended_name(name) {
            Some(intended_name) => format!("{name} (did you mean '{intended_name}'?)"),
            None => name.clone(),
        };
        Vec::from_iter(self.0.keys().map(describe)).join(", ")
    }

    /// Adds the values to `settings`. That of a built-in name replaces the built-in value.
    pub fn store_in(mut self, settings: &mut Settings) {
        // A value that only the module accepts cannot be stored.
        self.0.retain(|name, value| settings.apply_builtin(name.as_bytes(), value).is_none());
        settings.module_configs = self;
    }
}

/// Omits the values, because any of them may be a secret.
impl fmt::Debug for ModuleConfigs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Whether a module could register a setting of this name.
pub fn is_module_config_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The type of a setting, as the module API reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// `yes` or `no`.
    Boolean,
    /// An integer.
    Number,
    /// One of several names.
    Enumeration,
    /// Anything else.
    Text,
}

impl Settings {
    /// Whether a module may register a setting `name`. It may replace a directive without effect, and the settings of
    /// the built-in Bloom filters.
    pub fn can_module_register(name: &[u8]) -> bool {
        find_setting(Self::TABLE, name).is_none_or(|setting| setting.name.starts_with("bf-"))
    }

    /// Returns the value of the built-in setting `name`, if it differs from the default.
    pub fn get_changed_value(&self, name: &str) -> Option<Vec<u8>> {
        let get_value = |settings: &Self| Some(settings.get(|candidate| candidate == name).pop()?.1);
        get_value(self).filter(|value| Some(value) != get_value(&Self::default()).as_ref())
    }

    /// Returns `None` if `name` is unknown.
    fn apply_builtin(&mut self, name: &[u8], value: &[u8]) -> Option<Result<(), DirectiveError>> {
        Some(match find_setting(Self::TABLE, name) {
            Some(setting) => setting.apply(self, &[value.into()]),
            None => self.unused.set(crate::unused::find_directive(name)?, &[value.into()]),
        })
    }

    /// Returns the type of the built-in setting `name`. The table has none, but each codec's error implies one.
    pub fn find_value_type(name: &[u8]) -> Option<ValueType> {
        let result = Self::default().apply_builtin(name, b"?")?;
        let Err(DirectiveError::Value(error)) = result else { return Some(ValueType::Text) };
        Some(match error {
            ValueError::Boolean => ValueType::Boolean,
            ValueError::Integer | ValueError::Size | ValueError::SizeOrPercentage => ValueType::Number,
            ValueError::Keyword(_) => ValueType::Enumeration,
            _ => ValueType::Text,
        })
    }
}

/// The value of a module's setting. Booleans and enumerations are numbers.
#[derive(Clone, PartialEq, Eq)]
pub enum ModuleValue {
    /// Wide enough for signed and unsigned 64-bit integers.
    Number(i128),
    /// Arbitrary bytes.
    Text(Vec<u8>),
}

/// The syntax of a module's setting.
pub enum ModuleSyntax {
    /// `yes` or `no`.
    Boolean,
    /// An integer in this range.
    Signed(RangeInclusive<i128>),
    /// An integer in this range, without a sign.
    Unsigned(RangeInclusive<i128>),
    /// A number of bytes in this range, with an optional unit.
    Size(RangeInclusive<i128>),
    /// One of these names.
    Enumeration(Vec<(String, i128)>),
    /// Any of these names, separated by spaces. The value is the union of their bits.
    Flags(Vec<(String, i128)>),
    /// Arbitrary bytes.
    Text,
}

impl ModuleSyntax {
    /// Parses the argument of a directive or of `CONFIG SET`.
    pub fn parse(&self, text: &[u8]) -> Result<ModuleValue, DirectiveError> {
        let (number, range) = match self {
            Self::Text => return Ok(ModuleValue::Text(text.into())),
            Self::Boolean => (parse_bool(text)?.into(), None),
            Self::Signed(range) => (parse_integer(text)?, Some(range)),
            Self::Unsigned(range) => {
                let number = parse_integer(text).ok().filter(|number| *number >= 0);
                (number.ok_or(ValueError::Unsigned)?, Some(range))
            }
            Self::Size(range) => (parse_size(text).ok_or(ValueError::Size)?.into(), Some(range)),
            Self::Enumeration(names) => (find_number(names, text)?, None),
            Self::Flags(names) => {
                let mut tokens = text.split(|&byte| byte == b' ');
                (tokens.try_fold(0, |bits, token| find_number(names, token).map(|flag| bits | flag))?, None)
            }
        };
        match range.filter(|range| !range.contains(&number)) {
            Some(range) => Err(ValueError::OutOfRange { min: *range.start(), max: *range.end() }.into()),
            None => Ok(ModuleValue::Number(number)),
        }
    }

    /// Formats `value` as `CONFIG GET` returns it.
    pub fn format(&self, value: &ModuleValue) -> Arg {
        let number = match value {
            ModuleValue::Text(text) => return text.clone(),
            ModuleValue::Number(number) => *number,
        };
        let text = match self {
            Self::Boolean => return format_bool(number != 0),
            Self::Enumeration(names) => find_name(names, number),
            Self::Flags(names) => find_name(names, number).or_else(|| join_flag_names(names, number)),
            _ => return to_arg(number),
        };
        text.as_deref().unwrap_or("unknown").into()
    }
}

fn find_number(names: &[(String, i128)], text: &[u8]) -> Result<i128, DirectiveError> {
    let entry = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(&to_text(text)));
    entry.map(|(_, number)| *number).ok_or_else(|| {
        let choices = Vec::from_iter(names.iter().map(|(name, _)| name.as_str())).join(", ");
        DirectiveError::Module(format!("argument(s) must be one of the following: {choices}"))
    })
}

fn find_name(names: &[(String, i128)], number: i128) -> Option<String> {
    names.iter().find(|(_, candidate)| *candidate == number).map(|(name, _)| name.clone())
}

/// Earlier names take precedence, so that a module can list a name for several bits first. Returns `None` if a
/// bit has no name.
fn join_flag_names(names: &[(String, i128)], mut remaining_bits: i128) -> Option<String> {
    let mut selected_names = Vec::new();
    for (name, bits) in names {
        if *bits != 0 && remaining_bits & bits == *bits {
            selected_names.push(name.as_str());
            remaining_bits &= !bits;
        }
    }
    (remaining_bits == 0 && !selected_names.is_empty()).then(|| selected_names.join(" "))
}
