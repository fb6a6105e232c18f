//! The challenge by which the sender of a hello proves that it knows the password, before the password is
//! sent to it.
//!
//! A proof is an HMAC of the challenger's nonce and the prover's address. A sentinel gives one only for an
//! address that it has announced itself, so a program at another address cannot relay the challenge.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use kvd_engine::{Engine, Result, err, hash_password};
use kvd_failover::Endpoint;
use kvd_net::Client;
use kvd_resp::{Args, Value};
use parking_lot::Mutex;
use ring::{hmac, pbkdf2};

use crate::commands::decode_argument;
use crate::shared_state::Sentinel;

/// Also identifies the version of the proof.
const SALT: &[u8] = b"kvsentinel password proof 1";
/// Any client can request a proof, so testing a password against one must cost more than trying it with
/// `AUTH`.
const ITERATION_COUNT: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
/// Replies are padded to a multiple of this, so that they do not show whether a user exists.
const PROOF_COUNT_MULTIPLE: usize = 4;

type PasswordHash = [u8; 64];

/// Clones share their state.
#[derive(Clone, Default)]
pub(crate) struct Proofs {
    announced_addresses: Arc<Mutex<BTreeSet<Endpoint>>>,
    keys: Arc<Mutex<BTreeMap<PasswordHash, hmac::Key>>>,
}

impl Proofs {
    pub fn add_announced_address(&self, address: &Endpoint) {
        self.announced_addresses.lock().insert(address.clone());
    }

    pub fn clear_announced_addresses(&self) {
        self.announced_addresses.lock().clear();
    }

    /// Whether the node on `client`, which was connected to as `address`, proves that it knows `password`.
    pub async fn verify_peer(
        &self,
        client: &mut Client,
        address: &Endpoint,
        user: &[u8],
        password: &[u8],
    ) -> io::Result<bool> {
        let nonce = rand::random::<[u8; 32]>();
        let address = address.to_string();
        let user = if user.is_empty() { b"default" } else { user };
        let reply = client.call(&[b"SENTINEL", &b"PROVE"[..], address.as_bytes(), user, &nonce]).await?;
        let key = self.derive_key(&hash_password(password));
        let message = create_message(&address, &nonce);
        let mut proofs = reply.as_list().unwrap_or_default().iter().filter_map(Value::as_bytes);
        Ok(proofs.any(|proof| hmac::verify(&key, &message, proof).is_ok()))
    }

    /// Derives the key from `hash`, since a sentinel stores only the hashes of its users' passwords.
    fn derive_key(&self, hash: &PasswordHash) -> hmac::Key {
        let compute_key = || {
            let mut key = [0; 32];
            pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATION_COUNT, SALT, hash, &mut key);
            hmac::Key::new(hmac::HMAC_SHA256, &key)
        };
        self.keys.lock().entry(*hash).or_insert_with(compute_key).clone()
    }
}

/// An address has no newline, so no two pairs give the same message.
fn create_message(address: &str, nonce: &[u8]) -> Vec<u8> {
    [address.as_bytes(), b"\n", nonce].concat()
}

/// `SENTINEL PROVE host:port user nonce`: a proof for each password of the user, and for `sentinel-pass`.
pub(crate) fn prove_password(sentinel: &Arc<Sentinel>, engine: &mut Engine, args: Args) -> Result {
    let proofs = &sentinel.proofs;
    let address = Endpoint::parse_host_port(&decode_argument(args, 2))
        .filter(|address| proofs.announced_addresses.lock().contains(address))
        .ok_or_else(|| err!("This sentinel has not announced that address"))?;
    let sentinel_pass = sentinel.lock().0.settings.sentinel_pass.clone();
    let mut hashes = engine.get_password_hashes(args.get_required(3)).to_vec();
    hashes.extend((!sentinel_pass.is_empty()).then(|| hash_password(&sentinel_pass)));

    let message = create_message(&address.to_string(), args.get_required(4));
    let mut keys = Vec::from_iter(BTreeSet::from_iter(hashes).iter().map(|hash| proofs.derive_key(hash)));
    let padded_count = keys.len().max(1).next_multiple_of(PROOF_COUNT_MULTIPLE);
    // Like real proofs, the padding is the same whenever a request is repeated.
    while keys.len() < padded_count {
        let seed = [&sentinel.padding_secret[..], &keys.len().to_be_bytes(), args.get_required(3)].concat();
        keys.push(hmac::Key::new(hmac::HMAC_SHA256, &seed));
    }
    engine.reply().write_bulk_array(keys.iter().map(|key| hmac::sign(key, &message)));
    Ok(())
}
