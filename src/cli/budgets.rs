//! Prints budgets and their highest spenders, for `tidegate budgets` and `tidegate budget`.

use std::time::{Duration, Instant};

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    table::{format_or_dash, format_seconds, format_spend, format_table},
};
use crate::admin::api::{BudgetsResponse, SpendBudgetRow};

const MAX_PRINTED_SPENDERS: usize = 5;
/// Instances report their spenders only once somebody asks, so the command asks again for this long.
const SPENDER_WAIT: Duration = Duration::from_secs(3);
const SPENDER_POLL_INTERVAL: Duration = Duration::from_millis(300);

pub async fn print_budgets(api: &AdminClient) -> Result<(), CliError> {
    let deadline = Instant::now() + SPENDER_WAIT;
    loop {
        let response = api.get("budgets", &[]).await?;
        if !lacks_spenders(&parse_response(&response)?) || Instant::now() >= deadline {
            return api.print_response(&response, |budgets| format_budgets(budgets) + &format_spenders(budgets));
        }
        tokio::time::sleep(SPENDER_POLL_INTERVAL).await;
    }
}

pub fn format_budgets(response: &BudgetsResponse) -> String {
    let rows = response.budgets.iter().map(|budget| {
        let SpendBudgetRow { domain, rule, limit, .. } = budget;
        let spent = format_spend(budget.spent.as_ref(), budget.leased.as_ref());
        let reset = format_or_dash(budget.seconds_to_reset.map(|seconds| format_seconds(Some(seconds))));
        [domain.clone(), rule.clone(), limit.clone(), spent, budget.ceiling.to_string(), reset]
    });
    format_table(["DOMAIN", "RULE", "LIMIT", "SPENT", "CEILING", "WINDOW ENDS IN"], rows)
}

fn format_spenders(response: &BudgetsResponse) -> String {
    let rows = response.budgets.iter().flat_map(|SpendBudgetRow { domain, rule, limit, spenders, .. }| {
        spenders.iter().flatten().take(MAX_PRINTED_SPENDERS).map(|spender| {
            let spent = format_spend(Some(&spender.spent), spender.leased.as_ref());
            [domain.clone(), rule.clone(), limit.clone(), spender.label.clone(), spent]
        })
    });
    let (mut rows, mut text) = (rows.peekable(), String::new());
    if rows.peek().is_some() {
        text = format!("\n\n{}", format_table(["DOMAIN", "RULE", "LIMIT", "TOP SPENDER", "SPENT"], rows));
    }
    if lacks_spenders(response) {
        text += "\nSome spenders may be missing, because the search for them has not ended. Ask again shortly.";
    }
    text
}

fn lacks_spenders(response: &BudgetsResponse) -> bool {
    response.budgets.iter().any(|budget| budget.spenders.is_some() && !budget.spenders_complete)
}
