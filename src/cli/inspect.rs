//! Runs `tidegate inspect`, which searches every domain for a client unless its first word names one.

use serde::Deserialize;
use serde_json::Value;

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::{collect_attributes, parse_attribute},
    admin_output::{format_records, format_search, format_shared_counters},
};
use crate::admin::api::{ClientSelector, InspectClientResponse, SearchRequest};

#[derive(clap::Args)]
pub struct InspectArgs {
    /// A value in any spelling, or one or more ATTRIBUTE=VALUE. Put a domain first to search only that. A domain alone
    /// shows the counters that all clients share
    #[arg(value_name = "CLIENT", required = true)]
    words: Vec<String>,
    #[command(flatten)]
    api: AdminClient,
}

#[derive(Deserialize)]
struct LoadedDomains {
    domains: Vec<LoadedDomain>,
}

#[derive(Deserialize)]
struct LoadedDomain {
    name: String,
}

impl InspectArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Some((domain, client)) = self.split_domain().await? else {
            return self.api.print_response(&self.search(&self.words).await?, format_search);
        };
        // Only a search reads a bare value, a digest or a network.
        let pairs =
            client.iter().map(|word| parse_attribute(word).ok().filter(|_| is_pair(word) && !is_copied_from_key(word)));
        let Some(pairs) = pairs.collect::<Option<Vec<_>>>() else {
            let mut found = self.search(client).await?;
            for list in ["clients", "refusals", "records"] {
                found[list].as_array_mut().into_iter().for_each(|rows| rows.retain(|row| row["domain"] == *domain));
            }
            return self.api.print_response(&found, format_search);
        };
        let selector = ClientSelector { domain: domain.clone(), attributes: collect_attributes(&pairs)? };
        self.api.print_response(&self.api.post("inspect", &selector).await?, |response: &InspectClientResponse| {
            if pairs.is_empty() { format_shared_counters(&response.counters) } else { format_records(&response.found) }
        })
    }

    /// Splits off the first word if it is meant as a domain. A word before a pair is, so that a typo gets its error.
    async fn split_domain(&self) -> Result<Option<(&String, &[String])>, CliError> {
        let Some((first, rest)) = self.words.split_first().filter(|(first, _)| !first.contains('=')) else {
            return Ok(None);
        };
        let is_domain = rest.first().is_some_and(|word| is_pair(word)) || {
            let LoadedDomains { domains } = parse_response(&self.api.get("status", &[]).await?)?;
            domains.iter().any(|domain| domain.name == *first)
        };
        Ok(is_domain.then_some((first, rest)))
    }

    async fn search(&self, words: &[String]) -> Result<Value, CliError> {
        self.api.post("search", &SearchRequest::Typed { query: words.join(" ") }).await
    }
}

/// The `=` at the end of a base64 key makes no pair.
fn is_pair(word: &str) -> bool {
    word.trim_end_matches('=').contains('=')
}

fn is_copied_from_key(pair: &str) -> bool {
    pair.contains("=#") || pair.contains("***") || (pair.starts_with("ip=") && pair.contains('/'))
}
