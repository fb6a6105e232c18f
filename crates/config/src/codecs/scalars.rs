//! Codecs for settings that take one argument.

use std::ffi::OsStr;
use std::fmt::Display;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use kvd_resp::{parse_f64, parse_i64, parse_u64};

use super::{ArgumentForm, Codec, ParseResult};
use crate::types::Keyword;
use crate::{Arg, ArgList, DirectiveError, EventClasses, MemoryLimit, ValueError, to_arg, to_text};

/// Implements [`Codec`] from a description for the manual, a parser of one argument, and a formatter.
macro_rules! scalar_codec {
    (
        impl$(<$generic:ident: [$($bounds:tt)*]>)? $codec:ident => $type:ty, $form:ident,
        |$self_pattern:pat_param| $description:expr,
        parse |$arg:ident| $parse:expr,
        format |$value:ident| $format:expr
    ) => {
        impl$(<$generic: $($bounds)*>)? Codec<$type> for $codec {
            const FORM: ArgumentForm = ArgumentForm::$form;

            fn parse(&self, args: &[Arg], target: &mut $type) -> ParseResult {
                let $self_pattern = self;
                let $arg = args[0].as_slice();
                *target = $parse;
                Ok(())
            }

            fn format(&self, $value: &$type) -> Vec<ArgList> {
                vec![vec![$format]]
            }

            #[cfg(test)]
            fn describe_values(&self) -> String {
                let $self_pattern = self;
                $description.into()
            }
        }
    };
}

pub(crate) struct Boolean;
scalar_codec!(impl Boolean => bool, Token, |_| "yes, no",
    parse |arg| parse_bool(arg)?,
    format |value| format_bool(*value));

/// A boolean, for which the names of Valkey's compression algorithms mean `yes`.
pub(crate) struct Compression;
scalar_codec!(impl Compression => bool, Token, |_| "yes, no, lzf, lz4, zstd",
    parse |arg| matches!(&arg.to_ascii_lowercase()[..], b"lzf" | b"lz4" | b"zstd") || parse_bool(arg)?,
    format |value| format_bool(*value));

pub(crate) fn parse_bool(arg: &[u8]) -> Result<bool, ValueError> {
    match &arg.to_ascii_lowercase()[..] {
        b"yes" => Ok(true),
        b"no" => Ok(false),
        _ => Err(ValueError::Boolean),
    }
}

pub(crate) fn format_bool(value: bool) -> Arg {
    to_arg(if value { "yes" } else { "no" })
}

/// An integer between a minimum and a maximum, inclusive.
pub(crate) struct Int(pub i128, pub i128);
scalar_codec!(impl<T: [TryFrom<i128> + Display]> Int => T, Token, |&Int(min, max)| describe_range(min, max),
    parse |arg| check_range(parse_integer(arg)?, min, max)?,
    format |value| to_arg(value));

pub(crate) fn parse_integer(arg: &[u8]) -> Result<i128, ValueError> {
    parse_i64(arg).map(i128::from).or_else(|| parse_u64(arg).map(i128::from)).ok_or(ValueError::Integer)
}

fn check_range<T: TryFrom<i128>>(number: i128, min: i128, max: i128) -> Result<T, ValueError> {
    let converted = T::try_from(number).ok().filter(|_| (min..=max).contains(&number));
    converted.ok_or(ValueError::OutOfRange { min, max })
}

#[cfg(test)]
fn describe_range(min: i128, max: i128) -> String {
    match (min < -super::I32_MAX, max < super::I32_MAX) {
        (true, _) => "integer".into(),
        (_, true) => format!("{min} to {max}"),
        _ => format!("{min} or more"),
    }
}

/// A number of bytes with an optional unit, between a minimum and a maximum, inclusive.
pub(crate) struct Size(pub i128, pub i128);
scalar_codec!(impl<T: [TryFrom<i128> + Display]> Size => T, Token,
    |&Size(min, max)| format!("size, {}", describe_range(min, max)).replace(", 0 or more", ""),
    parse |arg| match parse_size(arg) {
        Some(size) => check_range(size.into(), min, max)?,
        None => check_range(parse_integer(arg).ok().filter(|_| min < 0).ok_or(ValueError::Size)?, min, max)?,
    },
    format |value| to_arg(value));

