//! Implements `POST /v1/credit`, which tops up a balance or takes from it.

use serde_json::Number;
use tidegate_engine::{
    engine::{ClientName, Credit, CreditError, CreditReceipt, InspectedCounter, StoreDown},
    limit::{MAX_LIMIT_COUNT, Money},
    policy::{self, Policy, Rule},
};

use super::{
    AdminError, AdminService,
    api::{ChangeKind, CreditRequest, CreditResponse},
    history::OperatorChange,
    rule_key::{RuleKeyCounters, require_trimmed_values},
};

const MAX_ID_BYTES: usize = 200;

impl AdminService {
    pub(super) async fn credit_balance(&self, request: &CreditRequest) -> Result<CreditResponse, AdminError> {
        let CreditRequest { domain: domain_name, rule, attributes, add, id, reason } = request;
        let domain = self.find_domain(domain_name)?;
        let RuleKeyCounters { rule: found, counters } = self.find_rule_key(&domain, rule, attributes)?;
        require_trimmed_values(attributes, &domain.policy.schema)?;
        let position = find_balance(&domain.policy, found)?;
        let credit = Credit { amount: parse_signed_amount(add)?, id: parse_id(id)? };
        // The rule's other counters are read too, because they may have recorded the client's plan.
        let counters = self.engine.read_counters(counters).await;
        let count = |result: &'static str| {
            let (domain, rule) = (domain_name.clone(), rule.clone());
            metrics::counter!("tidegate_credits_total", "domain" => domain, "rule" => rule, "result" => result)
                .increment(1);
        };
        let balance = counters.ok().and_then(|all| all.into_iter().nth(position));
        let balance = balance.ok_or(StoreDown).inspect_err(|_| count("failed"))?;

        let outcome = credit.apply(&self.fleet.local.stores, &balance).await;
        count(match outcome {
            Ok(CreditReceipt { is_applied: true, .. }) => "applied",
            Ok(_) => "repeated",
            Err(CreditError::Store(_) | CreditError::Unconfirmed(_)) => "failed",
            Err(_) => "refused",
        });
        let (client, added) = (client_of(&balance), format!("{:+}", SignedMoney(credit.amount)));
        let change = OperatorChange {
            rule: Some(rule.clone()),
            client: Some(client.clone()),
            credit_id: Some(credit.id.into()),
            ..OperatorChange::new(ChangeKind::Credit, domain_name, reason.as_ref())
        };
        let CreditReceipt { before, after, is_applied } = match outcome {
            Ok(receipt) => receipt,
            Err(error) => {
                // If the credit has landed, its repeats will change nothing, so this is its only chance of an entry.
                if matches!(error, CreditError::Unconfirmed(_)) {
                    let after = Some(format!("unconfirmed ({added})"));
                    self.record_change(OperatorChange { after, ..change }).await.ok();
                }
                return Err(describe_error(error, credit));
            }
        };
        if is_applied {
            let (domain, key, id) = (domain_name, &client.label, credit.id);
            tracing::warn!(domain, rule, key, id, added, "an operator has credited a balance");
            let text = |balance: Option<i64>| balance.map_or("unlimited".into(), |it| SignedMoney(it).to_string());
            let (before, after) = (Some(text(before)), Some(format!("{} ({added})", text(after))));
            self.record_change(OperatorChange { before, after, ..change }).await?;
        }
        let number = |amount| SignedMoney(amount).to_string().parse().unwrap_or_else(|_| Number::from(0));
        Ok(CreditResponse {
            domain: domain_name.clone(),
            rule: rule.clone(),
            key: client.label,
            id: credit.id.into(),
            add: number(credit.amount),
            applied: is_applied,
            before: before.map(number),
            balance: after.map(number),
        })
    }
}

/// Shows millionths of a currency unit as an exact decimal. The flag `+` gives a positive amount its sign.
struct SignedMoney(i64);

impl std::fmt::Display for SignedMoney {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad_integral(self.0 >= 0, "", &Money(self.0.unsigned_abs()).to_string())
    }
}

/// Returns the position of the rule's balance among its limits. A policy gives no rule more than one.
fn find_balance(policy: &Policy, rule: &Rule) -> Result<usize, AdminError> {
    let position_in = |rule: &Rule| rule.limits.iter().position(policy::Limit::is_balance);
    position_in(rule).ok_or_else(|| {
        let others = policy.rules.iter().filter(|other| position_in(other).is_some());
        let help = match others.map(|other| format!("`{}`", other.name)).take(10).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => "to raise a limit, use `tidegate override`".into(),
            names => format!("these have one: {names}"),
        };
        AdminError::BadRequest(format!("the rule `{}` has no `balance`; {help}", rule.name))
    })
}

fn parse_signed_amount(text: &str) -> Result<i64, AdminError> {
    let text = text.trim();
    let size = policy::parse_money(text.strip_prefix(['-', '+']).unwrap_or(text))?.0.cast_signed();
    Ok(if text.starts_with('-') { -size } else { size })
}

fn parse_id(text: &str) -> Result<&str, AdminError> {
    let is_valid = |id: &&str| (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains(char::is_control);
    Some(text.trim()).filter(is_valid).ok_or_else(|| {
        AdminError::BadRequest(format!("`id` must be one line of 1 to {MAX_ID_BYTES} bytes, such as an order's number"))
    })
}

fn client_of(counter: &InspectedCounter<'_>) -> ClientName {
    ClientName { label: counter.masked_key.clone(), key: counter.key().attribute_values().into() }
}

fn describe_error(error: CreditError, Credit { amount, id }: Credit<'_>) -> AdminError {
    let amount = SignedMoney(amount);
    match error {
        CreditError::Zero => {
            AdminError::BadRequest("`add` is 0; give an amount, or a negative one to take back".into())
        }
        CreditError::OutOfRange => AdminError::BadRequest(format!(
            "adding {amount} would take the balance out of range; it holds at most {}, above or below zero",
            Money(MAX_LIMIT_COUNT)
        )),
        CreditError::IdReused(earlier) => AdminError::Conflict(format!(
            "the id `{id}` has already added {}, so it cannot add {amount}; give another credit another id",
            SignedMoney(earlier)
        )),
        CreditError::Store(error) => error.into(),
        CreditError::Unconfirmed(error) => AdminError::UnconfirmedCredit(error),
    }
}
