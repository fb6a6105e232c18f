//! Replays an AOF that has modules' commands. Modules may use timers, threads and events, so that needs a server.
//!
//! A server with `appendonly no` loads a single-file AOF, and replaces it by a snapshot before it reports readiness.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use kvd_resp::{encode_request, quote, split_args};
use kvd_storage::aof::{CommandBatch, Visitor, VisitorError};
use kvd_storage::rdb::RdbError;

use super::RestoreError;
use super::prefix::read_prefix;
use super::scan::read_creation_time;
use super::source::Generation;
use super::timeline::Location;
use crate::Error;
use crate::check::to_file_error;
use crate::cleanup_process::CleanupProcess;
use crate::replay::DEFAULT_DATABASE_COUNT;

const READY_MESSAGE: &str = "ready to accept connections";

/// Concatenates what it visits.
struct SingleFileWriter {
    file: BufWriter<File>,
    /// The first error.
    result: io::Result<()>,
    /// Each file starts in database 0. Nothing may precede an RDB, so the SELECT is deferred.
    needs_select: bool,
}

impl SingleFileWriter {
    fn append(&mut self, bytes: &[u8]) {
        if self.result.is_ok() {
            self.result = self.file.write_all(bytes);
        }
    }
}

/// Copies the bytes that are consumed from `source`.
struct CopyingReader<'a> {
    source: &'a mut dyn BufRead,
    writer: &'a mut SingleFileWriter,
}

impl Read for CopyingReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.source.read(out).inspect(|&len| self.writer.append(&out[..len]))
    }
}

impl BufRead for CopyingReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.source.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        // These bytes are buffered, so this does not read.
        if len > 0
            && let Ok(bytes) = self.source.fill_buf()
        {
            self.writer.append(&bytes[..len]);
        }
        self.source.consume(len);
    }
}

impl Visitor for SingleFileWriter {
    fn begin_file(&mut self, _: &Path) {
        self.needs_select = true;
    }

    fn visit_snapshot(&mut self, source: &mut dyn BufRead) -> Result<(), RdbError> {
        read_creation_time(&mut CopyingReader { source, writer: self }, true).map(drop)
    }

    fn visit_commands(&mut self, batch: CommandBatch) -> Result<(), VisitorError> {
        if std::mem::take(&mut self.needs_select) {
            let mut select = Vec::new();
            encode_request(&mut select, ["SELECT", "0"]);
            self.append(&select);
        }
        Ok(self.append(batch.bytes))
    }
}

fn quote_path(path: &Path) -> io::Result<String> {
    Ok(quote(std::path::absolute(path)?.as_os_str().as_encoded_bytes()))
}

fn format_module_directive(line: &str) -> Result<String, Error> {
    let words = split_args(line.as_bytes()).unwrap_or_default();
    let Some((path, args)) = words.split_first() else {
        return Err(RestoreError::InvalidModuleLine(line.into()).into());
    };
    let path = quote_path(Path::new(&*String::from_utf8_lossy(path)))?;
    Ok(format!("loadmodule {path} {}\n", Vec::from_iter(args.iter().map(|arg| quote(arg))).join(" ")))
}

/// Runs a server until it is ready.
fn run_server(config_path: &Path, socket_directory: &Path) -> Result<(), Error> {
    let cleanup_process = CleanupProcess::start(socket_directory)?;
    let program = std::env::current_exe()?.with_file_name("kvd");
    let (log_reader, log_writer) = io::pipe()?;
    let mut server = Command::new(&program)
        .arg(config_path)
        .process_group(cleanup_process.get_process_group())
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(log_writer.try_clone()?)
        .stderr(log_writer)
        .spawn()
        .map_err(to_file_error(&program))?;
    let mut last_line = String::new();
    let is_ready = BufReader::new(log_reader).split(b'\n').map_while(Result::ok).any(|line| {
        last_line = String::from_utf8_lossy(&line).into_owned();
        last_line.ends_with(READY_MESSAGE)
    });
    let _ = server.kill();
    server.wait()?;
    if is_ready { Ok(()) } else { Err(RestoreError::ModuleServer(last_line).into()) }
}

/// Replays `generation` up to `end` in the empty `directory`, and returns the path of the resulting snapshot.
pub fn replay_with_modules(
    generation: &Generation,
    end: Location,
    module_lines: &[String],
    directory: &Path,
) -> Result<PathBuf, Error> {
    // The path of a socket has a length limit, which `directory` may exceed.
    let socket_directory = tempfile::tempdir()?;
    let mut config = format!(
        "dir {}\nport 0\nunixsocket {}\nunixsocketperm 700\nappendonly no\nsave \"\"\ndatabases {DEFAULT_DATABASE_COUNT}\n",
        quote_path(directory)?,
        quote_path(&socket_directory.path().join("kvd.sock"))?
    );
    for line in module_lines {
        config += &format_module_directive(line)?;
    }
    let config_path = directory.join("kvd.conf");
    fs::write(&config_path, config).map_err(to_file_error(&config_path))?;

    let aof_path = directory.join("appendonly.aof");
    let file = BufWriter::new(File::create(&aof_path).map_err(to_file_error(&aof_path))?);
    let mut writer = SingleFileWriter { file, result: Ok(()), needs_select: false };
    read_prefix(generation, end, &mut writer)?;
    writer.result.and_then(|()| writer.file.flush()).map_err(to_file_error(&aof_path))?;
    run_server(&config_path, socket_directory.path())?;
    Ok(directory.join("dump.rdb"))
}
