//! Lists the benchmark scenarios, each of which needs its own setup.

mod conditions;
mod frontends;
mod many_rules_and_keys;
mod otp_sending;
mod overload;
mod plans;
mod regions;
mod workers;

use tidegate_testkit::redis::RedisServer;

use crate::measurement::BenchmarkSchedule;

const SCENARIO_POLICY_YAML: &str = include_str!("../policies/scenarios.yaml");

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BenchmarkScenario {
    #[value(name = "doors")]
    Frontends,
    Proxies,
    Rules,
    Conditions,
    Keys,
    Plans,
    Flood,
    Overload,
    Late,
    Workers,
    Regions,
    Codes,
    Guarded,
    Rush,
}

impl BenchmarkScenario {
    pub fn run(self, redis: &RedisServer, schedule: BenchmarkSchedule) {
        match self {
            Self::Frontends => frontends::bench_without_proxy(redis, schedule),
            Self::Proxies => frontends::bench_through_proxies(redis, schedule),
            Self::Rules => many_rules_and_keys::bench_many_rules(redis, schedule),
            Self::Conditions => conditions::bench_conditions(redis, schedule),
            Self::Keys => many_rules_and_keys::bench_many_keys(redis),
            Self::Plans => plans::bench_plans(schedule),
            Self::Flood => overload::bench_single_client_flood(redis),
            Self::Overload => overload::bench_overload(redis, schedule),
            Self::Late => overload::bench_over_admission_when_late(redis),
            Self::Workers => workers::bench_worker_counts(redis, schedule),
            Self::Regions => regions::bench_leased_limit(redis),
            Self::Codes => otp_sending::bench_otp_send_throughput(redis),
            Self::Guarded => otp_sending::bench_conversion_and_record(redis),
            Self::Rush => otp_sending::bench_slow_sms_provider(redis),
        }
    }
}
