//! Completes the explanation of an input that leaves attributes out, with the refusal that the client would meet.

use std::collections::BTreeSet;

use tidegate_engine::{
    engine::{CountedKey, Engine, InspectedCounter, Refusal, Verdict, most_severe_refusal},
    policy::{OtpConfig, OverLimitAction},
    request::{AttributeId, Request, RequestAttributes},
    store::StoreError,
};

use crate::admin::{
    AdminError, AdminService,
    api::{ClientRecord, CountSource, DecisionSummary, ExplainResponse, ExplainedCounter, LimitCounterRow, RecordKind},
    search::{
        candidate_rules::{CandidateRule, may_be_left_out},
        client_reading::ClientReading,
    },
};

/// Holds what only a running instance's stores know about a client.
#[derive(Default)]
pub struct StoredFindings {
    scanned_keys: Vec<CountedKey>,
    is_scan_cut_short: bool,
    blocks_and_locks: Vec<ClientRecord>,
}

impl AdminService {
    pub async fn find_for_explanation(
        &self,
        reading: &ClientReading,
        skipped: &[CandidateRule],
    ) -> Result<StoredFindings, StoreError> {
        self.require_stores_up().await?;
        if !reading.client.is_individual() {
            return Ok(StoredFindings::default());
        }
        let rules = &reading.policy().rules;
        let skipped_rules = |_| skipped.iter().map(|skipped| &rules[skipped.index]).collect();
        let scan = self.scan_for_keys(std::slice::from_ref(reading), skipped_rules).await?;
        let mut blocks_and_locks = self.wrong_guess_records(reading).await?.records;
        blocks_and_locks.retain(|record| record.kind == RecordKind::Lock);
        blocks_and_locks.extend(self.block_records(reading));
        Ok(StoredFindings {
            scanned_keys: scan.keys_of(reading),
            is_scan_cut_short: !scan.is_complete,
            blocks_and_locks,
        })
    }
}

/// Describes an input that has been explained as it stands, and may have left attributes out.
pub struct PartialRequest<'r> {
    pub engine: &'r Engine,
    pub admin: Option<&'r AdminService>,
    pub reading: &'r ClientReading,
    pub request: &'r Request<'r>,
    pub skipped: Vec<CandidateRule>,
}

/// Describes a refusal that the input did not get as it stands.
struct FoundRefusal {
    verdict: Verdict,
    summary: DecisionSummary,
    assumed: Option<String>,
}

