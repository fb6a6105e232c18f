//! A process whose output is captured, and printed if the test fails.

use std::fs;
use std::process::{Command, Stdio};

use kvd_testkit::{Process, wait_until};
use tempfile::NamedTempFile;

pub struct Job {
    pub process: Process,
    output: NamedTempFile,
    description: String,
}

impl Job {
    pub(super) fn spawn(command: &mut Command, description: String) -> Self {
        let output = NamedTempFile::with_prefix("kvd-job-").unwrap();
        let open_output = || fs::File::options().append(true).open(&output).unwrap();
        let process =
            Process::spawn(command.stdin(Stdio::null()).stdout(open_output()).stderr(open_output()));
        Self { process, output, description }
    }

    /// Standard output and standard error so far.
    pub fn read_output(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.output).unwrap_or_default())
    }

    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        wait_until(&format!("the output contains {text:?}"), || {
            let exit_status = self.process.try_wait();
            let is_found = self.read_output().contains(text);
            assert!(is_found || exit_status.is_none(), "the process ended without printing {text:?}");
            is_found
        });
    }

    /// Asserts that the exit status is 0, and returns the output.
    #[track_caller]
    pub fn wait_for_success(mut self) -> String {
        let status = self.process.wait();
        assert!(status.success(), "{status} from {}", self.description);
        self.read_output()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.read_output();
            let tail = &output[output.ceil_char_boundary(output.len().saturating_sub(8 << 10))..];
            eprintln!("---- {}\n{tail}", self.description);
        }
    }
}
