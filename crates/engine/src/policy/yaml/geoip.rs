//! Reads a policy's `geoip` section, which provides the attributes `ip.country` and `ip.asn`.

use std::sync::Arc;

use super::node::YamlNode;
use crate::{
    policy::{DataFileContent, DataFiles, Diagnostic, data_files::DataFileFormat},
    request::{AttributeKind, AttributeSchema, AttributeSource, GeoipDatabase, GeoipField},
};

const FIELDS: [(GeoipField, &str, AttributeKind); 2] =
    [(GeoipField::Country, "country", AttributeKind::Country), (GeoipField::Asn, "asn", AttributeKind::Asn)];

/// Takes `{ country: FILE, asn: FILE }`, or a list of files that each provide whatever they have.
pub fn read_geoip(node: &YamlNode, files: &DataFiles, schema: &mut AttributeSchema) -> Result<(), Diagnostic> {
    let loaded = load_databases(node, files, schema);
    // After an error both attributes are still declared, so that references to them do not cause further errors.
    for (field, name, kind) in FIELDS {
        if loaded.is_err() || schema.geoip_databases.iter().any(|(provided, _)| *provided == field) {
            schema.provide(&format!("ip.{name}"), kind, AttributeSource::Geoip(field));
        }
    }
    loaded
}

fn load_databases(node: &YamlNode, files: &DataFiles, schema: &mut AttributeSchema) -> Result<(), Diagnostic> {
    let named: Vec<_> = if node.is_map() {
        let fields = node.fields("`geoip`", &FIELDS.map(|(_, name, _)| name))?;
        FIELDS
            .iter()
            .flat_map(|&(field, name, _)| fields.list(name).iter().map(move |file| (file, Some(field))))
            .collect()
    } else {
        node.items().iter().map(|file| (file, None)).collect()
    };
    if named.is_empty() {
        return Err(node.error("`geoip` names no file", "write `geoip: { country: GeoLite2-Country.mmdb }`"));
    }
    for (node, wanted) in named {
        let file = node.trimmed_text("the path of an `.mmdb` file")?;
        let parse = |bytes| parse_database(bytes, wanted, file, node);
        if let DataFileContent::Geoip { database, fields } =
            files.load((file, node.at), DataFileFormat::Geoip(wanted), parse)?
        {
            schema.geoip_databases.extend(fields.into_iter().map(|field| (field, database.clone())));
        }
    }
    Ok(())
}

fn parse_database(
    bytes: Vec<u8>,
    wanted: Option<GeoipField>,
    file: &str,
    node: &YamlNode,
) -> Result<DataFileContent, Diagnostic> {
    let database = GeoipDatabase::from_bytes(bytes).map_err(|error| {
        node.error(format!("{file} is not a whole `.mmdb` file: {error}"), "download it again, and unpack it")
    })?;
    let candidates = || FIELDS.iter().filter(|(field, ..)| wanted.is_none_or(|wanted| wanted == *field));
    let fields: Vec<_> = candidates().map(|&(field, ..)| field).filter(|&field| database.provides(field)).collect();
    if fields.is_empty() {
        let names = candidates().map(|&(_, name, _)| name).collect::<Vec<_>>().join(" or ");
        let message = format!("{file} is a {database:?} database, and gives no {names}");
        return Err(node.error(message, "use a Country or City database for `country`, and an ASN database for `asn`"));
    }
    Ok(DataFileContent::Geoip { database: Arc::new(database), fields })
}
