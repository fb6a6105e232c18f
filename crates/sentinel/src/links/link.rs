//! The connections to one node: one for calls and, on a server, one each to publish and to receive hellos.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvd_failover::{Call, CallError, HELLO_CHANNEL, Input};
use kvd_net::{Client, Dialer};
use kvd_resp::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Route;
use super::codec;
use super::connection::{CallResult, Connection, PendingCall, get_command_name};
use crate::password_proof::Proofs;

/// Prevents a busy loop against a node that accepts connections and closes them at once.
const MIN_RECONNECT_INTERVAL: Duration = Duration::from_millis(10);
/// This sentinel publishes a hello every 2 s, so a subscription that receives nothing for this long is
/// broken.
const SUBSCRIPTION_TIMEOUT: Duration = Duration::from_secs(6);
const RESUBSCRIBE_DELAY: Duration = Duration::from_millis(250);

pub(super) struct Link {
    pub dialer: Dialer,
    pub proofs: Proofs,
    pub route: Route,
    pub input_sender: UnboundedSender<Input>,
}

impl Link {
    /// Runs until `queue` is closed and empty.
    pub async fn run(self, queue: UnboundedReceiver<Call>) {
        // The subscriber has its own task, so that a call does not poll its connection too.
        let link = Arc::new(self);
        let subscriber = link.route.is_for_hellos.then(|| tokio::spawn(link.clone().run_subscriber()));
        link.process_calls(queue).await;
        subscriber.inspect(|subscriber| subscriber.abort());
    }

