//! Codecs, which parse a setting's value from its arguments and format it again.

mod lists;
mod scalars;

pub(crate) use self::lists::*;
pub(crate) use self::scalars::*;
use crate::{Arg, ArgList, DirectiveError};

pub(crate) type ParseResult = Result<(), DirectiveError>;

pub(crate) const I32_MAX: i128 = i32::MAX as i128;
pub(crate) const I64_MAX: i128 = i64::MAX as i128;
pub(crate) const U64_MAX: i128 = u64::MAX as i128;

/// How many arguments a directive takes, and how they are interpreted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ArgumentForm {
    /// One number or keyword. YAML's `true` and `false` mean `yes` and `no`.
    Token,
    /// One argument of arbitrary text, which is used unchanged.
    Text,
    /// Any number of arguments. A single argument is split at white space.
    List,
}

impl ArgumentForm {
    pub fn normalize_args(self, args: &[Arg]) -> Result<ArgList, DirectiveError> {
        match (self, args) {
            (Self::List, [joined]) => Ok(kvd_resp::split_args(joined)?),
            (Self::List, _) | (_, [_]) => Ok(args.to_vec()),
            (_, []) => Err(DirectiveError::ArgumentCount { expected: "a value" }),
            _ => Err(DirectiveError::ArgumentCount { expected: "one value (quote a value that has spaces)" }),
        }
    }
}

/// Converts between a directive's arguments and a value of type `T`.
pub(crate) trait Codec<T> {
    const FORM: ArgumentForm;
    /// Updates `target` from `args`, which are the output of [`ArgumentForm::normalize_args`].
    fn parse(&self, args: &[Arg], target: &mut T) -> ParseResult;
    /// Returns the arguments of each line that a config file needs for `value`.
    fn format(&self, value: &T) -> Vec<ArgList>;
    /// Describes the allowed values for the manual.
    #[cfg(test)]
    fn describe_values(&self) -> String;
}

pub(crate) const fn get_form<T, C: Codec<T>>(_: &C) -> ArgumentForm {
    C::FORM
}

/// Wraps a codec for a setting that is `None` until it is set, because its default is not constant.
pub(crate) struct Optional<C>(pub C);

impl<T: Default, C: Codec<T>> Codec<Option<T>> for Optional<C> {
    const FORM: ArgumentForm = C::FORM;

    fn parse(&self, args: &[Arg], target: &mut Option<T>) -> ParseResult {
        let mut value = T::default();
        self.0.parse(args, &mut value)?;
        *target = Some(value);
        Ok(())
    }

    fn format(&self, value: &Option<T>) -> Vec<ArgList> {
        value.iter().flat_map(|value| self.0.format(value)).collect()
    }

    #[cfg(test)]
    fn describe_values(&self) -> String {
        self.0.describe_values()
    }
}
