//! Checks each algorithm against a slow, obviously correct model of its definition.

use std::time::Duration;

use proptest::{collection::vec, prelude::*, sample::Index};
use tidegate_testkit::seeded_proptest_config;

use super::{
    Algorithm, ConcurrencyLimit, ConversionLimit, Counter, RateLimit, RawCounterState, SlidingWindowLimit, Time,
    WaitTime,
};

const SECOND_MICROS: u64 = 1_000_000;
const LIMIT_PERIOD: Duration = Duration::from_secs(1);

/// Charges `cost` and returns true if it fits. Otherwise asserts that the advertised wait is exactly long enough.
fn try_charge(algorithm: &Algorithm, state: &mut RawCounterState, now: u64, cost: u64) -> bool {
    let open = |at| Counter::from_state(algorithm, state, at).unwrap();
    let mut counter = open(Time(now));
    if !counter.fits(cost) {
        if let WaitTime::For(wait) = counter.time_until_fits(cost) {
            let due = Time(now) + wait;
            assert!(open(due).fits(cost) && !open(Time(due.0 - 1)).fits(cost));
        }
        return false;
    }
    counter.charge(cost);
    *state = counter.changed_state().unwrap().state;
    true
}

/// Generates requests as pairs of the microseconds since the previous request and the cost.
fn any_request_arrivals() -> impl Strategy<Value = Vec<(u64, u64)>> {
    vec((prop_oneof![Just(0), 0..SECOND_MICROS / 100, 0..SECOND_MICROS / 4], 1..4_u64), 1..400)
}

