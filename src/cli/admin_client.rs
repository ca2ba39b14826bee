//! Calls the admin API of a running instance.

use std::time::Duration;

use reqwest::{Client, RequestBuilder, StatusCode};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{CliError, print_line};
use crate::{
    admin::{AdminAccessControl, api::ErrorResponse},
    clients,
};

const DEFAULT_ADMIN_ADDRESS: &str = "127.0.0.1:6070";
const ADMIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct AdminClient {
    /// The address of an instance's admin port, or its `https://` URL. The token is read from `TIDEGATE_ADMIN_TOKEN`,
    /// or else `TIDEGATE_ADMIN_READ_TOKEN` [default: `TIDEGATE_ADMIN`, else 127.0.0.1:6070]
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<String>,
    /// Print the API's JSON response instead of text
    #[arg(long)]
    pub json: bool,
}

impl AdminClient {
    pub async fn get(&self, route: &str, query: &[(&str, Option<&str>)]) -> Result<Value, CliError> {
        self.send(route, |client, url| client.get(url).query(query)).await?.1
    }

    /// Returns `None` if the instance has no such route, as an older version may not.
    pub async fn get_if_served(&self, route: &str) -> Result<Option<Value>, CliError> {
        let (status, response) = self.send(route, |client, url| client.get(url)).await?;
        (status != StatusCode::NOT_FOUND).then_some(response).transpose()
    }

    pub async fn post(&self, route: &str, body: &impl Serialize) -> Result<Value, CliError> {
        let body = serde_json::to_vec(body).map_err(CliError::from_message)?;
        self.send(route, |client, url| client.post(url).header("content-type", "application/json").body(body)).await?.1
    }

    /// Prints a response. `--json` prints the JSON unchanged; otherwise the JSON is parsed and passed to `format_text`.
    pub fn print_response<T: DeserializeOwned>(
        &self,
        response: &Value,
        format_text: impl FnOnce(&T) -> String,
    ) -> Result<(), CliError> {
        print_line(if self.json { format!("{response:#}") } else { format_text(&parse_response(response)?) });
        Ok(())
    }

    /// Returns the status, with the body or the error that it describes. Fails if no response arrives.
    async fn send(
        &self,
        route: &str,
        build_request: impl FnOnce(Client, String) -> RequestBuilder,
    ) -> Result<(StatusCode, Result<Value, CliError>), CliError> {
        let address =
            self.admin.clone().or_else(|| std::env::var("TIDEGATE_ADMIN").ok()).unwrap_or(DEFAULT_ADMIN_ADDRESS.into());
        // On a server's own machine, `TIDEGATE_ADMIN` may be a wildcard listen address, which is reached through
        // loopback.
        let address = match address.trim().trim_end_matches('/').rsplit_once(':') {
            Some(("0.0.0.0" | "[::]", port)) => format!("127.0.0.1:{port}"),
            _ => address.trim().trim_end_matches('/').into(),
        };
        let base = if address.contains("://") { address.clone() } else { format!("http://{address}") };
        let connection_error = |error| {
            CliError::from_message(format_args!(
                "cannot ask {address}: {}; is it --admin?",
                clients::describe_error(error)
            ))
        };

        let client = Client::builder().no_proxy().timeout(ADMIN_REQUEST_TIMEOUT);
        // Root certificates are loaded only for HTTPS, so that plain HTTP works on a machine that has none.
        let client = if base.starts_with("https") { client } else { client.tls_certs_only([]) };
        let request = build_request(client.build().map_err(connection_error)?, format!("{base}/v1/{route}"));
        let response = AdminAccessControl::token_from_environment()
            .into_iter()
            .fold(request, RequestBuilder::bearer_auth)
            .send()
            .await
            .map_err(connection_error)?;
        let status = response.status();
        let body: Value =
            serde_json::from_slice(&response.bytes().await.map_err(connection_error)?).unwrap_or_default();
        if status.is_success() && body.is_object() {
            return Ok((status, Ok(body)));
        }
        let error = match parse_response(&body) {
            Ok(ErrorResponse { message }) => CliError::from_message(message),
            Err(_) => CliError::from_message(format_args!("{address} answered {status}; is it an admin port?")),
        };
        Ok((status, Err(error)))
    }
}

pub fn parse_response<T: DeserializeOwned>(response: &Value) -> Result<T, CliError> {
    T::deserialize(response).map_err(|error| {
        CliError::from_message(format_args!(
            "cannot read the admin API's response: {error}; does the instance run this version?"
        ))
    })
}
