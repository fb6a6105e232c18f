//! The optional, read-only HTTP listener. It has its own thread, so it responds while the engine is busy.

mod info_metrics;
mod metrics;

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use kvd_engine::{Engine, EngineMode, KVD_VERSION};
use prometheus_client::encoding::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

pub use self::metrics::Metrics;
use crate::{Daemon, StartError, listeners};

/// A further connection closes the oldest, so that idle connections cannot block a health check.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// A connection serves one request, within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for the engine lock.
pub const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; frame-ancestors 'none'";

/// What a daemon serves besides `/health/live` and the metrics that come from INFO.
pub trait HttpHandler: Send + Sync + 'static {
    /// Adds the metrics that need no engine lock.
    fn add_metrics(&self, _metrics: &mut Metrics) {}

    /// Adds the metrics that need the engine. It is not called if the engine is busy.
    fn add_engine_metrics(&self, _engine: &mut Engine, _metrics: &mut Metrics) {}

    /// Returns `None` if there is no such path.
    fn handle_request(&self, path: &str, query: &str) -> impl Future<Output = Option<HttpResponse>> + Send;
}

/// A status and a body.
pub struct HttpResponse {
    status: StatusCode,
    media_type: &'static str,
    body: Bytes,
}

impl HttpResponse {
    /// A response with status 200.
    pub fn new(media_type: &'static str, body: impl Into<Bytes>) -> Self {
        HttpResponse { status: StatusCode::OK, media_type, body: body.into() }
    }

    /// A response with status 400.
    pub fn from_bad_request(reason: &str) -> Self {
        Self::from_text(StatusCode::BAD_REQUEST, reason)
    }

    fn from_text(status: StatusCode, text: &str) -> Self {
        HttpResponse { status, ..HttpResponse::new("text/plain; charset=utf-8", format!("{text}\n")) }
    }

    /// 200, or 503 with the reason.
    pub fn from_health(result: Result<(), impl Display>) -> Self {
        match result {
            Ok(()) => HttpResponse::from_text(StatusCode::OK, "ok"),
            Err(reason) => HttpResponse::from_text(StatusCode::SERVICE_UNAVAILABLE, &reason.to_string()),
        }
    }

    fn into_response(self) -> hyper::Response<Full<Bytes>> {
        let mut response = hyper::Response::new(Full::new(self.body));
        *response.status_mut() = self.status;
        let headers = [
            (header::CONTENT_TYPE, self.media_type),
            (header::ALLOW, "GET, HEAD, OPTIONS"),
            (header::CACHE_CONTROL, "no-store"),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// Starts the listener, if `http-port` is set.
pub fn start_listener(daemon: &Arc<Daemon>, handler: Arc<impl HttpHandler>) -> Result<(), StartError> {
    let settings = &daemon.config().settings;
    let Some(ip) = settings.http_bind.filter(|_| settings.http_port != 0) else { return Ok(()) };
    let address = SocketAddr::new(ip, settings.http_port);
    let spawn_listener = || {
        let socket = listeners::bind_tcp(address, settings)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _runtime_guard = runtime.enter();
            TcpListener::from_std(socket)
        };
        let daemon = daemon.clone();
        match listener {
            Ok(listener) => std::thread::Builder::new()
                .name("http".into())
                .spawn(move || runtime.block_on(accept_connections(listener, daemon, handler))),
            Err(error) => {
                runtime.shutdown_background();
                Err(error)
            }
        }
    };
    spawn_listener().map_err(|error| StartError::new(format_args!("serve HTTP on {address}"), error))?;
    tracing::info!("serving HTTP on {address}");
    Ok(())
}

async fn accept_connections(listener: TcpListener, daemon: Arc<Daemon>, handler: Arc<impl HttpHandler>) {
    let mut tasks = JoinSet::new();
    let mut abort_handles = Vec::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely out of file descriptors, so an immediate retry would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        abort_handles.retain(|task| !task.is_finished());
        if abort_handles.len() == MAX_CONNECTIONS {
            abort_handles.remove(0).abort();
        }
        abort_handles.push(tasks.spawn(serve_connection(stream, daemon.clone(), handler.clone())));
        // Otherwise a burst would close connections whose tasks have not run yet.
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(stream: TcpStream, daemon: Arc<Daemon>, handler: Arc<impl HttpHandler>) {
    let daemon = &*daemon;
    let handler = &*handler;
    let service = hyper::service::service_fn(|request: hyper::Request<_>| async move {
        let (request, _) = request.into_parts();
        let response = match (request.method, request.uri.path()) {
            // HAProxy's checks use OPTIONS by default.
            (method, _) if ![Method::GET, Method::HEAD, Method::OPTIONS].contains(&method) => {
                HttpResponse::from_text(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "only GET, HEAD and OPTIONS are allowed",
                )
            }
            (_, "/health/live") => HttpResponse::from_text(StatusCode::OK, "ok"),
            (_, "/metrics") => {
                HttpResponse::new(prometheus_text::CONTENT_TYPE, collect_metrics(daemon, handler).await)
            }
            (_, path) => (handler.handle_request(path, request.uri.query().unwrap_or_default()).await)
                .unwrap_or_else(|| HttpResponse::from_text(StatusCode::NOT_FOUND, "no such path")),
        };
        Ok::<_, !>(response.into_response())
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES).header_read_timeout(None);
    let _ = timeout(CONNECTION_TIMEOUT, builder.serve_connection(TokioIo::new(stream), service)).await;
}

async fn collect_metrics(daemon: &Daemon, handler: &impl HttpHandler) -> String {
    let mut metrics = Metrics::default();
    metrics.add_gauge("build_info", "Always 1.", &[("version", KVD_VERSION)], 1);
    let info = timeout(ENGINE_TIMEOUT, daemon.engine.lock()).await.ok().map(|mut engine| {
        handler.add_engine_metrics(&mut engine, &mut metrics);
        engine.build_info_text(|_| true)
    });
    let help = "Whether the engine lock was free within a second. If not, the metrics from INFO are absent.";
    metrics.add_gauge("engine_responsive", help, &[], info.is_some());
    if let Some(info) = info {
        info_metrics::add_info_metrics(&mut metrics, &info, daemon.table.mode);
    }
    handler.add_metrics(&mut metrics);
    metrics.encode_text(if daemon.table.mode == EngineMode::Server { "kvd" } else { "kvsentinel" })
}
