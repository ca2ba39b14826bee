//! Hashes values that are too private or too long to appear in a store key.

use std::{fmt, sync::Arc};

/// Digests are part of stored keys, so neither this context string nor the digests' length may change.
const KEY_DERIVATION_CONTEXT: &str = "tidegate key digest 1";
pub const DIGEST_HEX_DIGITS: usize = 32;

/// Hashes values under a secret. Instances that share a store need the same secret to name the same counters.
#[derive(Clone)]
pub struct KeyedHasher {
    key: [u8; blake3::KEY_LEN],
    previous_secret_hasher: Option<Arc<Self>>,
}

impl KeyedHasher {
    pub fn new(secret: &[u8]) -> Self {
        Self { key: blake3::derive_key(KEY_DERIVATION_CONTEXT, secret), previous_secret_hasher: None }
    }

    /// Attaches the secret that was in use before a rotation, if there is one.
    pub fn with_previous_secret(self, previous: Option<&[u8]>) -> Self {
        Self { previous_secret_hasher: previous.map(|secret| Self::new(secret).into()), ..self }
    }

    pub fn previous_secret_hasher(&self) -> Option<&Self> {
        self.previous_secret_hasher.as_deref()
    }

    /// Returns an identifier that tells this secret from other secrets without revealing it.
    pub fn secret_id(&self) -> String {
        self.digest(b"").as_ref().into()
    }

    pub fn digest(&self, value: &[u8]) -> impl AsRef<str> + use<> {
        let mut hex = blake3::keyed_hash(&self.key, value).to_hex();
        hex.truncate(DIGEST_HEX_DIGITS);
        hex
    }

    /// Returns a hash of 48 bits, which a Lua number holds exactly. The result is never 0.
    pub fn fingerprint(&self, value: &[u8]) -> u64 {
        let hash = blake3::keyed_hash(&self.key, value);
        hash.as_bytes()[..6].iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte)).max(1)
    }
}

impl fmt::Debug for KeyedHasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedHasher").finish_non_exhaustive()
    }
}
