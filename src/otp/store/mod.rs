//! Defines the OTP store, which keeps one-time codes, counts of wrong guesses and queued messages.
//!
//! Each call is atomic. A domain has several queues. A phone number's code, wrong guesses and messages share a Redis
//! Cluster slot with one of those queues, so that one script can reach them all.

mod call_batcher;
mod calls;
mod memory;
mod memory_calls;
mod recipient_transfer;
mod redis;
mod redis_calls;

use std::{
    fmt,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tidegate_engine::{
    policy::{Channel, OtpPurpose},
    store::{ScanCursor, StoreFuture},
};

pub use self::{
    calls::{
        BeginningCall, CallStore, DueReceiptLookup, LatestCall, MessageReceipts, RECEIPT_LOOKUP_PAUSES, ReceiptLookup,
        ReceiptLookupId, ReceiptNovelty, ReceiptToStore, Resend, StoredReceipt,
    },
    memory::MemoryOtpStore,
    recipient_transfer::RecipientRecordTransfer,
    redis::RedisOtpStore,
};
use super::{events::PendingEvent, request::OtpRejection};

/// A queue's scripts can reach only the keys of their own shard, so the record has a backlog for each queue.
pub const SMS_QUEUES_PER_DOMAIN: usize = crate::record::BACKLOG_SHARD_COUNT;

/// Two sends to one recipient within this time produce one message, even if the first was already delivered.
const SMS_DEDUPLICATION_WINDOW: Duration = Duration::from_secs(1);
/// A message is sent only while its code has this long left, so that the message can arrive and the code be typed.
const MIN_TIME_TO_ENTER_CODE: Duration = Duration::from_mins(1);
/// A message's delivery state is kept for this long after its code expires.
const DELIVERY_STATE_RETENTION: Duration = Duration::from_hours(1);
/// Verifying a code reports a "verified" outcome to the rate limiter for at most this many of the code's sends.
const MAX_TICKETS_PER_CODE: usize = 16;
/// Each queue keeps at most this many dead letters, and drops the oldest.
const MAX_DEAD_LETTERS_PER_QUEUE: usize = 64;

/// Returns the time that a code must have left to be sent again. A code with less time left is replaced. Half of the
/// time is for waiting in the queue, and half is for typing.
fn min_ttl_to_reuse_code(purpose: &OtpPurpose) -> Duration {
    (2 * MIN_TIME_TO_ENTER_CODE).min(purpose.ttl / 2)
}

/// Returns the time that a code must have left for its undelivered message to go to the next provider.
pub fn min_ttl_to_resend_undelivered(purpose: &OtpPurpose) -> Duration {
    min_ttl_to_reuse_code(purpose) / 2
}

/// A 128-bit id or digest. In a recipient's or message's id, the first four bits select one of the domain's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OtpId(pub [u8; 16]);

impl OtpId {
    pub fn shard(self) -> usize {
        (self.0[0] >> 4).into()
    }

    /// Returns this id with its first four bits changed to select the same SMS queue as `other`.
    pub fn in_shard_of(mut self, other: Self) -> Self {
        self.0[0] = other.0[0] & 0xf0 | self.0[0] & 0x0f;
        self
    }
}

impl fmt::Display for OtpId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl FromStr for OtpId {
    type Err = hex::FromHexError;

    fn from_str(digits: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(digits).map(Self)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SmsQueueId {
    pub domain: Arc<str>,
    pub shard: usize,
}

impl SmsQueueId {
    pub fn all_for_domain(domain: &str) -> impl Iterator<Item = Self> {
        (0..SMS_QUEUES_PER_DOMAIN).map(|shard| Self { domain: domain.into(), shard })
    }
}

/// A message to add to a queue. Its new code is used only if the recipient has no code with at least
/// [`min_ttl_to_reuse_code`] left.
pub struct SmsToEnqueue<'e> {
    pub queue: SmsQueueId,
    pub recipient_id: OtpId,
    pub id: OtpId,
    pub code_digest: OtpId,
    pub encrypted_code: Vec<u8>,
    pub encrypted_details: Vec<u8>,
    /// When the code is verified, this ticket is used to report that outcome of the send to the rate limiter.
    pub ticket_to_settle: Option<String>,
    pub channel: Channel,
    /// The store records this event as it is, or for a duplicate as `joined` to the earlier message.
    pub event: Option<PendingEvent<'e>>,
}

pub struct EnqueuedSms {
    pub id: OtpId,
    /// The one-time code stays valid for this much longer.
    pub code_ttl: Duration,
    /// If true, nothing was queued, and `id` belongs to an earlier message that is still queued or was just sent.
    pub is_duplicate: bool,
    pub channel: Channel,
}

pub struct Guess<'e> {
    pub recipient_id: OtpId,
    pub code_digest: OtpId,
    /// This is the event of a wrong guess. The store changes it to fit the result, and adds the event of a lock.
    pub event: Option<PendingEvent<'e>>,
}

pub struct RedeemedCode {
    /// These tickets are for reporting the outcome of the code's sends.
    pub tickets: Vec<String>,
    pub latest_call: Option<LatestCall>,
}

/// A queued message that a queue consumer has claimed for delivery.
pub struct ClaimedSms {
    /// This id identifies the message's entry in its queue. In Redis it is the stream entry's id.
    pub queue_entry_id: String,
    pub id: OtpId,
    pub recipient_id: OtpId,
    pub encrypted_code: Vec<u8>,
    pub encrypted_details: Vec<u8>,
    pub queued_at: Instant,
    pub expires_at: Instant,
    /// If the message is a resend, this was the code's latest call when the message was queued.
    pub previous_call: Option<LatestCall>,
}

impl ClaimedSms {
    /// Returns the latest time at which a call to an SMS provider may begin, which leaves the user time to enter the
    /// code. Even a short-lived code may wait in the queue for half of the time that it had left when queued.
    pub fn send_deadline(&self) -> Instant {
        let ttl = self.expires_at.saturating_duration_since(self.queued_at);
        self.queued_at + ttl.saturating_sub(MIN_TIME_TO_ENTER_CODE).max(ttl / 2)
    }

    /// Returns for how much longer the message's state and receipts are kept.
    fn retention(&self) -> Duration {
        self.expires_at.saturating_duration_since(Instant::now()) + DELIVERY_STATE_RETENTION
    }
}

/// Measures one queue by its number of unfinished messages and the age of the oldest.
#[derive(Clone, Copy, Default)]
pub struct SmsQueueBacklog {
    pub unfinished_messages: u32,
    pub oldest_message_age: Duration,
}

/// Tells how far a message's delivery has got. The JSON form is both stored and returned by the API.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SmsDeliveryState {
    pub state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_message_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl SmsDeliveryState {
    fn queued() -> Self {
        Self { state: "queued".into(), ..Self::default() }
    }
}

/// Holds what to store when a message leaves its queue.
pub struct MessageEnding<'e> {
    pub state: SmsDeliveryState,
    pub dead_letter: Option<SmsDeadLetter>,
    /// This is the event of the call that sent the message, or else the event that says why it was not sent.
    pub event: Option<PendingEvent<'e>>,
    /// If true, the provider in `state` gives a receipt.
    pub expects_receipt: bool,
    pub lookup: Option<ReceiptLookup>,
}

