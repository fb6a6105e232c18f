//! The connection arguments of all tools, and the authenticated sessions that are opened with them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::{AddressError, Endpoint};
use kvd_net::{Dialer, TlsOptions};
use kvd_resp::Value;

use crate::session::{Address, DEFAULT_TIMEOUT, Session};
use crate::{Error, InputError, NodeError};

/// Keeps a query of a large cluster below the usual limit on open files.
pub(crate) const MAX_CONCURRENT_SESSIONS: usize = 128;

// The flags for authentication, TLS and timeouts. A doc comment here would appear in --help.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionOptions {
    /// The ACL user
    #[arg(long, value_name = "NAME", env = "KVD_USER")]
    user: Option<String>,
    /// The password. Other local users can see arguments, so prefer the variable or a file
    #[arg(short = 'a', long, alias = "pass", env = "KVD_PASSWORD", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    password: Option<String>,
    /// A file whose first line is the password; it overrides --password
    #[arg(long, value_name = "FILE", env = "KVD_PASSWORD_FILE")]
    password_file: Option<PathBuf>,
    /// The user for sentinels, if it differs from the servers'
    #[arg(long, value_name = "NAME", env = "KVSENTINEL_USER")]
    sentinel_user: Option<String>,
    /// The sentinels' password, if it differs from the servers'
    #[arg(long, value_name = "PASSWORD", env = "KVSENTINEL_PASSWORD", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    sentinel_password: Option<String>,
    /// A file whose first line is the sentinels' password; it overrides --sentinel-password
    #[arg(long, value_name = "FILE", env = "KVSENTINEL_PASSWORD_FILE")]
    sentinel_password_file: Option<PathBuf>,
    /// How long to wait for a connection or a reply [default: 3]
    #[arg(short = 't', long, value_name = "SECONDS", value_parser = parse_timeout)]
    pub(crate) timeout: Option<Duration>,
    /// Print JSON
    #[arg(long, help_heading = "Output")]
    pub(crate) json: bool,
    #[command(flatten)]
    tls: TlsOptions,
}

pub(crate) fn parse_endpoint(text: &str) -> Result<Endpoint, AddressError> {
    text.trim().parse()
}

/// An invalid duration in a flag. clap adds the flag's name and value to the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DurationError {
    #[error("expected seconds, such as 5 or 0.25")]
    Syntax,
    #[error("the timeout must be above 0")]
    ZeroTimeout,
}

pub(crate) fn parse_seconds(text: &str) -> Result<Duration, DurationError> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or(DurationError::Syntax)
}

pub(crate) fn parse_timeout(text: &str) -> Result<Duration, DurationError> {
    Some(parse_seconds(text)?).filter(|duration| !duration.is_zero()).ok_or(DurationError::ZeroTimeout)
}

/// If `password` is empty, no AUTH is sent.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub user: Vec<u8>,
    pub password: Vec<u8>,
}

impl Credentials {
    pub fn read(
        user: &Option<String>,
        password: &Option<String>,
        file: &Option<PathBuf>,
    ) -> Result<Self, Error> {
        let mut password = password.clone().unwrap_or_default();
        if let Some(path) = file {
            let to_error = |cause| Error::File { path: path.clone(), cause };
            let text = std::fs::read_to_string(path).map_err(to_error)?;
            let line = text.trim_start_matches('\u{feff}').lines().next().filter(|line| !line.is_empty());
            password = line
                .ok_or_else(|| {
                    to_error(std::io::Error::other("the first line of the password file is empty"))
                })?
                .into();
        }
        Ok(Credentials { user: user.clone().unwrap_or_default().into(), password: password.into() })
    }
}

impl ConnectionOptions {
    /// Reads the files that the arguments name.
    pub(crate) fn build_connector(&self) -> Result<Connector, Error> {
        let sentinel_user = self.sentinel_user.clone().or(self.user.clone());
        Ok(Connector {
            dialer: self.tls.create_dialer()?,
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            credentials: Credentials::read(&self.user, &self.password, &self.password_file)?,
            sentinel_credentials: Credentials::read(
                &sentinel_user,
                &self.sentinel_password,
                &self.sentinel_password_file,
            )?,
        })
    }
}

/// Opens authenticated sessions.
#[derive(Clone)]
pub(crate) struct Connector {
    dialer: Dialer,
    timeout: Duration,
    pub credentials: Credentials,
    sentinel_credentials: Credentials,
}

