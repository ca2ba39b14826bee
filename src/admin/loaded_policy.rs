//! Shows this instance's loaded policies as they were written, one page of rules at a time.

use tidegate_engine::policy::Policy;

use super::{
    AdminError, AdminService,
    api::{PolicyDomain, PolicyPage, PolicyRule, PolicyRuleSetting},
};

const RULES_PER_PAGE: usize = 50;

impl AdminService {
    /// Lists the rules that contain `search` in any letter case, after skipping `offset` of them. The search sees only
    /// the text that is shown, so it cannot be used to guess a masked value.
    pub(super) fn policy_page(&self, search: Option<&str>, offset: Option<&str>) -> Result<PolicyPage, AdminError> {
        let offset = offset.filter(|offset| !offset.is_empty()).map_or(Ok(0), str::parse);
        let offset = offset.map_err(|_| AdminError::BadRequest("`offset` must be a whole number from 0".into()))?;
        let search = search.unwrap_or_default().trim().to_lowercase();

        let domains = self.sorted_domains();
        let policies = domains.iter().map(|domain| &domain.policy);
        let found: Vec<_> = policies
            .clone()
            .flat_map(|policy| (0..policy.rules.len()).map(move |index| (policy, index)))
            .filter(|&(policy, index)| search.is_empty() || rule_contains(&describe_rule(policy, index), &search))
            .collect();
        let page = found.iter().skip(offset).take(RULES_PER_PAGE);
        Ok(PolicyPage {
            domains: policies.map(describe_domain).collect(),
            rules: page.map(|&(policy, index)| describe_rule(policy, index)).collect(),
            total: found.len(),
        })
    }
}

fn describe_domain(policy: &Policy) -> PolicyDomain {
    PolicyDomain {
        name: policy.domain.clone(),
        digest: policy.digest.clone(),
        rule_count: policy.rules.len(),
        block: policy.written.block.as_ref().map(ToString::to_string),
        allow: policy.written.allow.as_ref().map(ToString::to_string),
    }
}

fn describe_rule(policy: &Policy, index: usize) -> PolicyRule {
    let written = &policy.written.rules[index];
    let settings = written.settings.iter();
    PolicyRule {
        domain: policy.domain.clone(),
        name: policy.rules[index].name.clone(),
        settings: settings
            .map(|(name, value)| PolicyRuleSetting { name: name.to_string(), value: value.to_string() })
            .collect(),
        limits: written.limits.iter().map(ToString::to_string).collect(),
    }
}

fn rule_contains(rule: &PolicyRule, lowercase_search: &str) -> bool {
    let contains = |text: &String| text.to_lowercase().contains(lowercase_search);
    [&rule.domain, &rule.name].into_iter().chain(&rule.limits).any(contains)
        || rule.settings.iter().any(|PolicyRuleSetting { name, value }| contains(&format!("{name}: {value}")))
}
