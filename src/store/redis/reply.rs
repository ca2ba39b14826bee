//! Turns the script's answer into readings.
//!
//! Redis is the one part that more instances do not multiply, so the script only decides and
//! writes. It returns its time and the values it found, and the batch is run again here, by the
//! Rust algorithms, to learn what remains and how long to wait. Both runs must reach one verdict.

use super::{
    batch::{Batch, Placed},
    batcher::Outcome,
    values,
};
use crate::{
    limit::{Counter, Malformed, Mark, State, Time},
    store::{
        Key, StoreError,
        transaction::{self, View},
    },
};

const PASSED: u8 = b'+';
const NOT_PASSED: u8 = b'-';
const UNTIMELY: u8 = b't';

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
        let verdicts = values::string(&mut packed)?;
        let count = rmp::decode::read_array_len(&mut packed).ok()?;
        let value =
            |_| if values::skip_false(&mut packed) { Some(None) } else { values::string(&mut packed).map(Some) };
        Some(Self { now, verdicts, values: (0..count).map(value).collect::<Option<_>>()? })
    }

    pub fn outcomes(&self, batch: &Batch<'_>) -> Result<Vec<Outcome>, StoreError> {
        // A batch planned for the wrong window comes back unread.
        if self.verdicts.is_empty() {
            return Ok(vec![None; batch.size()]);
        }
        if self.verdicts.len() != batch.size() || self.values.len() != batch.counters.len() + batch.marks.len() {
            return Err(StoreError::Protocol);
        }

        let (counter_values, mark_values) = self.values.split_at(batch.counters.len());
        let mut malformed = Vec::new();
        let mut counters = Vec::with_capacity(counter_values.len());
        for (&(key, limit), &value) in batch.counters.iter().zip(counter_values) {
            let (algorithm, _) = batch.limits[limit];
            let open = |state: &[u64]| Counter::open(algorithm, state, self.now);
            counters.push(open_or_note(values::counter_state(algorithm, value), open, key, &mut malformed)?);
        }
        let mut marks = Vec::with_capacity(mark_values.len());
        for (&key, &value) in batch.marks.iter().zip(mark_values) {
            marks.push(open_or_note(
                values::list_state(value),
                |state| Mark::open(state, self.now),
                key,
                &mut malformed,
            )?);
        }

        let outcomes = batch.jobs().zip(self.verdicts).map(|(placed, &verdict)| {
            let Placed { job, counters: counter_slots, marks: mark_slots } = placed;
            if verdict == UNTIMELY {
                return None;
            }
            let mut keys = job.plan.charges.iter().map(|charge| &charge.key).chain(&job.plan.marks);
            if let Some(key) = keys.find(|key| malformed.contains(key)) {
                return Some(Err(StoreError::Malformed(key.name().into()).into()));
            }
            let counters = View { opened: &mut counters, slots: Some(counter_slots) };
            let marks = View { opened: &mut marks, slots: Some(mark_slots) };
            Some(match (transaction::run(&job.plan, counters, marks), verdict) {
                ((true, readings), PASSED) | ((false, readings), NOT_PASSED) => Ok(readings),
                _ => Err(StoreError::Protocol.into()),
            })
        });
        Ok(outcomes.collect())
    }
}

/// A malformed key is noted, and opened as a new one only to keep its slot.
fn open_or_note<'k, T>(
    state: Result<State, Malformed>,
    open: impl Fn(&[u64]) -> Result<T, Malformed>,
    key: &'k Key,
    malformed: &mut Vec<&'k Key>,
) -> Result<T, StoreError> {
    state.and_then(|state| open(&state)).or_else(|Malformed| {
        malformed.push(key);
        open(&[]).map_err(|Malformed| StoreError::Protocol)
    })
}
