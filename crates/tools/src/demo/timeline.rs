//! The sentinels' events, shown as they happen.

use std::fmt::Display;
use std::time::Instant;

use kvd_resp::Value;

use crate::session::Session;
use crate::{Error, print_line};

/// The events to print, each with its description.
const EVENT_DESCRIPTIONS: [(&str, &str); 8] = [
    ("+sdown", "detects that the master is down"),
    ("+odown", "has a quorum that agrees"),
    ("+vote-for-leader", "votes"),
    ("+elected-leader", "is elected"),
    ("+promoted-slave", "has promoted the best replica"),
    ("+switch-master", "announces the new master"),
    ("+slave-reconf-done", "has reconfigured the other replica"),
    ("-failover-abort-not-elected", "is not elected"),
];

pub(crate) fn print_event(started_at: Instant, description: impl Display) {
    print_line(format_args!("{:>7} ms  {description}", started_at.elapsed().as_millis()));
}

pub(super) async fn subscribe(sentinel: &mut Session) -> Result<(), Error> {
    sentinel.call(&["PSUBSCRIBE", "*"]).await.map(drop)
}

pub(super) async fn print_events(mut sentinel: Session, started_at: Instant) {
    while let Ok(message) = sentinel.receive_message().await {
        let event_name = message.as_list().and_then(|parts| parts.get(2)).and_then(Value::as_str);
        if let Some((event_name, description)) =
            EVENT_DESCRIPTIONS.iter().find(|event| Some(event.0) == event_name)
        {
            print_event(
                started_at,
                format_args!("sentinel {} {description} ({event_name})", sentinel.address),
            );
        }
    }
}
