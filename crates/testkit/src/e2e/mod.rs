//! Provides the servers and clients that end-to-end tests combine.

pub mod background_load;
pub mod browser;
pub mod captcha;
pub mod certificates;
pub mod check_messages;
pub mod deployment;
pub mod forward_auth_proxy;
pub mod grpc;
pub mod grpc_flood;
pub mod http;
mod http_body;
pub mod json_schema;
pub mod mmdb;
pub mod mock_model;
pub mod mock_provider;
pub mod mock_server;
pub mod otp;
pub mod proxy;
pub mod response_stream;
pub mod starter_project;
pub mod tidegate;

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

/// Makes `total` calls, `in_flight` at a time, and returns their results in no particular order.
pub fn in_parallel<T: Send>(total: usize, in_flight: usize, call: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let numbers =
        || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&number| number < total);
    thread::scope(|scope| {
        let callers: Vec<_> =
            (0..in_flight).map(|_| scope.spawn(|| numbers().map(&call).collect::<Vec<_>>())).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    })
}

pub fn count_equal<T: PartialEq>(results: &[T], wanted: &T) -> usize {
    results.iter().filter(|result| *result == wanted).count()
}

/// Returns a policy for the shipped proxy configs' domain, with one rule `r` that is keyed by `user`.
pub fn per_user_policy(limits: &str) -> String {
    format!(
        "domain: quickstart\nattributes: {{ user: {{ header: x-user-id }} }}\n\
         rules: [{{ name: r, key: [user], limits: [{limits}] }}]\n"
    )
}

/// Applies each `(old, new)` replacement. Panics if an old text is missing, so that no edit is silently skipped.
fn apply_replacements(text: String, edits: &[(&str, &str)]) -> String {
    edits.iter().fold(text, |text, (old, new)| {
        assert!(text.contains(old), "the shipped file has no `{old}`");
        text.replace(old, new)
    })
}
