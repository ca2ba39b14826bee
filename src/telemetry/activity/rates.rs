//! Counts verdicts for each second, and adds up the counts of several instances.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{RuleName, second_counts::SecondCounts};

const SHOWN_SECONDS: u64 = 120;
/// An instance keeps more than is shown, because the shown seconds end with the oldest of the instances' reports.
const KEPT_SECONDS: u64 = SHOWN_SECONDS + 10;
/// Only this many of the busiest series name their rule. The others are added up under no rule, so no count is lost.
const MAX_SERIES_WITH_RULE: usize = 100;

/// Holds a rule's id and a verdict.
type SeriesId = (u64, &'static str);
/// Holds a series and a second, with the rule's name and the count.
type NewCount = ((SeriesId, u64), (Arc<RuleName>, u64));

/// Holds a worker's counts until they are collected. The map keeps its memory, so counting does not allocate.
#[derive(Default)]
pub(super) struct WorkerRates(HashMap<(SeriesId, u64), (Arc<RuleName>, u64)>);

impl WorkerRates {
    pub fn count(&mut self, rule: &Arc<RuleName>, verdict: &'static str, now: u64) {
        self.0.entry(((rule.id, verdict), now)).or_insert_with(|| (rule.clone(), 0)).1 += 1;
    }

    pub fn drain_into(&mut self, counts: &mut Vec<NewCount>) {
        counts.extend(self.0.drain());
    }
}

#[derive(Default)]
pub(super) struct InstanceRates(HashMap<SeriesId, (Arc<RuleName>, SecondCounts)>);

impl InstanceRates {
    pub fn add(&mut self, counts: Vec<NewCount>, now: u64) {
        for ((series, second), (rule, count)) in counts {
            self.0.entry(series).or_insert_with(|| (rule, SecondCounts::default())).1.add(second, count);
        }
        // A worker may already have counted in the next second.
        let kept = now.saturating_sub(KEPT_SECONDS)..=now + 1;
        self.0.retain(|_, (_, counts)| {
            counts.retain(&kept);
            !counts.is_empty()
        });
    }

    /// Returns the seconds since the instance started, up to the one before `now`.
    pub fn history(&self, started: u64, now: u64) -> RateHistory {
        let first = started.clamp(now.saturating_sub(KEPT_SECONDS), now);
        let series = self.0.iter().map(|((_, verdict), (name, counts))| {
            let mut counts = counts.within(first..=now).peekable();
            VerdictSeries {
                domain: name.domain.clone(),
                rule: name.rule.clone(),
                verdict: (*verdict).into(),
                counts: (first..now)
                    .map(|at| counts.next_if(|entry| entry.0 == at).map_or(0, |entry| entry.1))
                    .collect(),
            }
        });
        RateHistory { first_second: first, end_second: now, series: limit_series(series) }
    }
}

/// Covers the seconds from `first_second` up to, but not including, `end_second`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RateHistory {
    pub first_second: u64,
    pub end_second: u64,
    pub series: Vec<VerdictSeries>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VerdictSeries {
    pub domain: String,
    pub rule: Option<String>,
    pub verdict: String,
    /// Holds one count for each second, oldest first.
    pub counts: Vec<u64>,
}

impl RateHistory {
    /// Adds up the histories. The sum ends where the earliest of them ends, so that every second is complete.
    pub fn merge(histories: &[&Self]) -> Self {
        let end_second = histories.iter().map(|history| history.end_second).min().unwrap_or(0);
        let earliest = histories.iter().map(|history| history.first_second).min().unwrap_or(0);
        let first_second = earliest.clamp(end_second.saturating_sub(SHOWN_SECONDS), end_second);
        let series = histories.iter().flat_map(|history| {
            history.series.iter().map(|VerdictSeries { domain, rule, verdict, counts }| {
                let count_at =
                    |second: u64| counts.get(usize::try_from(second.checked_sub(history.first_second)?).ok()?);
                VerdictSeries {
                    domain: domain.clone(),
                    rule: rule.clone(),
                    verdict: verdict.clone(),
                    counts: (first_second..end_second).map(|second| count_at(second).copied().unwrap_or(0)).collect(),
                }
            })
        });
        Self { first_second, end_second, series: limit_series(add_equal_series(series)) }
    }
}

/// Drops the empty series, and applies [`MAX_SERIES_WITH_RULE`].
fn limit_series(series: impl IntoIterator<Item = VerdictSeries>) -> Vec<VerdictSeries> {
    let mut series: Vec<_> = series.into_iter().filter(|series| series.counts.iter().any(|&count| count > 0)).collect();
    series.sort_by_cached_key(|series| Reverse(series.counts.iter().copied().fold(0, u64::saturating_add)));
    for quiet in series.iter_mut().filter(|series| series.rule.is_some()).skip(MAX_SERIES_WITH_RULE) {
        quiet.rule = None;
    }
    add_equal_series(series)
}

/// Adds up the series that have the same names, and sorts the sums by name. All must cover the same seconds.
fn add_equal_series(series: impl IntoIterator<Item = VerdictSeries>) -> Vec<VerdictSeries> {
    let mut sums = BTreeMap::new();
    for VerdictSeries { domain, rule, verdict, counts } in series {
        let sum = sums.entry((domain, rule, verdict)).or_insert_with(|| vec![0_u64; counts.len()]);
        sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
    }
    sums.into_iter().map(|((domain, rule, verdict), counts)| VerdictSeries { domain, rule, verdict, counts }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the history of an instance that has made one refusal for each rule and second in `refusals`.
    fn history(refusals: &[(&str, u64)], started: u64, now: u64) -> RateHistory {
        let (mut worker, mut instance, mut counts) = (WorkerRates::default(), InstanceRates::default(), Vec::new());
        for &(rule, second) in refusals {
            worker.count(&RuleName::new("shop", Some(rule)), "reject", second);
        }
        worker.drain_into(&mut counts);
        instance.add(counts, now);
        instance.history(started, now)
    }

    #[test]
    fn the_sum_ends_with_the_last_second_that_all_have_completed() {
        let behind = history(&[("r", 1000), ("r", 1002), ("r", 1003)], 1000, 1003);
        let ahead = history(&[("r", 1002), ("r", 1002), ("r", 1003), ("late", 1004)], 1002, 1005);
        let sum = RateHistory::merge(&[&behind, &ahead]);
        assert_eq!((sum.first_second, sum.end_second, sum.series.len()), (1000, 1003, 1));
        assert_eq!(sum.series[0].counts, [1, 0, 3]);
    }

    #[test]
    fn two_minutes_are_shown_and_the_oldest_second_is_complete_too() {
        let refusals = [("old", 1879), ("r", 1880), ("r", 1999)];
        let sum = RateHistory::merge(&[&history(&refusals, 0, 2000), &history(&refusals, 0, 2005)]);
        let [VerdictSeries { counts, .. }] = &sum.series[..] else { panic!("{sum:?}") };
        assert_eq!((counts.len(), counts[0], counts[119]), (120, 2, 2));
    }

    #[test]
    fn thousands_of_rules_keep_their_total_and_the_busiest_keeps_its_name() {
        let names: Vec<_> = (0..5000).map(|index| format!("r{index}")).collect();
        let refusals: Vec<_> = names.iter().map(|name| (name.as_str(), 7)).chain([("r4321", 7)]).collect();
        let series = history(&refusals, 7, 8).series;
        assert_eq!(series.len(), MAX_SERIES_WITH_RULE + 1);
        assert_eq!(series.iter().map(|series| series.counts[0]).sum::<u64>(), 5001);
        assert!(series.iter().any(|series| series.rule.as_deref() == Some("r4321")));
    }
}
