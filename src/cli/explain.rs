//! Runs `tidegate explain`, against a running instance or against local policies and descriptor trees.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde_json::{Map, Value};
use tidegate_engine::{
    engine::{Domain, Engine},
    store::{CounterPlacement, StoreBuilder, TimeSource},
};

use super::{
    CliError,
    admin_client::AdminClient,
    admin_commands::collect_attributes,
    admin_output::format_explain,
    descriptor_trees::{Word, build_call, fetch_loaded_trees, format_explanation, load_trees_for},
    load_policy,
};
use crate::{
    admin::{self, api::ExplainRequest},
    compat::{CounterKeyFormat, DescriptorConfig, DescriptorOptions, DescriptorService, DescriptorServiceState},
};

#[derive(clap::Args)]
pub struct ExplainArgs {
    domain: String,
    /// The request's attributes. Values are normalized as they are in a real request. For a descriptor tree, these are
    /// a descriptor's entries in order, and a `+` starts the next descriptor
    #[arg(value_name = "ATTRIBUTE=VALUE", value_parser = Word::parse)]
    words: Vec<Word>,
    #[command(flatten)]
    api: AdminClient,
    /// A header of the request. Repeat the flag for more headers
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// The request's body. For a descriptor tree, the whole call as the JSON that `/json` takes
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// The request's cost
    #[arg(long, value_name = "N")]
    cost: Option<u64>,
    /// Use these policy files or descriptor trees instead of a running instance. No counts are shown
    #[arg(long, value_name = "PATH", conflicts_with = "admin")]
    config: Vec<PathBuf>,
}

impl ExplainArgs {
    pub async fn run(self) -> Result<(), CliError> {
        // A variable with a wrong value is reported as an error of each tree.
        let options = DescriptorOptions::from_environment().unwrap_or_default();
        let response = if self.config.is_empty() {
            if !fetch_loaded_trees(&self.api).await?.covers(&self.domain) {
                return self.explain_in_policy().await;
            }
            self.api.post("trees/explain", &self.tree_call()?).await?
        } else if let Some(trees) = load_trees_for(&self.domain, &self.config, options.merges_domains)? {
            explain_in_local_trees(trees, options, self.tree_call()?).await?
        } else {
            return self.explain_in_policy().await;
        };
        self.api.print_response(&response, format_explanation)
    }

    async fn explain_in_policy(self) -> Result<(), CliError> {
        let Self { domain, words, api, headers, body, cost, config } = self;
        let pairs = words.iter().map(Word::as_pair).collect::<Option<Vec<_>>>().ok_or_else(|| {
            CliError::from_message(format_args!("`+` separates descriptors, and `{domain}` is not a descriptor tree"))
        })?;
        let request = ExplainRequest { domain, attributes: collect_attributes(&pairs)?, headers, body, cost };
        let response = if config.is_empty() {
            api.post("explain", &request).await?
        } else {
            let domain = Arc::new(Domain::unobserved(load_policy(&config, Some(&request.domain))?));
            let response = admin::explain_request(&empty_engine(), &domain, &request, None).await;
            serde_json::to_value(response.map_err(CliError::from_message)?).map_err(CliError::from_message)?
        };
        api.print_response(&response, format_explain)
    }

    fn tree_call(&self) -> Result<Value, CliError> {
        if !self.headers.is_empty() {
            return Err(CliError::from_message(
                "a descriptor tree sees no headers; give the entries that Envoy makes of them",
            ));
        }
        let mut call = match &self.body {
            None => build_call(&self.domain, &self.words),
            Some(_) if !self.words.is_empty() => {
                return Err(CliError::from_message("give the descriptors as KEY=VALUE or in --body, but not both"));
            }
            Some(body) => serde_json::from_str::<Map<_, _>>(body)
                .map_err(|error| CliError::from_message(format_args!("--body is not a call in JSON: {error}")))?
                .into(),
        };
        call["domain"] = self.domain.clone().into();
        if let Some(cost) = self.cost {
            let too_large = |_| CliError::from_message(format_args!("a call to a tree costs at most {}", u32::MAX));
            call["hitsAddend"] = u32::try_from(cost).map_err(too_large)?.into();
        }
        Ok(call)
    }
}

async fn explain_in_local_trees(
    trees: DescriptorConfig,
    options: DescriptorOptions,
    call: Value,
) -> Result<Value, CliError> {
    let engine = empty_engine();
    let state = DescriptorServiceState::new(options, CounterKeyFormat::Tidegate(engine.hasher.clone()));
    state.replace_config(trees);
    let service =
        DescriptorService { engine, state, per_second_counter_placement: CounterPlacement::Home, activity: None };
    let call = serde_json::from_value(call).map_err(CliError::from_message)?;
    let mut explanation = service.explain(&call).await.map_err(CliError::from_message)?;
    // The empty store's counts say nothing about real traffic.
    for counter in explanation.descriptors.iter_mut().filter_map(|descriptor| descriptor.counter.as_mut()) {
        counter.count = None;
    }
    serde_json::to_value(explanation).map_err(CliError::from_message)
}

fn empty_engine() -> Engine {
    Engine::with_store(StoreBuilder::new(TimeSource::System).build().connect_worker().store, Duration::from_secs(1))
}
