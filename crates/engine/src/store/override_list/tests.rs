//! Runs one suite against the memory store's and Redis's lists of overrides.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc};

use tidegate_testkit::{cluster::RedisCluster, redis::RedisServer};

use super::*;
use crate::{
    limit::SystemClock,
    store::{MemoryStore, RedisStore},
    test_support::{ManualClock, redis_store},
};

const LIST: OverrideList = OverrideList::KeyAmounts;

fn connect(url: &str) -> RedisStore {
    redis_store(url, "tg:", &ManualClock::new())
}

fn set(number: usize, text: &str) -> OverrideChange {
    OverrideChange::set(format!("{:03x}{number:x}", number % 0x1000), text.into())
}

async fn change(store: &dyn OverrideStore, changes: &[OverrideChange]) -> Option<Vec<Option<String>>> {
    store.change_overrides(LIST, changes).await.unwrap().map(|applied| applied.previous_texts)
}

async fn assert_list_works(store: &dyn OverrideStore) {
    let start = OverrideLogPosition::default();
    let (first, second) = ([set(1, "a"), set(2, "b")], [set(1, "c"), OverrideChange::remove(set(2, "").id)]);
    assert_eq!(change(store, &first).await, Some(vec![None, None]));
    assert_eq!(change(store, &[set(3, "x"), set(1, "x").if_text_is("other".into())]).await, None);
    let conditional = [second[0].clone().if_text_is("a".into()), second[1].clone()];
    assert_eq!(change(store, &conditional).await, Some(vec![Some("a".into()), Some("b".into())]));
    let log = store.read_override_log(LIST, &start).await.unwrap();
    assert_eq!((log.changes, log.has_more), (Some([first, second.clone()].concat()), false));
    assert_eq!(store.read_override(LIST, &set(1, "").id).await.unwrap().as_deref(), Some("c"));

    change(store, &second).await;
    assert_eq!(store.overrides_version(LIST).await.unwrap(), log.position.version, "nothing has changed");
    assert_eq!(store.overrides_version(OverrideList::BlocksAndCeilings).await.unwrap(), "");

    // The log now holds exactly what follows `log.position`, and no longer its start.
    let many: Vec<_> = (0..LOG_CAPACITY).map(|number| set(number, "many")).collect();
    for changes in many.chunks(500) {
        change(store, changes).await;
    }
    assert_eq!(store.read_override_log(LIST, &start).await.unwrap().changes, None);
    let (mut position, mut logged) = (log.position, Vec::new());
    while logged.len() < many.len() {
        let page = store.read_override_log(LIST, &position).await.unwrap();
        assert!(page.changes.as_ref().is_some_and(|changes| (1..=PAGE_SIZE).contains(&changes.len())));
        logged.extend(page.changes.unwrap());
        assert_eq!(page.has_more, logged.len() < many.len());
        position = page.position;
    }
    assert!(logged == many);

    let (mut bucket, mut listed) = (0, BTreeMap::new());
    while bucket < LIST.bucket_count() {
        let page = store.read_overrides(LIST, bucket).await.unwrap();
        assert!(page.entries.len() < PAGE_SIZE + 10);
        assert!(page.entries.iter().all(|(id, _)| page.buckets.contains(&LIST.bucket_of(id))));
        listed.extend(page.entries);
        bucket = page.buckets.end;
    }
    assert!(listed == many.into_iter().map(|change| (change.id, change.text.unwrap())).collect());
}

#[tokio::test]
async fn a_list_works_in_memory() {
    assert_list_works(&MemoryStore::new(NonZeroUsize::MIN, Arc::new(SystemClock))).await;
}

#[tokio::test]
async fn a_list_works_on_redis_and_on_a_cluster() {
    let (redis, cluster) = (RedisServer::start(), RedisCluster::start(2, false));
    assert_list_works(&connect(&redis.url())).await;
    assert_list_works(&connect(&cluster.url())).await;
}

#[tokio::test]
async fn other_changes_under_the_same_sequence_numbers_are_a_gap() {
    let redis = RedisServer::start();
    let store = connect(&redis.url());
    change(&store, &[set(1, "lost"), set(2, "lost")]).await;
    let position = store.read_override_log(LIST, &OverrideLogPosition::default()).await.unwrap().position;
    redis.query::<()>(&["FLUSHALL"]);
    for number in 0..4 {
        assert_eq!(store.read_override_log(LIST, &position).await.unwrap().changes, None, "{number}");
        change(&store, &[set(number, "new")]).await;
    }
}
