//! Extracts the fenced code blocks of the manual.

use std::path::Path;
use std::{fmt, fs};

use crate::REPOSITORY;

#[derive(Debug, PartialEq, Eq)]
pub struct Block {
    /// The line number of the opening fence.
    pub line_number: usize,
    /// Without the fences and their indentation.
    pub text: String,
}

/// A selector that does not match exactly one block.
#[derive(Debug)]
pub struct SelectorError {
    page: String,
    selector: String,
    match_count: usize,
}

impl fmt::Display for SelectorError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {} blocks contain {:?}, expected 1", self.page, self.match_count, self.selector)
    }
}

/// The README and every Markdown file under `docs/`, relative to the repository.
pub fn list_pages() -> Vec<String> {
    let mut pages = vec!["README.md".to_owned()];
    let mut directories = vec!["docs".to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(Path::new(REPOSITORY).join(&directory)).unwrap().map(Result::unwrap) {
            let path = format!("{directory}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                directories.push(path);
            } else if path.ends_with(".md") {
                pages.push(path);
            }
        }
    }
    pages.sort();
    pages
}

/// Skips Mermaid diagrams, which are not code.
pub fn parse_blocks(markdown: &str) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut lines = markdown.lines().zip(1..);
    while let Some((line, line_number)) = lines.next() {
        let unindented = line.trim_start();
        if let Some(fence) = ["```", "~~~"].into_iter().find(|fence| unindented.starts_with(fence)) {
            let indentation = &line[..line.len() - unindented.len()];
            let body =
                lines.by_ref().map(|(line, _)| line).take_while(|line| !line.trim().starts_with(fence));
            let text = body.flat_map(|line| [line.strip_prefix(indentation).unwrap_or(line), "\n"]).collect();
            if unindented[fence.len()..].trim() != "mermaid" {
                blocks.push(Block { line_number, text });
            }
        }
    }
    blocks
}

pub fn read_blocks(page: &str) -> Vec<Block> {
    let markdown = fs::read_to_string(Path::new(REPOSITORY).join(page));
    parse_blocks(&markdown.unwrap_or_else(|error| panic!("cannot read {page}: {error}")))
}

/// The block of `page` that equals `selector`, or else the only one that contains it.
pub fn find_block(page: &str, selector: &str) -> Result<Block, SelectorError> {
    let mut blocks = read_blocks(page);
    let has_equal_block = blocks.iter().any(|block| block.text == selector);
    blocks
        .retain(|block| if has_equal_block { block.text == selector } else { block.text.contains(selector) });
    match <[Block; 1]>::try_from(blocks) {
        Ok([block]) => Ok(block),
        Err(blocks) => {
            Err(SelectorError { page: page.into(), selector: selector.into(), match_count: blocks.len() })
        }
    }
}

#[track_caller]
pub fn read_block(page: &str, selector: &str) -> String {
    find_block(page, selector).unwrap_or_else(|error| panic!("{error}")).text
}
