//! Reads a request's attributes, each at most once and only when a rule asks for it.

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell},
    fmt,
    net::IpAddr,
};

use smallvec::SmallVec;

use super::{
    AttributeDefinition, AttributeId, AttributeKind, AttributeSchema, AttributeSource, Body, GeoipField,
    ModelCallError, RepeatedValueMode, Request, RequestField, body, field_name::parameter_names_field, ip_address,
    local_time, name_value_pairs, other_path_interpretations, phone, uri, weekday,
};
use crate::llm::{ErrorFormat, ModelCall};

/// Holds an attribute's value in canonical form, so that different spellings of one value compare equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NormalizedValue<'a> {
    Text(Cow<'a, [u8]>),
    Address(IpAddr),
}

/// Formats the value for people, cut off when long. Whatever is not printable text is escaped.
impl fmt::Display for NormalizedValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN_BYTES: usize = 64;
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Text(text) => {
                let is_inside_character = |&end: &usize| text.get(end).is_some_and(|byte| byte & 0xc0 == 0x80);
                let end = (0..=MAX_SHOWN_BYTES).rev().take(4).find(|end| !is_inside_character(end));
                for chunk in text[..text.len().min(end.unwrap_or(MAX_SHOWN_BYTES))].utf8_chunks() {
                    write!(f, "{}{}", chunk.valid().escape_debug(), chunk.invalid().escape_ascii())?;
                }
                f.write_str(if text.len() > MAX_SHOWN_BYTES { "..." } else { "" })
            }
        }
    }
}

/// Records which of the request's Envoy descriptors a value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceDescriptors {
    first_descriptor_index: usize,
    /// Bit `n` is set if Envoy descriptor `n` gave the value. Only the first 64 descriptors are tracked.
    descriptor_mask: u64,
}

impl SourceDescriptors {
    fn from_descriptor_index(part: usize) -> Self {
        Self { first_descriptor_index: part, descriptor_mask: if part < 64 { 1 << part } else { 0 } }
    }

    /// Returns the index of the first Envoy descriptor that all of the origins share. If they share none, returns the
    /// first origin's first descriptor.
    pub fn first_common_descriptor(origins: impl IntoIterator<Item = Self>) -> usize {
        let all = origins
            .into_iter()
            .reduce(|all, next| Self { descriptor_mask: all.descriptor_mask & next.descriptor_mask, ..all });
        match all {
            None => 0,
            Some(Self { first_descriptor_index: first_part, descriptor_mask: 0 }) => first_part,
            Some(Self { descriptor_mask: parts_mask, .. }) => parts_mask.trailing_zeros() as usize,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AttributeValue<'a> {
    pub normalized: NormalizedValue<'a>,
    pub origin: SourceDescriptors,
    /// Servers may parse an ambiguous URL path in several ways. Bit `n` is set if way `n` gives this value.
    path_interpretation_mask: u32,
}

impl AttributeValue<'_> {
    const ALL_PATH_INTERPRETATIONS_MASK: u32 = u32::MAX;

    pub fn occurs_in_path_interpretation(&self, interpretation: u32) -> bool {
        self.path_interpretation_mask >> interpretation & 1 == 1
    }
}

/// Says why an attribute is present in the request but has no value that can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttributeError {
    Unreadable(AttributeId),
    Ambiguous(AttributeId),
}

type AttributeValueList<'a> = SmallVec<[AttributeValue<'a>; 1]>;

/// Gives lazy, cached access to the attributes of one request.
pub struct RequestAttributes<'a> {
    schema: &'a AttributeSchema,
    request: &'a Request<'a>,
    cached_values: Box<[OnceCell<Result<AttributeValueList<'a>, AttributeError>>]>,
    attribute_needing_unavailable_body: Cell<Option<AttributeId>>,
    path_interpretation_count: Cell<u32>,
    model_call: OnceCell<Result<Option<ModelCall>, ModelCallError>>,
}

