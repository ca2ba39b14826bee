//! Turns the admin API's responses into the text that the commands print without `--json`.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use serde::Serialize;

use super::table::{
    format_counters, format_explained_counters, format_or_dash, format_seconds, format_spend, format_table,
    replace_control_characters,
};
use crate::admin::api::{
    AttributeReadStatus, BanRow, BlockClientResponse, ClientCounters, ClientRecords, CountSource, DeadLettersResponse,
    DecisionSummary, ExplainResponse, ExplainedCounter, LimitCounterRow, RecordKind, RefusedClientRow,
    ResetCountersResponse, SearchResult, UnblockClientResponse,
};

const NO_COUNTERS_MESSAGE: &str = "No rule has a key of just these attributes.";
const LOCAL_COUNTS_MESSAGE: &str = "The store is down, so this uses local counts: only what this instance has seen \
                                    since it started. The store may hold higher counts, and bans.";
/// A list of shared counters that is longer than this leaves out the empty ones.
const MAX_COUNTERS_IN_FULL_LIST: usize = 40;
const MAX_RULES_IN_FULL_LIST: usize = 40;

pub fn format_search(SearchResult { clients, refusals, found }: &SearchResult) -> String {
    if clients.is_empty() && found.records.is_empty() {
        return "No policy has an attribute that can read this.".into();
    }
    let mut sections = vec![format_records(found)];
    if found.records.is_empty() {
        let readings = clients.iter().map(|client| [client.domain.clone(), client.label.clone()]);
        sections.push(format_table(["DOMAIN", "READ AS"], readings));
    }
    let exempt = clients.iter().filter(|client| client.is_exempt);
    sections.extend(exempt.map(|client| format!("The client is on the `allow` list of {}.", client.domain)));
    let format_refusals = |in_shadow, heading| {
        let rows = refusals.iter().filter(|row| row.is_shadow == in_shadow);
        let mut rows = rows
            .map(|RefusedClientRow { domain, rule, label, last_5m, .. }| {
                [domain.clone(), format_or_dash(rule.as_ref()), label.clone(), last_5m.to_string()]
            })
            .peekable();
        rows.peek().is_some().then(|| format_table(["DOMAIN", "RULE", "CLIENT", heading], rows))
    };
    // Where a record refuses the client, the past adds nothing.
    if found.records.iter().all(|record| record.effect.is_none()) {
        sections.extend(format_refusals(false, "REFUSED IN 5 MINUTES"));
    }
    sections.extend(format_refusals(true, "WOULD REFUSE IN 5 MINUTES (SHADOW)"));
    sections.join("\n")
}

