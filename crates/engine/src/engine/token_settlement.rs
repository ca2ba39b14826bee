//! Tells the observer what a settled model call has used.

use super::{Domain, ReportedUsage};
use crate::{
    limit::Money,
    policy::{CostSource, Outcome},
    store::RedeemedTicket,
};

impl Domain {
    /// Reports a call once, however many limits counted it. The first of them with prices gives its model and its cost.
    pub(super) fn observe_tokens(&self, parts: &[RedeemedTicket<'_>], outcome: Outcome, usage: &ReportedUsage) {
        if self.policy.schema.llm.is_none() {
            return;
        }
        let receipts = parts.iter().flat_map(|part| &part.receipts.counted_costs);
        let token_limits = receipts.filter_map(|receipt| {
            let (index, limit) = self.indexed_outcome_dependent_limit(receipt.key.limit_name())?;
            let CostSource::Tokens(cost) = &limit.cost else { return None };
            Some((index, limit, cost, receipt))
        });
        let first_priced = token_limits
            .min_by_key(|&(index, limit, cost, _)| (!limit.counts_money(), cost.price_attribute().is_none(), index));
        let Some((_, limit, cost, receipt)) = first_priced else { return };
        let tokens = usage.tokens(outcome);
        let spent = tokens.and_then(|tokens| cost.of(tokens, receipt.price_row)).unwrap_or(receipt.cost);
        let (model, spent) = (cost.model_name(receipt.price_row), limit.counts_money().then_some(Money(spent)));
        self.observer.on_model_call_settled(&self.policy, model, tokens.unwrap_or_default(), spent);
    }
}
