//! One stretch of load, measured.

use std::time::Duration;

use procfs::CurrentSI;

use crate::{
    generator::{Load, Source, percentile},
    target::Target,
};

const WARM_UP: Duration = Duration::from_secs(1);

pub struct Run {
    pub per_second: f64,
    /// Milliseconds.
    pub p50: f64,
    pub p99: f64,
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

/// A line of a table.
pub struct Entrant<'t> {
    pub name: String,
    pub target: &'t Target,
    pub load: Load,
    pub source: Source,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Schedule {
    /// Of each run
    #[arg(long, default_value_t = 3)]
    seconds: u64,

    /// Servers take turns this often, and each one's median run is reported
    #[arg(long, default_value_t = 5)]
    rounds: usize,
}

impl Schedule {
    /// Prints a table. Shares are of the first entrant's rate, or of a faster constant server's.
    pub fn compare(self, title: &str, entrants: &[Entrant<'_>]) -> Vec<Run> {
        let mut runs: Vec<Vec<Run>> = entrants.iter().map(|_| Vec::new()).collect();
        let before = cpu_ticks();
        for _ in 0..self.rounds.max(1) {
            for (Entrant { target, load, source, .. }, runs) in entrants.iter().zip(&mut runs) {
                load.run(source, WARM_UP);
                runs.push(Run::measure(target, *load, source, Duration::from_secs(self.seconds)));
            }
        }
        let medians: Vec<_> =
            runs.into_iter().zip(entrants).map(|(runs, entrant)| median(runs, entrant.load)).collect();

        let yardsticks = entrants.iter().zip(&medians).filter(|(entrant, _)| entrant.name.starts_with("Constant"));
        let whole = yardsticks.map(|(_, run)| run.per_second).fold(medians[0].per_second, f64::max);
        println!("\n| {title} | Per second | Share | p50 ms | p99 ms | Server µs | Redis µs | Peak MB |");
        println!("|---|--:|--:|--:|--:|--:|--:|--:|");
        for (Entrant { name, target, .. }, Run { per_second, p50, p99, server_cpu, redis_cpu, .. }) in
            entrants.iter().zip(&medians)
        {
            let share = 100.0 * per_second / whole;
            let costs = [*server_cpu, *redis_cpu, target.peak_megabytes()].map(shown).join(" | ");
            println!("| {name} | {per_second:.0} | {share:.0}% | {p50:.2} | {p99:.2} | {costs} |");
        }
        for (Entrant { name, target, .. }, run) in entrants.iter().zip(&medians) {
            if run.refused > 0 {
                println!("{name} refused {} calls; raise its limits for a fair figure.", run.refused);
            }
            target.report_store_failures();
        }
        let after = cpu_ticks();
        let stolen = 100.0 * (after.stolen - before.stolen) as f64 / (after.all - before.all) as f64;
        println!("The host withheld {stolen:.1}% of the cores' time.");
        medians
    }
}

struct Ticks {
    all: u64,
    /// A virtual core was ready to run, and its host ran something else.
    stolen: u64,
}

fn cpu_ticks() -> Ticks {
    let time = procfs::KernelStats::current().unwrap().total;
    let (stolen, waiting) = (time.steal.unwrap_or(0), [time.iowait, time.irq, time.softirq].into_iter().flatten());
    Ticks { all: time.user + time.nice + time.system + time.idle + waiting.sum::<u64>() + stolen, stolen }
}

/// By rate or, where that is set, by latency.
fn median(mut runs: Vec<Run>, load: Load) -> Run {
    let rank = |run: &Run| if load.pace.is_some() { run.p99 } else { run.per_second };
    runs.sort_by(|one, other| rank(one).total_cmp(&rank(other)));
    runs.swap_remove(runs.len() / 2)
}

pub fn shown(figure: Option<f64>) -> String {
    figure.map_or_else(|| "-".into(), |figure| format!("{figure:.1}"))
}
