//! Implements `POST /v1/lift`, which frees one ban, block, code lock or counter by its id.

use tidegate_engine::{
    engine::{CountedKey, Domain, InspectedCounter},
    limit::ExpiringFlag,
    store::Key,
};

use super::{
    AdminError, AdminService,
    api::{LiftRequest, LiftResponse},
    otp::GUESSES_ID_PREFIX,
    overrides::OverriddenClientOrBudget,
};

impl AdminService {
    pub(super) async fn lift_record(&self, LiftRequest { id }: &LiftRequest) -> Result<LiftResponse, AdminError> {
        let (kind, existed) = match (id.strip_prefix(GUESSES_ID_PREFIX), Key::from_operator_facing_id(id)) {
            (Some(recipient_id), _) => ("code lock", self.otp.clear_wrong_guesses(recipient_id).await?),
            (_, Some(key)) if key.is_ban() => ("ban", self.lift_ban(&key).await?),
            (_, Some(key)) => ("counter", self.lift_counter(&key).await?),
            (None, None) => ("block", self.lift_block(id).await?),
        };
        if !existed {
            return Err(AdminError::NotFound("nothing has this id; it has ended, or was lifted already".into()));
        }
        // Only the id of a stored record gets here, and such an id has a private value only as its digest.
        tracing::warn!(id, "an operator has lifted a {kind}");
        Ok(LiftResponse { id: id.clone() })
    }

    async fn lift_block(&self, id: &str) -> Result<bool, AdminError> {
        self.override_sync
            .remove(|other_id, entry| other_id == id && matches!(entry.target, OverriddenClientOrBudget::Client { .. }))
            .await
    }

    /// Lifts an active ban. An ended one stays stored, because it makes the client's next ban longer.
    async fn lift_ban(&self, ban: &Key) -> Result<bool, AdminError> {
        let mut is_active = false;
        for store in &self.stores {
            let flag = ExpiringFlag::from_state(&store.read_ban(ban).await?, store.current_time().await?);
            is_active |= flag.is_ok_and(|flag| flag.time_remaining().is_some());
        }
        if !is_active {
            return Ok(false);
        }
        // A ban empties only the counter that set it. Another that shares the ban may be full, and would set it again.
        if let Some(domain) = self.engine.domains.get(&ban.domain()) {
            let mut counters = self.counters_beside(&domain, ban);
            counters.retain(|counter| counter.ban_keys.contains(ban));
            self.engine.clear_counters(&counters).await?;
        }
        let existed = self.remove_ban(ban).await?;
        self.wait_for_other_instances().await;
        Ok(existed)
    }

    async fn lift_counter(&self, key: &Key) -> Result<bool, AdminError> {
        let Some(domain) = self.engine.domains.get(&key.domain()).filter(|_| !key.is_shared_by_all_clients()) else {
            return Ok(false);
        };
        let mut counters = self.counters_beside(&domain, key);
        counters.retain(|counter| counter.key() == key);
        let counters = self.engine.read_counters(counters).await?;
        if counters.iter().all(|counter| counter.used() == 0) {
            return Ok(false);
        }
        self.engine.clear_counters(&counters).await?;
        self.wait_for_other_instances().await;
        Ok(true)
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
