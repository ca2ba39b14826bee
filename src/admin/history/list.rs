//! Implements `/v1/history`, which merges the lists of all kinds of change into pages, newest first.

use std::{collections::VecDeque, ops::Range};

use futures_util::future::try_join_all;
use jiff::{Timestamp, tz::TimeZone};
use tidegate_engine::{
    engine::Domain,
    policy,
    request::RequestAttributes,
    store::{Key, StoreError},
};

use super::{
    StoredChange,
    log::{HistoryLog, LogEntry},
};
use crate::admin::{
    AdminError, AdminService,
    api::{AttributeValues, ChangeKind, ChangeRow, HistoryPage, HistoryRequest},
    client_selector,
    messages::{format_time, parse_period},
    rule_key::require_values_or_digests,
    search::client_reading::values_for_request,
};

const MAX_PAGE_ROWS: usize = 100;
/// A page ends once it has looked at this many entries, however few of them were wanted.
const MAX_ENTRIES_EXAMINED: usize = 5000;
const ENTRIES_PER_READ: usize = 250;
/// An entry's time comes from an estimate of the store's clock, and so may be a little after the time it was added.
const CLOCK_TOLERANCE_MICROS: u64 = 5_000_000;

/// Reads the list of one kind of change, from newer entries to older ones.
struct ListReader {
    kind: ChangeKind,
    /// This is the highest number that has not been listed, or 0 once the list has ended.
    position: u64,
    unlisted: VecDeque<LogEntry>,
}

impl ListReader {
    async fn fill(&mut self, log: &HistoryLog) -> Result<(), StoreError> {
        if self.unlisted.is_empty() && self.position > 0 {
            self.unlisted = log.read(self.kind, self.position, ENTRIES_PER_READ).await?.into();
            self.position = self.unlisted.front().map_or(0, |entry| entry.number);
        }
        Ok(())
    }
}

struct Filter<'r> {
    request: &'r HistoryRequest,
    micros: Range<u64>,
    /// For each attribute that was given, this has the keys of its value's spellings.
    key_parts: Vec<Vec<Key>>,
}

impl Filter<'_> {
    fn admits(&self, change: &StoredChange) -> bool {
        let has_part = |spellings: &Vec<Key>| {
            let key = Key::with_values("::", &change.key);
            spellings.iter().any(|part| key.matches_attribute(part) == Some(true))
        };
        self.request.domain.as_ref().is_none_or(|domain| *domain == change.domain)
            && (self.request.rule.is_none() || self.request.rule == change.rule)
            && self.micros.contains(&change.at)
            && self.key_parts.iter().all(has_part)
    }
}

impl AdminService {
    pub(in crate::admin) async fn list_history(&self, request: &HistoryRequest) -> Result<HistoryPage, AdminError> {
        let (filter, mut readers) = (self.history_filter(request)?, start_readers(request)?);
        let mut changes = Vec::new();
        for _ in 0..MAX_ENTRIES_EXAMINED {
            try_join_all(readers.iter_mut().map(|reader| reader.fill(&self.history.log))).await?;
            let newest = readers.iter_mut().max_by_key(|reader| reader.unlisted.front().map(|entry| entry.added_at));
            let Some((reader, entry)) = newest
                .and_then(|reader| reader.unlisted.pop_front().map(|entry| (reader, entry)))
                .filter(|(_, entry)| entry.added_at.0 + CLOCK_TOLERANCE_MICROS >= filter.micros.start)
            else {
                return Ok(HistoryPage { changes, next_cursor: None });
            };
            reader.position = entry.number - 1;
            let change = serde_json::from_str(&entry.json).map_err(|_| StoreError::Protocol)?;
            changes.extend(Some(change).filter(|change| filter.admits(change)).map(|it| self.row(reader.kind, it)));
            if changes.len() == MAX_PAGE_ROWS {
                break;
            }
        }
        let positions: Vec<_> = readers.iter().map(|reader| reader.position.to_string()).collect();
        let has_more = readers.iter().any(|reader| reader.position > 0);
        Ok(HistoryPage { changes, next_cursor: has_more.then(|| positions.join(".")) })
    }

    fn history_filter<'r>(&self, request: &'r HistoryRequest) -> Result<Filter<'r>, AdminError> {
        let domain = request.domain.as_deref().map(|name| self.find_domain(name)).transpose()?;
        let zone = domain.as_ref().map_or(TimeZone::UTC, |domain| domain.policy.time_zone.clone());
        let (since, until) = parse_period(request.since.as_deref(), request.until.as_deref(), &zone)?;
        let micros = |time: Timestamp| u64::try_from(time.as_microsecond()).unwrap_or(0);
        let key_parts = match domain {
            Some(domain) => self.keys_of_values(&domain, &request.attributes)?,
            None if request.attributes.is_empty() => Vec::new(),
            None => return Err(AdminError::BadRequest("name the domain of these attributes".into())),
        };
        Ok(Filter { request, micros: since.map_or(0, micros)..until.map_or(u64::MAX, micros), key_parts })
    }

    fn keys_of_values(&self, domain: &Domain, values: &AttributeValues) -> Result<Vec<Vec<Key>>, AdminError> {
        let schema = &domain.policy.schema;
        let request_values = values_for_request(schema, values);
        let request = client_selector::request_from_attributes(&request_values);
        let attributes = RequestAttributes::new(schema, &request);
        let ids = require_values_or_digests(values, schema, &attributes)?;
        let digests = values.iter().filter(|&(name, _)| !request_values.contains_key(name));
        let digests = digests.map(|(name, digest)| vec![Key::with_values("::", &format!("{name}={digest}"))]);
        Ok(digests.chain(self.engine.single_attribute_keys(domain, &attributes, &ids)).collect())
    }

    fn row(&self, kind: ChangeKind, change: StoredChange) -> ChangeRow {
        let label = self.history.label_of(&change);
        let StoredChange { at, domain, rule, limit, key, before, after, id, reason, .. } = change;
        let zone = self.engine.domains.get(domain.as_bytes()).map_or(TimeZone::UTC, |it| it.policy.time_zone.clone());
        let at = format_time(Timestamp::from_microsecond(at.cast_signed()).unwrap_or_default(), &zone);
        ChangeRow { at, kind, domain, rule, limit, label, key, before, after, id, reason }
    }
}

/// Returns a reader for each kind of change that the request wants. A cursor has their positions.
fn start_readers(request: &HistoryRequest) -> Result<Vec<ListReader>, AdminError> {
    let names = ChangeKind::ALL.map(ChangeKind::name);
    let wanted: Vec<_> = request.kind.as_ref().map_or(names.into(), |list| list.split(',').map(str::trim).collect());
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(name)) {
        let help = policy::unknown_word_help(unknown, names.into_iter());
        return Err(AdminError::BadRequest(format!("`{unknown}` is not a kind of change; {help}")));
    }
    let kinds: Vec<_> = ChangeKind::ALL.into_iter().filter(|kind| wanted.contains(&kind.name())).collect();
    let positions = match &request.cursor {
        None => Some(vec![u64::MAX; kinds.len()]),
        Some(cursor) => cursor.split('.').map(|position| position.parse().ok()).collect(),
    };
    let positions = positions.filter(|positions| positions.len() == kinds.len());
    let positions =
        positions.ok_or_else(|| AdminError::BadRequest("this cursor is not from a page of these changes".into()))?;
    let reader = |(kind, position)| ListReader { kind, position, unlisted: VecDeque::new() };
    Ok(kinds.into_iter().zip(positions).map(reader).collect())
}