impl<'a> RequestAttributes<'a> {
    pub fn new(schema: &'a AttributeSchema, request: &'a Request<'a>) -> Self {
        let cached = schema.iter().map(|_| OnceCell::new()).collect();
        Self {
            schema,
            request,
            cached_values: cached,
            attribute_needing_unavailable_body: Cell::new(None),
            path_interpretation_count: Cell::new(1),
            model_call: OnceCell::new(),
        }
    }

    /// Returns the attribute's distinct values, or none if it is missing. There are several only if the request may
    /// repeat the attribute, servers may parse its URL path in several ways, or a phone number lies in several time
    /// zones. Values from the normalized path come first.
    pub fn get(&self, id: AttributeId) -> Result<&[AttributeValue<'a>], AttributeError> {
        self.cached_values[id.0].get_or_init(|| self.read_attribute(id)).as_deref().map_err(|&error| error)
    }

    /// Yields an index for each way in which servers may interpret the path, starting at 0 for the resolved path. The
    /// path is parsed on demand, so the iterator grows if the caller reads the path while it iterates.
    pub fn path_interpretations(&self) -> impl Iterator<Item = u32> {
        (0..u32::BITS).take_while(|&interpretation| interpretation < self.path_interpretation_count.get())
    }

    /// Returns whether the URL path has been read, and different servers could parse it into different paths.
    pub fn has_ambiguous_path(&self) -> bool {
        self.path_interpretation_count.get() > 1
    }

    /// Returns the client's IP address, if any rule has already read it.
    pub fn client_address_if_read(&self) -> Option<IpAddr> {
        match self.cached_values[AttributeId::IP.0].get()?.as_deref() {
            Ok([AttributeValue { normalized: NormalizedValue::Address(address), .. }]) => Some(*address),
            _ => None,
        }
    }

    /// Returns an attribute that a rule tried to read from the body, if the proxy does not forward bodies.
    pub fn attribute_needing_unavailable_body(&self) -> Option<AttributeId> {
        self.attribute_needing_unavailable_body.get()
    }

    /// Returns the request's use of a language model, or `None` if it has none or the policy has no `llm` section.
    pub fn model_call(&self) -> Result<Option<ModelCall>, ModelCallError> {
        let Some(llm) = &self.schema.llm else { return Ok(None) };
        *self.model_call.get_or_init(|| llm.read_call(self.request, self))
    }

    /// Returns the format for refusing a request to the API of a language model.
    pub fn error_format(&self) -> Option<ErrorFormat> {
        self.schema.llm.as_ref()?.error_format(self.request, self)
    }

    pub fn provider_price(&self) -> Option<u64> {
        self.request.provider_price
    }

    pub fn kind(&self, id: AttributeId) -> AttributeKind {
        self.schema[id].kind
    }

    /// Formats values as `name=value,…` for display. Each value is shown as it is counted, and private values are
    /// masked.
    pub fn describe<'v>(&self, values: impl IntoIterator<Item = (AttributeId, &'v AttributeValue<'a>)>) -> String
    where
        'a: 'v,
    {
        let describe = |(id, value): (AttributeId, &AttributeValue<'_>)| {
            let AttributeDefinition { name, kind, .. } = &self.schema[id];
            format!(
                "{name}={}",
                kind.mask(kind.substitute_in_counter_keys(&value.normalized).as_ref().unwrap_or(&value.normalized))
            )
        };
        values.into_iter().map(describe).collect::<Vec<_>>().join(",")
    }

    fn read_attribute(&self, id: AttributeId) -> Result<AttributeValueList<'a>, AttributeError> {
        let attribute = &self.schema[id];
        let mut collector =
            AttributeValueCollector { id, attribute, values: AttributeValueList::new(), path_interpretation_count: 1 };
        for field in self.supplied_fields(attribute) {
            collector.add(field.value.into(), field.descriptor_index)?;
        }
        let is_supplied = !collector.values.is_empty();
        if !is_supplied {
            attribute.sources.iter().try_for_each(|source| self.read_source(source, &mut collector))?;
        }
        let mut values = collector.values;
        if attribute.sources.contains(&AttributeSource::Peer) {
            for value in &mut values {
                if let NormalizedValue::Address(address) = &mut value.normalized {
                    *address = self.schema.client_ip.resolve(*address, &self.request.headers);
                }
            }
        }

