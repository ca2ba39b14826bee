//! Lets an application say, by the number alone, that a code was verified or a message was not delivered.
//!
//! A proxy spends a send's ticket as soon as the application answers. So each send that a `conversion` limit applies to
//! leaves a second ticket, which is named by the recipient's keyed digest. A later send to the recipient replaces that
//! ticket, and a report redeems it. A verification therefore earns once, however many messages carried its code.

use std::time::Instant;

use futures_util::future::join_all;

use super::{Decision, Domain, Engine, ReportedUsage, StoreDown, key_names::StoreKeyNamer};
use crate::{
    policy::{InvalidRequestReason, Limit, Outcome, Policy},
    request::{AttributeId, AttributeValue, Request, RequestAttributes},
    store::{
        Charge, ChargeEffect, ChargePlan, ChargeReceipts, CounterPlacement, Key, Receipt, escape_name_for_key,
        ticket::{self, ticket_text},
    },
};

/// A recipient's ticket must be in one shard with the keys that it lists. So it lists each counter with this suffix,
/// under which nothing is stored.
const COUNTER_REFERENCE_SUFFIX: &str = "sent";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecipientReportError {
    #[error("the policy has no `conversion` limit")]
    NoConversionLimit,
    #[error("{0}")]
    UnusableRecipient(String),
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

/// The limits that agree on both fields share one ticket for each recipient.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RecipientTicketKind {
    recipient: AttributeId,
    placement: CounterPlacement,
}

impl RecipientTicketKind {
    pub fn all_in(policy: &Policy) -> Vec<Self> {
        let mut kinds = Vec::new();
        for kind in policy.rules.iter().flat_map(|rule| &rule.limits).filter_map(Self::of_limit) {
            if !kinds.contains(&kind) {
                kinds.push(kind);
            }
        }
        kinds
    }

    fn of_limit(limit: &Limit) -> Option<Self> {
        Some(Self { recipient: limit.conversion_recipient()?, placement: limit.counter_placement })
    }

    fn key(self, domain: &Domain, namer: StoreKeyNamer<'_>, recipient: &AttributeValue<'_>) -> Key {
        let prefix = format!("{}:#recipient:", escape_name_for_key(&domain.policy.domain));
        let name = namer.key(&prefix, &[(self.recipient, recipient)]);
        ticket::named_ticket_key(self.placement, name.shard(), namer.hasher.digest(name.name().as_bytes()).as_ref())
    }
}

impl Engine {
    /// Applies `verified` or `undelivered` to the latest send to the recipient that `request` names. Returns whether
    /// there was such a send that had no outcome yet.
    pub async fn settle_by_recipient(
        &self,
        domain: &Domain,
        request: &Request<'_>,
        outcome: Outcome,
    ) -> Result<bool, RecipientReportError> {
        let (tickets, usage) = (self.recipient_tickets(domain, request)?, ReportedUsage::default());
        let settle = async |(current, previous): &(Key, Option<Key>)| {
            let settle = |ticket| self.settle_or_relay(ticket_text(ticket).as_bytes(), outcome, &usage);
            match (settle(current).await?, previous) {
                (false, Some(previous)) => settle(previous).await,
                (is_found, _) => Ok(is_found),
            }
        };
        let results = join_all(tickets.iter().map(settle)).await;
        results.into_iter().try_fold(false, |any_found, is_found: Result<_, StoreDown>| Ok(is_found? || any_found))
    }

    /// Returns each ticket that the request's recipient may have, with its key under the previous secret.
    fn recipient_tickets(
        &self,
        domain: &Domain,
        request: &Request<'_>,
    ) -> Result<Vec<(Key, Option<Key>)>, RecipientReportError> {
        let schema = &domain.policy.schema;
        let (attributes, namer) =
            (RequestAttributes::new(schema, request), StoreKeyNamer { schema, hasher: &self.hasher });
        let unusable = |reason: InvalidRequestReason| RecipientReportError::UnusableRecipient(reason.describe(schema));
        let first_kind = domain.recipient_ticket_kinds.first().ok_or(RecipientReportError::NoConversionLimit)?;
        let mut tickets = Vec::new();
        for kind in &domain.recipient_ticket_kinds {
            if let Some(recipient) = attributes.get(kind.recipient).map_err(|error| unusable(error.into()))?.first() {
                let key_from = |namer| kind.key(domain, namer, recipient);
                tickets.push((key_from(namer), namer.for_previous_secret().map(key_from)));
            }
        }
        if tickets.is_empty() {
            return Err(unusable(InvalidRequestReason::MissingAttribute(first_kind.recipient)));
        }
        Ok(tickets)
    }

