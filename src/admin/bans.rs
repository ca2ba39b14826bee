//! Implements `GET /v1/bans`, which lists the active blocks, bans and code locks a page at a time.

use foldhash::HashSet;
use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::ClientName,
    limit::{ExpiringFlag, Time},
    policy::Limit,
    store::{AdminStore, Key, ScanCursor, StoreError},
};

use super::{
    AdminError, AdminService,
    api::{BanRow, BansPage, RecordKind},
    inspect::wait_seconds_if_finite,
    overrides::OverriddenClientOrBudget,
};

const START_OF_SCAN: ScanCursor = (0, 0);

impl AdminService {
    /// Returns one page. The first has all blocks. Each store's bans follow, and code locks come last.
    pub(super) async fn list_bans(&self, domain: Option<&str>, cursor: Option<&str>) -> Result<BansPage, AdminError> {
        domain.map(|name| self.find_domain(name)).transpose()?;
        let is_wanted = |row: &BanRow| domain.is_none_or(|wanted| wanted == row.domain);
        let start = parse_bans_page_cursor(cursor.unwrap_or("0.0.0")).filter(|&(index, _)| index <= self.stores.len());
        let (index, from) =
            start.ok_or_else(|| AdminError::BadRequest("this cursor is not from a page of bans".into()))?;

        let mut rows = if cursor.is_none() { self.block_rows() } else { Vec::new() };
        let mut next = Some((index, from));
        if let Some(store) = self.stores.get(index) {
            let (page, now) = (store.find_bans(from).await?, store.current_time().await?);
            let (domains, mut described) = (self.engine.domains.all(), Vec::new());
            let limits = domains.iter().flat_map(|domain| &domain.policy.rules).flat_map(|rule| &rule.limits);
            let used_prefixes: HashSet<_> = limits.filter_map(Limit::ban_prefix).collect();
            for (key, state) in &page.bans {
                let row = BanRow::from_stored_ban(key, state, now).filter(is_wanted);
                let is_unused = !used_prefixes.contains(key.limit_name());
                described.extend(row.map(|row| self.describe_digests(&**store, key, BanRow { is_unused, ..row })));
            }
            rows.extend(try_join_all(described).await?);
            next = Some(page.next_cursor.map_or((index + 1, START_OF_SCAN), |next| (index, next)));
        }
        if let Some((index, from)) = next.filter(|&(index, _)| index == self.stores.len()) {
            let (locks, next_of_locks) = self.find_locks(from).await?;
            rows.extend(locks.into_iter().map(|lock| lock.row));
            next = next_of_locks.map(|next| (index, next));
        }
        rows.retain(is_wanted);
        let next = next.map(|(index, (node, cursor))| format!("{index}.{node}.{cursor}"));
        Ok(BansPage { bans: rows, next_cursor: next })
    }

    fn block_rows(&self) -> Vec<BanRow> {
        let rows = self.override_sync.active_overrides().into_iter().filter_map(|(id, entry, time_left)| {
            let OverriddenClientOrBudget::Client { digests, .. } = &entry.target else {
                return None;
            };
            let needs_previous_secret = !digests.is_empty() && self.is_outdated_secret(entry.secret_id.as_deref());
            let (label, ends_in) = (self.name_block(&entry).label, wait_seconds_if_finite(time_left));
            let (kind, domain, key) = (RecordKind::Block, entry.domain, entry.label);
            Some(BanRow { id, kind, domain, rule: None, label, key, ends_in, needs_previous_secret, is_unused: false })
        });
        rows.collect()
    }

    /// Adds to a ban's row what the store knows about the digests in its key. A key with no digest costs no call.
    pub(super) async fn describe_digests(
        &self,
        store: &dyn AdminStore,
        ban: &Key,
        row: BanRow,
    ) -> Result<BanRow, StoreError> {
        if !ban.has_hashed_value() {
            return Ok(row);
        }
        let label = self.labels.read(store, ban.name()).await?.map_or(row.label, |stored| stored.label);
        let needs_previous_secret = self.engine.hasher.previous_secret_hasher().is_some()
            && self.is_outdated_secret(store.ban_secret_id(ban).await?.as_deref());
        Ok(BanRow { label, needs_previous_secret, ..row })
    }

    /// Returns true if `id` is not the id of the current hashing secret. During a secret rotation, a ban or block with
    /// no recorded id is assumed to use the previous secret.
    pub(super) fn is_outdated_secret(&self, id: Option<&str>) -> bool {
        id.map_or(self.engine.hasher.previous_secret_hasher().is_some(), |id| id != self.engine.hasher.secret_id())
    }
}

impl BanRow {
    /// Returns `None` if the ban has ended or its stored state is malformed.
    pub(super) fn from_stored_ban(key: &Key, state: &[u64], now: Time) -> Option<Self> {
        let (time_left, (rule, values)) =
            (ExpiringFlag::from_state(state, now).ok()?.time_remaining()?, key.rule_and_values());
        Some(Self {
            id: key.operator_facing_id(),
            kind: if key.limit_name().ends_with(".shadow") { RecordKind::Shadow } else { RecordKind::Ban },
            domain: String::from_utf8(key.domain()).ok()?,
            rule: Some(rule),
            label: ClientName::from_key(values).label,
            key: values.into(),
            ends_in: wait_seconds_if_finite(time_left),
            needs_previous_secret: false,
            is_unused: false,
        })
    }
}

/// Parses a page cursor into the index of a store and the scan position within that store.
fn parse_bans_page_cursor(text: &str) -> Option<(usize, ScanCursor)> {
    let mut numbers = text.split('.');
    Some((numbers.next()?.parse().ok()?, (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?)))
}