    async fn process_calls(&self, mut queue: UnboundedReceiver<Call>) {
        let mut connection: Option<Connection> = None;
        let mut next_connect_at = Instant::now();
        let mut unsent_calls = VecDeque::new();
        let mut is_queue_open = true;
        loop {
            if connection.is_none() && !unsent_calls.is_empty() {
                sleep_until(next_connect_at).await;
                next_connect_at = Instant::now() + MIN_RECONNECT_INTERVAL;
                connection = self.connect_for_calls(&mut unsent_calls).await;
            }
            let send_result = match &mut connection {
                Some(connection) => connection.send_calls(&mut unsent_calls).await,
                None => Ok(()),
            };
            if let Err(error) = send_result {
                self.fail_connection(&mut connection, &error);
                continue;
            }
            let deadline = connection
                .as_ref()
                .and_then(|connection| connection.pending_calls.iter().map(|call| call.deadline).min());
            if !is_queue_open && deadline.is_none() {
                return;
            }
            let reply = tokio::select! {
                biased;
                Some(reply) = async { Some(connection.as_mut()?.client.receive().await) } => reply,
                call = queue.recv(), if is_queue_open => {
                    is_queue_open = call.is_some();
                    unsent_calls.extend(call.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok())));
                    continue;
                }
                () = sleep_until(deadline.unwrap_or(next_connect_at)), if deadline.is_some() => Err(io::ErrorKind::TimedOut.into()),
            };
            let Some(open_connection) = &mut connection else { continue };
            match async { open_connection.handle_reply(reply?).await }.await {
                Ok(Some((call, result))) => self.report_result(call, result),
                Ok(None) => {}
                Err(error) => self.fail_connection(&mut connection, &error),
            }
            connection.take_if(|connection| connection.must_reconnect && connection.pending_calls.is_empty());
        }
    }

    /// Reports each of `calls` as failed if there is no connection to send them on.
    async fn connect_for_calls(&self, calls: &mut VecDeque<Call>) -> Option<Connection> {
        let name_suffix = if self.route.is_for_hellos { "hello" } else { kvd_engine::KVSENTINEL_NAME_SUFFIX };
        let call_error = match self.connect(name_suffix, calls.iter().map(|call| call.timeout).min()?).await {
            Ok(Connection { login_error: Some(error), .. }) if codec::is_protected_mode_error(&error) => {
                CallError::LoginRefused(error)
            }
            Ok(connection) => return Some(connection),
            Err(error) => error.downcast().unwrap_or_else(|error| CallError::Unavailable(error.to_string())),
        };
        calls.drain(..).for_each(|call| self.report_result(call, Err(call_error.clone())));
        None
    }

    fn report_result(&self, call: Call, result: CallResult) {
        let _ = self.input_sender.send(Input::CallCompleted(call, result));
    }

    fn fail_connection(&self, connection: &mut Option<Connection>, error: &io::Error) {
        for PendingCall { call, .. } in
            connection.take().into_iter().flat_map(|connection| connection.pending_calls)
        {
            self.report_result(call, Err(CallError::Unavailable(error.to_string())));
        }
        if let Some((group, server)) = self.route.server.clone().filter(|_| !self.route.is_for_hellos) {
            let _ = self.input_sender.send(Input::LinkLost { group, server });
        }
    }

    /// `round_trip_timeout` applies to each round trip of the handshake separately, so a distant node can
    /// complete it.
    pub async fn connect(&self, name_suffix: &str, round_trip_timeout: Duration) -> io::Result<Connection> {
        let Route { socket_address, user, password, renamed_commands, .. } = &self.route;
        // TLS 1.2 adds two round trips.
        let connect_timeout = round_trip_timeout * if self.dialer.uses_tls() { 3 } else { 1 };
        let host = socket_address.ip().to_string();
        let mut client =
            timeout(connect_timeout, Client::connect(&self.dialer, &host, socket_address.port())).await??;
        if let Some(address) = &self.route.unverified_sender
            && !timeout(round_trip_timeout, self.proofs.verify_peer(&mut client, address, user, password))
                .await??
        {
            return Err(io::Error::other(CallError::Unauthenticated));
        }
        let login =
            client.authenticate_with_command(get_command_name(renamed_commands, "AUTH"), user, password);
        let mut login_error = timeout(round_trip_timeout, login).await??;
        let name = format!("sentinel-{:.8}-{name_suffix}", self.route.identity.id);
        let setname_command = [get_command_name(renamed_commands, "CLIENT"), b"SETNAME", name.as_bytes()];
        if login_error.is_none()
            && let Value::Error(error) = timeout(round_trip_timeout, client.call(&setname_command)).await??
        {
            login_error = Some(error).filter(|error| codec::is_protected_mode_error(error));
        }
        let announced_address =
            self.route.identity.get_announced_address(client.local_address()?.ip().to_canonical());
        self.proofs.add_announced_address(&announced_address);
        Ok(Connection::new(client, announced_address, renamed_commands.clone(), login_error))
    }

    async fn run_subscriber(self: Arc<Self>) {
        loop {
            let Err(error) = self.receive_hellos().await;
            let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
            sleep(RESUBSCRIBE_DELAY * if is_denied { 4 } else { 1 }).await;
        }
    }

    async fn receive_hellos(&self) -> io::Result<!> {
        let Connection { mut client, announced_address, .. } =
            self.connect("pubsub", SUBSCRIPTION_TIMEOUT).await?;
        client
            .send(&[get_command_name(&self.route.renamed_commands, "SUBSCRIBE"), HELLO_CHANNEL.as_bytes()])
            .await?;
        let reply = timeout(SUBSCRIPTION_TIMEOUT, client.receive()).await??;
        let subscribe_error = if let Value::Error(error) = &reply { Some(error) } else { None };
        if let Some((group, server)) = self.route.server.clone() {
            let subscribe_error = subscribe_error.filter(|error| error.starts_with("NOPERM")).cloned();
            let _ = self.input_sender.send(Input::Subscribed { group, server, error: subscribe_error });
        }
        if subscribe_error.is_some() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        loop {
            let message = timeout(SUBSCRIPTION_TIMEOUT, client.receive()).await??;
            if let Some(hello) =
                codec::parse_hello(&message).filter(|hello| hello.sender != announced_address)
            {
                let _ = self.input_sender.send(Input::IndirectHello(hello));
            }
        }
    }
}