/// Plain TCP without authentication.
impl Default for Connector {
    fn default() -> Self {
        Self {
            dialer: Dialer::default(),
            timeout: DEFAULT_TIMEOUT,
            credentials: Credentials::default(),
            sentinel_credentials: Credentials::default(),
        }
    }
}

impl Connector {
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    pub fn with_min_timeout(&self, timeout: Duration) -> Self {
        self.with_timeout(self.timeout.max(timeout))
    }

    /// Returns a connector that ignores the TLS flags unless `uses_tls_flags` is true.
    pub fn with_tls_if(&self, uses_tls_flags: bool) -> Self {
        Self { dialer: if uses_tls_flags { self.dialer.clone() } else { Dialer::default() }, ..self.clone() }
    }

    /// Sends `args` to the servers at `addresses` concurrently, and returns the replies in the same order.
    pub async fn call_servers(
        &self,
        addresses: impl IntoIterator<Item = &Endpoint>,
        args: &[impl AsRef<[u8]>],
    ) -> Vec<Result<Value, Error>> {
        let args = Arc::new(Vec::from_iter(args.iter().map(|arg| arg.as_ref().to_vec())));
        let mut replies = BTreeMap::new();
        for (chunk_index, addresses) in Vec::from_iter(addresses).chunks(MAX_CONCURRENT_SESSIONS).enumerate()
        {
            let mut calls = tokio::task::JoinSet::new();
            for (index, &address) in addresses.iter().enumerate() {
                let (connector, address, args) = (self.clone(), address.clone(), args.clone());
                let call = async move { connector.connect_to_server(&address).await?.call(&args).await };
                calls.spawn(async move { ((chunk_index, index), call.await) });
            }
            replies.extend(calls.join_all().await);
        }
        replies.into_values().collect()
    }

    pub async fn connect_to_server(&self, address: impl Into<Address>) -> Result<Session, Error> {
        if !self.credentials.user.is_empty() && self.credentials.password.is_empty() {
            // Without AUTH, the session would run as the default user.
            return Err(InputError::UserWithoutPassword.into());
        }
        let mut session = Session::dial(&self.dialer, address.into(), self.timeout).await?;
        session.authenticate(&self.credentials).await?;
        Ok(session)
    }

    /// If no sentinel password is set and the sentinel rejects PING, authenticates with the servers'
    /// password.
    pub async fn connect_to_sentinel(&self, endpoint: &Endpoint) -> Result<Session, Error> {
        let mut session = Session::dial(&self.dialer, endpoint.into(), self.timeout).await?;
        if !self.sentinel_credentials.password.is_empty() {
            session.authenticate(&self.sentinel_credentials).await?;
        } else if !self.credentials.password.is_empty()
            && matches!(session.try_call(&["PING"]).await?, Value::Error(_))
        {
            session
                .authenticate(&Credentials {
                    user: self.sentinel_credentials.user.clone(),
                    ..self.credentials.clone()
                })
                .await?;
        }
        Ok(session)
    }

    /// Queries all `sentinels` concurrently, and returns the first server that confirms that it is the
    /// master. If `group` is `None`, they must monitor exactly one group.
    pub async fn connect_to_master(
        &self,
        sentinels: &[Endpoint],
        group: Option<&str>,
    ) -> Result<Session, Error> {
        let mut attempts = tokio::task::JoinSet::new();
        for sentinel in sentinels {
            let connector = self.clone();
            let sentinel = sentinel.clone();
            let group = group.map(str::to_owned);
            attempts.spawn(async move { connector.connect_via_sentinel(&sentinel, group).await });
        }
        let mut errors = Vec::new();
        while let Some(attempt) = attempts.join_next().await {
            match attempt.map_err(std::io::Error::other)? {
                Ok(master) => return Ok(master),
                Err(error) => errors.push(error),
            }
        }
        Err(Error::MasterDiscovery(errors))
    }

    async fn connect_via_sentinel(
        &self,
        sentinel: &Endpoint,
        group: Option<String>,
    ) -> Result<Session, Error> {
        let mut sentinel = self.connect_to_sentinel(sentinel).await?;
        let group = match group {
            Some(group) => group,
            None => sentinel.query_only_group().await?,
        };
        let mut master = self.connect_to_server(&sentinel.query_master_address(&group).await?).await?;
        // HELLO returns the role to any user, whereas an ACL may deny ROLE.
        match master.call(&["HELLO"]).await?.get_field("role").and_then(Value::as_str) {
            Some("master") => Ok(master),
            _ => Err(master.build_error(NodeError::NotMaster)),
        }
    }
}
