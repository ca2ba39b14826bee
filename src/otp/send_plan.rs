//! Chooses a send's channel and first provider. That comes before the decision, because rules and prices depend on it.

use std::time::Instant;

use tidegate_engine::{
    engine::Verdict,
    policy::{Channel, OtpPurpose},
    request::Request,
};

use super::{OtpDomain, OtpService, request::SmsRecipient};

#[derive(Clone, Copy, Default)]
pub struct SendPlan {
    pub channel: Channel,
    /// This is true if the send has become a call because earlier messages were not verified.
    pub is_fallback_call: bool,
    /// `route: best` has chosen the provider with this index to go first.
    pub chosen_provider: Option<usize>,
}

impl OtpService {
    /// Plans a send, and adds the plan's channel and price to `request`. `asked` is the channel that the caller named.
    pub(super) async fn plan_send(
        &self,
        (otp_domain, purpose): (&OtpDomain, &OtpPurpose),
        recipient: Option<&SmsRecipient>,
        asked: Option<Channel>,
        request: &mut Request<'_>,
    ) -> SendPlan {
        let plan_for = |channel, request: &mut Request<'_>| {
            let country = recipient.map_or("", |recipient| recipient.country);
            let route = purpose.route(channel, country);
            let chosen = purpose
                .routes_by_results(channel)
                .then(|| self.domains.router.choose(otp_domain, country, route))
                .flatten();
            request.provider_price = chosen.or(route.first()).and_then(|step| step.price);
            otp_domain.set_channel_attribute(request, Some(channel));
            SendPlan { channel, is_fallback_call: false, chosen_provider: chosen.map(|step| step.provider_index) }
        };
        if let Some(recipient) = recipient.filter(|_| asked.is_none() && purpose.voice.is_some())
            && Box::pin(self.is_fallback_call_due(purpose, recipient, request.deadline)).await
        {
            let call = plan_for(Channel::Voice, request);
            if Box::pin(self.would_admit(otp_domain, request)).await {
                return SendPlan { is_fallback_call: true, ..call };
            }
        }
        plan_for(asked.unwrap_or_default(), request)
    }

    async fn is_fallback_call_due(
        &self,
        purpose: &OtpPurpose,
        recipient: &SmsRecipient,
        deadline: Option<Instant>,
    ) -> bool {
        let Some((hours, after_messages)) =
            purpose.voice.as_ref().and_then(|voice| Some((voice.hours, voice.after_messages?)))
        else {
            return false;
        };
        let count = |deadline| self.store.count_unverified_messages(recipient.store_ids.under_current_secret, deadline);
        !purpose.route(Channel::Voice, recipient.country).is_empty()
            && hours.contains_in_every_zone(recipient.number.as_bytes(), self.engine.clock.now().to_timestamp())
            && self
                .with_migrated_records(recipient.store_ids, self.engine.store_deadline(Instant::now(), deadline), count)
                .await
                .is_ok_and(|count| count >= after_messages)
    }

    /// Returns whether the rules would let the request pass, with a captcha if need be. A caller who did not ask for a
    /// call should get a text rather than a refusal by the rules for calls.
    async fn would_admit(&self, otp_domain: &OtpDomain, request: &mut Request<'_>) -> bool {
        request.dry_run = true;
        let verdict = self.engine.decide(&otp_domain.domain, request).await.map(|decision| decision.verdict());
        request.dry_run = false;
        matches!(verdict, Ok(Verdict::Allow | Verdict::Challenge))
    }
}
