//! Reads an HTTP request's body within the bounds on memory and time.

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use tidegate_engine::{
    engine::{Decision, Domain, Refusal, Verdict},
    policy::Policy,
    request::{self, Request},
};

use super::{
    HttpError,
    body_memory::{self, BODY_READ_TIMEOUT, BodyDiscardReason, BufferedBody, MAX_BODY_BYTES, MemoryReservation},
    large_prompt::read_large_prompt,
    response,
};

/// Holds a client's body that a proxy has passed on. A body that is not kept matters only if a rule reads it.
pub(super) struct ProxiedBody(Result<Bytes, BodyDiscardReason>);

impl ProxiedBody {
    /// Reads the body to its end even if the domain is unknown, since a proxy takes an early response for a failure.
    pub async fn read(body: Incoming, domain: Option<&Domain>) -> Result<Self, HttpError> {
        // Most calls have no body, and so need no timer.
        if body.is_end_stream() {
            return Ok(Self(Ok(Bytes::new())));
        }
        let max_bytes = domain.map_or(0, |domain| domain.policy.schema.max_body_bytes());
        Ok(Self(read_to_end(body, max_bytes).await?.map(Bytes::from_owner)))
    }

    pub async fn read_large_prompt(&self, policy: &Policy, request: &Request<'_>) {
        if let Ok(body) = &self.0 {
            read_large_prompt(policy, request, body).await;
        }
    }

    pub fn contents(&self) -> request::Body<'_> {
        self.0.as_deref().map_or(request::Body::Truncated, request::Body::Complete)
    }

    /// Replaces the refusal if a rule needed a body that was discarded for lack of memory, which is not the client's
    /// fault.
    pub fn refuse_as_overload_if_needed(&self, decision: &mut Decision<'_>) {
        if matches!(self.0, Err(BodyDiscardReason::NoMemory)) && decision.verdict() == Verdict::Invalid {
            let error_format = decision.refusal.as_ref().and_then(|refusal| refusal.error_format);
            decision.refusal = Some(Refusal { error_format, ..response::overload_refusal() }.into());
        }
    }
}

pub async fn read_body(body: impl Body<Data = Bytes> + Unpin) -> Result<BufferedBody, HttpError> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(HttpError::TooLarge);
    }
    read_to_end(body, MAX_BODY_BYTES).await?.map_err(|discarded| match discarded {
        BodyDiscardReason::TooLarge => HttpError::TooLarge,
        BodyDiscardReason::NoMemory => HttpError::Overloaded,
    })
}

/// Reads a body to its end, but keeps it only if it has at most `max_bytes` and there is memory for it.
async fn read_to_end(
    mut body: impl Body<Data = Bytes> + Unpin,
    max_bytes: usize,
) -> Result<Result<BufferedBody, BodyDiscardReason>, HttpError> {
    let declared_length = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let read_frames = async {
        let mut buffered = Ok(BufferedBody::default());
        while let Some(frame) = body.frame().await {
            let data = frame.ok()?.into_data().unwrap_or_default();
            if let Ok(buffer) = &mut buffered
                && let Err(discarded) = buffer.append(&data, declared_length, max_bytes).await
            {
                buffered = Err(discarded);
            }
        }
        Some(buffered)
    };
    let read = tokio::time::timeout(BODY_READ_TIMEOUT, read_frames).await.ok().flatten();
    read.ok_or_else(|| HttpError::BadRequest("the body did not arrive whole".into()))
}

impl BufferedBody {
    /// Appends data to the body. Memory is reserved for the whole body at once, so that half-read bodies never wait for
    /// each other.
    async fn append(
        &mut self,
        data: &[u8],
        declared_length: Option<usize>,
        max_bytes: usize,
    ) -> Result<(), BodyDiscardReason> {
        let received = self.bytes.len() + data.len();
        if declared_length.unwrap_or(received) > max_bytes {
            return Err(BodyDiscardReason::TooLarge);
        }
        let reserved = self.reservation.as_ref().map_or(0, MemoryReservation::num_permits);
        if received > reserved && declared_length != Some(data.len()) {
            let length =
                declared_length.unwrap_or_else(|| body_memory::estimate_bytes_to_reserve(received).min(max_bytes));
            // The future is boxed to keep the futures small for calls whose bodies arrive in one read.
            self.reservation =
                Some(Box::pin(body_memory::reserve_memory(length)).await.ok_or(BodyDiscardReason::NoMemory)?);
            self.bytes.reserve_exact(length.saturating_sub(self.bytes.len()));
        }
        self.bytes.extend_from_slice(data);
        Ok(())
    }
}
