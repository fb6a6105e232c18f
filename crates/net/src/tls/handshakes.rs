//! The handshakes of incoming connections. Their cryptography runs on a separate thread, and their count and
//! duration are limited, so that neither a burst nor idle connections delay other clients.

use std::io::{self, ErrorKind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::verify::Certificate;
use super::{TlsContext, TlsStream, describe_tls_error};
use crate::Socket;

const MAX_PENDING_HANDSHAKES: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout while other connections wait for a permit.
const CONTENDED_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// Runs incoming handshakes, within limits on their count and duration.
pub struct HandshakeLimiter {
    permits: Arc<Semaphore>,
    contention: Notify,
    last_warning_at: Mutex<Option<Instant>>,
}

impl HandshakeLimiter {
    /// Pending handshakes use at most a quarter of `socket_limit`.
    pub fn new(socket_limit: usize) -> Self {
        let permits = Arc::new(Semaphore::new((socket_limit / 4).clamp(1, MAX_PENDING_HANDSHAKES)));
        Self { permits, contention: Notify::new(), last_warning_at: Mutex::new(None) }
    }

    /// While this waits, further connections stay in the kernel's accept queue.
    pub async fn acquire_permit(&self) -> OwnedSemaphorePermit {
        loop {
            match timeout(CONTENDED_HANDSHAKE_TIMEOUT / 20, self.permits.clone().acquire_owned()).await {
                Ok(Ok(permit)) => return permit,
                _ => self.contention.notify_waiters(),
            }
        }
    }

    /// Runs the server's side of a handshake. On a failure, it logs the cause and returns `None`.
    pub async fn accept(&self, tls_context: Arc<TlsContext>, stream: TcpStream) -> Option<Socket> {
        let peer = stream.peer_addr().ok()?;
        match self.try_accept(tls_context, stream).await {
            Ok(socket) => return Some(socket),
            // Port checks connect and close without a handshake, which deserves no warning.
            Err(error) if error.kind() == ErrorKind::InvalidData && self.try_start_warning() => {
                tracing::warn!("rejected a TLS connection from {peer}: {error}")
            }
            Err(error) => tracing::debug!("the TLS handshake with {peer} failed: {error}"),
        }
        None
    }

    async fn try_accept(&self, tls_context: Arc<TlsContext>, stream: TcpStream) -> io::Result<Socket> {
        // The socket stays with this runtime, which wakes the other thread when bytes arrive.
        let started_at = Instant::now();
        let mut handshake = get_handshake_runtime()?.spawn(run_handshake(tls_context, stream));
        let timeout_expiry = async {
            sleep(CONTENDED_HANDSHAKE_TIMEOUT).await;
            let _ =
                timeout(HANDSHAKE_TIMEOUT - CONTENDED_HANDSHAKE_TIMEOUT, self.contention.notified()).await;
        };
        tokio::select! {
            biased;
            socket = &mut handshake => return socket?,
            () = timeout_expiry => handshake.abort(),
        }
        // The permit may be released only once the socket is closed.
        let _ = handshake.await;
        Err(io::Error::new(ErrorKind::TimedOut, format!("timed out after {:.1?}", started_at.elapsed())))
    }

    fn try_start_warning(&self) -> bool {
        let mut last_warning_at = self.last_warning_at.lock();
        let is_allowed =
            last_warning_at.is_none_or(|last_warning_at| last_warning_at.elapsed() >= WARNING_INTERVAL);
        if is_allowed {
            *last_warning_at = Some(Instant::now());
        }
        is_allowed
    }
}

async fn run_handshake(tls_context: Arc<TlsContext>, stream: TcpStream) -> io::Result<Socket> {
    let config = tls_context.server.clone().ok_or(ErrorKind::NotConnected)?;
    let stream = TlsAcceptor::from(config).accept(stream).await.map_err(describe_tls_error)?;
    let peer_certificate =
        stream.get_ref().1.peer_certificates().and_then(|chain| Certificate::parse(chain.first()?).ok());
    let mut stream = TlsStream::new(stream);
    stream.certificate_user_names.extend(
        peer_certificate.iter().flat_map(|leaf| leaf.get_names(tls_context.settings.tls_auth_clients_user)),
    );
    Ok(Socket::Tls(stream))
}

fn get_handshake_runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let build_runtime = || Builder::new_multi_thread().worker_threads(1).thread_name("handshake").build();
    RUNTIME
        .get_or_init(build_runtime)
        .as_ref()
        .map_err(|error| io::Error::new(ErrorKind::InvalidData, error.to_string()))
}
