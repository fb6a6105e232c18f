//! A protected group: shipped `Node`s and `Acceptor`s, and an adversary with a budget of faults.
//!
//! Without faults, the group runs its jobs in FIFO order, and the clock ticks when there are none. The
//! adversary may inject a fault before any job and any tick. It may clear all faults before any tick, and
//! must do so after `tick_count`. The group then has to recover. So a check is exhaustive in the timing of
//! the faults, and other job orders arise only from faults that block some jobs.

mod history;
mod network;
mod sentinel;
mod server;
mod state;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use stateright::{Chooser, Model, Property};

pub use self::history::*;
pub use self::network::Actor;
use self::state::GroupState;
use crate::{AGREEMENT, Report, build_checker};

#[derive(Clone, Debug)]
pub struct GroupModel {
    pub server_count: usize,
    pub sentinel_count: usize,
    /// Whether the adversary starts once all servers are members, or when the servers start.
    pub is_bootstrapped: bool,
    /// These are injected first, and do not count against `fault_budget`.
    pub initial_faults: Vec<Fault>,
    /// The faults that the adversary may inject, up to `fault_budget` times within `tick_count` ticks.
    pub faults: Vec<Fault>,
    pub fault_budget: u8,
    pub tick_count: u32,
    pub mutation: Option<Mutation>,
}

/// The number is a server's index, or a sentinel's in `LoseAcceptorState` and `AbortBootstrap`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Blocks the channel of the next job: one direction of a link, or a timer, an engine, a state file or an
    /// AOF.
    Stall,
    /// Breaks the connection of the next packet.
    Reset,
    /// Ends the oldest stall, isolation, pause or crash.
    Resume,
    Isolate(Actor),
    /// The master reaches no other server, and the sentinels report that those reach each other, whether or not
    /// they do.
    LoseReplicas(usize),
    Pause(usize),
    /// The server stays down.
    Crash(usize, CrashKind),
    Restart(usize, CrashKind),
    /// A clean shutdown, followed by a reboot that syncs nothing.
    Shutdown(usize),
    /// It syncs as at the end of a clean shutdown, and keeps running.
    FinalSync(usize),
    /// It asks to be removed, as at the start of a clean shutdown.
    RequestRemoval(usize),
    Promote(usize),
    /// A promotion by a sentinel that considers all other members down.
    PromoteAsSoleMember(usize),
    Force(usize),
    /// FORCE without the voters.
    ForceWithoutQuorum(usize),
    Switchover(usize),
    /// A write in addition to the one that every master executes at every tick.
    Write(usize),
    /// Changes `sync-timeout`, which limits the lease.
    ChangeLease(usize),
    /// Changes `sync-read-lease` from its initial value to the maximum, then to zero, and back.
    ChangeReadLease(usize),
    ToggleProtection(usize),
    LoseAcceptorState(usize),
    /// The sentinel considers the master down, and aborts the bootstrap that it has acknowledged.
    AbortBootstrap(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CrashKind {
    Process,
    Power,
    Disk,
}

/// An injected bug: the shell violates its contract with the node. A check must detect it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mutation {
    IgnoresLease,
    KeepsPendingReplies,
    AcknowledgesBeforeAofWrite,
    ReplicaAcknowledgesBeforeSync,
    MasterRepliesBeforeSync,
    BootIdIsReused,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    group: GroupState,
    fault_budget: u8,
    last_tick: u32,
    are_faults_cleared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Advance,
    Inject(Fault),
    ClearFaults,
}

impl Fault {
    /// The actor that the fault affects first. Its order relative to other actors' jobs makes no difference.
    fn target(self) -> Option<Actor> {
        use Fault::*;
        match self {
            Stall | Reset | Resume | Isolate(_) => None,
            LoseAcceptorState(index) | AbortBootstrap(index) => Some(Actor::Sentinel(index)),
            Pause(index)
            | Crash(index, _)
            | Restart(index, _)
            | Shutdown(index)
            | FinalSync(index)
            | RequestRemoval(index)
            | Promote(index)
            | PromoteAsSoleMember(index)
            | Force(index)
            | ForceWithoutQuorum(index)
            | Switchover(index)
            | LoseReplicas(index)
            | Write(index)
            | ChangeLease(index)
            | ChangeReadLease(index)
            | ToggleProtection(index) => Some(Actor::Server(index)),
        }
    }
}

impl GroupModel {
    pub fn check(self) -> Report {
        Report::from_checker(build_checker(self).spawn_dfs())
    }

