//! Defines the commands that call a running instance's admin API, such as `inspect`, `block` and `budget`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_output::{format_bans, format_block_response, format_dead_letters, format_reset, format_unblock},
    budgets::{format_budgets, print_budgets},
    credit::CreditArgs,
    history::{HistoryArgs, ReasonArg},
    inspect::InspectArgs,
    instances::format_instances,
    messages::{MessagesArgs, SpendArgs},
    overrides::{OverrideArgs, OverridesArgs},
    table::replace_control_characters,
    usage::UsageArgs,
};
use crate::admin::api::{
    AttributeValues, BanRow, BansPage, BlockClientRequest, LiftRequest, LiftResponse, ResetCountersRequest,
    SetBudgetCeilingRequest, UnblockClientRequest,
};

#[derive(clap::Subcommand)]
pub enum AdminCommand {
    /// Find a client's counters, bans, blocks and code locks, by a phone number, login, address or API key
    Inspect(InspectArgs),
    /// Free one ban, block, code lock or counter
    Lift {
        /// The id that `inspect` shows
        id: String,
        #[command(flatten)]
        why: ReasonArg,
        #[command(flatten)]
        api: AdminClient,
    },
    /// Clear a client's counters, and lift its bans. Budgets, balances and retained quotas are kept unless their
    /// rule is named
    Reset {
        #[command(flatten)]
        client: ClientSelectorArgs,
        /// Clear only this rule, including its budgets, balances and retained quotas, and lift all of the rule's bans
        /// whose keys contain these values
        #[arg(long, value_name = "NAME")]
        rule: Option<String>,
        #[command(flatten)]
        why: ReasonArg,
    },
    /// Refuse all requests from a client or a network, on every instance
    Block {
        #[command(flatten)]
        client: ClientSelectorArgs,
        /// How long the block lasts, such as 1h or 7d [default: until it is unblocked]
        #[arg(long = "for", value_name = "TIME")]
        duration: Option<String>,
        #[command(flatten)]
        why: ReasonArg,
    },
    /// Remove a block that `block` has set
    Unblock {
        #[command(flatten)]
        client: ClientSelectorArgs,
        #[command(flatten)]
        why: ReasonArg,
    },
    /// List the active bans, blocks and code locks
    Bans {
        domain: Option<String>,
        #[command(flatten)]
        api: AdminClient,
    },
    /// List the budgets, with what each has spent and its highest spenders
    Budgets(AdminClient),
    /// Raise a budget's ceiling, or stop its spending, until its current window ends
    Budget(ChangeBudgetArgs),
    /// Give one customer its own amount of a limit, in place of its plan's
    Override(OverrideArgs),
    /// List the overrides that `override` has set
    Overrides(OverridesArgs),
    /// Top up a balance, or take from it, once for each id
    Credit(CreditArgs),
    /// List the changes that operators have made, newest first
    History(HistoryArgs),
    /// Show or export what each key, or one key, has used of a rule's quotas, budgets and balances
    Usage(UsageArgs),
    /// List the instances that share the store, with each one's version, policy digest and health
    Instances(AdminClient),
    /// Tell what happened to the one-time codes of one phone number. The instance needs --record
    Messages(MessagesArgs),
    /// Count the messages that were sent, delivered and verified, and what they cost. The instance needs --record
    Spend(SpendArgs),
    /// List the one-time codes that could not be sent
    DeadLetters {
        domain: Option<String>,
        #[command(flatten)]
        api: AdminClient,
    },
}

#[derive(clap::Args)]
pub struct ClientSelectorArgs {
    pub domain: String,
    /// The attributes that identify the client. Values are normalized as they are in a real request
    #[arg(value_name = "ATTRIBUTE=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    #[command(flatten)]
    pub api: AdminClient,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true))]
pub struct ChangeBudgetArgs {
    domain: String,
    rule: String,
    /// Set the ceiling to this amount until the window ends
    #[arg(long, value_name = "AMOUNT", group = "change")]
    raise_to: Option<String>,
    /// Stop all spending until the window ends
    #[arg(long, group = "change")]
    trip: bool,
    /// Restore the ceiling that the policy sets
    #[arg(long, group = "change")]
    restore: bool,
    /// If the rule has several budgets, select one by part of its label, such as `day`
    #[arg(long, value_name = "TEXT")]
    limit: Option<String>,
    #[command(flatten)]
    why: ReasonArg,
    #[command(flatten)]
    api: AdminClient,
}

