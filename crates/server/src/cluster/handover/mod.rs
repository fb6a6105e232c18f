//! Moves the keys of slots between two masters. The core decides when, and who owns the slots afterwards.
//!
//! | Module | Its job |
//! |---|---|
//! | `exporter`, `importer` | The source's and the target's side of a transfer, each on its own thread |
//! | `frame`, `link` | The connection between them |
//! | `transfer` | What such a thread shares with the server |
//! | `commands`, `status` | Redis's and Valkey's commands for atomic slot migration |
//! | `legacy` | `SETSLOT` and `MIGRATE` |

mod commands;
mod error;
mod exporter;
mod frame;
mod importer;
mod legacy;
mod link;
mod status;
mod transfer;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use kvd_cluster::{Action, HandoverId, HandoverState, HandoverStatus, Input, TransferOffer};
use kvd_config::Endpoint;
use kvd_engine::Engine;
use kvd_net::Client;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

pub use self::commands::COMMANDS;
use self::error::TransferError;
use self::frame::{Frame, Message};
pub use self::legacy::{OpenSlotMigration, format_open_slots};
use self::link::{Link, Waiter};
use self::transfer::{Phase, Progress, Transfer};
use super::bus::LinkKind;
use crate::Server;

/// As many as the core remembers.
const MAX_ENDED_TRANSFERS: usize = 1000;

/// The shell's state of all handovers.
#[derive(Default)]
pub struct Handovers {
    transfers: Mutex<Transfers>,
    open_slots: Mutex<legacy::OpenSlots>,
}

#[derive(Default)]
struct Transfers {
    running: HashMap<HandoverId, Arc<Transfer>>,
    ended: VecDeque<(HandoverId, Progress)>,
    /// The commands that wait for a handover to end.
    subscribers: Vec<(HandoverId, oneshot::Sender<HandoverState>)>,
}

impl Transfers {
    fn get_progress(&self, id: HandoverId) -> Progress {
        let ended =
            || self.ended.iter().rfind(|(other_id, _)| *other_id == id).map(|(_, progress)| *progress);
        self.running.get(&id).map(|transfer| *transfer.progress.lock()).or_else(ended).unwrap_or_default()
    }

    /// Returns the final state of the handover `id`. Call it under the engine lock, before that handover has ended.
    fn subscribe_to_end(&mut self, id: HandoverId) -> oneshot::Receiver<HandoverState> {
        let (sender, receiver) = oneshot::channel();
        self.subscribers.retain(|(_, sender)| !sender.is_closed());
        self.subscribers.push((id, sender));
        receiver
    }

    fn stop_transfer(&mut self, engine: &mut Engine, HandoverStatus { id, state, .. }: HandoverStatus) {
        if let Some(transfer) = self.running.remove(&id) {
            transfer.unblock_slots(engine);
            transfer.phase.send_replace(Phase::Stopped(match &state {
                HandoverState::Failed(error) => error.to_string(),
                _ => TransferError::Stopped.to_string(),
            }));
            self.ended.push_back((id, *transfer.progress.lock()));
            self.ended.drain(..self.ended.len().saturating_sub(MAX_ENDED_TRANSFERS));
        }
        for (_, sender) in self.subscribers.extract_if(.., |(other_id, _)| *other_id == id) {
            let _ = sender.send(state.clone());
        }
    }
}

/// Applies one of the core's actions for transfers.
pub fn apply_action(server: &Arc<Server>, engine: &mut Engine, action: Action) {
    let mut transfers = server.cluster().handovers.transfers.lock();
    match action {
        Action::StartExport(offer, address) => {
            let transfer = Arc::new(Transfer::new(offer.id, offer.slots.clone(), Phase::Running));
            transfers.running.insert(offer.id, transfer.clone());
            drop(transfers);
            spawn_transfer(server, transfer, move |server, waiter| {
                export_slots(server, waiter, offer, &address)
            });
        }
        Action::StartImport(id, _) => {
            if let Some(transfer) = transfers.running.get(&id) {
                transfer.phase.send_replace(Phase::Running);
            }
        }
        Action::StopTransfer(status) => transfers.stop_transfer(engine, *status),
        _ => {}
    }
}

