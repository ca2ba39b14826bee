//! Reads tables that give a number for each value of an attribute: a cost's prices, and a limit's numbers by plan.

use indexmap::IndexMap;

use super::{
    attributes, conditions,
    node::{YamlFields, YamlNode},
    written::masking,
};
use crate::{
    limit::PlanId,
    policy::{Diagnostic, PlanRow, PlanTable, ValueTable},
    request::{AttributeId, AttributeKind, AttributeSchema, NormalizedValue},
};

const TABLE_KEYS: &[&str] = &["by", "values", "default", "per"];
const TABLE_SYNTAX_HELP: &str = "write `{ by: ATTRIBUTE, values: { VALUE: NUMBER }, default: NUMBER }`";
const MAX_PLANS: usize = 1000;

/// Builds a table with no default from pairs of an attribute's value and its number.
pub fn build_value_table<'n>(
    attribute: AttributeId,
    entries: impl IntoIterator<Item = (&'n YamlNode, u64)>,
    schema: &AttributeSchema,
) -> Result<ValueTable, Diagnostic> {
    let mut table =
        ValueTable { attribute, by_exact_value: foldhash::HashMap::default(), by_pattern: Vec::new(), default: None };
    let kind = schema[attribute].kind;
    for (value, number) in entries {
        if is_pattern(value, kind)? {
            table.by_pattern.push((conditions::read_patterns([value], kind)?, number));
        } else if table.by_exact_value.insert(conditions::normalize_pattern(value, kind)?.into(), number).is_some() {
            return Err(value.error("this value is already listed, in another spelling", "remove one"));
        }
    }
    if kind == AttributeKind::Method
        && table.by_pattern.iter().all(|(patterns, _)| !patterns.matches(&NormalizedValue::Text(b"HEAD".into())))
        && let Some(number) = table.number_for(&NormalizedValue::Text(b"GET".into()))
    {
        table.by_exact_value.entry(b"HEAD"[..].into()).or_insert(number);
    }
    Ok(table)
}

fn is_pattern(value: &YamlNode, kind: AttributeKind) -> Result<bool, Diagnostic> {
    let text = value.text("a value")?.to_ascii_lowercase();
    let matches_several_paths = kind == AttributeKind::Path
        && (text.contains(';') || text.contains("%2f") || super::path_templates::is_template(&text));
    Ok(kind == AttributeKind::Address || text.contains('*') || matches_several_paths)
}

/// Selects one row in each of a limit's tables.
#[derive(Clone, Copy)]
pub struct PlanSelector<'t, 'n> {
    tables: &'t [PlanColumn<'n>],
    /// This is `None` for the tables' `default`.
    row: Option<&'t [u8]>,
}

/// Holds one table as it is written. Its rows are indexed by their values in one spelling.
struct PlanColumn<'n> {
    node: &'n YamlNode,
    fields: YamlFields<'n>,
    rows: IndexMap<Vec<u8>, &'n (YamlNode, YamlNode)>,
}

impl<'n> PlanSelector<'_, 'n> {
    /// Returns the selected row, or `None` if the limit has no table.
    pub fn plan(self) -> Option<PlanId> {
        (!self.tables.is_empty()).then(|| self.row.map_or(PlanId::DEFAULT, PlanId::of_name))
    }

    /// Returns the number that `node` has for the selected row, which is `node` itself unless it is a table.
    pub fn number(self, node: &'n YamlNode) -> Result<&'n YamlNode, Diagnostic> {
        match self.table(node).and_then(|table| table.fields.entry("per")) {
            Some((key, _)) => Err(key.error("this number has no period", "remove `per` from the table")),
            None => self.amount(node),
        }
    }

    /// Returns the amount and the period of a quota for the selected row, or `None` if `node` is no table.
    pub fn quota(self, node: &'n YamlNode) -> Result<Option<(&'n YamlNode, &'n YamlNode)>, Diagnostic> {
        let period = |table: &PlanColumn<'n>| table.fields.require("per", "add the period, such as `per: month`");
        self.table(node).map(|table| Ok((self.amount(node)?, period(table)?))).transpose()
    }

    fn amount(self, node: &'n YamlNode) -> Result<&'n YamlNode, Diagnostic> {
        let Some(table) = self.table(node) else { return Ok(node) };
        let listed = self.row.and_then(|row| table.rows.get(row)).map(|(_, number)| number);
        listed.or(table.fields.get("default")).ok_or_else(|| {
            let missing = String::from_utf8_lossy(self.row.unwrap_or_default());
            node.error(format!("this table has no number for `{missing}`"), "list it, or add a `default`")
        })
    }

    fn table(&self, node: &YamlNode) -> Option<&PlanColumn<'n>> {
        self.tables.iter().find(|table| std::ptr::eq(table.node, node))
    }
}

