//! Runs `tidegate usage`, which prints a report of any size one batch of rows at a time.

use std::io::{self, Write};

use serde_json::Number;

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::{collect_attributes, parse_attribute},
    csv_output::{spreadsheet_text, write_csv_rows},
    messages::format_money,
    print_error,
    table::{format_rows, replace_control_characters},
};
use crate::admin::api::{UsagePage, UsageRequest, UsageRow};

/// Rows are sorted and aligned in batches of at least this many, so a smaller report is sorted as a whole.
const ROWS_PER_BATCH: usize = 1000;
/// These columns follow those of the key's attributes. A table leaves out the last.
const COLUMN_NAMES: [&str; 8] =
    ["limit_name", "plan", "used", "limit", "remaining", "window_start", "window_end", "key"];

#[derive(clap::Args)]
pub struct UsageArgs {
    domain: String,
    rule: String,
    /// The attributes of one key [default: all keys]
    #[arg(value_name = "ATTRIBUTE=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    /// `current`, `previous` or `all`; a month such as 2026-11, for the windows whose last day is in it; or a day or a
    /// time, for the windows that were open then [default: current]
    #[arg(long, value_name = "WINDOW")]
    window: Option<String>,
    /// Print CSV, with a heading
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    api: AdminClient,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Table,
    Csv,
    Json,
}

impl UsageArgs {
    pub async fn run(self) -> Result<(), CliError> {
        let Self { domain, rule, attributes, window, csv, api } = self;
        let attributes = Some(collect_attributes(&attributes)?).filter(|attributes| !attributes.is_empty());
        let mut request = UsageRequest { domain, rule, attributes, window, cursor: None };
        let format = match (csv, api.json) {
            (true, _) => Format::Csv,
            (_, true) => Format::Json,
            _ => Format::Table,
        };
        let mut page = fetch_page(&api, &request).await?;
        page.notes.iter().for_each(|note| print_error(replace_control_characters(note)));

        let mut writer = ReportWriter { output: io::stdout(), format, key_attributes: page.key_attributes, rows: 0 };
        let mut batch = page.usage;
        let written = loop {
            request.cursor = page.next_cursor;
            if request.cursor.is_none() {
                break writer.write_batch(&mut batch).and_then(|()| writer.finish());
            }
            if batch.len() >= ROWS_PER_BATCH
                && let Err(error) = writer.write_batch(&mut batch)
            {
                break Err(error);
            }
            page = fetch_page(&api, &request).await.map_err(|error| writer.abandon(&error))?;
            batch.append(&mut page.usage);
        };
        written.map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => CliError::AlreadyPrinted,
            _ => CliError::from_message(format_args!("cannot write the report: {error}")),
        })
    }
}

async fn fetch_page(api: &AdminClient, request: &UsageRequest) -> Result<UsagePage, CliError> {
    parse_response(&api.post("usage", request).await?)
}

struct ReportWriter<W> {
    output: W,
    format: Format,
    key_attributes: Vec<String>,
    /// This many rows have been written.
    rows: usize,
}

impl<W: Write> ReportWriter<W> {
    /// Writes the rows, after the heading if they are the first, and empties `batch`.
    fn write_batch(&mut self, batch: &mut Vec<UsageRow>) -> io::Result<()> {
        // A key's limits keep their names' order, and each limit's newest window comes first.
        batch.sort_by(|a, b| (&a.key, &a.limit_name, &b.window_start).cmp(&(&b.key, &b.limit_name, &a.window_start)));
        let is_first = self.rows == 0;
        let lines = || std::iter::once(self.heading()).chain(batch.iter().map(|row| self.cells(row)));
        let mut text = Vec::new();
        match self.format {
            Format::Csv => write_csv_rows(&lines().skip((!is_first).into()).collect::<Vec<_>>(), &mut text)?,
            Format::Table if batch.is_empty() => {}
            Format::Table => {
                let table = format_rows(&lines().collect::<Vec<_>>());
                table.lines().skip((!is_first).into()).try_for_each(|line| writeln!(text, "{line}"))?;
            }
            Format::Json => {
                for (index, row) in batch.iter().enumerate() {
                    text.extend(if is_first && index == 0 { "{\"usage\": [\n" } else { ",\n" }.bytes());
                    serde_json::to_writer(&mut text, row)?;
                }
            }
        }
        self.rows += batch.drain(..).len();
        self.output.write_all(&text)
    }

    fn finish(&mut self) -> io::Result<()> {
        let ending = match (self.format, self.rows) {
            (Format::Table, 0) => "Nothing was used.\n",
            (Format::Json, 0) => "{\"usage\": []}\n",
            (Format::Json, _) => "\n]}\n",
            (Format::Table | Format::Csv, _) => "",
        };
        self.output.write_all(ending.as_bytes()).and_then(|()| self.output.flush())
    }

    /// Ends what has been written with a line that no reader takes for a row. Its open quote makes it invalid as CSV and
    /// as JSON.
    fn abandon(&mut self, cause: &CliError) -> CliError {
        if self.rows > 0 {
            let line_break = if self.format == Format::Json { "\n" } else { "" };
            writeln!(self.output, "{line_break}\"INCOMPLETE: the report failed here").ok();
        }
        CliError::from_message(format_args!("the report is incomplete: {cause}"))
    }

    fn heading(&self) -> Vec<String> {
        let attributes = self.key_attributes.iter().map(|name| {
            if COLUMN_NAMES.contains(&name.as_str()) { format!("key.{name}") } else { spreadsheet_text(name) }
        });
        let mut names: Vec<_> = attributes.chain(COLUMN_NAMES.map(String::from)).collect();
        if self.format == Format::Table {
            names.pop();
            names = names.iter().map(|name| name.replace('_', " ").to_uppercase()).collect();
        }
        names
    }

    fn cells(&self, row: &UsageRow) -> Vec<String> {
        let text = |value: Option<&String>| match self.format {
            Format::Csv => value.map(|value| spreadsheet_text(value)).unwrap_or_default(),
            _ => value.map_or("-", String::as_str).into(),
        };
        let amount = |amount: Option<&Number>| amount.map_or_else(|| "unlimited".into(), format_money);
        let figures = [
            text(Some(&row.limit_name)),
            text(row.plan.as_ref()),
            format_money(&row.used),
            amount(row.limit.as_ref()),
            amount(row.remaining.as_ref()),
            text(row.window_start.as_ref()),
            text(row.window_end.as_ref()),
            text(Some(&row.key)),
        ];
        self.key_attributes.iter().map(|name| text(row.attributes.get(name))).chain(figures).collect()
    }
}
