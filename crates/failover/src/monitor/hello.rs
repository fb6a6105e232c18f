//! The message with which sentinels discover each other and announce masters.

use std::fmt;

use super::context::Context;
use crate::{Endpoint, Epoch, SentinelId};

/// The pub/sub channel for hellos, on servers and on sentinels.
pub const HELLO_CHANNEL: &str = "__sentinel__:hello";

/// A hello. `Display` writes Redis Sentinel's format.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hello {
    /// The address that the sending sentinel announces.
    pub sender: Endpoint,
    /// The other fields.
    pub payload: HelloPayload,
}

/// The part of a [`Hello`] that does not depend on the connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HelloPayload {
    /// The sender's id.
    pub id: SentinelId,
    /// The highest epoch that the sender has seen.
    pub current_epoch: Epoch,
    /// The name of the group.
    pub group: String,
    /// The address of the group's master.
    pub master: Endpoint,
    /// The epoch in which that master was promoted.
    pub config_epoch: Epoch,
}

impl HelloPayload {
    pub(super) fn new(cx: &Context, group: &str, master: &Endpoint, config_epoch: Epoch) -> Self {
        let master = cx.dns_cache.get_announced_address(master);
        HelloPayload {
            id: cx.id,
            current_epoch: cx.current_epoch,
            group: group.to_owned(),
            master,
            config_epoch,
        }
    }
}

impl Hello {
    /// Parses a pub/sub message. Returns `None` if it is malformed.
    pub fn parse(text: &str) -> Option<Hello> {
        let fields: Vec<&str> = text.splitn(9, ',').collect();
        let [host, port, id, current_epoch, group, master_host, master_port, config_epoch] = fields[..]
        else {
            return None;
        };
        // Epochs also travel as RESP integers, which are signed.
        let parse_epoch = |text: &str| Epoch::try_from(text.parse::<i64>().ok()?).ok();
        let payload = HelloPayload {
            id: SentinelId::parse(id)?,
            current_epoch: parse_epoch(current_epoch)?,
            group: group.to_owned(),
            master: Endpoint::parse(master_host, master_port)?,
            config_epoch: parse_epoch(config_epoch)?,
        };
        Some(Hello { sender: Endpoint::parse(host, port)?, payload })
    }
}

impl fmt::Display for Hello {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let HelloPayload { id, current_epoch, group, master, config_epoch } = &self.payload;
        write!(f, "{},{},{id},{current_epoch},", self.sender.host, self.sender.port)?;
        write!(f, "{group},{},{},{config_epoch}", master.host, master.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELLO: &str = "127.0.0.1,26379,510f3d3c72514dd281e45d644c778daa7c489053,7,orders,::1,6379,5";

    #[test]
    fn hello_round_trips_through_its_wire_format() {
        let hello = Hello::parse(HELLO).unwrap();
        assert_eq!((hello.payload.current_epoch, hello.payload.config_epoch), (7, 5));
        assert_eq!(hello.payload.master, Endpoint::new("::1", 6379));
        assert_eq!(hello.to_string(), HELLO);
    }

    #[test]
    fn malformed_hellos_are_rejected() {
        let replacements =
            [(",5", ""), (",5", ",5,"), (",7,", ",-7,"), ("26379", "0"), ("::1", "a\nb"), ("510f", "5 0f")];
        for (valid, invalid) in replacements {
            assert_eq!(Hello::parse(&HELLO.replace(valid, invalid)), None, "{invalid:?}");
        }
    }
}
