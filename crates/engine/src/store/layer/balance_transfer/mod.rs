//! Moves a balance to its key under a new secret, so that no money is lost or doubled.
//!
//! The two keys may be on different nodes, and during a rollout other instances charge the old one and move balances
//! back to it. So the balance is first taken from the old key as a numbered transfer, in one step. The new key then
//! receives each number once. Any instance can finish a transfer that another has left.

mod retry;

use std::{collections::HashMap, sync::LazyLock, time::Instant};

use redis::{Cmd, Value};

pub use self::retry::retry_while_balances_move;
use crate::{
    join_lua,
    limit::{Counter, Kind, MalformedCounterState},
    store::{Charge, Key, LuaScript, RedisStore, StoreError, backend::redis::value_encoding},
};

static START_TRANSFER_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: start_transfer);
static RECEIVE_TRANSFER_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: receive_transfer);

/// Moves whatever `old_key` holds to the key of `charge`.
pub async fn transfer(redis: &RedisStore, old_key: &Key, charge: &Charge, deadline: Instant) -> Result<(), StoreError> {
    let (old_keys, mut finished) = ([old_key.clone(), outgoing_key(old_key)], 0_u64);
    loop {
        let arguments = |command: &mut Cmd| _ = command.arg(finished);
        let next: Option<(u64, Vec<u8>)> =
            redis.run_script(&START_TRANSFER_SCRIPT, &old_keys, arguments, deadline).await?;
        let Some((number, moved)) = next else { return Ok(()) };
        if receive(redis, charge, (old_key, &charge.key), (number, &moved), deadline).await? {
            finished = number;
        }
    }
}

fn is_movable_balance(charge: &Charge) -> bool {
    charge.algorithm.kind() == Kind::Balance && charge.key.under_previous_secret().is_some()
}

/// Delivers any balance that is on its way from the key of `charge` to the other secret's, because the instance that
/// took it may have died. Returns how many transfers have left the key.
async fn finish_outgoing_transfer(redis: &RedisStore, charge: &Charge, deadline: Instant) -> Result<u64, StoreError> {
    let Some(other_key) = charge.key.under_previous_secret().filter(|_| is_movable_balance(charge)) else {
        return Ok(0);
    };
    let mut outgoing: HashMap<String, Value> =
        redis.query_key("HGETALL", &outgoing_key(&charge.key), &[], deadline).await?;
    let number = outgoing.remove("number").and_then(|number| redis::from_redis_value(number).ok()).unwrap_or(0);
    if let Some(Value::BulkString(moved)) = outgoing.remove("value") {
        while !receive(redis, charge, (&charge.key, other_key), (number, &moved), deadline).await? {}
    }
    Ok(number)
}

/// Adds a numbered transfer to the balance at `to`. Returns false if that balance has changed meanwhile.
async fn receive(
    redis: &RedisStore,
    charge: &Charge,
    (from, to): (&Key, &Key),
    (number, moved): (u64, &[u8]),
    deadline: Instant,
) -> Result<bool, StoreError> {
    let current = redis.get(to, deadline).await?;
    let sum = add_balances(redis, charge, current.as_deref(), moved)
        .map_err(|MalformedCounterState| StoreError::Malformed(to.name().into()))?;
    let arguments = |command: &mut Cmd| {
        command.arg(from.operator_facing_id()).arg(number).arg(current.as_deref().unwrap_or_default()).arg(&sum);
    };
    redis.run_script(&RECEIVE_TRANSFER_SCRIPT, &[to.clone(), senders_key(to)], arguments, deadline).await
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