        merge_equal_values(&mut values);
        // Values that the client repeats must agree, since nobody knows which of them the application reads.
        let several_allowed = (is_supplied && self.request.repeated_value_mode == RepeatedValueMode::EachCounts)
            || (!is_supplied
                && matches!(
                    attribute.sources[..],
                    [AttributeSource::Routes
                        | AttributeSource::RouteParameter(_)
                        | AttributeSource::Geoip(_)
                        | AttributeSource::Phone(_)
                        | AttributeSource::Email(_)
                        | AttributeSource::Metadata { .. }]
                ));
        if values.len() > 1 {
            if !several_allowed && values.iter().filter(|value| value.occurs_in_path_interpretation(0)).count() > 1 {
                return Err(AttributeError::Ambiguous(id));
            }
            values.sort_by_key(|value| value.path_interpretation_mask.trailing_zeros());
        }
        self.path_interpretation_count
            .set(self.path_interpretation_count.get().max(collector.path_interpretation_count));
        Ok(values)
    }

    fn read_source(
        &self,
        source: &AttributeSource,
        collector: &mut AttributeValueCollector<'a>,
    ) -> Result<(), AttributeError> {
        let request = self.request;
        match source {
            AttributeSource::Peer => collector.add(request.peer_address.into(), 0),
            AttributeSource::Method => collector.add(request.method.into(), 0),
            AttributeSource::Host => collector.add(request.host.into(), 0),
            AttributeSource::PathAndQuery => collector.add(request.path_and_query.into(), 0),
            AttributeSource::Routes => {
                let routes = self.get(AttributeId::PATH)?.iter().filter_map(|path| self.match_route(path));
                collector.values.extend(routes);
                Ok(())
            }
            AttributeSource::RouteParameter(name) => self.get(AttributeId::PATH)?.iter().try_for_each(|path| {
                let segment = self.route_parameter(name, &path.normalized);
                segment.map_or(Ok(()), |segment| collector.add_derived(segment.to_vec().into(), path))
            }),
            AttributeSource::Clock => {
                let (zone, Some(now)) = (&self.schema.time_zone, request.time.get()) else { return Ok(()) };
                let value = match collector.attribute.kind {
                    AttributeKind::Weekday => weekday::weekday_at(zone, now.to_timestamp()).as_bytes().into(),
                    _ => local_time::format_minute(local_time::minute_of_day(zone, now.to_timestamp())),
                };
                collector.add(value, 0)
            }
            AttributeSource::Geoip(field) => self.get(AttributeId::IP)?.iter().try_for_each(|address| {
                let found = self.look_up_address(&address.normalized, *field);
                found.map_or(Ok(()), |found| collector.add_derived(found, address))
            }),
            AttributeSource::Phone(number) if collector.attribute.kind == AttributeKind::TimeOfDay => {
                for number in self.get(*number)? {
                    let NormalizedValue::Text(e164) = &number.normalized else { continue };
                    let times = local_time::local_times_of(e164, request.time.get().copied());
                    let value = |time| AttributeValue { normalized: NormalizedValue::Text(time), ..*number };
                    collector.values.extend(times.into_iter().map(value));
                }
                Ok(())
            }
            AttributeSource::Phone(number) => self.get(*number)?.iter().try_for_each(|number| {
                let part = derive_from_phone(&number.normalized, collector.attribute.kind)
                    .ok_or(AttributeError::Unreadable(collector.id))?;
                collector.values.push(AttributeValue { normalized: NormalizedValue::Text(part), ..*number });
                Ok(())
            }),
            AttributeSource::Email(address) => {
                let mailboxes = self.get(*address)?.iter().filter_map(|address| match &address.normalized {
                    NormalizedValue::Text(text) => {
                        Some(AttributeValue { normalized: AttributeKind::Mailbox.normalize(text.clone())?, ..*address })
                    }
                    NormalizedValue::Address(_) => None,
                });
                collector.values.extend(mailboxes);
                Ok(())
            }
            AttributeSource::Header(name) => request.headers_named(name).try_for_each(|header| {
                let value = header.value.trim_ascii();
                let value = if collector.attribute.kind == AttributeKind::Address {
                    ip_address::address_part_of_header(name, value)
                } else {
                    value
                };
                collector.add(value.into(), header.descriptor_index)
            }),
            AttributeSource::Query(wanted) => self.paths_with_query().try_for_each(|target| {
                name_value_pairs::query_pairs(uri::query_string(target.value)).try_for_each(|(name, value)| {
                    let is_wanted =
                        parameter_names_field(&name, wanted).map_err(|_| AttributeError::Unreadable(collector.id))?;
                    if is_wanted { collector.add(value, target.descriptor_index) } else { Ok(()) }
                })
            }),
            AttributeSource::Cookie(wanted) => request.headers_named("cookie").try_for_each(|header| {
                let mut cookies =
                    name_value_pairs::cookies(header.value).filter(|(name, _)| **name == *wanted.as_bytes());
                cookies.try_for_each(|(_, value)| collector.add(value, header.descriptor_index))
            }),
            AttributeSource::Body(field) => {
                if request.body == Body::NotForwarded {
                    self.attribute_needing_unavailable_body.set(Some(collector.id));
                }
                let mut values = body::body_field_values(request, field, self.schema.max_body_bytes())
                    .map_err(|_| AttributeError::Unreadable(collector.id))?;
                values.dedup();
                // An empty value beside a non-empty one is ambiguous: the application may use the one that is not
                // counted.
                if values.len() > 1 && values.iter().any(|value| value.is_empty()) {
                    return Err(AttributeError::Ambiguous(collector.id));
                }
                values.into_iter().try_for_each(|value| collector.add(value, 0))
            }
            AttributeSource::Reservation(kind) => {
                let call = self.model_call().map_err(|_| AttributeError::Unreadable(collector.id))?;
                call.map_or(Ok(()), |call| collector.add(call.reserved[*kind].to_string().into_bytes().into(), 0))
            }
            AttributeSource::Metadata { namespace, path } => {
                let values = request.metadata.map(|metadata| metadata.lookup(namespace, path));
                values.into_iter().flatten().try_for_each(|value| collector.add(value.into(), 0))
            }
        }
    }

    fn supplied_fields(&self, attribute: &'a AttributeDefinition) -> impl Iterator<Item = RequestField<'a>> + use<'a> {
        let (name, alias) = (attribute.name.as_bytes(), attribute.alias.as_deref().map(str::as_bytes));
        self.request
            .supplied_attributes
            .iter()
            .copied()
            .filter(move |field| field.name == name || Some(field.name) == alias)
    }

    /// Returns the texts that may hold a query: any `path` that the caller supplied, and the request's own target.
    fn paths_with_query(&self) -> impl Iterator<Item = RequestField<'a>> + use<'a> {
        self.supplied_fields(&self.schema[AttributeId::PATH])
            .chain([RequestField::new(b"", self.request.path_and_query)])
    }

    fn match_route(&self, path: &AttributeValue<'a>) -> Option<AttributeValue<'a>> {
        let NormalizedValue::Text(text) = &path.normalized else {
            return None;
        };
        let (name, _) = self.schema.routes.iter().find(|(_, patterns)| patterns.matches(text))?;
        Some(AttributeValue { normalized: NormalizedValue::Text(name.as_bytes().into()), ..*path })
    }

    fn route_parameter<'p>(&self, name: &str, path: &'p NormalizedValue<'_>) -> Option<&'p [u8]> {
        let NormalizedValue::Text(path) = path else { return None };
        let (_, patterns) = self.schema.routes.iter().find(|(_, patterns)| patterns.matches(path))?;
        patterns.templates.iter().find_map(|template| template.parameter(name, path))
    }

    /// An IPv6 address that stands for an IPv4 client is looked up as that client.
    fn look_up_address(&self, address: &NormalizedValue<'_>, field: GeoipField) -> Option<Cow<'a, [u8]>> {
        let client = AttributeKind::Address.substitute_in_counter_keys(address);
        let &NormalizedValue::Address(address) = client.as_ref().unwrap_or(address) else { return None };
        let mut databases = self.schema.geoip_databases.iter().filter(|(provided, _)| *provided == field);
        databases.find_map(|(_, database)| database.look_up(address, field))
    }
}

/// Collects the values of one attribute as they are found.
struct AttributeValueCollector<'a> {
    id: AttributeId,
    attribute: &'a AttributeDefinition,
    values: AttributeValueList<'a>,
    /// This is the largest number of ways in which servers may parse any one of the collected URL paths.
    path_interpretation_count: u32,
}

