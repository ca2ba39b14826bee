//! JSON lines, by the names that NGINX's variables and Envoy's, Istio's and Envoy Gateway's formats give their fields.

use std::{borrow::Cow, fmt};

use foldhash::HashMap;
use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::entry::{Entry, Role, TimeReader, Vocabulary, byte_count, folded};
use crate::request::scalar_text;

/// For each fact its names, the most telling first.
const FACTS: [&[&str]; 10] = [
    &["start_time", "msec", "time_iso8601", "time_local", "time", "timestamp", "ts"],
    &[
        "remote_addr",
        "downstream_remote_address",
        "downstream_remote_address_without_port",
        "remote_address",
        "client_ip",
        "remote_ip",
        "ip",
    ],
    &["request_method", "method"],
    &["request_uri", "x_envoy_origin_path", "path", "uri", "url"],
    &["host", "authority", "http_host"],
    &["request"],
    &["http_x_forwarded_for", "x_forwarded_for"],
    &["status", "response_code", "status_code"],
    &["bytes_sent", "body_bytes_sent"],
    &["bytes_received", "request_length"],
];
const FORWARDED: usize = 6;
/// Lines that each have names of their own must not fill the memory.
const MAX_KNOWN_NAMES: usize = 1024;
const MAX_KNOWN_NAME_BYTES: usize = 256;

/// A field's fact with its rank there, and its role in the policy.
type Meaning = (Option<(usize, usize)>, Option<Role>);

#[derive(Default)]
pub struct JsonReader {
    meanings: HashMap<String, Meaning>,
}

impl JsonReader {
    pub fn read(&mut self, line: &[u8], vocabulary: &Vocabulary, times: &mut TimeReader) -> Option<Entry> {
        // NGINX leaves bytes that are not UTF-8 as they are.
        let line = String::from_utf8_lossy(line);
        let (mut entry, mut facts) =
            (Entry::default(), [const { (usize::MAX, Cow::Borrowed(b"".as_slice())) }; FACTS.len()]);
        let take = |name: &str, value| {
            let (fact, role) = self.meaning(name, vocabulary);
            let Some(value) = (fact.is_some() || role.is_some()).then(|| scalar_text(value)).flatten() else { return };
            entry.set(role, &value);
            if let Some((fact, rank)) =
                fact.filter(|&(fact, rank)| rank < facts[fact].0 && !matches!(*value, [] | [b'-']))
            {
                facts[fact] = (rank, value);
            }
        };
        serde_json::Deserializer::from_str(&line).deserialize_map(EachField(take)).ok()?;

        let [time, peer, method, target, host, request, forwarded, status, sent, received] =
            facts.map(|(_, value)| value);
        entry.time = times.read(&time)?;
        entry.set_request_line(&request);
        for (role, value) in [(Role::Peer, peer), (Role::Method, method), (Role::Host, host)] {
            entry.set(role, &value);
        }
        // Unlike a request line, `uri` has no query.
        entry.set((!entry.has(Role::Target)).then_some(Role::Target), &target);
        entry.set_forwarded(&forwarded, vocabulary);
        entry.set_status(&status);
        (entry.bytes_sent, entry.bytes_received) = (byte_count(&sent), byte_count(&received));
        (!entry.is_empty()).then_some(entry)
    }

    fn meaning(&mut self, name: &str, vocabulary: &Vocabulary) -> Meaning {
        if let Some(&known) = self.meanings.get(name) {
            return known;
        }
        let folded = folded(name);
        let fact = FACTS
            .iter()
            .enumerate()
            .find_map(|(fact, names)| Some((fact, names.iter().position(|&known| known == folded)?)));
        let meaning = (fact, vocabulary.role(&folded).filter(|_| !matches!(fact, Some((FORWARDED, _)))));
        if self.meanings.len() < MAX_KNOWN_NAMES && name.len() <= MAX_KNOWN_NAME_BYTES {
            self.meanings.insert(name.to_owned(), meaning);
        }
        meaning
    }
}

struct EachField<F>(F);

#[derive(serde::Deserialize)]
struct Name<'l>(#[serde(borrow)] Cow<'l, str>);

impl<'l, F: FnMut(&str, &'l RawValue)> Visitor<'l> for EachField<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'l>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some((Name(name), value)) = object.next_entry()? {
            self.0(&name, value);
        }
        Ok(())
    }
}
