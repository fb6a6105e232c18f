//! Cluster mode, on an engine whose routes and clock the tests set. The keys `a`, `b` and `c` are in the slots
//! 15495, 3300 and 7365.

mod handover;
mod holds;
mod keys;
mod node;
mod routing;
mod sessions;
