//! Counts the refusals of the most refused clients, and ranks those clients.

use std::{cmp::Reverse, collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use serde::{Deserialize, Serialize};
use tidegate_engine::engine::ClientName;

use super::{RuleName, client_table::ClientTable, second_counts::SecondCounts};

const MAX_CLIENTS_PER_WORKER: usize = 1024;
const RECENT_SECONDS: u64 = 10;
const KEPT_SECONDS: u64 = 300;

type RuleAndClient = Arc<(Arc<RuleName>, ClientName)>;

#[derive(Default)]
pub(super) struct WorkerRefusals(ClientTable<(RuleAndClient, SecondCounts)>);

impl WorkerRefusals {
    pub fn count(&mut self, rule: &Arc<RuleName>, client: u64, now: u64, name: impl FnOnce() -> ClientName) {
        let kept = seconds_up_to(now, KEPT_SECONDS);
        let (_, counts) = self.0.touch(
            rule.id ^ client,
            now,
            MAX_CLIENTS_PER_WORKER,
            |(_, counts)| counts.sum(kept.clone()),
            || (Arc::new((rule.clone(), name())), SecondCounts::default()),
        );
        counts.retain(&kept);
        counts.add(now, 1);
    }

    /// The names are copied only as the iterator is read, so the worker need not stay locked for that.
    pub fn snapshot(&self, now: u64) -> impl Iterator<Item = ClientRefusals> + use<> {
        let clients = self.0.values().filter(|(names, _)| !names.1.key.is_empty()).filter_map(|(names, counts)| {
            let (last_second, _) = counts.within(seconds_up_to(now, KEPT_SECONDS)).next_back()?;
            let sums = [RECENT_SECONDS, KEPT_SECONDS].map(|length| counts.sum(seconds_up_to(now, length)));
            Some((names.clone(), sums, last_second))
        });
        clients.collect::<Vec<_>>().into_iter().map(|(names, [last_10s, last_5m], last_second)| {
            let (rule, ClientName { label, key }) = (&names.0, names.1.clone());
            let (domain, is_in_tree, rule) = (rule.domain.clone(), rule.is_in_tree, rule.rule.clone());
            ClientRefusals { domain, rule, is_in_tree, label, key, last_10s, last_5m, last_second }
        })
    }
}

fn seconds_up_to(last: u64, length: u64) -> RangeInclusive<u64> {
    last.saturating_sub(length - 1)..=last
}

/// Counts one rule's refusals of one client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientRefusals {
    pub domain: String,
    pub rule: Option<String>,
    /// The rule is a descriptor tree's limit.
    #[serde(default)]
    pub is_in_tree: bool,
    pub label: String,
    pub key: String,
    pub last_10s: u64,
    pub last_5m: u64,
    /// The latest refusal was in this second.
    pub last_second: u64,
}

impl ClientRefusals {
    /// An instance reports more clients than the console shows, so that one who is spread over many instances counts.
    pub(super) const MAX_REPORTED: usize = 100;
    /// Before a rollout, the clients that would be refused only once matter as much as the others.
    pub const MAX_REPORTED_IN_SHADOW: usize = 500;

    /// Adds up the entries of each client and rule. Those with the most refusals in the last ten seconds come first, so
    /// a burst that is going on ranks above a larger one that has ended.
    pub fn merge(entries: impl Iterator<Item = Self>) -> Vec<Self> {
        let mut sums = BTreeMap::<_, Self>::new();
        for entry in entries {
            sums.entry((entry.domain.clone(), entry.rule.clone(), entry.key.clone()))
                .and_modify(|sum| {
                    sum.last_10s = sum.last_10s.saturating_add(entry.last_10s);
                    sum.last_5m = sum.last_5m.saturating_add(entry.last_5m);
                    sum.last_second = sum.last_second.max(entry.last_second);
                })
                .or_insert(entry);
        }
        let mut ranked: Vec<_> = sums.into_values().collect();
        ranked.sort_by_key(|client| Reverse((client.last_10s, client.last_5m)));
        ranked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refuse(worker: &mut WorkerRefusals, client: u64, times: usize, now: u64) {
        let rule = RuleName::new("shop", Some("r"));
        for _ in 0..times {
            worker.count(&rule, client, now, || ClientName { label: String::new(), key: client.to_string() });
        }
    }

    fn ranking(workers: &[&WorkerRefusals], now: u64) -> Vec<(u64, u64, u64)> {
        let ranked = ClientRefusals::merge(workers.iter().flat_map(|worker| worker.snapshot(now)));
        ranked.iter().map(|client| (client.key.parse().unwrap(), client.last_10s, client.last_5m)).collect()
    }

    #[test]
    fn a_present_burst_ranks_above_a_larger_one_that_has_ended() {
        let (mut one, mut other) = (WorkerRefusals::default(), WorkerRefusals::default());
        refuse(&mut one, 1, 900, 1000);
        refuse(&mut one, 2, 3, 1009);
        refuse(&mut other, 2, 4, 1009);
        assert_eq!(ranking(&[&one, &other], 1009), [(1, 900, 900), (2, 7, 7)]);
        assert_eq!(ranking(&[&one, &other], 1010), [(2, 7, 7), (1, 0, 900)]);
        assert_eq!(ranking(&[&one, &other], 1300), [(2, 0, 7)]);
    }

    #[test]
    fn a_late_heavy_client_surfaces_among_old_heavy_ones_and_a_flood() {
        let mut worker = WorkerRefusals::default();
        for client in 1..=1000 {
            refuse(&mut worker, client, if client == 1 { 900 } else { 300 }, 1000);
        }
        for index in 0..50_000 {
            refuse(&mut worker, 10_000 + index, 1, 1030);
            refuse(&mut worker, 0, usize::from(index % 200 == 199), 1030);
        }
        let ranking = ranking(&[&worker], 1030);
        assert_eq!(ranking[0], (0, 250, 250));
        assert!(ranking.contains(&(1, 0, 900)) && ranking.len() <= MAX_CLIENTS_PER_WORKER);
    }
}
