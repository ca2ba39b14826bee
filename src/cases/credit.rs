//! Reads and applies a step that tops up a balance, as `tidegate credit` does.

use tidegate_engine::{
    engine::{Credit, Domain, Engine},
    policy::{self, Diagnostic, Limit, Policy, YamlFields, YamlNode},
    request::{AttributeId, RequestAttributes},
    store::StoreStack,
};

use super::{read_rule, read_with, request::RequestTemplate};

pub struct CaseCredit {
    rule_name: String,
    client: RequestTemplate,
    key_ids: Vec<AttributeId>,
    /// The amount is in millionths of a currency unit.
    amount: i64,
}

impl CaseCredit {
    pub fn read(node: &YamlNode, fields: &YamlFields<'_>, policy: &Policy) -> Result<Self, Diagnostic> {
        let rule_node = fields.require("rule", "name the rule that has the balance")?;
        let rule = read_rule(rule_node, policy)?;
        if !rule.limits.iter().any(Limit::is_balance) {
            return Err(rule_node.error(format!("the rule `{}` has no `balance`", rule.name), "name one that has"));
        }
        let mut client = RequestTemplate::default();
        for (key, value) in node.entries("a value for each part of the rule's key")? {
            client.add_attribute(key, value, &policy.schema, &[])?;
        }
        let request = client.to_engine_request();
        let attributes = RequestAttributes::new(&policy.schema, &request);
        let key_ids = rule.key.iter().map(|choices| {
            choices.iter().copied().find(|&id| attributes.get(id).is_ok_and(|values| !values.is_empty())).ok_or_else(
                || {
                    let name = policy.schema.describe_alternatives(choices);
                    node.error(format!("the rule `{}` counts by `{name}`", rule.name), "give it a valid value")
                },
            )
        });
        let key_ids = key_ids.collect::<Result<_, _>>()?;
        let amount =
            read_with(fields.require("add", "add an amount such as `add: 100`")?, "an amount", policy::parse_money)?;
        Ok(Self { rule_name: rule.name.clone(), client: client.clone(), key_ids, amount: amount.0.cast_signed() })
    }

    /// Returns `None` if the balance cannot take the amount. No two credits of a case may have the same `id`.
    pub async fn apply(&self, engine: &Engine, stores: &StoreStack, domain: &Domain, id: &str) -> Option<()> {
        let request = self.client.to_engine_request();
        let attributes = RequestAttributes::new(&domain.policy.schema, &request);
        let mut counters = engine.find_counters(domain, &attributes, &self.key_ids);
        counters.retain(|counter| counter.limit_status.rule.name == self.rule_name);
        // The rule's other counters are read too, because they may have recorded the client's plan.
        let counters = engine.read_counters(counters).await.ok()?;
        let balance = counters.iter().find(|counter| counter.limit_status.limit.is_balance())?;
        Credit { amount: self.amount, id }.apply(stores, balance).await.ok().map(drop)
    }
}
