//! What sending and verifying share: the question to the engine, and the answer's shape.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{CodeError, Desk, Office, billing, seal::Holder, vault::Id};
use crate::{
    doors,
    engine::{Decision, Refusal, Verdict},
    limit::seconds_up,
    policy::{self, Codes, Flaw, Purpose},
    request::{Attributes, Datum, Field, Request, Value, country_of},
    throttle::Throttle,
};

/// A call that the policy's rules have decided on.
pub struct Call<'o> {
    pub office: &'o Office,
    pub purpose: &'o Purpose,
    pub decision: Decision<'o>,
    pub recipient: Result<Recipient, Flaw>,
    /// Of a send, for the budgets of its repeats.
    pub attributes: Option<Vec<(String, String)>>,
    /// For the vault.
    pub deadline: Instant,
}

#[derive(Clone)]
pub struct Recipient {
    /// In E.164.
    pub number: String,
    pub country: &'static str,
    pub holder: Holder,
}

pub struct Answer<'o> {
    /// It allows only where a message is queued, or a code was right.
    pub decision: Decision<'o>,
    /// The message, and the seconds for which its code works.
    pub queued: Option<(Id, u64)>,
}

impl Answer<'_> {
    pub fn status(&self) -> u16 {
        if self.queued.is_some() { 202 } else { self.decision.status() }
    }
}

/// Why a call that the rules allow is refused.
#[derive(Clone, Copy)]
pub enum Objection {
    Invalid(Flaw),
    /// Or expired, or unknown, which a guesser must not learn.
    Wrong,
    Locked(Duration),
    Full,
    Unavailable,
}

impl Objection {
    pub fn to_failure(error: &dyn std::error::Error) -> Self {
        static LOG: Throttle = Throttle::occasional();
        if let Some(suppressed) = LOG.admit() {
            tracing::warn!(%error, suppressed, "codes can be neither sent nor verified");
        }
        Self::Unavailable
    }
}

impl Desk {
    pub(super) fn office(&self, domain: &str) -> Result<Arc<Office>, CodeError> {
        if let Some(office) = self.offices.get(domain) {
            return Ok(office);
        }
        doors::find_domain(&self.engine, domain.as_bytes(), "codes")?;
        Err(CodeError::UnknownPurpose("it has no `codes`".into()))
    }

    pub(super) async fn decide<'o>(
        &self,
        office: &'o Office,
        operation: &'static str,
        purpose: &str,
        request: Request<'_>,
    ) -> Result<Call<'o>, CodeError> {
        let names = office.purposes().iter().map(|purpose| purpose.name.as_str());
        let purpose = office.purpose(purpose).ok_or_else(|| CodeError::UnknownPurpose(policy::mend(purpose, names)))?;

        // An application may pass its client's fields on as they are. These two are not the client's to choose.
        let ours = [(Codes::OPERATION, operation), (Codes::PURPOSE, &purpose.name)];
        let ours = ours.map(|(name, value)| Field::new(name.as_bytes(), value.as_bytes()));
        let mut request = Request { holds: true, ..request };
        request.supplied.retain(|field| ours.iter().all(|our| our.name != field.name));
        request.supplied.extend(ours);

        let recipient = self.recipient(office, purpose, &request);
        let mut decision = self.engine.decide(&office.domain, &request).await?;
        if let Some(hold) = decision.hold.take() {
            Box::pin(hold.wait()).await;
        }
        let deadline = self.engine.store_deadline(Instant::now(), request.deadline);
        let is_sent = operation == Codes::SEND && decision.refusal.is_none();
        let attributes = is_sent.then(|| billing::attributes_to_keep(office, &request)).flatten();
        Ok(Call { office, purpose, decision, recipient, attributes, deadline })
    }

    /// The engine reads only the attributes that its rules need, and a decision keeps none of them.
    fn recipient(&self, office: &Office, purpose: &Purpose, request: &Request<'_>) -> Result<Recipient, Flaw> {
        let attributes = Attributes::new(&office.domain.policy.schema, request);
        let [Value { datum: Datum::Text(e164), .. }] = attributes.get(purpose.to)? else {
            return Err(Flaw::Missing(purpose.to));
        };
        let (number, country) = (String::from_utf8_lossy(e164), country_of(e164).unwrap_or_default());
        Ok(Recipient {
            holder: self.seal.holder(office.name(), &purpose.name, &number),
            number: number.into(),
            country,
        })
    }
}

impl<'o> Call<'o> {
    /// Returns its name in metrics.
    pub fn refuse(&mut self, objection: Objection) -> &'static str {
        let waiting = |verdict, wait| Refusal { retry_after: Some(seconds_up(wait).max(1)), ..Refusal::of(verdict) };
        let (result, refusal) = match objection {
            Objection::Invalid(flaw) => ("invalid", Refusal::invalid(self.decision.policy, None, flaw)),
            Objection::Wrong => (
                "wrong",
                Refusal { message: "The code is wrong or has expired.".into(), ..Refusal::of(Verdict::Invalid) },
            ),
            Objection::Locked(wait) => ("locked", waiting(Verdict::Ban, wait)),
            Objection::Full => ("full", waiting(Verdict::Unavailable, Duration::ZERO)),
            Objection::Unavailable => ("unavailable", waiting(Verdict::Unavailable, Duration::ZERO)),
        };
        self.decision.refusal = Some(refusal.into());
        result
    }

    pub fn answer(mut self, operation: &'static str, result: &'static str, queued: Option<(Id, u64)>) -> Answer<'o> {
        let domain = self.office.name().to_owned();
        metrics::counter!("tidegate_code_calls_total", "domain" => domain, "operation" => operation, "result" => result)
            .increment(1);
        // The outcome is reported from here, and any delay has been served.
        self.decision.ticket = None;
        for reading in self.decision.standings.iter_mut().filter_map(|standing| standing.reading.as_mut()) {
            reading.delay = Duration::ZERO;
        }
        Answer { decision: self.decision, queued }
    }
}
