//! The programs in `tests/clients`, which write through an unmodified client library.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Command;

use tempfile::NamedTempFile;

use crate::{Client, Process, REPOSITORY, Value};

#[derive(Clone, Copy, Debug)]
pub enum ClientLibrary {
    RedisPy,
    Ioredis,
    NodeRedis,
}

impl ClientLibrary {
    pub fn name(self) -> &'static str {
        match self {
            Self::RedisPy => "redis-py",
            Self::Ioredis => "ioredis",
            Self::NodeRedis => "node-redis",
        }
    }

    /// Returns the command for this library's version of `program`. `KVD_PYTHON` is the interpreter that has
    /// redis-py.
    pub fn build_command(self, program: &str) -> Command {
        let (interpreter, extension, library_argument) = match self {
            Self::RedisPy => (std::env::var("KVD_PYTHON").unwrap_or("python3".into()), "py", None),
            Self::Ioredis | Self::NodeRedis => ("node".into(), "js", Some(self.name())),
        };
        let mut command = Command::new(interpreter);
        command.arg(format!("{REPOSITORY}/tests/clients/{program}.{extension}")).args(library_argument);
        command
    }
}

#[derive(Debug)]
pub struct WriterOptions<'a> {
    pub group_name: &'a str,
    /// The password of both the servers and the sentinels.
    pub password: &'a str,
    pub sentinels: &'a [SocketAddr],
    /// The set to which the writer adds 0, 1, 2 and so on.
    pub key: &'a str,
    /// Code that defines the client `master`. Without it, the library has its default settings.
    pub setup_code: Option<&'a str>,
}

/// A process that sends one `SADD` at a time. It sleeps 5 ms after each reply or error, and repeats a write
/// that has failed.
#[derive(Debug)]
pub struct Writer {
    process: Process,
    key: String,
    output: NamedTempFile,
    errors: NamedTempFile,
}

impl Writer {
    pub fn spawn(library: ClientLibrary, options: &WriterOptions) -> Self {
        let [output, errors] = [(); 2].map(|()| NamedTempFile::with_prefix("kvd-writer-").unwrap());
        let mut command = library.build_command("write");
        command.args([options.group_name, options.password, options.key]);
        command.args(options.sentinels.iter().map(SocketAddr::to_string));
        command.env("KVD_CLIENT_SETUP", options.setup_code.unwrap_or_default());
        command.stdout(File::create(&output).unwrap()).stderr(File::create(&errors).unwrap());
        Self { process: Process::spawn(&mut command), key: options.key.into(), output, errors }
    }

    /// Returns the time of each acknowledgement, in milliseconds on the writer's monotonic clock. The index is
    /// the number that was written.
    #[track_caller]
    pub fn read_ack_times(&mut self) -> Vec<f64> {
        assert_eq!(self.process.try_wait(), None, "the writer of {} has exited", self.key);
        let output = fs::read_to_string(&self.output).unwrap();
        let complete_lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        complete_lines.map(|line| line.parse().expect("each line is a time")).collect()
    }

    /// Counts the acknowledged writes that `master` lacks.
    #[track_caller]
    pub fn count_lost_writes(&mut self, master: &mut Client) -> usize {
        let ack_count = self.read_ack_times().len() as i64;
        let reply = master.call_args(&["SMEMBERS", &self.key]);
        let members = reply.as_list().unwrap_or_else(|| panic!("SMEMBERS {} returned {reply:?}", self.key));
        let numbers = BTreeSet::from_iter(members.iter().filter_map(Value::as_i64));
        (0..ack_count).filter(|number| !numbers.contains(number)).count()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let errors = fs::read_to_string(&self.errors).unwrap_or_default();
            let tail = &errors[errors.ceil_char_boundary(errors.len().saturating_sub(4 << 10))..];
            eprintln!("---- the writer of {}\n{tail}", self.key);
        }
    }
}
