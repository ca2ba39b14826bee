//! Draws the page's plots. Their labels are ordinary HTML, so they keep their size when a plot shrinks.
#![expect(clippy::cast_precision_loss, reason = "a plot needs no exact numbers")]

use std::fmt::{self, Display, Formatter};

use jiff::SignedDuration;
use serde_json::Number;

use super::text::grouped;
use crate::replay::{
    report::{LimitUsageReport, utc_date_and_time},
    timeline::TrafficTimeline,
};

/// A bar is at least this percentage of its plot's height, so that one refusal among millions of requests shows.
const MIN_BAR_PERCENT: f64 = 1.5;

pub fn write_timeline(f: &mut Formatter<'_>, timeline: &TrafficTimeline) -> fmt::Result {
    let TrafficTimeline { start, span_seconds, spans, .. } = timeline;
    let Some(tallest) = spans.iter().map(|&[requests, _]| requests).max() else {
        return Ok(());
    };
    write!(
        f,
        r#"<figure><figcaption>{}{}<span class="note">Each bar counts the requests in {:#}. The tallest is {}.</span></figcaption>"#,
        legend("refused", "Refused"),
        legend("passed", "Passed"),
        SignedDuration::from_secs(span_seconds.cast_signed()),
        grouped(tallest)
    )?;
    write!(
        f,
        r#"<svg viewBox="0 0 {} 100" preserveAspectRatio="none" shape-rendering="crispEdges" role="img" aria-label="Refused and passed requests over time">"#,
        spans.len()
    )?;
    for (x, &[requests, refused]) in spans.iter().enumerate() {
        // The refusals are drawn over the foot of the bar, where their heights can be compared.
        for (class, count) in [("passed", requests), ("refused", refused)].into_iter().filter(|&(_, count)| count > 0) {
            let height = (100.0 * count as f64 / tallest as f64).max(MIN_BAR_PERCENT);
            write!(f, r#"<rect class="{class}" x="{x}" y="{:.1}" width="1" height="{height:.1}"/>"#, 100.0 - height)?;
        }
    }
    write!(f, r#"</svg><div class="axis">"#)?;
    for second in [*start, start + spans.len() as u64 * span_seconds] {
        let [date, time] = utc_date_and_time(second);
        write!(f, "<span><span>{date}</span> <span>{time}</span></span>")?;
    }
    writeln!(f, "</div></figure>")
}

/// Draws the percentiles of peak use as bars on a log scale, with a line at the limit's capacity.
pub fn write_peaks(f: &mut Formatter<'_>, limit: &LimitUsageReport) -> fmt::Result {
    let scaled = |number: &Number| number.as_f64().unwrap_or_default().ln_1p();
    // Without a limit, the line stands at the highest peak.
    let capacity =
        if limit.is_unlimited { limit.peak.values().map(scaled).fold(0.0, f64::max) } else { scaled(&limit.capacity) };
    let percent_per_unit = 100.0 / limit.peak.values().map(scaled).fold(capacity.max(f64::EPSILON), f64::max);
    let capacity_label = match &limit.burst {
        _ if limit.is_unlimited => "No limit".into(),
        Some(burst) => format!("Burst {} + 1 = {}", grouped(burst), grouped(&limit.capacity)),
        None => format!("Limit {}", grouped(&limit.capacity)),
    };
    write!(
        f,
        r#"<figure><table class="peaks" style="--limit: {:.1}%"><caption>Peak use of {} {}</caption>"#,
        capacity * percent_per_unit,
        grouped(limit.keys),
        limit.key_noun()
    )?;
    // All percentiles of a single key are its maximum.
    for (name, peak) in limit.peak.iter().filter(|&(&name, _)| limit.keys > 1 || name == "max") {
        write!(
            f,
            r#"<tr><th scope="row">{name}<td class="track"><div class="{}" style="width: {:.1}%"></div><td class="number">{}"#,
            if scaled(peak) > capacity { "refused" } else { "passed" },
            scaled(peak) * percent_per_unit,
            grouped(peak)
        )?;
    }
    writeln!(
        f,
        r#"</table><figcaption><span class="legend"><span class="limit-line"></span>{capacity_label}</span> {}{}</figcaption></figure>"#,
        legend("passed", "Within"),
        legend("refused", "Over")
    )
}

fn legend(class: &str, meaning: &str) -> impl Display {
    fmt::from_fn(move |f| write!(f, r#"<span class="legend"><span class="swatch {class}"></span>{meaning}</span> "#))
}
