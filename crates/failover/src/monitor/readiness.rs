//! Whether a sentinel has caught up with a group, so that a rolling update may stop the next one.

use std::time::Duration;

use super::probing::is_responsive;
use super::topology::Topology;
use crate::Time;
use crate::time::ms;

/// More than two hello periods. A node that is still missing then may be in a pod that starts only after this
/// one is ready.
const DISCOVERY_TIMEOUT: Duration = ms(5000);

/// Why a rolling update must wait for this sentinel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadinessError {
    /// The master rejects the sentinel's credentials.
    #[error("the master refuses its login; see sentinel auth-pass")]
    LoginRefused,
    /// The group is protected, and its master has not added the sentinel as a voter yet.
    #[error("it is not a voter yet")]
    NotVoter,
    /// The sentinel has not reached the master or a quorum of sentinels yet.
    #[error("it is still discovering the master and the other sentinels")]
    Discovering,
}

pub(super) fn check_ready(now: Time, topology: &Topology) -> Result<(), ReadinessError> {
    let master = topology.master();
    let status = master.control.status();
    if master.link.login_error().is_some() {
        return Err(ReadinessError::LoginRefused);
    }
    let is_caught_up = if let Some(configuration) = topology.configuration() {
        let serving_status = status.filter(|status| status.master_term.is_some());
        // Without a majority of its voters, the master adds none until enough new ones have started.
        let can_add_voters = serving_status
            .is_some_and(|status| status.connected_voter_count >= configuration.majority_size());
        if can_add_voters && !topology.voter.is_in_configuration() {
            return Err(ReadinessError::NotVoter);
        }
        serving_status.is_some() && topology.voter.is_in_configuration()
    } else {
        let is_master_unprotected =
            master.info.is_not_kvd() || status.is_some_and(|status| status.group_id.is_none());
        is_master_unprotected
            && is_responsive(now, master, topology.options.down_after)
            && 1 + topology.iter_usable_peers().count() >= topology.options.quorum
    };
    let has_timed_out = now >= topology.master_since + DISCOVERY_TIMEOUT;
    if is_caught_up || has_timed_out { Ok(()) } else { Err(ReadinessError::Discovering) }
}
