//! Tests that the most refused clients, the search and the metrics show whom shadow limits would refuse.

use serde_json::{Value, json};
use tidegate_testkit::e2e::{
    grpc::{GrpcClient, parse_descriptor},
    in_parallel,
    tidegate::TidegateProcess,
};

use super::{await_answer, columns, get, on_redis_and_cluster, send, start_instances};

const POLICY: &str = "
domain: quickstart
attributes: { user: {}, api_key: { type: secret } }
rules:
  - { name: trial, key: user, limits: [{ fixed: 0/day, shadow: true }, { fixed: 0/week, shadow: true }] }
  - { name: both, key: api_key, limits: [{ fixed: 1/day }, { fixed: 1/week, shadow: true }] }
  - { name: keyless, when: { method: PUT }, shadow: true, limits: [{ fixed: 0/day }] }
  - { name: tagging, key: user, limits: [{ fixed: 0/day, action: tag, shadow: true }] }
";

fn listed(fleet: &Value) -> Value {
    columns(&fleet["most_refused"], &["rule", "shadow", "label", "last_5m"])
}

#[test]
fn each_of_forty_clients_is_listed_and_found_on_any_instance() {
    on_redis_and_cluster(|url| {
        let instances = start_instances::<2>(POLICY, url);
        let users = (10..50).map(|number| format!("u{number}"));
        for (user, instance) in users.clone().flat_map(|user| instances.each_ref().map(|one| (user.clone(), one))) {
            assert_eq!(instance.verdict(&json!({ "user": user })), "allow");
        }
        let sorted = |fleet: &Value| {
            let mut rows = listed(fleet).as_array().unwrap().clone();
            rows.sort_by_key(Value::to_string);
            rows.into()
        };
        let expected = users.map(|user| json!(["trial", true, format!("user={user}"), 2])).collect();
        await_answer(&instances[0], "/v1/fleet", sorted, &expected);

        let (_, found) = instances[0].run_admin(&["inspect", "user=u49"]);
        assert!(found.contains("WOULD REFUSE IN 5 MINUTES") && !found.contains("REFUSED IN"), "{found}");
        let domain = &get(&instances[0], "/v1/status")["domains"][0];
        assert_eq!((&domain["most_refused"], domain["would_refuse"].as_array().unwrap().len()), (&json!([]), 40));
        for name in ["tidegate_shadow_refusals_total", "tidegate_shadow_clients"] {
            assert_eq!(instances[1].metric(&format!(r#"{name}{{domain="quickstart",rule="trial"}}"#)), Some(40));
        }
    });
}

#[test]
fn a_request_that_a_real_and_a_shadow_limit_refuse_shows_under_both() {
    on_redis_and_cluster(|url| {
        let [instance] = start_instances(POLICY, url);
        send(&instance, &json!({ "api_key": "sk-private" }), 4);
        send(&instance, &json!({ "method": "PUT", "ip": "192.0.2.1" }), 1);
        let fleet = get(&instance, "/v1/fleet");
        let key = &fleet["most_refused"][0]["label"];
        assert_eq!(
            listed(&fleet),
            json!([["both", false, key, 3], ["both", true, key, 3], ["keyless", true, "ip=192.0.2.1", 1]])
        );
        assert!(!fleet.to_string().contains("sk-private"));
    });
}

#[test]
fn a_flood_in_shadow_mode_pushes_out_no_real_refusal() {
    let instance = TidegateProcess::on_memory(POLICY);
    send(&instance, &json!({ "api_key": "sk-private" }), 2);
    in_parallel(2500, 8, |index| instance.verdict(&json!({ "user": format!("u{}", index / 2) })));
    let rows = columns(&get(&instance, "/v1/fleet")["most_refused"], &["rule", "shadow"]);
    assert_eq!((&rows[0], rows.as_array().unwrap().len()), (&json!(["both", false]), 501));
}

#[test]
fn a_descriptor_tree_lists_its_real_and_its_shadow_refusals() {
    let instance = TidegateProcess::on_memory(
        "domain: quickstart\ndescriptors:
          - { key: user, rate_limit: { unit: year, requests_per_unit: 2 } }
          - { key: team, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 1 } }
          - { key: X-Api-Key, rate_limit: { unit: year, requests_per_unit: 0 } }",
    );
    for _ in 0..3 {
        GrpcClient::connect(instance.grpc_port).should_rate_limit(["user=ada", "team=a"].map(parse_descriptor).into());
    }
    assert_eq!(
        listed(&get(&instance, "/v1/fleet")),
        json!([["user", false, "user=ada", 1], ["team", true, "team=a", 2]])
    );
    assert_eq!(instance.metric(r#"tidegate_shadow_clients{domain="quickstart",rule="team"}"#), Some(1));

    GrpcClient::connect(instance.grpc_port).should_rate_limit(vec![parse_descriptor("X-Api-Key=sk-private")]);
    let fleet = get(&instance, "/v1/fleet").to_string();
    assert!(fleet.contains("X-Api-Key=#") && !fleet.contains("sk-private"), "{fleet}");
}
