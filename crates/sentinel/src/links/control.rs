//! One control link to a server.

use std::io;
use std::time::Duration;

use kvd_failover::{ControlEvent, Input, LinkId, Message};
use kvd_net::ControlLink;
use tokio::sync::mpsc::UnboundedReceiver;

use super::link::Link;

/// Only an upper bound: the monitor closes a link that takes too long to open.
const ROUND_TRIP_TIMEOUT: Duration = Duration::from_secs(60);

impl Link {
    /// Runs until the link ends or `message_queue` is closed.
    pub async fn run_control_link(
        self,
        group: String,
        link_id: LinkId,
        mut message_queue: UnboundedReceiver<Message>,
    ) {
        let report_event = |event| {
            drop(self.input_sender.send(Input::Control { group: group.clone(), link: link_id, event }))
        };
        let open_link = async {
            let connection = self.connect("group", ROUND_TRIP_TIMEOUT).await?;
            let result = ControlLink::open(connection.client, "sentinel").await?;
            io::Result::Ok(result.map(|link| (link, connection.announced_address)))
        };
        let open_result = tokio::select! {
            result = open_link => result,
            // No message is queued before the link is open, except just before the monitor closes it.
            _ = message_queue.recv() => return,
        };
        report_event(match open_result {
            Ok(Ok((link, announced_address))) => {
                report_event(ControlEvent::Opened(announced_address));
                let _ = link
                    .relay_messages(message_queue, |message| report_event(ControlEvent::Received(message)))
                    .await;
                ControlEvent::Closed
            }
            Ok(Err(error)) => ControlEvent::Denied(error.0),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => ControlEvent::ConnectionRefused,
            Err(_) => ControlEvent::Closed,
        });
    }
}