/// A number above 0 and below 1.
pub(crate) struct Probability;
scalar_codec!(impl Probability => f64, Token, |_| "above 0 and below 1",
    parse |arg| parse_f64(arg).filter(|number| *number > 0.0 && *number < 1.0).ok_or(ValueError::Probability)?,
    format |value| to_arg(value));

/// A size, or a percentage such as `5%`.
pub(crate) struct SizeOrPercentage;
scalar_codec!(impl SizeOrPercentage => MemoryLimit, Token, |_| "size or percentage",
parse |arg| parse_memory_limit(arg)?,
format |value| match value {
    MemoryLimit::Bytes(bytes) => to_arg(bytes),
    MemoryLimit::Percentage(percentage) => to_arg(format!("{percentage}%")),
});

fn parse_memory_limit(arg: &[u8]) -> Result<MemoryLimit, ValueError> {
    let Some(digits) = arg.strip_suffix(b"%") else {
        return parse_size(arg).map(MemoryLimit::Bytes).ok_or(ValueError::SizeOrPercentage);
    };
    match parse_u64(digits).ok_or(ValueError::SizeOrPercentage)? {
        0 => Ok(MemoryLimit::Bytes(0)),
        percentage @ ..=100 => Ok(MemoryLimit::Percentage(percentage as u8)),
        _ => Err(ValueError::Percentage),
    }
}

pub(crate) fn parse_size(arg: &[u8]) -> Option<u64> {
    let (digits, unit) = arg.split_at(arg.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let multiplier: u64 = match &unit.to_ascii_lowercase()[..] {
        b"" | b"b" => 1,
        b"k" => 1_000,
        b"kb" => 1 << 10,
        b"m" => 1_000_000,
        b"mb" => 1 << 20,
        b"g" => 1_000_000_000,
        b"gb" => 1 << 30,
        _ => return None,
    };
    to_text(digits).parse::<u64>().ok()?.checked_mul(multiplier)
}

/// File permissions, in octal.
pub(crate) struct FileMode;
scalar_codec!(impl FileMode => u32, Token, |_| "octal, to 777",
    parse |arg| u32::from_str_radix(&to_text(arg), 8).ok().filter(|mode| *mode <= 0o777)
        .ok_or(ValueError::FileMode)?,
    format |value| to_arg(format!("{value:o}")));

/// One of the keywords of an enum.
pub(crate) struct Enumeration;
scalar_codec!(impl<T: [Keyword]> Enumeration => T, Token, |_| list_keywords::<T>().join(", "),
    parse |arg| parse_keyword(arg)?,
    format |value| to_arg(value.to_keyword()));

fn parse_keyword<T: Keyword>(arg: &[u8]) -> Result<T, ValueError> {
    let variant = T::ALL.iter().find(|variant| arg.eq_ignore_ascii_case(variant.to_keyword().as_bytes()));
    variant.copied().ok_or_else(|| ValueError::Keyword(list_keywords::<T>()))
}

fn list_keywords<T: Keyword>() -> Vec<&'static str> {
    T::ALL.iter().map(|variant| variant.to_keyword()).collect()
}

pub(crate) struct Bytes;
scalar_codec!(impl Bytes => Vec<u8>, Text, |_| "text",
    parse |arg| arg.to_vec(),
    format |value| value.clone());

/// A host name or an IP address. An empty argument is `None`.
pub(crate) struct Host;
scalar_codec!(impl Host => Option<String>, Text, |_| "host",
    parse |arg| if arg.is_empty() { None } else { Some(parse_host(arg)?) },
    format |value| to_arg(value.as_deref().unwrap_or_default()));

/// Hosts appear in INFO lines and in comma-separated hello messages, so they must not contain separators.
pub(super) fn parse_host(arg: &[u8]) -> Result<String, ValueError> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_:%*".contains(byte);
    let is_valid = (1..=255).contains(&arg.len()) && arg.iter().all(is_allowed);
    is_valid.then(|| to_text(arg).into_owned()).ok_or(ValueError::Host)
}

