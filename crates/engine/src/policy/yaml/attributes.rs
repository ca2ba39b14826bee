//! Reads a policy's `attributes`, `routes` and `client_ip` sections into an [`AttributeSchema`].

use std::collections::BTreeSet;

use http::HeaderName;

use super::{
    Diagnostics, clock_attributes, conditions, geoip, networks,
    node::{YamlFields, YamlNode, suggest_spelling},
    quantities,
};
use crate::{
    policy::{DataFiles, Diagnostic},
    request::{
        AttributeDefinition, AttributeId, AttributeKind, AttributeSchema, AttributeSource, ClientIpResolver,
        NamedRoutePatterns, PathTemplate, PhoneRegion,
    },
};

/// The number of attributes is capped because every decision reserves memory for each attribute.
const MAX_ATTRIBUTES: usize = 256;
const MAX_ATTRIBUTES_WITH_DERIVED: usize = 2048;

pub const ATTRIBUTE_SOURCE_KEYS: &[&str] = &["header", "query", "cookie", "body", "metadata", "descriptor"];

pub fn read_schema(policy: &YamlFields<'_>, files: &DataFiles, diagnostics: &mut Diagnostics) -> AttributeSchema {
    let mut schema = AttributeSchema::default();
    let declared = diagnostics.record(policy.read("attributes", |node| node.entries("a map of attributes")));
    for (index, (key, value)) in declared.flatten().unwrap_or_default().iter().enumerate() {
        if index == MAX_ATTRIBUTES {
            diagnostics.add(key.error(format!("more than {MAX_ATTRIBUTES} attributes"), "split the policy by domain"));
            break;
        }
        if let Some(name) = diagnostics.record(read_attribute_name(key)) {
            // An invalid attribute is still declared, so that references to it do not cause further errors.
            let mut attribute =
                AttributeDefinition { name: name.into(), alias: None, kind: AttributeKind::Text, sources: Vec::new() };
            diagnostics.record(read_attribute(value, &mut attribute));
            schema.declare(attribute);
        }
    }

    let client_ip = policy.read("client_ip", |node| read_client_ip_resolver(node, diagnostics));
    schema.client_ip = diagnostics.record(client_ip).flatten().unwrap_or_default();
    let routes = policy.read("routes", |node| read_routes(node, diagnostics));
    schema.routes = diagnostics.record(routes).flatten().unwrap_or_default();

    provide_route_parameters(&mut schema);
    if let Some((key, _)) = policy.entry("routes").filter(|_| schema.iter().len() > MAX_ATTRIBUTES_WITH_DERIVED) {
        diagnostics.add(key.error("the routes have too many different parameters", "reuse names, such as `{id}`"));
    }
    diagnostics.record(policy.read("geoip", |node| geoip::read_geoip(node, files, &mut schema)));
    clock_attributes::provide_if_tested(policy, &mut schema);

    if !schema.routes.is_empty() {
        schema.known_values.push((AttributeId::ROUTE, schema.routes.iter().map(|(name, _)| name.clone()).collect()));
    }
    if let Some((key, _)) = policy.entry("routes")
        && !schema[AttributeId::ROUTE].sources.contains(&AttributeSource::Routes)
    {
        diagnostics
            .add(key.error("`routes` has no effect, since `route` is declared as an attribute", "remove one of them"));
    }
    if let Some((key, _)) = policy.entry("client_ip")
        && !schema.client_ip.trusted_proxies.is_empty()
        && !schema[AttributeId::IP].sources.contains(&AttributeSource::Peer)
    {
        let message = "`trusted_proxies` has no effect, since `ip` is declared as an attribute";
        diagnostics.add(key.error(message, "remove one of them"));
    }
    schema
}

fn provide_route_parameters(schema: &mut AttributeSchema) {
    let templates = schema.routes.iter().flat_map(|(_, patterns)| &patterns.templates);
    let names: BTreeSet<_> =
        templates.flat_map(|template| &template.parameters).map(|(_, name)| name.clone()).collect();
    for name in names.into_iter().take(MAX_ATTRIBUTES_WITH_DERIVED) {
        schema.provide(&format!("route.{name}"), AttributeKind::Text, AttributeSource::RouteParameter(name));
    }
}

/// Returns the id of the attribute that a condition tests.
pub fn read_tested_attribute(node: &YamlNode, schema: &AttributeSchema) -> Result<AttributeId, Diagnostic> {
    find_declared_attribute(node, node.trimmed_text("an attribute")?, schema)
}

/// Returns the id of the declared attribute that a node names outside a condition.
pub fn read_attribute_reference(node: &YamlNode, schema: &AttributeSchema) -> Result<AttributeId, Diagnostic> {
    resolve_attribute_name(node, node.trimmed_text("an attribute")?, schema)
}

/// Returns the id of the attribute called `name`, for use outside a condition. An error points at `node`.
pub fn resolve_attribute_name(
    node: &YamlNode,
    name: &str,
    schema: &AttributeSchema,
) -> Result<AttributeId, Diagnostic> {
    let id = find_declared_attribute(node, name, schema)?;
    if schema[id].kind.is_time() {
        return Err(time_outside_condition(node, &schema[id].name));
    }
    Ok(id)
}

