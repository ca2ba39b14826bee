//! A ticket's text: where its first receipts lie, 128 random bits, and where any others lie. Each
//! whereabouts is two hex digits.

use super::{Charge, Key, Place};

const NAME: &str = "ticket:";
const RANDOM_DIGITS: usize = 32;

/// In the order in which they are tried: the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Keeper {
    Region,
    Leases,
    Home,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Whereabouts {
    pub keeper: Keeper,
    pub shard: usize,
}

impl Whereabouts {
    const KEEPERS: [Keeper; 3] = [Keeper::Home, Keeper::Region, Keeper::Leases];

    pub fn of(charge: &Charge) -> Self {
        let keeper = match charge.place {
            Place::Home => Keeper::Home,
            Place::Region => Keeper::Region,
            Place::Leased(_) => Keeper::Leases,
        };
        Self { keeper, shard: charge.key.shard() }
    }

    fn digits(self) -> String {
        let keeper = Self::KEEPERS.iter().position(|&keeper| keeper == self.keeper).unwrap_or(0);
        format!("{:02x}", keeper * Key::SHARDS + self.shard)
    }

    fn read(digits: &str) -> Option<Self> {
        let code = usize::from_str_radix(digits, 16).ok()?;
        Some(Self { keeper: *Self::KEEPERS.get(code / Key::SHARDS)?, shard: code % Key::SHARDS })
    }
}

/// `None` if no charge has a receipt, or if the system has no randomness, which leaves the charges standing.
pub fn issue(charges: &[Charge]) -> Option<Key> {
    let mut all: Vec<_> = charges.iter().filter(|charge| charge.receipt).map(Whereabouts::of).collect();
    all.sort_unstable();
    all.dedup();
    let (first, others) = all.split_first()?;
    let mut random = [0; RANDOM_DIGITS / 2];
    getrandom::fill(&mut random).ok()?;
    let mut name = format!("{NAME}{}{:032x}", first.digits(), u128::from_le_bytes(random));
    name.extend(others.iter().map(|other| other.digits()));
    Some(Key::own(&name, first.shard))
}

pub fn text(ticket: &Key) -> &str {
    ticket.name().split_once(NAME).map_or("", |(_, text)| text)
}

/// `None` for what was never a ticket, which the store need not be asked about.
pub fn key(text: &[u8]) -> Option<Key> {
    let text = str::from_utf8(text).ok().filter(|text| text.bytes().all(|digit| digit.is_ascii_hexdigit()))?;
    Some(Key::own(&format!("{NAME}{text}"), whereabouts(text)?.first()?.shard))
}

/// The key under which each part of a split plan keeps its receipts. The first is the ticket's own.
pub(super) fn parts(ticket: &Key) -> Vec<(Whereabouts, Key)> {
    let part = |(index, part): (usize, Whereabouts)| {
        let further = || Key::own(&format!("{NAME}{}#{index}", text(ticket)), part.shard);
        (part, if index == 0 { ticket.clone() } else { further() })
    };
    whereabouts(text(ticket)).unwrap_or_default().into_iter().enumerate().map(part).collect()
}

/// They are in order, which bounds their number.
fn whereabouts(text: &str) -> Option<Vec<Whereabouts>> {
    let starts = std::iter::once(0).chain((2 + RANDOM_DIGITS..text.len()).step_by(2));
    let mut all = Vec::new();
    for start in starts {
        all.push(Whereabouts::read(text.get(start..start + 2)?).filter(|next| all.last() < Some(next))?);
    }
    (text.len() >= 2 + RANDOM_DIGITS).then_some(all)
}
