//! Terminal transcripts: commands after a prompt, each followed by an excerpt of its output.

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    /// 0 for the prompts `h1#` and `$`, 1 for `h2#`, and so on.
    pub host_index: usize,
    pub command: String,
    pub expected: String,
}

pub fn parse_transcript(text: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for line in text.lines() {
        let (prompt, command) = line.split_once(' ').unwrap_or_default();
        let host_number = if prompt == "$" { Some("1") } else { prompt.strip_circumfix("h", "#") };
        if let Some(number) = host_number.and_then(|number| number.parse::<usize>().ok()) {
            steps.push(Step { host_index: number - 1, command: command.into(), expected: String::new() });
        } else {
            let step = steps.last_mut().unwrap_or_else(|| panic!("no prompt precedes the line {line:?}"));
            step.expected.extend([line, "\n"]);
        }
    }
    steps
}

/// A number before one of these words is a result. Any other is a time, size, offset or address, and varies.
const COUNTED_WORDS: [&str; 5] = ["members", "sentinels", "voting", "lost.", "in"];
const UNITS: [&str; 7] = ["ms", "s", "min", "h", "B", "kB", "MB"];

/// Joins the words with single spaces, and masks the numbers that vary and their units.
fn normalize_text(text: &str) -> String {
    let words = Vec::from_iter(text.split_whitespace());
    let mut normalized = String::new();
    for (index, word) in words.iter().enumerate() {
        if words.get(index + 1).is_some_and(|next| COUNTED_WORDS.contains(next)) && word.parse::<u8>().is_ok()
        {
            normalized.push_str(word);
        } else if !UNITS.contains(&word.trim_end_matches([',', '.', ')'])) {
            for character in word.chars() {
                let is_in_number = normalized.ends_with('#');
                if !(is_in_number && (character.is_ascii_digit() || character == '.')) {
                    normalized.push(if character.is_ascii_digit() { '#' } else { character });
                }
            }
        } else {
            continue;
        }
        normalized.push(' ');
    }
    normalized
}

/// The first line of `excerpt` that `output` lacks. `...` stands for anything. The order of the lines, and
/// where they wrap, are not compared.
pub fn find_missing_line<'a>(output: &str, excerpt: &'a str) -> Option<&'a str> {
    let output = normalize_text(output);
    excerpt.lines().find(|line| {
        let mut parts = line.split("...").map(normalize_text);
        parts
            .try_fold(output.as_str(), |remainder, part| Some(remainder.split_once(part.trim_end())?.1))
            .is_none()
    })
}

#[track_caller]
pub fn assert_excerpt(output: &str, excerpt: &str) {
    if let Some(line) = find_missing_line(output, excerpt) {
        panic!("the manual shows the line\n{line}\nbut the output is\n{output}");
    }
}

#[test]
fn excerpts_ignore_varying_numbers_but_not_words_or_counts() {
    let output = "10.0.0.2:6379 is down for 1.5 s (timed\n   out)\n2 members hold it, 0 lost.";
    for excerpt in ["10.0.0.3:6379 is down for 43 ms (timed out)", "... down ... 2 members\n0 lost."] {
        assert_eq!(find_missing_line(output, excerpt), None);
    }
    for excerpt in ["10.0.0.2:6379 is up", "3 members hold", "1 lost.", "members ... down"] {
        assert_eq!(find_missing_line(output, excerpt), Some(excerpt));
    }
}

#[test]
fn prompts_select_the_host() {
    let steps = parse_transcript("h2# first\nhello there\n$ second\n");
    let fields = steps.iter().map(|step| (step.host_index, step.command.as_str(), step.expected.as_str()));
    assert_eq!(Vec::from_iter(fields), [(1, "first", "hello there\n"), (0, "second", "")]);
}
