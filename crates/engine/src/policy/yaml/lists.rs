//! Reads a policy's `lists` section, and the files that it names.

use std::{cell::Cell, sync::Arc};

use foldhash::HashSet;

use super::{
    Diagnostics, conditions, networks,
    node::{YamlFields, YamlNode, unknown_word_help},
};
use crate::{
    policy::{DataFileContent, DataFiles, Diagnostic, ValuePatterns, data_files::DataFileFormat},
    request::{AttributeKind, TextPatterns},
};

/// Entries with a wildcard are tried one by one, so their number bounds the cost of a decision.
const MAX_WILDCARD_ENTRIES: usize = 10_000;
const NETWORK_LINE_HELP: &str =
    "write it like `192.0.2.10`, `10.0.0.0/8` or `192.0.2.1-192.0.2.9`, and remove any other columns";

pub struct NamedLists<'n> {
    files: &'n DataFiles,
    lists: Vec<NamedList<'n>>,
}

struct NamedList<'n> {
    name: &'n str,
    /// This is `None` if the entry has an error, which has been reported.
    file: Option<&'n YamlNode>,
    key: &'n YamlNode,
    is_used: Cell<bool>,
}

impl<'n> NamedLists<'n> {
    pub fn read(policy: &YamlFields<'n>, files: &'n DataFiles, diagnostics: &mut Diagnostics) -> Self {
        let entries = diagnostics.record(policy.read("lists", |node| node.entries("a map of lists")));
        let list = |(key, value): &'n (YamlNode, YamlNode)| {
            let fields = value.fields("a list such as `{ file: tor.txt }`", &["file"]);
            let file = diagnostics.record(fields.and_then(|fields| fields.require("file", "add `file: NAME.txt`")));
            Some(NamedList {
                name: diagnostics.record(key.read_name("a list's name"))?,
                file,
                key,
                is_used: false.into(),
            })
        };
        Self { files, lists: entries.flatten().unwrap_or_default().iter().filter_map(list).collect() }
    }

    /// Returns the entries of the list that `reference` names, as patterns for an attribute of this kind.
    pub fn patterns(
        &self,
        reference: &YamlNode,
        kind: AttributeKind,
        diagnostics: &mut Diagnostics,
    ) -> Result<ValuePatterns, Diagnostic> {
        let name = reference.trimmed_text("a list's name")?;
        let list = self.lists.iter().find(|list| list.name == name).ok_or_else(|| {
            let help = match self.lists[..] {
                [] => format!("add `lists: {{ {name}: {{ file: {name}.txt }} }}`"),
                _ => unknown_word_help(name, self.lists.iter().map(|list| list.name)),
            };
            reference.error(format!("the policy has no list `{name}`"), help)
        })?;
        list.is_used.set(true);
        let Some(node) = list.file else { return Ok(ValuePatterns::AnyOf(Vec::new())) };
        let file = node.trimmed_text("a file's path")?;
        let parse = |bytes: Vec<u8>| {
            let in_file = |(line, found): (usize, Diagnostic)| Diagnostic {
                at: node.at,
                message: format!("{file}, line {line}: {}", found.message),
                ..found
            };
            let (content, warning) = parse_list(&String::from_utf8_lossy(&bytes), kind).map_err(in_file)?;
            if let Some(warning) = warning {
                diagnostics.add(in_file(warning));
            }
            Ok(content)
        };
        Ok(match self.files.load((file, node.at), DataFileFormat::List(kind), parse)? {
            DataFileContent::List { patterns, .. } => ValuePatterns::List(patterns),
            DataFileContent::Geoip { .. } => ValuePatterns::AnyOf(Vec::new()),
        })
    }

    pub fn warn_about_unused(&self, diagnostics: &mut Diagnostics) {
        for NamedList { name, key, .. } in self.lists.iter().filter(|list| !list.is_used.get()) {
            let help = format!("use it in a condition, as in `block: {{ ip: {{ in: {name} }} }}`");
            diagnostics.add(key.error(format!("the list `{name}` has no effect"), help).into_warning());
        }
    }
}

/// Pairs a diagnostic with the number of its line in a list's file.
type LineDiagnostic = (usize, Diagnostic);