impl<'a> AttributeValueCollector<'a> {
    /// Normalizes a value and adds it. An empty value counts as missing.
    fn add(&mut self, raw: Cow<'a, [u8]>, part: usize) -> Result<(), AttributeError> {
        if raw.is_empty() {
            return Ok(());
        }
        if self.attribute.kind == AttributeKind::Path {
            return self.add_path(&raw, SourceDescriptors::from_descriptor_index(part));
        }
        match self.attribute.kind.normalize(raw).ok_or(AttributeError::Unreadable(self.id))? {
            NormalizedValue::Text(text) if text.is_empty() => {}
            normalized => self.values.push(AttributeValue {
                normalized,
                origin: SourceDescriptors::from_descriptor_index(part),
                path_interpretation_mask: AttributeValue::ALL_PATH_INTERPRETATIONS_MASK,
            }),
        }
        Ok(())
    }

    /// Normalizes and adds a value that follows from `source`, and so occurs wherever that does.
    fn add_derived(&mut self, raw: Cow<'a, [u8]>, source: &AttributeValue<'a>) -> Result<(), AttributeError> {
        match self.attribute.kind.normalize(raw).ok_or(AttributeError::Unreadable(self.id))? {
            NormalizedValue::Text(text) if text.is_empty() => {}
            normalized => self.values.push(AttributeValue { normalized, ..*source }),
        }
        Ok(())
    }

