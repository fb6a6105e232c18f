//! `kvsentinel restore-keys`.

use kvd_config::Endpoint;

use super::survey::SentinelClient;
use super::{Output, SentinelOptions};
use crate::Error;
use crate::connect::parse_endpoint;
use crate::restore::keys::{self, Destination, KeyOptions};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    keys: KeyOptions,
    /// The group's name. Optional if the sentinels monitor only one group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Restore the keys to this server, which needs no sentinel
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint, conflicts_with = "group")]
    server: Option<Endpoint>,
    #[command(flatten)]
    pub(super) sentinel_options: SentinelOptions,
}

pub async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let destination = match &options.server {
        Some(address) => Destination::Server(&sentinels.connector, address),
        None => Destination::Group(sentinels, options.group.as_deref()),
    };
    keys::run(destination, &options.keys, output).await
}
