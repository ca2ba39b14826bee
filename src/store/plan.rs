//! What the engine asks of a store, and what it gets back.

use std::time::Duration;

use smallvec::SmallVec;

use super::Key;
use crate::limit::{Algorithm, Wait};

/// All of one request's charges. No two have the same key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub charges: Vec<Charge>,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The request passes if every enforced charge fits.
    Decide,
    /// Something else has refused the request, so only attempts count.
    Refused,
    /// Nothing changes.
    DryRun,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Charge {
    pub key: Key,
    pub algorithm: Algorithm,
    pub cost: u64,
    pub effect: Effect,
    /// The request is refused if this does not fit.
    pub enforced: bool,
    /// Room may come back at any moment, so no refusal may be repeated from memory.
    pub refundable: bool,
    pub on_store_error: OnStoreError,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Counts if it fits and the request passes.
    Charge,
    /// Counts in any case.
    Attempt,
    /// Takes the cost off if the request passes. It always fits.
    GiveBack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnStoreError {
    Local,
    Allow,
    Deny,
    Error,
}

impl Charge {
    /// Whether the request is refused when this charge cannot be counted.
    pub fn fails_closed(&self) -> bool {
        self.enforced && self.on_store_error == OnStoreError::Deny
    }
}

/// One for each charge, in order. `None` where the store was down and nothing counted it.
pub type Readings = SmallVec<[Option<Reading>; 3]>;

/// A counter as the plan left it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Whether there was room for the cost.
    pub fit: bool,
    pub remaining: u64,
    /// Until `remaining` next grows.
    pub reset: Duration,
    /// Until the same cost fits again.
    pub wait: Wait,
}
