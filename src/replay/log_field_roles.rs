//! Maps the field names that a log may use to the headers, parameters and attributes that a policy reads.

use foldhash::HashMap;
use tidegate_engine::{
    llm::TokenKind,
    request::{AttributeSchema, AttributeSource, IpAddressSet},
};

/// Envoy, NGINX, Traefik, Caddy and similar programs put one of these prefixes before a header's name in their logs.
const HEADER_FIELD_PREFIXES: &[&str] = &["", "http_", "request_", "request.headers.", "headers."];

/// A log names a model call's tokens as Tidegate does, or by the response header that reported them.
const TOKEN_FIELD_PREFIXES: &[&str] = &["", "x_usage_", "upstream_http_x_usage_"];

/// Says which part of a request a logged field supplies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogFieldRole {
    PeerAddress,
    Method,
    Host,
    RequestTarget,
    /// `Header`, `Parameter` and `Attribute` each hold an index to pass to [`LogFieldRoles::name_in_policy`].
    Header(usize),
    Parameter(usize),
    Attribute(usize),
    /// The field is the number of tokens of this kind that a model call used.
    Tokens(TokenKind),
}

#[derive(Default)]
pub struct LogFieldRoles {
    names_in_policy: Vec<String>,
    /// The keys are log field names, as [`normalize_field_name`] returns them.
    by_field_name: HashMap<String, LogFieldRole>,
    /// This is the role of `X-Forwarded-For`, if the policy reads that header.
    pub forwarded_for_role: Option<LogFieldRole>,
    pub trusted_proxies: IpAddressSet,
}

impl LogFieldRoles {
    pub fn from_schema(schema: &AttributeSchema) -> Self {
        let trusted_proxies = schema.client_ip.trusted_proxies.networks().collect();
        let mut fields = Self { trusted_proxies, ..Self::default() };
        fields.add_with_prefixes(&schema.client_ip.forwarding_header, HEADER_FIELD_PREFIXES, LogFieldRole::Header);
        for kind in TokenKind::ALL.into_iter().filter(|_| schema.llm.is_some()) {
            fields.add_with_prefixes(kind.name(), TOKEN_FIELD_PREFIXES, |_| LogFieldRole::Tokens(kind));
        }
        for (_, attribute) in schema.iter() {
            for source in &attribute.sources {
                match source {
                    AttributeSource::Header(name) => {
                        fields.add_with_prefixes(name, HEADER_FIELD_PREFIXES, LogFieldRole::Header);
                    }
                    AttributeSource::Query(name) => fields.add_with_prefixes(name, &["arg_"], LogFieldRole::Parameter),
                    AttributeSource::Cookie(name) => {
                        fields.add_with_prefixes("cookie", HEADER_FIELD_PREFIXES, LogFieldRole::Header);
                        fields.add_field(&format!("cookie_{name}"), &attribute.name, LogFieldRole::Attribute);
                    }
                    _ => {}
                }
            }
            let is_built_in = |source: &AttributeSource| {
                matches!(
                    source,
                    AttributeSource::Peer
                        | AttributeSource::Method
                        | AttributeSource::Host
                        | AttributeSource::PathAndQuery
                        | AttributeSource::Clock
                )
            };
            if !attribute.sources.iter().any(is_built_in) {
                fields.add_with_prefixes(&attribute.name, &[""], LogFieldRole::Attribute);
            }
        }
        fields.forwarded_for_role = fields.role("x_forwarded_for");
        fields
    }

    fn add_with_prefixes(&mut self, name: &str, prefixes: &[&str], role: impl Fn(usize) -> LogFieldRole) {
        for prefix in prefixes {
            self.add_field(&format!("{prefix}{name}"), name, &role);
        }
    }

    fn add_field(&mut self, logged_name: &str, name: &str, role: impl Fn(usize) -> LogFieldRole) {
        self.by_field_name.insert(normalize_field_name(logged_name), role(self.names_in_policy.len()));
        self.names_in_policy.push(name.into());
    }

    pub fn role(&self, normalized_name: &str) -> Option<LogFieldRole> {
        self.by_field_name.get(normalized_name).copied()
    }

    pub fn name_in_policy(&self, index: usize) -> &str {
        &self.names_in_policy[index]
    }

    /// Returns the policy's own names for its attributes and headers.
    pub fn names_in_policy(&self) -> impl Iterator<Item = &str> {
        self.names_in_policy
            .iter()
            .map(String::as_str)
            .filter(|name| self.by_field_name.contains_key(&normalize_field_name(name)))
    }
}

/// Converts a field name to lower case, drops a leading `:`, `@` or `$`, and replaces `-` with `_`.
pub fn normalize_field_name(name: &str) -> String {
    name.trim_start_matches([':', '@', '$']).to_ascii_lowercase().replace('-', "_")
}
