//! Describes a request independently of any protocol, and reads attributes from it.
//!
//! Any input here may be an end user's bytes, so nothing is assumed to be UTF-8, short or well formed.

mod account_name;
mod admission;
mod attribute_kind;
mod attributes;
mod body;
mod client_ip;
mod decimal;
mod equivalent_values;
mod field_name;
mod geoip;
mod ip_address;
mod keyed_hash;
mod local_time;
mod model_call;
mod name_value_pairs;
mod path_interpretations;
mod path_template;
mod phone;
mod phone_renumbering;
mod phone_time_zones;
mod phone_type;
mod prompt;
mod schema;
mod text_patterns;
mod uri;
mod weekday;
mod wildcard;

use std::{sync::OnceLock, time::Instant};

use smallvec::SmallVec;

pub use admission::Admission;
pub use attribute_kind::{AttributeKind, mask_phone};
pub use attributes::{AttributeError, AttributeValue, NormalizedValue, RequestAttributes, SourceDescriptors};
pub use body::{Body, MAX_BODY_BYTES, scalar_text};
pub use client_ip::ClientIpResolver;
pub use decimal::Decimal;
pub use geoip::{GeoipDatabase, GeoipField};
pub use ip_address::{IpAddressSet, canonical_network, is_private_or_local_ip};
pub use keyed_hash::{DIGEST_HEX_DIGITS, KeyedHasher};
pub use local_time::{MINUTES_PER_DAY, minute_of_day, parse_minute_of_day};
pub use model_call::{LlmConfig, ModelCallError, RESERVATION_ATTRIBUTES};
pub use name_value_pairs::{query_pairs, split_joined_header};
pub use path_interpretations::other_path_interpretations;
pub use path_template::PathTemplate;
pub use phone::{PhoneRegion, country_of, extract_plus_and_digits, is_phone_prefix};
pub use phone_renumbering::phone_spellings;
pub use phone_time_zones::{load_phone_time_zones, time_zones_of};
pub use phone_type::PHONE_TYPES;
pub use prompt::{MAX_PROMPT_BYTES, Prompt};
pub use schema::{AttributeDefinition, AttributeId, AttributeSchema, AttributeSource, NamedRoutePatterns};
pub use text_patterns::TextPatterns;
pub use weekday::{WEEKDAYS, parse_weekday};
pub use wildcard::{RequiredLiteral, WildcardSet};

use crate::limit::Time;

/// This header holds the proxy's own ID for a request. If the request ends before the proxy receives Tidegate's ticket
/// (the token for reporting how a request ended), the proxy reports the outcome under this ID instead.
pub const PROXY_REQUEST_REFERENCE_HEADER: &str = "x-tidegate-reference";

/// Holds everything that a frontend knows about a request.
#[derive(Default)]
pub struct Request<'a> {
    /// The caller gives these attribute values by name. The caller is trusted, so they override what the client sent.
    pub supplied_attributes: RequestFields<'a>,
    pub headers: RequestFields<'a>,
    /// Says how to treat a supplied attribute that has several values.
    pub repeated_value_mode: RepeatedValueMode,
    /// This is the address from which the proxy received the connection.
    pub peer_address: &'a [u8],
    pub method: &'a [u8],
    pub host: &'a [u8],
    /// The target is the path and query, exactly as the client sent them.
    pub path_and_query: &'a [u8],
    pub body: Body<'a>,
    /// The body is read as a prompt at most once, and only if a limit counts tokens. It is `None` if that fails.
    pub prompt: OnceLock<Option<Box<Prompt>>>,
    pub metadata: Option<&'a dyn ProxyMetadata>,
    /// Holds the cost of each Envoy descriptor, by index. A descriptor with no entry costs 1.
    pub descriptor_costs: SmallVec<[Cost; 4]>,
    /// A send of a one-time code gives its provider's price here, in millionths, if that provider has been chosen.
    pub provider_price: Option<u64>,
    pub dry_run: bool,
    /// Is `true` if the caller cannot delay a request itself, so Tidegate applies a delay by answering late.
    pub can_hold_response: bool,
    /// The caller needs the decision by this time.
    pub deadline: Option<Instant>,
    /// Conditions on the time of day or the weekday test this time. The engine sets it once, and only if the policy has such a
    /// condition, so that every reading of the request matches the same rules.
    pub time: OnceLock<Time>,
    /// A frontend sets this if the request has already waited for its turn, so that it does not wait a second time.
    pub admission: Option<&'a Admission>,
    /// The request ID links Tidegate's log lines to the proxy's.
    pub id: &'a [u8],
    /// This is the caller's W3C `traceparent` header.
    pub traceparent: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn headers_named<'r>(&'r self, name: &'r str) -> impl Iterator<Item = RequestField<'a>> + use<'a, 'r> {
        self.headers.iter().copied().filter(|header| header.name.eq_ignore_ascii_case(name.as_bytes()))
    }

    /// Returns the value of the first header that has this name.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.headers_named(name).next().map(|header| header.value)
    }

    pub fn descriptor_cost(&self, part: usize) -> Cost {
        self.descriptor_costs.get(part).copied().unwrap_or(Cost::ONE)
    }
}

pub type RequestFields<'a> = Vec<RequestField<'a>>;

#[derive(Clone, Copy, Debug)]
pub struct RequestField<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    /// This is the index of the Envoy descriptor that held the field, or 0 for other frontends.
    pub descriptor_index: usize,
}

impl<'a> RequestField<'a> {
    pub fn new(name: &'a [u8], value: &'a [u8]) -> Self {
        Self { name, value, descriptor_index: 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RepeatedValueMode {
    /// If an attribute is supplied with differing values, it is reported as ambiguous.
    #[default]
    MustAgree,
    /// If an attribute is supplied with several values, the request is counted under each of them.
    EachCounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// An amount above [`crate::limit::MAX_LIMIT_COUNT`] makes the request invalid.
    pub amount: u64,
    /// A negative cost is refunded instead of charged.
    pub is_refund: bool,
}

impl Cost {
    pub const ONE: Self = Self::new(1);
    /// Replaces a cost that is not a whole number. The amount is so large that the request becomes invalid.
    pub const UNREADABLE: Self = Self::new(u64::MAX);

    pub const fn new(amount: u64) -> Self {
        Self { amount, is_refund: false }
    }

    pub fn parse(digits: &[u8]) -> Self {
        Decimal::parse(digits).and_then(Decimal::to_count).map_or(Self::UNREADABLE, Self::new)
    }
}

/// Gives access to facts that the proxy has established, such as the claims of a verified token.
pub trait ProxyMetadata: Sync {
    /// Returns the values at the `/`-separated `path` within `namespace`: one for a scalar, several for a list.
    fn lookup(&self, namespace: &str, path: &str) -> Vec<Vec<u8>>;
}
