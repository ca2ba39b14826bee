//! Answers from the record of messages: what happened to one number, and what was spent.

use std::sync::Arc;

use jiff::{
    Timestamp,
    civil::{Date, DateTime},
    tz::TimeZone,
};
use serde_json::Number;
use tidegate_engine::{
    engine::Domain,
    limit::Money,
    policy::{self, Policy},
    request::{AttributeKind, RequestAttributes, mask_phone},
};

use super::{
    AdminError, AdminService,
    api::{
        AttributeValues, MessageEventRow, MessagesRequest, MessagesResponse, SpendFigures, SpendGroupRow, SpendRequest,
        SpendResponse,
    },
    client_selector::{request_from_attributes, require_valid_attribute},
    search::client_reading::ClientReading,
};
use crate::record::{Record, SpendTotals, StoryEvent};

impl AdminService {
    pub(super) async fn number_story(&self, request: &MessagesRequest) -> Result<MessagesResponse, AdminError> {
        let (record, domain) = self.find_recorded_domain(&request.domain)?;
        let (zone, number) = (&domain.policy.time_zone, read_phone_number(&domain.policy, &request.attributes)?);
        let (since, until) = parse_period(request.since.as_deref(), request.until.as_deref(), zone)?;
        let period = record.kept_period(since, until);
        let story = record.story(&request.domain, &number, period.clone()).await?;
        Ok(MessagesResponse {
            masked_number: mask_phone(&number),
            since: format_time(period.start, zone),
            until: until.map(|until| format_time(until, zone)),
            timezone: zone_name(zone),
            has_other_secret: story.has_other_secret,
            events: story.events.into_iter().map(|event| event_row(event, zone)).collect(),
            is_complete: story.is_complete,
        })
    }

    pub(super) async fn recorded_spend(&self, request: &SpendRequest) -> Result<SpendResponse, AdminError> {
        let (record, domain) = self.find_recorded_domain(&request.domain)?;
        let zone = &domain.policy.time_zone;
        let (since, until) = parse_period(request.since.as_deref(), request.until.as_deref(), zone)?;
        let (period, mut by) = (record.kept_period(since, until), Vec::new());
        for &dimension in &request.by {
            by.extend(Some(dimension).filter(|dimension| !by.contains(dimension)));
        }
        let (mut groups, mut total) = (Vec::new(), SpendTotals::default());
        for group in record.spend(&request.domain, period.clone(), &by, zone).await? {
            total.add(group.totals);
            let names = by.iter().map(|dimension| dimension.name().to_owned());
            groups.push(SpendGroupRow { group: names.zip(group.values).collect(), figures: figures(group.totals) });
        }
        let (since, until) = (format_time(period.start, zone), until.map(|until| format_time(until, zone)));
        Ok(SpendResponse { since, until, timezone: zone_name(zone), by, groups, total: figures(total) })
    }

    fn find_recorded_domain(&self, name: &str) -> Result<(&Record, Arc<Domain>), AdminError> {
        let domain = self.find_domain(name)?;
        if domain.policy.otp.is_none() {
            let message = "the record holds only the codes that Tidegate sends itself, and this policy has no `codes`; \
                           for what other requests have cost, see `tidegate budgets`";
            return Err(AdminError::NotFound(message.into()));
        }
        let message = "this instance keeps no record; start it with --record, such as --record sqlite:record.db";
        Ok((self.record.as_deref().ok_or_else(|| AdminError::NotFound(message.into()))?, domain))
    }
}

/// Returns the client's phone number that one-time codes would be sent to, under the name of its attribute.
pub fn code_recipient(reading: &ClientReading) -> Option<AttributeValues> {
    let policy = reading.policy();
    let mut purposes = policy.otp.iter().flat_map(|codes| &codes.purposes).zip(&reading.code_recipients);
    purposes.find_map(|(purpose, number)| {
        Some([(policy.schema[purpose.phone_attribute].name.clone(), number.clone()?)].into())
    })
}

