//! Shows operators the one-time codes that were not delivered, and the wrong guesses that lock a phone number.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::ClientName,
    limit::ceil_seconds,
    policy::{OtpConfig, OtpPurpose, Policy},
    request::{Request, RequestAttributes, mask_phone},
    store::{ScanCursor, StoreError, StoreFuture},
};

use super::{
    AdminError, AdminService,
    api::{
        AttributeValues, BanRow, ClientRecord, ClientRecords, DeadLettersResponse, LimitCounterRow, OtpDeadLetterRow,
        RecordEffect, RecordKind,
    },
    search::client_reading::ClientReading,
    search::key_scan::MAX_SCAN_TIME,
};

/// The id of a number's wrong guesses is this prefix and the recipient's id.
pub const GUESSES_ID_PREFIX: &str = "guesses:";
/// The key of a lock with no label has the recipient's id under this name, since the number is unknown.
pub const RECIPIENT_KEY_NAME: &str = "recipient";

pub struct WrongGuessCount {
    /// This is a keyed digest of the domain, the purpose and the number.
    pub recipient_id: String,
    pub count: u64,
    pub expires_in: Duration,
}

pub struct CodeLock {
    pub row: BanRow,
    wrong_guesses: u64,
}

/// Gives the admin API access to the OTP store, so that `admin` need not import `otp`.
pub trait OtpAdmin: Send + Sync {
    /// Returns the domain's undelivered messages, newest first.
    fn dead_letters<'a>(&'a self, domain: &'a str) -> StoreFuture<'a, Vec<OtpDeadLetterRow>>;

    /// Returns a phone number's wrong guesses. With `should_clear`, they are deleted after they are read.
    fn wrong_guesses<'a>(
        &'a self,
        domain: &'a str,
        purpose: &'a str,
        number: &'a str,
        should_clear: bool,
    ) -> StoreFuture<'a, WrongGuessCount>;

    /// Returns one page of a scan for the recipients with at least `min_count` wrong guesses, and the next cursor.
    fn find_wrong_guesses(
        &self,
        min_count: u64,
        from: ScanCursor,
    ) -> StoreFuture<'_, (Vec<WrongGuessCount>, Option<ScanCursor>)>;

    /// Deletes a recipient's wrong guesses, and returns whether there were any.
    fn clear_wrong_guesses<'a>(&'a self, recipient_id: &'a str) -> StoreFuture<'a, bool>;
}

impl AdminService {
    pub(super) async fn list_dead_letters(&self, domain: Option<&str>) -> Result<DeadLettersResponse, AdminError> {
        let domains = match domain {
            Some(name) => vec![self.find_domain(name)?],
            None => self.sorted_domains(),
        };
        let mut dead_letters = Vec::new();
        for domain in domains.iter().filter(|domain| domain.policy.otp.is_some()) {
            dead_letters.extend(self.otp.dead_letters(&domain.policy.domain).await?);
        }
        Ok(DeadLettersResponse { dead_letters })
    }

    /// Reports the wrong guesses for the request's phone number as counter rows. There is one row for the request's
    /// purpose, or one for each purpose if the request names no purpose.
    pub(super) async fn wrong_otp_guess_rows(
        &self,
        policy: &Policy,
        request: &Request<'_>,
        should_clear: bool,
    ) -> Result<Vec<LimitCounterRow>, AdminError> {
        let named_purpose =
            request.supplied_attributes.iter().find(|field| field.name == OtpConfig::PURPOSE_ATTRIBUTE.as_bytes());
        let mut rows = Vec::new();
        for purpose in purposes(policy) {
            let number = RequestAttributes::new(&policy.schema, request)
                .get(purpose.phone_attribute)
                .ok()
                .and_then(|values| Some(values.first()?.normalized.to_string()));
            let Some(number) = number
                .filter(|_| named_purpose.is_none_or(|named_purpose| named_purpose.value == purpose.name.as_bytes()))
            else {
                continue;
            };
            let WrongGuessCount { count: wrong_count, expires_in, .. } =
                self.otp.wrong_guesses(&policy.domain, &purpose.name, &number, should_clear).await?;
            let (is_locked, masked) = (wrong_count >= purpose.max_wrong_guesses, mask_phone(&number));
            rows.push(LimitCounterRow {
                arithmetic: None,
                rule: purpose.rule_name(),
                limit: describe_limit(purpose.max_wrong_guesses),
                key: format!("{}={masked}", policy.schema[purpose.phone_attribute].name),
                used: Some(wrong_count.into()),
                remaining: Some(purpose.max_wrong_guesses.saturating_sub(wrong_count).into()),
                seconds_to_reset: Some(ceil_seconds(expires_in)),
                is_unlimited: false,
                banned: is_locked,
                ban_ends_in: is_locked.then(|| ceil_seconds(expires_in)),
            });
        }
        Ok(rows)
    }

    /// Returns the client's code locks, and its wrong guesses that have not yet set one.
    pub(super) async fn wrong_guess_records(&self, reading: &ClientReading) -> Result<ClientRecords, StoreError> {
        let (policy, mut records, mut has_only_digest) = (reading.policy(), Vec::new(), false);
        for (purpose, number) in purposes(policy).zip(&reading.code_recipients) {
            let Some(key) = reading.client.stored_pair(purpose.phone_attribute) else {
                continue;
            };
            let Some(number) = number else {
                has_only_digest = true;
                continue;
            };
            let guesses = self.otp.wrong_guesses(&policy.domain, &purpose.name, number, false).await?;
            let name = ClientName { label: reading.client.label_key(key), key: key.into() };
            let row = lock_row(&guesses, policy.domain.clone(), Some(purpose.rule_name()), name);
            records.extend((guesses.count > 0).then(|| guesses_record(row, guesses.count, purpose.max_wrong_guesses)));
        }
        let mut found = ClientRecords::from_unsorted(records, true);
        // A recipient's id does not follow from the number's digest, so only a lock's label ties the two together.
        if has_only_digest {
            let locks =
                self.scan_locks(|row| row.domain == policy.domain && reading.client.is_in_key(&row.key)).await?;
            found.extend(locks.records, locks.is_complete);
        }
        Ok(found)
    }