proptest! {
    #![proptest_config(seeded_proptest_config(200))]

    #[test]
    fn sliding_never_exceeds_its_limit_and_is_at_most_a_64th_late(limit in 0..200_u64, arrivals in any_request_arrivals()) {
        let algorithm = Algorithm::Sliding(SlidingWindowLimit { amount: limit, period: LIMIT_PERIOD });
        let lateness = if limit <= 64 { 0 } else { SECOND_MICROS / 64 };
        let (mut state, mut now, mut admitted) = (RawCounterState::new(), SECOND_MICROS, Vec::new());
        for (gap, cost) in arrivals {
            now += gap;
            let cost_within = |span| admitted.iter().filter(|&&(at, _)| at + span > now).map(|&(_, cost)| cost).sum::<u64>();
            if try_charge(&algorithm, &mut state, now, cost) {
                prop_assert!(cost_within(SECOND_MICROS) + cost <= limit);
                admitted.push((now, cost));
            } else {
                prop_assert!(cost_within(SECOND_MICROS + lateness) + cost > limit);
            }
            prop_assert!(state.len() <= 2 * 66);
        }
    }

    #[test]
    fn rate_is_the_exact_leaky_bucket(limit in 1..50_u64, burst in 0..20_u64, undelayed in 0..20_u64, arrivals in any_request_arrivals()) {
        let algorithm = Algorithm::Rate(RateLimit { delay_beyond: Some(undelayed), ..RateLimit::new(limit, LIMIT_PERIOD, burst) });
        // The model's level is in millionths of a request, so `limit` of them drain in each microsecond.
        let (mut state, mut now, mut level) = (RawCounterState::new(), SECOND_MICROS, 0_u64);
        for (gap, cost) in arrivals {
            now += gap;
            level = level.saturating_sub(gap * limit);
            let fits = level + cost * SECOND_MICROS <= (burst + 1) * SECOND_MICROS;
            let delay = (level + cost * SECOND_MICROS).saturating_sub((undelayed + 1) * SECOND_MICROS).div_ceil(limit);
            let counter = Counter::from_state(&algorithm, &state, Time(now)).unwrap();
            prop_assert!(!fits || counter.delay_for_cost(cost) == Duration::from_micros(delay));
            prop_assert_eq!(try_charge(&algorithm, &mut state, now, cost), fits);
            level += u64::from(fits) * cost * SECOND_MICROS;
        }
    }

    #[test]
    fn concurrent_counts_the_requests_in_flight(limit in 1..150_u64, arrivals in any_request_arrivals(), ends in vec(any::<Index>(), 400)) {
        let algorithm = Algorithm::Concurrent(ConcurrencyLimit { amount: limit, burst: 0, delay_per_batch_ahead: Duration::ZERO, slot_expires_after: LIMIT_PERIOD });
        let (mut state, mut now, mut in_flight) = (RawCounterState::new(), SECOND_MICROS, Vec::new());
        for ((gap, cost), end) in arrivals.into_iter().zip(ends) {
            now += gap / 8;
            if try_charge(&algorithm, &mut state, now, cost) {
                in_flight.push((now, cost));
            }
            let mut counter = Counter::from_state(&algorithm, &state, Time(now)).unwrap();
            if cost == 1 && !in_flight.is_empty() {
                let (taken, cost) = in_flight.swap_remove(end.index(in_flight.len()));
                counter.refund(cost, Time(taken));
                // A slot that is released after it expired may stay counted until its whole log entry expires.
                in_flight.extend((taken + SECOND_MICROS <= now).then_some((taken, cost)));
            }
            let cost_within = |span| in_flight.iter().filter(|&&(at, _)| at + span > now).map(|&(_, cost)| cost).sum::<u64>();
            prop_assert!((cost_within(SECOND_MICROS)..=cost_within(SECOND_MICROS + SECOND_MICROS / 64)).contains(&counter.used()));
            state = counter.changed_state().map_or(state, |stored| stored.state);
            prop_assert!(state.len() <= 2 * 66);
        }
    }

    #[test]
    fn conversion_admits_its_free_sends_and_what_verifications_earn(after in 1..30_u64, percent in 1..=100_u8, arrivals in any_request_arrivals()) {
        let limit = ConversionLimit { percent, after, period: LIMIT_PERIOD };
        let (algorithm, longest_span) = (Algorithm::Conversion(limit), SECOND_MICROS + SECOND_MICROS / 64);
        let (mut state, mut now, mut sent, mut verified) = (RawCounterState::new(), SECOND_MICROS, Vec::new(), Vec::new());
        for (gap, step) in arrivals {
            now += gap;
            let count_within = |times: &[u64], span| times.iter().filter(|&&at| at + span > now).count() as u64;
            if step == 1 && verified.len() < sent.len() {
                let mut counter = Counter::from_state(&algorithm, &state, Time(now)).unwrap();
                counter.earn(limit.earned_by_verification(true));
                state = counter.changed_state().unwrap().state;
                verified.push(now);
            } else if try_charge(&algorithm, &mut state, now, 1) {
                sent.push(now);
                // Room lasts one period, so a span's sends may spend what the span before it earned.
                let earned = count_within(&verified, SECOND_MICROS + longest_span) * 100 / u64::from(percent);
                prop_assert!(count_within(&sent, SECOND_MICROS) <= after + earned);
                prop_assert!(sent.len() as u64 <= after * (now / SECOND_MICROS) + verified.len() as u64 * 100 / u64::from(percent));
            } else {
                prop_assert!(count_within(&sent, longest_span) >= after);
            }
            prop_assert!(state.len() <= 2 * 66 + 1);
        }
    }

    #[test]
    fn conversion_within_one_period_is_the_plain_sum(after in 1..30_u64, percent in 1..=100_u8, steps in vec(0..5_u8, 1..400)) {
        let limit = ConversionLimit { percent, after, period: Duration::from_hours(1) };
        let (mut state, mut sent_at, mut verified) = (RawCounterState::new(), Vec::new(), 0);
        for (second, step) in (1..).zip(steps) {
            let mut counter = Counter::from_state(&limit.into(), &state, Time(second * SECOND_MICROS)).unwrap();
            match step {
                0 if verified < sent_at.len() => {
                    counter.earn(limit.earned_by_verification(true));
                    verified += 1;
                }
                1 if verified < sent_at.len() => counter.refund(1, sent_at.remove(verified)),
                _ if counter.fits(1) => {
                    counter.charge(1);
                    sent_at.push(counter.now());
                }
                _ => {}
            }
            prop_assert_eq!(counter.remaining(), after + (verified * 100 / usize::from(percent)) as u64 - sent_at.len() as u64);
            state = counter.snapshot().state;
        }
    }

    #[test]
    fn counted_attempts_keep_a_sliding_log_short(limit in 0..100_u64, gaps in vec(0..2_000_u64, 500)) {
        let algorithm = Algorithm::Sliding(SlidingWindowLimit { amount: limit, period: LIMIT_PERIOD });
        let (mut state, mut now) = (RawCounterState::new(), Time(SECOND_MICROS));
        for gap in gaps {
            now.0 += gap;
            let mut counter = Counter::from_state(&algorithm, &state, now).unwrap();
            counter.charge(1);
            state = counter.changed_state().unwrap().state;
            prop_assert!(state.len() <= 2 * 66);
        }
    }
}
