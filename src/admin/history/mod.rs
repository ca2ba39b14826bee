//! Keeps every change that an operator makes, with what it replaced and why.

mod list;
mod log;
mod writer;

use std::sync::Arc;

use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};
use tidegate_engine::{engine::ClientName, store::RedisStore};

use self::{log::HistoryLog, writer::HistoryWriter};
use super::{
    AdminError, AdminService,
    api::{ChangeKind, Reason, shorten},
};
use crate::cipher::{Cipher, CipherError, random_bytes};

const MAX_ENTRIES_PER_KIND: usize = 200_000;
/// A description of what a change replaced is cut to this many characters, as a reset may clear any number of counters.
const MAX_BEFORE_CHARACTERS: usize = 2000;
/// Stored labels depend on this key derivation context, so it must never change.
const CIPHER_KDF_CONTEXT: &str = "tidegate history cipher 1";

/// Describes a change that has been made. Start from [`Self::new`], and override fields with `..`.
pub struct OperatorChange {
    pub kind: ChangeKind,
    pub domain: String,
    pub rule: Option<String>,
    pub limit: Option<String>,
    /// This is `None` if the change concerns all clients.
    pub client: Option<ClientName>,
    /// `before` and `after` are short texts for people, such as `5000 for 7d`. `None` means that nothing was set.
    pub before: Option<String>,
    pub after: Option<String>,
    pub credit_id: Option<String>,
    pub reason: Option<Reason>,
}

impl OperatorChange {
    pub fn new(kind: ChangeKind, domain: &str, reason: Option<&Reason>) -> Self {
        let (domain, reason) = (domain.into(), reason.cloned());
        Self { kind, domain, rule: None, limit: None, client: None, before: None, after: None, credit_id: None, reason }
    }
}

/// Entries are stored as JSON, so these names must not change.
#[derive(Serialize, Deserialize)]
struct StoredChange {
    /// The time is in microseconds. The entry itself is added later if the store is down.
    at: u64,
    domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<String>,
    key: String,
    /// A label is stored only if it says more than the key. It is encrypted, because a masked number shows its last
    /// digits. The rest is not, so that the history outlives the secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    before: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

pub struct History {
    log: Arc<HistoryLog>,
    writer: HistoryWriter,
    cipher: Cipher,
}

impl History {
    /// Starts the task that writes the entries. Without `redis`, they are kept in memory.
    pub fn start(
        redis: Option<RedisStore>,
        secret: &[u8],
        previous_secret: Option<&[u8]>,
    ) -> Result<Self, CipherError> {
        let log = Arc::new(HistoryLog::new(redis, MAX_ENTRIES_PER_KIND));
        let writer = HistoryWriter::start(log.clone(), u64::from_le_bytes(random_bytes()?));
        Ok(Self { log, writer, cipher: Cipher::new(CIPHER_KDF_CONTEXT, secret, previous_secret) })
    }

    fn encrypt_label(&self, ClientName { label, key }: &ClientName) -> Option<String> {
        let label = Some(label).filter(|&label| *label != ClientName::from_key(key).label)?;
        Some(BASE64_STANDARD_NO_PAD.encode(self.cipher.encrypt(key.as_bytes(), label.clone().into()).ok()?))
    }

    /// Falls back on the key's own label if the secret that encrypted the stored one has been replaced.
    fn label_of(&self, StoredChange { label, key, .. }: &StoredChange) -> String {
        let encrypted = label.as_ref().and_then(|label| BASE64_STANDARD_NO_PAD.decode(label).ok());
        let label = encrypted.and_then(|label| String::from_utf8(self.cipher.decrypt(key.as_bytes(), &label)?).ok());
        label.unwrap_or_else(|| ClientName::from_key(key).label)
    }
}

impl AdminService {
    /// Adds a change that has just been made to the history.
    ///
    /// If the store does not take the entry in time, this logs the entry and fails, so that the operator hears of it.
    /// The instance goes on trying to store the entry, and stores it once.
    pub(super) async fn record_change(&self, change: OperatorChange) -> Result<(), AdminError> {
        let OperatorChange { kind, domain, rule, limit, client, before, after, credit_id, reason } = change;
        let stored = StoredChange {
            at: self.fleet.local.activity.clock.now().0,
            domain,
            rule,
            limit,
            label: client.as_ref().and_then(|client| self.history.encrypt_label(client)),
            key: client.map(|client| client.key).unwrap_or_default(),
            before: before.map(|text| shorten(text, MAX_BEFORE_CHARACTERS)),
            after,
            id: credit_id,
            reason: reason.and_then(Reason::into_text),
        };
        let json = serde_json::to_string(&stored).unwrap_or_default();
        if self.history.writer.write(kind, json.clone()).await {
            return Ok(());
        }
        tracing::error!(kind = kind.name(), entry = %json, "the store has not taken a change's entry in the history");
        Err(AdminError::NotYetInHistory)
    }
}
