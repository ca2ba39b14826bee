//! Parses a limit's amount, period and parameters, such as `rate: 10/s` and `burst`, from YAML into an `Algorithm`.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::{
    PolicyParseContext, attributes,
    node::YamlNode,
    options::LimitOptions,
    quantities,
    tables::{self, PlanSelector},
};
use crate::{
    limit::{Kind, LimitReader, Period, PlanId},
    policy::{AmountUnit, CostSource, Diagnostic, LimitNumbers, OverLimitAction, PlanTable},
    request::AttributeId,
};

const STARTS_SYNTAX_HELP: &str = "write `{ from: ATTRIBUTE }` or `first_request`";

pub struct ParsedAlgorithm {
    /// These are the default plan's numbers, if the limit has a table.
    pub numbers: LimitNumbers,
    pub plans: Option<PlanTable<LimitNumbers>>,
    pub period: Option<Period>,
    pub renewal_day_attribute: Option<AttributeId>,
}

/// Reads the numbers of a limit. `value` is what follows `policy_key`, such as the `10/s` of `rate: 10/s`.
pub fn read_limit_algorithm<'n>(
    (policy_key, value): (&str, &'n YamlNode),
    kind: Kind,
    (cost, unit): (&CostSource, AmountUnit),
    action: &OverLimitAction,
    options: &LimitOptions<'_, '_, 'n>,
    context: &PolicyParseContext<'_>,
) -> Result<ParsedAlgorithm, Diagnostic> {
    let starts = if kind == Kind::Fixed { options.read("starts", |node| read_start(node, context))? } else { None };
    let kind = if starts.is_some() { Kind::Anchored } else { kind };
    let parameters = kind.parameters().iter().filter(|parameter| parameter.may_be_table);
    let parameters = parameters.filter_map(|parameter| options.own.peek(parameter.name));
    let mut period = None;
    let (numbers, plans) = tables::read_by_plan(std::iter::once(value).chain(parameters), context.schema, |plan| {
        let mut reader = YamlLimitReader {
            quota_node: value,
            plan,
            cost,
            unit,
            action,
            options,
            time_zone: &context.schema.time_zone,
            starts_on_a_given_day: starts.flatten().is_some(),
            period: None,
            quota_label: String::new(),
        };
        let algorithm = kind.read_algorithm(&mut reader)?;
        period = reader.period;
        Ok(LimitNumbers { algorithm, label: format!("{policy_key} {}", reader.quota_label) })
    })?;
    Ok(ParsedAlgorithm { numbers, plans, period, renewal_day_attribute: starts.flatten() })
}

/// Returns the attribute that holds each key's day, or `None` for `first_request`.
fn read_start(node: &YamlNode, context: &PolicyParseContext<'_>) -> Result<Option<AttributeId>, Diagnostic> {
    if !node.is_map() {
        let with_help = |error| Diagnostic { help: STARTS_SYNTAX_HELP.into(), ..error };
        return node.read_choice(&[("first_request", None)]).map_err(with_help);
    }
    let from = node.fields("`starts`", &["from"])?.require("from", STARTS_SYNTAX_HELP)?;
    attributes::read_attribute_reference(from, context.schema).map(Some)
}

struct YamlLimitReader<'r, 'o, 'f, 'n> {
    quota_node: &'n YamlNode,
    plan: PlanSelector<'r, 'n>,
    cost: &'r CostSource,
    unit: AmountUnit,
    action: &'r OverLimitAction,
    options: &'r LimitOptions<'o, 'f, 'n>,
    time_zone: &'r TimeZone,
    starts_on_a_given_day: bool,
    period: Option<Period>,
    /// The limit's label shows this canonical spelling of its amount and period.
    quota_label: String,
}

impl LimitReader for YamlLimitReader<'_, '_, '_, '_> {
    type Error = Diagnostic;

    fn value_as_quota(&mut self) -> Result<(u64, Period), Diagnostic> {
        let (amount, (period, spelling)) = match self.plan.quota(self.quota_node)? {
            Some((amount, per)) => (quantities::read_limit_amount(amount, self.unit)?, quantities::read_period(per)?),
            None => quantities::read_limit_quota(self.quota_node, self.unit)?,
        };
        (self.period, self.quota_label) = (Some(period), format!("{}/{spelling}", self.unit.format_limit(amount)));
        Ok((amount, period))
    }

    fn value_as_amount(&mut self) -> Result<u64, Diagnostic> {
        quantities::read_limit_amount(self.plan.number(self.quota_node)?, self.unit)
            .inspect(|&amount| self.quota_label = self.unit.format_limit(amount))
    }

    fn value_as_percentage(&mut self) -> Result<u8, Diagnostic> {
        quantities::read_percentage(self.plan.number(self.quota_node)?)
            .inspect(|percent| self.quota_label = format!("{percent}%"))
    }

    fn quota_parameters(
        &mut self,
        (count_name, default_count): (&'static str, u64),
        (period_name, default_period): (&'static str, Period),
    ) -> Result<(u64, Period), Diagnostic> {
        let count = self.count_parameter(count_name)?.unwrap_or(default_count);
        let written = self.options.read(period_name, quantities::read_period)?;
        let (period, spelling) = written.unwrap_or_else(|| (default_period, default_period.to_string()));
        (self.period, self.quota_label) =
            (Some(period), format!("{} {count_name} {count}/{spelling}", self.quota_label));
        Ok((count, period))
    }

    fn has_period(&self) -> Result<bool, Diagnostic> {
        Ok(self.plan.number(self.quota_node)?.trimmed_text("a number")?.contains('/'))
    }

    fn amount_parameter(&self, name: &'static str) -> Result<Option<u64>, Diagnostic> {
        self.options.read(name, |node| quantities::read_limit_amount(self.plan.number(node)?, self.unit))
    }

    fn count_parameter(&self, name: &'static str) -> Result<Option<u64>, Diagnostic> {
        self.options.read(name, |node| quantities::read_limit_amount(self.plan.number(node)?, AmountUnit::Count))
    }

    fn duration_parameter(&self, name: &'static str) -> Result<Option<Duration>, Diagnostic> {
        self.options.read(name, quantities::read_duration)
    }

    fn positive_duration_parameter(&self, name: &'static str) -> Result<Option<Duration>, Diagnostic> {
        self.options.read(name, quantities::read_positive_duration)
    }

    /// A limit may delay requests only if its action is `reject`, because no other action simply stops the excess.
    fn may_delay(&self) -> bool {
        matches!(self.action, OverLimitAction::Reject)
    }

    fn counts_tokens(&self) -> bool {
        matches!(self.cost, CostSource::Tokens(_))
    }

    fn time_zone(&self) -> TimeZone {
        self.time_zone.clone()
    }

    fn starts_on_a_given_day(&self) -> bool {
        self.starts_on_a_given_day
    }

    fn plan(&self) -> Option<PlanId> {
        self.plan.plan()
    }

    fn error(&self, parameter: Option<&'static str>, message: &str, help: &str) -> Diagnostic {
        parameter.and_then(|name| self.options.get_and_mark_used(name)).unwrap_or(self.quota_node).error(message, help)
    }
}
