//! RESP2 and RESP3, parsed in place and encoded directly into a buffer.
//!
//! A server reads requests into a [`RequestBatch`] and writes replies to a [`Reply`]. A client writes with
//! [`encode_request`] and reads with [`Value::parse`].

#![warn(missing_docs)]

mod args;
mod batch;
mod buffer;
mod frame;
mod number;
mod quoting;
mod reply;
mod value;

pub use args::{Args, OwnedArgs, encode_request};
pub use batch::{Limits, ProtocolError, RequestBatch};
pub use buffer::{reserve_within, try_reserve_within};
pub use frame::FrameScanner;
pub use number::{FloatText, parse_f64, parse_i64, parse_u64};
pub use quoting::{UnbalancedQuotes, quote, split_args};
pub use reply::{DeferredHeader, Protocol, Reply};
pub use value::{MalformedReply, Value};
