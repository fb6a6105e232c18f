//! One client's connection: reads requests, runs them on the engine, and sends the replies.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use kvd_engine::{ClientId, ClientKind, Engine, Flow, Mailbox, Pipeline, ServerEvent, Task};
use kvd_net::{Socket, unix_millis};
use kvd_resp::Reply;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::Sleep;

use crate::Daemon;
use crate::reply_queue::ReplyQueue;

/// For a client that reads large strings. The kernel's copy of the rest would leave the CPU cache before it is sent.
const MAX_KERNEL_UNSENT_BYTES: u32 = 64 * 1024;

/// A connection that has left the request-reply loop, such as a replication link. It stays registered with
/// the engine until its handler's task ends.
pub struct DetachedConnection {
    /// The connection.
    pub socket: Socket,
    /// Holds the input that was read after the detaching request.
    pub pipeline: Pipeline,
    /// Signals when the engine closes the client.
    pub mailbox: Arc<Mailbox>,
}

pub(crate) type DetachHandler = Box<dyn FnOnce(DetachedConnection) -> Task<()> + Send>;

impl Daemon {
    /// For a daemon's command: instead of replying, passes the client's socket to `handler`.
    pub fn detach_connection(
        &self,
        engine: &mut Engine,
        handler: impl FnOnce(DetachedConnection) -> Task<()> + Send + 'static,
    ) {
        *self.detach_handler.lock() = Some(Box::new(handler));
        engine.detach_connection();
    }
}

enum ConnectionState {
    Running,
    /// Blocked or paused, perhaps with a timeout.
    Blocked(Option<Pin<Box<Sleep>>>),
    /// A task produces the next reply.
    AwaitingTask {
        task: Task<Reply>,
        reads_data: bool,
        may_block_forever: bool,
    },
    /// Sends the remaining replies. Then the socket closes, or is passed to the handler.
    Closing(Option<DetachHandler>),
}

/// What a connection's task does next.
enum Action {
    JoinBatch {
        request_count: usize,
        byte_count: usize,
    },
    /// Requests that may take long run outside a batch, so they do not delay other clients' replies.
    RunUnbatched,
    ExpireWait,
    /// Move to the I/O thread with this index.
    MoveToThread(usize),
    /// The client has closed its sending side, and gets only the replies that already exist.
    CancelWait,
    Close,
}

/// A batch borrows the connection from its task. It is `None` once that task has ended.
pub(crate) type SharedConnection = Mutex<Option<Connection>>;

pub(crate) struct Connection {
    daemon: Arc<Daemon>,
    id: ClientId,
    client_number: u64,
    thread_index: usize,
    /// The number of active I/O threads when `thread_index` was last chosen.
    observed_thread_count: usize,
    socket: Socket,
    pipeline: Pipeline,
    mailbox: Arc<Mailbox>,
    replies: ReplyQueue,
    state: ConnectionState,
    waker: Waker,
    /// See [`Engine::is_waiting_briefly`].
    is_waiting_briefly: bool,
    is_in_batch: bool,
    /// More input arrived while it was in a batch.
    needs_wakeup: bool,
    /// Whether other tasks have run since this connection last scheduled requests.
    has_yielded: bool,
    /// Whether `MAX_KERNEL_UNSENT_BYTES` applies to the socket.
    has_unsent_limit: bool,
}

pub(crate) async fn serve_connection(daemon: Arc<Daemon>, mut socket: Socket) {
    let Ok(peer) = crate::describe_peer(&socket) else { return };
    let (registration, keepalive) = {
        let mut engine = daemon.engine.lock_for_client().await;
        let registration =
            engine.sessions().register_client(peer, ClientKind::Normal).map(|(id, pipeline)| {
                (id, pipeline, engine.get_client(id).mailbox.clone(), engine.get_client(id).number)
            });
        if let Ok((client, ..)) = registration {
            engine.emit_event(ServerEvent::ClientChanged { client, is_connected: true });
        }
        (registration, engine.settings().tcp_keepalive)
    };
    let (id, pipeline, mailbox, client_number) = match registration {
        Ok(registration) => registration,
        Err(error) => return drop(socket.write_all(format!("-{error}\r\n").as_bytes()).await),
    };
    socket.set_keepalive(keepalive);
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    mailbox.register_waker(&waker);
    let connection_slot = Arc::new(Mutex::new(Some(Connection {
        daemon: daemon.clone(),
        id,
        client_number,
        thread_index: 0,
        observed_thread_count: 1,
        socket,
        pipeline,
        mailbox,
        replies: ReplyQueue::new(daemon.barrier.clone(), client_number),
        state: ConnectionState::Running,
        waker,
        is_waiting_briefly: false,
        is_in_batch: false,
        needs_wakeup: false,
        has_yielded: true,
        has_unsent_limit: false,
    })));
    let mut result = drive_connection(&daemon, &connection_slot, id, 0).await;
    while let Ok(Some(thread_index)) = result {
        let task = daemon.io_threads.threads[thread_index].runtime.spawn(drive_on_thread(
            thread_index,
            daemon.clone(),
            connection_slot.clone(),
            id,
        ));
        result = task.await.unwrap_or_else(|error| Err(error.into()));
    }

    let handler_task = connection_slot.lock().take().and_then(|connection| match (result, connection) {
        (
            Ok(_),
            Connection {
                state: ConnectionState::Closing(Some(handler)),
                socket,
                pipeline,
                mailbox,
                thread_index,
                ..
            },
        ) => {
            let socket = if thread_index == 0 { socket } else { socket.move_to_this_runtime().ok()? };
            Some(handler(DetachedConnection { socket, pipeline, mailbox }))
        }
        (result, _) => {
            result
                .inspect_err(|error| {
                    tracing::debug!("the connection of client id {client_number} ended: {error}")
                })
                .ok();
            None
        }
    });
    if let Some(task) = handler_task {
        task.await;
    }
    let mut engine = daemon.engine.lock_for_client().await;
    engine.emit_event(ServerEvent::ClientChanged { client: id, is_connected: false });
    engine.sessions().unregister_client(id);
}

