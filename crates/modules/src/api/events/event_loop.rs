//! Callbacks for modules' file descriptors, and one-shot callbacks.
//!
//! Modules expect level-triggered readiness, so their descriptors are in an epoll instance of their own.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::PrivateData;
use super::scheduler::{
    RETRY_INTERVAL, can_run_background_work, get_scheduler, run_in_background, wake_scheduler,
};
use crate::prelude::*;

/// The bit of a mask and the epoll event, for reading and for writing.
const DIRECTIONS: [(c_int, c_int); 2] = [(1, libc::EPOLLIN), (2, libc::EPOLLOUT)];
const ALL_DIRECTIONS_MASK: c_int = 3;
const MAX_DESCRIPTOR_COUNT: RawFd = 1 << 24;
const MAX_EVENTS_PER_LOCK: usize = 64;

type DescriptorCallback = unsafe extern "C" fn(RawFd, PrivateData, c_int);
type OneShotCallback = unsafe extern "C" fn(PrivateData);

#[derive(Clone, Copy, Default)]
struct Registration {
    /// In the order of [`DIRECTIONS`].
    callbacks: [Option<DescriptorCallback>; 2],
    data: PrivateData,
}

struct Descriptors {
    /// Created for the first registration, and never closed.
    epoll: Option<RawFd>,
    registrations: BTreeMap<RawFd, Registration>,
}

static DESCRIPTORS: Mutex<Descriptors> =
    Mutex::new(Descriptors { epoll: None, registrations: BTreeMap::new() });
static ONE_SHOT_CALLBACKS: Mutex<VecDeque<(OneShotCallback, PrivateData)>> = Mutex::new(VecDeque::new());

fn create_epoll() -> io::Result<RawFd> {
    // SAFETY: it takes no pointer.
    let epoll = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) };
    if epoll < 0 {
        return Err(io::Error::last_os_error());
    }
    let _runtime = get_scheduler().runtime.enter();
    // SAFETY: the descriptor is open, and has no other owner that could close it.
    let registered_epoll =
        unsafe { AsyncFd::register_with_interest(OwnedFd::from_raw_fd(epoll), Interest::READABLE) };
    tokio::spawn(watch_descriptors(registered_epoll?));
    Ok(epoll)
}

/// Sets the callback of `descriptor` for the directions in `mask`, and its `data` unless that is `None`.
fn update_registration(
    descriptor: RawFd,
    mask: c_int,
    callback: Option<DescriptorCallback>,
    data: Option<PrivateData>,
) -> io::Result<()> {
    let mut descriptors = DESCRIPTORS.lock();
    let epoll = descriptors.epoll.map_or_else(create_epoll, Ok)?;
    descriptors.epoll = Some(epoll);
    let mut registration = descriptors.registrations.get(&descriptor).copied().unwrap_or_default();
    registration.data = data.unwrap_or(registration.data);
    let mut event = libc::epoll_event { events: 0, u64: descriptor as u64 };
    for (slot, (bit, epoll_bit)) in registration.callbacks.iter_mut().zip(DIRECTIONS) {
        *slot = if mask & bit != 0 { callback } else { *slot };
        event.events |= if slot.is_some() { epoll_bit as u32 } else { 0 };
    }
    let is_watched = event.events != 0;
    // SAFETY: `event` is valid for the call. The kernel checks the descriptors.
    let mut control = |operation| unsafe { libc::epoll_ctl(epoll, operation, descriptor, &mut event) } == 0;
    // Closing a descriptor removes it from the instance, so the registration does not say whether it is there.
    control(libc::EPOLL_CTL_DEL);
    descriptors.registrations.remove(&descriptor);
    if is_watched {
        control(libc::EPOLL_CTL_ADD).then_some(()).ok_or_else(io::Error::last_os_error)?;
        descriptors.registrations.insert(descriptor, registration);
    }
    Ok(())
}

