//! Runs the examples of docs/recipes.md.

use crate::common::*;

#[test]
fn every_recipe_returns_the_documented_replies() {
    let examples = Vec::from_iter(include_str!("../../docs/recipes.md").split("```console\n").skip(1));
    assert_eq!(examples.len(), 7);
    for example in examples {
        let server = start_kvd(&[]);
        let mut client = server.connect();
        let mut lines = example.lines().take_while(|line| *line != "```");
        while let Some(line) = lines.next() {
            let command = line.strip_prefix("> ").expect("a command follows a prompt");
            client.assert_reply(command, lines.next().expect("a reply follows a command"));
        }
    }
}