    /// Finds a lock that has no label by the key that [`Self::find_locks`] gives it.
    pub(super) async fn find_unlabelled_lock(&self, values: &AttributeValues) -> Result<Vec<ClientRecord>, StoreError> {
        let Some(id) = values.get(RECIPIENT_KEY_NAME).filter(|id| id.starts_with('#')) else {
            return Ok(Vec::new());
        };
        let key = format!("{RECIPIENT_KEY_NAME}={id}");
        Ok(self.scan_locks(|row| row.key.starts_with(&key)).await?.records)
    }

    async fn scan_locks(&self, is_wanted: impl Fn(&BanRow) -> bool) -> Result<ClientRecords, StoreError> {
        let (deadline, mut next, mut records) = (Instant::now() + MAX_SCAN_TIME, Some((0, 0)), Vec::new());
        while let Some(from) = next.filter(|_| Instant::now() < deadline) {
            let locks;
            (locks, next) = self.find_locks(from).await?;
            for CodeLock { row, wrong_guesses } in locks.into_iter().filter(|lock| is_wanted(&lock.row)) {
                records.push(guesses_record(row, wrong_guesses, wrong_guesses));
            }
        }
        Ok(ClientRecords::from_unsorted(records, next.is_none()))
    }

    /// Returns one page of the code locks, and the next cursor. The store is not asked unless a policy has codes.
    pub(super) async fn find_locks(&self, from: ScanCursor) -> Result<(Vec<CodeLock>, Option<ScanCursor>), StoreError> {
        let domains = self.sorted_domains();
        let mut all_purposes = Vec::new();
        for policy in domains.iter().map(|domain| &domain.policy) {
            all_purposes.extend(purposes(policy).map(|purpose| (policy.domain.as_str(), purpose)));
        }
        let Some(min_count) = all_purposes.iter().map(|(_, purpose)| purpose.max_wrong_guesses).min() else {
            return Ok((Vec::new(), None));
        };
        let (found, next) = self.otp.find_wrong_guesses(min_count, from).await?;
        let labels = found.iter().map(|guesses| self.labels.read(&*self.stores[0], &guesses.recipient_id));
        let locks = try_join_all(labels).await?.into_iter().zip(&found).filter_map(|(stored, guesses)| {
            // With no label the purpose is unknown, so the count must be enough to lock a number for any of them.
            let possible = all_purposes.iter().filter(|(domain, purpose)| {
                stored.as_ref().is_none_or(|stored| stored.domain == *domain && stored.rule == purpose.rule_name())
            });
            possible.clone().map(|(_, purpose)| purpose.max_wrong_guesses).max().filter(|&max| guesses.count >= max)?;
            let domain = only_value(possible.clone().map(|(domain, _)| (*domain).to_owned())).unwrap_or_default();
            let rule = only_value(possible.map(|(_, purpose)| purpose.rule_name()));
            let name = stored.map_or_else(
                || ClientName::from_key(&format!("{RECIPIENT_KEY_NAME}=#{}", guesses.recipient_id)),
                |stored| ClientName { label: stored.label, key: stored.key },
            );
            Some(CodeLock { row: lock_row(guesses, domain, rule, name), wrong_guesses: guesses.count })
        });
        Ok((locks.collect(), next))
    }
}

fn purposes(policy: &Policy) -> impl Iterator<Item = &OtpPurpose> {
    policy.otp.iter().flat_map(|codes| &codes.purposes)
}

fn describe_limit(max_wrong_guesses: u64) -> String {
    format!("{max_wrong_guesses} wrong guesses")
}

/// Returns the value that all of `values` equal, if there is one.
fn only_value(mut values: impl Iterator<Item = String>) -> Option<String> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}

fn lock_row(guesses: &WrongGuessCount, domain: String, rule: Option<String>, name: ClientName) -> BanRow {
    BanRow {
        id: format!("{GUESSES_ID_PREFIX}{}", guesses.recipient_id),
        kind: RecordKind::Lock,
        domain,
        rule,
        label: name.label,
        key: name.key,
        ends_in: Some(ceil_seconds(guesses.expires_in)),
        needs_previous_secret: false,
        is_unused: false,
    }
}

fn guesses_record(row: BanRow, count: u64, max_wrong_guesses: u64) -> ClientRecord {
    let (BanRow { id, domain, rule, label, key, ends_in, .. }, is_locked) = (row, count >= max_wrong_guesses);
    ClientRecord {
        id: Some(id),
        kind: if is_locked { RecordKind::Lock } else { RecordKind::Counter },
        domain,
        rule,
        limit: Some(describe_limit(max_wrong_guesses)),
        label,
        key,
        used: Some(count.into()),
        leased: None,
        counts_requests_in_flight: false,
        capacity: Some(max_wrong_guesses.into()),
        ends_in,
        effect: is_locked.then_some(RecordEffect::Ban),
        depends_on: Vec::new(),
        is_shared: false,
    }
}