/// Calls `read_row` for each row of the tables among `numbers`, or once if there is no table. Returns the result for the
/// default row or else the first, and the table.
pub fn read_by_plan<'n, T>(
    numbers: impl IntoIterator<Item = &'n YamlNode>,
    schema: &AttributeSchema,
    mut read_row: impl FnMut(PlanSelector<'_, 'n>) -> Result<T, Diagnostic>,
) -> Result<(T, Option<PlanTable<T>>), Diagnostic> {
    let (mut tables, mut shared_attribute) = (Vec::new(), None);
    for node in numbers.into_iter().filter(|node| node.is_map()) {
        let fields = node.fields("a table", TABLE_KEYS)?;
        let by = fields.require("by", TABLE_SYNTAX_HELP)?;
        let attribute = attributes::read_attribute_reference(by, schema)?;
        if *shared_attribute.get_or_insert(attribute) != attribute {
            return Err(by.error("the tables of one limit must be by the same attribute", "use two limits"));
        }
        let rows = read_rows(fields.require("values", TABLE_SYNTAX_HELP)?, schema[attribute].kind)?;
        tables.push(PlanColumn { node, fields, rows });
    }
    let Some(attribute) = shared_attribute else {
        return Ok((read_row(PlanSelector { tables: &[], row: None })?, None));
    };

    let mut values = IndexMap::new();
    for (row, (value, _)) in tables.iter().flat_map(|table| &table.rows) {
        // Two tables with different patterns could each match a value with another row.
        if is_pattern(value, schema[attribute].kind)? && tables.iter().any(|table| !table.rows.contains_key(row)) {
            return Err(value.error("another table of this limit lacks this pattern", "list it in each"));
        }
        values.entry(row.as_slice()).or_insert(value);
    }
    let has_default = tables.iter().all(|table| table.fields.get("default").is_some());
    let listed = values.iter().map(|(&row, value)| Ok((Some(row), Some(row_name(value, schema[attribute].kind)?))));
    let rows = listed.chain(has_default.then_some(Ok((None, None)))).map(|entry: Result<_, Diagnostic>| {
        let (row, name) = entry?;
        let selector = PlanSelector { tables: &tables, row };
        Ok(PlanRow { id: selector.plan().unwrap_or_default(), name, numbers: read_row(selector)? })
    });
    let table = PlanTable {
        rows: rows.collect::<Result<_, Diagnostic>>()?,
        row_indices: build_value_table(attribute, values.values().copied().zip(0..), schema)?,
    };
    let row = values.keys().next().copied().filter(|_| !has_default);
    Ok((read_row(PlanSelector { tables: &tables, row })?, Some(table)))
}

/// Reads one table whose rows each hold several numbers, such as a model's prices.
pub fn read_table<T>(
    attribute: AttributeId,
    values: &YamlNode,
    default: Option<&YamlNode>,
    schema: &AttributeSchema,
    read_row: impl Fn(&YamlNode) -> Result<T, Diagnostic>,
) -> Result<PlanTable<T>, Diagnostic> {
    let kind = schema[attribute].kind;
    let entries = read_rows(values, kind)?;
    let listed = entries.iter().map(|(row, (value, numbers))| {
        Ok(PlanRow { id: PlanId::of_name(row), name: Some(row_name(value, kind)?), numbers: read_row(numbers)? })
    });
    let default = default.map(|numbers| Ok(PlanRow { id: PlanId::DEFAULT, name: None, numbers: read_row(numbers)? }));
    Ok(PlanTable {
        rows: listed.chain(default).collect::<Result<_, Diagnostic>>()?,
        row_indices: build_value_table(attribute, entries.values().map(|(value, _)| value).zip(0..), schema)?,
    })
}

/// A row's name is shown in answers, logs and metrics, so a private value is masked.
fn row_name(value: &YamlNode, kind: AttributeKind) -> Result<Box<str>, Diagnostic> {
    Ok(if kind.is_private() { masking::mask_pattern(value, kind).into() } else { value.read_name("a value")?.into() })
}

fn read_rows(values: &YamlNode, kind: AttributeKind) -> Result<IndexMap<Vec<u8>, &(YamlNode, YamlNode)>, Diagnostic> {
    let entries = values.entries("a map of values to numbers")?;
    match entries.len() {
        0 => return Err(values.error("this table lists no value", TABLE_SYNTAX_HELP)),
        1..=MAX_PLANS => {}
        _ => {
            let message = format!("a table lists at most {MAX_PLANS} values");
            return Err(values.error(message, "give single customers their numbers with `tidegate override`"));
        }
    }
    let mut rows = IndexMap::new();
    for entry @ (value, number) in entries {
        if number.items().is_empty() {
            let help = "inside `{ }` a comma ends a number, so write it like `1_000`";
            return Err(value.error(format!("`{}` has no number", value.trimmed_text("a value")?), help));
        }
        let row = if is_pattern(value, kind)? {
            value.trimmed_text("a value")?.into()
        } else {
            conditions::normalize_pattern(value, kind)?
        };
        if rows.insert(row, entry).is_some() {
            return Err(value.error("this value is already listed, in another spelling", "remove one"));
        }
    }
    Ok(rows)
}
