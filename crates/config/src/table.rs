//! The entries of a settings table, and the macro that declares a table.

use crate::DirectiveError;
use crate::codecs::ArgumentForm;
use crate::{Arg, ArgList};

/// Can be changed at run time.
pub(crate) const MUTABLE: u8 = 1;
/// Never printed.
pub(crate) const SECRET: u8 = 2;
/// Changed at run time only as `enable-protected-configs` allows.
pub(crate) const PROTECTED: u8 = 4;
/// A rewrite omits the line if the value is the default.
pub(crate) const OMIT_DEFAULT: u8 = 8;

/// A repeatable directive that `CONFIG GET` and `CONFIG SET` do not support.
pub(crate) const UNLISTED: u8 = 128;

/// The table entry for one field of `S`.
pub(crate) struct Setting<S> {
    pub name: &'static str,
    pub aliases: &'static [&'static str],
    pub default: &'static str,
    pub flags: u8,
    pub form: ArgumentForm,
    pub parse: fn(&mut S, &[Arg]) -> Result<(), DirectiveError>,
    pub format: fn(&S) -> Vec<ArgList>,
    pub is_equal: fn(&S, &S) -> bool,
    #[cfg(test)]
    pub doc: &'static str,
    #[cfg(test)]
    pub describe_values: fn() -> String,
}

impl<S> Setting<S> {
    pub fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn iter_names(&self) -> impl Iterator<Item = &'static str> + use<S> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    pub fn apply(&self, target: &mut S, args: &[Arg]) -> Result<(), DirectiveError> {
        (self.parse)(target, &self.form.normalize_args(args)?)
    }

    /// Formats the value as `CONFIG GET` returns it.
    pub fn format_value(&self, source: &S) -> Vec<u8> {
        let args = (self.format)(source).into_iter().flatten();
        args.reduce(|mut text, arg| {
            text.push(b' ');
            text.extend(arg);
            text
        })
        .unwrap_or_default()
    }
}

pub(crate) fn find_setting<S>(table: &'static [Setting<S>], name: &[u8]) -> Option<&'static Setting<S>> {
    table
        .iter()
        .find(|setting| setting.iter_names().any(|candidate| name.eq_ignore_ascii_case(candidate.as_bytes())))
}

/// Whether `text` contains the name or an alias of a secret setting.
pub(crate) fn contains_secret_name<S>(table: &[Setting<S>], text: &str) -> bool {
    let secrets = table.iter().filter(|setting| setting.has_flag(SECRET));
    secrets.flat_map(Setting::iter_names).any(|name| text.contains(name))
}

pub(crate) const fn to_kebab_case<const N: usize>(field: &str) -> [u8; N] {
    let mut name = [0; N];
    let mut index = 0;
    while index < N {
        let byte = field.as_bytes()[index];
        name[index] = if byte == b'_' { b'-' } else { byte };
        index += 1;
    }
    name
}

/// Declares a struct and its table of settings. Each entry has this form:
///
/// ```text
/// /// One line of documentation.
/// field_name | "alias": Type = "default", Codec, FLAG | FLAG;
/// ```
///
/// The directive's name is the field's name with hyphens. The default is written as in a config file.
macro_rules! settings_table {
    (
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$extra_meta:meta])* $vis:vis $extra:ident: $extra_type:ty,)* }
        $(#[doc = $doc:literal] $field:ident $(| $alias:literal)*: $type:ty = $default:literal, $codec:expr $(, $flags:expr)?;)*
    ) => {
        $(#[$meta])*
        #[derive(Clone, PartialEq)]
        pub struct $name {
            $($(#[$extra_meta])* $vis $extra: $extra_type,)*
            $(#[doc = $doc] pub $field: $type,)*
        }

        impl $name {
            pub(crate) const TABLE: &[$crate::table::Setting<Self>] = &[$($crate::table::Setting {
                name: {
                    const FIELD: &str = stringify!($field);
                    match str::from_utf8(&const { $crate::table::to_kebab_case::<{ FIELD.len() }>(FIELD) }) {
                        Ok(name) => name,
                        Err(_) => FIELD,
                    }
                },
                aliases: &[$($alias),*],
                default: $default,
                flags: 0 $(| $flags)?,
                form: $crate::codecs::get_form::<$type, _>(&$codec),
                parse: |target, args| $crate::codecs::Codec::parse(&$codec, args, &mut target.$field),
                format: |source| $crate::codecs::Codec::format(&$codec, &source.$field),
                is_equal: |left, right| left.$field == right.$field,
                #[cfg(test)]
                doc: $doc,
                #[cfg(test)]
                describe_values: || $crate::codecs::Codec::<$type>::describe_values(&$codec),
            }),*];

            fn with_defaults() -> Self {
                let mut settings = Self { $($extra: Default::default(),)* $($field: Default::default(),)* };
                for setting in Self::TABLE.iter().filter(|setting| !setting.default.is_empty()) {
                    // Only `dir` can fail, if the working directory was deleted.
                    let _ = setting.apply(&mut settings, &[setting.default.into()]);
                }
                settings
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($name));
                $(fields.field(stringify!($extra), &self.$extra);)*
                for setting in Self::TABLE.iter().filter(|setting| !setting.has_flag($crate::table::SECRET)) {
                    fields.field(setting.name, &$crate::to_text(&setting.format_value(self)));
                }
                fields.finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use settings_table;
