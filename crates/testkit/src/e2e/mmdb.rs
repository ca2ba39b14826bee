//! Writes a small database in the MaxMind DB format, with 32-bit records and IPv4 networks under `::/96`.

use std::net::IpAddr;

use serde_json::{Value, json};

const METADATA_MARKER: &[u8] = b"\xab\xcd\xefMaxMind.com";
const DATA_SEPARATOR_BYTES: usize = 16;
const BUILD_EPOCH: u32 = 1_800_000_000;

// A value starts with its type in three bits and its size in five. An extended type follows in a byte of its own.
const TEXT: u8 = 2 << 5;
const UINT16: u8 = 5 << 5;
const UINT32: u8 = 6 << 5;
const MAP: u8 = 7 << 5;
const EXTENDED_UINT64: u8 = 2;
const EXTENDED_LIST: u8 = 4;

#[derive(Clone, Copy)]
enum Record {
    Empty,
    Node(usize),
    Data(usize),
}

/// Returns a database that maps each network to its value. The networks must not overlap.
pub fn mmdb_bytes(database_type: &str, networks: &[(&str, Value)]) -> Vec<u8> {
    let (mut nodes, mut data) = (vec![[Record::Empty; 2]], Vec::new());
    for (network, value) in networks {
        let (address, length) = network.split_once('/').unwrap();
        let (bits, length) = match (address.parse().unwrap(), length.parse::<u32>().unwrap()) {
            (IpAddr::V4(address), length) => (address.to_bits().into(), 96 + length),
            (IpAddr::V6(address), length) => (address.to_bits(), length),
        };
        let side = |depth: u32| usize::from(bits >> (127 - depth) & 1_u128 == 1);
        let last = (0..length - 1).fold(0, |node, depth| {
            if let Record::Node(next) = nodes[node][side(depth)] {
                return next;
            }
            nodes[node][side(depth)] = Record::Node(nodes.len());
            nodes.push([Record::Empty; 2]);
            nodes.len() - 1
        });
        nodes[last][side(length - 1)] = Record::Data(data.len());
        encode(value, &mut data);
    }
    let number = |record: &Record| match *record {
        Record::Node(index) => index,
        Record::Empty => nodes.len(),
        Record::Data(offset) => nodes.len() + DATA_SEPARATOR_BYTES + offset,
    };
    let tree: Vec<_> = nodes.iter().flatten().flat_map(|it| u32::try_from(number(it)).unwrap().to_be_bytes()).collect();
    let mut file = [&tree[..], &[0; DATA_SEPARATOR_BYTES], &data, METADATA_MARKER].concat();
    let metadata = json!({
        "database_type": database_type, "description": {}, "languages": [], "node_count": nodes.len(),
    });
    let map_start = file.len();
    encode(&metadata, &mut file);
    // The format fixes the types of these numbers, which JSON cannot express.
    for (key, number) in [
        ("binary_format_major_version", &[UINT16 | 1, 2][..]),
        ("binary_format_minor_version", &[UINT16]),
        ("ip_version", &[UINT16 | 1, 6]),
        ("record_size", &[UINT16 | 1, 32]),
        ("build_epoch", &[&[4, EXTENDED_UINT64][..], &BUILD_EPOCH.to_be_bytes()].concat()),
    ] {
        encode(&json!(key), &mut file);
        file.extend(number);
        file[map_start] += 1;
    }
    file
}

/// Encodes texts, maps and lists of fewer than 29 items, and numbers of up to 32 bits. A number from 2^15 to 2^16
/// gets the narrower type, as some writers give it.
fn encode(value: &Value, output: &mut Vec<u8>) {
    let size = |size: usize| u8::try_from(size).ok().filter(|&size| size < 29).unwrap();
    match value {
        Value::String(text) => output.extend([TEXT | size(text.len())].iter().chain(text.as_bytes())),
        Value::Number(number) => match u32::try_from(number.as_u64().unwrap()).unwrap().to_be_bytes() {
            [0, 0, high, low] if high > 0x7f => output.extend([UINT16 | 2, high, low]),
            bytes => output.extend([UINT32 | 4].iter().chain(&bytes)),
        },
        Value::Object(entries) => {
            output.push(MAP | size(entries.len()));
            for (key, value) in entries {
                encode(&json!(key), output);
                encode(value, output);
            }
        }
        Value::Array(items) => {
            output.extend([size(items.len()), EXTENDED_LIST]);
            for item in items {
                encode(item, output);
            }
        }
        Value::Null | Value::Bool(_) => panic!("{value} is not needed in a test's database"),
    }
}
