//! Checks that the reference tables in docs/configuration.md match the settings tables, or regenerates them.

use crate::table::{MUTABLE, PROTECTED, Setting};
use crate::{GroupSettings, SentinelSettings, Settings, unused};

fn format_code_spans(names: impl Iterator<Item = &'static str>) -> String {
    names
        .map(|name| if name.is_empty() { "`\"\"`".into() } else { format!("`{name}`") })
        .collect::<Vec<_>>()
        .join(", ")
}

fn render_settings_table<S>(table: &[Setting<S>]) -> String {
    let render_row = |setting: &Setting<S>| {
        let mutability = if setting.has_flag(PROTECTED) {
            "protected"
        } else if setting.has_flag(MUTABLE) {
            "yes"
        } else {
            "no"
        };
        let default =
            if setting.default.is_empty() { "none".into() } else { format!("`{}`", setting.default) };
        format!(
            "| {} | {} | {default} | {mutability} | {} |\n",
            format_code_spans(setting.iter_names()),
            (setting.describe_values)(),
            setting.doc.trim()
        )
    };
    "| Name | Values | Default | Live | Meaning |\n|---|---|---|---|---|\n".to_string()
        + &table.iter().map(render_row).collect::<String>()
}

fn render_ignored_table() -> String {
    let render_row = |(reason, directives): &(&str, &[unused::UnusedDirective])| {
        format!(
            "| {reason} | {} |\n",
            format_code_spans(directives.iter().flat_map(|setting| setting.iter_names()))
        )
    };
    "| Reason | Directives |\n|---|---|\n".to_string()
        + &unused::IGNORED.iter().map(render_row).collect::<String>()
}

fn render_rejected_table() -> String {
    let render_row = |name: &str, value: &'static str, reason: &str| {
        format!("| `{name}` | {} | {reason} |\n", format_code_spans(std::iter::once(value)))
    };
    let mut text = "| Directive | Accepted value | Reason |\n|---|---|---|\n".to_string();
    for (reason, directives) in unused::DEFAULT_ONLY {
        text.extend(directives.iter().map(|directive| render_row(directive.name, directive.default, reason)));
    }
    text
}

#[test]
fn manual_tables_match_settings() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let mut expected = manual.clone();
    for (name, table) in [
        ("settings", render_settings_table(Settings::TABLE)),
        ("sentinel", render_settings_table(SentinelSettings::TABLE)),
        ("group", render_settings_table(GroupSettings::TABLE)),
        ("ignored", render_ignored_table()),
        ("rejected", render_rejected_table()),
    ] {
        let marker = format!("<!-- table: {name} -->\n");
        let start = expected.find(&marker).expect(&marker) + marker.len();
        let len = expected[start..].find("<!-- end -->").expect(&marker);
        expected.replace_range(start..start + len, &table);
    }
    if std::env::var_os("KVD_UPDATE_DOCS").is_some() {
        std::fs::write(path, expected).unwrap();
    } else {
        assert!(manual == expected, "docs/configuration.md is stale: run this test with KVD_UPDATE_DOCS=1");
    }
}

#[test]
fn every_default_is_valid() {
    fn assert_valid_defaults<S>(table: &[Setting<S>], mut target: S) {
        for setting in table.iter().filter(|setting| !setting.default.is_empty()) {
            setting.apply(&mut target, &[setting.default.into()]).expect(setting.name);
        }
    }
    assert_valid_defaults(Settings::TABLE, Settings::default());
    assert_valid_defaults(SentinelSettings::TABLE, SentinelSettings::default());
    assert_valid_defaults(GroupSettings::TABLE, GroupSettings::new("g", crate::Endpoint::default(), 1));
}
