//! Moves the keys of a handover from one master to another.

use std::time::Duration;

use kvd_cluster::{HandoverId, HandoverStatus, Input, TransferOffer};
use kvd_failover::node::BarrierView;
use kvd_failover::{Endpoint, Term};
use kvd_slots::SlotSet;

use super::ClusterJob;
use crate::cluster::{MODEL_SLOT_COUNT, get_first_slot};
use crate::kvd::{Job, Mutation};
use crate::ms;
use crate::simulation::{Node, Sim};
use crate::sockets::{Packet, Service, SocketId, SocketUsage};
use crate::write_history::Write;

const TRANSFER_TIMEOUT: Duration = ms(3000);

pub(crate) enum TransferFrame {
    Offer(Box<TransferOffer>),
    Accept,
    /// The last write of a model slot, from the snapshot or from the stream.
    Keys(usize, Write),
    EndMarker,
    Ready,
}

pub(super) struct Transfer {
    id: HandoverId,
    slots: SlotSet,
    socket_id: SocketId,
    state: State,
}

enum State {
    Connecting(Box<TransferOffer>),
    /// On both sides, until the target's core accepts the offer.
    Offered,
    Exporting,
    /// The end marker has been sent.
    Blocked,
    /// With the term in which the import began.
    Importing(Term),
    /// The target waits for the commit of this offset.
    Committing(Term, u64),
    /// The link is of no more use, and the core has yet to end the handover.
    Closed {
        is_blocked: bool,
    },
}

impl Transfer {
    fn has_slot(&self, slot_index: usize) -> bool {
        self.slots.contains(get_first_slot(slot_index))
    }

    fn is_blocked(&self) -> bool {
        matches!(self.state, State::Blocked | State::Closed { is_blocked: true })
    }
}

impl Sim {
    fn find_transfer(&mut self, node: Node, id: HandoverId) -> Option<&mut Transfer> {
        self.cluster_process_mut(node).transfers.iter_mut().find(|transfer| transfer.id == id)
    }

    fn add_transfer(&mut self, node: Node, transfer: Transfer) {
        self.schedule_job(TRANSFER_TIMEOUT, node, Job::Cluster(ClusterJob::TransferTimeout(transfer.id)));
        self.cluster_process_mut(node).transfers.push(transfer);
    }

    fn send_transfer_frame(&mut self, socket_id: SocketId, frame: TransferFrame) {
        self.critical_step_count += 1;
        self.send_packet(socket_id, Packet::Transfer(frame));
    }

    pub(super) fn is_slot_blocked(&self, node: Node, slot_index: usize) -> bool {
        let transfers = &self.cluster_process(node).transfers;
        transfers.iter().any(|transfer| transfer.is_blocked() && transfer.has_slot(slot_index))
    }

    pub(super) fn start_export(&mut self, node: Node, offer: Box<TransferOffer>, endpoint: &Endpoint) {
        let address = self.resolve_address(endpoint);
        let socket_id = self.open_socket(node, address, SocketUsage::Transfer, Service::Transfer);
        let (id, slots) = (offer.id, offer.slots.clone());
        self.add_transfer(node, Transfer { id, slots, socket_id, state: State::Connecting(offer) });
    }

    pub(super) fn start_import(&mut self, node: Node, id: HandoverId) {
        let Some(term) = self.get_serving_term(node) else {
            return self.fail_transfer(node, id, "no master");
        };
        let transfer =
            self.find_transfer(node, id).filter(|transfer| matches!(transfer.state, State::Offered));
        let Some(transfer) = transfer else { return };
        transfer.state = State::Importing(term);
        let (socket_id, slots) = (transfer.socket_id, transfer.slots.clone());
        self.remove_keys(node, |index| slots.contains(get_first_slot(index)));
        self.send_transfer_frame(socket_id, TransferFrame::Accept);
    }

    pub(super) fn stop_transfer(&mut self, node: Node, status: HandoverStatus) {
        let transfers = &mut self.cluster_process_mut(node).transfers;
        for transfer in Vec::from_iter(transfers.extract_if(.., |transfer| transfer.id == status.id)) {
            self.close(transfer.socket_id);
        }
        self.cluster.ended_handovers.push(status);
        self.retry_held_commands(node);
    }

    pub(super) fn fail_transfer(&mut self, node: Node, id: HandoverId, reason: &str) {
        let transfer =
            self.find_transfer(node, id).filter(|transfer| !matches!(transfer.state, State::Closed { .. }));
        let Some(transfer) = transfer else { return };
        transfer.state = State::Closed { is_blocked: transfer.is_blocked() };
        let socket_id = transfer.socket_id;
        self.close(socket_id);
        self.schedule_cluster_input(node, Input::TransferFailed(id, reason.into()));
    }

    fn get_serving_term(&self, node: Node) -> Option<Term> {
        self.get_node(node).get_master_term().filter(|_| self.process(node).is_master)
    }

