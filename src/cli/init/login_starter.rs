//! Generates the login starter's policy, cases and proxy configs for one framework, login path and account field.

use super::framework_login_profiles::{self, FrameworkLoginProfile, WebFramework};

const LOGIN_POLICY_TEMPLATE: &str = include_str!("login.yaml.in");
const BAN_RULE_TEMPLATE: &str = include_str!("login-ban.yaml.in");
const CASES_TEMPLATE: &str = include_str!("login.cases.yaml.in");
const BAN_CASE_TEMPLATE: &str = include_str!("login-ban.cases.yaml.in");

#[derive(Default, PartialEq, Eq, clap::Args)]
pub struct LoginPolicyOptions {
    /// The application's framework. Without this flag, no response status counts as a correct password
    #[arg(long, ignore_case = true)]
    app: Option<WebFramework>,
    /// The path that the login form posts to, if it is not the framework's usual one
    #[arg(long, value_parser = parse_login_path)]
    path: Option<String>,
    /// The form field that holds the account name, if it is not the framework's usual one
    #[arg(long, value_name = "NAME", value_parser = parse_account_field)]
    field: Option<String>,
}

/// Returns true if `text` is not empty and has only letters, digits and `punctuation`. Other characters would need
/// escaping in YAML, in a path pattern or in an NGINX config.
fn needs_no_escaping(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|character| character.is_alphanumeric() || punctuation.contains(character))
}

fn parse_login_path(text: &str) -> Result<String, &'static str> {
    let path = format!("/{}", text.trim().trim_start_matches('/'));
    let is_resolved = !path.contains("//") && path.split('/').all(|segment| !matches!(segment, "." | ".."));
    (needs_no_escaping(&path, "/-_.~*") && is_resolved && !text.trim().is_empty())
        .then_some(path)
        .ok_or("write only the path, such as /accounts/login/, with no host or query; `*` stands for any text")
}

fn parse_account_field(text: &str) -> Result<String, &'static str> {
    let field = text.trim().replace('[', ".").replace(']', "");
    (needs_no_escaping(&field, "-_.") && !field.starts_with('-'))
        .then_some(field)
        .ok_or("write a name such as email or user[email]")
}

pub struct LoginPolicyGenerator {
    framework: &'static FrameworkLoginProfile,
    login_path: String,
    account_field: String,
}

impl LoginPolicyGenerator {
    pub fn new(LoginPolicyOptions { app, path, field }: &LoginPolicyOptions) -> Self {
        let framework =
            app.map_or(&framework_login_profiles::UNKNOWN_FRAMEWORK, |app| app.login_profile(path.as_deref()));
        let path = path.as_deref().unwrap_or(framework.login_path).into();
        Self { framework, login_path: path, account_field: field.as_deref().unwrap_or(framework.account_field).into() }
    }

    /// Describes the assumptions of the generated policy, so that the user can check them.
    pub fn describe_assumptions(&self) -> String {
        format!(
            "The policy limits POST {} by its field `{}`. {}",
            self.password_checking_paths().join(" and "),
            self.account_field,
            self.framework.statuses_explanation
        )
    }

    pub fn render_policy(&self) -> String {
        let Self { framework, login_path: path, account_field: field } = self;
        let (attempts, ban_rule) = self.attempts_and_ban(BAN_RULE_TEMPLATE);
        let mut attributes =
            if ban_rule.is_empty() { String::new() } else { "\n  fetch_site: { header: sec-fetch-site }".into() };
        let mut ban_condition = "*logins".into();
        if let Some(name) = framework.csrf_cookie {
            // The whole `Cookie` header is matched, because a browser may send two CSRF cookies with the same name.
            attributes += "\n  cookies: { header: cookie }";
            ban_condition = format!("{{ <<: *logins, cookies: \"*{name}=*\" }}");
        }
        let success_outcomes = [framework.success_statuses, &["success"]].concat();
        let query = if framework.reads_account_from_query { format!(", query: {field}") } else { String::new() };
        // Many frameworks also serve the path with a format suffix, such as `/login.json`.
        let patterns: Vec<_> = self
            .password_checking_paths()
            .iter()
            .map(|path| format!("{path}, {}.*", trim_trailing_slash(path)))
            .collect();
        let values: [(&str, &str); 12] = [
            ("$BAN_RULE\n", ban_rule),
            ("$BAN_CONDITION", &ban_condition),
            ("$ATTRIBUTES", &attributes),
            ("$ATTEMPTS", attempts),
            ("$EXPLANATION", framework.statuses_explanation),
            ("$SUCCESS", &success_outcomes.join(", ")),
            ("$NO_GUESS", &[&success_outcomes, framework.password_unchecked_statuses].concat().join(", ")),
            ("$PATTERNS", &patterns.join(", ")),
            ("$PATH", path),
            ("$FIELD", field),
            ("$QUERY", &query),
            ("$OUTCOME", if ban_rule.is_empty() { "To count only failures" } else { "To overrule the status" }),
        ];
        fill_in(LOGIN_POLICY_TEMPLATE, &values)
    }

