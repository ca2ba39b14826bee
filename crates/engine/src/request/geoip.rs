//! Looks up an address's country and autonomous system in a MaxMind DB (`.mmdb`) file.

use std::{borrow::Cow, fmt, net::IpAddr};

use maxminddb::{LookupResult, MaxMindDbError, PathElement::Key, Reader, WithinOptions};
use serde_json::Value;

/// A database provides a field if one of this many first networks has it.
const NETWORKS_SAMPLED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GeoipField {
    Country,
    Asn,
}

pub struct GeoipDatabase(Reader<Vec<u8>>);

impl GeoipDatabase {
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, MaxMindDbError> {
        Reader::from_source(bytes).map(Self)
    }

    pub fn built_at_unix_seconds(&self) -> u64 {
        self.0.metadata().build_epoch
    }

    pub fn provides(&self, field: GeoipField) -> bool {
        let networks = self.0.networks(WithinOptions::default()).into_iter().flatten();
        networks.take(NETWORKS_SAMPLED).map_while(Result::ok).any(|record| read_field(&record, field).is_some())
    }

    pub fn look_up(&self, address: IpAddr, field: GeoipField) -> Option<Cow<'_, [u8]>> {
        read_field(&self.0.lookup(address).ok()?, field)
    }
}

/// Tries the layout of MaxMind and DB-IP, and then the flat ones of IPinfo.
fn read_field<'d>(record: &LookupResult<'d, Vec<u8>>, field: GeoipField) -> Option<Cow<'d, [u8]>> {
    let text = |path: &[_]| Some(record.decode_path::<&str>(path).ok()??.as_bytes().into());
    match field {
        GeoipField::Country => text(&[Key("country"), Key("iso_code")])
            .or_else(|| text(&[Key("registered_country"), Key("iso_code")]))
            .or_else(|| text(&[Key("country_code")]))
            .or_else(|| text(&[Key("country")]).filter(|code: &Cow<'_, [u8]>| code.len() == 2)),
        GeoipField::Asn => {
            // Writers differ in the width of the integer, and a `Value` takes any.
            let number = record.decode_path::<Value>(&[Key("autonomous_system_number")]).ok().flatten();
            let number = number.as_ref().and_then(Value::as_u64);
            number.map(|number| number.to_string().into_bytes().into()).or_else(|| text(&[Key("asn")]))
        }
    }
}

impl fmt::Debug for GeoipDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.metadata().database_type)
    }
}

/// Returns the digits of an autonomous system's number, which may be written as `AS64500`.
pub fn normalize_asn(raw: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(raw).ok()?.trim().to_ascii_uppercase();
    Some(text.strip_prefix("AS").unwrap_or(&text).trim_start().parse::<u32>().ok()?.to_string().into())
}
