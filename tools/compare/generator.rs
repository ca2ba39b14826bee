//! A domain's tree and its requests, from few enough words that they often meet.

use envoy_types::pb::{
    envoy::{
        extensions::common::ratelimit::v3::{
            RateLimitDescriptor,
            rate_limit_descriptor::{Entry, RateLimitOverride},
        },
        service::ratelimit::v3::RateLimitRequest,
    },
    google::protobuf::UInt64Value,
};
use fastrand::Rng;
use serde_json::{Value, json};

/// None is another's start with an underscore, which the original would confuse.
const KEYS: &[&str] = &["user", "path", "remote_address", "plan"];
const VALUES: &[&str] = &["a", "ab", "abc", "b_c", "cab", "10.0.0.1", "é:x|y", "a*", ""];
const WRITTEN_VALUES: &[&str] = &["", "", "", "a", "ab", "b_c", "10.0.0.1", "é:x|y", "a*", "*b", "a*c", "*a*b*", "*"];
const UNITS: &[&str] = &["second", "MINUTE", "Hour", "day", "week", "month", "year"];
const NAMES: &[&str] = &["first", "second", "third"];

pub struct Domain {
    pub name: String,
    descriptors: Vec<Value>,
    random: Rng,
    /// With it, the original also charges the limit that refuses, and lets shadow and quota limits
    /// stop the others from counting. So there are none of those, and every cost is 1.
    all_or_nothing: bool,
}

impl Domain {
    pub fn new(seed: u64, number: u64, all_or_nothing: bool) -> Self {
        let random = Rng::with_seed(seed.rotate_left(32) ^ number);
        let mut domain = Self { name: format!("d{number}"), descriptors: Vec::new(), random, all_or_nothing };
        domain.descriptors = domain.level(0, false);
        domain
    }

    /// JSON is YAML too.
    pub fn file(&self) -> String {
        format!("{:#}\n", json!({ "domain": self.name, "descriptors": self.descriptors }))
    }

    pub fn request(&mut self) -> RateLimitRequest {
        let count = if self.one_in(200) { 0 } else { self.random.usize(1..=4) };
        let mut descriptors: Vec<_> = (0..count).map(|_| self.descriptor()).collect();
        if self.all_or_nothing {
            // Two descriptors on one counter would cost it more than 1.
            descriptors.sort_by_key(|descriptor| descriptor.entries.first().map(|entry| entry.key.clone()));
            descriptors.dedup_by_key(|descriptor| descriptor.entries.first().map(|entry| entry.key.clone()));
        }
        let domain = if self.one_in(100) { self.pick(&["", "unknown"]).into() } else { self.name.clone() };
        RateLimitRequest { domain, descriptors, hits_addend: if self.is_special(5) { self.random.u32(..5) } else { 0 } }
    }

    fn level(&mut self, depth: usize, names_values: bool) -> Vec<Value> {
        let mut pairs: Vec<_> =
            (0..self.random.usize(1..8 - 2 * depth)).map(|_| (self.pick(KEYS), self.pick(WRITTEN_VALUES))).collect();
        pairs.sort_unstable();
        pairs.dedup();
        self.random.shuffle(&mut pairs);
        pairs.into_iter().map(|(key, value)| self.branch(key, value, depth, names_values)).collect()
    }

    fn branch(&mut self, key: &str, value: &str, depth: usize, names_values: bool) -> Value {
        let (detailed_metric, value_to_metric) = (self.one_in(6), self.one_in(6));
        let mut branch = json!({
            "key": key,
            "value": value,
            "shadow_mode": self.is_special(6),
            "quota_mode": self.is_special(4),
            "share_threshold": value.contains('*') && self.one_in(2),
            "detailed_metric": detailed_metric,
            "value_to_metric": value_to_metric,
        });
        if !self.one_in(5) {
            branch["rate_limit"] = self.limit();
        }
        // The original drops metadata where values name the metric, and nested maps leak between its rules.
        if !detailed_metric && !value_to_metric && !names_values && self.one_in(2) {
            let nested = format!("of{}", self.random.u32(..));
            branch["metadata"] =
                json!({ self.pick(NAMES): self.random.f32().round(), nested: { "list": [true, null, value] } });
        }
        if depth < 2 && self.one_in(2) {
            branch["descriptors"] = self.level(depth + 1, names_values || value_to_metric).into();
        }
        branch
    }

    fn limit(&mut self) -> Value {
        let mut limit = if self.one_in(10) {
            json!({ "unlimited": true })
        } else {
            let amount = if self.one_in(30) { u32::MAX } else { self.random.u32(..25) };
            json!({ "unit": self.pick(UNITS), "requests_per_unit": amount })
        };
        let (name, replaced) = (self.pick(NAMES), self.pick(NAMES));
        if self.one_in(2) {
            limit["name"] = name.into();
        }
        if name != replaced && self.one_in(4) {
            limit["replaces"] = json!([{ "name": replaced }]);
        }
        limit
    }

    /// It mostly follows the tree's keys, and may stop short of a leaf or go past it.
    fn descriptor(&mut self) -> RateLimitDescriptor {
        let (mut entries, mut level) = (Vec::new(), self.descriptors.clone());
        while entries.len() < 4 && !self.one_in(if entries.is_empty() { 100 } else { 1 + level.len().min(2) }) {
            let branch = self.random.choice(&level).filter(|_| !self.one_in(10)).cloned().unwrap_or_default();
            let key = branch["key"].as_str().unwrap_or(self.pick(KEYS)).into();
            let value = branch["value"].as_str().filter(|_| self.one_in(2)).unwrap_or(self.pick(VALUES)).into();
            entries.push(Entry { key, value });
            level = branch["descriptors"].as_array().cloned().unwrap_or_default();
            if level.is_empty() && self.one_in(20) {
                level.push(Value::Null);
            }
        }
        let own_limit = RateLimitOverride { requests_per_unit: self.random.u32(..10), unit: self.random.i32(1..=7) };
        let cost = UInt64Value { value: if self.one_in(20) { 1 << 33 } else { self.random.u64(..4) } };
        RateLimitDescriptor {
            entries,
            limit: self.is_special(12).then_some(own_limit),
            hits_addend: self.is_special(8).then_some(cost),
            ..Default::default()
        }
    }

    fn is_special(&mut self, odds: usize) -> bool {
        self.one_in(odds) && !self.all_or_nothing
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.random.usize(..odds) == 0
    }

    fn pick(&mut self, words: &[&'static str]) -> &'static str {
        words[self.random.usize(..words.len())]
    }
}
