//! Migrates a phone number's code and wrong guesses from the previous secret, and from the number's other spellings.
//!
//! Each secret gives the records different keys, which Redis Cluster puts in different slots. During a rotation,
//! instances that have the two secrets swapped move the records in opposite directions. Each use of a number therefore
//! takes a mutex that both sides agree on, moves any records that it finds, and only then proceeds.

use std::time::Instant;

use tidegate_engine::store::{StoreError, StoreFuture, background_store_call_deadline, ready_store_future};

use super::{
    OtpService,
    cipher::RecipientIds,
    store::{OtpId, RecipientRecordTransfer, WrongGuesses},
};
use crate::cipher::random_bytes;

impl OtpService {
    /// Moves the recipient's records to their current id and then runs `operation`. The operation is passed the
    /// deadline by which it must finish.
    pub(super) async fn with_migrated_records<'a, T>(
        &self,
        recipient_ids: RecipientIds,
        deadline: Instant,
        operation: impl FnOnce(Instant) -> StoreFuture<'a, T>,
    ) -> Result<T, StoreError> {
        for from in recipient_ids.for_legacy_spellings.into_iter().flatten().flatten() {
            self.move_to_current_secret_then_run(from, recipient_ids.under_current_secret, deadline, |_| {
                ready_store_future(())
            })
            .await?;
        }
        match recipient_ids.under_previous_secret {
            Some(from) => {
                self.move_to_current_secret_then_run(from, recipient_ids.under_current_secret, deadline, operation)
                    .await
            }
            None => operation(deadline).await,
        }
    }

    async fn move_to_current_secret_then_run<'a, T>(
        &self,
        from: OtpId,
        to: OtpId,
        deadline: Instant,
        operation: impl FnOnce(Instant) -> StoreFuture<'a, T>,
    ) -> Result<T, StoreError> {
        let token = random_bytes().map_err(|error| StoreError::Refused(error.to_string().into()))?;
        let transfer =
            RecipientRecordTransfer { old_id: from, new_id: to, mutex_owner_token: OtpId(token), cipher: &self.cipher };
        let result = match self.store.lock_and_transfer_records(&transfer, deadline).await {
            Ok(held_until) => operation(held_until).await,
            Err(error) => Err(error),
        };
        // A failure to release the mutex is harmless, because the mutex expires.
        self.store.release_transfer_mutex(&transfer, deadline).await.ok();
        result
    }

    /// Returns a phone number's wrong guesses. If `should_reset` is true, they are deleted after they are read.
    pub async fn wrong_guesses(
        &self,
        domain: &str,
        purpose: &str,
        number: &str,
        should_reset: bool,
    ) -> Result<WrongGuesses, StoreError> {
        let recipient_ids = self.cipher.recipient_ids(domain, purpose, number);
        self.with_migrated_records(recipient_ids, background_store_call_deadline(), |_| {
            self.store.wrong_guesses(recipient_ids.under_current_secret, should_reset)
        })
        .await
    }
}
