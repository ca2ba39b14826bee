//! Describes why a request was refused, and the status, message and body that its client gets.

use super::{LimitStatus, Verdict};
use crate::{
    limit::{Money, WaitTime, ceil_seconds},
    llm::ErrorFormat,
    policy::{InvalidRequestReason, Placeholder, PlaceholderValue, Policy, RefusalBody, Rule, fill_in_message},
    request::AttributeId,
};

const SEE_OTHER: u16 = 303;
const CONTENT_TOO_LARGE: u16 = 413;
const EMPTY_BALANCE_MESSAGE: &str = "Your credit has run out.";
const LOW_BALANCE_MESSAGE: &str = "Your credit does not cover the tokens that this request may use.";

#[derive(Clone, Debug)]
pub struct Refusal<'p> {
    pub verdict: Verdict,
    /// Holds the refusing rule and its index in the policy, or `None` if the refusal does not come from a rule.
    pub rule: Option<(usize, &'p Rule)>,
    /// Is true if a limit refused the request, and false if the request was found blocked or invalid during planning.
    pub is_caused_by_limit: bool,
    /// Holds the limit whose quota refused the request. It is `None` if the limit refused because the store failed.
    pub limit_status: Option<LimitStatus<'p>>,
    /// A block on this attribute refused the request. It is `None` for an operator's block on a network.
    pub blocked_attribute: Option<AttributeId>,
    pub invalid_reason: Option<InvalidRequestReason>,
    pub status: u16,
    pub message: String,
    /// The same request would pass after this many seconds, if no other request were charged in the meantime.
    pub retry_after_secs: Option<u64>,
    /// Holds the URL of the page where the client can solve the challenge.
    pub challenge_page_url: Option<&'p str>,
    /// A request to the API of a language model is refused with that API's own kind of error.
    pub error_format: Option<ErrorFormat>,
}

