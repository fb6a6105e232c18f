//! Typed access to the fields of `SENTINEL` and `INFO` replies.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use kvd_config::Endpoint;
use kvd_failover::ForeignReason;
use kvd_resp::Value;
use serde::{Serialize, Serializer};

/// Longer than the longest ping period plus a round trip.
pub(super) const RESPONSE_TIMEOUT_MS: u64 = 2000;

/// The value of a reply field that holds one of a set of codes. It keeps the text, so that a code from a
/// later release is still displayed.
#[derive(Clone, PartialEq)]
pub(crate) struct ReplyCode<T> {
    text: String,
    /// `None` if this release does not know the code.
    pub value: Option<T>,
}

impl<T> ReplyCode<T> {
    pub fn new(text: &str, value: Option<T>) -> Self {
        Self { text: text.into(), value }
    }
}

impl<T: Display> ReplyCode<T> {
    /// Selects the one of `candidates` that displays as `text`.
    pub fn from_candidates(text: &str, candidates: impl IntoIterator<Item = T>) -> Self {
        Self::new(text, candidates.into_iter().find(|candidate| candidate.to_string() == text))
    }
}

impl<T: std::str::FromStr> ReplyCode<T> {
    pub fn parse(text: &str) -> Self {
        Self::new(text, text.parse().ok())
    }
}

impl<T> Default for ReplyCode<T> {
    fn default() -> Self {
        Self::new("", None)
    }
}

impl<T: PartialEq> PartialEq<T> for ReplyCode<T> {
    fn eq(&self, other: &T) -> bool {
        self.value.as_ref() == Some(other)
    }
}

impl<T> Display for ReplyCode<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<T> Serialize for ReplyCode<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

/// The fields of a node in a `SENTINEL` reply, or of an `INFO` reply. An absent field reads as empty.
#[derive(Clone, Default)]
pub(crate) struct ReplyFields(BTreeMap<String, String>);

impl ReplyFields {
    pub fn from_reply(reply: &Value) -> Self {
        let pairs = reply.as_list().unwrap_or_default().as_chunks().0.iter();
        Self(
            pairs.filter_map(|[name, value]| Some((name.as_str()?.into(), value.as_str()?.into()))).collect(),
        )
    }

    pub fn from_pairs<'a>(items: impl Iterator<Item = &'a str>, separator: char) -> Self {
        Self(
            items
                .filter_map(|item| item.split_once(separator))
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        )
    }

    pub fn from_info(reply: &Value) -> Self {
        Self::from_pairs(String::from_utf8_lossy(reply.as_bytes().unwrap_or_default()).lines(), ':')
    }

    /// Reverses [`Self::from_info`].
    pub fn to_info_text(&self) -> String {
        self.0.iter().map(|(name, value)| format!("{name}:{value}\n")).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether this `INFO` reply is from kvd or kvsentinel.
    pub fn is_kvd(&self) -> bool {
        self.get("kvd_version").is_some()
    }

    /// The major and minor version of `product`, such as `redis`, in an `INFO` reply.
    pub fn find_release(&self, product: &str) -> Option<(u32, u32)> {
        kvd_engine::parse_release(self.get(&format!("{product}_version"))?.as_bytes())
    }

    pub fn get_text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    pub fn get_number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }

    /// Yields each database in an `INFO` reply, with its number of keys. Those include expired keys that are not
    /// deleted yet.
    pub fn iter_key_counts(&self) -> impl Iterator<Item = (usize, u64)> {
        self.0.iter().filter_map(|(name, value)| {
            Some((
                name.strip_prefix("db")?.parse().ok()?,
                Self::from_pairs(value.split(','), '=').get_number("keys")?,
            ))
        })
    }

    pub fn count_keys(&self) -> u64 {
        self.iter_key_counts().map(|(_, key_count)| key_count).sum()
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.get_text("flags").split(',').any(|candidate| candidate == flag)
    }

    pub fn get_endpoint(&self, host: &str, port: &str) -> Endpoint {
        Endpoint { host: self.get_text(host).into(), port: self.get_text(port).parse().unwrap_or(0) }
    }

    pub fn get_address(&self) -> Endpoint {
        self.get_endpoint("ip", "port")
    }

    pub fn is_reachable(&self) -> bool {
        // A node that rejects the credentials is flagged as disconnected, and a halted replica as down.
        let is_connected = !self.has_flag("disconnected") || self.get("login-refused").is_some();
        self.get_text("responsive") == "1" && !self.is_foreign() || !self.has_flag("s_down") && is_connected
    }

    /// Whether a ping to this server has been pending for `RESPONSE_TIMEOUT_MS`, even if it is not yet
    /// flagged as down.
    pub fn is_unresponsive(&self) -> bool {
        let is_pending = self.get_number("last-ping-sent") > Some(0) || self.get_text("responsive") == "0";
        is_pending && self.get_number("last-ok-ping-reply") >= Some(RESPONSE_TIMEOUT_MS)
    }

    pub fn is_usable(&self) -> bool {
        self.is_reachable() && self.get("login-refused").is_none()
    }

    /// Whether this is a foreign server that replies. It is flagged as down so that clients avoid it.
    pub fn is_foreign(&self) -> bool {
        ForeignReason::find_in(self.get_text("trouble")).is_some() && self.get("link-error").is_none()
    }

    /// One sentinel may know a server by its name, and another by its IP address.
    pub fn is_same_server(&self, other: &ReplyFields) -> bool {
        self.get_address() == other.get_address()
            || self.get("runid").is_some_and(|id| id == other.get_text("runid"))
    }

    /// Parses the `slaveN` lines of an `INFO` reply.
    pub fn iter_attached_replicas(&self) -> impl Iterator<Item = ReplyFields> {
        (0..)
            .map_while(|index| self.get(&format!("slave{index}")))
            .map(|line| Self::from_pairs(line.split(','), '='))
    }

    /// Returns the product and version in an `INFO` reply.
    pub fn find_version(&self) -> Option<String> {
        ["kvd", "valkey", "redis"]
            .iter()
            .find_map(|product| Some(format!("{product} {}", self.get(&format!("{product}_version"))?)))
    }
}
