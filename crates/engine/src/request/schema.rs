//! Describes the attributes that a policy knows: where each is read from, and how it is normalized.

use std::sync::Arc;

use jiff::tz::TimeZone;

use super::{
    AttributeKind, ClientIpResolver, GeoipDatabase, GeoipField, LlmConfig, MAX_BODY_BYTES, MAX_PROMPT_BYTES,
    TextPatterns,
};
use crate::llm::TokenKind;

/// Identifies an attribute by its index in the [`AttributeSchema`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttributeId(pub(super) usize);

impl AttributeId {
    pub const IP: Self = Self(0);
    pub const METHOD: Self = Self(1);
    pub const PATH: Self = Self(3);
    pub const ROUTE: Self = Self(4);
}

#[derive(Debug)]
pub struct AttributeDefinition {
    pub name: String,
    /// Callers may also supply the attribute under this second name.
    pub alias: Option<String>,
    pub kind: AttributeKind,
    pub sources: Vec<AttributeSource>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum AttributeSource {
    Peer,
    Method,
    Host,
    PathAndQuery,
    Routes,
    /// The value is the segment that this parameter stands for in the route's template.
    RouteParameter(String),
    /// The value is the time of day or the weekday in the policy's zone. The attribute's kind says which.
    Clock,
    /// The value is looked up by the client's address.
    Geoip(GeoipField),
    Header(String),
    Query(String),
    Cookie(String),
    /// The value is a field of the body, which may be nested as `a.b`.
    Body(String),
    /// The value is the number of tokens of this kind that a model call reserves.
    Reservation(TokenKind),
    /// The value is derived from a phone number. The attribute's kind says which of its properties it is.
    Phone(AttributeId),
    /// The value is derived from an email address.
    Email(AttributeId),
    Metadata {
        namespace: String,
        path: String,
    },
}

impl AttributeDefinition {
    fn derived_attributes(&self, id: AttributeId) -> Vec<Self> {
        let derive = |suffix: &str, kind, source| Self {
            name: format!("{}.{suffix}", self.name),
            alias: None,
            kind,
            sources: vec![source],
        };
        match self.kind {
            AttributeKind::Phone(_) => vec![
                derive("country", AttributeKind::Country, AttributeSource::Phone(id)),
                derive("prefix", AttributeKind::PhonePrefix, AttributeSource::Phone(id)),
                derive("type", AttributeKind::PhoneType, AttributeSource::Phone(id)),
                derive("local_time", AttributeKind::TimeOfDay, AttributeSource::Phone(id)),
            ],
            AttributeKind::Email => vec![derive("mailbox", AttributeKind::Mailbox, AttributeSource::Email(id))],
            _ => Vec::new(),
        }
    }
}

/// Lists route names with their path patterns. The first route that matches wins.
pub type NamedRoutePatterns = Vec<(String, TextPatterns)>;

#[derive(Debug)]
pub struct AttributeSchema {
    attributes: Vec<AttributeDefinition>,
    pub client_ip: ClientIpResolver,
    pub routes: NamedRoutePatterns,
    pub time_zone: TimeZone,
    pub llm: Option<LlmConfig>,
    /// For each field, the first database that knows an address gives the value.
    pub geoip_databases: Vec<(GeoipField, Arc<GeoipDatabase>)>,
    /// Lists every possible value of the attributes whose values the policy defines, such as the route names.
    pub known_values: Vec<(AttributeId, Vec<String>)>,
}

/// The default schema has only the built-in attributes.
impl Default for AttributeSchema {
    fn default() -> Self {
        let built_in = |name: &str, alias: Option<&str>, kind, source| AttributeDefinition {
            name: name.into(),
            alias: alias.map(String::from),
            kind,
            sources: vec![source],
        };
        let attributes = vec![
            built_in("ip", Some("remote_address"), AttributeKind::Address, AttributeSource::Peer),
            built_in("method", None, AttributeKind::Method, AttributeSource::Method),
            built_in("host", None, AttributeKind::Host, AttributeSource::Host),
            built_in("path", None, AttributeKind::Path, AttributeSource::PathAndQuery),
            built_in("route", None, AttributeKind::Text, AttributeSource::Routes),
        ];
        Self {
            attributes,
            client_ip: ClientIpResolver::default(),
            routes: NamedRoutePatterns::new(),
            time_zone: TimeZone::UTC,
            llm: None,
            geoip_databases: Vec::new(),
            known_values: Vec::new(),
        }
    }
}

impl AttributeSchema {
    /// Adds an attribute and the attributes that are derived from it. An attribute with a built-in's name replaces the
    /// built-in, and is normalized in the same way unless it has a kind of its own.
    pub fn declare(&mut self, mut attribute: AttributeDefinition) -> AttributeId {
        let id = AttributeId(self.attributes.iter().take_while(|known| known.name != attribute.name).count());
        let derived = attribute.derived_attributes(id);
        match self.attributes.get_mut(id.0) {
            Some(built_in) => {
                if attribute.kind == AttributeKind::Text
                    && !matches!(
                        built_in.kind,
                        AttributeKind::PhoneType | AttributeKind::Mailbox | AttributeKind::TimeOfDay
                    )
                {
                    attribute.kind = built_in.kind;
                }
                // A proxy sends `remote_address` by default, and that must not override a source that the policy chose.
                if attribute.sources.is_empty() {
                    attribute.alias = attribute.alias.or(built_in.alias.take());
                }
                *built_in = attribute;
            }
            None => self.attributes.push(attribute),
        }
        for attribute in derived {
            if self.attributes.iter().all(|known| known.name != attribute.name) {
                self.declare(attribute);
            }
        }
        id
    }

