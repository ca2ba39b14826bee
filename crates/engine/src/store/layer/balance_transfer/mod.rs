//! Moves a balance to its key under a new secret, so that no money is lost or doubled.
//!
//! The two keys may be on different nodes, and during a rollout other instances charge the old one and move balances
//! back to it. So the balance is first taken from the old key as a numbered transfer, in one step. The new key then
//! receives each number once. Any instance can finish a transfer that another has left. A transfer names its receiving
//! key, because only that key knows whether it has arrived, and the secret may have changed again since.

mod retry;

use std::{collections::HashMap, sync::LazyLock, time::Instant};

use redis::{Cmd, FromRedisValue, Value};

pub use self::retry::retry_while_balances_move;
use crate::{
    join_lua,
    limit::{Counter, MalformedCounterState},
    store::{Charge, Key, LuaScript, RedisStore, StoreError, backend::redis::value_encoding},
};

static START_TRANSFER_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: start_transfer);
static RECEIVE_TRANSFER_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: receive_transfer);

/// Holds a balance that has left its key. `to` is the id of the receiving key.
struct Transfer {
    number: u64,
    to: String,
    balance: Vec<u8>,
}

/// Moves whatever `old_key` holds to the key of `charge`.
pub async fn transfer(redis: &RedisStore, old_key: &Key, charge: &Charge, deadline: Instant) -> Result<(), StoreError> {
    let (old_keys, mut finished) = ([old_key.clone(), outgoing_key(old_key)], 0_u64);
    let new_id = charge.key.operator_facing_id();
    loop {
        let arguments = |command: &mut Cmd| _ = command.arg(finished).arg(&new_id);
        let next: Option<_> = redis.run_script(&START_TRANSFER_SCRIPT, &old_keys, arguments, deadline).await?;
        let Some((number, to, balance)) = next else { return Ok(()) };
        deliver(redis, charge, old_key, &Transfer { number, to, balance }, deadline).await?;
        finished = number;
    }
}

/// Delivers any balance that is on its way from the key of `charge`, because the instance that took it may have died.
/// Returns how many transfers have left the key.
async fn finish_outgoing_transfer(redis: &RedisStore, charge: &Charge, deadline: Instant) -> Result<u64, StoreError> {
    if !charge.is_movable_balance() {
        return Ok(0);
    }
    let mut outgoing: HashMap<String, Value> =
        redis.query_key("HGETALL", &outgoing_key(&charge.key), &[], deadline).await?;
    let number = take_field(&mut outgoing, "number").unwrap_or(0);
    if let Some((to, balance)) = take_field(&mut outgoing, "to").zip(take_field(&mut outgoing, "value")) {
        deliver(redis, charge, &charge.key, &Transfer { number, to, balance }, deadline).await?;
    }
    Ok(number)
}

fn take_field<T: FromRedisValue>(hash: &mut HashMap<String, Value>, field: &str) -> Option<T> {
    redis::from_redis_value(hash.remove(field)?).ok()
}

/// Adds a transfer to the balance at its receiving key, unless it has arrived before.
async fn deliver(
    redis: &RedisStore,
    charge: &Charge,
    from: &Key,
    Transfer { number, to, balance }: &Transfer,
    deadline: Instant,
) -> Result<(), StoreError> {
    let to = Key::from_operator_facing_id(to).ok_or_else(|| StoreError::Malformed(from.name().into()))?;
    let keys = [to.clone(), senders_key(&to)];
    loop {
        let current = redis.get(&to, deadline).await?;
        let sum = add_balances(redis, charge, current.as_deref(), balance)
            .map_err(|MalformedCounterState| StoreError::Malformed(to.name().into()))?;
        let arguments = |command: &mut Cmd| {
            command.arg(from.operator_facing_id()).arg(number).arg(current.as_deref().unwrap_or_default()).arg(&sum);
        };
        if redis.run_script(&RECEIVE_TRANSFER_SCRIPT, &keys, arguments, deadline).await? {
            return Ok(());
        }
    }
}

/// Returns `key`, and then every key that its balance has had or has under another secret.
pub async fn all_keys_of(redis: &RedisStore, key: &Key, deadline: Instant) -> Result<Vec<Key>, StoreError> {
    let (mut keys, mut visited): (Vec<_>, _) =
        (std::iter::once(key).chain(key.under_previous_secret()).cloned().collect(), 0);
    while let Some(key) = keys.get(visited).filter(|key| key.has_hashed_value()) {
        let senders: HashMap<String, u64> = redis.query_key("HGETALL", &senders_key(key), &[], deadline).await?;
        for sender in senders.keys().filter_map(|id| Key::from_operator_facing_id(id)) {
            if !keys.contains(&sender) {
                keys.push(sender);
            }
        }
        visited += 1;
    }
    Ok(keys)
}

fn outgoing_key(balance: &Key) -> Key {
    balance.with_suffix("moved#out")
}

fn senders_key(balance: &Key) -> Key {
    balance.with_suffix("moved#in")
}

/// A balance that moves to an empty key stays as it is, and so keeps the plan that it has recorded.
fn add_balances(
    redis: &RedisStore,
    Charge { algorithm, .. }: &Charge,
    current: Option<&[u8]>,
    moved: &[u8],
) -> Result<Vec<u8>, MalformedCounterState> {
    if current.is_none() {
        return Ok(moved.into());
    }
    let open = |value| Counter::from_state(algorithm, &value_encoding::decode_counter(algorithm, value)?, redis.now());
    let mut sum = open(current)?;
    sum.merge(&open(Some(moved))?, 1);
    Ok(value_encoding::encode_counter(algorithm, &sum.snapshot().state))
}