    /// Takes random paths until it has visited this many states.
    pub fn sample(self, seed: u64, state_count: usize) -> Report {
        Report::from_checker(
            build_checker(self).target_state_count(state_count).spawn_simulation(seed, BiasedChooser),
        )
    }

    fn iter_enabled_faults(&self, state: &State) -> impl Iterator<Item = Fault> {
        let channel = state.group.peek_channel();
        let is_applicable = move |fault: &Fault| match (channel, fault) {
            (None, _) => true,
            (Some(channel), Fault::Isolate(actor)) => {
                !channel.is_local() && [channel.from, channel.to].contains(actor)
            }
            (Some(channel), _) => fault.target().is_none_or(|target| target == channel.to),
        };
        let faults = self.faults.iter().copied().filter(|_| state.fault_budget > 0);
        faults.filter(is_applicable).filter(|fault| state.group.is_fault_enabled(*fault))
    }
}

macro_rules! findings {
    ($kind:ident, $expected:literal, $($name:ident),+) => {
        [$(Property::$kind($name, |_, state: &State| state.group.history.observed_properties.contains($name) == $expected)),+]
    };
}

impl Model for GroupModel {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        let mut group = GroupState::new(self.server_count, self.sentinel_count, self.mutation);
        if self.is_bootstrapped {
            group.clear_faults_and_recover();
            group.history.observed_properties.remove(MEMBER_ADDITION);
        }
        self.initial_faults.iter().for_each(|fault| group.inject(*fault));
        vec![State {
            last_tick: group.tick_count + self.tick_count,
            group,
            fault_budget: self.fault_budget,
            are_faults_cleared: false,
        }]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        if state.are_faults_cleared {
            return;
        }
        let is_idle = state.group.peek_channel().is_none();
        // With nothing blocked and no fault budget, waiting would only delay the same recovery.
        let is_exhausted = state.fault_budget == 0 && state.group.network.delivery_faults.is_empty();
        steps.extend(
            (!is_idle || state.group.tick_count < state.last_tick && !is_exhausted).then_some(Step::Advance),
        );
        steps.extend(is_idle.then_some(Step::ClearFaults));
        steps.extend(self.iter_enabled_faults(state).map(Step::Inject));
    }

    fn next_state(&self, previous: &State, step: Step) -> Option<State> {
        let mut state = previous.clone();
        match step {
            Step::Advance => state.group.step(),
            Step::Inject(fault) => {
                state.fault_budget -= 1;
                state.group.inject(fault);
            }
            Step::ClearFaults => {
                state.are_faults_cleared = true;
                state.group.clear_faults_and_recover();
            }
        }
        while state.group.peek_channel().is_some() && self.iter_enabled_faults(&state).next().is_none() {
            state.group.step();
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        #[rustfmt::skip]
        let invariants = findings!(always, false,
            AGREEMENT, MEMBERS_IN_SYNC, NO_STALE_READS, SINGLE_MASTER, SOLE_MEMBER_IS_DURABLE, BOOTSTRAP_ACKNOWLEDGED, RECOVERY);
        #[rustfmt::skip]
        let scenarios = findings!(sometimes, true,
            PROMOTION, CHAINED_PROMOTION, RECOVERED_MEMBER_PROMOTION, STALE_MASTER, MEMBER_REMOVAL, MEMBER_ADDITION, CATCH_UP, CLEAN_SHUTDOWN, LEASE_CHANGE, LEASE_RENEWAL, VOTER_CHANGE, FORCED_RECONFIGURATION, PROTECTION_DISABLED,
            ALL_MEMBERS_LOSE_WRITES, FORCE_REQUIRED, NEW_MASTER_WITHOUT_VOTERS);
        invariants.into_iter().chain(scenarios).collect()
    }
}

/// Prefers steps without a fault. A uniform choice would spend the budget in the first few steps.
#[derive(Clone)]
struct BiasedChooser;

impl Chooser<GroupModel> for BiasedChooser {
    /// With the odds against a fault at each step of this path.
    type State = (Xoshiro256PlusPlus, u32);

    fn new_state(&self, seed: u64) -> Self::State {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let fault_odds = random.random_range(4..40);
        (random, fault_odds)
    }

    fn choose_initial_state(&self, _: &mut Self::State, _: &[State]) -> usize {
        0
    }

    fn choose_action(&self, (random, fault_odds): &mut Self::State, _: &State, steps: &[Step]) -> usize {
        if random.random_ratio(1, *fault_odds) { random.random_range(0..steps.len()) } else { 0 }
    }
}
