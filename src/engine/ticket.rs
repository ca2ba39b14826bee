//! A ticket's text: two hex digits for its shard, and 128 random bits.

use crate::store::Key;

const NAME: &str = "ticket:";
const DIGITS: usize = 34;

/// `None` if the system has no randomness, which leaves the request's charges standing.
pub fn issue(shard: usize) -> Option<Key> {
    let mut random = [0; 16];
    getrandom::fill(&mut random).ok()?;
    Some(Key::own(&format!("{NAME}{shard:02x}{:032x}", u128::from_le_bytes(random)), shard))
}

pub fn text(key: &Key) -> &str {
    key.name().split_once(NAME).map_or("", |(_, text)| text)
}

/// `None` for what was never a ticket, which the store need not be asked about.
pub fn key(text: &[u8]) -> Option<Key> {
    let text =
        str::from_utf8(text).ok().filter(|text| text.len() == DIGITS && text.bytes().all(|b| b.is_ascii_hexdigit()))?;
    Some(Key::own(&format!("{NAME}{text}"), usize::from_str_radix(&text[..2], 16).ok()?))
}
