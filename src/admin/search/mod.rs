//! Implements `POST /v1/search`, which finds all that concerns one client in every domain.

pub mod client_reading;
mod client_records;
pub mod key_scan;
mod query;

use std::collections::BTreeSet;

use tidegate_engine::{engine::GivenValue, request::AttributeKind};

use self::{
    client_reading::{ClientReading, attributes_for_bare_value},
    query::SearchQuery,
};
use crate::admin::{
    AdminError, AdminService,
    api::{AttributeValues, ClientRecord, ClientRecords, FoundClient, SearchRequest, SearchResult},
    otp::RECIPIENT_KEY_NAME,
    overrides::OverriddenClientOrBudget,
};

impl AdminService {
    pub async fn search(&self, request: &SearchRequest) -> Result<SearchResult, AdminError> {
        let query = self.parse_query(request)?;
        // A search that needs no read must still fail, or else "nothing found" would look like the store's answer.
        for store in &self.stores {
            store.current_time().await?;
        }
        let mut result = SearchResult { clients: Vec::new(), found: ClientRecords::from_unsorted(Vec::new(), true) };
        match query {
            SearchQuery::Bare(text) => self.search_bare_value(&text, &mut result).await?,
            SearchQuery::Pairs(values) => {
                let domains = self.sorted_domains();
                let read = |domain| ClientReading::from_values(&self.engine, domain, values.clone());
                self.add_findings(&domains.iter().filter_map(read).collect::<Vec<_>>(), &mut result).await?;
                result.found.extend(self.find_unlabelled_lock(&values).await?, true);
            }
        }
        result.clients.sort_by_key(|client| !client.has_records);
        Ok(result)
    }

    fn parse_query(&self, request: &SearchRequest) -> Result<SearchQuery, AdminError> {
        match request {
            SearchRequest::Key { key } => SearchQuery::from_key(key),
            SearchRequest::Typed { query } => {
                let domains = self.sorted_domains();
                let attributes = domains.iter().flat_map(|domain| domain.policy.schema.iter());
                let names = attributes.flat_map(|(_, attribute)| [Some(&*attribute.name), attribute.alias.as_deref()]);
                let names: BTreeSet<_> = names.flatten().chain([RECIPIENT_KEY_NAME]).collect();
                SearchQuery::from_typed(query, &Vec::from_iter(names))
            }
        }
    }

    /// A bare value may be private, and a reading of it as plain text would send it to the store in a key's name. So
    /// such a reading is looked up only if the store has the text already, and is otherwise masked.
    async fn search_bare_value(&self, text: &str, result: &mut SearchResult) -> Result<(), AdminError> {
        let has_kind = |reading: &ClientReading, is_wanted: fn(AttributeKind) -> bool| {
            reading.given_forms().any(|(kind, form)| is_wanted(kind) && matches!(form, GivenValue::Plain(_)))
        };
        let readings = self.readings_of_bare_value(text).await;
        let may_be_private = readings.iter().any(|reading| has_kind(reading, AttributeKind::is_private));
        let (in_clear, safe): (Vec<_>, Vec<_>) = readings.into_iter().partition(|reading| {
            may_be_private && has_kind(reading, |kind| !kind.is_private() && kind != AttributeKind::Address)
        });
        self.add_findings(&safe, result).await?;

        let scan = self.scan_by_first_character(&in_clear).await?;
        let (stored, absent): (Vec<_>, Vec<_>) =
            in_clear.into_iter().partition(|reading| !scan.keys_of(reading).is_empty());
        self.add_findings(&stored, result).await?;
        for reading in &absent {
            let blocks = self.block_records(reading).await;
            let mut client = describe_client(reading, &blocks);
            if blocks.is_empty() {
                client.label = reading.given.keys().map(|name| format!("{name}=****")).collect::<Vec<_>>().join(",");
            }
            result.clients.push(client);
            result.found.extend(blocks, scan.is_complete);
        }
        Ok(())
    }

    async fn readings_of_bare_value(&self, text: &str) -> Vec<ClientReading> {
        let (overrides, mut readings) = (self.override_sync.active_overrides().await, Vec::new());
        for domain in self.sorted_domains() {
            let blocks = overrides.iter().filter(|(_, entry, _)| entry.domain == domain.policy.domain);
            let blocked_names = blocks.flat_map(|(_, entry, _)| match &entry.target {
                OverriddenClientOrBudget::Client { digests, .. } => digests.as_slice(),
                OverriddenClientOrBudget::Budget(_) => &[],
            });
            for id in attributes_for_bare_value(&domain.policy, blocked_names.map(|(name, _)| name.as_str()), text) {
                let values = AttributeValues::from([(domain.policy.schema[id].name.clone(), text.into())]);
                readings.extend(ClientReading::from_values(&self.engine, &domain, values));
            }
        }
        readings
    }

    /// Adds one client for each reading, in order, and the records of them all.
    async fn add_findings(&self, readings: &[ClientReading], result: &mut SearchResult) -> Result<(), AdminError> {
        let scan = self.scan_for_keys(readings, ClientReading::all_rules).await?;
        for reading in readings {
            let found = self.find_records(reading, &scan).await?;
            result.clients.push(describe_client(reading, &found.records));
            result.found.extend(found.records, found.is_complete);
        }
        Ok(())
    }
}

fn describe_client(reading: &ClientReading, records: &[ClientRecord]) -> FoundClient {
    let can_be_blocked = reading.given_forms().all(|(kind, form)| match form {
        GivenValue::Plain(_) | GivenValue::Network(_) => true,
        GivenValue::Digest(_) => kind.is_private(),
        GivenValue::DigestStart(_) => false,
    });
    FoundClient {
        domain: reading.policy().domain.clone(),
        label: reading.client.name().label,
        attributes: can_be_blocked.then(|| reading.given.clone()),
        has_records: !records.is_empty(),
    }
}
