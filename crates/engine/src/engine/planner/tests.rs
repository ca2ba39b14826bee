//! Tests the planner with a policy alone, without an engine, a store or an async runtime.

use super::*;
use crate::{engine::BlockCondition, limit::Money, policy, request::RequestField, store::CounterPlacement};

const POLICY_YAML: &str = "
domain: shop
attributes: { user: {} }
rules:
  - name: api
    key: user
    limits:
      - { rate: 10/s, burst: 4, refund_on: 5xx }
      - { budget: 50/day, cost: 0.25, lease: 1 }
";

fn load_policy() -> Policy {
    let (loaded, diagnostics) = policy::parse_policy(POLICY_YAML);
    loaded.unwrap_or_else(|| panic!("{diagnostics:#?}")).policy
}

fn request_from(user: &str) -> Request<'_> {
    Request {
        supplied_attributes: [RequestField::new(b"user", user.as_bytes())].into_iter().collect(),
        ..Request::default()
    }
}

fn plan_test_request<'p>(
    policy: &'p Policy,
    request: &Request<'_>,
    overrides: &OperatorOverrides,
) -> PlannedRequest<'p> {
    plan_request(policy, request, overrides, &KeyedHasher::new(b"secret"), false)
}

#[test]
fn the_same_inputs_give_the_same_charge_plan_and_no_ticket() {
    let (policy, request, overrides) = (load_policy(), request_from("ann"), OperatorOverrides::default());
    let charge_plan = plan_test_request(&policy, &request, &overrides).charge_plan;

    let charges: Vec<_> = charge_plan
        .charges
        .iter()
        .map(|charge| (charge.key.limit_name(), charge.cost, charge.algorithm.capacity(), charge.needs_receipt))
        .collect();
    assert_eq!(charges, [("shop:api:rate.1s", 1, 5, true), ("shop:api:budget.1d.cost", 250_000, 50_000_000, false)]);
    assert_eq!((charge_plan.mode, &charge_plan.ticket_key_and_lifetime), (ChargePlanMode::Decide, &None));
    assert_eq!(plan_test_request(&policy, &request, &overrides).charge_plan, charge_plan);
}

#[test]
fn a_lowered_ceiling_reaches_both_the_charge_and_the_limit_status() {
    let (policy, request) = (load_policy(), request_from("ann"));
    let overrides = OperatorOverrides::default();
    overrides.limits.set_budget_ceiling(&policy.rules[0].limits[1].counter_prefix, Some(2 * Money::MICROS_PER_UNIT));
    let planned = plan_test_request(&policy, &request, &overrides);

    let amounts: Vec<_> =
        planned.pending_decision.limit_statuses.iter().map(|status| status.effective.amount()).collect();
    assert_eq!(amounts, [10, 2_000_000]);
    let budget = &planned.charge_plan.charges[1];
    assert_eq!((budget.algorithm.capacity(), budget.placement), (2_000_000, CounterPlacement::Home));
    let unchanged = plan_test_request(&policy, &request, &OperatorOverrides::default());
    assert_eq!(unchanged.charge_plan.charges[1].placement, CounterPlacement::Leased(Money::MICROS_PER_UNIT));
}

#[test]
fn a_negative_cost_is_noted_and_leaves_later_charge_plans_unchanged() {
    let (policy, overrides) = (load_policy(), OperatorOverrides::default());
    let credit = Request {
        descriptor_costs: [Cost { amount: 1, is_refund: true }].into_iter().collect(),
        ..request_from("ann")
    };
    assert_eq!(plan_test_request(&policy, &credit, &overrides).notes.rules_with_negative_costs, [0]);
    assert!(!plan_test_request(&policy, &request_from("ann"), &overrides).charge_plan.charges[1].refundable);
}

#[test]
fn a_blocked_request_is_refused_with_no_charges() {
    let digest = KeyedHasher::new(b"secret").digest(b"ann").as_ref().into();
    let block = vec![BlockCondition::Digest { attribute: "user".into(), digest }];
    let (policy, overrides) = (load_policy(), OperatorOverrides::default());
    overrides.change_blocks(&policy.domain, |blocks| blocks.add(&block));

    let blocked = plan_test_request(&policy, &request_from("ann"), &overrides).charge_plan;
    assert_eq!((blocked.mode, blocked.charges.len()), (ChargePlanMode::Refused, 0));
    assert_eq!(plan_test_request(&policy, &request_from("bob"), &overrides).charge_plan.mode, ChargePlanMode::Decide);
}
