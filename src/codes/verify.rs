//! Spends a code, or counts a wrong guess.

use futures_util::future::join_all;

use super::{
    CodeError, Desk, Office,
    call::{Answer, Call, Objection},
};
use crate::{
    engine::Usage,
    policy::{Codes, Outcome},
    request::{Request, digits_of},
};

const VERIFIED: Outcome = Outcome { status: 200, name: Some(Outcome::VERIFIED) };

impl Desk {
    pub(super) async fn verify<'o>(
        &self,
        office: &'o Office,
        purpose: &str,
        typed: &[u8],
        request: Request<'_>,
    ) -> Result<Answer<'o>, CodeError> {
        let mut call = self.decide(office, Codes::VERIFY, purpose, request).await?;
        if call.decision.refusal.is_some() {
            return Ok(call.answer(Codes::VERIFY, "refused", None));
        }
        let (result, outcome, tickets_of_sends) = match self.spend(&call, typed).await {
            Ok(tickets) => ("verified", VERIFIED, tickets),
            Err(objection) => (call.refuse(objection), call.decision.status().into(), Vec::new()),
        };
        let (tickets, usage) = (tickets_of_sends.iter().chain(&call.decision.ticket), Usage::default());
        join_all(tickets.map(|ticket| self.engine.settle(ticket.as_bytes(), outcome, &usage))).await;
        Ok(call.answer(Codes::VERIFY, result, None))
    }

    /// Returns the tickets of the code's messages.
    async fn spend(&self, call: &Call<'_>, typed: &[u8]) -> Result<Vec<String>, Objection> {
        let recipient = call.recipient.as_ref().map_err(|&flaw| Objection::Invalid(flaw))?;
        // People type spaces, dashes and their own script's digits. Anything else is just wrong.
        let (_, digits) = str::from_utf8(typed).ok().and_then(digits_of).unwrap_or_default();
        let proof = self.seal.proof(recipient.holder.current, &digits);
        let guess = |deadline| self.vault.guess(recipient.holder.current, proof, call.purpose, deadline);
        let guessed = self.with_holder(recipient.holder, call.deadline, guess).await;
        let tickets = guessed.map_err(|error| Objection::to_failure(&error))??;

        let (domain, purpose) = (call.office.name().to_owned(), call.purpose.name.clone());
        let labels = [("domain", domain), ("purpose", purpose), ("country", recipient.country.to_owned())];
        metrics::counter!("tidegate_codes_verified_total", &labels).increment(1);
        Ok(tickets)
    }
}
