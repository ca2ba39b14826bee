//! Reads a large prompt on another thread, so that the worker's other requests and streams do not wait for it.

use bytes::Bytes;
use tidegate_engine::{
    policy::Policy,
    request::{Prompt, Request},
};

/// The engine reads a prompt of this size in about a millisecond.
const MAX_INLINE_PROMPT_BYTES: usize = 128 << 10;

/// Gives the request its prompt, unless `body` is small enough to leave to the engine.
pub(super) async fn read_large_prompt(policy: &Policy, request: &Request<'_>, body: &Bytes) {
    if body.len() > MAX_INLINE_PROMPT_BYTES && policy.schema.llm.is_some() {
        let body = body.clone();
        if let Ok(prompt) = tokio::task::spawn_blocking(move || Prompt::read(&body).map(Box::new)).await {
            request.prompt.get_or_init(|| prompt);
        }
    }
}