    /// Adds an attribute that another section of the policy provides. If the policy has declared the name without a
    /// source, the attribute gets this one and keeps its declared type. One with sources of its own is left alone.
    pub fn provide(&mut self, name: &str, kind: AttributeKind, source: AttributeSource) {
        match self.attributes.iter_mut().find(|known| known.name == name) {
            Some(declared) if declared.sources.is_empty() => {
                declared.kind = if declared.kind == AttributeKind::Text { kind } else { declared.kind };
                declared.sources.push(source);
            }
            Some(_) => {}
            None => self.attributes.push(AttributeDefinition {
                name: name.into(),
                alias: None,
                kind,
                sources: vec![source],
            }),
        }
    }

    /// Returns the size above which a body is not inspected, and its fields count as unreadable.
    pub fn max_body_bytes(&self) -> usize {
        if self.llm.is_some() { MAX_PROMPT_BYTES } else { MAX_BODY_BYTES }
    }

    /// Finds an attribute by its name or its alias.
    pub fn find(&self, name: &str) -> Option<AttributeId> {
        let find_by = |predicate: &dyn Fn(&AttributeDefinition) -> bool| {
            self.attributes.iter().position(predicate).map(AttributeId)
        };
        find_by(&|attribute| attribute.name == name)
            .or_else(|| find_by(&|attribute| attribute.alias.as_deref() == Some(name)))
    }

    /// Returns the given names that no attribute has, sorted. A request's values for those names are ignored.
    pub fn undeclared_names<'n>(&self, names: impl Iterator<Item = &'n str>) -> Vec<String> {
        let mut undeclared: Vec<_> = names.filter(|name| self.find(name).is_none()).map(String::from).collect();
        undeclared.sort_unstable();
        undeclared
    }

    /// Joins the attributes' names as `a|b`.
    pub fn describe_alternatives(&self, choices: &[AttributeId]) -> String {
        choices.iter().map(|&id| self[id].name.as_str()).collect::<Vec<_>>().join("|")
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (AttributeId, &AttributeDefinition)> + Clone {
        self.attributes.iter().enumerate().map(|(index, attribute)| (AttributeId(index), attribute))
    }
}

impl std::ops::Index<AttributeId> for AttributeSchema {
    type Output = AttributeDefinition;

    fn index(&self, id: AttributeId) -> &AttributeDefinition {
        &self.attributes[id.0]
    }
}
