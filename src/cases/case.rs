//! Defines a case and its steps, and reads them. Every name in a case is checked, so that no typo makes it pass.

use foldhash::HashMap;
use indexmap::IndexSet;
use tidegate_engine::{
    limit::Time,
    policy::{self, Diagnostic, Policy, SourcePosition, YamlFields, YamlNode},
};

use super::{
    clock, credit::CaseCredit, expectation::Expectation, outcome::CaseOutcome, read_whole_number, read_with,
    request::RequestTemplate, services::CaptchaAnswer,
};

/// This bounds the memory of a case's counters and tickets.
const MAX_REQUESTS_PER_CASE: u64 = 1_000_000;

/// Lists the keys of each kind of step. The first key names the kind.
const REQUEST_KEYS: &[&str] = &["request", "times", "captcha", "outcome", "usage", "id", "expect"];
const FINISH_KEYS: &[&str] = &["finish", "outcome", "usage"];
const CREDIT_KEYS: &[&str] = &["credit", "rule", "add"];
const WAIT_KEYS: &[&str] = &["wait"];
const WAIT_UNTIL_KEYS: &[&str] = &["wait_until"];

pub struct Case {
    pub name: String,
    pub at: SourcePosition,
    pub(super) start: Time,
    pub(super) steps: Vec<Step>,
}

pub(super) struct Step {
    pub at: SourcePosition,
    pub times: u64,
    pub action: Action,
}

pub(super) enum Action {
    Request(Box<RequestStep>),
    /// Ends the requests of the earlier step that has this `id`.
    Finish {
        id: String,
        outcome: CaseOutcome,
    },
    Credit(CaseCredit),
    SetClock(Time),
}

pub(super) struct RequestStep {
    pub template: RequestTemplate,
    pub captcha: Option<CaptchaAnswer>,
    pub ending: Ending,
    pub expectation: Option<Expectation>,
}

/// Says when an allowed request's outcome is reported.
pub(super) enum Ending {
    Never,
    AtOnce(CaseOutcome),
    /// A later step may finish the request by this `id`.
    Later(String),
}

impl Case {
    pub(super) fn read(node: &YamlNode, policy: &Policy, file_start: Time) -> Result<Self, Diagnostic> {
        let fields = node.fields("a case", &["name", "start", "steps"])?;
        let name = fields.require("name", "say in a few words what the case shows")?;
        let start = fields.read("start", |node| clock::read_time(node, &policy.time_zone))?.unwrap_or(file_start);
        let mut reader = StepReader { policy, now: start, request_count: 0, unfinished: HashMap::default() };
        let steps: Vec<_> = fields.list("steps").iter().map(|step| reader.read(step)).collect::<Result<_, _>>()?;
        if !steps.iter().any(|step| matches!(&step.action, Action::Request(step) if step.expectation.is_some())) {
            return Err(name.error("this case expects nothing", "add `expect` to a request in its `steps`"));
        }
        Ok(Self { name: name.trimmed_text("a name")?.into(), at: name.at, start, steps })
    }
}

/// Reads one case's steps in order, and keeps what later steps depend on.
struct StepReader<'p> {
    policy: &'p Policy,
    now: Time,
    request_count: u64,
    /// Maps each `id` that no step has finished to whether its requests are calls for one-time codes.
    unfinished: HashMap<String, bool>,
}

impl StepReader<'_> {
    fn read(&mut self, node: &YamlNode) -> Result<Step, Diagnostic> {
        let kinds = [REQUEST_KEYS, FINISH_KEYS, CREDIT_KEYS, WAIT_KEYS, WAIT_UNTIL_KEYS];
        let all_keys: Vec<_> = kinds.concat().into_iter().collect::<IndexSet<_>>().into_iter().collect();
        let fields = node.fields("a step", &all_keys)?;
        let kind = kinds.iter().find_map(|keys| Some((*keys, fields.get(keys[0])?)));
        let Some((keys, value)) = kind else {
            return Err(
                node.error("this step does nothing", "add `request`, `wait`, `wait_until`, `finish` or `credit`")
            );
        };
        let mut foreign_keys = all_keys.iter().filter(|key| !keys.contains(key));
        if let Some((&name, (key, _))) = foreign_keys.find_map(|name| Some((name, fields.entry(name)?))) {
            let help = match name {
                "rule" => "to expect a rule, write `expect: { verdict: reject, rule: NAME }`",
                _ => "remove it, or make it part of another step",
            };
            return Err(key.error(format!("`{name}` does not go with `{}`", keys[0]), help));
        }
        let action = match keys {
            REQUEST_KEYS => Action::Request(self.read_request(value, &fields)?.into()),
            FINISH_KEYS => self.read_finish(value, &fields)?,
            CREDIT_KEYS => Action::Credit(CaseCredit::read(value, &fields, self.policy)?),
            WAIT_KEYS => self.move_clock(value, self.now + read_with(value, "a duration", policy::parse_duration)?)?,
            _ => self.move_clock(value, clock::read_time(value, &self.policy.time_zone)?)?,
        };
        let times = fields.read("times", |node| self.read_times(node))?.unwrap_or(1);
        Ok(Step { at: node.at, times, action })
    }

    fn read_times(&mut self, node: &YamlNode) -> Result<u64, Diagnostic> {
        let times = read_whole_number(node)?;
        self.request_count = self.request_count.saturating_add(times);
        if times == 0 || self.request_count > MAX_REQUESTS_PER_CASE {
            return Err(node.error("`times` is out of range", "use at least 1, and at most a million in one case"));
        }
        Ok(times)
    }

    fn read_request(&mut self, node: &YamlNode, fields: &YamlFields<'_>) -> Result<RequestStep, Diagnostic> {
        let template = RequestTemplate::read(node, self.policy)?;
        let is_code_call = template.code_call.is_some();
        let ending = match (fields.get("id"), CaseOutcome::read(fields, self.policy, is_code_call)?) {
            (None, outcome) => outcome.map_or(Ending::Never, Ending::AtOnce),
            (Some(node), Some(_)) => {
                return Err(node.error("a request with an `id` ends later", "move `outcome` to its `finish` step"));
            }
            (Some(node), None) => {
                let id = node.trimmed_text("an id")?;
                self.unfinished.insert(id.into(), is_code_call);
                Ending::Later(id.into())
            }
        };
        Ok(RequestStep {
            template,
            ending,
            captcha: fields.read("captcha", |node| CaptchaAnswer::read(node, self.policy))?,
            expectation: fields.read("expect", |node| Expectation::read(node, self.policy))?,
        })
    }

    fn read_finish(&mut self, node: &YamlNode, fields: &YamlFields<'_>) -> Result<Action, Diagnostic> {
        let id = node.trimmed_text("the `id` of a request")?;
        let is_code_call = self.unfinished.remove(id).ok_or_else(|| {
            node.error(format!("no unfinished request has the id `{id}`"), "give an earlier request that `id`")
        })?;
        let outcome = CaseOutcome::read(fields, self.policy, is_code_call)?;
        let outcome =
            outcome.ok_or_else(|| node.error("`finish` needs `outcome`", "add one such as `outcome: 200`"))?;
        Ok(Action::Finish { id: id.into(), outcome })
    }

    fn move_clock(&mut self, node: &YamlNode, time: Time) -> Result<Action, Diagnostic> {
        if time < self.now {
            let now = clock::format_time(self.now, &self.policy.time_zone);
            return Err(node.error(format!("the clock is already at {now}"), "name a later time, or set `start`"));
        }
        self.now = clock::require_in_range(node, time)?;
        Ok(Action::SetClock(time))
    }
}
