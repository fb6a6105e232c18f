//! Ends a tool's child processes and removes their directory, even if the tool is killed.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::Error;

/// It leads the children's process group, and acts when its stdin closes. Dropping it cancels the cleanup.
pub struct CleanupProcess(Child);

impl CleanupProcess {
    pub fn start(directory: &Path) -> Result<Self, Error> {
        // SIGALRM terminates the children, but not the script. They must exit first, or they would write new
        // files.
        let script = r#"trap '' HUP ALRM; read -r line; kill -ALRM 0; sleep 1; rm -rf -- "$1"; kill -KILL 0"#;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script, "kvd-cleanup"]).arg(directory).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().map(Self).map_err(|cause| Error::File { path: "/bin/sh".into(), cause })
    }

    /// Returns the process group that the children must join.
    pub fn get_process_group(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
