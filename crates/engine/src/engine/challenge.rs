//! Verifies captcha tokens, with rate limits that keep invalid tokens from flooding the captcha provider.

use std::{
    net::IpAddr,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Domain, Engine, Verdict, decision::PendingDecision, key_names::StoreKeyNamer};
use crate::{
    limit::{Algorithm, RateLimit, SlidingWindowLimit},
    policy::{CaptchaConfig, Policy},
    request::{AttributeId, AttributeValue, NormalizedValue, Request, RequestAttributes},
    store::{Charge, ChargeEffect, ChargePlan, ChargePlanMode, Key, escape_name_for_key},
};

/// No captcha provider issues tokens longer than this many bytes.
const MAX_CAPTCHA_TOKEN_BYTES: usize = 16 << 10;
/// Allows each token one use in a period longer than any provider accepts it. Providers also reject reused tokens, but
/// not reliably when the uses are concurrent.
const SINGLE_USE_TOKEN_LIMIT: Algorithm =
    Algorithm::Sliding(SlidingWindowLimit { amount: 1, period: Duration::from_mins(10) });
/// Limits one client's failed verifications, so that the client cannot exhaust the domain's `max_failures`.
const CAPTCHA_FAILURES_PER_CLIENT: Algorithm = Algorithm::Rate(RateLimit::new(10, Duration::from_mins(1), 19));
/// Caps the burst of the domain's failure limit. A verification in progress counts as a failure until it succeeds, so
/// the burst must leave room for concurrent verifications.
const MAX_CAPTCHA_FAILURE_BURST: u64 = 99;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptchaResult {
    Solved,
    Failed,
    /// The captcha provider gave no usable answer before the deadline.
    Unavailable,
    /// The captcha provider was not called, because the token was already used, too many verifications have failed, or
    /// the store could not check either condition.
    Skipped,
}

pub type VerifyCaptchaFuture<'a> = Pin<Box<dyn Future<Output = CaptchaResult> + Send + 'a>>;

/// Verifies tokens with a captcha provider.
pub trait CaptchaVerifier: Send + Sync {
    /// Sends a token to the captcha provider. The returned future must complete by `deadline`.
    fn verify<'a>(
        &'a self,
        token: &'a str,
        client_address: Option<IpAddr>,
        deadline: Instant,
    ) -> VerifyCaptchaFuture<'a>;
}

#[derive(Clone)]
pub struct CaptchaToken {
    text: String,
    client_address: Option<IpAddr>,
    /// The captcha provider is called only if these charges are within their limits. The first makes the token
    /// single-use, and the others limit failed verifications.
    verification_charges: Vec<Charge>,
}

impl CaptchaToken {
    /// Returns the request's captcha token, or `None` if the token is missing, repeated or malformed.
    pub fn from_attributes(
        policy: &Policy,
        attributes: &RequestAttributes<'_>,
        namer: StoreKeyNamer<'_>,
    ) -> Option<Self> {
        let challenge = policy.challenge.as_ref()?;
        let [token @ AttributeValue { normalized: NormalizedValue::Text(text), .. }] =
            attributes.get(challenge.token_attribute).ok()?
        else {
            return None;
        };
        if text.len() > MAX_CAPTCHA_TOKEN_BYTES || !text.iter().all(u8::is_ascii_graphic) {
            return None;
        }
        let address = attributes.get(AttributeId::IP).ok().and_then(<[_]>::first);

        let prefix = format!("{}:#captcha:failures", escape_name_for_key(&policy.domain));
        let domain_failures_key = namer.key(&prefix, &[]);
        let charge = |key: Key, algorithm| Charge {
            refundable: true,
            ..Charge::new(key.in_shard_of(&domain_failures_key), algorithm, 1)
        };
        let (limit, period) =
            (challenge.failed_verification_quota.amount, challenge.failed_verification_quota.period.duration());
        let mut verification_charges = vec![
            charge(namer.key("#captcha:token:used", &[(challenge.token_attribute, token)]), SINGLE_USE_TOKEN_LIMIT),
            charge(
                domain_failures_key.clone(),
                Algorithm::Rate(RateLimit::new(limit, period, MAX_CAPTCHA_FAILURE_BURST.min(limit.saturating_mul(5)))),
            ),
        ];
        verification_charges.extend(
            address
                .map(|address| charge(namer.key(&prefix, &[(AttributeId::IP, address)]), CAPTCHA_FAILURES_PER_CLIENT)),
        );
        let client_address = address.and_then(|value| {
            if let NormalizedValue::Address(address) = value.normalized { Some(address) } else { None }
        });
        Some(Self { text: String::from_utf8_lossy(text).into(), client_address, verification_charges })
    }
}

