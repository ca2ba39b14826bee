//! Runs `tidegate inspect`, which searches every domain for a client unless its first word names one.

use futures_util::future::OptionFuture;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::{collect_attributes, parse_attribute},
    admin_output::{format_records, format_search, format_shared_counters},
    descriptor_trees::{Word, build_call, fetch_loaded_trees, format_inspection},
    print_error,
    table::replace_control_characters,
};
use crate::{
    admin::api::{ClientSelector, InspectClientResponse, SearchRequest, SearchResult},
    compat::explain::{LoadedTrees, TreeInspection},
};

const ENTRIES_HELP: &str = "a descriptor tree takes a descriptor's entries in order, each as KEY=VALUE";

#[derive(clap::Args)]
pub struct InspectArgs {
    /// A value in any spelling, or one or more ATTRIBUTE=VALUE. Put a domain first to search only that. A domain alone
    /// shows the counters that all clients share. For a descriptor tree, give a descriptor's entries in order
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

#[derive(Deserialize)]
struct FoundInTrees {
    #[serde(default)]
    trees: Vec<TreeInspection>,
}

impl InspectArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let trees = fetch_loaded_trees(&self.api).await?;
        if let Some((domain, entries)) =
            self.words.split_first().filter(|(first, _)| !first.contains('=') && trees.covers(first))
        {
            let words = parse_entries(entries).ok_or_else(|| CliError::from_message(ENTRIES_HELP))?;
            let response = self.api.post("trees/inspect", &build_call(domain, &words)).await?;
            return self.api.print_response(&response, format_inspection);
        }
        let Some((domain, client)) = self.split_domain().await? else {
            return self.search_every_domain(&trees).await;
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

    /// A tree is searched only for pairs, since it cannot tell which key a bare value belongs to.
    async fn search_every_domain(&self, trees: &LoadedTrees) -> Result<(), CliError> {
        let words = parse_entries(&self.words);
        let mut in_trees = Vec::new();
        for call in words.iter().flat_map(|words| trees.domains.iter().map(|domain| build_call(domain, words))) {
            let inspection = self.api.post("trees/inspect", &call).await?;
            in_trees.extend(Some(inspection).filter(|inspection| inspection["counters"] != json!([])));
        }
        let found = match OptionFuture::from(trees.has_policies.then(|| self.search(&self.words))).await {
            // The policies need not know the keys that a tree has.
            Some(Err(error)) if !in_trees.is_empty() => {
                print_error(format_args!("The policies were not searched: {error}"));
                None
            }
            None if words.is_none() => return Err(CliError::from_message(ENTRIES_HELP)),
            found => found.transpose()?,
        };
        let in_policies = found.as_ref().filter(|_| !self.api.json).map(parse_response::<SearchResult>).transpose()?;
        let mut found = found.unwrap_or_else(|| json!({}));
        if !trees.domains.is_empty() {
            found["trees"] = in_trees.into();
        }
        self.api.print_response(&found, |FoundInTrees { trees }| {
            let in_trees = trees.iter().map(|tree| {
                format!(
                    "In the descriptor tree {}:\n{}",
                    replace_control_characters(&tree.domain),
                    format_inspection(tree)
                )
            });
            let sections: Vec<_> = in_policies.iter().map(format_search).chain(in_trees).collect();
            if sections.is_empty() {
                "No descriptor tree has a limit for these entries.".into()
            } else {
                sections.join("\n\n")
            }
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

fn parse_entries(words: &[String]) -> Option<Vec<Word>> {
    words.iter().map(|word| Word::parse(word).ok()).collect()
}

/// The `=` at the end of a base64 key makes no pair.
fn is_pair(word: &str) -> bool {
    word.trim_end_matches('=').contains('=')
}

fn is_copied_from_key(pair: &str) -> bool {
    pair.contains("=#") || pair.contains("***") || (pair.starts_with("ip=") && pair.contains('/'))
}
