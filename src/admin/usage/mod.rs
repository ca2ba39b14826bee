//! Implements `GET /v1/usage` and `POST /v1/usage`, which report what each key has used of a rule's limits.

mod cursor;
mod rows;
mod window_argument;

use http::Uri;
use jiff::tz::TimeZone;
use tidegate_engine::{
    engine::{Domain, InspectedCounter, MissingWindows, UsageReport, UsageReportError, WindowChoice},
    policy::Limit,
    request::query_pairs,
    store::CounterScanError,
};

pub(super) use self::rows::remaining_amount;
use self::{cursor::UsageCursor, rows::format_time, window_argument::parse_window_argument};
use super::{
    AdminError, AdminService,
    api::{AttributeValues, UsagePage, UsageRequest, UsageRow},
    rule_key::find_rule,
};

impl UsageRequest {
    /// An unknown parameter is an error, because `customer=acme` must not be answered with every customer's usage.
    pub(super) fn from_query(uri: &Uri) -> Result<Self, AdminError> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let pairs = query_pairs(uri.query().unwrap_or_default().as_bytes()).filter(|(_, value)| !value.is_empty());
        serde_json::from_value(pairs.map(|(name, value)| (text(&name), text(&value))).collect()).map_err(|error| {
            AdminError::BadRequest(format!("{error}; give `domain` and `rule`, and use POST to name one key"))
        })
    }
}

impl AdminService {
    pub(super) async fn report_usage(&self, request: &UsageRequest) -> Result<UsagePage, AdminError> {
        let (domain, stores) = (self.find_domain(&request.domain)?, &self.fleet.local.stores);
        let (policy, zone) = (&domain.policy, &domain.policy.time_zone);
        let (_, rule) = find_rule(policy, &request.rule)?;
        if !rule.limits.iter().any(Limit::has_usage_report) {
            let message = format!("the rule `{}` has no `fixed` limit, budget or balance", rule.name);
            return Err(AdminError::BadRequest(format!("{message}; `tidegate inspect` shows other kinds")));
        }
        // A rule without a key has one counter for each window, so it needs no scan.
        let no_attributes = rule.key.is_empty().then(AttributeValues::new);
        let attributes = request.attributes.as_ref().or(no_attributes.as_ref());
        let key = attributes.map(|values| self.find_rule_key(&domain, &rule.name, values)).transpose()?;

        let cursor = request.cursor.as_deref().map(UsageCursor::parse).transpose()?;
        let as_of = if let Some(cursor) = &cursor { cursor.as_of } else { stores.current_time().await? };
        let choice = parse_window_argument(request.window.as_deref().unwrap_or("current"), as_of, zone)?;
        let report = UsageReport::new(&self.engine, stores, &rule.limits, choice, as_of);
        let notes = describe_missing_windows(&report, &rule.limits, choice, zone);
        if report.counter_sets().is_empty() {
            return Err(AdminError::BadRequest(notes.join(". ")));
        }

        let report_id = UsageCursor::identify_report(&report, choice, key.is_some());
        let position = cursor.as_ref().map(|cursor| cursor.position_in(report_id)).transpose()?;
        let page = match &key {
            Some(key) => report.page_of_key(&key.counters, position).await?,
            None => report.page_of_all_keys(position).await?,
        };
        Ok(UsagePage {
            key_attributes: rule.key.iter().flatten().map(|&id| policy.schema[id].name.clone()).collect(),
            usage: page.rows.iter().map(|usage| UsageRow::new(usage, zone)).collect(),
            notes,
            next_cursor: page.next_position.map(|position| UsageCursor { report_id, as_of, position }.to_string()),
        })
    }

    /// Returns one key's open and retained windows of one limit, newest first and at most a thousand. Ended windows in
    /// which it used nothing are left out. The list is empty for a limit that has neither windows nor a balance.
    pub(super) async fn windows_of_counter(
        &self,
        domain: &Domain,
        counter: &InspectedCounter<'_>,
    ) -> Result<Vec<UsageRow>, AdminError> {
        let (stores, limits) = (&self.fleet.local.stores, std::slice::from_ref(counter.limit_status.limit));
        let report = UsageReport::new(&self.engine, stores, limits, WindowChoice::All, stores.current_time().await?);
        let page = report.page_of_key(std::slice::from_ref(counter), None).await?;
        Ok(page.rows.iter().map(|usage| UsageRow::new(usage, &domain.policy.time_zone)).collect())
    }
}

/// Returns a sentence for each limit of which the report lacks windows.
fn describe_missing_windows(
    report: &UsageReport<'_>,
    limits: &[Limit],
    choice: WindowChoice,
    zone: &TimeZone,
) -> Vec<String> {
    let only_open =
        limits.iter().filter(|limit| choice == WindowChoice::All && limit.has_windows() && !limit.is_retained());
    let missing =
        report.omitted_limits.iter().copied().chain(only_open.map(|limit| (limit, MissingWindows::NotRetained)));
    let describe = |(limit, reason): (&Limit, _)| {
        let reason = match reason {
            MissingWindows::Balance => "has no ended windows; ask for the `current` window to see it".into(),
            MissingWindows::NotRetained => "keeps no ended windows; add `retain` to it, such as `retain: 90d`".into(),
            MissingWindows::Expired(time) => format!(
                "keeps only the windows that ended after {}; ask for `all` to see those, or lengthen its `retain`",
                format_time(time, zone)
            ),
        };
        format!("`{}` {reason}", limit.describe())
    };
    missing.map(describe).collect()
}

impl From<UsageReportError> for AdminError {
    fn from(error: UsageReportError) -> Self {
        match error {
            UsageReportError::Scan(CounterScanError::Store(error)) => Self::Store(error),
            UsageReportError::UnknownPosition => Self::BadRequest(error.to_string()),
            _ => Self::ReportInterrupted(error.to_string()),
        }
    }
}