impl Engine {
    /// Verifies the request's captcha token if the verdict would be a challenge, and returns whether the captcha was
    /// solved. The verdict is found by a dry run, so that only the real decision that follows counts the request.
    pub(super) async fn verify_captcha_if_challenged(
        &self,
        domain: &Domain,
        request: &Request<'_>,
        charge_plan: &ChargePlan,
        pending: &PendingDecision<'_>,
    ) -> bool {
        let (Some(token), Some(challenge), Some(verifier)) =
            (&pending.captcha_token, &domain.policy.challenge, &domain.captcha_verifier)
        else {
            return false;
        };
        let deadline = self.deadline_reserving_store_call(request.deadline);
        let dry_run: Arc<ChargePlan> =
            ChargePlan { mode: ChargePlanMode::DryRun, ticket_key_and_lifetime: None, ..charge_plan.clone() }.into();
        let readings = self.apply(&dry_run, Instant::now(), deadline).await;
        if !readings
            .and_then(|readings| pending.clone().finish(&dry_run, &readings))
            .is_ok_and(|dry_run| dry_run.verdict() == Verdict::Challenge)
        {
            return false;
        }
        let result = self.verify_captcha_token(token, challenge, &**verifier, deadline).await;
        domain.observer.on_captcha_result(&domain.policy, result);
        result == CaptchaResult::Solved
    }

    async fn verify_captcha_token(
        &self,
        token: &CaptchaToken,
        challenge: &CaptchaConfig,
        verifier: &dyn CaptchaVerifier,
        deadline: Option<Instant>,
    ) -> CaptchaResult {
        let charge_plan = ChargePlan::from_charges(token.verification_charges.clone(), ChargePlanMode::Decide);
        let readings = self.apply(&charge_plan, Instant::now(), deadline).await;
        if !readings
            .is_ok_and(|readings| readings.iter().all(|reading| reading.is_some_and(|reading| reading.cost_fits)))
        {
            return CaptchaResult::Skipped;
        }

        let timeout_at = Instant::now() + challenge.verify_timeout;
        let provider_deadline =
            self.deadline_reserving_store_call(deadline).map_or(timeout_at, |deadline| deadline.min(timeout_at));
        let result = verifier.verify(&token.text, token.client_address, provider_deadline).await;
        let refunds = match result {
            CaptchaResult::Solved => &token.verification_charges[1..],
            // Refunding the single-use counter lets the client retry with the same token.
            CaptchaResult::Unavailable => &token.verification_charges[..1],
            CaptchaResult::Failed | CaptchaResult::Skipped => &[],
        };
        let refunds = refunds.iter().map(|charge| Charge { effect: ChargeEffect::Credit, ..charge.clone() });
        self.apply(&ChargePlan::from_charges(refunds.collect(), ChargePlanMode::Decide), Instant::now(), deadline)
            .await
            .ok();
        result
    }

    /// Returns an earlier deadline that leaves time for one more call to the store.
    fn deadline_reserving_store_call(&self, deadline: Option<Instant>) -> Option<Instant> {
        let now = Instant::now();
        let remaining = deadline?.saturating_duration_since(now);
        Some(now + remaining.saturating_sub((remaining / 4).min(self.store_timeout)))
    }
}
