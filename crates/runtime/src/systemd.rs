//! Notifications to systemd.
//!
//! The holder of the engine lock sends each one, so the watchdog expires if the engine hangs. `sd_notify`
//! encodes them, but does not send them: its socket blocks, and cannot have an abstract address.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use kvd_config::{Settings, Supervision};
use parking_lot::Mutex;
use sd_notify::NotifyState;

const MAX_NOTIFY_PERIOD: Duration = Duration::from_secs(1);
const STOP_SEND_TIMEOUT: Duration = Duration::from_secs(2);
/// How far each notification extends the timeout of a start or a stop.
const TIMEOUT_EXTENSION_MICROS: u32 = 60_000_000;

/// What a daemon is doing, as `systemctl status` shows it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ServicePhase {
    #[default]
    Loading,
    Monitoring,
    Master,
    Replica {
        is_link_up: bool,
    },
    /// The shutdown can still be aborted, which systemd does not allow after `STOPPING`.
    PreparingToStop,
    Stopping,
}

impl ServicePhase {
    fn get_status_text(self) -> &'static str {
        match self {
            Self::Loading => "Loading data",
            Self::Monitoring => "Monitoring",
            Self::Master => "Serving as a master",
            Self::Replica { is_link_up: true } => "Serving as a replica",
            Self::Replica { is_link_up: false } => "Serving as a replica, with no link to its master",
            Self::PreparingToStop => "Waiting for replicas and saving before shutdown",
            Self::Stopping => "Stopping",
        }
    }

    fn build_notification(self, has_changed: bool) -> String {
        use NotifyState::{ExtendTimeoutUsec, Ready, Status, Stopping, Watchdog};
        let status = Status(self.get_status_text());
        let states: &[NotifyState] = match self {
            Self::Loading | Self::PreparingToStop => {
                &[status, ExtendTimeoutUsec(TIMEOUT_EXTENSION_MICROS), Watchdog]
            }
            Self::Stopping => &[status, Stopping],
            _ if has_changed => &[status, Ready, Watchdog],
            _ => &[Watchdog],
        };
        states.iter().map(|state| format!("{state}\n")).collect()
    }
}

/// Reports a daemon's phase to systemd, and resets its watchdog.
pub(crate) struct Supervisor {
    socket: UnixDatagram,
    address: SocketAddr,
    period: Duration,
    /// The phase and the time of the last notification that was sent successfully.
    last_sent: Mutex<Option<(ServicePhase, Instant)>>,
}

impl Supervisor {
    /// Returns `None` if `supervised` is `no` or `NOTIFY_SOCKET` is not set.
    pub fn from_environment(settings: &Settings) -> io::Result<Option<Self>> {
        let name = std::env::var_os("NOTIFY_SOCKET").unwrap_or_default();
        if settings.supervised == Supervision::No || name.is_empty() {
            return Ok(None);
        }
        let address = match name.as_encoded_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(name)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        let period = sd_notify::watchdog_enabled()
            .map_or(MAX_NOTIFY_PERIOD, |watchdog_timeout| MAX_NOTIFY_PERIOD.min(watchdog_timeout / 4));
        Ok(Some(Self { socket, address, period, last_sent: Mutex::new(None) }))
    }

    /// Sends a notification if `phase` is new or the period has elapsed. `None` keeps the last phase. It does
    /// not block. A notification that fails is retried by the next call.
    pub fn report_status(&self, phase: Option<ServicePhase>) {
        let mut last_sent = self.last_sent.lock();
        let last_phase = last_sent.map(|(phase, _)| phase);
        let phase = phase.or(last_phase).unwrap_or_default();
        let has_changed = last_phase != Some(phase);
        let is_period_over = last_sent.is_some_and(|(_, sent_at)| sent_at.elapsed() >= self.period);
        if (has_changed || is_period_over) && self.send_notification(phase, has_changed).is_ok() {
            *last_sent = Some((phase, Instant::now()));
        }
    }

    /// Sends `STOPPING`. It blocks for up to `STOP_SEND_TIMEOUT`, since the process exits before any retry.
    pub fn report_stopping(&self) -> io::Result<()> {
        self.socket.set_write_timeout(Some(STOP_SEND_TIMEOUT))?;
        self.socket.set_nonblocking(false)?;
        self.send_notification(ServicePhase::Stopping, true)
    }

    fn send_notification(&self, phase: ServicePhase, has_changed: bool) -> io::Result<()> {
        self.socket.send_to_addr(phase.build_notification(has_changed).as_bytes(), &self.address).map(drop)
    }
}