fn time_outside_condition(node: &YamlNode, name: &str) -> Diagnostic {
    let example = if name == "weekday" { "[sat, sun]" } else { "22:00-08:00" };
    let help = format!("use it in a rule's condition, as in `when: {{ {name}: {example} }}`");
    node.error(format!("`{name}` changes with the clock, so only a condition can use it"), help)
}

/// Says which section provides an attribute that is derived from another.
fn help_for_derived_attribute(name: &str) -> Option<String> {
    Some(match name.rsplit_once('.')? {
        ("ip", field @ ("country" | "asn")) => format!("name its database, as in `geoip: {{ {field}: FILE.mmdb }}`"),
        ("llm", "input_tokens" | "max_output_tokens") => "add an `llm` section".into(),
        ("route", parameter) => {
            format!("add a route with that parameter, as in `routes: {{ user: \"/users/{{{parameter}}}\" }}`")
        }
        (whole, "mailbox") => format!("declare `{whole}` with `type: email`"),
        (whole, "country" | "prefix" | "type" | "local_time") => format!("declare `{whole}` with `type: phone`"),
        _ => return None,
    })
}

fn find_declared_attribute(node: &YamlNode, name: &str, schema: &AttributeSchema) -> Result<AttributeId, Diagnostic> {
    let name = name.trim();
    let find_by_name = |same: fn(&str, &str) -> bool| schema.iter().find(|(_, attribute)| same(&attribute.name, name));
    find_by_name(str::eq).or_else(|| find_by_name(str::eq_ignore_ascii_case)).map(|(id, _)| id).ok_or_else(|| {
        if matches!(name, "time" | "weekday") {
            return time_outside_condition(node, name);
        } else if let Some(help) = help_for_derived_attribute(name) {
            return node.error(format!("the attribute `{name}` is not declared"), help);
        }
        let header = name.trim_start_matches("x-").replace('_', "-");
        // A model that came from a header would let the client choose its price.
        let source = if name == "model" { "body: model".into() } else { format!("header: x-{header}") };
        let declare = format!("declare it under `attributes`, such as `{name}: {{ {source} }}`");
        let by_alias = schema.iter().find(|(_, attribute)| attribute.alias.as_deref() == Some(name));
        let intended = by_alias.map_or(name, |(_, attribute)| &attribute.name);
        let help = match suggest_spelling(intended, schema.iter().map(|(_, attribute)| attribute.name.as_str())) {
            Some(suggestion) => format!("{suggestion} If not, {declare}"),
            None => declare,
        };
        node.error(format!("the attribute `{name}` is not declared"), help)
    })
}

fn read_attribute_name(key: &YamlNode) -> Result<&str, Diagnostic> {
    let name = key.read_name("an attribute's name")?;
    if name.contains(['|', ',']) {
        return Err(key.error("an attribute's name cannot hold `|` or `,`", "rename it"));
    }
    Ok(name)
}

fn read_attribute(node: &YamlNode, attribute: &mut AttributeDefinition) -> Result<(), Diagnostic> {
    let fields = node.fields(
        "an attribute such as `{ header: x-user-id }`",
        &[ATTRIBUTE_SOURCE_KEYS, &["type", "region"]].concat(),
    )?;
    let kinds = [
        ("text", AttributeKind::Text),
        ("secret", AttributeKind::Secret),
        ("email", AttributeKind::Email),
        ("phone", AttributeKind::Phone(None)),
    ];
    attribute.kind = fields.read("type", |node| node.read_choice(&kinds))?.unwrap_or(AttributeKind::Text);
    match (attribute.kind, fields.entry("region")) {
        (AttributeKind::Phone(_), Some((_, code))) => {
            attribute.kind = AttributeKind::Phone(Some(read_phone_region(code)?));
        }
        (AttributeKind::Phone(_), None) => PhoneRegion::load_all(),
        (_, Some((key, _))) => return Err(key.error("only a phone number can use `region`", "add `type: phone`")),
        (_, None) => {}
    }
    read_attribute_sources(&fields, attribute)
}

pub fn read_phone_region(node: &YamlNode) -> Result<&'static PhoneRegion, Diagnostic> {
    let code = node.trimmed_text("a country's code")?;
    PhoneRegion::all().find(|region| region.iso_country_code().eq_ignore_ascii_case(code)).ok_or_else(|| {
        let help =
            if code.eq_ignore_ascii_case("uk") { "did you mean `GB`?" } else { "use an ISO code such as `CN` or `US`" };
        node.error(format!("`{code}` is not the code of a known country"), help)
    })
}

pub fn read_attribute_sources(fields: &YamlFields<'_>, attribute: &mut AttributeDefinition) -> Result<(), Diagnostic> {
    let word = |key, what| fields.read(key, |node| node.trimmed_text(what).map(String::from));
    attribute.alias = word("descriptor", "a descriptor's key")?;
    attribute.sources.extend(fields.read("header", read_header_sources)?.into_iter().flatten());
    attribute.sources.extend(word("query", "a parameter's name")?.map(AttributeSource::Query));
    attribute.sources.extend(word("cookie", "a cookie's name")?.map(AttributeSource::Cookie));
    attribute.sources.extend(word("body", "a field's name")?.map(AttributeSource::Body));
    attribute.sources.extend(fields.read("metadata", read_metadata_source)?);
    Ok(())
}

