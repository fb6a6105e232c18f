//! The index of the names that `CONFIG GET` reports.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::Settings;
use crate::table::{Setting, UNLISTED};
use crate::unused::{self, UnusedDirective};

#[derive(Clone, Copy)]
enum Source {
    Setting(&'static Setting<Settings>),
    Unused(&'static UnusedDirective),
}

/// The name or an alias of a setting that `CONFIG GET` reports.
#[derive(Clone, Copy)]
pub struct ListedName {
    /// In lower case.
    pub name: &'static str,
    source: Source,
}

/// Sorted by name.
static LISTED_NAMES: LazyLock<Vec<ListedName>> = LazyLock::new(|| {
    let mut sources = BTreeMap::new();
    for setting in Settings::TABLE.iter().filter(|setting| !setting.has_flag(UNLISTED)) {
        sources.extend(setting.iter_names().map(|name| (name, Source::Setting(setting))));
    }
    for directive in unused::iter_directives() {
        sources.extend(directive.iter_names().map(|name| (name, Source::Unused(directive))));
    }
    sources.into_iter().map(|(name, source)| ListedName { name, source }).collect()
});

impl ListedName {
    /// Yields the names that start with `prefix`, in ascending order.
    pub fn iter_with_prefix(prefix: &[u8]) -> impl Iterator<Item = Self> {
        let start = LISTED_NAMES.partition_point(|listed| listed.name.as_bytes() < prefix);
        LISTED_NAMES[start..]
            .iter()
            .copied()
            .take_while(move |listed| listed.name.as_bytes().starts_with(prefix))
    }

    /// Formats its value in `settings`, as `CONFIG GET` returns it.
    pub fn format_value(self, settings: &Settings) -> Cow<'_, [u8]> {
        match self.source {
            Source::Setting(setting) => setting.format_value(settings).into(),
            Source::Unused(directive) => settings.unused.get(directive).into(),
        }
    }
}
