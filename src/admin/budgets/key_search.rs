//! Searches the stores for the highest spenders of the budgets that have a key. This finds the keys that no running
//! instance has charged, as after a restart. The search runs in the background, and only while somebody asks.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tidegate_engine::{
    engine::{BudgetCounter, Engine},
    store::{CounterPlacement, Key, ScanCursor, StoreError, StoreStack},
};
use tokio::{sync::watch, task::JoinHandle, time::sleep};

use crate::admin::fleet::WATCH_DURATION;

const KEYS_KEPT_PER_BUDGET: usize = 20;
/// A question waits this long for a new search, which is enough for a small store.
const NEW_SEARCH_WAIT: Duration = Duration::from_millis(500);
/// After working for at least [`WORK_BETWEEN_PAUSES`], the search pauses for this many times as long.
const PAUSE_FACTOR: u32 = 19;
const WORK_BETWEEN_PAUSES: Duration = Duration::from_millis(20);
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Maps a budget's counter prefix to its highest spends and their keys.
type HighestKeys = HashMap<String, Vec<(u64, Key)>>;

#[derive(Default)]
struct SearchProgress {
    current_pass: HighestKeys,
    /// This is `None` until the first pass has ended.
    last_pass: Option<HighestKeys>,
}

struct RunningSearch {
    counter_prefixes: HashSet<String>,
    questions: watch::Sender<()>,
    progress: watch::Receiver<SearchProgress>,
    task: JoinHandle<()>,
}

pub struct FoundKeys {
    pub keys: Vec<Key>,
    pub is_complete: bool,
}

#[derive(Default)]
pub struct BudgetKeySearch(Mutex<Option<RunningSearch>>);

impl BudgetKeySearch {
    /// Returns the keys found so far, and keeps the search running.
    pub async fn find(&self, engine: &Engine, stores: &Arc<StoreStack>) -> FoundKeys {
        let domains = engine.domains.all();
        let budgets = domains.iter().flat_map(|domain| engine.budget_counters(domain)).filter(has_key);
        let counter_prefixes: HashSet<_> = budgets.map(|budget| budget.key.name().to_owned()).collect();
        if counter_prefixes.is_empty() {
            return FoundKeys { keys: Vec::new(), is_complete: true };
        }
        let (mut progress, wait) = self.keep_running(counter_prefixes, engine, stores);
        tokio::time::timeout(wait, progress.wait_for(|progress| progress.last_pass.is_some())).await.ok();
        let SearchProgress { current_pass, last_pass } = &*progress.borrow();
        let found = last_pass.iter().chain([current_pass]).flat_map(HighestKeys::values).flatten();
        FoundKeys { keys: found.map(|(_, key)| key.clone()).collect(), is_complete: last_pass.is_some() }
    }

    /// Starts a search unless one is running for the same budgets. Returns its progress, and how long to wait for it.
    fn keep_running(
        &self,
        counter_prefixes: HashSet<String>,
        engine: &Engine,
        stores: &Arc<StoreStack>,
    ) -> (watch::Receiver<SearchProgress>, Duration) {
        let mut running = self.0.lock();
        match &*running {
            Some(search) if search.counter_prefixes == counter_prefixes && !search.task.is_finished() => {
                search.questions.send_replace(());
                return (search.progress.clone(), Duration::ZERO);
            }
            Some(search) => search.task.abort(),
            None => {}
        }
        let ((questions, asked), (sender, progress)) = (watch::channel(()), watch::channel(SearchProgress::default()));
        let searcher = Searcher { engine: engine.clone(), stores: stores.clone(), progress: sender };
        let task = tokio::spawn(searcher.run_while_asked(asked));
        *running = Some(RunningSearch { counter_prefixes, questions, progress: progress.clone(), task });
        (progress, NEW_SEARCH_WAIT)
    }
}

struct Searcher {
    engine: Engine,
    stores: Arc<StoreStack>,
    progress: watch::Sender<SearchProgress>,
}

impl Searcher {
    async fn run_while_asked(self, mut asked: watch::Receiver<()>) {
        let unasked = async { while let Ok(Ok(())) = tokio::time::timeout(WATCH_DURATION, asked.changed()).await {} };
        tokio::select! {
            () = unasked => {}
            () = self.run() => {}
        }
    }

    async fn run(&self) {
        loop {
            let domains = self.engine.domains.all();
            let budgets = domains.iter().flat_map(|domain| self.engine.budget_counters(domain)).filter(has_key);
            let (regional, home): (Vec<_>, Vec<_>) = budgets.partition(|budget| {
                self.stores.has_region_backend() && budget.status.limit.counter_placement == CounterPlacement::Region
            });
            for (backend, budgets) in [home, regional].iter().enumerate() {
                self.search_backend(backend, budgets).await;
            }
            self.progress.send_modify(|progress| progress.last_pass = Some(std::mem::take(&mut progress.current_pass)));
            sleep(PAUSE_BETWEEN_PASSES).await;
        }
    }

    /// One scan serves all budgets, because a scan visits every key whatever it looks for.
    async fn search_backend(&self, backend: usize, budgets: &[BudgetCounter<'_>]) {
        let budgets: HashMap<_, _> = budgets.iter().map(|budget| (budget.key.name(), budget)).collect();
        let Some(prefix) = budgets.keys().copied().reduce(common_prefix) else { return };
        let (mut cursor, mut working_since) = ((0, 0), Instant::now());
        loop {
            match self.search_page(backend, prefix, cursor, &budgets).await {
                Ok(None) => return,
                Ok(Some(next)) => {
                    cursor = next;
                    if working_since.elapsed() < WORK_BETWEEN_PAUSES {
                        tokio::task::yield_now().await;
                        continue;
                    }
                    sleep(working_since.elapsed() * PAUSE_FACTOR).await;
                }
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
            working_since = Instant::now();
        }
    }

    async fn search_page(
        &self,
        backend: usize,
        prefix: &str,
        cursor: ScanCursor,
        budgets: &HashMap<&str, &BudgetCounter<'_>>,
    ) -> Result<Option<ScanCursor>, StoreError> {
        let store = self.stores.backends().swap_remove(backend);
        let page = store.find_keys(prefix, cursor).await?;
        // A page may have one counter twice, in two windows.
        let keys: HashSet<_> = page.keys.into_iter().map(|(key, _)| key).filter(Key::is_counter).collect();
        let counters: Vec<_> =
            keys.into_iter().filter_map(|key| Some(budgets.get(key.limit_name())?.for_key(key))).collect();
        let spends =
            self.stores.peek_counts(backend, counters.iter().map(BudgetCounter::read_charge).collect()).await?;
        self.progress.send_modify(|progress| {
            for (spent, BudgetCounter { key, .. }) in spends.into_iter().zip(counters) {
                let highest = progress.current_pass.entry(key.limit_name().into()).or_default();
                highest.push((spent, key));
                highest.sort_by_key(|&(spent, _)| Reverse(spent));
                highest.truncate(KEYS_KEPT_PER_BUDGET);
            }
        });
        Ok(page.next_cursor)
    }
}

fn has_key(budget: &BudgetCounter<'_>) -> bool {
    !budget.status.rule.key.is_empty()
}

fn common_prefix<'t>(one: &'t str, other: &'t str) -> &'t str {
    let length = one.bytes().zip(other.bytes()).take_while(|(one, other)| one == other).count();
    &one[..one.floor_char_boundary(length)]
}