impl<'p> Refusal<'p> {
    fn with_defaults(verdict: Verdict, rule: Option<(usize, &'p Rule)>) -> Self {
        let (status, message) = (verdict.default_http_status(), verdict.default_message().into());
        Self {
            verdict,
            rule,
            is_caused_by_limit: false,
            limit_status: None,
            blocked_attribute: None,
            invalid_reason: None,
            status,
            message,
            retry_after_secs: None,
            challenge_page_url: None,
            error_format: None,
        }
    }

    /// Creates a refusal that does not come from a rule.
    pub fn without_rule(verdict: Verdict) -> Self {
        Self::with_defaults(verdict, None)
    }

    pub(super) fn blocked(attribute: Option<AttributeId>) -> Self {
        Self { blocked_attribute: attribute, ..Self::without_rule(Verdict::Block) }
    }

    pub fn invalid(policy: &'p Policy, rule: Option<usize>, invalid_reason: InvalidRequestReason) -> Self {
        let message = invalid_reason.describe(&policy.schema);
        let defaults = Self::with_defaults(Verdict::Invalid, rule.map(|index| (index, &policy.rules[index])));
        let status =
            if invalid_reason == InvalidRequestReason::BODY_TOO_LARGE { CONTENT_TOO_LARGE } else { defaults.status };
        Self { status, message, invalid_reason: Some(invalid_reason), ..defaults }
    }

    /// Creates the refusal for a limit. `wait` applies to the whole request, so it may exceed this limit's own wait.
    pub(super) fn from_limit(limit_status: &LimitStatus<'p>, wait: WaitTime) -> Self {
        let verdict = limit_status.verdict();
        let mut refusal = Self {
            is_caused_by_limit: true,
            ..Self::with_defaults(verdict, Some((limit_status.rule_index, limit_status.rule)))
        };
        refusal.retry_after_secs = match wait {
            WaitTime::NONE if verdict == Verdict::Challenge => None,
            WaitTime::For(wait) => Some(ceil_seconds(wait).max(1)),
            WaitTime::Never => None,
        };
        // A limit's own status, message and body describe its quota, so they are not used for a store outage.
        if verdict != Verdict::Unavailable {
            let limit = limit_status.limit;
            refusal.limit_status = Some(*limit_status);
            refusal.status = limit.refusal_status.unwrap_or(refusal.status);
            if limit.is_balance() && verdict == Verdict::Reject {
                refusal.message =
                    if limit.counts_tokens() { LOW_BALANCE_MESSAGE } else { EMPTY_BALANCE_MESSAGE }.into();
            }
            let fill_in = |template| fill_in_message(template, |placeholder| refusal.value_of(placeholder));
            if let Some(message) = limit.refusal_message.as_deref().and_then(fill_in) {
                refusal.message = message;
            }
        }
        refusal
    }

    /// Says that a model call can never fit. Its status is that of an invalid request, because clients retry a 429.
    pub(super) fn reword_as_too_many_tokens(&mut self, limit_status: &LimitStatus<'p>, reserved: u64) {
        let numbers = limit_status.limit.is_visible_to_clients().then(|| {
            format!(": it may use {reserved} tokens, and at most {} fit", limit_status.effective.algorithm().capacity())
        });
        (self.status, self.retry_after_secs) = (Verdict::Invalid.default_http_status(), None);
        self.message = format!(
            "This request can never fit the limit{}. Shorten the prompt, or lower the maximum of output tokens.",
            numbers.unwrap_or_default()
        );
    }

    /// Returns the template for the refusal's body: the refusing limit's, or else the policy's.
    pub fn body_template(&self, policy: &'p Policy) -> Option<&'p RefusalBody> {
        self.limit_status.and_then(|status| status.limit.refusal_body.as_deref()).or(policy.refusal_body.as_ref())
    }

    /// Fills in [`Self::body_template`]. The policy's template serves every rule, so it does not count as asking for
    /// the numbers of a hidden limit, unless they are the client's own money.
    pub fn render_body(&self, template: &RefusalBody) -> String {
        let shows_numbers = self.limit_status.is_some_and(|LimitStatus { rule, limit, .. }| {
            limit.refusal_body.is_some()
                || limit.is_visible_to_clients()
                || (limit.counts_money() && !rule.key.is_empty())
        });
        template.render(|placeholder| match placeholder {
            Placeholder::Limit | Placeholder::Used | Placeholder::Remaining if !shows_numbers => None,
            _ => self.value_of(placeholder),
        })
    }

    fn value_of(&self, placeholder: Placeholder) -> Option<PlaceholderValue<'_>> {
        use PlaceholderValue::{Count, Text};
        match placeholder {
            Placeholder::Message => Some(Text(&self.message)),
            Placeholder::Status => Some(Count(self.status.into())),
            Placeholder::RetryAfter => self.retry_after_secs.map(Count),
            Placeholder::Rule => self.rule.map(|(_, rule)| Text(&rule.name)),
            Placeholder::Verdict => Some(Text(self.verdict.name())),
            _ => limit_value(self.limit_status.as_ref()?, placeholder),
        }
    }

    /// Adds the policy's captcha page to a challenge, and changes the status to 303 if the client is a browser.
    pub(super) fn with_redirect(mut self, policy: &'p Policy, from_browser: bool) -> Self {
        if self.verdict == Verdict::Challenge {
            self.challenge_page_url = policy.challenge.as_ref().and_then(|challenge| challenge.redirect_url.as_deref());
            self.status = if from_browser && self.challenge_page_url.is_some() { SEE_OTHER } else { self.status };
        }
        self
    }

    /// Returns the value for the `Location` header, if the refusal is a redirect.
    pub fn redirect_location(&self) -> Option<&'p str> {
        self.challenge_page_url.filter(|_| self.status == SEE_OTHER)
    }
}

/// Returns one of the client's own numbers under a limit, or its plan.
fn limit_value<'p>(limit_status: &LimitStatus<'p>, placeholder: Placeholder) -> Option<PlaceholderValue<'p>> {
    let (LimitStatus { limit, effective, .. }, reading) = (limit_status, limit_status.reading?);
    let amount = match placeholder {
        Placeholder::Plan => {
            return limit.plan_attribute().map(|_| PlaceholderValue::Text(effective.plan_name().unwrap_or("default")));
        }
        Placeholder::Reset if !limit.is_balance() && limit_status.verdict() != Verdict::Block => {
            let wait = match limit_status.retry_wait() {
                WaitTime::For(wait) if !wait.is_zero() => wait,
                _ => reading.reset_after,
            };
            return Some(PlaceholderValue::Count(ceil_seconds(wait)));
        }
        Placeholder::Used => reading.used,
        _ if effective.is_unlimited() => return None,
        Placeholder::Limit if limit.is_balance() => reading.capacity,
        Placeholder::Limit => effective.amount(),
        Placeholder::Remaining => reading.remaining,
        _ => return None,
    };
    Some(if limit.counts_money() { PlaceholderValue::Money(Money(amount)) } else { PlaceholderValue::Count(amount) })
}
