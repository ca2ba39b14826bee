//! Runs `tidegate init`, which writes a starter policy, and the cases and proxy configs that go with it.

mod framework_login_profiles;
mod login_starter;
mod secret_file;

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use self::login_starter::{LoginPolicyGenerator, LoginPolicyOptions};
use super::{CliError, POLICY_JSON_SCHEMA, print_line};

/// Embeds files from the repository as an array of `(path, contents)` pairs.
macro_rules! embed_files {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../../../", $path)))),*] };
}

const NGINX_INCLUDES: &[(&str, &str)] = &embed_files![
    "nginx/tidegate/again.conf",
    "nginx/tidegate/application.conf",
    "nginx/tidegate/ask.conf",
    "nginx/tidegate/bandwidth.conf",
    "nginx/tidegate/check.conf",
    "nginx/tidegate/forwarded.conf",
    "nginx/tidegate/gate.conf",
    "nginx/tidegate/outcomes.conf",
    "nginx/tidegate/passed.conf",
    "nginx/tidegate/protect.conf",
    "nginx/tidegate/quota-headers.conf",
    "nginx/tidegate/refusal.conf",
    "nginx/tidegate/request.conf",
    "nginx/tidegate/retry.conf",
    "nginx/tidegate/unavailable.conf",
];

const CASES_FILE: &str = "policy.cases.yaml";
const CAPTCHA_SECRET_ENV_VAR: &str = "TURNSTILE_SECRET";

