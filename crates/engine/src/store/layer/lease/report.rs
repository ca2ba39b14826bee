//! Tells a budget's spend from the quota that instances have only leased, although its counter holds the sum of both.
//!
//! Instances report at different moments, and lease or return quota in between. So each report carries a reading of the
//! counter and the instance's latest transfers. Undoing the transfers after the earliest reading makes all reports fit
//! that reading, and a later transfer is in none of the figures.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limit::TimeWindow;

/// Describes one instance's lease on one counter. Times are microseconds on the store's clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseReport {
    /// This is the name of the counter's key.
    pub counter: String,
    /// The counter held this much at `read_at`, which is before the other fields were taken.
    pub counted: u64,
    pub read_at: u64,
    pub unspent: u64,
    /// Each entry is a time and the amount leased then, which is negative for a return.
    pub transfers: Vec<(u64, i64)>,
}

impl LeaseReport {
    /// A report lists the transfers of this long. It cannot be combined with a report that is any older.
    pub const TRANSFER_HISTORY: Duration = Duration::from_secs(7);

    /// Returns how much of `counted`, which is a counter's value in `window`, is spent. The rest is leased.
    pub fn spent_part<'r>(counted: u64, window: TimeWindow, reports: impl Iterator<Item = &'r Self> + Clone) -> u64 {
        let reports = reports.filter(|report| report.read_at < window.end.0);
        let (since, counted_then) = match reports.clone().min_by_key(|report| report.read_at) {
            None => return counted,
            Some(earliest) if earliest.read_at < window.start.0 => (earliest.read_at, 0),
            Some(earliest) => (earliest.read_at, earliest.counted),
        };
        let unspent = reports.filter(|report| report.read_at >= window.start.0).map(|report| {
            let later = report.transfers.iter().filter(|&&(at, _)| at > since);
            i128::from(report.unspent) - later.map(|&(_, amount)| i128::from(amount)).sum::<i128>()
        });
        u64::try_from(i128::from(counted_then) - unspent.sum::<i128>()).unwrap_or(0).min(counted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::Time;

    fn report(read_at: u64, counted: u64, unspent: u64, transfers: &[(u64, i64)]) -> LeaseReport {
        LeaseReport { counter: String::new(), counted, read_at, unspent, transfers: transfers.into() }
    }

    fn spent(counted: u64, reports: &[LeaseReport]) -> u64 {
        LeaseReport::spent_part(counted, TimeWindow { start: Time(100), end: Time(200) }, reports.iter())
    }

    #[test]
    fn unspent_leases_are_not_spent() {
        assert_eq!(spent(100, &[report(150, 100, 36, &[(110, 50)]), report(151, 100, 40, &[(120, 50)])]), 24);
    }

    #[test]
    fn a_refill_that_is_not_yet_reported_is_not_spent() {
        assert_eq!(spent(100, &[report(150, 50, 26, &[(110, 50)]), report(160, 100, 0, &[])]), 24);
    }

    #[test]
    fn a_refill_after_the_earliest_report_does_not_lower_the_spend() {
        assert_eq!(spent(100, &[report(150, 50, 0, &[]), report(160, 100, 75, &[(110, 50), (155, 50)])]), 25);
    }

    #[test]
    fn a_returned_lease_is_not_spent_whether_or_not_it_is_reported() {
        assert_eq!(spent(64, &[report(150, 100, 40, &[]), report(160, 64, 0, &[(155, -36)])]), 24);
        assert_eq!(spent(64, &[report(150, 100, 36, &[]), report(160, 64, 40, &[])]), 24);
    }

    #[test]
    fn a_report_from_the_previous_window_holds_nothing() {
        assert_eq!(spent(100, &[report(99, 900, 30, &[(90, 50)]), report(105, 100, 47, &[(100, 50)])]), 3);
    }
}
