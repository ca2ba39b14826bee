//! Runs `tidegate messages` and `tidegate spend`, which read the record of messages.

use std::io;

use serde_json::Number;

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::ClientSelectorArgs,
    csv_output::{spreadsheet_text, write_csv_rows},
    table::{format_or_dash, format_rows, format_table},
};
use crate::{
    admin::api::{MessagesRequest, MessagesResponse, SpendFigures, SpendRequest, SpendResponse},
    record::SpendDimension,
};

/// This much of a message's id tells the messages of one number apart.
const SHORT_ID_LEN: usize = 8;
const FIGURE_NAMES: [&str; 4] = ["sent", "delivered", "verified", "cost"];
const OTHER_SECRET_NOTE: &str = "\nPart of the record was written under another TIDEGATE_SECRET, and was not searched. \
    Give `serve` that secret, or set it as TIDEGATE_PREVIOUS_SECRET.";

#[derive(clap::Args)]
pub struct PeriodArgs {
    /// The start: an age such as 7d, or `today`, `yesterday`, a date or a time in the policy's time zone [default: the
    /// whole record]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, written like --since. A date stands for the start of that day [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

#[derive(clap::Args)]
pub struct MessagesArgs {
    #[command(flatten)]
    number: ClientSelectorArgs,
    #[command(flatten)]
    period: PeriodArgs,
}

#[derive(clap::Args)]
pub struct SpendArgs {
    domain: String,
    #[command(flatten)]
    period: PeriodArgs,
    /// Group by these, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = parse_dimension)]
    by: Vec<SpendDimension>,
    /// Print CSV, with a heading and no total
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    api: AdminClient,
}

impl MessagesArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { number, period: PeriodArgs { since, until } } = self;
        let request = MessagesRequest { attributes: number.attributes()?, domain: number.domain, since, until };
        number.api.print_response(&number.api.post("messages", &request).await?, format_story)
    }
}

impl SpendArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { domain, period: PeriodArgs { since, until }, by, csv, api } = self;
        let response = api.post("spend", &SpendRequest { domain, since, until, by }).await?;
        if !csv {
            return api.print_response(&response, format_spend);
        }
        match write_csv_rows(&spend_rows(&parse_response(&response)?, spreadsheet_text), io::stdout()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(CliError::from_message(error)),
            _ => Ok(()),
        }
    }
}

fn parse_dimension(text: &str) -> Result<SpendDimension, &'static str> {
    serde_json::from_value(text.trim().to_ascii_lowercase().into())
        .map_err(|_| "use country, provider, purpose, channel or day")
}

/// Drops the fraction and the offset from an RFC 3339 time.
fn wall_clock(time: &str) -> String {
    time.split('.').next().unwrap_or(time).replace('T', " ")
}

fn format_story(story: &MessagesResponse) -> String {
    let MessagesResponse { masked_number, since, until, timezone, events, is_complete, has_other_secret } = story;
    let until = until.as_deref().map(|until| format!(" until {}", wall_clock(until))).unwrap_or_default();
    let period = format!("{masked_number} since {}{until}, in {timezone} time", wall_clock(since));
    let unsearched = if *has_other_secret { OTHER_SECRET_NOTE } else { "" };
    if events.is_empty() {
        return format!("Nothing is recorded for {period}.{unsearched}");
    }
    let rows = events.iter().map(|event| {
        let provider_id = event.provider_message_id.as_ref().map(|id| format!("provider's id {id}"));
        [
            wall_clock(&event.at),
            event.purpose.clone(),
            format_or_dash(event.message_id.as_ref().map(|id| id.get(..SHORT_ID_LEN).unwrap_or(id))),
            event.kind.replace('_', " "),
            event.result.replace('_', " "),
            format_or_dash(event.channel.as_ref()),
            format_or_dash(event.provider.as_ref()),
            format_or_dash(Some(format_money(&event.cost)).filter(|cost| cost != "0")),
            event.detail.iter().cloned().chain(provider_id).collect::<Vec<_>>().join("; "),
        ]
    });
    let headings = ["TIME", "PURPOSE", "MESSAGE", "EVENT", "RESULT", "CHANNEL", "PROVIDER", "COST", "DETAIL"];
    let note = if *is_complete { "" } else { "\nSome earlier events are left out. To see them, add --until TIME." };
    format!("{period}\n{}{note}{unsearched}", format_table(headings, rows))
}

/// Formats an amount as a plain decimal. JSON would write a small one with an exponent.
pub fn format_money(amount: &Number) -> String {
    amount.as_f64().unwrap_or_default().to_string()
}

fn figure_cells(SpendFigures { sent, delivered, verified, cost }: &SpendFigures) -> [String; 4] {
    [sent.to_string(), delivered.to_string(), verified.to_string(), format_money(cost)]
}

/// Returns the headings, and then a row for each group. `format_value` prepares each of a group's values.
fn spend_rows(spend: &SpendResponse, format_value: impl Fn(&str) -> String) -> Vec<Vec<String>> {
    let names = || spend.by.iter().map(|dimension| dimension.name());
    let mut rows = vec![names().chain(FIGURE_NAMES).map(String::from).collect()];
    if spend.by.is_empty() {
        rows.push(figure_cells(&spend.total).into());
        return rows;
    }
    for row in &spend.groups {
        let values = names().map(|name| format_value(row.group.get(name).map_or("", String::as_str)));
        rows.push(values.chain(figure_cells(&row.figures)).collect());
    }
    rows
}

fn format_spend(spend: &SpendResponse) -> String {
    let mut rows = spend_rows(spend, |value| format_or_dash(Some(value).filter(|value| !value.is_empty())));
    rows[0].iter_mut().for_each(|heading| heading.make_ascii_uppercase());
    if !spend.by.is_empty() {
        let labels = (0..spend.by.len()).map(|column| if column == 0 { "Total".into() } else { String::new() });
        rows.push(labels.chain(figure_cells(&spend.total)).collect());
    }
    let until = spend.until.as_deref().map_or_else(|| "now".into(), wall_clock);
    format!("From {} until {until}, in {} time\n{}", wall_clock(&spend.since), spend.timezone, format_rows(&rows))
}
