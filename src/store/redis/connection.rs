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
    script::{BATCH, Script},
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

    pub async fn run_batch(&mut self, arguments: impl Fn(&mut Cmd), deadline: Instant) -> Result<Vec<u8>, StoreError> {
        let give_up = deadline.max(Instant::now() + PATIENCE);
        let result = Commands::run_on(&mut self.redis, &BATCH, arguments, give_up).await;
        if matches!(result, Err(StoreError::TimedOut | StoreError::Unreachable(_))) {
            self.closed.store(true, Ordering::Relaxed);
        }
        result
    }
}

/// Sends single commands down a connection, beside its batches.
#[derive(Clone)]
pub struct Commands(MultiplexedConnection);

impl Commands {
    pub async fn run<T: FromRedisValue>(
        mut self,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
        deadline: Instant,
    ) -> Result<T, StoreError> {
        Self::run_on(&mut self.0, script, arguments, deadline).await
    }

    /// Runs a script at most once. Only `NOSCRIPT` proves that a call did not run, so only that
    /// is followed by another.
    async fn run_on<T: FromRedisValue>(
        redis: &mut MultiplexedConnection,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
        deadline: Instant,
    ) -> Result<T, StoreError> {
        let command = |verb, script: &str| {
            let mut command = redis::cmd(verb);
            arguments(command.arg(script));
            command
        };
        let attempts = async {
            match command("EVALSHA", &script.hash).query_async(redis).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    command("EVAL", script.source).query_async(redis).await
                }
                result => result,
            }
        };
        Ok(tokio::time::timeout_at(deadline.into(), attempts).await.map_err(|_| StoreError::TimedOut)??)
    }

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