/// Returns the number in E.164, read as a send to it would read it.
fn read_phone_number(policy: &Policy, values: &AttributeValues) -> Result<String, AdminError> {
    let (schema, request) = (&policy.schema, request_from_attributes(values));
    let attributes = RequestAttributes::new(schema, &request);
    if let [name] = values.keys().collect::<Vec<_>>()[..]
        && let id = require_valid_attribute(name, schema, &attributes)?
        && let (AttributeKind::Phone(_), Ok([number])) = (schema[id].kind, attributes.get(id))
    {
        return Ok(number.normalized.to_string());
    }
    let purpose = policy.otp.as_ref().and_then(|codes| codes.purposes.first());
    let name = purpose.map_or("phone", |purpose| &schema[purpose.phone_attribute].name);
    Err(AdminError::BadRequest(format!("give one phone number, such as {name}=+8613800138000")))
}

pub fn parse_period(
    since: Option<&str>,
    until: Option<&str>,
    zone: &TimeZone,
) -> Result<(Option<Timestamp>, Option<Timestamp>), AdminError> {
    let now = Timestamp::now();
    let parse = |text: &str| {
        parse_time(text, now, zone).ok_or_else(|| {
            let help = "write it like `7d`, `12h`, `today`, `yesterday`, `2026-12-01` or `2026-12-01T09:30`";
            AdminError::BadRequest(format!("`{text}` is not a time; {help}"))
        })
    };
    match (since.map(parse).transpose()?, until.map(parse).transpose()?) {
        (Some(since), until) if since > until.unwrap_or(now) => {
            Err(AdminError::BadRequest("`since` must come before `until`, and before now".into()))
        }
        period => Ok(period),
    }
}

/// Reads an age, or a day or time in `zone`. A day stands for its start.
fn parse_time(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let (text, today) = (text.trim().to_ascii_lowercase(), zone.to_datetime(now).date());
    let start_of = |day: Date| zone.to_timestamp(day.into()).ok();
    match &*text {
        "now" => Some(now),
        "today" => start_of(today),
        "yesterday" => start_of(today.yesterday().ok()?),
        _ => (text.parse().ok())
            .or_else(|| zone.to_timestamp(text.parse::<DateTime>().ok()?).ok())
            .or_else(|| now.checked_sub(policy::parse_duration(&text).ok()?).ok()),
    }
}

pub fn format_time(time: Timestamp, zone: &TimeZone) -> String {
    format!("{:.3}", time.display_with_offset(zone.to_offset(time)))
}

fn zone_name(zone: &TimeZone) -> String {
    zone.iana_name().unwrap_or("UTC").into()
}

fn money(millionths: i64) -> Number {
    Money(millionths.try_into().unwrap_or(0)).to_string().parse().unwrap_or_else(|_| 0.into())
}

fn figures(SpendTotals { sent, delivered, verified, cost }: SpendTotals) -> SpendFigures {
    SpendFigures { sent, delivered, verified, cost: money(cost) }
}

fn event_row(event: StoryEvent, zone: &TimeZone) -> MessageEventRow {
    let present = |text: String| Some(text).filter(|text| !text.is_empty());
    MessageEventRow {
        at: format_time(Timestamp::from_microsecond(event.at).unwrap_or_default(), zone),
        kind: event.kind,
        result: event.result,
        purpose: event.purpose,
        channel: present(event.channel),
        message_id: present(event.message_id),
        provider: present(event.provider),
        provider_message_id: present(event.provider_message_id),
        detail: present(event.detail),
        cost: money(event.cost),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_an_age_or_is_read_in_the_policys_zone() {
        let (now, zone) = ("2026-12-30T17:00:00Z".parse().unwrap(), TimeZone::get("Asia/Shanghai").unwrap());
        for (text, expected) in [
            ("7d", "2026-12-23T17:00:00Z"),
            (" 90M ", "2026-12-30T15:30:00Z"),
            ("Today", "2026-12-30T16:00:00Z"),
            ("yesterday", "2026-12-29T16:00:00Z"),
            ("2026-12-01", "2026-11-30T16:00:00Z"),
            ("2026-12-01 09:30", "2026-12-01T01:30:00Z"),
            ("2026-12-01T09:30:00Z", "2026-12-01T09:30:00Z"),
        ] {
            assert_eq!(parse_time(text, now, &zone), Some(expected.parse().unwrap()), "{text}");
        }
        assert_eq!(["", "7", "soon", "2026-13-01"].map(|text| parse_time(text, now, &zone)), [None; 4]);
    }
}
