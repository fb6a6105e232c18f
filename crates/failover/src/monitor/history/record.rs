//! One entry of `SENTINEL HISTORY`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Endpoint, Epoch, Event, NodeEvent, SentinelId};

/// One failover or attempt, as this sentinel observed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct FailoverRecord {
    /// The epoch of this sentinel's last vote in it, or 0.
    pub epoch: Epoch,
    /// Why it started.
    pub cause: FailoverCause,
    /// The master before it, if that is known.
    pub old_master: Option<Endpoint>,
    /// The master after it, if it has succeeded.
    pub new_master: Option<Endpoint>,
    /// The sentinel that was elected or voted for, or else the one that announced the new master.
    pub leader: Option<SentinelId>,
    /// How it ended.
    pub outcome: FailoverOutcome,
    /// Its events, oldest first.
    pub steps: Vec<FailoverStep>,
    /// How long the master had been failing before the first step.
    #[serde(skip_serializing_if = "is_zero")]
    pub detection_ms: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl FailoverRecord {
    /// Returns the step at which the new master took over.
    pub fn find_switch_step(&self) -> Option<&FailoverStep> {
        self.find_step(Event::SWITCH_MASTER).or_else(|| self.find_step(NodeEvent::Promoted.name()))
    }

    pub(super) fn find_step(&self, event_name: &str) -> Option<&FailoverStep> {
        self.steps.iter().find(|step| step.event == event_name)
    }
}

/// One event of a failover.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FailoverStep {
    /// When it was published.
    #[serde(rename = "at")]
    pub unix_time_ms: u64,
    /// The name of the event.
    pub event: String,
    /// The event's subject, unless that is the master, and its comment.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

/// A text that is no [`FailoverCause`] or [`FailoverOutcome`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a known cause or outcome of a failover")]
pub struct ParseHistoryError(String);

/// Why a failover started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum FailoverCause {
    /// This sentinel found the master down.
    #[default]
    MasterDown,
    /// An operator sent `SENTINEL FAILOVER`.
    Planned,
    /// An operator sent `SENTINEL FAILOVER` with `FORCE`.
    Forced,
    /// Another sentinel started it, while this one did not find the master down.
    BegunElsewhere,
}

impl fmt::Display for FailoverCause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::MasterDown => "master-down",
            Self::Planned => "planned",
            Self::Forced => "forced",
            Self::BegunElsewhere => "begun-elsewhere",
        })
    }
}

impl FromStr for FailoverCause {
    type Err = ParseHistoryError;

    fn from_str(text: &str) -> Result<Self, ParseHistoryError> {
        find_by_text([Self::MasterDown, Self::Planned, Self::Forced, Self::BegunElsewhere], text)
    }
}

/// How a failover ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum FailoverOutcome {
    /// It has not ended yet.
    #[default]
    InProgress,
    /// The group has a new master.
    Switched,
    /// This sentinel voted, and observed nothing more.
    Voted,
    /// The master recovered.
    MasterBack,
    /// This sentinel restarted, or another failover started.
    Interrupted,
    /// The last attempt was aborted. The text is for operators.
    Aborted(String),
}

impl FailoverOutcome {
    const ABORTED_PREFIX: &str = "aborted: ";
}

impl fmt::Display for FailoverOutcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::InProgress => "in-progress",
            Self::Switched => "switched",
            Self::Voted => "voted",
            Self::MasterBack => "master-back",
            Self::Interrupted => "interrupted",
            Self::Aborted(reason) => return write!(f, "{}{reason}", Self::ABORTED_PREFIX),
        })
    }
}

impl FromStr for FailoverOutcome {
    type Err = ParseHistoryError;

    fn from_str(text: &str) -> Result<Self, ParseHistoryError> {
        match text.strip_prefix(Self::ABORTED_PREFIX) {
            Some(reason) => Ok(Self::Aborted(reason.into())),
            None => find_by_text(
                [Self::InProgress, Self::Switched, Self::Voted, Self::MasterBack, Self::Interrupted],
                text,
            ),
        }
    }
}

fn find_by_text<T: fmt::Display>(
    values: impl IntoIterator<Item = T>,
    text: &str,
) -> Result<T, ParseHistoryError> {
    values.into_iter().find(|value| value.to_string() == text).ok_or_else(|| ParseHistoryError(text.into()))
}

/// The state file has the same texts as the reply.
macro_rules! impl_string_conversions {
    ($($name:ident),+) => {$(
        impl TryFrom<String> for $name {
            type Error = ParseHistoryError;

            fn try_from(text: String) -> Result<Self, ParseHistoryError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.to_string()
            }
        }
    )+};
}

impl_string_conversions!(FailoverCause, FailoverOutcome);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documented_causes_and_outcomes_round_trip() {
        for text in ["master-down", "planned", "forced", "begun-elsewhere"] {
            assert_eq!(text.parse::<FailoverCause>().unwrap().to_string(), text);
        }
        for text in ["switched", "in-progress", "aborted: a: b", "master-back", "interrupted", "voted"] {
            assert_eq!(text.parse::<FailoverOutcome>().unwrap().to_string(), text);
        }
        assert!("aborted".parse::<FailoverOutcome>().is_err());
    }
}
