//! Counts requests over time in bounded memory, and leaves a few that are far from the rest off the timeline.

use std::ops::Range;

use serde::Serialize;
use tidegate_engine::limit::Time;

const MAX_TIMELINE_SPANS: u64 = 240;
/// Counting keeps many more spans than the timeline has, so that stray dates leave it detailed enough.
const MAX_COUNTED_SPANS: usize = 4096;
/// At most one request in this many is left off each end of the timeline.
const REQUESTS_PER_STRAY: u64 = 10;
/// With fewer requests than this, none can be called a stray.
const MIN_REQUESTS_FOR_STRAYS: u64 = 4;
/// The timeline ends at a silence that is this many times as long as the timeline, and at least `MIN_GAP_SECONDS`.
const GAP_TO_LENGTH_RATIO: u64 = 3;
const MIN_GAP_SECONDS: u64 = 3600;

#[derive(Default, Serialize)]
pub struct TrafficTimeline {
    /// The timeline starts at this Unix time, in seconds.
    pub start: u64,
    pub span_seconds: u64,
    /// Each span holds its number of requests and its number of refused requests.
    pub spans: Vec<[u64; 2]>,
    /// These requests are dated long before the others, and are in no span.
    pub before: Option<RequestGroup>,
    /// These requests are dated long after the others, and are in no span.
    pub after: Option<RequestGroup>,
}

#[derive(Clone, Copy, Serialize)]
pub struct RequestGroup {
    /// The earliest request has this Unix time, in seconds.
    pub first: u64,
    pub requests: u64,
    pub refused: u64,
}

impl RequestGroup {
    fn join(self, later: Self) -> Self {
        Self { requests: self.requests + later.requests, refused: self.refused + later.refused, ..self }
    }
}

/// Keeps only the spans that have requests, so a silent year costs no detail.
#[derive(Default)]
pub struct TimelineBuilder {
    /// The spans have doubled in length this many times, from one second.
    doublings: u32,
    spans: Vec<RequestGroup>,
}

impl TimelineBuilder {
    /// Counts a request. The time must not be earlier than that of the previous one.
    pub fn count_request(&mut self, now: Time, is_refused: bool) {
        self.add(RequestGroup { first: now.unix_seconds(), requests: 1, refused: is_refused.into() });
        while self.spans.len() > MAX_COUNTED_SPANS {
            self.doublings += 1;
            for span in std::mem::take(&mut self.spans) {
                self.add(span);
            }
        }
    }

    pub fn finish(self) -> TrafficTimeline {
        let shown = self.spans_without_strays();
        let total = |spans: &[RequestGroup]| spans.iter().copied().reduce(RequestGroup::join);
        let (before, after) = (total(&self.spans[..shown.start]), total(&self.spans[shown.end..]));
        let shown = &self.spans[shown];
        let Some((start, end)) = shown.first().zip(shown.last()).map(|(first, last)| (first.first, last.first)) else {
            return TrafficTimeline::default();
        };
        let span_seconds = ((end - start) / MAX_TIMELINE_SPANS + 1).next_power_of_two().max(1 << self.doublings);
        let mut spans = Vec::new();
        for group in shown {
            let index = usize::try_from((group.first - start) / span_seconds).unwrap_or_default();
            spans.resize(index + 1, [0; 2]);
            spans[index] = [spans[index][0] + group.requests, spans[index][1] + group.refused];
        }
        TrafficTimeline { start, span_seconds, spans, before, after }
    }

    fn add(&mut self, group: RequestGroup) {
        let origin = self.spans.first().map_or(group.first, |span| span.first);
        let span_number = |group: &RequestGroup| group.first.saturating_sub(origin) >> self.doublings;
        match self.spans.last_mut() {
            Some(last) if span_number(last) >= span_number(&group) => *last = last.join(group),
            _ => self.spans.push(group),
        }
    }

    /// Starts with the spans that hold the bulk of the requests, and adds their neighbours up to a long silence.
    fn spans_without_strays(&self) -> Range<usize> {
        let requests: u64 = self.spans.iter().map(|span| span.requests).sum();
        if requests < MIN_REQUESTS_FOR_STRAYS {
            return 0..self.spans.len();
        }
        let max_strays = (requests / REQUESTS_PER_STRAY).max(1);
        let mut first = count_spans_within(self.spans.iter(), max_strays);
        let mut last = self.spans.len() - 1 - count_spans_within(self.spans.iter().rev(), max_strays);
        let seconds_between = |earlier: usize, later: usize| self.spans[later].first - self.spans[earlier].first;
        loop {
            let gap = (GAP_TO_LENGTH_RATIO * seconds_between(first, last)).max(MIN_GAP_SECONDS);
            if first > 0 && seconds_between(first - 1, first) < gap {
                first -= 1;
            } else if last + 1 < self.spans.len() && seconds_between(last, last + 1) < gap {
                last += 1;
            } else {
                return first..last + 1;
            }
        }
    }
}

/// Returns how many of the first spans hold at most `max_requests` together.
fn count_spans_within<'s>(spans: impl Iterator<Item = &'s RequestGroup>, max_requests: u64) -> usize {
    let remainders = spans.scan(max_requests, |room, span| {
        *room = room.checked_sub(span.requests)?;
        Some(*room)
    });
    remainders.count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400;

    /// Returns the timeline's start, span length and span count, and the requests before, on and after it.
    fn timeline_of(seconds: impl IntoIterator<Item = u64>) -> (u64, u64, usize, [u64; 3]) {
        let mut builder = TimelineBuilder::default();
        seconds.into_iter().for_each(|second| builder.count_request(Time(second * 1_000_000), false));
        assert!(builder.spans.len() <= MAX_COUNTED_SPANS);
        let TrafficTimeline { start, span_seconds, spans, before, after } = builder.finish();
        let [before, after] = [before, after].map(|group| group.map_or(0, |group| group.requests));
        (start, span_seconds, spans.len(), [before, spans.iter().map(|span| span[0]).sum(), after])
    }

    #[test]
    fn ordinary_logs_are_shown_whole() {
        assert_eq!(timeline_of([]), (0, 0, 0, [0, 0, 0]));
        assert_eq!(timeline_of([7]), (7, 1, 1, [0, 1, 0]));
        assert_eq!(timeline_of(0..240), (0, 1, 240, [0, 240, 0]));
        assert_eq!(timeline_of(0..241), (0, 2, 121, [0, 241, 0]));
        assert_eq!(timeline_of(0..DAY), (0, 512, 169, [0, DAY, 0]));
        assert_eq!(timeline_of([0, DAY, 2 * DAY]).3, [0, 3, 0]);
        assert_eq!(timeline_of((0..30).map(|day| day * DAY)).3, [0, 30, 0]);
        assert_eq!(timeline_of((0..100).chain(365 * DAY..365 * DAY + 50)).3, [0, 150, 0]);
    }

    #[test]
    fn strays_at_both_ends_cost_no_detail() {
        let year = 365 * DAY;
        let seconds = [0].into_iter().chain(year..year + DAY).chain([2 * year, 3 * year]);
        assert_eq!(timeline_of(seconds), (year, 512, 169, [1, DAY, 2]));
    }
}
