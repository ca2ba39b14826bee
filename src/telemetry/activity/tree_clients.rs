//! Names a client of a descriptor tree. A tree does not say which values are private, so their keys have to tell.

use tidegate_engine::{engine::ClientName, request::KeyedHasher};

const PRIVATE_KEY_WORDS: &[&str] =
    &["auth", "token", "secret", "password", "cookie", "session", "apikey", "accesskey", "phone", "mobile", "mail"];

/// `values` lists a descriptor's entries as a store key has them.
pub fn client_name(values: &str, hasher: &KeyedHasher) -> ClientName {
    let pairs = values.split(',').map(|pair| match pair.split_once('=') {
        Some((key, value)) if is_private(key) => format!("{key}=#{}", hasher.digest(value.as_bytes()).as_ref()),
        _ => pair.into(),
    });
    ClientName::from_key(&pairs.collect::<Vec<_>>().join(","))
}

fn is_private(key: &str) -> bool {
    let letters = key.replace(['-', '_', '.'], "").to_ascii_lowercase();
    PRIVATE_KEY_WORDS.iter().any(|word| letters.contains(word))
}