/// Returns the list, and the first warning about it.
fn parse_list(text: &str, kind: AttributeKind) -> Result<(DataFileContent, Option<LineDiagnostic>), LineDiagnostic> {
    let text = text.trim_start_matches('\u{feff}');
    // A failed download leaves a blank file.
    if text.trim().is_empty() {
        let help = "download it again; for a list with no entries, put a comment in the file, such as `# none`";
        return Err((1, YamlNode::empty().error("the file is blank", help)));
    }
    let (mut addresses, mut texts, mut mail_domains) = (Vec::new(), TextPatterns::default(), HashSet::default());
    let (mut entries, mut wildcard_entries, mut warning) = (0, 0, None);
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines) {
        let (entry, is_cut_inside_word) = without_comment(line.trim(), kind);
        if entry.is_empty() {
            continue;
        }
        let node = YamlNode::from_text(entry);
        let error = |message: &str, help: &str| (number, node.error(message, help));
        if entry.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            return Err(error("this is not UTF-8", "save the file as UTF-8"));
        } else if entries == 0 && ["<!doctype", "<html"].iter().any(|tag| entry.to_lowercase().starts_with(tag)) {
            return Err(error("this is a web page", "download the list again"));
        } else if kind == AttributeKind::Address {
            let with_help = |error| (number, Diagnostic { help: NETWORK_LINE_HELP.into(), ..error });
            addresses.extend(networks::read_networks_in_line(&node, entry).map_err(with_help)?);
            entries = addresses.len();
            continue;
        }
        if let Some(domain) = mail_domain_in(entry, kind) {
            let pattern = conditions::normalize_pattern(&YamlNode::from_text(&format!("*@{domain}")), kind);
            mail_domains.extend(pattern.map_err(|error| (number, error))?.strip_prefix(b"*@").map(Box::from));
            if entry.contains('@') {
                entries += 1;
                continue;
            }
        }
        conditions::add_text_pattern(&mut texts, &node, kind).map_err(|error| (number, error))?;
        (entries, wildcard_entries) = (entries + 1, wildcard_entries + usize::from(entry.contains(['*', '{'])));
        if wildcard_entries > MAX_WILDCARD_ENTRIES {
            return Err(error("more than 10,000 entries have a wildcard", "list whole values"));
        }
        if is_cut_inside_word && matches!(kind, AttributeKind::Text | AttributeKind::Secret | AttributeKind::Path) {
            let help = "put a value that has one in double quotes, or a space before a comment";
            warning.get_or_insert((number, node.error("`#` or `;` ends the value here", help).into_warning()));
        }
    }
    let patterns = match kind {
        AttributeKind::Address => ValuePatterns::Addresses(addresses.into_iter().collect()),
        _ if mail_domains.is_empty() => ValuePatterns::Text(texts),
        _ => ValuePatterns::AnyOf(vec![ValuePatterns::Text(texts), ValuePatterns::MailDomains(mail_domains)]),
    };
    Ok((DataFileContent::List { patterns: Arc::new(patterns), entries }, warning))
}

/// Returns the domain in `example.com`, `@example.com` or `*@example.com`. The first form may also be a user name.
fn mail_domain_in(entry: &str, kind: AttributeKind) -> Option<&str> {
    let domain = entry.strip_prefix("*@").or_else(|| entry.strip_prefix('@')).unwrap_or(entry);
    let is_mail = matches!(kind, AttributeKind::Email | AttributeKind::Mailbox);
    (is_mail && domain.contains('.') && !domain.contains(['@', '*'])).then_some(domain)
}

/// Returns a line's entry without its quotes, and whether a comment follows it with no space between.
fn without_comment(line: &str, kind: AttributeKind) -> (&str, bool) {
    let quoted = line.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    let is_comment = |rest: &str| rest.trim_start().chars().next().is_none_or(|next| matches!(next, '#' | ';'));
    match (quoted, line.split_once(['#', ';'])) {
        (Some((entry, rest)), _) if kind != AttributeKind::Address && is_comment(rest) => (entry, false),
        (_, Some((entry, _))) => (entry.trim_end(), !entry.ends_with(char::is_whitespace)),
        (_, None) => (line, false),
    }
}
