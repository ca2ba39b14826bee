//! Moves a client's counters, bans and captcha passes to their keys under a new secret, on the client's next request.
//!
//! The old and new keys may be on different nodes. The old value is therefore merged into the new key exactly once, and
//! deleted only afterwards, so a failure in between loses nothing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    limit::{
        Algorithm, Counter, ExpiringCounterState, ExpiringFlag, Kind, MalformedCounterState, RedisEncoding, Time,
        WaitTime,
    },
    store::{
        AdminStore, Charge, ChargeBanLink, ChargePlan, CounterReading, CounterReadings, Key, RedeemedTicket, Store,
        StoreError, StoreFuture, TicketRenewalFn,
        backend::redis::{RedisStore, compare_and_set::ExpiringValue, value_encoding},
        layer::{balance_transfer, fallback::InstanceEvent},
    },
};

/// When a ban moves to a new key, its count of past offences is kept this long unless the charge plan gives a
/// `forget_strikes_after`. Keeping the count too long changes no verdict.
const DEFAULT_BAN_STRIKE_LIFETIME: Duration = Duration::from_hours(366 * 24);

pub struct SecretRotationLayer {
    pub inner: Arc<dyn Store>,
    /// This client connects to the same Redis as the wrapped store.
    pub redis: RedisStore,
    /// This id identifies the current secret without revealing it.
    pub secret_id: String,
}

impl SecretRotationLayer {
    async fn move_and_apply(
        &self,
        charge_plan: &Arc<ChargePlan>,
        deadline: Instant,
    ) -> Result<CounterReadings, StoreError> {
        let counters = try_join_all(
            charge_plan.charges.iter().map(|charge| self.move_counter_to_current_secret(charge, deadline)),
        );
        let flags = try_join_all(
            (0..charge_plan.ban_and_pass_keys.len()).map(|index| self.rekey_ban_or_pass(charge_plan, index, deadline)),
        );
        let (_, has_moved) = tokio::try_join!(counters, flags)?;

        let mut readings = self.inner.apply(charge_plan, deadline).await?;
        for (charge, reading) in charge_plan.charges.iter().zip(readings.iter_mut().flatten()) {
            // A ban that has moved is new under its key, and so needs a new label.
            reading.starts_ban |= charge.ban.as_ref().is_some_and(|ban| has_moved[ban.ban_key_index]);
            if let Some(ban) = charge
                .ban
                .as_ref()
                .map(|ban| &charge_plan.ban_and_pass_keys[ban.ban_key_index])
                // A key that an operator has named by its digest may come from either secret.
                .filter(|ban| ban.under_previous_secret().is_some())
            {
                self.record_secret_id(ban, reading, deadline).await.ok();
            }
        }
        Ok(readings)
    }

    async fn move_counter_to_current_secret(&self, charge: &Charge, deadline: Instant) -> Result<(), StoreError> {
        // Concurrency slots are not moved, because they are released under the key that their tickets recorded.
        if charge.algorithm.has_concurrency_slots()
            || (charge.key.under_previous_secret().is_none() && charge.previous_secret_fingerprint.is_none())
        {
            return Ok(());
        }
        if let (Kind::Balance, Some(old_key)) = (charge.algorithm.kind(), charge.key.under_previous_secret()) {
            return balance_transfer::transfer(&self.redis, old_key, charge, deadline).await;
        }
        let (algorithm, now) = (&charge.algorithm, self.redis.now());
        let in_window = |key: &Key| key.with_window_start_suffix(algorithm.window(now));
        let old_key = charge.key.under_previous_secret().map(in_window);
        let old = match &old_key {
            Some(key) => self.redis.get(key, deadline).await?,
            None => None,
        };
        let open = |value: Option<&[u8]>| {
            Counter::from_state(algorithm, &value_encoding::decode_counter(algorithm, value)?, now)
        };
        let old = old.filter(|old| open(Some(old)).is_ok_and(|counter| counter.is_worth_keeping()));
        if old.is_none() && charge.previous_secret_fingerprint.is_none() {
            return Ok(());
        }

        let merge = |current: Option<&[u8]>| {
            let mut counter = open(current)?;
            counter.merge(&open(old.as_deref())?, 1);
            if let Some(fingerprint) = charge.previous_secret_fingerprint {
                counter.replace_distinct_fingerprint(fingerprint.get(), charge.cost);
            }
            Ok(counter.changed_state().map(|_| encode_counter(algorithm, &counter)))
        };
        self.redis.update(&in_window(&charge.key), old.as_deref().map(xxh3_64), deadline, merge).await?;
        let (Some(old_key), Some(previous), Some(_)) = (&old_key, charge.key.under_previous_secret(), old) else {
            return Ok(());
        };
        // The applied-once marker is deleted, because an instance with the two secrets swapped may move the same value
        // back, and that move must not be skipped as a duplicate.
        self.redis.query_key::<()>("DEL", &old_key.idempotency_marker_key(), &[], deadline).await?;
        if charge.is_budget() {
            // The old budget is set to zero, because a missing budget would be treated as lost data and restored.
            let empty = || open(None).map(|counter| Some(encode_counter(algorithm, &counter)));
            self.redis.update(old_key, None, deadline, |_| empty()).await?;
        } else {
            self.redis.query_key::<()>("DEL", old_key, &[], deadline).await?;
        }
        self.redis.announce(InstanceEvent::Cleared { key: previous.name().into(), at: now.0 });
        Ok(())
    }

