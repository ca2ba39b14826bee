//! Renders the report as one HTML page with inline plots. The page has no script, and loads nothing.

mod plots;
mod text;

use std::fmt::{self, Display, Formatter};

use self::text::{breakable_key, escaped, grouped};
use super::report::{KeyWithCount, ReplayReport, RuleReplayReport};

const PAGE_HEAD: &str = r#"<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#;
const STYLE: &str = include_str!("style.css");
const HOW_TO_READ_PEAKS: &str = "A key's <b>peak use</b> is the highest that its counter would have reached if \
    nothing had been refused. Half of the keys stay at or below p50, and 99 in 100 at or below p99. The bars of peak \
    use are on a log scale.";

impl ReplayReport {
    pub fn to_html(&self) -> impl Display {
        fmt::from_fn(move |f| {
            let title = format!("Replay of {}", escaped(&self.domain));
            writeln!(f, "{PAGE_HEAD}\n<title>{title}</title><style>\n{STYLE}</style><main><h1>{title}</h1>")?;
            let totals = [
                ("Requests", grouped(self.requests)),
                ("Refused", grouped(self.refused)),
                ("Share refused", self.refused_percentage()),
            ];
            write_totals(f, totals)?;
            write_remarks(f, &[self.remarks(), self.problems.errors.clone()].concat())?;
            plots::write_timeline(f, &self.timeline)?;

            let (used, unused): (Vec<_>, Vec<_>) = self.replayed_rules().partition(|rule| rule.requests > 0);
            if !used.is_empty() {
                writeln!(f, r#"<h3>How to read the rules</h3><p class="note">{HOW_TO_READ_PEAKS}</p>"#)?;
            }
            used.iter().try_for_each(|rule| write_rule(f, rule))?;
            write_unused_rules(f, &unused)?;
            writeln!(f, "</main>")
        })
    }
}

fn write_totals<'n>(f: &mut Formatter<'_>, totals: impl IntoIterator<Item = (&'n str, String)>) -> fmt::Result {
    write!(f, r#"<dl class="totals">"#)?;
    totals.into_iter().try_for_each(|(name, total)| write!(f, "<div><dt>{name}<dd>{total}</div>"))?;
    writeln!(f, "</dl>")
}

fn write_remarks(f: &mut Formatter<'_>, remarks: &[String]) -> fmt::Result {
    if remarks.is_empty() {
        return Ok(());
    }
    write!(f, r#"<ul class="remarks">"#)?;
    remarks.iter().try_for_each(|remark| write!(f, "<li>{}", escaped(remark)))?;
    writeln!(f, "</ul>")
}

fn write_rule(f: &mut Formatter<'_>, rule: &RuleReplayReport) -> fmt::Result {
    let key = if rule.key.is_empty() { "all clients together".into() } else { format!("by {}", rule.key) };
    writeln!(f, "<section><h2>{} <small>counts {}</small></h2>", escaped(&rule.name), escaped(&key))?;
    let rare_totals = [("Refused in shadow", rule.shadow_refused), ("Tagged", rule.tagged)];
    let totals = [("Requests", rule.requests), ("Refused", rule.refused)]
        .into_iter()
        .chain(rare_totals.into_iter().filter(|&(_, count)| count > 0))
        .chain([("Clients refused", rule.refused_clients)]);
    write_totals(f, totals.map(|(name, count)| (name, grouped(count))))?;
    write!(f, r#"<div class="columns">"#)?;
    write_key_table(f, ["Most refused", "Times"], &rule.top_refused)?;
    writeln!(f, "</div>")?;

    for limit in rule.limits.iter().filter(|limit| limit.keys > 0) {
        writeln!(f, "<h3>{}</h3>", escaped(&limit.limit))?;
        limit.explanations().try_for_each(|text| writeln!(f, r#"<p class="note">{}</p>"#, escaped(&text)))?;
        write!(f, r#"<div class="columns">"#)?;
        plots::write_peaks(f, limit)?;
        write_key_table(f, ["Highest keys", "Peak"], &limit.top)?;
        writeln!(f, "</div>")?;
    }
    writeln!(f, "</section>")
}

fn write_key_table(f: &mut Formatter<'_>, [title, unit]: [&str; 2], keys: &[KeyWithCount]) -> fmt::Result {
    if keys.iter().all(|key_count| key_count.key.is_empty()) {
        return Ok(());
    }
    write!(f, r#"<table class="keys"><thead><tr><th>{title}<th class="number">{unit}<tbody>"#)?;
    for KeyWithCount { key, count } in keys {
        write!(f, r#"<tr><td>{}<td class="number">{}"#, breakable_key(key), grouped(count))?;
    }
    writeln!(f, "</table>")
}

/// Folds away the rules that have nothing to show, of which a policy may have thousands.
fn write_unused_rules(f: &mut Formatter<'_>, rules: &[&RuleReplayReport]) -> fmt::Result {
    if rules.is_empty() {
        return Ok(());
    }
    write!(f, "<details><summary>Rules that counted no request: {}</summary><ul>", grouped(rules.len()))?;
    rules.iter().try_for_each(|rule| write!(f, "<li>{}", escaped(&rule.name)))?;
    writeln!(f, "</ul></details>")
}
