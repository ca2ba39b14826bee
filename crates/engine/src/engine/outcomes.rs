//! Settles a request's charges once its outcome is known.

use std::{sync::Arc, time::Instant};

use futures_util::future::join_all;

use super::{Domain, Engine, ReportedUsage, StoreDown, conversions};
use crate::{
    limit::PlanId,
    policy::{CostSource, EffectiveLimit, Limit, LimitOverrides, Outcome},
    store::{
        BACKGROUND_STORE_CALL_TIMEOUT, Charge, ChargeEffect, ChargePlan, ChargeReceipts, CounterPlacement, Receipt,
        RedeemedTicket, TicketRenewal, ticket,
    },
};

impl Engine {
    /// Applies an outcome to a ticket's charges, and returns whether the ticket was valid. The ticket is redeemed
    /// before its refunds are made, so a failure can lose a refund but never repeat one.
    pub async fn settle(
        &self,
        ticket: &[u8],
        outcome: impl Into<Outcome>,
        usage: &ReportedUsage,
    ) -> Result<bool, StoreDown> {
        self.settle_selected_charges(ticket, outcome.into(), usage, |charge| charge.effect != ChargeEffect::Earn).await
    }

    /// Settles the tickets of the messages that carried one verified code, given with the oldest first. Only the latest
    /// valid ticket earns room, or many messages to one number would pay for as many more.
    pub async fn settle_verified_code(&self, tickets: &[String]) {
        let (mut tickets, usage) = (tickets.iter().rev(), ReportedUsage::default());
        for ticket in tickets.by_ref() {
            if self.settle_selected_charges(ticket.as_bytes(), Outcome::CODE_VERIFIED, &usage, |_| true).await
                != Ok(false)
            {
                break;
            }
        }
        join_all(tickets.map(|ticket| self.settle(ticket.as_bytes(), Outcome::CODE_VERIFIED, &usage))).await;
    }

    /// Settles a ticket like [`Self::settle`] but leaves its budgets and balances charged, for a request that costs money whatever
    /// its outcome.
    pub async fn settle_except_budgets(&self, ticket: &[u8], outcome: Outcome) -> Result<(), StoreDown> {
        self.settle_selected_charges(ticket, outcome, &ReportedUsage::default(), |charge| !charge.is_eviction_exempt)
            .await
            .map(drop)
    }

    async fn settle_selected_charges(
        &self,
        ticket: &[u8],
        outcome: Outcome,
        usage: &ReportedUsage,
        should_settle: fn(&Charge) -> bool,
    ) -> Result<bool, StoreDown> {
        let Some(ticket) = ticket::parse_ticket(ticket) else {
            return Ok(false);
        };
        let parts = self.store.redeem_ticket(ticket, self.background_store_deadline()).await.map_err(|_| StoreDown)?;
        let Some(domain) = parts.iter().find_map(|part| self.issuing_domain(&part.receipts)) else {
            return Ok(!parts.is_empty());
        };
        domain.count_outcome(&parts, outcome);
        domain.observe_tokens(&parts, outcome, usage);
        let settle = |part| self.settle_redeemed_ticket(&domain, part, outcome, usage, should_settle);
        let settled = join_all(parts.iter().map(settle)).await;
        settled.into_iter().collect::<Result<(), _>>().map(|()| true)
    }

    async fn settle_redeemed_ticket(
        &self,
        domain: &Domain,
        part: &RedeemedTicket<'_>,
        outcome: Outcome,
        usage: &ReportedUsage,
        should_settle: fn(&Charge) -> bool,
    ) -> Result<(), StoreDown> {
        let recipient_receipts = conversions::resolve_recipient_receipts(&part.receipts);
        let receipts = recipient_receipts.as_ref().unwrap_or(&part.receipts);
        // A report by recipient does not show that the outcomes of requests are arriving.
        if recipient_receipts.is_none() {
            domain.outcome_monitor.record_outcome();
        }
        let mut charges = settlement_charges(domain, &self.domains.overrides.limits, receipts, outcome, usage);
        // A recipient's ticket is stored apart from its counters, and exists so that it can earn room.
        let store = if recipient_receipts.is_some() { &*self.store } else { part.store };
        charges.retain(|charge| recipient_receipts.is_some() || should_settle(charge));
        if !charges.is_empty() {
            // A Redis that resumes after a pause gives up the ticket before its circuit breaker has closed again.
            let charge_plan = Arc::new(ChargePlan { charges, waits_for_recovery: true, ..ChargePlan::default() });
            store.apply(&charge_plan, self.background_store_deadline()).await.map_err(|_| StoreDown)?;
            conversions::count_verified_send(domain, &charge_plan);
        }
        Ok(())
    }

