//! The interactive prompt: line editing, completion and history.

use std::io;
use std::path::PathBuf;

use kvd_config::Settings;
use kvd_resp::{Value, split_args};
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Editor};

use super::client::{Client, starts_with};
use super::format::print_error;
use crate::{Error, InputError, build_runtime, print_line};

const MAX_HISTORY_LINES: usize = 1000;
const HELP: &str = "\
Type a command, such as SET greeting \"hello there\". Tab completes its name, and Ctrl-R searches the history.
  help COMMAND   shows the server's description of a command
  clear          clears the screen
  exit, Ctrl-D   exits
  Ctrl-C         ends a subscription, MONITOR or a blocked command";

pub(super) fn run(mut client: Client) -> Result<(), Error> {
    let runtime = build_runtime()?;
    let command_names =
        runtime.block_on(async { client.get_or_connect().await?.try_call(&["COMMAND", "LIST"]).await })?;
    let mut editor = create_editor(&command_names).map_err(io::Error::other)?;
    let mut history_path = find_history_path();
    if let Some(path) = &history_path {
        // The file does not exist on the first run.
        let _ = editor.load_history(path);
    }
    loop {
        let line = match editor.readline(&client.format_prompt()) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(io::Error::other(error).into()),
        };
        if !may_contain_secret(&line)
            && editor.add_history_entry(&line).unwrap_or(false)
            && let Some(path) = &history_path
            && let Err(error) = editor.append_history(path)
        {
            print_error(format_args!("cannot save the history to {}: {error}", path.display()));
            history_path = None;
        }
        // A paste may bring several lines at once.
        for line in line.lines() {
            let result = match split_args(line.as_bytes()) {
                Err(error) => Err(InputError::Syntax(error).into()),
                Ok(args) if starts_with(&args, "exit") || starts_with(&args, "quit") => return Ok(()),
                Ok(args) if starts_with(&args, "clear") => Ok(_ = editor.clear_screen()),
                Ok(args) => runtime.block_on(execute_input(&mut client, args)),
            };
            if let Err(error) = result {
                print_error(&error);
                if !matches!(error, Error::Input(_)) {
                    client.disconnect();
                }
                break;
            }
        }
    }
}

async fn execute_input(client: &mut Client, mut args: Vec<Vec<u8>>) -> Result<(), Error> {
    if starts_with(&args, "help") {
        if args.len() == 1 {
            return Ok(print_line(HELP));
        }
        args = vec![b"COMMAND".into(), b"DOCS".into(), args[1..].join(&b'|')];
    }
    client.check_connection().await?;
    tokio::select! {
        result = client.execute(&args) => result,
        _ = tokio::signal::ctrl_c() => {
            // The reply may still arrive, and would be read as the next command's.
            client.disconnect();
            print_line("");
            client.get_or_connect().await.map(drop)
        }
    }
}

/// Prefers false positives, and does not require balanced quotes, so that it also detects a mistyped line.
fn may_contain_secret(line: &str) -> bool {
    let line = line.to_lowercase();
    let tokens = line.split(|character: char| character.is_whitespace() || "\"'".contains(character));
    let tokens = Vec::from_iter(tokens.filter(|token| !token.is_empty()));
    let is_secret_token = |token: &&str| {
        matches!(*token, "auth" | "auth2" | "setuser")
            || token.ends_with("-pass")
            || Settings::is_secret(token.as_bytes())
    };
    let has_command = |command: [&str; 2]| tokens.windows(2).any(|pair| pair == command);
    // Only the server knows which settings of a module are secret.
    let sets_module_setting = has_command(["config", "set"]) && line.contains('.');
    tokens.iter().any(is_secret_token) || has_command(["acl", "store"]) || sets_module_setting
}

/// Never returns a device such as /dev/null, whose permissions the editor would change.
fn find_history_path() -> Option<PathBuf> {
    let path = match std::env::var_os("KVD_HISTORY") {
        Some(path) if path.is_empty() => return None,
        Some(path) => path.into(),
        None => std::env::home_dir()?.join(".kvd_history"),
    };
    (path.is_file() || !path.exists()).then_some(path)
}

fn create_editor(command_names: &Value) -> rustyline::Result<Editor<CommandCompleter, FileHistory>> {
    let config = Config::builder().max_history_size(MAX_HISTORY_LINES)?.completion_type(CompletionType::List);
    let mut editor = Editor::with_config(config.history_ignore_space(true).build())?;
    let command_names = command_names.as_list().unwrap_or_default().iter().filter_map(Value::as_str);
    let command_names = command_names.filter(|name| name.bytes().all(|byte| byte.is_ascii_graphic()));
    let mut command_names =
        Vec::from_iter(command_names.map(|name| name.replace('|', " ").to_ascii_lowercase()));
    command_names.sort();
    editor.set_helper(Some(CommandCompleter(command_names)));
    Ok(editor)
}

/// The server's commands in lower case, such as `get` and `config set`.
struct CommandCompleter(Vec<String>);

impl Completer for CommandCompleter {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let prefix = line[..cursor].to_ascii_lowercase();
        let is_uppercase = !line[..cursor].contains(char::is_lowercase);
        let command_names = self
            .0
            .iter()
            .filter(|name| name.strip_prefix(&prefix).is_some_and(|suffix| !suffix.contains(' ')));
        Ok((
            0,
            command_names
                .map(|name| if is_uppercase { name.to_ascii_uppercase() } else { name.clone() })
                .collect(),
        ))
    }
}

impl rustyline::hint::Hinter for CommandCompleter {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for CommandCompleter {}
impl rustyline::validate::Validator for CommandCompleter {}
impl rustyline::Helper for CommandCompleter {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_with_passwords_are_detected() {
        for line in [
            "auth x",
            "AUTH \"unbalanced",
            "hello 3 AUTH me x",
            "CONFIG SET maxmemory 1 'RequirePass' x",
            "config set primaryauth x",
            "ACL SETUSER me >x",
            "ACL  STORE default x",
            "CONFIG SET search.api-key x",
            "MIGRATE h 1 k 0 5 AUTH2 me x",
            "SENTINEL SET orders auth-pass x",
            "SENTINEL CONFIG SET sentinel-pass x",
            "GET a\nAUTH x",
        ] {
            assert!(may_contain_secret(line), "{line}");
        }
        assert!(!may_contain_secret("GET author:7"));
    }
}