/// `finish.lua` replies with the index of a variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishResult {
    /// Another consumer has already stored a different state.
    FinishedDifferently,
    Finished,
    /// The message is finished, but its provider reported it as undelivered even before that.
    AlreadyUndelivered,
}

/// Records a message that failed or expired. The JSON form is both stored and returned by the admin API.
#[derive(Clone, Serialize, Deserialize)]
pub struct SmsDeadLetter {
    pub at: String,
    pub id: String,
    pub domain: String,
    pub purpose: String,
    /// The phone number is masked, so only some of its digits show.
    pub to: String,
    #[serde(flatten)]
    pub state: SmsDeliveryState,
}

pub struct WrongGuesses {
    pub recipient_id: OtpId,
    pub count: u64,
    /// The count is forgotten after this time, which also ends a lock.
    pub expires_in: Duration,
}

/// Pairs one page of a scan with the place where the scan goes on.
pub type WrongGuessesPage = (Vec<WrongGuesses>, Option<ScanCursor>);

pub trait OtpStore: CallStore {
    /// Queues a message, unless it duplicates an earlier message. The store makes no change after `deadline`.
    fn enqueue<'a>(
        &'a self,
        new_message: SmsToEnqueue<'a>,
        purpose: &'a OtpPurpose,
        deadline: Instant,
    ) -> StoreFuture<'a, Result<EnqueuedSms, OtpRejection>>;

    /// Checks a guess. A correct guess deletes the code. A wrong guess is counted only if a code exists, and the last
    /// allowed wrong guess deletes the code.
    fn verify<'a>(
        &'a self,
        guess: Guess<'a>,
        purpose: &'a OtpPurpose,
        deadline: Instant,
    ) -> StoreFuture<'a, Result<RedeemedCode, OtpRejection>>;

    /// Returns how many messages have been queued with the recipient's live code, and with the codes that it replaced.
    fn count_unverified_messages(&self, recipient_id: OtpId, deadline: Instant) -> StoreFuture<'_, u64>;

    /// Returns the recipient's wrong guesses. If `should_reset` is true, they are deleted after they are read.
    fn wrong_guesses(&self, recipient_id: OtpId, should_reset: bool) -> StoreFuture<'_, WrongGuesses>;

    /// Returns one page of a scan for the recipients with at least `min_count` wrong guesses.
    fn find_wrong_guesses(&self, min_count: u64, from: ScanCursor) -> StoreFuture<'_, WrongGuessesPage>;

    fn delivery_state(&self, id: OtpId, deadline: Instant) -> StoreFuture<'_, Option<SmsDeliveryState>>;

    /// Claims up to `max_count` messages that no consumer has claimed before, oldest first.
    fn claim_new_messages<'a>(&'a self, queue: &'a SmsQueueId, max_count: usize) -> StoreFuture<'a, Vec<ClaimedSms>>;

    /// Renews the claims on `claimed_entries`, and takes over up to `max_count` messages whose claims have timed out.
    fn renew_and_take_over_claims<'a>(
        &'a self,
        queue: &'a SmsQueueId,
        claimed_entries: &'a [&'a str],
        max_count: usize,
    ) -> StoreFuture<'a, (Vec<ClaimedSms>, SmsQueueBacklog)>;

    /// Returns true if the recipient has an unexpired code and `message_id` is that code's latest message.
    fn is_latest_message(&self, recipient_id: OtpId, message_id: OtpId) -> StoreFuture<'_, bool>;

    /// Marks as used the budget that was charged up front when the SMS was requested. Returns true if that charge was
    /// still unused, which gives the caller the sole right to spend or refund it.
    fn mark_upfront_charge_used<'a>(&'a self, queue: &'a SmsQueueId, claimed: &'a ClaimedSms) -> StoreFuture<'a, bool>;

    /// Marks the SMS's up-front budget charge as unused again. Only the caller that marked it used may do so, once.
    fn mark_upfront_charge_unused<'a>(&'a self, queue: &'a SmsQueueId, claimed: &'a ClaimedSms) -> StoreFuture<'a, ()>;

    /// Takes the mutex on a recipient's records and moves them to their new id. Returns the mutex's expiry time.
    fn lock_and_transfer_records<'a>(
        &'a self,
        transfer: &'a RecipientRecordTransfer<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, Instant>;

    /// Releases the mutex that [`Self::lock_and_transfer_records`] took.
    fn release_transfer_mutex<'a>(
        &'a self,
        transfer: &'a RecipientRecordTransfer<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, ()>;

    /// Stops later sends from being treated as duplicates of the message. [`Self::finish_message`] does the same, but
    /// misses a code that a secret rotation has moved to another id.
    fn stop_deduplicating(&self, recipient_id: OtpId, message_id: OtpId, has_failed: bool) -> StoreFuture<'_, ()>;

    /// Removes the message from its queue and stores its final state. The call is safe to retry.
    fn finish_message<'a>(
        &'a self,
        queue: &'a SmsQueueId,
        claimed: &'a ClaimedSms,
        ending: &'a MessageEnding<'a>,
    ) -> StoreFuture<'a, FinishResult>;

    fn dead_letters<'a>(&'a self, queue: &'a SmsQueueId) -> StoreFuture<'a, Vec<SmsDeadLetter>>;

    /// Returns true if stopping the process now would lose queued messages.
    fn would_lose_messages_on_exit(&self) -> bool;
}