fn change_registration(descriptor: RawFd, mask: c_int, update: impl FnOnce() -> io::Result<()>) -> c_int {
    if !(0..MAX_DESCRIPTOR_COUNT).contains(&descriptor) {
        return fail_with(libc::ERANGE);
    } else if mask & !ALL_DIRECTIONS_MASK != 0 {
        return fail_with(libc::EINVAL);
    }
    let errno = update().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EINVAL), |()| 0);
    set_errno(errno);
    to_status(errno == 0)
}

pub(super) extern "C" fn add_descriptor(
    descriptor: RawFd,
    mask: c_int,
    callback: Option<DescriptorCallback>,
    data: PrivateData,
) -> c_int {
    change_registration(descriptor, mask, || match callback {
        Some(_) => update_registration(descriptor, mask, callback, Some(data)),
        None => Err(io::Error::from_raw_os_error(libc::EINVAL)),
    })
}

pub(super) extern "C" fn delete_descriptor(descriptor: RawFd, mask: c_int) -> c_int {
    // The module may have closed it, and delete its directions one at a time.
    change_registration(descriptor, mask, || update_registration(descriptor, mask, None, None).or(Ok(())))
}

async fn watch_descriptors(epoll: AsyncFd<OwnedFd>) {
    while let Ok(mut readiness) = epoll.readable().await {
        let event_count = {
            let mut engine = get_scheduler().daemon.engine.lock().await;
            can_run_background_work(&mut engine).then(|| run_ready_callbacks(&mut engine, epoll.as_raw_fd()))
        };
        match event_count {
            None => tokio::time::sleep(RETRY_INTERVAL).await,
            Some(0) => readiness.clear_ready(),
            Some(_) => tokio::task::yield_now().await,
        }
    }
}

/// Returns the number of descriptors that were ready.
fn run_ready_callbacks(engine: &mut Engine, epoll: RawFd) -> usize {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; MAX_EVENTS_PER_LOCK];
    // SAFETY: `events` has room for that many events.
    let event_count =
        unsafe { libc::epoll_wait(epoll, events.as_mut_ptr(), MAX_EVENTS_PER_LOCK as c_int, 0) };
    let events = &events[..event_count.max(0) as usize];
    for event in events {
        let descriptor = event.u64 as RawFd;
        let is_ready = |epoll_bit| event.events as c_int & (epoll_bit | libc::EPOLLERR | libc::EPOLLHUP) != 0;
        let mask = DIRECTIONS.iter().map(|&(bit, epoll_bit)| if is_ready(epoll_bit) { bit } else { 0 }).sum();
        for (index, _) in DIRECTIONS.iter().enumerate().filter(|(_, (bit, _))| mask & bit != 0) {
            // An earlier callback may have deleted it.
            let registration = DESCRIPTORS.lock().registrations.get(&descriptor).copied().unwrap_or_default();
            if let Some(callback) = registration.callbacks[index] {
                // SAFETY: the module has registered `callback` with this data, and must delete it before it is
                // unloaded.
                run_without_context(engine, || unsafe { callback(descriptor, registration.data, mask) });
            }
        }
    }
    events.len()
}

fn run_without_context(engine: &mut Engine, callback: impl FnOnce()) {
    run_in_background(engine, Module::get_placeholder(), |engine| lend_engine(engine, callback));
}

pub(super) extern "C" fn add_one_shot(callback: Option<OneShotCallback>, data: PrivateData) -> c_int {
    let Some(callback) = callback else { return fail_with(libc::EINVAL) };
    ONE_SHOT_CALLBACKS.lock().push_back((callback, data));
    wake_scheduler();
    set_errno(0);
    OK
}

pub(super) fn has_one_shot_callbacks() -> bool {
    !ONE_SHOT_CALLBACKS.lock().is_empty()
}

/// The callbacks that these add are left to the next call.
pub(super) fn run_one_shot_callbacks(engine: &mut Engine) {
    let callbacks = std::mem::take(&mut *ONE_SHOT_CALLBACKS.lock());
    for (callback, data) in callbacks {
        // SAFETY: the module has queued `callback` with `data`.
        run_without_context(engine, || unsafe { callback(data) });
    }
}
