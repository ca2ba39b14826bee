//! Runs `tidegate history`, and defines the `--reason` that every changing command takes.

use serde_json::json;

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::{collect_attributes, parse_attribute},
    table::{format_or_dash, format_table},
};
use crate::admin::api::{ChangeKind, ChangeRow, HistoryPage, HistoryRequest, Reason, shorten};

/// One reset of many counters must not push the other rows' columns off the screen.
const MAX_BEFORE_WIDTH: usize = 60;

#[derive(clap::Args)]
pub struct ReasonArg {
    /// Why you make this change. `tidegate history` shows it
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub reason: Option<Reason>,
}

#[derive(clap::Args)]
pub struct HistoryArgs {
    /// [default: all domains]
    domain: Option<String>,
    /// List only the changes to a client with these values
    #[arg(value_name = "ATTRIBUTE=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    /// List only the changes that name this rule
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    /// List only these kinds of change, separated by commas
    #[arg(long, value_name = "KINDS", value_delimiter = ',', ignore_case = true)]
    kind: Vec<ChangeKind>,
    /// The start: an age such as 7d, or `today`, `yesterday`, a date or a time in the domain's time zone
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The end, written like --since. A date stands for the start of that day
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// How many of the latest changes to list
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 100)]
    last: usize,
    /// List all changes
    #[arg(long, conflicts_with = "last")]
    all: bool,
    #[command(flatten)]
    api: AdminClient,
}

impl HistoryArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { domain, attributes, rule, kind, since, until, last, all, api } = self;
        if domain.as_ref().is_some_and(|domain| domain.contains('=')) {
            return Err(CliError::from_message("name the domain before the attributes"));
        }
        let kind = (!kind.is_empty()).then(|| kind.into_iter().map(ChangeKind::name).collect::<Vec<_>>().join(","));
        let attributes = collect_attributes(&attributes)?;
        let mut request = HistoryRequest { domain, attributes, rule, kind, since, until, cursor: None };
        let (wanted, mut changes) = (if all { usize::MAX } else { last }, Vec::new());
        loop {
            let page: HistoryPage = parse_response(&api.post("history", &request).await?)?;
            changes.extend(page.changes);
            request.cursor = page.next_cursor;
            if request.cursor.is_none() || changes.len() > wanted {
                break;
            }
        }
        let is_complete = changes.len() <= wanted;
        changes.truncate(wanted);
        api.print_response(&json!({ "changes": changes, "complete": is_complete }), |page: &HistoryPage| {
            let note = if is_complete { "" } else { "\nThere are earlier changes. To see them, add --all." };
            format_changes(&page.changes) + note
        })
    }
}

fn format_changes(changes: &[ChangeRow]) -> String {
    if changes.is_empty() {
        return "Found no change.".into();
    }
    let rows = changes.iter().map(|change| {
        let ChangeRow { at, kind, domain, rule, limit, label, before, after, id, reason, .. } = change;
        let (seconds, fraction_and_offset) = at.split_once('.').unwrap_or((at, ""));
        let rule = rule.iter().chain(limit).map(String::as_str).collect::<Vec<_>>().join(" ");
        [
            seconds.to_owned() + fraction_and_offset.trim_start_matches(|character: char| character.is_ascii_digit()),
            id.as_ref().map_or_else(|| kind.name().into(), |id| format!("{} {id}", kind.name())),
            format_or_dash(Some(domain).filter(|domain| !domain.is_empty())),
            format_or_dash(Some(rule).filter(|rule| !rule.is_empty())),
            format_or_dash(Some(label).filter(|label| !label.is_empty())),
            format_or_dash(before.clone().map(|text| shorten(text, MAX_BEFORE_WIDTH))),
            format_or_dash(after.as_ref()),
            reason.clone().unwrap_or_default(),
        ]
    });
    format_table(["TIME", "CHANGE", "DOMAIN", "RULE", "CLIENT", "BEFORE", "AFTER", "REASON"], rows)
}
