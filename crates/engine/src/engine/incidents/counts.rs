//! Counts a domain's sends, verifications, provider calls and bans in memory, until the monitor collects them.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{
    engine::{Decision, Domain, LimitStatus},
    policy::{IncidentKind, Limit, Outcome, Policy},
    store::{Key, RedeemedTicket},
};

#[derive(Clone, Default)]
pub(super) struct TrafficCounts {
    /// The empty name stands for the messages whose country is not known.
    pub countries: BTreeMap<String, MessageCounts>,
    pub providers: BTreeMap<String, CallCounts>,
    pub bans: i32,
}

#[derive(Clone, Copy, Default)]
pub(super) struct MessageCounts {
    /// A send is taken back if the application turns out not to have made it, so this can be negative.
    pub sent: i32,
    pub verified: i32,
}

#[derive(Clone, Copy, Default)]
pub(super) struct CallCounts {
    pub has_succeeded: bool,
    pub failures_since_success: u32,
}

impl TrafficCounts {
    pub fn add_messages(&mut self, country: &str, sent: i32, verified: i32) {
        // A caller may supply any text as a country. Ignoring such text bounds the map, and keeps it out of alerts.
        let is_country = matches!(country.as_bytes(), [b'A'..=b'Z', b'A'..=b'Z'] | b"001");
        update_entry(&mut self.countries, if is_country { country } else { "" }, |counts| {
            counts.sent = counts.sent.saturating_add(sent);
            counts.verified = counts.verified.saturating_add(verified);
        });
    }

    pub fn add_provider_call(&mut self, provider: &str, has_succeeded: bool) {
        update_entry(&mut self.providers, provider, |calls| {
            calls.has_succeeded |= has_succeeded;
            calls.failures_since_success =
                if has_succeeded { 0 } else { calls.failures_since_success.saturating_add(1) };
        });
    }

    pub fn message_totals(&self) -> MessageCounts {
        self.countries.values().fold(MessageCounts::default(), |total, counts| MessageCounts {
            sent: total.sent.saturating_add(counts.sent),
            verified: total.verified.saturating_add(counts.verified),
        })
    }

    /// Adds counts that were taken before these.
    fn add_earlier(&mut self, earlier: Self) {
        for (country, counts) in earlier.countries {
            self.add_messages(&country, counts.sent, counts.verified);
        }
        for (provider, earlier) in earlier.providers {
            let calls = self.providers.entry(provider).or_default();
            if !calls.has_succeeded {
                calls.has_succeeded = earlier.has_succeeded;
                calls.failures_since_success =
                    calls.failures_since_success.saturating_add(earlier.failures_since_success);
            }
        }
        self.bans = self.bans.saturating_add(earlier.bans);
    }
}

/// Allocates the name only for a new entry, because this runs for every message.
fn update_entry<T: Default>(map: &mut BTreeMap<String, T>, name: &str, update: impl FnOnce(&mut T)) {
    match map.get_mut(name) {
        Some(value) => update(value),
        None => update(map.entry(name.into()).or_default()),
    }
}

pub struct TrafficCounter {
    pub(super) watched: Vec<IncidentKind>,
    watches_bans: bool,
    watches_messages: bool,
    /// With built-in codes, deliveries are counted. Without them, the decisions that let the application send are.
    watches_application_messages: bool,
    counts: Mutex<Option<TrafficCounts>>,
}

impl TrafficCounter {
    pub fn new(policy: &Policy) -> Self {
        let watched = policy.watched_incidents();
        let watches_messages =
            watched.contains(&IncidentKind::SendSurge) || watched.contains(&IncidentKind::LowConversion);
        Self {
            watches_bans: watched.contains(&IncidentKind::BanWave),
            watches_messages,
            watches_application_messages: watches_messages && policy.otp.is_none(),
            watched,
            counts: Mutex::default(),
        }
    }

    /// Takes over the counts of the counter that a reload replaces.
    pub fn inherit(&self, old: &Self) {
        if let Some(counts) = old.take() {
            self.put_back(counts);
        }
    }

    /// Returns the counts since the previous call, or `None` if nothing has happened.
    pub(super) fn take(&self) -> Option<TrafficCounts> {
        self.counts.lock().take()
    }

