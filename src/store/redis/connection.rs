//! One connection to Redis that runs the script and is replaced when it breaks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, ErrorKind, FromRedisValue, ProtocolVersion, PushInfo, PushKind,
    RedisError, ServerErrorKind, aio::MultiplexedConnection,
};

use super::{
    clock::StoreClock,
    script::{SCRIPT, SCRIPT_HASH},
};
use crate::{limit::Time, store::StoreError};

/// A connection that stays silent this long, and past every deadline, is given up.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Connection {
    redis: MultiplexedConnection,
    closed: Arc<AtomicBool>,
    pub clock: StoreClock,
}

impl Connection {
    pub async fn open(server: &ConnectionInfo) -> Result<Self, StoreError> {
        // RESP3 brings word of a closed connection. Without it the first decision after a restart
        // would be written to a dead socket, and could not be told from one that ran.
        let server = server
            .clone()
            .set_redis_settings(server.redis_settings().clone().set_protocol(ProtocolVersion::RESP3))
            .set_tcp_settings(server.tcp_settings().clone().set_nodelay(true));
        let closed = Arc::new(AtomicBool::new(false));
        let flag = closed.clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(None)
            .set_push_sender(move |push: PushInfo| {
                flag.fetch_or(push.kind == PushKind::Disconnection, Ordering::Relaxed);
                Ok::<_, ()>(())
            });
        let redis = Client::open(server)?.get_multiplexed_async_connection_with_config(&config).await?;

        let sent = Instant::now();
        let (seconds, micros) = Commands(redis.clone()).query(&redis::cmd("TIME"), (sent + PATIENCE).into()).await?;
        let time = Time(micros) + Duration::from_secs(seconds);
        Ok(Self { redis, closed, clock: StoreClock { time, sent, answered: Instant::now() } })
    }

    pub fn commands(&self) -> Commands {
        Commands(self.redis.clone())
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Runs the script at most once. Only `NOSCRIPT` proves that a call did not run, so only that
    /// is followed by another.
    pub async fn run_script(&mut self, arguments: impl Fn(&mut Cmd), deadline: Instant) -> Result<Vec<u8>, StoreError> {
        let give_up = deadline.max(Instant::now() + PATIENCE);
        let attempts = async {
            match self.eval("EVALSHA", &SCRIPT_HASH, &arguments).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    self.eval("EVAL", SCRIPT, &arguments).await
                }
                result => result,
            }
        };
        let result = tokio::time::timeout_at(give_up.into(), attempts).await;
        let result = result.map_err(|_| StoreError::TimedOut).and_then(|result| Ok(result?));
        if matches!(result, Err(StoreError::TimedOut | StoreError::Unreachable(_))) {
            self.closed.store(true, Ordering::Relaxed);
        }
        result
    }

    async fn eval(&mut self, verb: &str, script: &str, arguments: impl Fn(&mut Cmd)) -> Result<Vec<u8>, RedisError> {
        let mut command = redis::cmd(verb);
        arguments(command.arg(script));
        command.query_async(&mut self.redis).await
    }
}

/// Sends single commands down a connection, beside its batches.
#[derive(Clone)]
pub struct Commands(MultiplexedConnection);

impl Commands {
    pub async fn query<T: FromRedisValue>(
        mut self,
        command: &Cmd,
        deadline: tokio::time::Instant,
    ) -> Result<T, StoreError> {
        Ok(tokio::time::timeout_at(deadline, command.query_async(&mut self.0))
            .await
            .map_err(|_| StoreError::TimedOut)??)
    }
}

impl From<RedisError> for StoreError {
    fn from(error: RedisError) -> Self {
        match error.code() {
            Some(_) => Self::Refused(error.to_string().into()),
            None => Self::Unreachable(error.to_string().into()),
        }
    }
}
