//! The prompt, on a pseudo-terminal.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::*;

struct Terminal {
    process: Process,
    pty_master: File,
    /// The output that no `wait_for_output` has consumed yet.
    unread_output: Vec<u8>,
}

impl Terminal {
    fn open(mut command: Command) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        fcntl(&pty.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let clone_slave = || pty.slave.try_clone().unwrap();
        command.env("TERM", "xterm").stdin(clone_slave()).stdout(clone_slave()).stderr(clone_slave());
        Terminal {
            process: Process::spawn(&mut command),
            pty_master: pty.master.into(),
            unread_output: Vec::new(),
        }
    }

    #[track_caller]
    fn wait_for_output(&mut self, text: &str) {
        let offset = wait_for(&format!("the screen shows {text:?}"), || {
            let _ = self.pty_master.read_to_end(&mut self.unread_output);
            self.unread_output.windows(text.len()).position(|window| window == text.as_bytes())
        });
        self.unread_output.drain(..offset + text.len());
    }

    /// Sends `input` and Enter, and waits for `expected_reply` and then `prompt`.
    #[track_caller]
    fn send_line(&mut self, input: &str, expected_reply: &str, prompt: &str) {
        write!(self.pty_master, "{input}\r").unwrap();
        self.wait_for_output(expected_reply);
        self.wait_for_output(prompt);
    }
}

#[test]
fn prompt_supports_completion_history_and_reconnection() {
    let server = ServerBuilder::server(KVD).password("hush").start();
    let mut command = build_cli_command_for(&server, "-a hush");
    command.env("HOME", server.dir());
    let mut terminal = Terminal::open(command);
    terminal.wait_for_output(&format!("{}> ", server.address()));
    terminal.send_line("select 2", "OK", "[2]> ");
    terminal.send_line("incr n", "(integer) 1", "> ");
    terminal.send_line("\x1b[A", "(integer) 2", "> ");
    terminal.send_line("strl\t n", "(integer) 1", "> ");
    terminal.send_line("auth hush", "OK", "> ");
    terminal.send_line("help strlen", "summary", "[2]> ");

    server.connect().call("CLIENT KILL TYPE normal");
    terminal.send_line("get n", "\"2\"", "[2]> ");
    terminal.send_line("multi", "OK", "(TX)> ");
    server.connect().call("CLIENT KILL TYPE normal");
    terminal.send_line("incr n", "discarded the transaction", "not connected> ");

    terminal.send_line("subscribe news", "\"subscribe\"", "(integer) 1");
    terminal.process.signal(Signal::SIGINT);
    terminal.wait_for_output("[2]> ");
    terminal.send_line("get n", "\"2\"", "[2]> ");
    write!(terminal.pty_master, "\x04").unwrap();
    assert!(terminal.process.wait().success());

    let history = server.read_file(".kvd_history");
    assert!(history.contains("strlen n") && !history.contains("hush"), "{history}");
    assert_eq!(server.dir().join(".kvd_history").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
