//! Encodes where a usage report goes on. The cursor holds all of the report's state, so an instance keeps none.

use std::fmt;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use tidegate_engine::{
    engine::{UsageReport, UsageReportError, WindowChoice},
    limit::Time,
};

use crate::admin::AdminError;

pub struct UsageCursor {
    pub report_id: u64,
    pub as_of: Time,
    pub position: Vec<u64>,
}

impl UsageCursor {
    /// Returns a number that differs if the request, or an edit of the policy, gives the report other counters.
    pub fn identify_report(report: &UsageReport<'_>, choice: WindowChoice, is_for_one_key: bool) -> u64 {
        let sets = report.counter_sets().iter().map(|set| (&set.counter_prefix, set.placement, &set.window_starts));
        let description = format!("{choice:?} {is_for_one_key} {:?}", sets.collect::<Vec<_>>());
        blake3::hash(description.as_bytes()).as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    pub fn parse(text: &str) -> Result<Self, UsageReportError> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.trim()).unwrap_or_default();
        let (numbers, rest) = bytes.as_chunks();
        match numbers.iter().copied().map(u64::from_le_bytes).collect::<Vec<_>>()[..] {
            [report_id, as_of, ref position @ ..] if rest.is_empty() && as_of < Time::NEVER.0 => {
                Ok(Self { report_id, as_of: Time(as_of), position: position.into() })
            }
            _ => Err(UsageReportError::UnknownPosition),
        }
    }

    pub fn position_in(&self, report_id: u64) -> Result<&[u64], AdminError> {
        (self.report_id == report_id).then_some(&*self.position).ok_or_else(|| {
            AdminError::ReportInterrupted("the cursor is from another report, or the rule's limits have changed".into())
        })
    }
}

impl fmt::Display for UsageCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = [&[self.report_id, self.as_of.0][..], &self.position].concat();
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(numbers.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>()))
    }
}
