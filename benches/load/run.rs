//! One stretch of load, measured.

use std::time::Duration;

use crate::{
    generator::{Load, Source, percentile},
    target::Target,
};

pub struct Run {
    pub per_second: f64,
    pub p50: Duration,
    pub p99: Duration,
    /// Microseconds for each decision.
    pub server_cpu: Option<f64>,
    pub redis_cpu: Option<f64>,
    pub refused: usize,
}

impl Run {
    pub fn measure(target: &Target, load: Load, source: &Source, longest: Duration) -> Self {
        let before = [target.server_cpu(), target.redis_cpu()];
        let outcome = load.run(source, longest);
        let after = [target.server_cpu(), target.redis_cpu()];

        let decisions = outcome.calls.len();
        let per_decision = |index: usize| Some((after[index]? - before[index]?) * 1e6 / decisions as f64);
        Self {
            per_second: decisions as f64 / outcome.elapsed.as_secs_f64(),
            p50: percentile(&outcome.calls, 50),
            p99: percentile(&outcome.calls, 99),
            server_cpu: per_decision(0),
            redis_cpu: per_decision(1),
            refused: decisions - outcome.passed(),
        }
    }
}

pub fn shown(figure: Option<f64>) -> String {
    figure.map_or_else(|| "-".into(), |figure| format!("{figure:.1}"))
}