pub fn parse_attribute(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.into())).ok_or("write it like ip=198.51.100.7")
}

pub fn collect_attributes(pairs: &[(String, String)]) -> Result<AttributeValues, CliError> {
    let attributes: AttributeValues = pairs.iter().cloned().collect();
    (attributes.len() == pairs.len())
        .then_some(attributes)
        .ok_or_else(|| CliError::from_message("give each attribute one value"))
}

impl ClientSelectorArgs {
    pub fn attributes(&self) -> Result<AttributeValues, CliError> {
        collect_attributes(&self.attributes)
    }
}

impl AdminCommand {
    pub async fn run(self) -> Result<(), CliError> {
        match self {
            Self::Inspect(inspect) => inspect.run().await,
            Self::Lift { id, why, api } => {
                let response = api.post("lift", &LiftRequest { id, reason: why.reason }).await?;
                api.print_response(&response, |LiftResponse { id }| replace_control_characters(&format!("Lifted {id}")))
            }
            Self::Reset { client, rule, why: ReasonArg { reason } } => {
                let request =
                    ResetCountersRequest { attributes: client.attributes()?, domain: client.domain, rule, reason };
                client.api.print_response(&client.api.post("reset", &request).await?, format_reset)
            }
            Self::Block { client, duration, why: ReasonArg { reason } } => {
                let request =
                    BlockClientRequest { attributes: client.attributes()?, domain: client.domain, duration, reason };
                client.api.print_response(&client.api.post("block", &request).await?, format_block_response)
            }
            Self::Unblock { client, why: ReasonArg { reason } } => {
                let request = UnblockClientRequest { attributes: client.attributes()?, domain: client.domain, reason };
                client.api.print_response(&client.api.post("unblock", &request).await?, format_unblock)
            }
            Self::Bans { domain, api } => print_all_bans(domain.as_deref(), &api).await,
            Self::Budgets(api) => print_budgets(&api).await,
            Self::Override(change) => change.run().await,
            Self::Overrides(list) => list.run().await,
            Self::Credit(credit) => credit.run().await,
            Self::History(history) => history.run().await,
            Self::Usage(usage) => usage.run().await,
            Self::Instances(api) => api.print_response(&api.get("fleet", &[]).await?, format_instances),
            Self::Messages(messages) => messages.run().await,
            Self::Spend(spend) => spend.run().await,
            Self::DeadLetters { domain, api } => api
                .print_response(&api.get("dead-letters", &[("domain", domain.as_deref())]).await?, format_dead_letters),
            Self::Budget(ChangeBudgetArgs { domain, rule, raise_to, trip, limit, why, api, .. }) => {
                let ceiling = raise_to.unwrap_or_else(|| if trip { "0" } else { "policy" }.into());
                let request = SetBudgetCeilingRequest { domain, rule, limit, ceiling, reason: why.reason };
                api.print_response(&api.post("budget", &request).await?, format_budgets)
            }
        }
    }
}

/// Fetches every page of bans, and prints them as one sorted list.
async fn print_all_bans(domain: Option<&str>, api: &AdminClient) -> Result<(), CliError> {
    // The map sorts the rows and removes duplicates, since a Redis scan may return the same key twice.
    let (mut rows, mut cursor) = (BTreeMap::new(), None::<String>);
    loop {
        let page = api.get("bans", &[("domain", domain), ("cursor", cursor.as_deref())]).await?;
        let page: BansPage<Value> = parse_response(&page)?;
        for row in page.bans {
            let BanRow { domain, rule, key, id, .. } = parse_response(&row)?;
            rows.insert((domain, rule, key, id), row);
        }
        cursor = page.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    api.print_response(&json!({ "bans": rows.into_values().collect::<Value>() }), |all: &BansPage| {
        format_bans(&all.bans)
    })
}
