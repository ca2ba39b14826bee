//! Validates the attributes by which an operator names a client. The values are normalized as a request's are.

use tidegate_engine::{
    policy,
    request::{
        AttributeId, AttributeKind, AttributeSchema, AttributeValue, NormalizedValue, Request, RequestAttributes,
        RequestField, is_phone_prefix,
    },
};

use super::{AdminError, api::AttributeValues};

pub fn request_from_attributes(attributes: &AttributeValues) -> Request<'_> {
    let supplied = attributes.iter().map(|(name, value)| RequestField::new(name.as_bytes(), value.as_bytes()));
    Request { supplied_attributes: supplied.collect(), ..Request::default() }
}

/// Fails if the policy does not declare the attribute. A check request ignores such a name, but in an admin command the
/// name is probably a typo, and the command would change nothing.
pub fn require_declared_attribute(name: &str, schema: &AttributeSchema) -> Result<AttributeId, AdminError> {
    schema.find(name).ok_or_else(|| {
        let help = policy::unknown_word_help(name, schema.iter().map(|(_, attribute)| attribute.name.as_str()));
        AdminError::BadRequest(format!("the attribute `{name}` is not declared; {help}"))
    })
}

/// Fails unless the attribute is declared and has a valid, non-empty value.
pub fn require_valid_attribute(
    name: &str,
    schema: &AttributeSchema,
    attributes: &RequestAttributes<'_>,
) -> Result<AttributeId, AdminError> {
    let id = require_declared_attribute(name, schema)?;
    match attributes.get(id) {
        // A phone prefix is not normalized, so a prefix in any other format would match no request.
        Ok([AttributeValue { normalized: NormalizedValue::Text(prefix), .. }, ..])
            if schema[id].kind == AttributeKind::PhonePrefix && !is_phone_prefix(prefix) =>
        {
            Err(AdminError::BadRequest(format!(
                "`{name}` is a number with its `+` and country code, less its last four digits, such as +861380013"
            )))
        }
        _ if schema[id].kind.is_time() => {
            Err(AdminError::BadRequest(format!("`{name}` names no client; test it in a condition of the policy")))
        }
        Ok([_, ..]) => Ok(id),
        _ => Err(AdminError::BadRequest(format!("the value of `{name}` is empty, or cannot be read as one"))),
    }
}

pub fn require_all_attributes_valid(
    values: &AttributeValues,
    schema: &AttributeSchema,
    attributes: &RequestAttributes<'_>,
) -> Result<Vec<AttributeId>, AdminError> {
    values.keys().map(|name| require_valid_attribute(name, schema, attributes)).collect()
}

/// Returns `values` itself, plus a copy for each equivalent way to write the phone numbers in `values`.
pub fn with_equivalent_phone_numbers(values: &AttributeValues, schema: &AttributeSchema) -> Vec<AttributeValues> {
    let (request, mut variants) = (request_from_attributes(values), vec![values.clone()]);
    let attributes = RequestAttributes::new(schema, &request);
    for name in values.keys() {
        if let Some(id) = schema.find(name)
            && let kind @ (AttributeKind::Phone(_) | AttributeKind::PhonePrefix) = schema[id].kind
            && let Ok([value, ..]) = attributes.get(id)
        {
            let earlier = variants.clone();
            for equivalent in kind.equivalents(&value.normalized) {
                for mut values in earlier.clone() {
                    values.insert(name.clone(), equivalent.to_string());
                    variants.push(values);
                }
            }
        }
    }
    variants
}

pub fn require_at_least_one_attribute(attributes: &AttributeValues) -> Result<(), AdminError> {
    if attributes.is_empty() { Err(AdminError::BadRequest("name at least one attribute".into())) } else { Ok(()) }
}