/// A name that can be a field of nodes.conf. An empty argument is `None`.
pub(crate) struct Label;
scalar_codec!(impl Label => Option<String>, Text, |_| "name",
    parse |arg| if arg.is_empty() { None } else { Some(parse_label(arg)?) },
    format |value| to_arg(value.as_deref().unwrap_or_default()));

fn parse_label(arg: &[u8]) -> Result<String, ValueError> {
    let is_allowed = |character: char| character.is_alphanumeric() || ".-_/".contains(character);
    let label = str::from_utf8(arg).ok().filter(|text| text.len() <= 255 && text.chars().all(is_allowed));
    label.map(String::from).ok_or(ValueError::Label)
}

/// An IP address. An empty argument is `None`.
pub(crate) struct IpAddress;
scalar_codec!(impl IpAddress => Option<IpAddr>, Text, |_| "IP address",
    parse |arg| if arg.is_empty() { None } else { Some(to_text(arg).parse().or(Err(ValueError::IpAddress))?) },
    format |value| value.map(to_arg).unwrap_or_default());

/// Up to 40 letters and digits.
pub(crate) struct GroupId;
scalar_codec!(impl GroupId => String, Text, |_| "an id",
    parse |arg| parse_group_id(arg)?,
    format |value| to_arg(value));

fn parse_group_id(arg: &[u8]) -> Result<String, ValueError> {
    let is_valid = arg.len() <= 40 && arg.iter().all(u8::is_ascii_alphanumeric);
    is_valid.then(|| to_text(arg).into_owned()).ok_or(ValueError::GroupId)
}

/// Exactly 40 letters and digits.
pub(crate) struct RunId;
scalar_codec!(impl RunId => Option<String>, Text, |_| "40 characters",
    parse |arg| Some(parse_run_id(arg)?),
    format |value| to_arg(value.as_deref().unwrap_or_default()));

pub(super) fn parse_run_id(arg: &[u8]) -> Result<String, ValueError> {
    let is_valid = arg.len() == 40 && arg.iter().all(u8::is_ascii_alphanumeric);
    is_valid.then(|| to_text(arg).into_owned()).ok_or(ValueError::RunId)
}

pub(crate) struct Events;
scalar_codec!(impl Events => EventClasses, Text, |_| "letters of `Ag$lshzxeKEtmdnocab`",
    parse |arg| EventClasses::parse(arg).ok_or(ValueError::EventClass)?,
    format |value| to_arg(value));

pub(crate) fn to_path(arg: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(arg))
}

fn format_path(path: &Path) -> Arg {
    path.as_os_str().as_bytes().to_vec()
}

/// A path. An empty argument is `None`.
pub(crate) struct FilePath;
scalar_codec!(impl FilePath => Option<PathBuf>, Text, |_| "path",
    parse |arg| (!arg.is_empty()).then(|| to_path(arg).into()),
    format |value| value.as_deref().map(format_path).unwrap_or_default());

/// A file name without a directory.
pub(crate) struct FileName;
scalar_codec!(impl FileName => PathBuf, Text, |_| "file name",
    parse |arg| to_path(arg).file_name().filter(|name| name.as_bytes() == arg && !arg.contains(&0))
        .ok_or(ValueError::FileName)?.into(),
    format |value| format_path(value));

/// An existing directory. A relative path is resolved against the setting's previous value.
pub(crate) struct Directory;

impl Codec<PathBuf> for Directory {
    const FORM: ArgumentForm = ArgumentForm::Text;

    fn parse(&self, args: &[Arg], target: &mut PathBuf) -> ParseResult {
        let path = target.join(to_path(&args[0]));
        // With the final dot, `canonicalize` fails for a regular file.
        *target = path.join(".").canonicalize().map_err(|error| DirectiveError::Io { path, error })?;
        Ok(())
    }

    fn format(&self, value: &PathBuf) -> Vec<ArgList> {
        vec![vec![format_path(value)]]
    }

    #[cfg(test)]
    fn describe_values(&self) -> String {
        "path".into()
    }
}