#[derive(clap::Args)]
pub struct InitArgs {
    #[arg(default_value = "api", ignore_case = true)]
    starter: StarterTemplate,
    /// The folder to write the files to. Existing files are never overwritten
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    dir: PathBuf,
    #[command(flatten, next_help_heading = "For login")]
    login: LoginPolicyOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum StarterTemplate {
    /// A public API with keys
    Api,
    /// An API with plans, monthly quotas and prepaid credit
    Plans,
    /// A language model's API, with limits on tokens and money
    Llm,
    /// An endpoint that sends text messages
    Sms,
    /// A password login
    Login,
    /// One-time codes that Tidegate sends and verifies
    Codes,
}

/// Holds the files that are specific to one starter.
struct StarterTemplateFiles {
    /// The embedded files refer to the policy by this repository path, which is replaced with `policy.yaml` on writing.
    example_policy_path: &'static str,
    policy_yaml: String,
    cases_yaml: String,
    /// Each proxy config is a pair of its path and its contents.
    proxy_configs: Vec<(&'static str, String)>,
}

impl StarterTemplateFiles {
    /// Treats the first file as the policy, the second as its cases, and the remaining files as proxy configs.
    fn from_embedded<const N: usize>(files: [(&'static str, &str); N]) -> Self {
        let mut files = files.into_iter().map(|(path, text)| (path, text.to_owned()));
        let (example_path, policy) = files.next().unwrap_or_default();
        let (_, cases_yaml) = files.next().unwrap_or_default();
        Self { example_policy_path: example_path, policy_yaml: policy, cases_yaml, proxy_configs: files.collect() }
    }

    /// Returns the cases with the names that they and their policy get when they are written.
    fn cases_for_written_policy(&self) -> String {
        let name = self.example_policy_path.trim_start_matches("examples/").trim_end_matches(".yaml");
        let cases = self.cases_yaml.replace(&format!("examples/{name}.cases.yaml"), CASES_FILE);
        cases.replace(&format!("\npolicy: {name}.yaml"), "\npolicy: policy.yaml")
    }

    fn for_login(login: &LoginPolicyGenerator) -> Self {
        let proxy_configs = embed_files!["envoy/login.yaml", "nginx/login.conf"];
        Self {
            example_policy_path: "examples/login.yaml",
            policy_yaml: login.render_policy(),
            cases_yaml: login.render_cases(),
            proxy_configs: proxy_configs.map(|(path, text)| (path, login.render_proxy_config(text))).into(),
        }
    }
}

impl InitArgs {
    pub fn run(self) -> Result<(), CliError> {
        if self.starter != StarterTemplate::Login && self.login != LoginPolicyOptions::default() {
            return Err(CliError::from_message(format_args!(
                "--app, --path and --field are for `tidegate init login`"
            )));
        }
        let login = LoginPolicyGenerator::new(&self.login);
        let files = match self.starter {
            StarterTemplate::Api => StarterTemplateFiles::from_embedded(embed_files![
                "examples/api.yaml",
                "examples/api.cases.yaml",
                "envoy/api.yaml",
                "nginx/api.conf"
            ]),
            StarterTemplate::Plans => StarterTemplateFiles::from_embedded(embed_files![
                "examples/plans.yaml",
                "examples/plans.cases.yaml",
                "envoy/plans.yaml",
                "nginx/plans.conf"
            ]),
            StarterTemplate::Llm => StarterTemplateFiles::from_embedded(embed_files![
                "examples/llm.yaml",
                "examples/llm.cases.yaml",
                "envoy/llm.yaml",
                "nginx/llm.conf"
            ]),
            StarterTemplate::Sms => StarterTemplateFiles::from_embedded(embed_files![
                "examples/sms.yaml",
                "examples/sms.cases.yaml",
                "envoy/sms.yaml",
                "nginx/sms.conf"
            ]),
            StarterTemplate::Codes => {
                StarterTemplateFiles::from_embedded(embed_files!["examples/codes.yaml", "examples/codes.cases.yaml"])
            }
            StarterTemplate::Login => StarterTemplateFiles::for_login(&login),
        };
        self.write_starter_files(&files)?;
        if self.starter == StarterTemplate::Login {
            print_line(format_args!("{}", login.describe_assumptions()));
        }
        self.print_next_steps(files.policy_yaml.contains(CAPTCHA_SECRET_ENV_VAR));
        Ok(())
    }

    fn write_starter_files(&self, starter: &StarterTemplateFiles) -> Result<(), CliError> {
        let StarterTemplateFiles { example_policy_path: example_path, policy_yaml: policy, proxy_configs, .. } =
            starter;
        let cases = starter.cases_for_written_policy();
        let policy = format!("# yaml-language-server: $schema=policy.schema.json\n{policy}");
        let mut files =
            vec![("policy.yaml", policy.as_str()), (CASES_FILE, &cases), ("policy.schema.json", POLICY_JSON_SCHEMA)];
        files.extend(proxy_configs.iter().map(|(path, text)| (*path, text.as_str())));
        if !proxy_configs.is_empty() {
            files.extend(NGINX_INCLUDES);
        }
        if let Some(path) = files.iter().map(|(path, _)| self.dir.join(path)).find(|path| path.exists()) {
            return Err(CliError::from_message(format_args!(
                "{} exists, so nothing was written; choose another --dir",
                path.display()
            )));
        }

        let secret_folder = self.dir.join(secret_file::SECRET_FOLDER);
        let is_new =
            secret_file::create_secret_if_missing(&secret_folder).map_err(CliError::for_file(&secret_folder))?;
        for (path, text) in files {
            let path = self.dir.join(path);
            let file = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(&path));
            file.and_then(|mut file| file.write_all(text.replace(example_path, "policy.yaml").as_bytes()))
                .map_err(CliError::for_file(&path))?;
        }

        let folder = self.dir.display();
        match &proxy_configs[..] {
            [(envoy, _), (nginx, _)] => {
                print_line(format_args!(
                    "Wrote policy.yaml, {envoy} and {nginx} in `{folder}`. Each begins with how to run it."
                ));
            }
            _ => print_line(format_args!(
                "Wrote policy.yaml in `{folder}`. Your application calls Tidegate, so it needs no proxy."
            )),
        }
        print_line(format_args!("Wrote the policy's tests too. Run them there with `tidegate test {CASES_FILE}`."));
        print_line(format_args!(
            "{} {}/secret, which Git ignores. Give the same one to all instances that share a Redis.",
            if is_new { "Made a secret in" } else { "Kept the secret in" },
            secret_file::SECRET_FOLDER
        ));
        Ok(())
    }

    fn print_next_steps(&self, has_captcha: bool) {
        if has_captcha {
            print_line(format_args!(
                "No captcha passes until {CAPTCHA_SECRET_ENV_VAR} holds your Turnstile secret key."
            ));
        }
        let record_path = format!("{}/record.db", secret_file::SECRET_FOLDER);
        let has_record = self.starter == StarterTemplate::Codes;
        if has_record {
            print_line(format_args!(
                "Messages are recorded in {record_path}, for `tidegate messages` and `tidegate spend`."
            ));
        }
        if self.starter == StarterTemplate::Llm {
            print_line("Put your models and their prices in policy.yaml. A model with no price is refused.");
        }
        if matches!(self.starter, StarterTemplate::Plans | StarterTemplate::Llm) {
            print_line(
                "Before you bill anybody, add --store redis://HOST:6379. Without it, a restart forgets usage and credit.",
            );
        }
        print_line(format_args!("\nTo start:\n"));
        if self.dir != Path::new(".") {
            print_line(format_args!("  cd -- '{}'", self.dir.display().to_string().replace('\'', r"'\''")));
        }
        print_line(format_args!(r#"  export TIDEGATE_SECRET="$(cat {}/secret)""#, secret_file::SECRET_FOLDER));
        let captcha =
            has_captcha.then(|| format!(r#"{CAPTCHA_SECRET_ENV_VAR}="${{{CAPTCHA_SECRET_ENV_VAR}:-unset}}" "#));
        let record = has_record.then(|| format!(" --record sqlite:{record_path}"));
        let (captcha, record) = (captcha.unwrap_or_default(), record.unwrap_or_default());
        print_line(format_args!("  {captcha}tidegate serve --config policy.yaml{record}"));
    }
}
