//! Turns the script's answer into readings.
//!
//! Redis is the one part that more instances do not multiply, so the script only decides and
//! writes. It returns its time and the values it found, and the batch is run again here, by the
//! Rust algorithms, to learn what remains and how long to wait. Both runs must reach one verdict.

use rmp::Marker;

use super::{batch::Batch, batcher::Outcome};
use crate::{
    limit::{Algorithm, Counter, Malformed, State, Time},
    store::{StoreError, transaction},
};

const PASSED: u8 = b'+';
const NOT_PASSED: u8 = b'-';
const UNTIMELY: u8 = b't';

/// Lua's numbers are exact below this.
const EXACT: u64 = 1 << 53;

pub struct Reply<'b> {
    pub now: Time,
    /// A byte for each decision.
    verdicts: &'b [u8],
    /// What each key held before the batch.
    values: Vec<Option<&'b [u8]>>,
}

impl<'b> Reply<'b> {
    pub fn read(mut packed: &'b [u8]) -> Option<Self> {
        let now = Time(rmp::decode::read_int(&mut packed).ok()?);
        let verdicts = string_or_false(&mut packed)??;
        let count = rmp::decode::read_array_len(&mut packed).ok()?;
        Some(Self { now, verdicts, values: (0..count).map(|_| string_or_false(&mut packed)).collect::<Option<_>>()? })
    }

    pub fn outcomes(&self, batch: &Batch<'_>) -> Result<Vec<Outcome>, StoreError> {
        // A batch planned for the wrong window comes back unread.
        if self.verdicts.is_empty() {
            return Ok(vec![None; batch.jobs.len()]);
        }
        if self.verdicts.len() != batch.jobs.len() || self.values.len() != batch.keys.len() {
            return Err(StoreError::Protocol);
        }

        let mut counters = Vec::with_capacity(batch.keys.len());
        let mut malformed = Vec::new();
        for (slot, (&(_, limit), &value)) in batch.keys.iter().zip(&self.values).enumerate() {
            let (algorithm, _) = batch.limits[limit];
            let open = |state: &[u64]| Counter::open(algorithm, state, self.now);
            let counter = decode(algorithm, value).and_then(|state| open(&state)).or_else(|Malformed| {
                malformed.push(slot);
                open(&[])
            });
            counters.push(counter.map_err(|Malformed| StoreError::Protocol)?);
        }

        let mut later_slots = batch.slots.as_slice();
        let outcomes = batch.jobs.iter().zip(self.verdicts).map(|(job, &verdict)| {
            let slots;
            (slots, later_slots) = later_slots.split_at(job.plan.charges.len());
            if verdict == UNTIMELY {
                return None;
            }
            if let Some(&slot) = slots.iter().find(|slot| malformed.binary_search(slot).is_ok()) {
                return Some(Err(StoreError::Malformed(batch.keys[slot].0.name().into())));
            }
            Some(match (transaction::run(&job.plan, &mut counters, |index| slots[index]), verdict) {
                ((true, readings), PASSED) | ((false, readings), NOT_PASSED) => Ok(readings),
                _ => Err(StoreError::Protocol),
            })
        });
        Ok(outcomes.collect())
    }
}

/// A fixed window is a decimal integer; any other state is a MessagePack list of integers.
pub fn decode(algorithm: &Algorithm, value: Option<&[u8]>) -> Result<State, Malformed> {
    let Some(bytes) = value else {
        return Ok(State::new());
    };
    let state = match algorithm {
        Algorithm::Fixed { .. } => decimal(bytes).map(|count| State::from_slice(&[count])),
        Algorithm::Sliding { .. } | Algorithm::Rate { .. } => list(bytes),
    };
    state.filter(|state| state.iter().all(|&number| number < EXACT)).ok_or(Malformed)
}

fn decimal(digits: &[u8]) -> Option<u64> {
    matches!(digits, b"0" | [b'1'..=b'9', ..]).then(|| str::from_utf8(digits).ok()?.parse().ok())?
}

fn list(mut bytes: &[u8]) -> Option<State> {
    let length = rmp::decode::read_array_len(&mut bytes).ok()?;
    let state = (0..length).map(|_| rmp::decode::read_int(&mut bytes).ok()).collect::<Option<_>>()?;
    bytes.is_empty().then_some(state)
}

#[expect(clippy::option_option, reason = "the outer one is for a reply that cannot be read")]
fn string_or_false<'b>(packed: &mut &'b [u8]) -> Option<Option<&'b [u8]>> {
    if let Some(rest) = packed.strip_prefix(&[Marker::False.to_u8()]) {
        *packed = rest;
        return Some(None);
    }
    let length = rmp::decode::read_str_len(packed).ok()?;
    packed.split_off(..length as usize).map(Some)
}
