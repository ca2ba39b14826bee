//! Defines the kinds of attribute. A kind decides how a value is normalized, and how much of it may be shown.

use std::borrow::Cow;

use super::{
    NormalizedValue, PhoneRegion, account_name, geoip, ip_address, local_time, phone, phone_type, uri, weekday,
};

/// These words count as an authorization scheme even when no credential follows them.
const AUTH_SCHEMES: [&[u8]; 3] = [b"bearer", b"basic", b"token"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttributeKind {
    Text,
    Address,
    Method,
    Host,
    Path,
    Secret,
    Email,
    /// The value is an email address without the parts that do not change where mail arrives, such as a `+tag`.
    Mailbox,
    /// The value is a phone number. Numbers without a calling code are read as numbers of the given region.
    Phone(Option<&'static PhoneRegion>),
    Country,
    /// The value is a phone number without its last four digits.
    PhonePrefix,
    /// The value is one of [`phone_type::PHONE_TYPES`].
    PhoneType,
    /// The value is a time as `HH:MM`, or `unknown`. Only conditions can use it.
    TimeOfDay,
    /// The value is one of [`weekday::WEEKDAYS`]. Only conditions can use it.
    Weekday,
    /// The value is the number of an autonomous system.
    Asn,
}

impl AttributeKind {
    /// Returns the canonical form of a value, or `None` if the value is not valid for this kind.
    pub fn normalize(self, raw: Cow<'_, [u8]>) -> Option<NormalizedValue<'_>> {
        Some(NormalizedValue::Text(match self {
            Self::Address => return ip_address::parse_ip_address(&raw).map(NormalizedValue::Address),
            Self::Method | Self::Country if raw.iter().all(u8::is_ascii_uppercase) => raw,
            Self::Method | Self::Country => raw.trim_ascii().to_ascii_uppercase().into(),
            Self::Host => uri::normalize_host(&raw).into_owned().into(),
            Self::Path => uri::resolve_path(&raw).into(),
            Self::Secret => strip_auth_scheme(raw.trim_ascii()).to_vec().into(),
            Self::Email => account_name::normalize_account_name(&String::from_utf8_lossy(&raw)).into_bytes().into(),
            Self::Mailbox => account_name::canonical_mailbox(&String::from_utf8_lossy(&raw)).into_bytes().into(),
            Self::Phone(_) if raw.trim_ascii().is_empty() => Cow::default(),
            Self::Phone(default_region) => phone::parse_phone_number(&raw, default_region)?.e164.into(),
            Self::PhoneType => phone_type::normalize_line_type(&raw).into(),
            Self::TimeOfDay => local_time::normalize_time_of_day(&raw)?,
            Self::Weekday => weekday::WEEKDAYS[weekday::parse_weekday(&raw)?].as_bytes().into(),
            Self::Asn => geoip::normalize_asn(&raw)?.into(),
            Self::Text | Self::PhonePrefix => raw,
        }))
    }

    /// Returns whether values of this kind come from a clock.
    pub fn is_time(self) -> bool {
        matches!(self, Self::TimeOfDay | Self::Weekday)
    }

    /// Returns whether values of this kind must never appear in clear text in a key, log or metric.
    pub fn is_private(self) -> bool {
        matches!(self, Self::Secret | Self::Email | Self::Mailbox | Self::Phone(_) | Self::PhonePrefix)
    }

    /// Formats a value for display. A private value keeps only enough for someone who knows it to recognise it.
    pub fn mask(self, normalized: &NormalizedValue<'_>) -> String {
        let NormalizedValue::Text(text) = normalized else {
            return normalized.to_string();
        };
        let printable = |bytes: &[u8]| NormalizedValue::Text(bytes.into()).to_string();
        let without_last = |hidden_bytes: usize| printable(&text[..text.len().saturating_sub(hidden_bytes)]);
        match self {
            // A short phone number shows fewer of its last digits, so that most of it stays hidden.
            Self::Phone(_) if text.len() < 11 => {
                format!("{}******{}", without_last(8), printable(&text[text.len().saturating_sub(2)..]))
            }
            Self::Phone(_) => format!("{}****{}", without_last(8), printable(&text[text.len() - 4..])),
            Self::PhonePrefix => format!("{}****", without_last(4)),
            Self::Email | Self::Mailbox => {
                let (user, domain) = text.split_at(memchr::memrchr(b'@', text).unwrap_or(text.len()));
                format!(
                    "{}***{}",
                    printable(user.get(..1).filter(|_| user.len() > 2).unwrap_or_default()),
                    printable(domain)
                )
            }
            Self::Secret => "****".into(),
            _ => normalized.to_string(),
        }
    }
}

pub fn mask_phone(e164: &str) -> String {
    AttributeKind::Phone(None).mask(&NormalizedValue::Text(e164.as_bytes().into()))
}

fn strip_auth_scheme(credential: &[u8]) -> &[u8] {
    match credential.iter().position(u8::is_ascii_whitespace) {
        Some(end) if credential[..end].iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'-') => {
            credential[end..].trim_ascii()
        }
        None if AUTH_SCHEMES.iter().any(|scheme| credential.eq_ignore_ascii_case(scheme)) => &[],
        _ => credential,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_values_are_normalized_and_masked() {
        for (kind, raw, expected, masked) in [
            (AttributeKind::Secret, "bearer  Abc ", "Abc", "****"),
            (AttributeKind::Secret, "Abc", "Abc", "****"),
            (AttributeKind::Secret, "Bearer ", "", "****"),
            (AttributeKind::Email, "\u{3000}Straße@Example.COM ", "strasse@example.com", "s***@example.com"),
            (AttributeKind::Email, "STRAẞE", "strasse", "s***"),
            (AttributeKind::Email, "Ａｄａ", "ada", "a***"),
            (AttributeKind::Email, "Jo", "jo", "***"),
            (AttributeKind::Mailbox, "A.da＋x+y@Example.com.", "a.da@example.com", "a***@example.com"),
            (AttributeKind::Mailbox, "a.d.a+x@googlemail.com", "ada@gmail.com", "a***@gmail.com"),
            (AttributeKind::Mailbox, "+15550123@example.com", "+15550123@example.com", "+***@example.com"),
            (AttributeKind::Mailbox, "ada+x", "ada+x", "a***"),
            (AttributeKind::Phone(None), "+86 138 0013 8000", "+8613800138000", "+86138****8000"),
            (AttributeKind::Phone(None), "+683 7012", "+6837012", "******12"),
            (AttributeKind::PhonePrefix, "+861380013", "+861380013", "+86138****"),
        ] {
            let normalized = kind.normalize(raw.as_bytes().into()).unwrap();
            assert_eq!((normalized.to_string().as_str(), kind.mask(&normalized).as_str()), (expected, masked));
        }
    }
}
