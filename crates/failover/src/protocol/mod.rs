//! What servers and sentinels exchange: control messages, events and ids.

pub(crate) mod connectivity;
pub(crate) mod control;
pub(crate) mod event;
pub(crate) mod id;
pub(crate) mod protection;
pub(crate) mod reason;
pub(crate) mod write_blocker;
