//! How a request is read, which rules it meets, and why it does not meet the others.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    AdminError, counters,
    subject::{self, Named},
};
use crate::{
    engine::{Decision, Domain, Engine, Standing},
    policy::{Condition, Flaw, Policy, Rule, Selection},
    request::{Attribute, AttributeId, Attributes, Body, Cost, Field, Kind, Request, Unusable},
};

/// Attributes by name, or a request as a proxy would pass it on, or some of both.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Question {
    pub domain: String,
    pub attributes: Named,
    /// Each `Name: value`.
    pub headers: Vec<String>,
    pub body: Option<String>,
    pub cost: Option<u64>,
}

/// It charges nothing. Unless the store `is_live`, its counters mean nothing and are left out.
pub async fn explain(
    engine: &Engine,
    domain: &Domain,
    question: &Question,
    is_live: bool,
) -> Result<Value, AdminError> {
    let (policy, request) = (&domain.policy, request_of(question)?);
    let decision = engine.decide(domain, &request).await?;
    let attributes = Attributes::new(&policy.schema, &request);
    let orders = engine.domains.orders(domain);
    let selection = match orders.map(|orders| orders.block(&attributes, &policy.schema, &engine.digester)) {
        Some(Ok(true)) => None,
        _ => Some(policy.select(&attributes)),
    };
    let rules = policy.rules.iter().enumerate().map(|(index, rule)| {
        let why_not = why_not(policy, index, selection.as_ref(), &attributes);
        let (key, of_rule) =
            (policy.describe_key(Some(rule), &request), standings_of(&decision, index).filter(|_| is_live));
        let describe = |standing| {
            let mut counter = counters::describe(standing, &key);
            counter["fits"] = (!standing.is_over()).into();
            counter
        };
        let (key, counters) = (why_not.is_none().then_some(&key), of_rule.map(describe).collect::<Value>());
        json!({ "name": rule.name, "applies": why_not.is_none(), "reason": why_not, "key": key, "counters": counters })
    });
    let refusal = decision.refusal.as_ref();
    Ok(json!({
        "decision": decision.verdict().name(),
        "rule": refusal.and_then(|refusal| refusal.rule).map(|(_, rule)| &rule.name),
        "message": refusal.map(|refusal| &refusal.message),
        "retry_after": refusal.and_then(|refusal| refusal.retry_after),
        "tags": decision.tags(),
        "attributes": policy.schema.iter().map(|(id, attribute)| as_read(id, attribute, &attributes)).collect::<Value>(),
        "ignored": question.attributes.keys().filter(|name| policy.schema.find(name).is_none()).collect::<Vec<_>>(),
        "rules": rules.collect::<Value>(),
    }))
}

fn standings_of<'d>(decision: &'d Decision<'_>, rule: usize) -> impl Iterator<Item = &'d Standing<'d>> {
    decision.standings.iter().filter(move |standing| standing.rule_index == rule)
}

fn request_of(question: &Question) -> Result<Request<'_>, AdminError> {
    let headers = question.headers.iter().map(|line| {
        let (name, value) =
            line.split_once(':').ok_or_else(|| AdminError::BadRequest("write each header as `Name: value`".into()))?;
        Ok(Field::new(name.trim().as_bytes(), value.trim().as_bytes()))
    });
    Ok(Request {
        headers: headers.collect::<Result<_, AdminError>>()?,
        body: question.body.as_ref().map_or(Body::None, |body| Body::Whole(body.as_bytes())),
        costs: question.cost.map(Cost::of).into_iter().collect(),
        dry_run: true,
        ..subject::request_with(&question.attributes)
    })
}

/// Whoever asks has given the values, so only secrets are masked.
fn as_read(id: AttributeId, attribute: &Attribute, attributes: &Attributes<'_>) -> Value {
    let kind = if attribute.kind == Kind::Secret { Kind::Secret } else { Kind::Text };
    let (value, state) = match attributes.get(id) {
        Ok([]) => (None, "missing"),
        Ok(values) => (Some(values.iter().map(|value| kind.mask(&value.datum)).collect::<Vec<_>>().join(", ")), "read"),
        Err(Unusable::Unreadable(_)) => (None, "unreadable"),
        Err(Unusable::Ambiguous(_)) => (None, "ambiguous"),
    };
    json!({ "name": attribute.name, "value": value, "state": state })
}

/// `selection` is `None` where an operator's block leaves no rule a say.
fn why_not(
    policy: &Policy,
    index: usize,
    selection: Option<&Selection<'_, '_>>,
    attributes: &Attributes<'_>,
) -> Option<String> {
    let rule = &policy.rules[index];
    let matches = match selection {
        None => return Some("an operator has blocked the request".into()),
        Some(Selection::Blocked) => return Some("the request is on the `block` list".into()),
        Some(&Selection::Doubtful(unusable)) => return Some(Flaw::from(unusable).describe(&policy.schema)),
        Some(Selection::Rules { matches, .. }) => matches,
    };
    let replaces_it = |other: &&Rule| {
        !other.shadow && other.replaces.contains(&index) && matches!(other.key_for(attributes), Ok(Some(_)))
    };
    Some(match rule.key_for(attributes) {
        Ok(None) => why_unmatched(policy, rule, attributes),
        Err(flaw) => flaw.describe(&policy.schema),
        Ok(Some(_)) if matches.binary_search_by_key(&index, |found| found.rule).is_ok() => return None,
        Ok(Some(_)) => match policy.rules.iter().find(replaces_it) {
            Some(other) => format!("`{}` replaces it", other.name),
            None => "the request is on the `allow` list".into(),
        },
    })
}

fn why_unmatched(policy: &Policy, rule: &Rule, attributes: &Attributes<'_>) -> String {
    let is_missing = |id: &AttributeId| attributes.get(*id).is_ok_and(<[_]>::is_empty);
    if let Some(when) = rule.when.as_ref().filter(|when| when.holds(attributes) == Ok(false)) {
        let name =
            |id: AttributeId| format!("{}{}", policy.schema[id].name, if is_missing(&id) { " (missing)" } else { "" });
        return format!(
            "`when` does not match {}",
            nearest_miss(when, attributes).into_iter().map(name).collect::<Vec<_>>().join(", ")
        );
    }
    match rule.key.iter().find(|choices| choices.iter().all(is_missing)) {
        Some(choices) if rule.unless.holds(attributes) != Ok(true) => {
            format!("its key needs {}", policy.schema.either(choices))
        }
        _ => "`unless` matches".into(),
    }
}

/// The attributes that fail, in the alternative where the fewest do.
fn nearest_miss(condition: &Condition, attributes: &Attributes<'_>) -> Vec<AttributeId> {
    let failures = condition.alternatives.iter().map(|tests| {
        let failing = tests.iter().filter(|(id, patterns)| {
            attributes.get(*id).is_ok_and(|values| !values.iter().any(|value| patterns.matches(&value.datum)))
        });
        failing.map(|&(id, _)| id).collect::<Vec<_>>()
    });
    failures.min_by_key(Vec::len).unwrap_or_default()
}
