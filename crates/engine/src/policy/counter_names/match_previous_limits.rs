//! Matches each limit of an edited policy to the previous limit whose counters it takes over.

use foldhash::HashMap;

use super::entry::StoredCounterNameRecord;

/// Holds the parts of the counter name derived from a limit's settings. `docs/architecture.md` describes the format.
#[derive(Clone, Copy)]
pub struct ParsedCounterName<'n> {
    /// The rule is identified together with its domain, as `DOMAIN:RULE`.
    pub rule: &'n str,
    /// This tuple holds the kind, period and unit. A limit can take over another's counters only if all three match.
    pub kind_period_unit: (&'n str, &'n str, &'n str),
    action: &'n str,
    is_shadow: bool,
}

impl<'n> ParsedCounterName<'n> {
    pub fn parse(declared: &'n str) -> Self {
        let (rule, limit) = declared.rsplit_once(':').unwrap_or_default();
        // The attribute or usage name is split off first, because it comes last and may contain dots.
        let (words, source_name) = limit.split_once('=').unwrap_or((limit, ""));
        let has_word = |word: &str| words.split('.').any(|part| part == word);
        let mut parts = words.split('.');
        let kind = parts.next().unwrap_or_default();
        let period = parts.next().filter(|word| word.starts_with(|c: char| c.is_ascii_digit())).unwrap_or_default();
        let unit = match kind {
            "budget" | "anchored-budget" => "",
            _ if has_word("reported") && source_name.starts_with("bytes") => "bytes",
            _ if has_word("reported") || has_word("of") => source_name,
            _ => "",
        };
        let action = ["tag", "challenge", "ban"].into_iter().find(|action| has_word(action)).unwrap_or_default();
        Self { rule, kind_period_unit: (kind, period, unit), action, is_shadow: has_word("shadow") }
    }
}

/// Returns, for each limit name of the new policy, the index of the record in `old` whose counters it takes over.
/// Matching runs in passes from the strictest similarity to the loosest, and each pass accepts only one-to-one matches.
/// Records of removed limits are tried last, unless the name is identical.
pub fn match_to_previous_limits(declared: &[&str], old: &[&StoredCounterNameRecord]) -> Vec<Option<usize>> {
    type CounterNameMatchKey = for<'n> fn(&'n str, ParsedCounterName<'n>) -> (&'n str, bool);
    let same_name: CounterNameMatchKey = |declared, _| (declared, false);
    let looser: [CounterNameMatchKey; 3] =
        [|_, name| (name.action, name.is_shadow), |_, name| (name.action, false), |_, _| ("", false)];

    let (mut matches, mut is_matched) = (vec![None; declared.len()], vec![false; old.len()]);
    let looser_passes = |includes_retired| looser.map(|similarity| (similarity, includes_retired));
    for (similarity, includes_retired) in
        [(same_name, true)].into_iter().chain(looser_passes(false)).chain(looser_passes(true))
    {
        let group_key = |declared| {
            let name = ParsedCounterName::parse(declared);
            (name.rule, name.kind_period_unit, similarity(declared, name))
        };
        let mut groups = HashMap::<_, (Vec<_>, Vec<_>)>::default();
        for (index, name) in declared.iter().enumerate().filter(|&(index, _)| matches[index].is_none()) {
            groups.entry(group_key(name)).or_default().0.push(index);
        }
        for (index, entry) in old.iter().enumerate() {
            if !is_matched[index] && (includes_retired || entry.retired_until.is_none()) {
                groups.entry(group_key(&entry.declared)).or_default().1.push(index);
            }
        }
        for (new, old) in groups.into_values() {
            if let (&[new], &[old]) = (&*new, &*old) {
                (matches[new], is_matched[old]) = (Some(old), true);
            }
        }
    }
    matches
}
