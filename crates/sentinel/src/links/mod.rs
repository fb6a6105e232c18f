//! Routes each call to a connection, and keeps host names resolved.

mod codec;
mod connection;
mod control;
mod link;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use kvd_config::{Config, SentinelSettings};
use kvd_failover::{Call, CallError, Endpoint, Input, LinkId, Message, Request, SentinelId};
use kvd_net::Dialer;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use self::link::Link;
use crate::password_proof::Proofs;
use crate::shared_state::Core;

/// Every known node is pinged far more often, so a link that is idle for this long belongs to a removed node.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const RESOLVE_PERIOD: Duration = Duration::from_secs(1);

/// Calls on one route share a connection.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub socket_address: SocketAddr,
    /// The group and address of a server. `None` for a sentinel, whose connection serves all groups.
    pub server: Option<(String, Endpoint)>,
    pub user: Vec<u8>,
    pub password: Vec<u8>,
    /// The address of an unknown hello sender. It is sent `password` only after it has proved that it knows
    /// it.
    pub unverified_sender: Option<Endpoint>,
    /// The commands that `rename-command` has renamed on this server.
    pub renamed_commands: Vec<(String, Vec<u8>)>,
    /// Hellos use a separate connection to a server, which delays `PUBLISH` while writes are paused.
    pub is_for_hellos: bool,
    pub identity: Arc<Identity>,
}

/// The id and address that this sentinel announces.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub id: SentinelId,
    announced_host: Option<String>,
    /// The `bind` addresses. Empty if the sentinel listens on all interfaces.
    bound_addresses: Vec<IpAddr>,
    port: u16,
}

impl Identity {
    fn new(config: &Config, sentinel_settings: &SentinelSettings, id: SentinelId) -> Self {
        let hosts = config.settings.bind.addresses.iter().map(|address| &address.host);
        let bound_addresses = hosts.map(|host| host.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified()));
        Identity {
            id,
            announced_host: sentinel_settings.announce_ip.clone(),
            bound_addresses: bound_addresses.collect::<Option<_>>().unwrap_or_default(),
            port: Some(sentinel_settings.announce_port)
                .filter(|&port| port != 0)
                .unwrap_or(config.settings.get_link_port()),
        }
    }

    /// Returns the address at which others can reach this sentinel, for a connection with the local address
    /// `source`.
    pub fn get_announced_address(&self, source: IpAddr) -> Endpoint {
        let host = self.announced_host.clone().unwrap_or_else(|| {
            // On another host, a loopback address would refer to that host.
            let candidates =
                self.bound_addresses.iter().filter(|ip| source.is_loopback() || !ip.is_loopback());
            candidates.min_by_key(|ip| **ip != source).unwrap_or(&source).to_string()
        });
        Endpoint::new(host, self.port)
    }
}

/// The handle of a task that sends the calls of one route.
struct CallLink {
    call_sender: UnboundedSender<Call>,
    last_used_at: Instant,
}

pub(crate) struct LinkPool {
    dialer: Dialer,
    proofs: Proofs,
    config: Config,
    identity: Arc<Identity>,
    input_sender: UnboundedSender<Input>,
    call_links: HashMap<Route, CallLink>,
    control_links: HashMap<LinkId, UnboundedSender<Message>>,
    next_cleanup_at: Instant,
    resolver_tasks: HashMap<String, AbortHandle>,
}

impl LinkPool {
    pub fn new(
        config: &Config,
        dialer: Dialer,
        proofs: Proofs,
        id: SentinelId,
        input_sender: UnboundedSender<Input>,
    ) -> Self {
        LinkPool {
            dialer,
            proofs,
            config: config.clone(),
            identity: Arc::new(Identity::new(config, &config.sentinel, id)),
            input_sender,
            call_links: HashMap::new(),
            control_links: HashMap::new(),
            next_cleanup_at: Instant::now(),
            resolver_tasks: HashMap::new(),
        }
    }

    /// Returns `None` if the host name in `address` is not resolved yet.
    fn build_route(
        &mut self,
        name: &str,
        address: &Endpoint,
        is_to_sentinel: bool,
        core: &Core,
    ) -> Option<Route> {
        let group = core.groups.get(name)?;
        let socket_address = core.monitor.dns_cache().get_socket_address(address)?;
        let sentinel_settings = &core.settings;
        if (&sentinel_settings.announce_ip, sentinel_settings.announce_port)
            != (&self.config.sentinel.announce_ip, self.config.sentinel.announce_port)
            || self.identity.id != core.monitor.id()
        {
            self.proofs.clear_announced_addresses();
            self.config.sentinel = sentinel_settings.clone();
            self.identity = Arc::new(Identity::new(&self.config, sentinel_settings, core.monitor.id()));
        }
        let (server, user, password, renamed_commands) = if is_to_sentinel {
            let password = if sentinel_settings.sentinel_pass.is_empty() {
                &self.config.settings.requirepass
            } else {
                &sentinel_settings.sentinel_pass
            };
            (None, &sentinel_settings.sentinel_user, password, Vec::new())
        } else {
            (
                Some((name.to_owned(), address.clone())),
                &group.auth_user,
                &group.auth_pass,
                group.rename_command.clone(),
            )
        };
        let user = user.clone();
        let password = password.clone();
        let identity = self.identity.clone();
        let needs_proof =
            is_to_sentinel && !password.is_empty() && !core.monitor.is_known_sentinel(name, address);
        let unverified_sender = needs_proof.then(|| address.clone());
        Some(Route {
            socket_address,
            is_for_hellos: false,
            server,
            user,
            password,
            unverified_sender,
            renamed_commands,
            identity,
        })
    }

