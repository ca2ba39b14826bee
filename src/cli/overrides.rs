//! Runs `tidegate override` and `tidegate overrides`.

use serde_json::Value;

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::{collect_attributes, parse_attribute},
    history::ReasonArg,
    print_line,
    table::{format_or_dash, format_seconds, format_table, replace_control_characters},
};
use crate::admin::api::{OverrideRequest, OverrideResponse, OverrideRow, OverridesPage};

/// A longer list is sorted and printed in parts of this many rows, which bounds the command's memory.
const MAX_SORTED_ROWS: usize = 10_000;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true))]
pub struct OverrideArgs {
    domain: String,
    rule: String,
    /// Every part of the rule's key, such as customer=acme
    #[arg(value_name = "ATTRIBUTE=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    /// The key's own amount, such as 5000, 1M, 0 or unlimited. The limit's period stays
    #[arg(long, value_name = "AMOUNT", group = "change", allow_hyphen_values = true)]
    to: Option<String>,
    /// Go back to the policy's amount. Without --limit, this clears all of the key's overrides in the rule
    #[arg(long, group = "change")]
    clear: bool,
    /// Select a limit by part of its label, such as `month` [default: the rule's only limit, or its only quota]
    #[arg(long, value_name = "TEXT")]
    limit: Option<String>,
    /// How long the override lasts, such as 1h or 7d [default: until it is cleared]
    #[arg(long = "for", value_name = "TIME", conflicts_with = "clear")]
    duration: Option<String>,
    #[command(flatten)]
    why: ReasonArg,
    #[command(flatten)]
    api: AdminClient,
}

impl OverrideArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { domain, rule, attributes, to, clear, limit, duration, why: ReasonArg { reason }, api } = self;
        let (attributes, to) = (collect_attributes(&attributes)?, to.map(Value::String));
        let request = OverrideRequest { domain, rule, attributes, to, clear, limit, duration, reason };
        api.print_response(&api.post("override", &request).await?, format_change)
    }
}

fn format_change(OverrideResponse { new, before, is_tripped }: &OverrideResponse) -> String {
    let subject = |row: &OverrideRow| {
        format!("`{}` for {}", row.limit, if row.label.is_empty() { "all clients" } else { &row.label })
    };
    let mut lines = Vec::new();
    if let Some(row) = new {
        let duration = row.ends_in.map_or("until cleared".into(), |_| format!("for {}", format_seconds(row.ends_in)));
        let was = before.first().map(|old| format!(" It was {}.", old.amount_text())).unwrap_or_default();
        lines.push(format!("Set {} to {}, {duration}.{was}", subject(row), row.amount_text()));
    } else {
        lines.extend(before.iter().map(|row| format!("Cleared {}. It was {}.", subject(row), row.amount_text())));
    }
    lines.extend(is_tripped.then(|| "The budget is tripped, so it refuses everybody until it is restored.".into()));
    lines.iter().map(|line| replace_control_characters(line)).collect::<Vec<_>>().join("\n")
}

#[derive(clap::Args)]
pub struct OverridesArgs {
    domain: Option<String>,
    rule: Option<String>,
    #[command(flatten)]
    api: AdminClient,
}

impl OverridesArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let (mut rows, mut cursor, mut is_first) = (Vec::new(), None::<String>, true);
        loop {
            let query = [("domain", &self.domain), ("rule", &self.rule), ("cursor", &cursor)];
            let page = self.api.get("overrides", &query.map(|(name, value)| (name, value.as_deref()))).await?;
            let OverridesPage { overrides, next_cursor } = parse_response(&page)?;
            // A part is printed only once more rows are known to follow it, or none can.
            if rows.len() >= MAX_SORTED_ROWS && !overrides.is_empty() {
                self.print_part(std::mem::take(&mut rows), std::mem::take(&mut is_first), false);
            }
            rows.extend(overrides);
            cursor = next_cursor;
            if cursor.is_none() {
                self.print_part(rows, is_first, true);
                return Ok(());
            }
        }
    }

    fn print_part(&self, mut rows: Vec<OverrideRow>, is_first: bool, is_last: bool) {
        rows.sort_by_cached_key(|row| [&row.domain, &row.rule, &row.key, &row.limit].map(String::clone));
        print_line(if self.api.json {
            let rows: Vec<_> = rows.iter().flat_map(serde_json::to_string).collect();
            let (start, end) = (if is_first { "{\"overrides\": [\n" } else { "" }, if is_last { "\n]}" } else { "," });
            format!("{start}{}{end}", rows.join(",\n"))
        } else {
            format_overrides(&rows)
        });
    }
}

fn format_overrides(overrides: &[OverrideRow]) -> String {
    if overrides.is_empty() {
        return "No overrides.".into();
    }
    let rows = overrides.iter().map(|row| {
        let OverrideRow { domain, rule, limit, label, .. } = row;
        let note = match (row.is_unused, row.needs_previous_secret) {
            (true, _) => format!("unused; remove it with: tidegate lift {}", row.id),
            (false, true) => "needs the previous secret".into(),
            (false, false) => String::new(),
        };
        let (duration, reason) = (format_seconds(row.ends_in), format_or_dash(row.reason.as_ref()));
        [domain.clone(), rule.clone(), limit.clone(), label.clone(), row.amount_text(), duration, reason, note]
    });
    format_table(["DOMAIN", "RULE", "LIMIT", "KEY", "TO", "FOR", "REASON", ""], rows)
}
