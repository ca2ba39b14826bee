//! Generates random request histories that cover every algorithm and effect, bans, captcha passes and huge counts.

use std::{sync::Arc, time::Duration};

use proptest::{bool::weighted, collection::vec, option, prelude::*, sample::select};

use crate::{
    limit::{
        Algorithm, BanDurations, CountedQuantity, Kind, MAX_LIMIT_COUNT, Period, PlanId, RandomLimitNumbers, Time,
        WaitTime,
    },
    store::{Charge, ChargeBanLink, ChargeCaptchaPassLink, ChargeEffect, ChargePlan, ChargePlanMode, Key, KeyBuilder},
};

const COUNTERS_PER_HISTORY: usize = 4;
/// A `conversion` counter earns in millionths of a send. Thirds leave fractions in its log.
const THIRD_OF_A_SEND: u64 = 333_334;
const MAX_EARNED_THIRDS: u64 = 1 << 31;
const TEN_YEARS_IN_SECONDS: u64 = 3650 * Period::DAY_SECONDS;

/// A step is a group of requests that arrive at the same time.
#[derive(Clone, Debug)]
pub struct HistoryStep {
    /// The clock moves by this many millionths of the history's period before the step runs.
    pub clock_advance_period_millionths: i64,
    /// In these charge plans, a refund's time is a placeholder that says how many steps ago the charge was made.
    pub charge_plans: Vec<ChargePlan>,
    /// Is `true` if the previous step's requests renew their concurrency slots before reporting that they have ended.
    pub renews_tickets: bool,
}

#[derive(Clone, Debug)]
pub struct ChargeHistory {
    pub steps: Vec<HistoryStep>,
    /// Clock changes, bans, passes and delays are all scaled to this period, which is in seconds.
    pub period_seconds: u64,
    /// Is `true` if the clock never goes back and no limit is reloaded.
    pub has_steady_clock_and_limits: bool,
}

/// Holds the settings of one counter, which are fixed for a whole history.
#[derive(Clone, Debug)]
struct GeneratedLimit {
    /// Holds the algorithm before a policy reload and the algorithm after it.
    algorithm_before_and_after_reload: [Algorithm; 2],
    period_seconds: u64,
    /// Lists ban durations in tenths of the period, where 0 means permanent. With an empty list, the limit respects
    /// existing bans but starts none.
    ban_durations_in_period_tenths: Option<Vec<u32>>,
    has_captcha_pass: bool,
}

fn any_count() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![4 => 0..6_u64, 2 => 60..70_u64, 1 => 0..=MAX_LIMIT_COUNT, 1 => MAX_LIMIT_COUNT - 2..=MAX_LIMIT_COUNT]
}

fn any_algorithm(kind: Kind, period_seconds: u64) -> impl Strategy<Value = Algorithm> + Clone {
    (any_count(), any_count(), option::of(any_count())).prop_map(move |(amount, burst, extra)| {
        kind.random_algorithm(RandomLimitNumbers {
            amount,
            period: Duration::from_secs(period_seconds),
            burst,
            extra_parameter_seed: extra,
        })
    })
}

fn any_limit() -> impl Strategy<Value = GeneratedLimit> {
    let periods = select(vec![1, 7, 60, Period::DAY_SECONDS, 30 * Period::DAY_SECONDS, TEN_YEARS_IN_SECONDS]);
    let ban_tenths = option::weighted(0.4, vec(prop_oneof![12 => 1..12_u32, 1 => Just(0)], 0..4));
    (select(Kind::ALL), periods, ban_tenths, weighted(0.25)).prop_flat_map(
        |(kind, period_seconds, ban_tenths, has_pass)| {
            let algorithm = any_algorithm(kind, period_seconds);
            [algorithm.clone(), algorithm].prop_map(move |versions| GeneratedLimit {
                algorithm_before_and_after_reload: versions,
                period_seconds,
                ban_durations_in_period_tenths: ban_tenths.clone(),
                has_captcha_pass: has_pass,
            })
        },
    )
}

