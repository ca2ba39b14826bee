//! Tests `ip.country` and `ip.asn`.

use serde_json::json;
use tidegate_testkit::e2e::{mmdb::mmdb_bytes, tidegate::TidegateProcess};

use super::{replace_file, start_with, validate};

const RULES: &str = "
block: { ip.asn: [AS64500, as64501, 396982] }
rules: [{ name: abroad, unless: { ip.country: [de, AQ] }, key: [ip.country|ip], limits: [{ sliding: 1/day }] }]
";

fn countries(of_first_network: &str) -> Vec<u8> {
    let networks = [
        (
            "192.0.2.0/24",
            json!({ "country": { "iso_code": of_first_network }, "registered_country": { "iso_code": "US" } }),
        ),
        ("198.51.100.0/24", json!({ "registered_country": { "iso_code": "FR" } })),
        ("2001:db8::/32", json!({ "country_code": "FR" })),
    ];
    mmdb_bytes("Test-Country", &networks)
}

fn systems() -> Vec<u8> {
    let networks = [
        ("203.0.113.0/25", json!({ "autonomous_system_number": 64500 })),
        ("2001:dba::/32", json!({ "autonomous_system_number": 396_982 })),
        ("2001:db9::/32", json!({ "asn": "AS64501" })),
    ];
    mmdb_bytes("Test-ASN", &networks)
}

fn verdicts<const N: usize>(instance: &TidegateProcess, addresses: [&str; N]) -> [String; N] {
    addresses.map(|ip| instance.verdict(&json!({ "ip": ip })))
}

#[test]
fn rules_test_and_count_by_country_and_network_operator() {
    for geoip in ["{ country: c.mmdb, asn: a.mmdb }", "[a.mmdb, c.mmdb]"] {
        let instance =
            start_with(&format!("geoip: {geoip}{RULES}"), &[("c.mmdb", &countries("DE")), ("a.mmdb", &systems())]);
        assert_eq!(
            verdicts(&instance, ["192.0.2.1", "192.0.2.1", "64:ff9b::192.0.2.1", "::ffff:192.0.2.1"]),
            ["allow"; 4]
        );
        assert_eq!(verdicts(&instance, ["198.51.100.1", "2001:db8::1"]), ["allow", "reject"], "both are in France");
        assert_eq!(verdicts(&instance, ["10.0.0.1", "10.0.0.2", "10.0.0.1"]), ["allow", "allow", "reject"]);
        assert_eq!(
            verdicts(&instance, ["203.0.113.1", "2001:db9::1", "2001:dba::1", "203.0.113.200"]),
            ["block", "block", "block", "allow"]
        );
        let explained = instance.run_admin(&["explain", "quickstart", "ip=198.51.100.9"]).1;
        assert!(explained.contains("ip.country=FR"), "{explained}");
    }
}

#[test]
fn a_changed_database_is_loaded_and_a_broken_one_is_not() {
    let instance =
        start_with(&format!("geoip: [a.mmdb, c.mmdb]{RULES}"), &[("c.mmdb", &countries("FR")), ("a.mmdb", &systems())]);
    assert_eq!(verdicts(&instance, ["192.0.2.1"; 2]), ["allow", "reject"]);
    let german = countries("DE");
    replace_file(&instance, "c.mmdb", &german, "success");
    for broken in [&german[..german.len() / 2], b""] {
        replace_file(&instance, "c.mmdb", broken, "failure");
        assert_eq!(verdicts(&instance, ["192.0.2.1"; 2]), ["allow"; 2]);
    }
    let built = format!("tidegate_geoip_build_timestamp_seconds{{file=\"{}/c.mmdb\"}}", instance.folder().display());
    assert_eq!(instance.metric(&built), Some(1_800_000_000));
}

#[test]
fn validate_names_a_wrong_or_missing_database() {
    for (geoip, expected) in [
        ("geoip: { country: a.mmdb, asn: a.mmdb }", "a.mmdb is a Test-ASN database, and gives no country"),
        ("geoip: { asn: a.mmdb }", "`geoip: { country: FILE.mmdb }`"),
        ("geoip: [a.mmdb, policy.yaml]", "policy.yaml is not a whole `.mmdb` file"),
        ("geoip: [a.mmdb, gone.mmdb]", "gone.mmdb cannot be read"),
    ] {
        let (code, output) = validate(&format!("{geoip}{RULES}"), &[("a.mmdb", &systems())]);
        assert!(code == 1 && output.lines().all(|line| line.contains(expected)), "{geoip}: {output}");
    }
}
