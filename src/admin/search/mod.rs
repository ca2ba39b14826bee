//! Implements `POST /v1/search`, which finds all that concerns one client in every domain.

pub mod candidate_rules;
pub mod client_reading;
mod client_records;
pub mod key_scan;
mod query;

use tidegate_engine::{
    engine::GivenValue,
    request::{AttributeKind, AttributeSource},
};

use self::{
    client_reading::{ClientReading, attributes_for_bare_value},
    query::{AttributeNames, SearchQuery},
};
use crate::admin::{
    AdminError, AdminService,
    api::{AttributeValues, ClientRecords, FoundClient, RefusedClientRow, SearchRequest, SearchResult},
    messages::code_recipient,
    otp::RECIPIENT_KEY_NAME,
    overrides::OverriddenClientOrBudget,
};

const MAX_LISTED_REFUSALS: usize = 10;

impl AdminService {
    pub async fn search(&self, request: &SearchRequest) -> Result<SearchResult, AdminError> {
        let query = self.parse_query(request)?;
        self.require_stores_up().await?;
        let mut found = ClientRecords::from_unsorted(Vec::new(), true);
        let mut findings = match query {
            SearchQuery::Bare(text) => {
                let findings;
                (findings, found.is_complete) = self.search_bare_value(&text).await?;
                findings
            }
            SearchQuery::Pairs(values) => {
                found.extend(self.find_unlabelled_lock(&values).await?, true);
                let read = |domain| ClientReading::from_values(&self.engine, domain, values.clone());
                self.find_for_each(self.sorted_domains().iter().filter_map(read).collect()).await?
            }
        };
        findings.sort_by_key(|finding| finding.found.records.is_empty());

        let is_about_client = |row: &RefusedClientRow| {
            let mut readings = findings.iter().map(|finding| &finding.reading);
            readings.any(|ClientReading { domain, client, .. }| {
                let is_others = client.is_individual() && client.shares_key(&row.key);
                domain.policy.domain == row.domain && client.is_in_key(&row.key) && !is_others
            })
        };
        let fleet = self.fleet.complete_view().await;
        let in_shadow = fleet.shadow_refusals().filter(is_about_client).take(MAX_LISTED_REFUSALS);
        let refusals = fleet.refusals().filter(is_about_client).take(MAX_LISTED_REFUSALS).chain(in_shadow).collect();
        let clients = findings.iter().map(|finding| finding.describe_client(self.record.is_some())).collect();
        for finding in findings {
            found.extend(finding.found.records, finding.found.is_complete);
        }
        Ok(SearchResult { clients, refusals, found })
    }

    fn parse_query(&self, request: &SearchRequest) -> Result<SearchQuery, AdminError> {
        match request {
            SearchRequest::Key { key } => SearchQuery::from_key(key),
            SearchRequest::Typed { query } => {
                let domains = self.sorted_domains();
                let attributes = domains.iter().flat_map(|domain| domain.policy.schema.iter());
                let mut names = AttributeNames::from([(RECIPIENT_KEY_NAME, RECIPIENT_KEY_NAME)]);
                for (_, attribute) in attributes {
                    for field in attribute.sources.iter().filter_map(field_name) {
                        names.entry(field).or_insert(&attribute.name);
                    }
                    let own_names = std::iter::once(&attribute.name).chain(&attribute.alias);
                    names.extend(own_names.map(|name| (name.as_str(), name.as_str())));
                }
                SearchQuery::from_typed(query, &names)
            }
        }
    }

    /// A bare value may be private, and a reading of it as plain text would send it to the store in a key's name. So
    /// such a reading is looked up only if the store has the text already, and is otherwise masked. Also returns
    /// whether every scan ended.
    async fn search_bare_value(&self, text: &str) -> Result<(Vec<Finding>, bool), AdminError> {
        let readings = self.readings_of_bare_value(text);
        let may_be_private = readings.iter().flat_map(ClientReading::given_forms).any(|(kind, _)| kind.is_private());
        let is_plain_text = |(kind, form): (AttributeKind, GivenValue<'_>)| {
            !kind.is_private() && kind != AttributeKind::Address && matches!(form, GivenValue::Plain(_))
        };
        let (in_clear, mut safe): (Vec<_>, Vec<_>) =
            readings.into_iter().partition(|reading| may_be_private && reading.given_forms().any(is_plain_text));

        let scan = self.scan_by_first_character(&in_clear).await?;
        let (stored, absent): (Vec<_>, Vec<_>) =
            in_clear.into_iter().partition(|reading| !scan.keys_of(reading).is_empty());
        safe.extend(stored);
        let mut findings = self.find_for_each(safe).await?;
        for reading in absent {
            let found = ClientRecords::from_unsorted(self.block_records(&reading), true);
            findings.push(Finding { is_masked: found.records.is_empty(), reading, found });
        }

        let is_complete = scan.is_complete && findings.iter().all(|finding| finding.found.is_complete);
        // Nearly any text can be an API key or a login, so such readings give way to those with more to go on.
        if findings.iter().any(Finding::is_likely) {
            findings.retain(Finding::is_likely);
        }
        Ok((findings, is_complete))
    }

    fn readings_of_bare_value(&self, text: &str) -> Vec<ClientReading> {
        let (overrides, mut readings) = (self.override_sync.active_overrides(), Vec::new());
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

    async fn find_for_each(&self, readings: Vec<ClientReading>) -> Result<Vec<Finding>, AdminError> {
        let (scan, mut findings) = (self.scan_for_keys(&readings, ClientReading::all_rules).await?, Vec::new());
        for reading in readings {
            findings.push(Finding { found: self.find_records(&reading, &scan).await?, reading, is_masked: false });
        }
        Ok(findings)
    }
}

/// Holds what was found under one reading of a query.
struct Finding {
    reading: ClientReading,
    found: ClientRecords,
    /// The reading is as plain text, but the value may be private.
    is_masked: bool,
}

impl Finding {
    /// Returns whether the client has a record of its own, or the value has the shape of a number or an address.
    fn is_likely(&self) -> bool {
        let has_shape = |(kind, form)| {
            matches!(kind, AttributeKind::Phone(_) | AttributeKind::Address)
                && matches!(form, GivenValue::Plain(_) | GivenValue::Network(_))
        };
        self.found.records.iter().any(|record| record.id.is_some()) || self.reading.given_forms().any(has_shape)
    }

    fn describe_client(&self, has_message_record: bool) -> FoundClient {
        let Self { reading, found, is_masked } = self;
        let can_be_blocked = reading.given_forms().all(|(kind, form)| match form {
            GivenValue::Plain(_) | GivenValue::Network(_) => true,
            GivenValue::Digest(_) => kind.is_private(),
            GivenValue::DigestStart(_) => false,
        });
        let masked = || reading.given.keys().map(|name| format!("{name}=****")).collect::<Vec<_>>().join(",");
        FoundClient {
            domain: reading.policy().domain.clone(),
            label: if *is_masked { masked() } else { reading.client.name().label },
            attributes: can_be_blocked.then(|| reading.given.clone()),
            has_records: !found.records.is_empty(),
            messages: code_recipient(reading).filter(|_| has_message_record),
            is_exempt: reading.is_exempt,
        }
    }
}

/// Returns the name under which a request carries an attribute, which is what people see in logs and tickets.
fn field_name(source: &AttributeSource) -> Option<&str> {
    use AttributeSource::{Body, Cookie, Header, Query};
    if let Header(name) | Query(name) | Cookie(name) | Body(name) = source { Some(name) } else { None }
}
