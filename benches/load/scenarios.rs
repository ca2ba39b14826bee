//! Distance, very many keys, and more load than fits.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::Duration,
};

use crate::{
    generator::{Load, Source, frame, percentile},
    run::{Run, shown},
    support::{redis::Redis, relay::Relay},
    target::Target,
    workload::{Workload, request_for},
};

const UNTIL_DONE: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Scenario {
    Regions,
    Keys,
    Overload,
}

impl Scenario {
    pub fn run(self, redis_program: &str) {
        match self {
            Self::Regions => regions(redis_program),
            Self::Keys => keys(redis_program),
            Self::Overload => overload(redis_program),
        }
    }
}

/// One request for each number, with the entry that `entry` makes of it.
fn numbered(numbers: Range<u32>, entry: fn(u32) -> (&'static str, String)) -> Source {
    let next = AtomicU32::new(numbers.start);
    Arc::new(move || {
        let number = next.fetch_add(1, Ordering::Relaxed);
        numbers.contains(&number).then(|| frame(&request_for("bench", vec![entry(number)])))
    })
}

fn regions(redis_program: &str) {
    const LIMIT: usize = 100_000;
    let home = Redis::launch(redis_program, &[]);
    let relay = Relay::start(home.port, Duration::from_millis(80), b"");
    let regions = [(); 3].map(|()| Target::tidegate("A region", "scenarios", &relay.url(), Vec::new()));
    // Until they have connected.
    thread::sleep(Duration::from_secs(1));

    let load = |region: &Target| Load { connections: 2, in_flight: 500, pace: Some(2000), address: region.address };
    let source = || numbered(0..40_000, |_| ("route", "leased".into()));
    let mut calls = thread::scope(|scope| {
        let loads = regions.each_ref().map(load).map(|load| scope.spawn(move || load.run(&source(), UNTIL_DONE).calls));
        loads.map(|load| load.join().unwrap()).concat()
    });
    calls.sort_by_key(|call| call.due);
    println!(
        "Admitted {} of {} calls, against a limit of {LIMIT}.\n",
        calls.iter().filter(|call| call.passed).count(),
        calls.len()
    );
    println!("| Until this much is spent | p50 ms | p99 ms |\n|---|--:|--:|");
    for percent in [90, 95, 99] {
        let [p50, p99] = [50, 99].map(|rank| percentile(&calls[..LIMIT * percent / 100], rank).as_secs_f64() * 1e3);
        println!("| {percent}% | {p50:.2} | {p99:.2} |");
    }
}

fn keys(redis_program: &str) {
    println!(
        "| Server | Keys | Per second | Server µs | Redis µs | Redis bytes a key | Peak MB |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let redis = Redis::launch(redis_program, &[]);
    for target in [
        Target::tidegate("In memory", "scenarios", "memory", Vec::new()),
        Target::tidegate("On Redis", "scenarios", &redis.url(), vec![redis]),
    ] {
        let load = Load::closed(target.address);
        let passes = |entry| load.run(&numbered(0..5, entry), UNTIL_DONE).passed();
        let guarded = || [passes(|_| ("route", "budget".into())), passes(|_| ("route", "ban".into()))];
        assert_eq!(guarded(), [1, 1]);

        let empty = target.redis_figure("used_memory");
        for stretch in [0..100_000, 100_000..1_000_000, 1_000_000..10_000_000] {
            let keys = stretch.end;
            let run =
                Run::measure(&target, load, &numbered(stretch, |user| ("user", format!("user-{user}"))), UNTIL_DONE);
            // Until Redis has finished growing its tables.
            thread::sleep(Duration::from_secs(2));
            let bytes =
                target.redis_figure("used_memory").zip(empty).map(|(full, empty)| (full - empty) / f64::from(keys));
            let [server, redis, bytes, peak] =
                [run.server_cpu, run.redis_cpu, bytes, target.peak_megabytes()].map(shown);
            println!("| {} | {keys} | {:.0} | {server} | {redis} | {bytes} | {peak} |", target.name, run.per_second);
        }
        assert_eq!(guarded(), [0, 0], "the budget or the ban was forgotten");
        if let Some(failures) = target.store_failures() {
            println!("{} did not count everything in Redis: {failures}", target.name);
        }
    }
}

/// The SMS policy, since only then can the load on one machine outrun the service. Its budget
/// refuses what Redis has not counted.
fn overload(redis_program: &str) {
    const DURATION: Duration = Duration::from_secs(10);
    let (target, source) = (Target::tidegate_on_redis(Workload::Sms, redis_program), Workload::Sms.source());
    let closed = Load::closed(target.address);
    closed.run(&source, DURATION);
    println!("| Offered a second | Counted a second | p99 ms | Peak MB |\n|--:|--:|--:|--:|");
    let report = |load: Load| {
        let outcome = load.run(&source, DURATION);
        let per_second = |calls: usize| calls as f64 / outcome.elapsed.as_secs_f64();
        let (offered, counted) = (per_second(outcome.calls.len()), per_second(outcome.passed()));
        let p99 = percentile(&outcome.calls, 99).as_secs_f64() * 1e3;
        println!("| {offered:.0} | {counted:.0} | {p99:.0} | {} |", shown(target.peak_megabytes()));
        u32::try_from(outcome.passed() as u64 / DURATION.as_secs()).unwrap()
    };
    let capacity = report(closed);
    for _ in 0..2 {
        report(Load { in_flight: 2000, pace: Some(2 * capacity), ..closed });
    }
}