/// Moves the connection to the I/O thread `thread_index`, on which this task runs, and drives it there.
async fn drive_on_thread(
    thread_index: usize,
    daemon: Arc<Daemon>,
    connection_slot: Arc<SharedConnection>,
    id: ClientId,
) -> io::Result<Option<usize>> {
    let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let previous = connection_slot.lock().take();
    if let Some(connection) = previous {
        connection.mailbox.register_waker(&waker);
        *connection_slot.lock() = Some(Connection {
            socket: connection.socket.move_to_this_runtime()?,
            thread_index,
            waker,
            ..connection
        });
    }
    drive_connection(&daemon, &connection_slot, id, thread_index).await
}

/// Returns `None` when the connection ends, or the index of the I/O thread that it must move to.
async fn drive_connection(
    daemon: &Daemon,
    connection_slot: &Arc<SharedConnection>,
    id: ClientId,
    thread_index: usize,
) -> io::Result<Option<usize>> {
    loop {
        let poll_action = |context: &mut Context| {
            connection_slot
                .lock()
                .as_mut()
                .map_or(Poll::Pending, |connection| connection.poll_action(context))
        };
        match poll_fn(poll_action).await? {
            Action::JoinBatch { request_count, byte_count } => {
                daemon.join_batch(thread_index, connection_slot.clone(), request_count, byte_count).await
            }
            Action::RunUnbatched => {
                let mut engine = daemon.engine.lock_for_client().await;
                connection_slot.lock().iter_mut().for_each(|connection| connection.run_requests(&mut engine));
            }
            Action::ExpireWait => daemon.engine.lock_for_client().await.sessions().unblock_client(id, None),
            Action::CancelWait => daemon.engine.lock_for_client().await.sessions().cancel_wait(id),
            Action::MoveToThread(thread_index) => return Ok(Some(thread_index)),
            Action::Close => return Ok(None),
        }
    }
}

impl Connection {
    /// Lets the engine prefetch this connection's keys.
    #[inline]
    pub fn register_for_prefetch(&mut self, engine: &mut Engine) {
        engine.add_to_batch(self.id, &mut self.pipeline);
    }

    #[inline]
    pub fn run_requests(&mut self, engine: &mut Engine) {
        let mut flow = Flow::Continue;
        if !self.mailbox.has_update() {
            self.replies.refresh_generation();
        }
        self.replies.append_replies(|output| {
            flow = engine.run_pipeline(self.id, &mut self.pipeline, output);
            self.pipeline.dependency
        });
        if !self.pipeline.attachments.is_empty() && !std::mem::replace(&mut self.has_unsent_limit, true) {
            self.socket.limit_unsent_bytes(MAX_KERNEL_UNSENT_BYTES);
        }
        self.pipeline.attachments.drain(..).for_each(|attachment| self.replies.attach(attachment));
        self.state = match flow {
            Flow::Continue => return,
            Flow::Wait(deadline) => {
                self.is_waiting_briefly = engine.is_waiting_briefly(self.id);
                ConnectionState::Blocked(deadline.map(sleep_until))
            }
            Flow::Await { task, is_unbounded: may_block_forever } => {
                let reads_data = self.pipeline.dependency.is_some() && !may_block_forever;
                ConnectionState::AwaitingTask { task, reads_data, may_block_forever }
            }
            Flow::Detach => ConnectionState::Closing(self.daemon.detach_handler.lock().take()),
            Flow::Close => ConnectionState::Closing(None),
        };
    }

