//! Tracks a limit's options, which the limit may set itself or inherit from its rule.
//!
//! The code that reads a limit takes only the options that apply to that limit. An option that is never taken would
//! have no effect, so it is reported as an error.

use std::{cell::RefCell, sync::LazyLock};

use indexmap::IndexMap;

use super::node::{YamlFields, YamlNode};
use crate::{
    limit::{Kind, LimitParameter},
    policy::Diagnostic,
};

/// Pairs each option's name with a phrase for error messages that says where the option has an effect.
const INHERITABLE_LIMIT_OPTIONS: &[(&str, &str)] = &[
    ("action", "on any limit but `bandwidth`"),
    ("shadow", "on any limit"),
    ("on_store_error", "on any limit but `bandwidth`"),
    ("count", "on `fixed`, `sliding`, `rate` and `distinct`"),
    ("cost", "on `fixed`, `sliding`, `rate`, `budget` and `balance`, and on a `concurrent` limit itself"),
    ("status", "on a limit that refuses"),
    ("message", "on a limit that refuses"),
    ("refusal_body", "on a limit that refuses"),
    ("for", "with `action: ban`"),
    ("forget_after", "with `action: ban`"),
    ("pass", "with `action: challenge`"),
    ("refund_on", "on a `balance`, and on any limit that has a period"),
    ("reset_on", "on `fixed`, `sliding`, `rate` and `distinct`"),
    ("expire_after", "with `refund_on` or `reset_on`, a reported cost, `conversion` or `concurrent`"),
    ("alert_at", "on `fixed`, `sliding`, `rate`, `distinct`, `budget` and `balance`"),
    ("wait_for_replicas", "on `budget` and `balance`"),
    ("starts", "on `fixed` and `budget`"),
    ("retain", "on `fixed` and `budget`"),
    ("scope", "on any limit but `bandwidth`"),
    (
        "lease",
        "on a global `fixed` or `budget` that rejects or tags, without a table, `starts`, `retain`, `count: attempts` or `reset_on`",
    ),
];
/// This key names the attribute whose values a `distinct` limit counts, or that holds a `conversion` limit's recipient.
const OF_PARAMETER: LimitParameter =
    LimitParameter { name: "of", usage_hint: "on `distinct` and `conversion`", may_be_table: false };

/// Lists the keys that belong to particular kinds of limit, each once. A limit does not inherit them from its rule.
static ALGORITHM_PARAMETERS: LazyLock<IndexMap<&str, &str>> = LazyLock::new(|| {
    let parameters = Kind::ALL.iter().flat_map(|kind| kind.parameters()).chain([&OF_PARAMETER]);
    parameters.map(|parameter| (parameter.name, parameter.usage_hint)).collect()
});

pub fn limit_option_names() -> impl Iterator<Item = &'static str> + Clone {
    INHERITABLE_LIMIT_OPTIONS.iter().map(|&(name, _)| name)
}

pub fn algorithm_parameter_names() -> impl Iterator<Item = &'static str> + Clone {
    ALGORITHM_PARAMETERS.keys().copied()
}

/// Holds the fields of one rule or limit, and records which options have been read from them.
pub struct ReadTrackingYamlFields<'f, 'n> {
    fields: &'f YamlFields<'n>,
    used_names: RefCell<Vec<&'static str>>,
}

impl<'f, 'n> ReadTrackingYamlFields<'f, 'n> {
    pub fn new(fields: &'f YamlFields<'n>) -> Self {
        Self { fields, used_names: RefCell::default() }
    }

    /// Fails if an option is set but was never read. `subject` supplies the words before the option's name in the error
    /// message, such as "this `fixed` limit cannot use".
    pub fn check_all_used(&self, subject: impl FnOnce() -> String) -> Result<(), Diagnostic> {
        let taken = self.used_names.borrow();
        let parameters = ALGORITHM_PARAMETERS.iter().map(|(&name, &works_where)| (name, works_where));
        let mut unused =
            INHERITABLE_LIMIT_OPTIONS.iter().copied().chain(parameters).filter(|(name, _)| !taken.contains(name));
        match unused.find_map(|(name, works_where)| Some((name, works_where, self.fields.entry(name)?.0))) {
            Some((name, works_where, key)) => {
                Err(key.error(format!("{} `{name}`", subject()), format!("it works {works_where}")))
            }
            None => Ok(()),
        }
    }

    /// Returns an option without counting it as read.
    pub fn peek(&self, name: &str) -> Option<&'n YamlNode> {
        self.fields.get(name)
    }

    pub fn get_and_mark_used(&self, name: &'static str) -> Option<&'n YamlNode> {
        let node = self.fields.get(name)?;
        let mut taken = self.used_names.borrow_mut();
        if !taken.contains(&name) {
            taken.push(name);
        }
        Some(node)
    }
}

pub struct LimitOptions<'o, 'f, 'n> {
    pub own: ReadTrackingYamlFields<'o, 'n>,
    pub inherited_from_rule: &'o ReadTrackingYamlFields<'f, 'n>,
}

impl<'n> LimitOptions<'_, '_, 'n> {
    pub fn get_and_mark_used(&self, name: &'static str) -> Option<&'n YamlNode> {
        // The rule's option is marked as read even if the limit overrides it, because an overridden default is valid.
        let inherited = self.inherited_from_rule.get_and_mark_used(name);
        self.own.get_and_mark_used(name).or(inherited)
    }

    pub fn read<T>(
        &self,
        name: &'static str,
        read: impl FnOnce(&'n YamlNode) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        self.get_and_mark_used(name).map(read).transpose()
    }
}
