//! Finds the few rules that may match a request, so that the other rules cost the request nothing.
//!
//! Each alternative of a rule's `when` is indexed under one of its attribute tests: the test that the fewest other
//! alternatives share. The index only yields candidates, and the caller still evaluates each candidate in full.

use foldhash::HashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::{Rule, ValuePatterns};
use crate::request::{
    AttributeId, AttributeSchema, AttributeSource, NormalizedValue, RequestAttributes, RequiredLiteral,
};

/// Describes the literal text or the network that a value must have for one pattern to match it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RuleIndexKey<'p> {
    Text(RequiredLiteral<'p>),
    Network(IpNet),
}

type RuleIndices = SmallVec<[usize; 2]>;
type RulesByText = HashMap<SmallVec<[u8; 24]>, RuleIndices>;

#[derive(Debug, Default)]
pub struct RuleIndex {
    /// These rules cannot be indexed, so they are candidates for every request.
    unindexed_rules: Vec<usize>,
    by_attribute: Vec<(AttributeId, RulesByAttributeValue)>,
}

/// Holds the rules that are indexed under one attribute.
#[derive(Debug, Default)]
struct RulesByAttributeValue {
    all_rules: Vec<usize>,
    by_exact_text: RulesByText,
    /// `by_prefix`, `by_suffix` and `by_network` each keep a separate table for every key length.
    by_prefix: Vec<(usize, RulesByText)>,
    by_suffix: Vec<(usize, RulesByText)>,
    by_network: Vec<(u8, HashMap<IpNet, RuleIndices>)>,
}

impl RuleIndex {
    pub fn new(rules: &[Rule], schema: &AttributeSchema) -> Self {
        let alternatives = rules.iter().flat_map(|rule| &rule.when).flat_map(|when| &when.alternatives);
        let mut use_counts = HashMap::<_, usize>::default();
        for (attribute, patterns) in alternatives.flatten() {
            index_keys(patterns)
                .into_iter()
                .flatten()
                .for_each(|index_key| *use_counts.entry((*attribute, index_key)).or_default() += 1);
        }
        // An indexed attribute is read for every request. An expensive attribute is therefore indexed only if it is
        // tested first, because otherwise an earlier test might avoid the read.
        let is_expensive = |id| {
            schema[id].sources.iter().any(|source| {
                matches!(
                    source,
                    AttributeSource::Body(_)
                        | AttributeSource::Phone(_)
                        | AttributeSource::Email(_)
                        | AttributeSource::Geoip(_)
                )
            })
        };

        let mut index = Self::default();
        for (rule_index, rule) in rules.iter().enumerate() {
            let indexed_tests = rule.when.as_ref().and_then(|when| {
                let rarest = when.alternatives.iter().map(|tests| {
                    let usable =
                        tests.iter().enumerate().filter(|&(position, &(id, _))| position == 0 || !is_expensive(id));
                    let indexed_tests = usable.filter_map(|(_, (id, patterns))| Some((*id, index_keys(patterns)?)));
                    indexed_tests.min_by_key(|(id, index_keys)| {
                        index_keys.iter().map(|&index_key| use_counts.get(&(*id, index_key))).max()
                    })
                });
                rarest.collect::<Option<Vec<_>>>()
            });
            index.unindexed_rules.extend(indexed_tests.is_none().then_some(rule_index));
            for (attribute, index_keys) in indexed_tests.into_iter().flatten() {
                get_or_insert_default(&mut index.by_attribute, attribute).insert(rule_index, &index_keys);
            }
        }
        index
    }

