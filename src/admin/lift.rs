//! Implements `POST /v1/lift`, which frees one ban, block, override, code lock or counter by its id.

use jiff::SignedDuration;
use tidegate_engine::{
    engine::{ClientName, CountedKey, Domain, InspectedCounter},
    store::Key,
};

use super::{
    AdminError, AdminService,
    api::{BanRow, ChangeKind, LiftRequest, LiftResponse, LimitCounterRow},
    history::OperatorChange,
    labels::StoredLabel,
    otp::GUESSES_ID_PREFIX,
    overrides::{BlockOrBudgetOverride, OverriddenClientOrBudget},
    reset::is_billed,
};

impl AdminService {
    pub(super) async fn lift_record(
        &self,
        LiftRequest { id, reason }: &LiftRequest,
    ) -> Result<LiftResponse, AdminError> {
        let (kind, lifted) = match (id.strip_prefix(GUESSES_ID_PREFIX), Key::from_operator_facing_id(id)) {
            (Some(recipient_id), _) => ("code lock", self.lift_code_lock(recipient_id).await?),
            (_, Some(key)) if key.is_ban() => ("ban", self.lift_ban(&key).await?),
            (_, Some(key)) => ("counter", self.lift_counter(&key).await?),
            (None, None) if let Ok(id) = id.parse() => ("key's override", self.lift_override(id).await?),
            (None, None) => ("block", self.lift_block(id).await?),
        };
        let change = lifted
            .ok_or_else(|| AdminError::NotFound("nothing has this id; it has ended, or was lifted already".into()))?;
        // Only the id of a stored record gets here, and such an id has a private value only as its digest.
        tracing::warn!(id, "an operator has lifted a {kind}");
        self.record_change(OperatorChange { reason: reason.clone(), ..change }).await?;
        Ok(LiftResponse { id: id.clone() })
    }

    async fn lift_code_lock(&self, recipient_id: &str) -> Result<Option<OperatorChange>, AdminError> {
        let stored = self.labels.read(&*self.stores[0], recipient_id).await?;
        let change = match stored {
            Some(StoredLabel { domain, rule, label, key }) => {
                OperatorChange { rule: Some(rule), ..lifted(&domain, ClientName { label, key }, "locked".into()) }
            }
            None => lifted("", ClientName::from_key(&format!("recipient=#{recipient_id}")), "wrong guesses".into()),
        };
        Ok(self.otp.clear_wrong_guesses(recipient_id).await?.then_some(change))
    }

    async fn lift_block(&self, id: &str) -> Result<Option<OperatorChange>, AdminError> {
        let is_wanted = |other_id: &str, entry: &BlockOrBudgetOverride| {
            other_id == id && matches!(entry.target, OverriddenClientOrBudget::Client { .. })
        };
        Ok(self.override_sync.remove(is_wanted).await?.map(|block| self.removal_of(&block, ChangeKind::Lift)))
    }

    /// Lifts an active ban. An ended one stays stored, because it makes the client's next ban longer.
    async fn lift_ban(&self, ban: &Key) -> Result<Option<OperatorChange>, AdminError> {
        let mut active = None;
        for store in &self.stores {
            if let Some(row) = BanRow::from_stored_ban(ban, &store.read_ban(ban).await?, store.current_time().await?) {
                active = Some(self.describe_digests(&**store, ban, row).await?);
            }
        }
        let Some(BanRow { domain, rule, label, key, ends_in, .. }) = active else { return Ok(None) };
        // A ban empties only the counter that set it. Another that shares the ban may be full, and would set it again.
        if let Some(domain) = self.engine.domains.get(&ban.domain()) {
            let mut counters = self.counters_beside(&domain, ban);
            counters.retain(|counter| counter.ban_keys.contains(ban) && !is_billed(counter.limit_status.limit));
            self.engine.clear_counters(&counters).await?;
        }
        let existed = self.remove_ban(ban).await?;
        self.wait_for_other_instances().await;
        let before = ends_in.map_or_else(
            || "banned forever".into(),
            |seconds| format!("banned for {:#}", SignedDuration::from_secs(seconds.cast_signed())),
        );
        Ok(existed.then(|| OperatorChange { rule, ..lifted(&domain, ClientName { label, key }, before) }))
    }

    async fn lift_counter(&self, key: &Key) -> Result<Option<OperatorChange>, AdminError> {
        let Some(domain) = self.engine.domains.get(&key.domain()).filter(|_| !key.is_shared_by_all_clients()) else {
            return Ok(None);
        };
        let mut counters = self.counters_beside(&domain, key);
        counters.retain(|counter| counter.key() == key);
        if let Some(billed) = counters.iter().find(|counter| is_billed(counter.limit_status.limit)) {
            return Err(AdminError::BadRequest(format!(
                "`lift` keeps balances and retained quotas; to clear this one, run `tidegate reset` with `--rule {}`",
                billed.limit_status.rule.name
            )));
        }
        let mut counters = self.engine.read_counters(counters).await?;
        counters.retain(|counter| counter.used() > 0);
        let Some(row) = LimitCounterRow::from_counters(&counters).next() else { return Ok(None) };
        self.engine.clear_counters(&counters).await?;
        self.wait_for_other_instances().await;
        let (client, before) = (ClientName::from_key(key.attribute_values()), row.describe_state().unwrap_or_default());
        let change = lifted(&domain.policy.domain, client, before);
        Ok(Some(OperatorChange { rule: Some(row.rule), limit: Some(row.limit), ..change }))
    }

    /// Returns the counters that the key's rule has for the key's values.
    fn counters_beside<'d>(&self, domain: &'d Domain, key: &Key) -> Vec<InspectedCounter<'d>> {
        let counted = CountedKey::from_stored(&domain.policy, [key]);
        counted.iter().flat_map(|counted| self.engine.counters_under(domain, counted)).collect()
    }

    /// Removes a ban and its count of earlier offences from every store. Returns true if any store had the ban.
    pub(super) async fn remove_ban(&self, flag: &Key) -> Result<bool, AdminError> {
        let mut existed = false;
        for store in &self.stores {
            existed |= store.remove_ban_or_pass(flag).await?;
        }
        Ok(existed)
    }

    /// Waits until other instances have seen an operator's change. Otherwise the local copies that they fall back on if
    /// Redis fails could restore a lifted ban or a cleared counter.
    pub(super) async fn wait_for_other_instances(&self) {
        tokio::time::sleep(self.stores.iter().map(|store| store.propagation_delay()).max().unwrap_or_default()).await;
    }
}

fn lifted(domain: &str, client: ClientName, before: String) -> OperatorChange {
    OperatorChange { client: Some(client), before: Some(before), ..OperatorChange::new(ChangeKind::Lift, domain, None) }
}
