//! Notices instances that share a Redis but not a secret. They would give one phone number
//! different counters, and so multiply its limits.

use std::time::Duration;

use super::{RedisSettings, connection::Connection, keyspace::Keyspace};
use crate::{
    store::{Key, StoreError},
    throttle::Throttle,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for every live instance to be seen, and short enough for a stopped one to go.
const LIFETIME_MS: u64 = 3000;
/// With several secrets about, an instance does not meet a foreign one on every turn.
const TURNS_TO_FORGET: u32 = 30;

/// Each instance keeps swapping its secret's fingerprint into one key, and looks at what was there.
pub async fn watch_secrets(settings: RedisSettings, fingerprint: String) {
    static LOG: Throttle = Throttle::new(1, Duration::from_mins(1));
    let key = Keyspace::new(&settings.key_prefix).name(&Key::own("secret", 0));
    let mut swap = redis::cmd("SET");
    swap.arg(key).arg(&fingerprint).arg("PX").arg(LIFETIME_MS).arg("GET");

    let (mut connection, mut turns_since_mismatch) = (None, TURNS_TO_FORGET);
    loop {
        // The batchers report a Redis that is down.
        let previous = swap_on(&mut connection, &settings, &swap).await.ok().flatten();
        turns_since_mismatch = turns_since_mismatch.saturating_add(1);
        if previous.is_some_and(|previous| previous != fingerprint.as_bytes()) {
            turns_since_mismatch = 0;
            if LOG.admit().is_some() {
                tracing::error!(
                    "another instance on this Redis has a different TIDEGATE_SECRET: they count phones, emails and \
                     secrets separately, which multiplies those limits; give all instances the same secret"
                );
            }
        }
        metrics::gauge!("tidegate_secret_mismatch").set(u8::from(turns_since_mismatch < TURNS_TO_FORGET));
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn swap_on(
    kept: &mut Option<Connection>,
    settings: &RedisSettings,
    swap: &redis::Cmd,
) -> Result<Option<Vec<u8>>, StoreError> {
    let connection = match kept.take() {
        Some(connection) => connection,
        None => Connection::open(&settings.server).await?,
    };
    let previous = connection.commands().query(swap, tokio::time::Instant::now() + INTERVAL).await?;
    *kept = Some(connection);
    Ok(previous)
}