pub fn format_records(ClientRecords { records, is_complete }: &ClientRecords) -> String {
    let rows = records.iter().map(|record| {
        let used = format_spend(record.used.as_ref(), record.leased.as_ref());
        let no_id = if record.kind == RecordKind::Block { "(the policy's `block`)" } else { "-" };
        [
            record.domain.clone(),
            json_name(record.kind),
            format_or_dash(record.rule.as_ref()),
            format_or_dash(record.limit.as_ref()),
            record.label.clone() + if record.is_shared { " (shared)" } else { "" },
            format_or_dash(record.capacity.as_ref().map(|capacity| format!("{used} of {capacity}"))),
            format_or_dash(record.effect.map(json_name)),
            if record.counts_requests_in_flight { "in flight".into() } else { format_seconds(record.ends_in) },
            record.id.clone().unwrap_or_else(|| no_id.into()),
        ]
    });
    let table = format_table(["DOMAIN", "KIND", "RULE", "LIMIT", "CLIENT", "USED", "EFFECT", "FOR", "ID"], rows);
    let with_effect = records.iter().filter(|record| record.effect.is_some());
    let deciding: BTreeSet<_> = with_effect.flat_map(|record| &record.depends_on).map(String::as_str).collect();
    let caveat = format!("The effect depends on the request's {}.", Vec::from_iter(deciding.clone()).join(", "));
    let lines = [
        Some(if records.is_empty() { "Found no counter, ban, block or code lock." } else { &table }),
        (!deciding.is_empty()).then_some(&*caveat),
        records.iter().any(|record| record.id.is_some()).then_some("To free one of these, run: tidegate lift ID"),
        (!is_complete).then_some("The search stopped at its limit, so there may be more. Give more attributes."),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

pub fn format_shared_counters(ClientCounters { counters, .. }: &ClientCounters) -> String {
    let in_use = counters_in_use(counters);
    match counters.len() {
        0 => NO_COUNTERS_MESSAGE.into(),
        1..=MAX_COUNTERS_IN_FULL_LIST => format_counters(counters),
        count => format!("{}\nEmpty, and not shown: {}", format_counters(in_use.iter().copied()), count - in_use.len()),
    }
}

/// The output says "Cleared" only if the response shows no remaining ban or block on the client.
pub fn format_reset(
    ResetCountersResponse { before, kept_budgets, lifted_bans, remaining_bans }: &ResetCountersResponse,
) -> String {
    let is_still_refused = before.blocked || !remaining_bans.is_empty();
    let heading = if is_still_refused { "These counters are empty now. They were:" } else { "Cleared, from:" };
    let format_rows = |rows: &[&LimitCounterRow]| format_counters(rows.iter().copied());
    let cleared = format_section(heading, &counters_in_use(&before.counters), format_rows);
    let was_empty = (!before.counters.is_empty() && !is_still_refused).then(|| "Cleared. Nothing was counted.".into());
    let sections = [
        cleared.or(was_empty),
        format_section("Lifted:", lifted_bans, format_bans),
        format_section(
            "Budgets are kept, as are balances and retained quotas. To empty one, add --rule and its rule:",
            &counters_in_use(kept_budgets),
            format_rows,
        ),
        format_section(
            "Still banned. To lift a ban, add the rest of its key, or --rule and its rule:",
            remaining_bans,
            format_bans,
        ),
    ];
    let mut lines: Vec<_> = sections.into_iter().flatten().collect();
    if lines.is_empty() {
        let has_counters = !before.counters.is_empty() || !kept_budgets.is_empty();
        lines.push(if has_counters { "Nothing was counted." } else { NO_COUNTERS_MESSAGE }.into());
    }
    lines.into_iter().chain(reset_footnotes(before)).collect::<Vec<_>>().join("\n")
}

fn counters_in_use(counters: &[LimitCounterRow]) -> Vec<&LimitCounterRow> {
    counters.iter().filter(|row| row.holds_anything()).collect()
}

/// Returns the word by which the API names a variant.
fn json_name(variant: impl Serialize) -> String {
    serde_json::to_value(variant).unwrap_or_default().as_str().unwrap_or_default().into()
}

/// Formats a heading and its table, or returns `None` if there are no rows.
fn format_section<'r, T>(heading: &str, rows: &'r [T], format_rows: impl Fn(&'r [T]) -> String) -> Option<String> {
    (!rows.is_empty()).then(|| format!("{heading}\n{}", format_rows(rows)))
}

fn reset_footnotes(response: &ClientCounters) -> impl Iterator<Item = String> {
    let mut rules_by_key = IndexMap::new();
    for rule in &response.incomplete {
        rules_by_key.entry(&rule.key).and_modify(|(_, others)| *others += 1).or_insert((&rule.rule, 0_usize));
    }
    let skipped_rules = rules_by_key.into_iter().map(|(key, (first, others))| {
        let others = if others > 0 { format!(" and {others} more") } else { String::new() };
        replace_control_characters(&format!("Left out: {first}{others}, whose key is {key}"))
    });
    let blocked = response.blocked.then_some("This client is blocked, by an operator or by the policy's `block`.");
    skipped_rules.chain(blocked.map(String::from))
}

pub fn format_block_response(response: &BlockClientResponse) -> String {
    let note = "\nThat is the address's whole network, as in limits and bans. To block one address, add /128.";
    let note = if response.is_widened_to_network { note } else { "" };
    format!("Blocked {}: {}{note}", replace_control_characters(&response.key), format_seconds(response.ends_in))
}

pub fn format_unblock(response: &UnblockClientResponse) -> String {
    format!("Unblocked {}", replace_control_characters(&response.key))
}

pub fn format_bans(bans: &[BanRow]) -> String {
    let rows = bans.iter().map(|ban| {
        let time_left = format_seconds(ban.ends_in) + if ban.needs_previous_secret { " (old secret)" } else { "" };
        let time_left = time_left + if ban.is_unused { " (unused)" } else { "" };
        let label = if ban.label == ban.key { String::new() } else { ban.label.clone() };
        [ban.domain.clone(), json_name(ban.kind), format_or_dash(ban.rule.as_ref()), ban.key.clone(), time_left, label]
    });
    let label_heading = if bans.iter().any(|ban| ban.label != ban.key) { "CLIENT" } else { "" };
    let table = format_table(["DOMAIN", "KIND", "RULE", "KEY", "FOR", label_heading], rows);
    match bans.iter().filter(|ban| ban.needs_previous_secret).count() {
        0 => table,
        count => {
            format!("{table}\nUnder the old secret: {count}. These hold only while it is TIDEGATE_PREVIOUS_SECRET.")
        }
    }
}

pub fn format_dead_letters(response: &DeadLettersResponse) -> String {
    let rows = response.dead_letters.iter().map(|letter| {
        let error = format_or_dash(letter.error.as_ref());
        [&letter.at, &letter.domain, &letter.purpose, &letter.masked_number, &letter.id, &letter.state, &error]
            .map(String::clone)
    });
    format_table(["TIME", "DOMAIN", "PURPOSE", "TO", "ID", "STATE", "ERROR"], rows)
}

pub fn format_explain(response: &ExplainResponse) -> String {
    let DecisionSummary { verdict, rule, message, retry_after } = &response.summary;
    let mut headline = verdict.clone();
    headline.extend(rule.iter().map(|rule| format!(" by {rule}")));
    headline.extend(message.iter().map(|message| format!(": {message}")));
    headline.extend(retry_after.iter().map(|seconds| format!(" Retry-After: {seconds}")));
    headline.extend(response.tags.iter().map(|tag| format!(", tagged {tag}")));

    let is_local = response.counts == CountSource::Local;
    let notes = response.assumed.as_deref().into_iter().chain(is_local.then_some(LOCAL_COUNTS_MESSAGE));
    let opening: Vec<_> = std::iter::once(&*headline).chain(notes).map(replace_control_characters).collect();

    let attributes = response.attributes.iter().map(|attribute| {
        let value = match attribute.state {
            AttributeReadStatus::Read => attribute.value.as_deref().unwrap_or_default(),
            AttributeReadStatus::Missing => "(missing)",
            AttributeReadStatus::Unreadable => "(unreadable)",
            AttributeReadStatus::Ambiguous => "(ambiguous)",
        };
        [attribute.name.clone(), value.into()]
    });
    let undeclared =
        response.undeclared_attributes.iter().map(|name| [name.clone(), "(not declared, so ignored)".into()]);
    let lists_all_rules = response.rules.len() <= MAX_RULES_IN_FULL_LIST;
    let listed: Vec<_> = response.rules.iter().filter(|rule| rule.applies || lists_all_rules).collect();
    let unlisted_count = response.rules.len() - listed.len();
    let unlisted =
        (unlisted_count > 0).then(|| [format!("{unlisted_count} more"), "no".into(), "--json says why".into()]);
    let rules = listed.iter().map(|rule| match &rule.reason_not_applied {
        None => [rule.name.clone(), "yes".into(), format_or_dash(rule.key.as_ref())],
        Some(reason) => [rule.name.clone(), "no".into(), reason.clone()],
    });
    let mut counters = response.rules.iter().flat_map(|rule| &rule.counters).peekable();
    let mut sections = vec![
        opening.join("\n"),
        format_table(["ATTRIBUTE", "AS READ"], attributes.chain(undeclared)),
        format_table(["RULE", "APPLIES", ""], rules.chain(unlisted)),
    ];
    let sentences = counters.clone().filter_map(|ExplainedCounter { row, .. }| {
        Some(replace_control_characters(&format!("{}, {}: {}", row.rule, row.limit, row.arithmetic.as_ref()?)))
    });
    let arithmetic = sentences.collect::<Vec<_>>().join("\n");
    sections.extend(counters.peek().is_some().then(|| format_explained_counters(counters, is_local)));
    sections.extend(Some(arithmetic).filter(|text| !text.is_empty()));
    sections.join("\n\n")
}