    /// Returns the indices of the rules that may match the request, in the policy's order and without duplicates.
    pub fn candidates(&self, attributes: &RequestAttributes<'_>) -> SmallVec<[usize; 8]> {
        let mut found = SmallVec::from_slice(&self.unindexed_rules);
        for (attribute, attribute_index) in &self.by_attribute {
            match attributes.get(*attribute) {
                Ok(values) => {
                    for value in values {
                        attribute_index.collect_candidate_rules(&value.normalized, &mut found);
                        for equivalent in &attributes.kind(*attribute).equivalents(&value.normalized) {
                            attribute_index.collect_candidate_rules(equivalent, &mut found);
                        }
                    }
                }
                // The attribute cannot be read, so every rule indexed under it is a candidate and may reject the
                // request.
                Err(_) => found.extend_from_slice(&attribute_index.all_rules),
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

impl RulesByAttributeValue {
    fn insert(&mut self, rule: usize, index_keys: &[RuleIndexKey<'_>]) {
        self.all_rules.push(rule);
        for &index_key in index_keys {
            let rules = match index_key {
                RuleIndexKey::Text(RequiredLiteral::Whole(text)) => self.by_exact_text.entry(text.into()).or_default(),
                RuleIndexKey::Text(RequiredLiteral::Start(text)) => {
                    get_or_insert_default(&mut self.by_prefix, text.len()).entry(text.into()).or_default()
                }
                RuleIndexKey::Text(RequiredLiteral::End(text)) => {
                    get_or_insert_default(&mut self.by_suffix, text.len()).entry(text.into()).or_default()
                }
                RuleIndexKey::Network(network) => {
                    get_or_insert_default(&mut self.by_network, network.prefix_len()).entry(network).or_default()
                }
            };
            rules.push(rule);
        }
    }

    fn collect_candidate_rules(&self, normalized: &NormalizedValue<'_>, found: &mut impl Extend<usize>) {
        match normalized {
            NormalizedValue::Text(text) => {
                let prefix_matches =
                    self.by_prefix.iter().filter_map(|(length, table)| table.get(text.get(..*length)?));
                let suffix_matches = self
                    .by_suffix
                    .iter()
                    .filter_map(|(length, table)| table.get(&text[text.len().checked_sub(*length)?..]));
                found.extend(
                    prefix_matches.chain(suffix_matches).chain(self.by_exact_text.get(&**text)).flatten().copied(),
                );
            }
            NormalizedValue::Address(address) => {
                let networks = self
                    .by_network
                    .iter()
                    .filter_map(|(bits, table)| table.get(&IpNet::new(*address, *bits).ok()?.trunc()));
                found.extend(networks.flatten().copied());
            }
        }
    }
}

/// Returns the index keys of all patterns, or `None` if any pattern cannot be indexed, such as `*a*`.
fn index_keys(patterns: &ValuePatterns) -> Option<Vec<RuleIndexKey<'_>>> {
    match patterns {
        ValuePatterns::Text(patterns) => {
            patterns.required_literals().map(|literal| literal.map(RuleIndexKey::Text)).collect()
        }
        ValuePatterns::Addresses(set) => Some(set.networks().map(RuleIndexKey::Network).collect()),
        ValuePatterns::TimesOfDay(_)
        | ValuePatterns::List(_)
        | ValuePatterns::MailDomains(_)
        | ValuePatterns::Present
        | ValuePatterns::Absent
        | ValuePatterns::AnyOf(_) => None,
    }
}

fn get_or_insert_default<K: PartialEq, V: Default>(list: &mut Vec<(K, V)>, key: K) -> &mut V {
    let position = list.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        list.push((key, V::default()));
        list.len() - 1
    });
    &mut list[position].1
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use crate::{
        policy::{Policy, parse_policy},
        request::{Request, RequestAttributes, RequestField},
    };
    use tidegate_testkit::seeded_proptest_config;

    fn policy_with_conditions(conditions: impl Iterator<Item = String>) -> Policy {
        let rule = |(name, when)| format!("- {{ name: r{name}, when: {when}, limits: [{{ fixed: 1/s }}] }}\n");
        let rules: String = conditions.enumerate().map(rule).collect();
        parse_policy(&format!("domain: d\nattributes: {{ a: {{}}, b: {{}} }}\nrules:\n{rules}")).0.unwrap().policy
    }

    fn request_with_attributes<'a>(values: &[(&'a str, &'a str)]) -> Request<'a> {
        let supplied =
            values.iter().map(|(name, value)| RequestField::new(name.as_bytes(), value.as_bytes())).collect();
        Request { supplied_attributes: supplied, ..Request::default() }
    }

    fn arbitrary_condition_alternative() -> impl Strategy<Value = String> {
        let networks = vec(select(&["10.0.0.0/8", "10.0.0.1", "10.0.0.2/31", "::/0", "2001:db8::/32"][..]), 1..3);
        let patterns = || vec("'[xy*]{1,3}'", 1..3);
        (patterns(), patterns(), networks, 1..8_usize).prop_map(|(a, b, networks, chosen)| {
            let tests = [("a", a.join(",")), ("b", b.join(",")), ("ip", format!("'{}'", networks.join("','")))];
            let tests = tests.iter().enumerate().filter(|(bit, _)| chosen >> bit & 1 == 1);
            format!(
                "{{ {} }}",
                tests.map(|(_, (name, list))| format!("{name}: [{list}]")).collect::<Vec<_>>().join(", ")
            )
        })
    }

    proptest! {
        #![proptest_config(seeded_proptest_config(200))]

        #[test]
        fn candidates_include_every_rule_that_applies_or_finds_the_request_invalid(
            conditions in vec(vec(arbitrary_condition_alternative(), 1..3), 1..12),
            texts in ["[xy]{0,3}", "[xy]{0,3}", "x?"],
            address in select(&["10.0.0.1", "10.0.0.3", "11.0.0.1", "2001:db8::1", "::2", "64:ff9b::a00:1", "junk", ""][..]),
        ) {
            let policy = policy_with_conditions(conditions.iter().map(|alternatives| format!("[{}]", alternatives.join(", "))));
            let request = request_with_attributes(&[("a", &texts[0]), ("b", &texts[1]), ("b", &texts[2]), ("ip", address)]);
            let attributes = RequestAttributes::new(&policy.schema, &request);
            let candidates = policy.rule_index.candidates(&attributes);
            for (rule_index, rule) in policy.rules.iter().enumerate() {
                prop_assert!(matches!(rule.key_for(&attributes), Ok(None)) || candidates.contains(&rule_index));
            }
        }
    }

    #[test]
    fn only_the_matching_rule_among_a_thousand_is_a_candidate() {
        let policy = policy_with_conditions((0..1000).map(|n| format!("{{ method: GET, path: /api/{n}/* }}")));
        let request = request_with_attributes(&[("method", "GET"), ("path", "/api/71/items")]);
        assert_eq!(policy.rule_index.candidates(&RequestAttributes::new(&policy.schema, &request))[..], [71]);
    }
}
