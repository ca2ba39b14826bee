//! Makes codes, and keeps them and their numbers from whoever can read the store.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::vault::Id;

/// Stored data depends on these, so they may not change.
const CIPHER_CONTEXT: &str = "tidegate code cipher 1";
const DIGEST_CONTEXT: &str = "tidegate code digest 1";

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the system gives no random numbers, or cannot encrypt")]
pub struct Unsealable;

pub struct Seal {
    /// GCM-SIV, since its random nonces may safely repeat.
    cipher: LessSafeKey,
    digest_key: [u8; blake3::KEY_LEN],
}

impl Seal {
    /// With no secret it makes one up, which serves a store that ends with the process.
    pub fn new(secret: &[u8]) -> Result<Self, Unsealable> {
        let made_up = random::<32>()?;
        let secret = if secret.is_empty() { &made_up } else { secret };
        let key = UnboundKey::new(&AES_256_GCM_SIV, &blake3::derive_key(CIPHER_CONTEXT, secret));
        Ok(Self {
            cipher: LessSafeKey::new(key.map_err(|_| Unsealable)?),
            digest_key: blake3::derive_key(DIGEST_CONTEXT, secret),
        })
    }

    /// Names the one live code of a number, for one purpose.
    pub fn holder(&self, domain: &str, purpose: &str, number: &str) -> Id {
        self.digest(&[domain.as_bytes(), purpose.as_bytes(), number.as_bytes()])
    }

    /// Guesses are compared by this. Nobody can steer it without the secret, so the time that a
    /// comparison takes tells nothing of the code.
    pub(super) fn proof(&self, holder: Id, code: &[u8]) -> Id {
        self.digest(&[&holder.0, code])
    }

    /// It opens only for the same `owner`.
    pub(super) fn close(&self, owner: Id, mut plain: Vec<u8>) -> Result<Vec<u8>, Unsealable> {
        let nonce = random::<NONCE_LEN>()?;
        let sealing =
            self.cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(owner.0), &mut plain);
        sealing.map(|()| [&nonce, &plain[..]].concat()).map_err(|_| Unsealable)
    }

    pub(super) fn open(&self, owner: Id, sealed: &[u8]) -> Option<Vec<u8>> {
        let (&nonce, rest) = sealed.split_first_chunk()?;
        let mut rest = rest.to_vec();
        Some(self.cipher.open_in_place(Nonce::assume_unique_for_key(nonce), Aad::from(owner.0), &mut rest).ok()?.into())
    }

    fn digest(&self, parts: &[&[u8]]) -> Id {
        let (mut hasher, mut digest) = (blake3::Hasher::new_keyed(&self.digest_key), Id::default());
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        hasher.finalize_xof().fill(&mut digest.0);
        digest
    }
}

pub fn random<const N: usize>() -> Result<[u8; N], Unsealable> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|_| Unsealable)
}

pub fn new_code(length: u32) -> Result<String, Unsealable> {
    loop {
        if let Some(code) = code_of(u64::from_le_bytes(random()?), length) {
            return Ok(code);
        }
    }
}

/// `None` for the few draws at the top, which would make low codes likelier than high ones.
fn code_of(draw: u64, length: u32) -> Option<String> {
    let codes = 10_u64.pow(length);
    (draw < u64::MAX / codes * codes).then(|| format!("{:01$}", draw % codes, length as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_keep_their_zeros_and_the_uneven_draws_are_dropped() {
        let last_even = u64::MAX - 551_616;
        let codes = [0, 1_000_042, last_even, last_even + 1].map(|draw| code_of(draw, 6));
        assert_eq!(codes, [Some("000000".into()), Some("000042".into()), Some("999999".into()), None]);
    }

    #[test]
    fn what_is_sealed_opens_only_with_its_secret_and_for_its_owner() {
        let [seal, other] = [b"one", b"two"].map(|secret| Seal::new(secret).unwrap());
        let holder = seal.holder("shop", "login", "+8613800138000");
        let sealed = seal.close(holder, b"123456".into()).unwrap();
        assert_eq!(seal.open(holder, &sealed).unwrap(), b"123456");
        assert_eq!(other.open(holder, &sealed), None);
        assert_eq!(seal.open(seal.holder("shop", "login+", "8613800138000"), &sealed), None);
        assert_ne!(seal.close(holder, b"123456".into()).unwrap(), sealed);
    }
}