impl PartialRequest<'_> {
    /// Replaces the response's verdict with any more severe one that the client meets, and says what was assumed.
    pub async fn complete(&self, response: &mut ExplainResponse, mut verdict: Verdict) -> Result<(), AdminError> {
        let mut findings = StoredFindings::default();
        if let Some(admin) = self.admin {
            match admin.find_for_explanation(self.reading, &self.skipped).await {
                Ok(found) => findings = found,
                Err(_) => response.counts = CountSource::Local,
            }
        }
        let mut counters = self.counters_of_skipped_rules(&findings.scanned_keys);
        self.engine.try_counters(&mut counters).await?;
        counters.retain(|InspectedCounter { limit_status: status, .. }| {
            let can_refuse =
                |rule: &CandidateRule| rule.can_refuse_client(self.reading.policy(), status, &self.reading.client);
            self.skipped_rule(status.rule_index).is_some_and(can_refuse)
        });
        if counters.iter().any(|counter| counter.limit_status.is_counted_without_store()) {
            response.counts = CountSource::Local;
        }
        self.label(&mut counters).await;
        self.show_counters(&counters, response);

        // The client's own requests have the key whose absence made this one invalid.
        let rules = &self.reading.policy().rules;
        let is_refusing = |skipped: &&CandidateRule| response.summary.rule.as_ref() == Some(&rules[skipped.index].name);
        let lacking_key = self.skipped.iter().filter(|_| verdict == Verdict::Invalid).find(is_refusing);
        if let Some(rule) = lacking_key {
            verdict = Verdict::Allow;
            if rule.missing.is_empty() {
                response.summary = DecisionSummary::from_refusal(None);
            }
        }
        let by_records = findings.blocks_and_locks.iter().filter_map(|record| self.refusal_by_record(record, verdict));
        let refusals = self.refusal_by_counters(&counters).into_iter().chain(by_records);
        match refusals
            .filter(|found| found.verdict > verdict)
            .max_by_key(|found| (found.verdict, found.summary.retry_after))
        {
            Some(found) => (response.summary, response.assumed) = (found.summary, found.assumed),
            None if verdict == Verdict::Allow => {
                let has_seen_all = response.counts == CountSource::Store && !findings.is_scan_cut_short;
                response.assumed = self.describe_skipped(has_seen_all);
            }
            None => {}
        }
        Ok(())
    }

    fn skipped_rule(&self, index: usize) -> Option<&CandidateRule> {
        CandidateRule::find_in(&self.skipped, index)
    }

    fn counters_of_skipped_rules(&self, scanned: &[CountedKey]) -> Vec<InspectedCounter<'_>> {
        let ClientReading { domain, client, .. } = self.reading;
        let known =
            self.skipped.iter().flat_map(|skipped| CountedKey::known_for(client, &domain.policy, skipped.index));
        let mut keys: BTreeSet<_> = known.chain(scanned.iter().cloned()).collect();
        keys.retain(|key| client.is_counted_under(&domain.policy.rules[key.rule_index], &key.values));
        let (attributes, mut all) = (RequestAttributes::new(&domain.policy.schema, self.request), Vec::new());
        for key in keys.iter().filter(|key| self.skipped_rule(key.rule_index).is_some()) {
            let counters =
                self.engine.counters_of_client(domain, key, client, &attributes, self.request.descriptor_cost(0));
            all.extend(counters.into_iter().map(InspectedCounter::into_enforced));
        }
        all
    }

    async fn label(&self, counters: &mut [InspectedCounter<'_>]) {
        let stored = match self.admin {
            Some(admin) => admin.labels_of_bans(counters).await.ok(),
            None => None,
        };
        for counter in counters {
            let values = counter.key().attribute_values();
            let label = stored.as_ref().and_then(|labels| labels.get(values).cloned());
            counter.masked_key = label.unwrap_or_else(|| self.reading.client.label_key(values));
        }
    }

    /// Shows a skipped rule as applying if it needs no assumption, or under each key for which it refuses or tags.
    fn show_counters(&self, counters: &[InspectedCounter<'_>], response: &mut ExplainResponse) {
        let key_of = |counter: &InspectedCounter<'_>| (counter.limit_status.rule_index, counter.masked_key.clone());
        for group in counters.chunk_by(|one, other| key_of(one) == key_of(other)) {
            let (index, key) = key_of(&group[0]);
            let statuses = || group.iter().map(|counter| &counter.limit_status);
            let mut exceeded =
                statuses().filter(|status| status.is_exceeded() && !status.limit.is_shadow_mode).peekable();
            if exceeded.peek().is_none() && self.skipped_rule(index).is_none_or(|rule| !rule.missing.is_empty()) {
                continue;
            }
            let rule = &mut response.rules[index];
            if exceeded.any(|status| matches!(status.limit.action, OverLimitAction::Tag))
                && !response.tags.contains(&rule.name)
            {
                response.tags.push(rule.name.clone());
            }
            rule.counters.extend(statuses().filter(|_| self.admin.is_some()).map(|status| ExplainedCounter {
                row: LimitCounterRow::new(status, &key),
                fits: !status.is_exceeded(),
            }));
            rule.key = Some(
                rule.key
                    .take()
                    .filter(|earlier| !earlier.is_empty())
                    .map_or_else(|| key.clone(), |earlier| format!("{earlier} or {key}")),
            );
            (rule.applies, rule.reason_not_applied) = (true, None);
        }
    }

    fn refusal_by_counters(&self, counters: &[InspectedCounter<'_>]) -> Option<FoundRefusal> {
        let (counter, refusal) = most_severe_refusal(counters)?;
        let missing = &self.skipped_rule(counter.limit_status.rule_index)?.missing;
        let assumed = (!missing.is_empty()).then(|| {
            let (names, rule) = (self.list_names(missing.iter().copied()), &counter.limit_status.rule.name);
            let key =
                if counter.masked_key.is_empty() { String::new() } else { format!(" under {}", counter.masked_key) };
            format!("The input has no {names}, so this assumes a request that `{rule}` counts{key}.")
        });
        Some(FoundRefusal { verdict: refusal.verdict, summary: DecisionSummary::from_refusal(Some(&refusal)), assumed })
    }

    /// `verdict` is what the rules have decided. A lock is checked only for a request that they allow.
    fn refusal_by_record(&self, record: &ClientRecord, verdict: Verdict) -> Option<FoundRefusal> {
        let (schema, given) = (&self.reading.policy().schema, &self.reading.given);
        if record.kind == RecordKind::Block {
            let ids = record.key.split(',').filter_map(|pair| schema.find(pair.split_once('=')?.0));
            let missing: Vec<_> = ids.filter(|&id| !self.reading.client.has(id)).collect();
            missing.iter().all(|&id| may_be_left_out(schema, &self.reading.client, id)).then_some(())?;
            let assumed = (!missing.is_empty()).then(|| {
                format!("The input has no {}, so this assumes {}.", self.list_names(missing.into_iter()), record.label)
            });
            let summary = DecisionSummary::from_refusal(Some(&Refusal::without_rule(Verdict::Block)));
            return Some(FoundRefusal { verdict: Verdict::Block, summary, assumed });
        }
        let purpose = record.rule.as_ref()?.strip_prefix("codes.")?;
        let assumed = match given.get(OtpConfig::PURPOSE_ATTRIBUTE) {
            Some(given_purpose) if given_purpose == purpose && verdict == Verdict::Allow => None,
            None if !given.contains_key("path") || given.contains_key(OtpConfig::OPERATION_ATTRIBUTE) => {
                Some(format!("The input has no purpose, so this assumes a code for `{purpose}`."))
            }
            _ => return None,
        };
        let summary = DecisionSummary {
            verdict: Verdict::Ban.name().into(),
            rule: record.rule.clone(),
            message: Some("Wrong guesses have locked this number.".into()),
            retry_after: record.ends_in,
        };
        Some(FoundRefusal { verdict: Verdict::Ban, summary, assumed })
    }

    fn describe_skipped(&self, has_seen_all: bool) -> Option<String> {
        let rules = match self.skipped.iter().filter(|skipped| !skipped.missing.is_empty()).count() {
            0 => return None,
            1 => "1 rule was".into(),
            count => format!("{count} rules were"),
        };
        let names = self.list_names(self.skipped.iter().flat_map(|skipped| skipped.missing.iter().copied()));
        let finding = if has_seen_all {
            "No counter or ban under a skipped rule was found to refuse this client."
        } else {
            "A skipped rule may refuse this client."
        };
        Some(format!("The input has no {names}, so {rules} skipped. {finding}"))
    }

    /// Joins the attributes' names as `a, b or c`, each once.
    fn list_names(&self, ids: impl Iterator<Item = AttributeId>) -> String {
        let schema = &self.reading.policy().schema;
        let names: Vec<_> = ids.collect::<BTreeSet<_>>().into_iter().map(|id| schema[id].name.as_str()).collect();
        match names.split_last() {
            Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
            _ => names.concat(),
        }
    }
}
