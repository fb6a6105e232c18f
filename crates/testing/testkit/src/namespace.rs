//! Network namespaces, which need root.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::sched::{CloneFlags, setns, unshare};

/// An anonymous network namespace. It is destroyed once this value is dropped and its processes have exited.
#[derive(Debug)]
pub struct NetworkNamespace(File);

impl NetworkNamespace {
    /// Creates a namespace that has only a loopback device, which is down.
    pub fn create() -> Self {
        let unshare_and_open = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("creating a network namespace needs root");
            Self::open_current()
        };
        std::thread::spawn(unshare_and_open).join().expect("cannot create a network namespace")
    }

    /// Returns a path that `ip link add ... netns PATH` accepts.
    pub fn get_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `action` in this namespace. The sockets, threads and processes that it creates stay there.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        let original_namespace = Self::open_current();
        self.attach_current_thread();
        let result = action();
        original_namespace.attach_current_thread();
        result
    }

    fn open_current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").expect("cannot open /proc/thread-self/ns/net"))
    }

    fn attach_current_thread(&self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("cannot enter a network namespace");
    }
}