    pub fn unsent_bytes(&self) -> usize {
        self.replies.unsent_bytes()
    }

    /// Sends the replies, and wakes the connection's task only if there is more to do than read.
    #[inline]
    pub fn leave_batch(&mut self, has_valid_lease: bool) {
        let waker = std::mem::replace(&mut self.waker, Waker::noop().clone());
        let has_failed =
            matches!(self.poll_send(&mut Context::from_waker(&waker), has_valid_lease), Poll::Ready(Err(_)));
        self.is_in_batch = false;
        self.release_input_buffer();
        if std::mem::take(&mut self.needs_wakeup)
            || has_failed
            || self.pipeline.batch.has_more()
            || self.mailbox.has_update()
            || !matches!(self.state, ConnectionState::Running)
        {
            waker.wake_by_ref();
        }
        self.waker = waker;
    }

    #[inline]
    fn release_input_buffer(&mut self) {
        self.pipeline.batch.release_buffer();
        self.publish_input_bytes();
    }

    /// Lets `maxmemory-clients` count requests that have not reached the engine.
    #[inline]
    fn publish_input_bytes(&self) {
        let batch = &self.pipeline.batch;
        self.mailbox.set_input_bytes(batch.capacity().max(batch.buffered_bytes()));
    }

    #[cold]
    fn report_input_limit(&self) -> io::Error {
        self.daemon.process.query_limit_disconnections.fetch_add(1, Relaxed);
        let address = crate::describe_peer(&self.socket).unwrap_or_default().address;
        let buffered_bytes = self.pipeline.batch.buffered_bytes();
        let max_bytes = self.pipeline.max_buffered_bytes();
        tracing::warn!(
            "closing the connection of client id {} at {address}: {buffered_bytes} bytes of unprocessed \
             requests exceed its limit of {max_bytes} bytes (client-query-buffer-limit less the commands that \
             MULTI has queued, or 1 MiB before login)",
            self.client_number
        );
        io::Error::other("its unprocessed requests exceed the limit")
    }

    fn close_with_error(&mut self, error: &str) {
        tracing::debug!("closing the connection of client id {}: {error}", self.client_number);
        let mut reply = Reply::default();
        reply.write_error(error);
        self.replies.append_bytes(reply.bytes, None);
        self.state = ConnectionState::Closing(None);
    }

    #[inline]
    fn poll_send(&mut self, context: &mut Context, has_valid_lease: bool) -> Poll<io::Result<()>> {
        let unsent_before = self.replies.unsent_bytes();
        let result = self
            .replies
            .poll_send(context, has_valid_lease, |context, slices| self.socket.poll_send(context, slices));
        add_traffic(
            &self.daemon.process.traffic.bytes_written,
            &self.mailbox.traffic.bytes_written,
            unsent_before - self.replies.unsent_bytes(),
        );
        self.mailbox.set_unsent_bytes(self.replies.unsent_bytes());
        result
    }

    #[inline]
    fn poll_action(&mut self, context: &mut Context) -> Poll<io::Result<Action>> {
        if self.is_in_batch {
            // The batch sends the unsent replies, and checks the mailbox when it ends.
            self.needs_wakeup |= self.socket.poll_readable(context).is_ready();
            self.has_yielded = true;
            return Poll::Pending;
        }
        loop {
            let action = self.poll_progress(context)?;
            self.has_yielded |= action.is_pending();
            if let Some(action) = ready!(action) {
                return Poll::Ready(Ok(action));
            }
        }
    }