    /// Returns whether there was a ban or pass to move.
    async fn rekey_ban_or_pass(
        &self,
        charge_plan: &ChargePlan,
        index: usize,
        deadline: Instant,
    ) -> Result<bool, StoreError> {
        let key = &charge_plan.ban_and_pass_keys[index];
        let Some(old_key) = key.under_previous_secret() else {
            return Ok(false);
        };
        let Some(old) = self.redis.get(old_key, deadline).await? else {
            return Ok(false);
        };
        let old = value_encoding::decode_state_list(Some(&old))
            .and_then(|state| ExpiringFlag::from_state(&state, self.redis.now()));
        let old = old.map_err(|MalformedCounterState| StoreError::Malformed(old_key.name().into()))?.snapshot();

        let bans = charge_plan
            .charges
            .iter()
            .filter_map(|charge| charge.ban.as_ref())
            .filter(|ban| ban.ban_key_index == index);
        let lifetime = |ban: &ChargeBanLink| {
            ban.durations.as_ref().map_or(DEFAULT_BAN_STRIKE_LIFETIME, |durations| durations.forget_strikes_after)
        };
        let expires_at = old.expires_at + bans.map(lifetime).max().unwrap_or_default();
        self.redis.merge_flag(key, &ExpiringCounterState { expires_at, ..old }, deadline).await?;
        self.redis.remove_ban_or_pass(old_key).await.map(|_| true)
    }

    /// Records the current secret's id beside an active ban, because a digest does not show which secret produced it.
    async fn record_secret_id(&self, ban: &Key, reading: &CounterReading, deadline: Instant) -> Result<(), StoreError> {
        let expires_at = match reading.ban_remaining {
            Some(WaitTime::For(time_remaining)) => reading.read_at + time_remaining,
            Some(WaitTime::Never) => Time::NEVER,
            None => return Ok(()),
        };
        let value = (self.secret_id.as_bytes().to_vec(), expires_at);
        self.redis.update(&ban.secret_id_key(), None, deadline, |_| Ok(Some(value.clone()))).await
    }
}

/// Encodes a counter for Redis. The scripts do not extend a busy log's expiry on every write, so a log gets the same
/// extra lifetime that the scripts would give it.
fn encode_counter(algorithm: &Algorithm, counter: &Counter) -> ExpiringValue {
    let expiry_margin = match algorithm.redis_encoding() {
        RedisEncoding::Log { period } => period / 64,
        RedisEncoding::Integer | RedisEncoding::List => Duration::ZERO,
    };
    (value_encoding::encode_counter(algorithm, &counter.snapshot().state), counter.kept_until() + expiry_margin)
}

impl Store for SecretRotationLayer {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        let move_and_apply = move |charge_plan| -> StoreFuture<'a, _> {
            Box::pin(async move { self.move_and_apply(&charge_plan, deadline).await })
        };
        Box::pin(balance_transfer::retry_while_balances_move(&self.redis, charge_plan, deadline, move_and_apply))
    }

    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        self.inner.redeem_ticket(ticket, deadline)
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        self.inner.renew_ticket(ticket, renewal, deadline)
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.inner.get_and_set(key, value, lifetime, deadline)
    }

    fn undo<'a>(
        &'a self,
        charge_plan: &'a ChargePlan,
        readings: &'a [Option<CounterReading>],
        deadline: Instant,
    ) -> StoreFuture<'a, ()> {
        self.inner.undo(charge_plan, readings, deadline)
    }
}
