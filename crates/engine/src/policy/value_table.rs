//! Maps an attribute's values to numbers, such as a country to its price.

use foldhash::HashMap;

use super::ValuePatterns;
use crate::request::{AttributeId, AttributeKind, NormalizedValue};

#[derive(Debug)]
pub struct ValueTable {
    pub attribute: AttributeId,
    pub by_exact_value: HashMap<Box<[u8]>, u64>,
    /// These numbers are for wildcard patterns and networks. The first pattern that matches applies.
    pub by_pattern: Vec<(ValuePatterns, u64)>,
    pub default: Option<u64>,
}

impl ValueTable {
    pub fn number_for(&self, value: &NormalizedValue<'_>) -> Option<u64> {
        let exact =
            if let NormalizedValue::Text(text) = value { self.by_exact_value.get(&**text).copied() } else { None };
        let by_pattern =
            || self.by_pattern.iter().find(|(patterns, _)| patterns.matches(value)).map(|&(_, number)| number);
        // An IPv6 address that embeds an IPv4 address gets the higher of the numbers for the two addresses.
        let as_ipv4 =
            AttributeKind::Address.substitute_in_counter_keys(value).and_then(|client| self.number_for(&client));
        exact.or_else(by_pattern).or(self.default).max(as_ipv4)
    }
}
