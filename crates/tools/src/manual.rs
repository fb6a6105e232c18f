//! Man pages and shell completions, generated from a program's clap definition.

use std::io::Write;
use std::path::PathBuf;

use crate::Error;

/// The `completions` and `man` subcommands.
#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Print a script that completes this program's arguments in a shell
    Completions { shell: clap_complete::Shell },
    /// Write man pages for this program and each of its commands
    Man {
        /// The output directory, which is created if it does not exist
        #[arg(value_name = "DIRECTORY")]
        output_directory: PathBuf,
    },
}

/// Generates the completion script or the man pages of `program`.
pub fn run(subcommand: Subcommand, mut program: clap::Command) -> Result<(), Error> {
    match subcommand {
        Subcommand::Completions { shell } => {
            // The generator panics if a write fails.
            let name = program.get_name().to_owned();
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program, name, &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Subcommand::Man { output_directory } => std::fs::create_dir_all(&output_directory)
            .and_then(|()| clap_mangen::generate_to(program, &output_directory))
            .map_err(|cause| Error::File { path: output_directory, cause }),
    }
}