fn any_charge(index: usize, limit: GeneratedLimit, period: Duration, steady: bool) -> impl Strategy<Value = Charge> {
    let cost = match limit.algorithm_before_and_after_reload[0].kind().measure() {
        CountedQuantity::DistinctValues => prop_oneof![6 => 1..8_u64, 1 => Just((1 << 48) - 1)].boxed(),
        _ => prop_oneof![6 => Just(1), 3 => any_count()].boxed(),
    };
    let can_earn = matches!(limit.algorithm_before_and_after_reload[0].kind(), Kind::Conversion | Kind::Balance);
    let earning_weight = if can_earn { 8 } else { 1 };
    let effect = prop_oneof![
        earning_weight => Just(ChargeEffect::Earn),
        18 => Just(if limit.ban_durations_in_period_tenths.is_some() { ChargeEffect::Attempt } else { ChargeEffect::Charge }),
        3 => select(vec![ChargeEffect::Attempt, ChargeEffect::Add, ChargeEffect::Credit, ChargeEffect::Clear, ChargeEffect::ReceiptOnly]),
        2 => (0..3_u64).prop_map(|steps_back| ChargeEffect::AddAt(Time(steps_back))),
        1 => Just(ChargeEffect::TakeBack),
        6 => (0..3_u64).prop_map(|steps_back| ChargeEffect::Refund(Time(steps_back))),
    ];
    let flags = (weighted(0.5), weighted(0.2), weighted(0.3), weighted(0.15));
    (cost, effect, flags).prop_map(move |(cost, effect, (enforced, reloaded, receipt, solved))| {
        let duration = |&tenths: &u32| if tenths == 0 { WaitTime::Never } else { WaitTime::For(period * tenths / 10) };
        let ban = limit.ban_durations_in_period_tenths.as_ref().filter(|_| effect == ChargeEffect::Attempt).map(
            |ban_tenths| {
                let durations =
                    BanDurations { durations: ban_tenths.iter().map(duration).collect(), forget_strikes_after: period };
                ChargeBanLink {
                    ban_key_index: index % 2,
                    durations: (!ban_tenths.is_empty()).then(|| Arc::new(durations)),
                }
            },
        );
        let pass = limit
            .has_captcha_pass
            .then_some(ChargeCaptchaPassLink { pass_key_index: 2 + index, grant_for: solved.then_some(period / 2) });
        let algorithm = limit.algorithm_before_and_after_reload[usize::from(reloaded && !steady)].clone();
        let cost = if effect == ChargeEffect::Earn { (cost % MAX_EARNED_THIRDS) * THIRD_OF_A_SEND } else { cost };
        Charge {
            effect,
            enforced,
            needs_receipt: receipt,
            plan: PlanId(u32::from(reloaded) * u32::MAX),
            ban,
            captcha_pass: pass,
            ..Charge::new(numbered_key("counter", index), algorithm, cost)
        }
    })
}

fn any_plan(limits: &[GeneratedLimit], period: u64, steady: bool) -> impl Strategy<Value = ChargePlan> + use<> {
    let period = Duration::from_secs(period);
    let optional_charge =
        |(index, limit): (usize, &GeneratedLimit)| option::of(any_charge(index, limit.clone(), period, steady));
    let charges: Vec<_> = limits.iter().enumerate().map(optional_charge).collect();
    let mode = prop_oneof![8 => Just(ChargePlanMode::Decide), 1 => Just(ChargePlanMode::Refused), 1 => Just(ChargePlanMode::DryRun)];
    let max_delay = option::of((0..25_u32).prop_map(move |tenths| period * tenths / 10));
    let charge_plan = (charges, mode, max_delay).prop_map(|(charges, mode, max_delay)| {
        let charges: Vec<_> = charges.into_iter().flatten().collect();
        let has_flags = charges.iter().any(|charge| charge.ban.is_some() || charge.captcha_pass.is_some());
        let flags =
            (0..2 + COUNTERS_PER_HISTORY).filter(|_| has_flags).map(|index| numbered_key("mark", index)).collect();
        ChargePlan { charges, ban_and_pass_keys: flags, mode, max_delay, ..ChargePlan::default() }
    });
    charge_plan.prop_filter("the engine sends no empty plan", |charge_plan| !charge_plan.charges.is_empty())
}