    fn add_path(&mut self, target: &[u8], origin: SourceDescriptors) -> Result<(), AttributeError> {
        let resolved = uri::resolve_path(target);
        let others = other_path_interpretations(target, &resolved).map_err(|_| AttributeError::Ambiguous(self.id))?;
        // The normalized path has every bit that no alternative parse of this path takes, so it still applies if
        // another path in the request can be parsed in more ways.
        let mut resolved_mask = AttributeValue::ALL_PATH_INTERPRETATIONS_MASK;
        for (interpretation, path) in (1..u32::BITS).zip(others) {
            self.values.push(AttributeValue {
                normalized: NormalizedValue::Text(path.into()),
                origin,
                path_interpretation_mask: 1 << interpretation,
            });
            self.path_interpretation_count = self.path_interpretation_count.max(interpretation + 1);
            resolved_mask &= !(1 << interpretation);
        }
        self.values.push(AttributeValue {
            normalized: NormalizedValue::Text(resolved.into()),
            origin,
            path_interpretation_mask: resolved_mask,
        });
        Ok(())
    }
}

fn derive_from_phone(number: &NormalizedValue<'_>, kind: AttributeKind) -> Option<Cow<'static, [u8]>> {
    let NormalizedValue::Text(e164) = number else {
        return None;
    };
    Some(match kind {
        AttributeKind::Country => phone::country_of(e164)?.as_bytes().into(),
        AttributeKind::PhoneType => phone::line_type(e164)?.as_bytes().into(),
        _ => e164[..e164.len().saturating_sub(phone::DIGITS_AFTER_PHONE_PREFIX)].to_vec().into(),
    })
}

fn merge_equal_values(values: &mut AttributeValueList<'_>) {
    values.sort_unstable();
    values.dedup_by(|next, kept| {
        let equal = next.normalized == kept.normalized;
        if equal {
            kept.origin.descriptor_mask |= next.origin.descriptor_mask;
            kept.path_interpretation_mask |= next.path_interpretation_mask;
        }
        equal
    });
}
