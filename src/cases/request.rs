//! Reads a case's request, and builds the engine's request for each repeat.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tidegate_engine::{
    policy::{self, Channel, Diagnostic, NodeValue, OtpConfig, Policy, YamlNode},
    request::{AttributeId, AttributeSchema, Body, Cost, Request, RequestField},
};

use super::read_whole_number;

/// These keys give the parts of a request that are not attributes.
const PART_KEYS: [&str; 4] = ["headers", "query", "body", "cost"];
/// Braces stay as they are, so that a placeholder for the repeat's number works in a query too.
const ESCAPED_IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'{').remove(b'}');
/// Each placeholder stands for the repeat's number, padded with zeros to one digit for each `n`.
const REPEAT_PLACEHOLDERS: [&str; 6] = ["{n}", "{nn}", "{nnn}", "{nnnn}", "{nnnnn}", "{nnnnnn}"];

type Pairs = Vec<(String, String)>;

#[derive(Clone, Default)]
pub struct RequestTemplate {
    pub attributes: Pairs,
    headers: Pairs,
    body: Option<String>,
    cost: Option<u64>,
    pub code_call: Option<CodeCall>,
}

/// Describes a call to send or verify one of Tidegate's own codes.
#[derive(Clone, Copy)]
pub struct CodeCall {
    pub is_send: bool,
    pub purpose_index: usize,
    pub phone_attribute: AttributeId,
}

impl RequestTemplate {
    pub fn read(node: &YamlNode, policy: &Policy) -> Result<Self, Diagnostic> {
        let (mut request, mut query, mut has_json_body) = (Self::default(), None, false);
        for (key, value) in node.entries("a request")? {
            let name = key.trimmed_text("an attribute's name")?;
            let is_attribute = policy.schema.find(name).is_some() && !value.is_map();
            match name.to_ascii_lowercase().as_str() {
                "headers" if !is_attribute => request.headers = read_pairs(value, "a map of headers")?,
                "query" if !is_attribute => query = Some(read_query(value)?),
                "cost" if !is_attribute => request.cost = Some(read_whole_number(value)?),
                "body" if !is_attribute => {
                    has_json_body = matches!(value.value, NodeValue::Map(_) | NodeValue::List(_));
                    request.body =
                        Some(if has_json_body { to_json(value)?.to_string() } else { value.text("a body")?.into() });
                }
                _ => request.add_attribute(key, value, &policy.schema, &PART_KEYS)?,
            }
        }
        if has_json_body && !request.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
            request.headers.push(("content-type".into(), "application/json".into()));
        }
        if let Some(query) = query {
            let path = request.attribute_or_insert("path", "/");
            *path = format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' });
        }
        if let Some(codes) = &policy.otp {
            request.code_call = request.complete_code_call(node, codes)?;
        }
        Ok(request)
    }

    /// Adds an attribute that the policy declares. `other_keys` lists what else the key might have been meant to be.
    pub fn add_attribute(
        &mut self,
        key: &YamlNode,
        value: &YamlNode,
        schema: &AttributeSchema,
        other_keys: &[&'static str],
    ) -> Result<(), Diagnostic> {
        let name = key.trimmed_text("an attribute's name")?;
        let names = schema.iter().map(|(_, attribute)| attribute.name.as_str());
        let id = schema.find(name).or_else(|| schema.find(&name.to_ascii_lowercase())).ok_or_else(|| {
            let help = policy::unknown_word_help(name, names.chain(other_keys.iter().copied()));
            key.error(format!("the policy has no attribute `{name}`"), help)
        })?;
        let text = match schema.known_values.iter().find(|(known, _)| *known == id) {
            Some((_, values)) => {
                value.read_choice(&values.iter().map(|text| (&**text, &**text)).collect::<Vec<_>>())?
            }
            None => read_value(value)?,
        };
        self.attributes.push((schema[id].name.clone(), text.into()));
        Ok(())
    }

    fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    fn attribute_or_insert(&mut self, name: &str, default: &str) -> &mut String {
        let index = self.attributes.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.attributes.push((name.into(), default.into()));
            self.attributes.len() - 1
        });
        &mut self.attributes[index].1
    }

    /// Gives a request that names an `operation` the purpose and the channel that a real call would have.
    fn complete_code_call(&mut self, node: &YamlNode, codes: &OtpConfig) -> Result<Option<CodeCall>, Diagnostic> {
        let Some(operation) = self.attribute(OtpConfig::OPERATION_ATTRIBUTE) else {
            return Ok(None);
        };
        let is_send = operation == OtpConfig::SEND_OPERATION;
        let purpose_index = match self.attribute(OtpConfig::PURPOSE_ATTRIBUTE) {
            Some(name) => codes.purposes.iter().position(|purpose| purpose.name == name),
            None => (codes.purposes.len() == 1).then_some(0),
        };
        let purpose_index = purpose_index
            .ok_or_else(|| node.error("this request needs `purpose`", "name one of the policy's `codes`"))?;
        let purpose = &codes.purposes[purpose_index];
        self.attribute_or_insert(OtpConfig::PURPOSE_ATTRIBUTE, &purpose.name);
        if is_send && !codes.has_own_channel_attribute {
            self.attribute_or_insert(OtpConfig::CHANNEL_ATTRIBUTE, Channel::Sms.name());
        }
        Ok(Some(CodeCall { is_send, purpose_index, phone_attribute: purpose.phone_attribute }))
    }

    /// Returns the request of one repeat, counted from 1, with its number in place of each placeholder.
    pub fn for_repeat(&self, repeat: u64) -> Self {
        let mut request = self.clone();
        let values = request.attributes.iter_mut().chain(&mut request.headers).map(|(_, value)| value);
        for text in values.chain(&mut request.body).filter(|text| text.contains("{n")) {
            for (width, placeholder) in (1..).zip(REPEAT_PLACEHOLDERS) {
                *text = text.replace(placeholder, &format!("{repeat:0width$}"));
            }
        }
        request
    }

    pub fn to_engine_request(&self) -> Request<'_> {
        Request {
            supplied_attributes: to_fields(&self.attributes),
            headers: to_fields(&self.headers),
            body: self.body.as_ref().map_or(Body::None, |body| Body::Complete(body.as_bytes())),
            descriptor_costs: self.cost.map(Cost::new).into_iter().collect(),
            ..Request::default()
        }
    }
}

