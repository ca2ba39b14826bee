//! Queues a label for each new ban or code lock whose key has only a digest, so that operators can tell whose it is.

use std::{sync::OnceLock, time::Instant};

use tokio::sync::mpsc;

use super::{ClientName, Decision, Domain, Engine, key_names::StoreKeyNamer};
use crate::{
    limit::WaitTime,
    policy::Rule,
    request::{Request, RequestAttributes},
    store::{CounterPlacement, CounterReading, Key},
};

/// Labels beyond this many are dropped while the store is slow or down. Their records then show a digest.
const MAX_QUEUED_LABELS: usize = 16_384;

pub struct NewRecordLabel {
    /// This is the name of a ban's key, or the id of a locked recipient.
    pub record: String,
    /// The label is kept in the same backend as its record.
    pub placement: CounterPlacement,
    pub domain: String,
    pub rule: String,
    pub client: ClientName,
    pub created_at: Instant,
    pub lifetime: WaitTime,
}

/// Hands labels to a task that stores them, so that no request waits for that.
#[derive(Default)]
pub struct RecordLabelQueue(OnceLock<mpsc::Sender<NewRecordLabel>>);

impl RecordLabelQueue {
    /// Returns the queue's receiver. Until the first call, labels are dropped.
    pub fn open(&self) -> mpsc::Receiver<NewRecordLabel> {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_LABELS);
        self.0.get_or_init(|| sender);
        receiver
    }

    pub fn push(&self, label: NewRecordLabel) {
        if let Some(sender) = self.0.get() {
            sender.try_send(label).ok();
        }
    }
}

impl Engine {
    pub(super) fn label_new_bans(&self, domain: &Domain, request: &Request<'_>, decision: &Decision<'_>) {
        for (status, charge) in decision.limit_statuses.iter().zip(&decision.charge_plan.charges) {
            if let Some(CounterReading { starts_ban: true, ban_remaining: Some(lifetime), .. }) = status.reading
                && let Some(link) = &charge.ban
                && let ban = &decision.charge_plan.ban_and_pass_keys[link.ban_key_index]
                && let Some(client) = self.private_name_in_key(domain, status.rule, request, ban)
            {
                self.domains.new_labels.push(NewRecordLabel {
                    record: ban.name().into(),
                    placement: charge.placement,
                    domain: domain.policy.domain.clone(),
                    rule: status.rule.name.clone(),
                    client,
                    created_at: Instant::now(),
                    lifetime,
                });
            }
        }
    }

    /// Names the request's client as `key` has it. Returns `None` if no value is private, as the key then says it all.
    #[cold]
    fn private_name_in_key(
        &self,
        domain: &Domain,
        rule: &Rule,
        request: &Request<'_>,
        key: &Key,
    ) -> Option<ClientName> {
        let schema = &domain.policy.schema;
        rule.key.iter().flatten().find(|&&id| schema[id].kind.is_private())?;
        let (attributes, namer) =
            (RequestAttributes::new(schema, request), StoreKeyNamer { schema, hasher: &self.hasher });
        let parts = rule.key_for(&attributes).ok()??;
        parts.iter().find(|part| schema[part.attribute].kind.is_private())?;
        Some(namer.client_name(&namer.find_values_of_key(&parts, key)?))
    }
}
