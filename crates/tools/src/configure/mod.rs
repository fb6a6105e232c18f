//! `config` and `user`: show and change the settings and users of every node of a group or a cluster.
//!
//! `nodes` connects to all of them. A change is checked on each, and becomes a list of steps, which `steps`
//! applies to all nodes or to none, and then stores.

mod acl_roles;
mod comparison;
mod error;
mod logins;
mod nodes;
mod settings;
mod steps;
mod users;

use std::path::{Path, PathBuf};

use kvd_config::Endpoint;

pub use self::error::ConfigureError;
use self::nodes::NodeSelection;
pub(crate) use self::nodes::NodeSource;
use crate::Error;
use crate::admin::Output;
use crate::connect::parse_endpoint;

pub(crate) const HELP: &str = "\
A change is checked first, applied to all nodes or to none, and stored. It can be repeated safely.

Exit codes: 0 done, 1 refused (for diff: the nodes differ), 2 no such group, 3 no node replies, 4 some nodes
are down and have missed it, 64 invalid arguments.";

#[derive(clap::Args, Clone, Copy, Default)]
pub struct ChangeOptions {
    /// Check the change, and apply nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not store the change, so that a restart undoes it
    #[arg(long)]
    temporary: bool,
    /// Proceed even if a server would refuse its load, a node would be locked out, or a value seems wrong
    #[arg(long)]
    force: bool,
}

/// The subcommands of `config`.
#[derive(clap::Subcommand)]
pub enum ConfigAction {
    /// Show the settings that match a glob pattern, on every node
    Get {
        #[arg(default_value = "*")]
        patterns: Vec<String>,
    },
    /// Change settings on every node
    Set {
        /// Names and values, as for CONFIG SET
        #[arg(value_name = "NAME VALUE", allow_negative_numbers = true)]
        pairs: Vec<String>,
        /// Read a value from the first line of a file, or of standard input for -. Secrets require it
        #[arg(long, value_name = "NAME=FILE")]
        from_file: Vec<String>,
        /// Change only this node
        #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint)]
        only: Option<Endpoint>,
        #[command(flatten)]
        change: ChangeOptions,
    },
    /// List the settings, users and roles in which the nodes differ
    Diff,
    /// Give all nodes the settings, users and roles that most of them have
    Sync {
        /// Copy from this server or sentinel instead
        #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint)]
        from: Option<Endpoint>,
        #[command(flatten)]
        change: ChangeOptions,
    },
}

#[derive(clap::Args)]
pub struct UserOptions {
    /// The name of the user
    #[arg(value_parser = users::parse_user_name)]
    name: String,
    /// The nodes that have the user
    #[arg(long, value_enum, default_value_t)]
    on: NodeSelection,
    #[command(flatten)]
    change: ChangeOptions,
}

/// The subcommands of `user`.
#[derive(clap::Subcommand)]
pub enum UserAction {
    /// List the users and roles, without passwords
    List {
        #[arg(long, value_enum, default_value_t)]
        on: NodeSelection,
    },
    /// Create a user, or replace its permissions
    Set {
        #[command(flatten)]
        target: UserOptions,
        /// All of its ACL rules, in one argument and without passwords
        #[arg(allow_hyphen_values = true)]
        rules: Option<String>,
        /// Read the rules from a file. They may include passwords
        #[arg(long, value_name = "FILE", conflicts_with = "rules")]
        rules_file: Option<PathBuf>,
        /// Replace its passwords with the lines of this file
        #[arg(long, value_name = "FILE")]
        new_password_file: Option<PathBuf>,
    },
    /// Delete a user, which closes its connections
    Delete(UserOptions),
    /// Add a password, and make the nodes use it. The old one stays valid until --retire
    Rotate {
        #[command(flatten)]
        target: UserOptions,
        /// A file whose first line is the new password, or - for standard input
        #[arg(long, value_name = "FILE")]
        new_password_file: PathBuf,
        /// Also remove all other passwords
        #[arg(long)]
        retire: bool,
    },
}

impl ConfigAction {
    pub(crate) async fn run(&self, node_source: NodeSource<'_>, output: Output) -> Result<u8, Error> {
        match self {
            Self::Get { patterns } => comparison::print_settings(node_source, patterns, output).await,
            Self::Set { pairs, from_file, only, change } => {
                let assignments = settings::parse_assignments(pairs, from_file, only.is_some())?;
                settings::set_settings(node_source, &assignments, only.as_ref(), *change, output).await
            }
            Self::Diff => comparison::print_differences(node_source, output).await,
            Self::Sync { from, change } => {
                comparison::sync_nodes(node_source, from.as_ref(), *change, output).await
            }
        }
    }
}

impl UserAction {
    pub(crate) async fn run(&self, node_source: NodeSource<'_>, output: Output) -> Result<u8, Error> {
        match self {
            Self::List { on } => comparison::print_users(node_source, *on, output).await,
            Self::Set { target, rules, rules_file, new_password_file } => {
                let request = users::UserRequest::read(
                    target,
                    rules.as_deref(),
                    rules_file.as_deref(),
                    new_password_file.as_deref(),
                )?;
                users::set_user(node_source, target, Some(&request), output).await
            }
            Self::Delete(target) => users::set_user(node_source, target, None, output).await,
            Self::Rotate { target, new_password_file, retire } => {
                let password = users::read_passwords(new_password_file, target)?.remove(0);
                users::rotate_password(node_source, target, &password, *retire, output).await
            }
        }
    }
}

/// Returns the lines of a file, or of standard input for `-`, that are not blank. There is at least one.
fn read_lines(path: &Path) -> Result<Vec<String>, Error> {
    let to_error = |cause| Error::File { path: path.into(), cause };
    let text =
        if path == "-" { std::io::read_to_string(std::io::stdin()) } else { std::fs::read_to_string(path) };
    let text = text.map_err(to_error)?;
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
    Some(Vec::from_iter(lines.map(String::from)))
        .filter(|lines| !lines.is_empty())
        .ok_or_else(|| to_error(std::io::Error::other("the file is empty")))
}
