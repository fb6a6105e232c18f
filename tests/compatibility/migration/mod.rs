//! Migration between Redis or Valkey and kvd, one process at a time, while clients write.

mod preflight;
mod procedure;
mod rollback;
mod sentinels;
mod switchover_check;
mod tools;