    pub fn render_cases(&self) -> String {
        let (attempts, ban_case) = self.attempts_and_ban(BAN_CASE_TEMPLATE);
        let success =
            self.framework.success_statuses.first().map_or("success".into(), |status| status.replace('x', "0"));
        let cookie = self.framework.csrf_cookie.map(|name| format!(", headers: {{ cookie: {name}=abc }}"));
        let values: [(&str, &str); 6] = [
            ("$BAN_CASE\n", ban_case),
            ("$ATTEMPTS", attempts),
            ("$SUCCESS", &success),
            ("$COOKIE", &cookie.unwrap_or_default()),
            ("$PATH", &self.login_path.replace('*', "any")),
            ("$FIELD", &self.account_field),
        ];
        fill_in(CASES_TEMPLATE, &values)
    }

    /// Returns the number of attempts, and `ban_template` if the policy bans. A low number and a ban are safe only if
    /// the response status shows which logins were correct.
    fn attempts_and_ban(&self, ban_template: &'static str) -> (&'static str, &'static str) {
        if self.framework.success_statuses.is_empty() { ("10", "") } else { ("5", ban_template) }
    }

    /// Substitutes the login paths into one of the shipped proxy configs.
    pub fn render_proxy_config(&self, template: &str) -> String {
        let as_regex =
            |path: &String| format!("^{}|", trim_trailing_slash(path).replace('.', r"\.").replace('*', ".*"));
        let location: String = self.password_checking_paths().iter().map(as_regex).collect();
        template.replace("^/login|", &location).replace("POST /login,", &format!("POST {},", self.login_path))
    }

    /// Returns every path at which the application checks a password.
    fn password_checking_paths(&self) -> Vec<String> {
        let FrameworkLoginProfile { front_controller_prefix: front_controller, admin_login_path: admin_path, .. } =
            self.framework;
        let prefixed = front_controller.map(|prefix| format!("{prefix}{}", self.login_path));
        let admin = admin_path
            .filter(|path| trim_trailing_slash(path) != trim_trailing_slash(&self.login_path))
            .map(String::from);
        [self.login_path.clone()].into_iter().chain(prefixed).chain(admin).collect()
    }
}

fn fill_in(template: &str, values: &[(&str, &str)]) -> String {
    values.iter().fold(template.into(), |text, (placeholder, value)| text.replace(placeholder, value))
}

/// Removes a trailing slash, unless the path is just `/`.
fn trim_trailing_slash(path: &str) -> &str {
    path.strip_suffix('/').filter(|trimmed| !trimmed.is_empty()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_is_the_starter_for_no_framework() {
        let starter = LoginPolicyGenerator::new(&LoginPolicyOptions::default());
        assert_eq!(starter.render_policy(), include_str!("../../../examples/login.yaml"));
        assert_eq!(starter.render_cases(), include_str!("../../../examples/login.cases.yaml"));
    }

    #[test]
    fn a_path_or_field_is_read_as_typed_or_refused() {
        assert_eq!(parse_login_path(" login/ ").unwrap(), "/login/");
        assert_eq!(parse_account_field("user[email]").unwrap(), "user.email");
        for path in ["", "https://shop.example/login", "/login?next=/", "/a b", "/a\"b", "/a/../b", "/$PATH"] {
            assert!(parse_login_path(path).is_err(), "{path}");
        }
    }
}
