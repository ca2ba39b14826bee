//! Runs `tidegate explain`, against a running instance or against local policy files.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tidegate_engine::{
    engine::{Domain, Engine},
    store::{StoreBuilder, TimeSource},
};

use super::{CliError, admin_commands::ClientSelectorArgs, admin_output::format_explain, load_policy};
use crate::admin::{self, api::ExplainRequest};

#[derive(clap::Args)]
pub struct ExplainArgs {
    #[command(flatten)]
    client: ClientSelectorArgs,
    /// A header of the request. Repeat the flag for more headers
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// The request's body
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// The request's cost
    #[arg(long, value_name = "N")]
    cost: Option<u64>,
    /// Use these policy files instead of a running instance. No counters are shown
    #[arg(long, value_name = "PATH", conflicts_with = "admin")]
    config: Vec<PathBuf>,
}

impl ExplainArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { client, headers, body, cost, config } = self;
        let request =
            ExplainRequest { domain: client.domain.clone(), attributes: client.attributes()?, headers, body, cost };
        let response = if config.is_empty() {
            client.api.post("explain", &request).await?
        } else {
            let domain = Arc::new(Domain::unobserved(load_policy(&config, Some(&client.domain))?));
            let stack = StoreBuilder::new(TimeSource::System).build();
            let engine = Engine::with_store(stack.connect_worker().store, Duration::from_secs(1));
            let response =
                admin::explain_request(&engine, &domain, &request, None).await.map_err(CliError::from_message)?;
            serde_json::to_value(response).map_err(CliError::from_message)?
        };
        client.api.print_response(&response, format_explain)
    }
}