fn read_header_sources(node: &YamlNode) -> Result<Vec<AttributeSource>, Diagnostic> {
    // An empty value is read as a name, and so is an error. With no source, the attribute's rules would never apply.
    let names = if node.items().is_empty() { std::slice::from_ref(node) } else { node.items() };
    names.iter().map(|name| read_header_name(name).map(AttributeSource::Header)).collect()
}

fn read_header_name(node: &YamlNode) -> Result<String, Diagnostic> {
    let name = node.trimmed_text("a header's name")?;
    let header = HeaderName::try_from(name)
        .map_err(|_| node.error(format!("`{name}` is not a header's name"), "write it like `x-user-id`"))?;
    Ok(header.as_str().into())
}

fn read_metadata_source(node: &YamlNode) -> Result<AttributeSource, Diagnostic> {
    let text = node.trimmed_text("a metadata path")?;
    match text.split_once('/') {
        Some((namespace, path)) if !namespace.is_empty() && !path.is_empty() => {
            Ok(AttributeSource::Metadata { namespace: namespace.into(), path: path.into() })
        }
        _ => Err(node.error(
            format!("`{text}` is not NAMESPACE/PATH"),
            "write it like `envoy.filters.http.jwt_authn/claims/sub`",
        )),
    }
}

fn read_routes(node: &YamlNode, diagnostics: &mut Diagnostics) -> Result<NamedRoutePatterns, Diagnostic> {
    let route = |(name, paths): &(YamlNode, YamlNode)| {
        let (name, paths) = (name.read_name("a route's name")?, conditions::pattern_nodes(paths)?);
        conditions::check_pattern_syntax(paths, AttributeKind::Path, diagnostics);
        Ok((name.into(), conditions::read_text_patterns(paths, AttributeKind::Path)?))
    };
    let entries = node.entries("a map of routes")?;
    let routes: NamedRoutePatterns = entries.iter().map(route).collect::<Result<_, _>>()?;
    warn_about_paths_behind_templates(entries, &routes, diagnostics);
    Ok(routes)
}

/// Warns about a path such as `/users/me` that comes after `/users/{id}`, and so never gives its own route.
fn warn_about_paths_behind_templates(
    entries: &[(YamlNode, YamlNode)],
    routes: &NamedRoutePatterns,
    diagnostics: &mut Diagnostics,
) {
    let mut earlier_templates = Vec::<(&String, &PathTemplate)>::new();
    for ((_, paths), (name, patterns)) in entries.iter().zip(routes) {
        for node in paths.items().iter().filter(|_| !earlier_templates.is_empty()) {
            let path =
                conditions::normalize_pattern(node, AttributeKind::Path).ok().filter(|path| !path.contains(&b'*'));
            let covering = path.and_then(|path| earlier_templates.iter().find(|(_, template)| template.matches(&path)));
            if let Some((earlier, _)) = covering {
                let message = format!("this path gives the route `{earlier}`, which comes first");
                diagnostics.add(node.error(message, format!("put `{name}` before it")).into_warning());
            }
        }
        earlier_templates.extend(patterns.templates.iter().map(|template| (name, template)));
    }
}

fn read_client_ip_resolver(node: &YamlNode, diagnostics: &mut Diagnostics) -> Result<ClientIpResolver, Diagnostic> {
    let fields = node.fields("`client_ip`", &["trusted_proxies", "header", "ipv6_prefix"])?;
    let proxy = |node: &YamlNode| match networks::read_network_list(node)? {
        list if list.iter().all(|network| network.prefix_len() > 0) => Ok(list),
        _ => Err(node.error("trusting every address lets any client choose its own", "list your proxies' networks")),
    };
    let prefix = |node: &YamlNode| match u8::try_from(quantities::read_count(node)?) {
        Ok(bits @ 1..=128) => Ok(bits),
        _ => Err(node.error("an IPv6 prefix has 1 to 128 bits", "most subscribers hold a 64, some a 56 or a 48")),
    };

    let default = ClientIpResolver::default();
    let proxies = fields.list("trusted_proxies");
    if let Some((key, _)) = fields.entry("header")
        && proxies.is_empty()
    {
        let diagnostic = key.error("`header` has no effect, since no proxy is trusted", "add `trusted_proxies`");
        diagnostics.add(diagnostic.into_warning());
    }
    Ok(ClientIpResolver {
        trusted_proxies: proxies.iter().filter_map(|node| diagnostics.record(proxy(node))).flatten().collect(),
        forwarding_header: fields.read("header", read_header_name)?.unwrap_or(default.forwarding_header),
        ipv6_prefix_len: fields.read("ipv6_prefix", prefix)?.unwrap_or(default.ipv6_prefix_len),
    })
}
