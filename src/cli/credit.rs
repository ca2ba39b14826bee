//! Runs `tidegate credit`.

use serde_json::Number;

use super::{
    CliError,
    admin_client::AdminClient,
    admin_commands::{collect_attributes, parse_attribute},
    history::ReasonArg,
    table::replace_control_characters,
};
use crate::admin::api::{CreditRequest, CreditResponse};

#[derive(clap::Args)]
pub struct CreditArgs {
    domain: String,
    /// The rule that has the balance
    rule: String,
    /// A value for each part of the rule's key
    #[arg(value_name = "ATTRIBUTE=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    /// The amount to add. A negative amount takes back
    #[arg(long, value_name = "AMOUNT", allow_hyphen_values = true)]
    add: String,
    /// A name for this credit, such as the order's number. A balance takes each id once, so a repeat is safe
    #[arg(long, value_name = "ID")]
    id: String,
    #[command(flatten)]
    why: ReasonArg,
    #[command(flatten)]
    api: AdminClient,
}

impl CreditArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { domain, rule, attributes, add, id, why: ReasonArg { reason }, api } = self;
        let request = CreditRequest { domain, rule, attributes: collect_attributes(&attributes)?, add, id, reason };
        api.print_response(&api.post("credit", &request).await?, format_credit)
    }
}

fn format_credit(CreditResponse { rule, key, id, add, applied, before, balance, .. }: &CreditResponse) -> String {
    let show = |amount: &Option<Number>| {
        amount.as_ref().and_then(Number::as_f64).map_or("unlimited".into(), |it| it.to_string())
    };
    let (owner, add) = (if key.is_empty() { rule } else { key }, add.as_f64().unwrap_or_default());
    let change = if add < 0.0 { format!("took back {} from {owner}", -add) } else { format!("added {add} to {owner}") };
    replace_control_characters(&if *applied {
        format!("Credit {id} {change}. The balance was {}, and is now {}.", show(before), show(balance))
    } else {
        format!("Nothing changed: credit {id} already {change}. The balance is {}.", show(balance))
    })
}
