//! `tidegate init`: the shipped examples, from inside the binary.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use super::{Failure, POLICY_SCHEMA, say};

/// Each file's path in the repository, and its text.
macro_rules! shipped {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../../", $path)))),*] };
}

const NGINX_INCLUDES: &[(&str, &str)] = &shipped![
    "nginx/tidegate/ask.conf",
    "nginx/tidegate/bandwidth.conf",
    "nginx/tidegate/gate.conf",
    "nginx/tidegate/outcomes.conf",
    "nginx/tidegate/passed.conf",
    "nginx/tidegate/protect.conf",
    "nginx/tidegate/quota-headers.conf",
    "nginx/tidegate/refusal.conf",
    "nginx/tidegate/request.conf",
];

#[derive(clap::Args)]
pub struct Init {
    #[arg(default_value = "api", ignore_case = true)]
    starter: Starter,
    /// Where to write. No file is overwritten
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    dir: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Starter {
    /// A public API with keys
    Api,
    /// An endpoint that sends text messages
    Sms,
    /// A password login
    Login,
}

impl Init {
    pub fn run(self) -> Result<(), Failure> {
        let [(example, policy), envoy, nginx] = match self.starter {
            Starter::Api => shipped!["examples/api.yaml", "envoy/api.yaml", "nginx/api.conf"],
            Starter::Sms => shipped!["examples/sms.yaml", "envoy/sms.yaml", "nginx/sms.conf"],
            Starter::Login => shipped!["examples/login.yaml", "envoy/login.yaml", "nginx/login.conf"],
        };
        let policy = format!("# yaml-language-server: $schema=policy.schema.json\n{policy}");
        let own = [("policy.yaml", policy.as_str()), ("policy.schema.json", POLICY_SCHEMA), envoy, nginx];
        let files: Vec<_> = own.iter().chain(NGINX_INCLUDES).map(|&(path, text)| (self.dir.join(path), text)).collect();
        if let Some((path, _)) = files.iter().find(|(path, _)| path.exists()) {
            return Err(Failure::of(format_args!(
                "{} exists, so nothing was written; choose another --dir",
                path.display()
            )));
        }
        for (path, text) in &files {
            let file = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
            file.and_then(|mut file| file.write_all(text.replace(example, "policy.yaml").as_bytes()))
                .map_err(Failure::in_file(path))?;
        }
        say(format_args!(
            "Wrote policy.yaml, {} and {} in `{}`. Each begins with how to run it.",
            envoy.0,
            nginx.0,
            self.dir.display()
        ));
        Ok(())
    }
}
