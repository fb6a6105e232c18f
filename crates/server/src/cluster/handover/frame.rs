//! The format of a transfer link. The bus's login has settled its version.
//!
//! ```text
//! frame = kind: u8 | payload length: u32 | CRC-32C of the kind and the payload: u32 | payload
//! ```
//!
//! The payload is a JSON [`Message`], or the next bytes of the source's commands. Numbers are little-endian.

use std::io;

use crc_fast::{CrcAlgorithm, Digest};
use kvd_cluster::TransferOffer;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

const MESSAGE_KIND: u8 = b'M';
const COMMANDS_KIND: u8 = b'C';

/// An offer whose slots alternate between owners is the largest payload.
const MAX_PAYLOAD_BYTES: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The source's first message.
    Offer(Box<TransferOffer>),
    /// The target has emptied the slots.
    Accepted,
    /// Requests [`Message::Time`].
    GetTime,
    /// The target's expiry clock, in Unix milliseconds.
    Time(u64),
    /// How far the target's expiry clock is ahead of the source's, in milliseconds.
    ClockOffset(i64),
    /// How many keys the source has sent, and how many it expects to send in all.
    Progress { sent_key_count: u64, total_key_count: u64 },
    /// Requests [`Message::Committed`]. An end marker is sent while the slots are blocked.
    Commit { is_end_marker: bool },
    /// The target has committed all earlier commands.
    Committed,
    /// The sender has aborted the transfer for this reason.
    Failed(String),
}

#[derive(Debug)]
pub enum Frame {
    Message(Message),
    Commands(Vec<u8>),
}

/// Why no frame could be read.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the transfer link has closed: {0}")]
    Io(#[from] io::Error),
    #[error("a frame on the transfer link has the unknown kind {0}")]
    UnknownKind(u8),
    #[error("a frame on the transfer link has {0} bytes, but the limit is {MAX_PAYLOAD_BYTES}")]
    TooLarge(usize),
    #[error("a frame on the transfer link has a wrong checksum")]
    ChecksumMismatch,
    #[error("a message on the transfer link is not valid, at column {}", .0.column())]
    InvalidMessage(#[from] serde_json::Error),
}

fn compute_checksum(kind: u8, payload: &[u8]) -> u32 {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    digest.update(&[kind]);
    digest.update(payload);
    digest.finalize() as u32
}

fn encode_frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    let len = payload.len() as u32;
    [&[kind][..], &len.to_le_bytes(), &compute_checksum(kind, payload).to_le_bytes(), payload].concat()
}

pub fn encode_message(message: &Message) -> Vec<u8> {
    encode_frame(MESSAGE_KIND, &serde_json::to_vec(message).expect("a message has only text keys"))
}

pub fn encode_commands(commands: &[u8]) -> Vec<u8> {
    encode_frame(COMMANDS_KIND, commands)
}

pub async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> Result<Frame, FrameError> {
    let kind = reader.read_u8().await?;
    if ![MESSAGE_KIND, COMMANDS_KIND].contains(&kind) {
        return Err(FrameError::UnknownKind(kind));
    }
    let len = reader.read_u32_le().await? as usize;
    if len > MAX_PAYLOAD_BYTES {
        return Err(FrameError::TooLarge(len));
    }
    let checksum = reader.read_u32_le().await?;
    let mut payload = vec![0; len];
    reader.read_exact(&mut payload).await?;
    if checksum != compute_checksum(kind, &payload) {
        return Err(FrameError::ChecksumMismatch);
    }
    Ok(if kind == MESSAGE_KIND {
        Frame::Message(serde_json::from_slice(&payload)?)
    } else {
        Frame::Commands(payload)
    })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Returns how many frames precede the first error.
    async fn count_valid_frames(mut input: &[u8]) -> usize {
        let mut frame_count = 0;
        while read_frame(&mut input).await.is_ok() {
            frame_count += 1;
        }
        frame_count
    }

    #[tokio::test]
    async fn reading_stops_at_the_first_damaged_frame() {
        let frames = [
            encode_message(&Message::ClockOffset(-7)),
            encode_commands(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\nv\r\n"),
            encode_message(&Message::Commit { is_end_marker: true }),
        ];
        let valid_input = frames.concat();
        assert_eq!(count_valid_frames(&valid_input).await, frames.len());
        let mut rng = kvd_storage::Prng::seed_from_u64(1);
        for _ in 0..5000 {
            let mut input = valid_input.clone();
            let index = rng.random_range(0..input.len());
            match rng.random_range(0..3) {
                0 => input.truncate(index),
                1 => input[index] ^= rng.random_range(1..=u8::MAX),
                _ => input[index..].iter_mut().for_each(|byte| *byte ^= rng.random_range(1..=u8::MAX)),
            }
            let expected_count =
                (1..=frames.len()).filter(|&count| frames[..count].concat().len() <= index).count();
            assert_eq!(count_valid_frames(&input).await, expected_count, "{}", input.escape_ascii());
        }
    }
}
