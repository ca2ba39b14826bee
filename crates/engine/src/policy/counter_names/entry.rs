//! Records what a later version of the policy needs to know about a limit to keep using its counters.

use std::{sync::Arc, time::Duration};

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::{
    limit::{CalendarTransition, Period, Time, TimeWindow, WindowCalendar},
    policy::{Limit, Policy, Rule},
    store::CounterPlacement,
};

/// The record of a limit that was removed from the policy is kept for twice its period, and for at least this long.
const MIN_RETENTION_AFTER_REMOVAL: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredCounterNameRecord {
    pub declared: String,
    pub stored: String,
    /// This text describes the attributes that the rule counts by, and the limit's scope. Changing either starts new
    /// counters, although the limit keeps its name in the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keyed_by: Option<String>,
    /// For a `rate: N/PERIOD` limit, this field holds N.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timezone: Option<String>,
    /// After a change of time zone, this array holds the start and end of the window that was running, and the end of
    /// the next window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transition: Option<[u64; 3]>,
    pub period_seconds: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain_seconds: Option<u64>,
    /// If the limit was removed from the policy, its entry is kept until this time in case the limit is restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retired_until: Option<u64>,
    /// If this record was rebuilt from a store's counter keys, this list holds the window start times in those keys.
    #[serde(skip)]
    pub window_starts: Vec<Time>,
}

impl StoredCounterNameRecord {
    pub fn from_limit(policy: &Policy, rule: &Rule, limit: &Limit) -> Self {
        let scope = if limit.counter_placement == CounterPlacement::Region { " in a region" } else { "" };
        Self {
            declared: limit.counter_prefix.clone(),
            keyed_by: Some(format!("{}{scope}", rule.describe_key(&policy.schema))),
            rate: limit.numbers.algorithm.units_drained_per_period(),
            timezone: local_calendar(limit).and_then(|(_, zone)| zone.iana_name()).map(String::from),
            period_seconds: limit.period.map_or(0, |period| period.duration().as_secs()),
            retain_seconds: limit.is_retained().then(|| limit.numbers.algorithm.retention().as_secs()),
            ..Self::default()
        }
    }

    /// Keeps using the counters of the limit's previous version, by taking over their name in the store. If the time
    /// zone has changed, the window that is running still continues to its original end.
    pub fn continue_from(&mut self, previous: &Self, limit: &Limit, now: Time) {
        self.stored.clone_from(&previous.stored);
        let Some((period, zone)) = local_calendar(limit) else {
            return;
        };
        let calendar = WindowCalendar::Local { period, zone: zone.clone() };
        self.transition = if previous.timezone == self.timezone {
            previous.transition.filter(|&[.., end]| now.0 < end)
        } else {
            let running =
                previous.running_window(period, &calendar, now).filter(|&window| window != calendar.window(now));
            running
                .map(|running| [running.start.0, running.end.0, CalendarTransition::between(running, &calendar).end.0])
        };
    }

    fn running_window(&self, period: Period, new_calendar: &WindowCalendar, now: Time) -> Option<TimeWindow> {
        if let Some(zone) = &self.timezone {
            return Some(
                self.with_time_zone_transition(WindowCalendar::Local { period, zone: TimeZone::get(zone).ok()? })
                    .window(now),
            );
        }
        if self.window_starts.iter().any(|&start| new_calendar.window(start).start == start) {
            return None;
        }
        // A counter's key holds only its window's start, so the length is taken from the new calendar's nearest window.
        let start = self.window_starts.iter().copied().max()?;
        let nearest = new_calendar.window(start + period.duration() / 2);
        Some(TimeWindow { start, end: start + nearest.end.duration_since(nearest.start) })
            .filter(|window| now < window.end)
    }

    pub fn with_time_zone_transition(&self, calendar: WindowCalendar) -> WindowCalendar {
        let Some([start, running_end, end]) = self.transition.map(|times| times.map(Time)) else {
            return calendar;
        };
        WindowCalendar::Changed(Arc::new((
            CalendarTransition { running_window: TimeWindow { start, end: running_end }, end },
            calendar,
        )))
    }

    pub fn to_retired(&self, now: Time) -> Self {
        let until = now + Duration::from_secs(self.period_seconds.saturating_mul(2)).max(MIN_RETENTION_AFTER_REMOVAL);
        let until = until + Duration::from_secs(self.retain_seconds.unwrap_or(0));
        Self { retired_until: self.retired_until.or(Some(until.0)), window_starts: Vec::new(), ..self.clone() }
    }
}

fn local_calendar(limit: &Limit) -> Option<(Period, &TimeZone)> {
    match limit.numbers.algorithm.calendar()? {
        WindowCalendar::Local { period, zone } => Some((*period, zone)),
        WindowCalendar::Epoch(_) | WindowCalendar::Changed(_) => None,
    }
}
