//! Makes a source reject writes, so that no client that still uses it gets a write acknowledged.
//!
//! The fence is an unattainable `min-replicas-to-write`. Unlike a pause it survives a failover and a restart,
//! and it gives clients an error.

use kvd_config::Endpoint;
use kvd_resp::Value;

use super::source::Source;
use crate::Error;
use crate::session::Session;

/// The fence adds this to the setting, so that removing the fence needs no other state.
const FENCE_REPLICA_COUNT: i64 = 1_000_000;
const COUNT_SETTING: &str = "min-replicas-to-write";
/// While it is 0, [`COUNT_SETTING`] has no effect.
const LAG_SETTING: &str = "min-replicas-max-lag";
const DEFAULT_LAG_SECONDS: &str = "10";

async fn query_setting(session: &mut Session, name: &str) -> Result<i64, Error> {
    let reply = session.call(&["CONFIG", "GET", name]).await?;
    reply
        .get_field(name)
        .and_then(Value::as_i64)
        .ok_or_else(|| session.build_reply_error("CONFIG GET", &reply))
}

async fn set_replica_count(session: &mut Session, replica_count: i64) -> Result<(), Error> {
    session.call(&["CONFIG", "SET", COUNT_SETTING, &replica_count.to_string()]).await.map(drop)
}

/// Returns a node that is fenced. Fails if the user cannot fence every node.
pub(super) async fn find_fenced_node(source: &Source) -> Result<Option<Endpoint>, Error> {
    for address in source.iter_addresses() {
        let mut session = source.connector.connect_to_server(address).await?;
        match query_setting(&mut session, COUNT_SETTING).await? {
            FENCE_REPLICA_COUNT.. => return Ok(Some(address.clone())),
            replica_count => set_replica_count(&mut session, replica_count).await?,
        }
    }
    Ok(None)
}

pub(super) async fn fence_nodes(source: &Source) -> Result<(), Error> {
    for address in source.iter_addresses() {
        let mut session = source.connector.connect_to_server(address).await?;
        if query_setting(&mut session, LAG_SETTING).await? == 0 {
            set_replica_count(&mut session, FENCE_REPLICA_COUNT).await?;
            session.call(&["CONFIG", "SET", LAG_SETTING, DEFAULT_LAG_SECONDS]).await?;
        } else {
            let replica_count = query_setting(&mut session, COUNT_SETTING).await? % FENCE_REPLICA_COUNT;
            set_replica_count(&mut session, FENCE_REPLICA_COUNT + replica_count).await?;
        }
    }
    Ok(())
}

/// Writes the fence to the config files. Returns the errors of the nodes that would lose it in a restart.
pub(super) async fn persist_fence(source: &Source) -> Vec<Error> {
    let replies = source.connector.call_servers(source.iter_addresses(), &["CONFIG", "REWRITE"]).await;
    replies.into_iter().filter_map(Result::err).collect()
}

/// Removes the fence from every node that replies. Returns the errors of the others.
pub(super) async fn unfence_nodes(source: &Source, is_persisted: bool) -> Vec<Error> {
    let mut errors = Vec::new();
    for address in source.iter_addresses() {
        let unfence_node = async {
            let mut session = source.connector.connect_to_server(address).await?;
            let replica_count = query_setting(&mut session, COUNT_SETTING).await?;
            if replica_count >= FENCE_REPLICA_COUNT {
                set_replica_count(&mut session, replica_count - FENCE_REPLICA_COUNT).await?;
                if is_persisted {
                    // A node that cannot rewrite its file has not stored the fence either.
                    session.try_call(&["CONFIG", "REWRITE"]).await?;
                }
            }
            Ok::<_, Error>(())
        };
        errors.extend(unfence_node.await.err());
    }
    errors
}
