//! Defines how a store keeps what operators set at run time, so that instances can hold a copy and follow its changes.
//!
//! A list is split into buckets, which bound the size of a read. Each change also goes into a log. An entry of the log
//! names the list's version before and after it, so a reader notices any change that the log lacks: one that the log
//! has dropped, one that the store has lost, or one that version 0.1.0 made.

use std::ops::Range;

use super::StoreFuture;

/// The log keeps this many changes. An instance that falls further behind reads the list again.
pub(super) const LOG_CAPACITY: usize = 16_384;
/// A page of a list ends with the bucket that brings it to this many entries. A page of a log has at most this many.
pub(super) const PAGE_SIZE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverrideList {
    /// Holds blocks and budget ceilings. It has one bucket, because version 0.1.0 reads it as one hash.
    BlocksAndCeilings,
    /// Holds the amounts of single keys. The first three hexadecimal digits of an id are the number of its bucket.
    KeyAmounts,
}

impl OverrideList {
    pub const fn bucket_count(self) -> usize {
        match self {
            Self::BlocksAndCeilings => 1,
            Self::KeyAmounts => 0x1000,
        }
    }

    pub(super) fn bucket_of(self, id: &str) -> usize {
        id.get(..3).and_then(|digits| usize::from_str_radix(digits, 16).ok()).unwrap_or(0) % self.bucket_count()
    }
}

/// Sets or removes one entry of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OverrideChange {
    pub id: String,
    /// This is `None` to remove the entry.
    pub text: Option<String>,
    /// If this is set and the entry holds anything else, neither this change nor those that come with it are made.
    pub expected_text: Option<String>,
}

impl OverrideChange {
    pub fn set(id: String, text: String) -> Self {
        Self { id, text: Some(text), expected_text: None }
    }

    pub fn remove(id: String) -> Self {
        Self { id, text: None, expected_text: None }
    }

    pub fn if_text_is(self, text: String) -> Self {
        Self { expected_text: Some(text), ..self }
    }
}

pub struct AppliedOverrideChanges {
    /// A reader has seen the changes once its position has this sequence number.
    pub sequence: u64,
    /// Holds the text that each entry had before its change.
    pub previous_texts: Vec<Option<String>>,
}

/// Names one state of a list. The default is a list that has never been written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OverrideLogPosition {
    pub sequence: u64,
    pub version: String,
}

pub struct OverrideLogPage {
    /// This is `None` if the log does not lead from the reader's position to the present. The reader must then read the
    /// list again.
    pub changes: Option<Vec<OverrideChange>>,
    /// The next read continues from here.
    pub position: OverrideLogPosition,
    pub has_more: bool,
}

pub struct OverridePage {
    /// The page holds all entries of these buckets.
    pub buckets: Range<usize>,
    /// Each entry is an id and a text.
    pub entries: Vec<(String, String)>,
}

pub trait OverrideStore: Send + Sync {
    /// Returns the list's version, which is the cheapest way to learn whether it has changed.
    fn overrides_version(&self, list: OverrideList) -> StoreFuture<'_, String>;

    fn read_override<'a>(&'a self, list: OverrideList, id: &'a str) -> StoreFuture<'a, Option<String>>;

    /// Returns the page that starts at a bucket. A page may be empty although later buckets are not.
    fn read_overrides(&self, list: OverrideList, first_bucket: usize) -> StoreFuture<'_, OverridePage>;

    fn read_override_log<'a>(
        &'a self,
        list: OverrideList,
        after: &'a OverrideLogPosition,
    ) -> StoreFuture<'a, OverrideLogPage>;

    /// Makes all changes atomically. Returns `None`, and changes nothing, if an entry lacks its expected text.
    fn change_overrides<'a>(
        &'a self,
        list: OverrideList,
        changes: &'a [OverrideChange],
    ) -> StoreFuture<'a, Option<AppliedOverrideChanges>>;
}

#[cfg(test)]
mod tests;
