//! Loads a rate-limit service, and a tonic server that answers a constant, and compares them.
//!
//!     cargo bench --bench load                  Tidegate on memory and on Redis
//!     cargo bench --bench load -- --scenario regions
//!     cargo bench --bench load -- --target 127.0.0.1:8081 --redis redis://127.0.0.1:6379

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark stops at any failure")]
#![allow(clippy::cast_precision_loss, reason = "counts are far below 2^52")]

mod constant;
mod generator;
mod run;
mod scenarios;
#[path = "../../tests/support/mod.rs"]
mod support;
mod target;
mod workload;

use std::{net::SocketAddr, time::Duration};

use clap::Parser;

use self::{
    generator::Load,
    run::{Run, shown},
    scenarios::Scenario,
    target::Target,
    workload::Workload,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WARM_UP: Duration = Duration::from_secs(1);

#[derive(Parser)]
struct Options {
    /// A running rate-limit service, configured like benches/load/policies. Without it, Tidegate is started
    #[arg(long, value_name = "ADDR")]
    target: Option<SocketAddr>,
    /// The target's Redis, to measure its CPU
    #[arg(long, value_name = "URL", requires = "target")]
    redis: Option<String>,
    /// In place of the workloads
    #[arg(long, conflicts_with = "target")]
    scenario: Option<Scenario>,
    /// Also on a Redis Cluster of three shards
    #[arg(long, conflicts_with = "target")]
    cluster: bool,
    /// The Redis to start
    #[arg(long, value_name = "PROGRAM", default_value = "redis-server")]
    redis_program: String,
    /// Only these workloads
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    #[arg(long, default_value_t = 5)]
    seconds: u64,
    /// Targets take turns this often, and each one's median run is reported
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    #[arg(long, default_value_t = 4)]
    connections: usize,
    /// On each connection
    #[arg(long, default_value_t = 32)]
    in_flight: usize,
    /// Be the constant server
    #[arg(long, hide = true)]
    serve_constant: Option<u16>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    if let Some(port) = options.serve_constant {
        return constant::serve(port);
    }
    if let Some(scenario) = options.scenario {
        return scenario.run(&options.redis_program);
    }
    let workloads = if options.workload.is_empty() { Workload::ALL } else { &options.workload };
    for &workload in workloads {
        let mut targets = vec![Target::constant()];
        match options.target {
            Some(address) => targets.push(Target::running(address, options.redis.as_deref())),
            None => targets.extend([
                Target::tidegate_on_memory(workload),
                Target::tidegate_on_redis(workload, &options.redis_program),
            ]),
        }
        targets.extend(options.cluster.then(|| Target::tidegate_on_cluster(workload, &options.redis_program)));
        let mut runs: Vec<Vec<Run>> = targets.iter().map(|_| Vec::new()).collect();
        for _ in 0..options.rounds.max(1) {
            for (target, runs) in targets.iter().zip(&mut runs) {
                runs.push(measure(target, workload, &options));
            }
        }
        print_table(workload, &targets, &runs.into_iter().map(median).collect::<Vec<_>>());
    }
}

fn measure(target: &Target, workload: Workload, options: &Options) -> Run {
    let load = Load { connections: options.connections, in_flight: options.in_flight, ..Load::closed(target.address) };
    let source = workload.source();
    load.run(&source, WARM_UP);
    Run::measure(target, load, &source, Duration::from_secs(options.seconds))
}

fn median(mut runs: Vec<Run>) -> Run {
    runs.sort_by(|one, other| one.per_second.total_cmp(&other.per_second));
    runs.swap_remove(runs.len() / 2)
}

fn print_table(workload: Workload, targets: &[Target], runs: &[Run]) {
    println!("\n{}\n", workload.title());
    println!("| Server             | Per second | Share | p50 ms | p99 ms | Server µs | Redis µs | Peak MB |");
    println!("|--------------------|-----------:|------:|-------:|-------:|----------:|---------:|--------:|");
    for (target, run) in targets.iter().zip(runs) {
        println!(
            "| {:18} | {:10.0} | {:4.0}% | {:6.2} | {:6.2} | {:>9} | {:>8} | {:>7} |",
            target.name,
            run.per_second,
            100.0 * run.per_second / runs[0].per_second,
            run.p50.as_secs_f64() * 1e3,
            run.p99.as_secs_f64() * 1e3,
            shown(run.server_cpu),
            shown(run.redis_cpu),
            shown(target.peak_megabytes()),
        );
    }
    for (target, run) in targets.iter().zip(runs) {
        if run.refused > 0 {
            println!("{} refused {} calls; raise its limits for a fair figure.", target.name, run.refused);
        }
        if let Some(failures) = target.store_failures() {
            println!("{} did not count everything in Redis: {failures}", target.name);
        }
    }
}
