//! Redis and Valkey installations, as references for compatibility tests.

use std::path::PathBuf;

use crate::ServerBuilder;

/// A program of Redis or Valkey is not installed.
#[derive(Debug, thiserror::Error)]
#[error("set {env_var_name} to a directory that contains {relative_path} (.ci/run installs one)")]
pub struct MissingToolError {
    env_var_name: String,
    relative_path: String,
}

/// A real Redis or Valkey, installed under `KVD_REDIS_PREFIX` or `KVD_VALKEY_PREFIX`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Redis,
    Valkey,
}

impl Peer {
    pub const ALL: [Self; 2] = [Self::Redis, Self::Valkey];

    pub fn name(self) -> &'static str {
        match self {
            Self::Redis => "redis",
            Self::Valkey => "valkey",
        }
    }

    /// Returns the path of `server`, `sentinel`, `cli`, `benchmark` or `check-rdb`.
    pub fn find_tool(self, tool_name: &str) -> Result<PathBuf, MissingToolError> {
        let env_var_name = format!("KVD_{}_PREFIX", self.name().to_uppercase());
        let relative_path = format!("bin/{}-{tool_name}", self.name());
        let path = std::env::var_os(&env_var_name).and_then(|prefix| std::path::absolute(prefix).ok());
        let path = path.map(|prefix| prefix.join(&relative_path)).filter(|path| path.is_file());
        path.ok_or(MissingToolError { env_var_name, relative_path })
    }

    /// Like [`Self::find_tool`], but panics if the tool is missing.
    pub fn get_tool_path(self, tool_name: &str) -> PathBuf {
        self.find_tool(tool_name).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Returns a builder for a server with `repl-diskless-sync-delay 0`.
    pub fn prepare_server(self) -> ServerBuilder {
        ServerBuilder::server(self.get_tool_path("server")).args(["--repl-diskless-sync-delay", "0"])
    }

    /// Returns a builder for a cluster node whose bus has no TLS.
    pub fn prepare_cluster_node(self) -> ServerBuilder {
        self.enable_cluster_mode(self.prepare_server())
    }

    /// [`ServerBuilder::cluster_node`] for a `builder` of this peer's server.
    pub fn enable_cluster_mode(self, builder: ServerBuilder) -> ServerBuilder {
        // Recent releases of Redis need this setting, and others reject it.
        const PROTECTION_SETTING: &str = "cluster-bus-port-protected-mode";
        let program = std::fs::read(self.get_tool_path("server")).expect("cannot read the server's program");
        let has_setting = memchr::memmem::find(&program, PROTECTION_SETTING.as_bytes()).is_some();
        let flags = has_setting.then(|| [format!("--{PROTECTION_SETTING}"), "no".into()]);
        builder.cluster_node().args(flags.into_iter().flatten())
    }

    pub fn prepare_sentinel(self, config: &str) -> ServerBuilder {
        ServerBuilder::new(self.get_tool_path("sentinel")).config("sentinel.conf", config)
    }
}
