//! Feeds arbitrary bytes to the request parsers, for the fuzz target in `fuzz/` and for a seeded property test.
//!
//! The module is compiled only for tests and for the `fuzzing` feature, so the released binary does not contain it.

use std::sync::LazyLock;

use tidegate_engine::{
    policy::{self, Policy},
    request::{AttributeKind, Body, NormalizedValue, Request, RequestAttributes, RequestField, split_joined_header},
};

use crate::frontend::nginx::syslog;

/// This policy declares every type of attribute, and reads from headers, queries, cookies and bodies.
const FUZZ_POLICY_YAML: &str = "
domain: fuzz
client_ip: { trusted_proxies: [0.0.0.0/1, '::/1'], header: forwarded }
llm: {}
routes: { any: /a/*/b* }
attributes:
  phone: { body: phone, query: phone, type: phone, region: AR }
  abroad: { header: x, type: phone }
  email: { body: a.b, cookie: e, type: email }
  secret: { header: x, query: 'k[]', type: secret }
  text: { body: é, cookie: t }
rules: [{ name: r, key: [ip, route], limits: [{ fixed: 1/s }] }]
";

static FUZZ_POLICY: LazyLock<Option<Policy>> =
    LazyLock::new(|| policy::parse_policy(FUZZ_POLICY_YAML).0.map(|loaded| loaded.policy));

/// Splits `input` at each `\x01` byte into the parts of a request, and extracts every attribute from that request.
///
/// # Panics
///
/// Panics if normalizing a phone number or email address a second time changes it, because one client would then have
/// two counters.
pub fn parse_request(input: &[u8]) {
    assert!(FUZZ_POLICY.is_some());
    let Some(policy) = &*FUZZ_POLICY else {
        return;
    };
    syslog::parse_syslog_outcome(input);
    let mut parts = input.splitn(8, |&byte| byte == 1);
    let [content_type, body, target, cookie, custom_header, forwarded, peer, host] =
        [(); 8].map(|()| parts.next().unwrap_or_default());
    let mut headers =
        vec![RequestField::new(b"content-type", content_type), RequestField::new(b"forwarded", forwarded)];
    for (name, joined) in [(&b"cookie"[..], cookie), (b"x", custom_header)] {
        headers.extend(split_joined_header(name, joined).into_iter().map(|value| RequestField::new(name, value)));
    }
    let request = Request {
        headers,
        peer_address: peer,
        host,
        path_and_query: target,
        body: Body::Complete(body),
        ..Request::default()
    };

    let attributes = RequestAttributes::new(&policy.schema, &request);
    for (id, attribute) in policy.schema.iter() {
        for value in attributes.get(id).unwrap_or_default() {
            let is_harmless = |character: char| {
                !character.is_control() && !matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
            };
            assert!(attribute.kind.mask(&value.normalized).chars().all(is_harmless));
            if let NormalizedValue::Text(text) = &value.normalized
                && matches!(attribute.kind, AttributeKind::Phone(_) | AttributeKind::Email)
            {
                assert_eq!(attribute.kind.normalize(text.clone()).as_ref(), Some(&value.normalized));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::{collection::vec, prelude::*, sample::Index};

    use tidegate_testkit::seeded_proptest_config;

    /// Returns the fuzzer's seed inputs, which include every input that has exposed a bug.
    fn seeds() -> Vec<Vec<u8>> {
        let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds")).unwrap();
        let mut seeds: Vec<_> = files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
        seeds.sort();
        seeds
    }

    #[test]
    fn every_seed_parses_without_a_panic() {
        assert!(seeds().iter().map(|seed| super::parse_request(seed)).count() >= 3);
    }

    proptest! {
        #![proptest_config(seeded_proptest_config(3000))]

        #[test]
        fn spliced_seeds_parse_without_a_panic(
            mut input in proptest::sample::select(seeds()),
            splices in vec(any::<(Index, Index, u8)>(), 1..6),
        ) {
            for (from, to, length) in splices {
                let piece: Vec<_> =
                    input[from.index(input.len())..].iter().take(usize::from(length % 8)).copied().collect();
                let at = to.index(input.len());
                input.splice(at..=at, piece);
            }
            super::parse_request(&input);
        }
    }
}