    /// Returns `None` if the state changed and it must be polled again.
    #[inline]
    fn poll_progress(&mut self, context: &mut Context) -> Poll<io::Result<Option<Action>>> {
        if let Some(update) = self.mailbox.take_update() {
            if update.is_closed && update.bytes.is_empty() {
                return Poll::Ready(Err(io::Error::other("closed by the server")));
            } else if update.is_closed {
                self.state = ConnectionState::Closing(None);
            }
            self.replies.append_bytes(update.bytes, update.dependency);
            if update.is_resumed && matches!(self.state, ConnectionState::Blocked(_)) {
                self.state = ConnectionState::Running;
            }
        }
        let is_flushed = !self.replies.has_pending_output() || self.poll_send(context, false)?.is_ready();
        match &mut self.state {
            ConnectionState::Closing(_) => {
                return if is_flushed { Poll::Ready(Ok(Some(Action::Close))) } else { Poll::Pending };
            }
            ConnectionState::Blocked(Some(timeout)) => {
                if timeout.as_mut().poll(context).is_ready() {
                    self.state = ConnectionState::Blocked(None);
                    return Poll::Ready(Ok(Some(Action::ExpireWait)));
                }
            }
            ConnectionState::AwaitingTask { task, reads_data, .. } => {
                if let Poll::Ready(reply) = task.as_mut().poll(context) {
                    // The task may have written, as MIGRATE does.
                    self.replies
                        .append_bytes(reply.bytes, reads_data.then(|| self.daemon.barrier.stream_end()));
                    self.mailbox.end_task();
                    self.state = ConnectionState::Running;
                    return Poll::Ready(Ok(None));
                }
            }
            ConnectionState::Running
                if is_flushed && self.observed_thread_count != self.daemon.io_threads.active_count() =>
            {
                self.observed_thread_count = self.daemon.io_threads.active_count();
                let thread_index = (self.client_number % self.observed_thread_count as u64) as usize;
                return Poll::Ready(Ok(
                    (thread_index != self.thread_index).then_some(Action::MoveToThread(thread_index))
                ));
            }
            ConnectionState::Running if self.pipeline.is_backpressured(self.replies.unsent_bytes()) => {}
            ConnectionState::Running if self.pipeline.batch.has_more() => {
                match self.pipeline.parse(&self.daemon.table) {
                    // Backpressure: nothing more is read from the client.
                    Ok(true) if !self.replies.can_run_requests(context, self.pipeline.has_writes()) => {
                        return Poll::Pending;
                    }
                    Ok(true) => return self.poll_schedule(context).map(|action| Ok(Some(action))),
                    Ok(false) => {}
                    Err(error) => {
                        self.close_with_error(&format!("ERR Protocol error: {error}"));
                        return Poll::Ready(Ok(None));
                    }
                }
            }
            ConnectionState::Running | ConnectionState::Blocked(None) => {}
        }
        self.poll_read(context)
    }

    /// Schedules the parsed requests. A deep pipeline yields to other clients between batches.
    #[inline]
    fn poll_schedule(&mut self, context: &mut Context) -> Poll<Action> {
        if !std::mem::take(&mut self.has_yielded) {
            // Polled once, this wakes the task after the runtime has polled the sockets.
            let _ = pin!(tokio::task::yield_now()).poll(context);
            return Poll::Pending;
        }
        if self.pipeline.has_long_running_command() {
            return Poll::Ready(Action::RunUnbatched);
        }
        self.is_in_batch = true;
        Poll::Ready(Action::JoinBatch {
            request_count: self.pipeline.batch.len(),
            byte_count: self.pipeline.batch.buffered_bytes(),
        })
    }

    /// Reads continue while the client is blocked, so that a disconnect is noticed.
    #[inline]
    fn poll_read(&mut self, context: &mut Context) -> Poll<io::Result<Option<Action>>> {
        self.release_input_buffer();
        if self.pipeline.batch.capacity() == 0 {
            ready!(self.socket.poll_readable(context))?;
        }
        let byte_count = ready!(self.socket.poll_receive(context, self.pipeline.get_input()))?;
        add_traffic(&self.daemon.process.traffic.bytes_read, &self.mailbox.traffic.bytes_read, byte_count);
        self.publish_input_bytes();
        if self.pipeline.exceeds_input_limit() {
            return Poll::Ready(Err(self.report_input_limit()));
        }
        match (byte_count, &self.state) {
            (0, ConnectionState::Running) if self.pipeline.is_backpressured(self.replies.unsent_bytes()) => {
                return Poll::Pending;
            }
            // The client may have half-closed the connection, and still expect its replies.
            (0, ConnectionState::Running) => self.state = ConnectionState::Closing(None),
            // The end of input will be read again when the task is done.
            (0, ConnectionState::AwaitingTask { may_block_forever: false, .. }) => return Poll::Pending,
            (0, ConnectionState::Blocked(_)) if self.is_waiting_briefly => return Poll::Pending,
            (0, _) if self.replies.has_pending_output() => {
                self.state = ConnectionState::Closing(None);
                return Poll::Ready(Ok(Some(Action::CancelWait)));
            }
            (0, _) => return Poll::Ready(Ok(Some(Action::Close))),
            _ => {}
        }
        Poll::Ready(Ok(None))
    }
}

/// Only one connection writes `connection_counter`, so that needs no atomic addition.
#[inline]
fn add_traffic(total_counter: &AtomicU64, connection_counter: &AtomicU64, byte_count: usize) {
    total_counter.fetch_add(byte_count as u64, Relaxed);
    connection_counter.store(connection_counter.load(Relaxed) + byte_count as u64, Relaxed);
}

fn sleep_until(unix_deadline: u64) -> Pin<Box<Sleep>> {
    Box::pin(tokio::time::sleep(Duration::from_millis(unix_deadline.saturating_sub(unix_millis()))))
}
