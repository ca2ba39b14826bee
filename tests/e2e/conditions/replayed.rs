//! Tests that `replay` takes the time of conditions from the log, and reads the files beside the policy.

use serde_json::json;
use tidegate_testkit::e2e::{mmdb::mmdb_bytes, tidegate::run_tidegate_cli};

use super::folder_with;

#[test]
fn replay_uses_the_logs_clock_and_the_policys_files() {
    let policy = "
timezone: Europe/Berlin
geoip: c.mmdb
lists: { known: { file: known.txt } }
routes: { user: '/users/{id}' }
rules:
  - name: night
    when: { time: 22:00-06:00, weekday: [sat, sun], ip.country: FR, route.id: { regex: '\\d+' } }
    unless: { ip: { in: known } }
    limits: [{ fixed: 0/day }]
";
    let lines = [
        ("2027-01-01T22:59:00Z", "192.0.2.1", "/users/1"),
        ("2027-01-01T23:00:00Z", "192.0.2.1", "/users/1"),
        ("2027-01-02T04:59:00Z", "192.0.2.1", "/users/2"),
        ("2027-01-02T04:59:00Z", "192.0.2.1", "/users/me"),
        ("2027-01-02T04:59:00Z", "192.0.2.2", "/users/1"),
        ("2027-01-02T05:00:00Z", "192.0.2.1", "/users/1"),
    ];
    let log = lines.map(|(time, ip, path)| format!("{}\n", json!({ "time": time, "ip": ip, "path": path }))).concat();
    let database = mmdb_bytes("Test", &[("192.0.2.0/24", json!({ "country_code": "FR" }))]);
    let folder = folder_with(policy, &[("c.mmdb", &database), ("known.txt", b"192.0.2.2"), ("a.log", log.as_bytes())]);
    let (code, report) = run_tidegate_cli(folder.path(), &["replay", "--config", "policy.yaml", "a.log"]);
    assert!(code == 0 && report.contains("6 requests, 2 refused"), "{report}");
}
