//! Applies the core's actions to the engine, in their order.

use std::sync::Arc;

use kvd_cluster::{Action, TermRouting};
use kvd_engine::Engine;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use super::{RequestResult, address, handover};
use crate::Server;

pub enum EngineAction {
    SetRouting(Box<TermRouting>),
    Handover(Action),
    /// A request has succeeded. Its client must find the routing that follows from it.
    Confirm(oneshot::Sender<RequestResult>),
}

pub async fn run_engine_actions(server: Arc<Server>, mut queue: UnboundedReceiver<EngineAction>) {
    let mut actions = Vec::new();
    while queue.recv_many(&mut actions, usize::MAX).await > 0 {
        let mut engine = server.daemon.engine.lock().await;
        for action in actions.drain(..) {
            match action {
                EngineAction::SetRouting(routing) => {
                    *server.cluster().routing.lock() = Some(routing.into());
                    server.apply_routing(&mut engine);
                }
                EngineAction::Handover(action) => handover::apply_action(&server, &mut engine, action),
                EngineAction::Confirm(responder) => drop(responder.send(Ok(()))),
            }
        }
    }
}

impl Server {
    /// Gives the engine the current routing. Call it after a change of role too, since the routing for a new term
    /// may arrive while the engine is still a replica.
    pub fn apply_routing(&self, engine: &mut Engine) {
        let Some(routing) = self.cluster.as_ref().and_then(|driver| driver.routing.lock().clone()) else {
            return;
        };
        let routing = routing.restrict_to_term(self.failover.get_master_term());
        engine.set_routing(routing.map_addresses(address::to_client_address));
    }
}