    pub(super) fn put_back(&self, earlier: TrafficCounts) {
        self.update(|counts| counts.add_earlier(earlier));
    }

    fn update(&self, update: impl FnOnce(&mut TrafficCounts)) {
        update(self.counts.lock().get_or_insert_default());
    }

    fn add_messages(&self, country: &str, sent: i32, verified: i32) {
        if self.watches_messages {
            self.update(|counts| counts.add_messages(country, sent, verified));
        }
    }
}

impl Domain {
    /// Counts a message with a built-in code that a provider has accepted.
    pub fn count_code_sent(&self, country: &str) {
        self.traffic.add_messages(country, 1, 0);
    }

    pub fn count_code_verified(&self, country: &str) {
        self.traffic.add_messages(country, 0, 1);
    }

    /// Counts a call to a provider. The caller reports only a message's first failure at each provider, and reports
    /// a refusal of one number or message as a success, since the provider is then working.
    pub fn count_provider_call(&self, provider: &str, has_succeeded: bool) {
        if self.traffic.watched.contains(&IncidentKind::ProviderDown) {
            self.traffic.update(|counts| counts.add_provider_call(provider, has_succeeded));
        }
    }

    /// Counts a decision that bans a client, or that lets the application send a message.
    pub(in crate::engine) fn count_decision(&self, decision: &Decision<'_>) {
        let starts_ban = |status: &LimitStatus<'_>| {
            !status.limit.is_shadow_mode && status.reading.is_some_and(|reading| reading.starts_ban)
        };
        if self.traffic.watches_bans && decision.limit_statuses.iter().any(starts_ban) {
            self.traffic.update(|counts| counts.bans = counts.bans.saturating_add(1));
        }
        if self.traffic.watches_application_messages && decision.refusal.is_none() {
            let limits = decision.limit_statuses.iter().map(|status| status.limit);
            let keys = decision.charge_plan.charges.iter().map(|charge| &charge.key);
            if let Some(country) = self.country_of_message(limits.zip(keys)) {
                self.traffic.add_messages(country, 1, 0);
            }
        }
    }

    /// Returns `None` if none of a request's counters counts messages. The country is read from the keys of the limits
    /// that wait for a verification, because an outcome has nothing else in common with its request.
    fn country_of_message<'a, 'k>(&self, counters: impl Iterator<Item = (&'a Limit, &'k Key)>) -> Option<&'k str> {
        let country = |(limit, key): (&Limit, &'k Key)| {
            let mut values = key.attribute_values().split(',').filter(|_| limit.lists_verified());
            values.find_map(|pair| Some(without_suffix(pair.split_once(".country=")?.1))).unwrap_or_default()
        };
        counters.filter(|(limit, _)| self.policy.counts_messages(limit)).map(country).max()
    }

    /// Counts an outcome if it says that an application's code was verified, or that its message was not sent after
    /// all.
    pub(in crate::engine) fn count_outcome(&self, ticket_parts: &[RedeemedTicket<'_>], outcome: Outcome) {
        let is_verified = outcome.name == Some(Outcome::VERIFIED);
        if !self.traffic.watches_application_messages || (!is_verified && (200..300).contains(&outcome.status)) {
            return;
        }
        let keys = ticket_parts.iter().flat_map(|part| &part.receipts.counted_costs).map(|receipt| &receipt.key);
        let counters =
            keys.filter_map(|key| Some((self.outcome_dependent_limit(without_suffix(key.limit_name()))?, key)));
        let Some(country) = self.country_of_message(counters.clone()) else { return };
        let mut settlements = counters
            .filter(|(limit, _)| self.policy.counts_messages(limit))
            .filter_map(|(limit, _)| limit.settlement.as_ref());
        if is_verified {
            self.traffic.add_messages(country, 0, 1);
        } else if settlements.any(|settlement| settlement.refund_on.contains(outcome)) {
            self.traffic.add_messages(country, -1, 0);
        }
    }
}

/// A ticket that is named by a recipient lists each counter's key with a suffix.
fn without_suffix(part_of_key: &str) -> &str {
    part_of_key.split_once('#').map_or(part_of_key, |(part, _)| part)
}