    /// Extends the ticket and concurrency slots of a request that is still in progress. Returns whether the ticket was
    /// valid.
    pub async fn renew_ticket(&self, ticket: &[u8]) -> Result<bool, StoreDown> {
        let Some(ticket) = ticket::parse_ticket(ticket) else {
            return Ok(false);
        };
        let renewal_for = |receipts: &ChargeReceipts| {
            self.issuing_domain(receipts)
                .inspect(|domain| domain.outcome_monitor.record_outcome())
                .map(|domain| build_ticket_renewal(&domain, receipts))
                .unwrap_or_default()
        };
        self.store.renew_ticket(&ticket, &renewal_for, self.background_store_deadline()).await.map_err(|_| StoreDown)
    }

    fn issuing_domain(&self, receipts: &ChargeReceipts) -> Option<Arc<Domain>> {
        self.domains.get(&receipts.counted_costs.first()?.key.domain())
    }

    /// Returns the deadline for a store call that is not bound by a request's deadline.
    pub(super) fn background_store_deadline(&self) -> Instant {
        Instant::now() + self.store_timeout.max(BACKGROUND_STORE_CALL_TIMEOUT)
    }
}

/// Returns the charges that settle a ticket under the current policy. Limits that have been removed from the policy
/// since the ticket was issued are skipped.
fn settlement_charges(
    domain: &Domain,
    overrides: &LimitOverrides,
    receipts: &ChargeReceipts,
    outcome: Outcome,
    usage: &ReportedUsage,
) -> Vec<Charge> {
    let charges = receipts.counted_costs.iter().filter_map(|&Receipt { ref key, cost: counted, plan, price_row }| {
        let limit = domain.outcome_dependent_limit(key.limit_name())?;
        let settlement = limit.settlement.as_ref()?;
        let algorithm = EffectiveLimit::resolve(limit, plan, key, overrides).algorithm().into_owned();
        let conversion = algorithm.as_conversion();
        let (effect, amount) = if let Some(conversion) = conversion.filter(|_| outcome == Outcome::CODE_VERIFIED) {
            (ChargeEffect::Earn, conversion.earned_by_verification(counted > 0))
        } else if limit.limits_concurrency() {
            (ChargeEffect::Refund(receipts.slots_renewed_at), counted)
        } else if settlement.reset_on.contains(outcome) {
            (ChargeEffect::Clear, 0)
        } else if settlement.refund_on.contains(outcome) {
            (ChargeEffect::Refund(receipts.charged_at), counted)
        } else {
            match reported_cost(domain, limit, price_row, outcome, usage)? {
                used if used > counted => (ChargeEffect::Add, used - counted),
                used => (ChargeEffect::Refund(receipts.charged_at), counted - used),
            }
        };
        let placement = if conversion.is_some() { limit.counter_placement } else { CounterPlacement::Home };
        let charge = Charge::new(key.clone(), algorithm, amount);
        (amount > 0 || effect == ChargeEffect::Clear).then(|| Charge {
            effect,
            enforced: false,
            placement,
            is_eviction_exempt: limit.counts_money(),
            ..charge
        })
    });
    charges.collect()
}

/// Returns the actual cost that the outcome reports for a limit, or `None` if the outcome reports no cost for it.
fn reported_cost(
    domain: &Domain,
    limit: &Limit,
    price_row: PlanId,
    outcome: Outcome,
    usage: &ReportedUsage,
) -> Option<u64> {
    let (name, amount) = match &limit.cost {
        CostSource::Reported { name, .. } => (&**name, usage.cost(name, limit)),
        CostSource::Tokens(cost) => match usage.tokens(outcome) {
            Some(tokens) => return cost.of(tokens, price_row),
            None => ("input and output", None),
        },
        _ => return None,
    };
    if amount.is_none() && (200..300).contains(&outcome.status) {
        domain.observer.on_usage_missing(&domain.policy, name);
    }
    amount
}

fn build_ticket_renewal(domain: &Domain, receipts: &ChargeReceipts) -> TicketRenewal {
    let mut renewal = TicketRenewal::default();
    for Receipt { key, cost: counted, .. } in &receipts.counted_costs {
        if let Some(limit @ Limit { settlement: Some(settlement), .. }) =
            domain.outcome_dependent_limit(key.limit_name())
        {
            renewal.lifetime = renewal.lifetime.max(settlement.ticket_expires_after);
            if limit.limits_concurrency() && *counted > 0 {
                renewal.concurrency_slots.push((key.clone(), *counted, settlement.ticket_expires_after));
            }
        }
    }
    renewal
}
