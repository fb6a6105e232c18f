//! docs/compatibility.md lists every command, subcommand and option that a peer documents and kvd lacks.

use std::collections::{BTreeMap, BTreeSet};

use super::audience::Audience;
use crate::common::{Peer, Server, Value, start_kvd};

const MANUAL_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/compatibility.md");
const TABLE_START: &str = "<!-- table: missing commands -->\n";
const TABLE_END: &str = "<!-- end -->";

/// The releases that the manual describes. With an earlier one, the manual may list more than is found.
const DOCUMENTED_PEERS: &str = "@redis=8.12,valkey=9.2";

/// The groups of COMMAND DOCS whose commands are refused by the name of their data type.
const MISSING_TYPE_GROUPS: &[&str] = &["array", "module", "pathhash"];

/// Commands, subcommands and options, spelled as in the manual, each with its group.
type Inventory = BTreeMap<String, String>;

fn get_field<'a>(map: &'a Value, name: &str) -> Option<&'a Value> {
    let Value::Map(pairs) = map else { panic!("expected a map in COMMAND DOCS: {map:?}") };
    pairs.iter().find(|(key, _)| key.as_str() == Some(name)).map(|(_, value)| value)
}

fn collect_keywords(parent: &Value, keywords: &mut Vec<String>) {
    for argument in get_field(parent, "arguments").and_then(Value::as_list).unwrap_or_default() {
        let token = get_field(argument, "token").and_then(Value::as_str);
        keywords.extend(token.filter(|token| token.starts_with(char::is_alphabetic)).map(str::to_uppercase));
        collect_keywords(argument, keywords);
    }
}

fn add_commands(docs_by_name: &Value, inventory: &mut Inventory) {
    let Value::Map(commands) = docs_by_name else {
        panic!("expected a map in COMMAND DOCS: {docs_by_name:?}")
    };
    for (name, docs) in commands {
        let name = name.as_str().unwrap().to_uppercase().replace('|', " ");
        let group = get_field(docs, "group").and_then(Value::as_str).unwrap();
        let mut keywords = Vec::new();
        collect_keywords(docs, &mut keywords);
        inventory.extend(keywords.iter().map(|keyword| (format!("{name} ... {keyword}"), group.into())));
        inventory.insert(name, group.into());
        get_field(docs, "subcommands").inspect(|subcommands| add_commands(subcommands, inventory));
    }
}

fn fetch_inventory(server: &Server) -> Inventory {
    let mut inventory = Inventory::new();
    add_commands(&server.connect().with_resp3().call("COMMAND DOCS"), &mut inventory);
    inventory
}

/// Leaves out the subcommands and options of a missing command, and those of CLUSTER, which need cluster mode.
fn find_missing_items(peer_inventory: Inventory, kvd_inventory: &Inventory) -> Inventory {
    let is_listed = |item: &str| {
        let parent = item.split_once(" ... ").or(item.split_once(' ')).map(|(parent, _)| parent);
        !item.starts_with("CLUSTER ") && parent.is_none_or(|parent| kvd_inventory.contains_key(parent))
    };
    peer_inventory
        .into_iter()
        .filter(|(item, _)| !kvd_inventory.contains_key(item) && is_listed(item))
        .collect()
}

fn format_rows(peer: Peer, missing_items: &Inventory) -> String {
    let mut items_by_group = BTreeMap::<_, Vec<_>>::new();
    missing_items
        .iter()
        .for_each(|(item, group)| items_by_group.entry(group).or_default().push(format!("`{item}`")));
    items_by_group
        .iter()
        .map(|(group, items)| format!("| {peer:?} | {group} | {} |\n", items.join(", ")))
        .collect()
}

/// Returns the text before the table, the table and the text after it.
fn split_manual(manual: &str) -> [&str; 3] {
    let start = manual.find(TABLE_START).unwrap() + TABLE_START.len();
    let end = start + manual[start..].find(TABLE_END).unwrap();
    [&manual[..start], &manual[start..end], &manual[end..]]
}

fn parse_items(table: &str) -> BTreeSet<&str> {
    table.split('`').skip(1).step_by(2).collect()
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn manual_lists_every_missing_command_and_option() {
    let kvd = start_kvd(&[]);
    let kvd_inventory = fetch_inventory(&kvd);
    let mut expected_table = String::from("| Server | Group | Missing |\n|---|---|---|\n");
    for peer in Peer::ALL {
        let missing_items =
            find_missing_items(fetch_inventory(&peer.prepare_server().start()), &kvd_inventory);
        expected_table += &format_rows(peer, &missing_items);
        for (name, _) in
            missing_items.iter().filter(|(_, group)| MISSING_TYPE_GROUPS.contains(&group.as_str()))
        {
            kvd.connect().assert_reply(name, "-ERR unknown command ...: kvd does not support ...");
        }
    }
    let manual = std::fs::read_to_string(MANUAL_PATH).unwrap();
    let [before, table, after] = split_manual(&manual);
    if !Peer::ALL.into_iter().all(|peer| Audience::Server(peer).satisfies(DOCUMENTED_PEERS)) {
        let unlisted_items = &parse_items(&expected_table) - &parse_items(table);
        assert!(unlisted_items.is_empty(), "docs/compatibility.md does not list {unlisted_items:?}");
    } else if std::env::var_os("KVD_UPDATE_DOCS").is_some() {
        std::fs::write(MANUAL_PATH, [before, &expected_table, after].concat()).unwrap();
    } else {
        assert_eq!(
            table, expected_table,
            "docs/compatibility.md is stale: run this test with KVD_UPDATE_DOCS=1"
        );
    }
}

#[test]
fn manual_lists_nothing_that_kvd_has() {
    let kvd_inventory = fetch_inventory(&start_kvd(&[]));
    let manual = std::fs::read_to_string(MANUAL_PATH).unwrap();
    let listed_items = parse_items(split_manual(&manual)[1]);
    assert!(listed_items.contains("VADD"));
    let present_items = Vec::from_iter(listed_items.iter().filter(|&&item| kvd_inventory.contains_key(item)));
    assert!(present_items.is_empty(), "docs/compatibility.md lists {present_items:?} as missing");
}
