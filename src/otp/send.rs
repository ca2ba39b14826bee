//! Handles a request to send a code, by queueing a message with a new code or with the recipient's unexpired code.

use tidegate_engine::{
    engine::Decision,
    policy::{Channel, InvalidRequestReason, OtpConfig, Outcome, SettlementConfig},
    request::Request,
    store::{ChargeEffect, ChargePlan, CounterReadings, StoreError},
};

use super::{
    OtpDomain, OtpError, OtpService,
    billing::Prepayment,
    cipher,
    message_details::QueuedSmsDetails,
    request::{DecidedOtpRequest, OtpOperation, OtpRejection, OtpResponse, REFUSED_BY_POLICY_RESULT},
    store::{EnqueuedSms, OtpId, SmsQueueId, SmsToEnqueue},
};
use crate::{
    cipher::{CipherError, random_bytes},
    record::EventKind,
};

impl OtpService {
    /// `channel` is the name of the channel that the caller asks for, or is empty.
    pub(super) async fn send<'o>(
        &self,
        otp_domain: &'o OtpDomain,
        purpose: &str,
        channel: &str,
        request: Request<'_>,
    ) -> Result<OtpResponse<'o>, OtpError> {
        let operation = OtpOperation::Send(asked_channel(otp_domain, channel, &request)?);
        let mut decided = self.decide(otp_domain, operation, purpose, request).await?;
        if decided.decision.refusal.is_some() {
            return Ok(self.respond(decided, REFUSED_BY_POLICY_RESULT, None).await);
        }
        let (result, message) = match self.enqueue(&decided).await {
            Ok(message) if message.is_duplicate => {
                self.undo_charges(&mut decided.decision, false).await;
                ("joined", Some(message))
            }
            Ok(message) => {
                otp_domain.consumer_wakeups[message.id.shard()].notify_one();
                if message.channel == Channel::Voice {
                    let (domain, reason) = (
                        otp_domain.name().to_owned(),
                        if decided.plan.is_fallback_call { "fallback" } else { "asked" },
                    );
                    metrics::counter!("tidegate_code_voice_calls_total", "domain" => domain, "reason" => reason)
                        .increment(1);
                }
                ("queued", Some(message))
            }
            Err(rejection) => {
                let mut readings =
                    decided.decision.limit_statuses.iter().filter_map(|limit_status| limit_status.reading);
                // A store that failed during this request may still have queued the message, so the rate-limit charges
                // are kept. They are undone if this instance's in-memory fallback counted them, because the store was
                // already down.
                if !matches!(rejection, OtpRejection::Unavailable) || readings.any(|reading| reading.is_fallback) {
                    let is_server_fault = matches!(
                        rejection,
                        OtpRejection::QueueFull | OtpRejection::StoreRefused | OtpRejection::Unavailable
                    );
                    self.undo_charges(&mut decided.decision, is_server_fault).await;
                }
                (decided.refuse(rejection), None)
            }
        };
        Ok(self.respond(decided, result, message).await)
    }

    async fn enqueue(&self, decided: &DecidedOtpRequest<'_>) -> Result<EnqueuedSms, OtpRejection> {
        let DecidedOtpRequest { otp_domain, purpose, plan, decision, .. } = decided;
        let recipient = decided.recipient.clone().map_err(OtpRejection::Invalid)?;
        if purpose.route(plan.channel, recipient.country).is_empty() {
            let codes = decision.policy.otp.as_ref().filter(|_| plan.channel == Channel::Voice);
            let unserved = codes.map_or(purpose.phone_attribute, |codes| codes.channel_attribute);
            return Err(OtpRejection::Invalid(InvalidRequestReason::Unlisted(unserved)));
        }
        let awaits_verification =
            decision.settlement_configs().any(|settlement| settlement.lists_outcome(Outcome::VERIFIED));
        let details = QueuedSmsDetails {
            purpose: purpose.name.clone(),
            number: recipient.number,
            country: recipient.country.into(),
            ticket: decision.outcome_ticket.clone(),
            settles_when_sent: !awaits_verification
                && !decision.settlement_configs().all(SettlementConfig::has_only_otp_outcomes),
            other_attributes: decided.attributes_for_retry_charges.clone(),
            channel: plan.channel,
            is_fallback_call: plan.is_fallback_call,
            chosen_provider: plan.chosen_provider.map(|index| otp_domain.providers[index].name.clone()),
            prepayment: Prepayment::from_decision(decision),
            undelivered_by: Vec::new(),
        };
        let recipient_id = recipient.store_ids.under_current_secret;
        let new_message = || -> Result<_, CipherError> {
            let (id, code) =
                (OtpId(random_bytes()?).in_shard_of(recipient_id), cipher::generate_otp_code(purpose.code_length)?);
            Ok(SmsToEnqueue {
                queue: SmsQueueId { domain: otp_domain.name().into(), shard: recipient_id.shard() },
                recipient_id,
                id,
                code_digest: self.cipher.code_digest(recipient_id, code.as_bytes()),
                encrypted_code: self.cipher.encrypt(recipient_id, code.into())?,
                encrypted_details: details.encrypt(&self.cipher, id)?,
                ticket_to_settle: details.ticket.clone().filter(|_| awaits_verification),
                channel: plan.channel,
                event: self
                    .request_event(decided)
                    .map(|event| event.with_result(EventKind::Send, "queued").with_message(id, plan.channel)),
            })
        };
        let new_message = new_message().map_err(|error| OtpRejection::log_and_return_unavailable(&error))?;
        let store_result = self
            .with_migrated_records(recipient.store_ids, decided.deadline, |deadline| {
                self.store.enqueue(new_message, purpose, deadline)
            })
            .await;
        store_result.map_err(|error| {
            let unavailable = OtpRejection::log_and_return_unavailable(&error);
            if matches!(error, StoreError::Refused(_)) { OtpRejection::StoreRefused } else { unavailable }
        })?
    }

    /// Undoes the charges of a send that queued no message. Limits that count every attempt keep their charge unless
    /// `include_attempts` is true.
    async fn undo_charges(&self, decision: &mut Decision<'_>, include_attempts: bool) {
        let readings: CounterReadings =
            decision.limit_statuses.drain(..).map(|limit_status| limit_status.reading).collect();
        let mut charge_plan = ChargePlan::clone(&decision.charge_plan);
        for charge in
            charge_plan.charges.iter_mut().filter(|charge| include_attempts && charge.effect == ChargeEffect::Attempt)
        {
            charge.effect = ChargeEffect::Charge;
        }
        self.engine.undo_charges(&charge_plan, &readings).await;
    }
}

/// Reads the channel that the caller names. Where a purpose makes calls, it may also stand among the attributes.
fn asked_channel(otp_domain: &OtpDomain, named: &str, request: &Request<'_>) -> Result<Option<Channel>, OtpError> {
    let attribute = || {
        let mut fields = request.supplied_attributes.iter();
        let field = fields.find(|field| field.name == OtpConfig::CHANNEL_ATTRIBUTE.as_bytes())?;
        otp_domain.purposes().iter().any(|purpose| purpose.voice.is_some()).then_some(field.value)
    };
    let name = Some(named.as_bytes()).filter(|name| !name.is_empty()).or_else(attribute);
    name.filter(|name| !name.is_empty())
        .map(|name| Channel::from_name(name).ok_or(OtpError::UnknownChannel))
        .transpose()
}
