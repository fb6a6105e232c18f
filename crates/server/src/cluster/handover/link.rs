//! A transfer link, for a thread outside the runtime.
//!
//! Each side has its own thread, since encoding and parsing would delay the clients of an I/O thread.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use kvd_net::{Client, Socket};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Chain, ReadHalf, WriteHalf};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::error::{Result, TransferError};
use super::frame::{self, Frame, FrameError, Message};
use super::transfer::{Phase, Transfer};

/// The target holds its engine for at most the commands that end in one frame.
const COMMANDS_FRAME_BYTES: usize = 128 * 1024;

/// How long a side that has failed waits for the other to read the reason.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

const MAX_REASON_CHARS: usize = 512;

/// Blocks a thread until a future is complete, the transfer is stopped or the timeout has passed.
#[derive(Clone)]
pub struct Waiter {
    pub runtime: Handle,
    pub transfer: Arc<Transfer>,
    pub timeout: Duration,
}

impl Waiter {
    pub fn block_on<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = self.transfer.wait_for_phase(Phase::is_stopped) => Err(TransferError::Stopped),
                result = timeout(self.timeout, future) => result.or(Err(TransferError::TimedOut(self.timeout)))?,
            }
        })
    }
}

pub struct Link {
    reader: BufReader<Chain<Cursor<Vec<u8>>, ReadHalf<Socket>>>,
    writer: WriteHalf<Socket>,
}

impl Link {
    pub fn new(client: Client) -> Self {
        let (socket, buffered_input) = client.into_parts();
        let (reader, writer) = tokio::io::split(socket);
        Self { reader: BufReader::new(Cursor::new(buffered_input).chain(reader)), writer }
    }

    /// Returns [`Message::Failed`] as an error.
    pub async fn receive_frame(&mut self) -> Result<Frame> {
        match frame::read_frame(&mut self.reader).await? {
            Frame::Message(Message::Failed(reason)) => {
                let printable_chars = reason.chars().filter(|char| !char.is_control());
                Err(TransferError::Remote(printable_chars.take(MAX_REASON_CHARS).collect()))
            }
            frame => Ok(frame),
        }
    }

    /// Completes once a frame has begun to arrive, or the link has closed. It consumes nothing.
    async fn wait_for_input(&mut self) {
        let _ = self.reader.fill_buf().await;
    }

    /// Only one side sends at a time, so any input means that the other side has failed.
    async fn send_frame(&mut self, bytes: &[u8]) -> Result {
        let write = async {
            self.writer.write_all(bytes).await?;
            self.writer.flush().await
        };
        tokio::select! {
            biased;
            result = write => return Ok(result.map_err(FrameError::Io)?),
            _ = self.reader.fill_buf() => {}
        }
        self.receive_frame().await.and(Err(TransferError::UnexpectedFrame))
    }

    pub async fn send_message(&mut self, message: Message) -> Result {
        self.send_frame(&frame::encode_message(&message)).await
    }

    /// Fails at once if the target has reported a failure.
    pub fn send_commands(&mut self, waiter: &Waiter, commands: &[u8]) -> Result {
        commands.chunks(COMMANDS_FRAME_BYTES).try_for_each(|chunk| {
            waiter.block_on(async {
                tokio::select! {
                    biased;
                    () = self.wait_for_input() => self.receive_frame().await.and(Err(TransferError::UnexpectedFrame)),
                    () = std::future::ready(()) => self.send_frame(&frame::encode_commands(chunk)).await,
                }
            })
        })
    }

    /// Sends `reason`, and discards input until the other side closes the link. Closing a socket with unread input
    /// would reset the connection, and could lose the reason.
    pub async fn close_with_reason(mut self, reason: String) {
        let _ = timeout(LINGER_TIMEOUT, async {
            self.writer.write_all(&frame::encode_message(&Message::Failed(reason))).await?;
            self.writer.shutdown().await?;
            tokio::io::copy_buf(&mut self.reader, &mut tokio::io::sink()).await
        })
        .await;
    }
}