/// Serves a transfer link that another master has opened. The transfer fails if `revocation` completes.
pub async fn serve_link(server: Arc<Server>, client: Client, revocation: impl Future<Output = ()>) {
    let mut link = Link::new(client);
    let mut revocation = std::pin::pin!(revocation);
    let first_frame = tokio::select! {
        biased;
        () = &mut revocation => return,
        frame = tokio::time::timeout(server.replication.get_timeout(), link.receive_frame()) => frame,
    };
    let offer = match first_frame {
        Ok(Ok(Frame::Message(Message::Offer(offer)))) => offer,
        Ok(Ok(_)) => return link.close_with_reason(TransferError::UnexpectedFrame.to_string()).await,
        Ok(Err(error)) => return link.close_with_reason(error.to_string()).await,
        Err(_) => return,
    };
    let transfer = Arc::new(Transfer::new(offer.id, offer.slots.clone(), Phase::Offered));
    {
        let running = &mut server.cluster().handovers.transfers.lock().running;
        if running.contains_key(&offer.id) {
            return;
        }
        running.insert(offer.id, transfer.clone());
    }
    server.handle_cluster_input(Input::TransferOffered(offer));
    spawn_transfer(&server, transfer.clone(), move |server, waiter| {
        let Err(error) = importer::run_import(server, waiter, &mut link);
        report_failure(server, waiter, Some(link), &error);
    });
    tokio::select! {
        () = transfer.wait_for_phase(Phase::is_stopped) => {}
        () = revocation => {
            server.handle_cluster_input(Input::TransferFailed(transfer.id, TransferError::Revoked.to_string()))
        }
    }
}

fn spawn_transfer(
    server: &Arc<Server>,
    transfer: Arc<Transfer>,
    run: impl FnOnce(&Arc<Server>, &Waiter) + Send + 'static,
) {
    let id = transfer.id;
    let waiter = Waiter { runtime: Handle::current(), transfer, timeout: server.replication.get_timeout() };
    let thread_server = server.clone();
    let result = std::thread::Builder::new().name("transfer".into()).spawn(move || {
        run(&thread_server, &waiter);
        kvd_storage::memory::flush_thread_state();
    });
    if let Err(error) = result {
        server.handle_cluster_input(Input::TransferFailed(id, TransferError::Thread(error).to_string()));
    }
}

fn export_slots(server: &Arc<Server>, waiter: &Waiter, offer: Box<TransferOffer>, address: &Endpoint) {
    let connect =
        async { server.log_in_to_bus(address, LinkKind::Transfer).await.map_err(TransferError::Connect) };
    let mut link = match waiter.block_on(connect) {
        Ok(client) => Link::new(client),
        Err(error) => return report_failure(server, waiter, None, &error),
    };
    match exporter::run_export(server, waiter, &mut link, offer) {
        Ok(()) => server.handle_cluster_input(Input::TransferReady(waiter.transfer.id)),
        Err(error) => {
            waiter.transfer.unblock_slots(&mut server.daemon.engine.blocking_lock());
            report_failure(server, waiter, Some(link), &error);
        }
    }
}

/// Tells the core and the other side why a transfer has ended.
fn report_failure(server: &Arc<Server>, waiter: &Waiter, link: Option<Link>, error: &TransferError) {
    let reason = match &*waiter.transfer.phase.borrow() {
        Phase::Stopped(reason) => reason.clone(),
        _ => error.to_string(),
    };
    server.handle_cluster_input(Input::TransferFailed(waiter.transfer.id, reason.clone()));
    if let Some(link) = link {
        waiter.runtime.spawn(link.close_with_reason(reason));
    }
}