    pub fn open_control_link(&mut self, group: String, id: LinkId, address: &Endpoint, core: &Core) {
        let Some(route) = self.build_route(&group, address, false, core) else { return };
        let (message_sender, message_queue) = unbounded_channel();
        let link = Link {
            dialer: self.dialer.clone(),
            proofs: self.proofs.clone(),
            route,
            input_sender: self.input_sender.clone(),
        };
        tokio::spawn(link.run_control_link(group, id, message_queue));
        self.control_links.insert(id, message_sender);
    }

    pub fn send_message(&self, id: LinkId, message: Message) {
        if let Some(message_sender) = self.control_links.get(&id) {
            let _ = message_sender.send(message);
        }
    }

    pub fn close_control_link(&mut self, id: LinkId) {
        self.control_links.remove(&id);
    }

    pub fn send_request(&mut self, call: Call, core: &Core) {
        let Some(mut route) = self.build_route(&call.group, &call.address, call.is_to_sentinel, core) else {
            let error = CallError::Unavailable(format!("host name {} is not resolved", call.address.host));
            return drop(self.input_sender.send(Input::CallCompleted(call, Err(error))));
        };
        // If the sentinel logs in as a named user, its password does not show whether replicas need one.
        if call.request == Request::IsMasterAuthMissing
            && (route.password.is_empty() || !route.user.is_empty())
        {
            return drop(
                self.input_sender.send(Input::CallCompleted(call, Ok(kvd_failover::Reply::Boolean(false)))),
            );
        }
        route.is_for_hellos = !call.is_to_sentinel && matches!(call.request, Request::Hello(_));
        let CallLink { call_sender, last_used_at } =
            self.call_links.entry(route).or_insert_with_key(|route| {
                let (call_sender, queue) = unbounded_channel();
                let link = Link {
                    dialer: self.dialer.clone(),
                    proofs: self.proofs.clone(),
                    route: route.clone(),
                    input_sender: self.input_sender.clone(),
                };
                tokio::spawn(link.run(queue));
                CallLink { call_sender, last_used_at: Instant::now() }
            });
        *last_used_at = Instant::now();
        call_sender.send(call).expect("the link task runs until its queue is closed");
    }

    /// A closed link first completes its queued calls.
    pub fn close_idle_links(&mut self) {
        let now = Instant::now();
        if now >= self.next_cleanup_at {
            self.next_cleanup_at = now + IDLE_TIMEOUT / 5;
            self.call_links.retain(|_, link| now < link.last_used_at + IDLE_TIMEOUT);
        }
    }

    pub fn stop_resolving(&mut self, name: &str) {
        self.resolver_tasks.remove(name).inspect(|resolver_task| resolver_task.abort());
    }

    pub fn start_resolving(&mut self, name: String) {
        let input_sender = self.input_sender.clone();
        let key = name.clone();
        let resolver_task = tokio::spawn(async move {
            let mut current_ip = None;
            let mut has_failed = false;
            loop {
                match kvd_net::resolve_host(&name).await {
                    // A name with several addresses keeps the current one, in whichever order they are
                    // returned.
                    Ok(addresses) if current_ip.is_some_and(|ip| addresses.contains(&ip)) => {
                        has_failed = false
                    }
                    Ok(addresses) => {
                        current_ip = addresses.first().copied().or(current_ip);
                        has_failed = false;
                        if let Some(ip) = current_ip {
                            let _ = input_sender.send(Input::Resolved(name.clone(), ip));
                        }
                    }
                    Err(error) if !std::mem::replace(&mut has_failed, true) => {
                        tokio::task::spawn_blocking(move || tracing::warn!("{error}"));
                    }
                    Err(_) => {}
                }
                sleep(RESOLVE_PERIOD).await;
            }
        });
        self.resolver_tasks.insert(key, resolver_task.abort_handle());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn announced_address_is_a_bound_address() {
        let format_address = |flags: &str, source: &str| {
            let config = kvd_config::load_config(kvd_config::Program::Sentinel, flags.split(' ')).unwrap();
            Identity::new(&config, &config.sentinel, SentinelId::parse("id").unwrap())
                .get_announced_address(source.parse().unwrap())
                .to_string()
        };
        assert_eq!(format_address("--port 7", "10.0.0.1"), "10.0.0.1:7");
        assert_eq!(format_address("--bind 10.0.0.2 10.0.0.1", "10.0.0.1"), "10.0.0.1:26379");
        assert_eq!(format_address("--bind 127.0.0.1 10.0.0.2", "10.0.0.1"), "10.0.0.2:26379");
        assert_eq!(format_address("--bind 127.0.0.1", "10.0.0.1"), "10.0.0.1:26379");
        assert_eq!(format_address("--bind 127.0.0.2", "127.0.0.1"), "127.0.0.2:26379");
        assert_eq!(
            format_address("--sentinel announce-ip outside --sentinel announce-port 8", "::1"),
            "outside:8"
        );
    }
}