    pub(super) fn forward_write(&mut self, node: Node, slot_index: usize, slot_write: Write) {
        let mut transfers = self.cluster_process(node).transfers.iter();
        let export = transfers
            .find(|transfer| matches!(transfer.state, State::Exporting) && transfer.has_slot(slot_index));
        if let Some(export) = export.filter(|_| self.mutation != Some(Mutation::OmitsWritesFromTransfer)) {
            self.send_transfer_frame(export.socket_id, TransferFrame::Keys(slot_index, slot_write));
        }
    }

    pub(super) fn block_slots(&mut self, node: Node, id: HandoverId) {
        if let Some(export) =
            self.find_transfer(node, id).filter(|transfer| matches!(transfer.state, State::Exporting))
        {
            export.state = State::Blocked;
            let socket_id = export.socket_id;
            self.trace(format_args!("{node:?} blocks the slots of {id:.8}"));
            self.send_transfer_frame(socket_id, TransferFrame::EndMarker);
            self.speed_up_clients();
        }
    }

    pub(in crate::kvd) fn receive_transfer(&mut self, node: Node, socket_id: SocketId, packet: Packet) {
        if let Packet::Transfer(TransferFrame::Offer(offer)) = packet {
            let (id, slots) = (offer.id, offer.slots.clone());
            self.add_transfer(node, Transfer { id, slots, socket_id, state: State::Offered });
            return self.step_cluster(node, Input::TransferOffered(offer));
        }
        let term = self.get_serving_term(node);
        let last_write = self.process(node).data.last_write;
        let transfers = &mut self.cluster_process_mut(node).transfers;
        let Some(transfer) = transfers.iter_mut().find(|transfer| transfer.socket_id == socket_id) else {
            return;
        };
        let id = transfer.id;
        match (packet, &transfer.state) {
            (Packet::Accepted, State::Connecting(offer)) => {
                let frame = TransferFrame::Offer(offer.clone());
                transfer.state = State::Offered;
                self.send_transfer_frame(socket_id, frame);
            }
            (Packet::Transfer(TransferFrame::Accept), State::Offered) if term.is_some() => {
                transfer.state = State::Exporting;
                for index in Vec::from_iter((0..MODEL_SLOT_COUNT).filter(|index| transfer.has_slot(*index))) {
                    self.send_transfer_frame(
                        socket_id,
                        TransferFrame::Keys(index, self.get_slot_data(last_write)[index]),
                    );
                }
                self.schedule_cluster_job(
                    self.kvd(node).settings.full_sync_time,
                    node,
                    ClusterJob::BlockSlots(id),
                );
            }
            (Packet::Transfer(TransferFrame::Keys(index, slot_write)), &State::Importing(import_term))
                if term == Some(import_term) =>
            {
                self.write_slots(node, |data| data[index] = slot_write);
            }
            (Packet::Transfer(TransferFrame::EndMarker), &State::Importing(import_term)) => {
                transfer.state = State::Committing(import_term, last_write.offset);
                self.poll_imports(node);
            }
            (Packet::Transfer(TransferFrame::Ready), State::Blocked) => {
                transfer.state = State::Closed { is_blocked: true };
                self.step_cluster(node, Input::TransferReady(id));
            }
            _ => self.fail_transfer(node, id, "the link has closed, or the master has changed"),
        }
    }

    /// Reports each import whose end marker is committed. Call it when the commit barrier has changed.
    pub(in crate::kvd) fn poll_imports(&mut self, node: Node) {
        for index in 0..self.cluster_process(node).transfers.len() {
            let Transfer { id, socket_id, ref state, .. } = self.cluster_process(node).transfers[index];
            let &State::Committing(term, offset) = state else { continue };
            let is_committed = self.read_barrier(node).committed_offset() >= offset;
            let is_only_member =
                self.get_node(node).configuration().is_some_and(|known| known.replicas.is_empty());
            if self.get_serving_term(node) != Some(term)
                || is_only_member && self.kvd(node).disk_fault.is_some()
            {
                self.fail_transfer(node, id, "the keys cannot be committed");
            } else if is_committed || self.mutation == Some(Mutation::ReportsReadyBeforeCommit) {
                if is_only_member {
                    let disk = &mut self.kvd_mut(node).disk;
                    disk.sync_to(disk.appended_count());
                }
                self.trace(format_args!("{node:?} is ready for {id:.8}"));
                self.record_committed_import(node, offset);
                self.cluster_process_mut(node).transfers[index].state = State::Closed { is_blocked: false };
                self.schedule_job(
                    Duration::ZERO,
                    node,
                    Job::Cluster(ClusterJob::Input(Input::TransferReady(id))),
                );
                self.send_transfer_frame(socket_id, TransferFrame::Ready);
            }
        }
    }
}