pub fn any_history() -> impl Strategy<Value = ChargeHistory> {
    (vec(any_limit(), COUNTERS_PER_HISTORY), any::<bool>()).prop_flat_map(|(limits, steady)| {
        let period = limits[0].period_seconds.min(30 * Period::DAY_SECONDS);
        let min_advance: i64 = if steady { 0 } else { -300_000 };
        let pause = prop_oneof![Just(0), Just(1_000_000), 0..30_000_i64, min_advance..600_000];
        let step = (pause, vec(any_plan(&limits, period, steady), 1..8), weighted(0.3)).prop_map(
            |(pause, charge_plans, renews)| HistoryStep {
                clock_advance_period_millionths: pause,
                charge_plans,
                renews_tickets: renews,
            },
        );
        vec(step, 1..25).prop_map(move |steps| ChargeHistory {
            steps,
            period_seconds: period,
            has_steady_clock_and_limits: steady,
        })
    })
}

/// Generates long histories of ordinary charges, which fill logs and mostly take the script's fast path.
pub fn busy_history() -> impl Strategy<Value = ChargeHistory> {
    const PERIOD_SECONDS: u64 = 60;
    let limit = (select(Kind::ALL), select(vec![3, 12, 64, 65, 1000]), select(vec![0, 5, 1000])).prop_map(
        |(kind, amount, burst)| {
            let period = Duration::from_secs(PERIOD_SECONDS);
            kind.random_algorithm(RandomLimitNumbers { amount, period, burst, extra_parameter_seed: None })
                // A balance never refills, so a small one would refuse the rest of the history.
                .with_amount(if kind == Kind::Balance { 100 * amount } else { amount })
        },
    );
    vec(limit, COUNTERS_PER_HISTORY).prop_flat_map(|limits| {
        let charge = |(index, limit): (usize, &Algorithm)| {
            let cost = if limit.counts_distinct_values() {
                prop_oneof![1..12_u64, Just((1 << 48) - 1)].boxed()
            } else {
                prop_oneof![30 => Just(1), 1 => 100..300_u64].boxed()
            };
            let charge = Charge::new(numbered_key("counter", index), limit.clone(), 0);
            let earns = weighted(if limit.kind() == Kind::Conversion { 0.25 } else { 0.0 });
            let fields = (cost, weighted(0.2), weighted(0.2), earns);
            option::of(fields.prop_map(move |(cost, enforced, needs_receipt, earns)| Charge {
                cost: if earns { 20 * cost * THIRD_OF_A_SEND } else { cost },
                effect: if earns { ChargeEffect::Earn } else { ChargeEffect::Charge },
                enforced,
                needs_receipt,
                plan: PlanId(enforced.into()),
                ..charge.clone()
            }))
        };
        let charges: Vec<_> = limits.iter().enumerate().map(charge).collect();
        let charge_plan = charges
            .prop_map(|charges| ChargePlan {
                charges: charges.into_iter().flatten().collect(),
                ..ChargePlan::default()
            })
            .prop_filter("the engine sends no empty plan", |charge_plan| !charge_plan.charges.is_empty());
        let pause = prop_oneof![4 => Just(0), 40 => 0..30_000_i64, 1 => 0..1_200_000_i64];
        let step = (pause, vec(charge_plan, 1..4)).prop_map(|(pause, charge_plans)| HistoryStep {
            clock_advance_period_millionths: pause,
            charge_plans,
            renews_tickets: false,
        });
        vec(step, 120).prop_map(|steps| ChargeHistory {
            steps,
            period_seconds: PERIOD_SECONDS,
            has_steady_clock_and_limits: true,
        })
    })
}

fn numbered_key(kind: &str, index: usize) -> Key {
    let mut key = KeyBuilder::new("domain:rule:limit");
    key.push_value(kind, index.to_string().as_bytes());
    key.finish()
}