    /// Stores the recipient's ticket for an allowed send. If the store fails, the send can earn nothing.
    pub(super) async fn remember_send(
        &self,
        domain: &Domain,
        request: &Request<'_>,
        decision: &Decision<'_>,
        deadline: Instant,
    ) {
        let plans: Vec<_> = {
            let attributes = RequestAttributes::new(&domain.policy.schema, request);
            let plan_for = |&kind| self.recipient_ticket_plan(domain, kind, &attributes, decision).map(Into::into);
            domain.recipient_ticket_kinds.iter().filter_map(plan_for).collect()
        };
        join_all(plans.iter().map(|plan| self.store.apply(plan, deadline))).await;
    }

    fn recipient_ticket_plan(
        &self,
        domain: &Domain,
        kind: RecipientTicketKind,
        attributes: &RequestAttributes<'_>,
        decision: &Decision<'_>,
    ) -> Option<ChargePlan> {
        let all_charges = decision.charge_plan.charges.iter().zip(&decision.limit_statuses);
        let charges = all_charges.filter(|(_, status)| RecipientTicketKind::of_limit(status.limit) == Some(kind));
        let settlements = charges.clone().filter_map(|(_, status)| status.limit.settlement.as_ref());
        let lifetime = settlements.map(|settlement| settlement.ticket_expires_after).max()?;
        let namer = StoreKeyNamer { schema: &domain.policy.schema, hasher: &self.hasher };
        let ticket = kind.key(domain, namer, attributes.get(kind.recipient).ok()?.first()?);
        let references = charges.map(|(charge, status)| {
            let key = charge.key.with_suffix(COUNTER_REFERENCE_SUFFIX).in_shard_of(&ticket);
            let counted = status.reading.map_or(0, |reading| reading.cost_added_by_charge);
            Charge {
                effect: ChargeEffect::ReceiptOnly,
                enforced: false,
                needs_receipt: true,
                plan: charge.plan,
                placement: kind.placement,
                ..Charge::new(key, charge.algorithm.clone(), counted)
            }
        });
        let charges = references.collect();
        Some(ChargePlan { charges, ticket_key_and_lifetime: Some((ticket, lifetime)), ..ChargePlan::default() })
    }
}

/// Counts a settlement in the metrics if it has earned room.
pub(super) fn count_verified_send(domain: &Domain, settlement: &ChargePlan) {
    let earnings = settlement.charges.iter().filter(|charge| charge.effect == ChargeEffect::Earn);
    let mut rules: Vec<_> = earnings.map(|charge| charge.key.rule_and_values().0).collect();
    rules.dedup();
    for rule in rules {
        metrics::counter!("tidegate_conversions_total", "domain" => domain.policy.domain.clone(), "rule" => rule)
            .increment(1);
    }
}

/// Returns the receipts with their counters' own keys if they are from a recipient's ticket, and `None` otherwise.
pub(super) fn resolve_recipient_receipts(receipts: &ChargeReceipts) -> Option<ChargeReceipts> {
    let resolve = |receipt: &Receipt| {
        let reference = &receipt.key;
        let name = reference.name().strip_suffix(COUNTER_REFERENCE_SUFFIX)?.strip_suffix('#')?;
        let (limit_name, values) = name.split_at(reference.limit_name().len().min(name.len()));
        Some(Receipt { key: Key::with_values(limit_name, values.trim_start_matches(':')), ..*receipt })
    };
    let counted_costs = receipts.counted_costs.iter().map(resolve).collect::<Option<_>>()?;
    Some(ChargeReceipts { counted_costs, ..*receipts })
}