fn to_fields(pairs: &Pairs) -> Vec<RequestField<'_>> {
    pairs.iter().map(|(name, value)| RequestField::new(name.as_bytes(), value.as_bytes())).collect()
}

/// Reads a value exactly as it is written. An empty value must be quoted, so that a forgotten one is an error.
fn read_value(node: &YamlNode) -> Result<&str, Diagnostic> {
    match &node.value {
        NodeValue::Text(text) => Ok(text),
        NodeValue::Null(_) => Err(node.error("this has no value", "add one, or write `\"\"` for an empty one")),
        _ => node.text("a value"),
    }
}

/// Reads a map of names to values, in which a list repeats its name.
fn read_pairs(node: &YamlNode, what: &str) -> Result<Pairs, Diagnostic> {
    let mut pairs = Pairs::new();
    for (name, values) in node.entries(what)? {
        let values = if let NodeValue::List(items) = &values.value { items } else { std::slice::from_ref(values) };
        for value in values {
            pairs.push((name.trimmed_text("a name")?.into(), read_value(value)?.into()));
        }
    }
    Ok(pairs)
}

fn read_query(node: &YamlNode) -> Result<String, Diagnostic> {
    if !node.is_map() {
        return Ok(node.trimmed_text("a query")?.trim_start_matches('?').into());
    }
    let encode = |text: &str| utf8_percent_encode(text, ESCAPED_IN_QUERY).to_string();
    let pairs = read_pairs(node, "a query")?;
    Ok(pairs.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value))).collect::<Vec<_>>().join("&"))
}

/// Every scalar becomes a string, so that a number such as `+8613800138000` keeps its spelling.
fn to_json(node: &YamlNode) -> Result<Value, Diagnostic> {
    match &node.value {
        NodeValue::Map(entries) => {
            entries.iter().map(|(key, value)| Ok((key.text("a field's name")?, to_json(value)?))).collect()
        }
        NodeValue::List(items) => items.iter().map(to_json).collect(),
        NodeValue::Null(_) => Ok(Value::Null),
        _ => read_value(node).map(Value::from),
    }
}
