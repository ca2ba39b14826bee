//! Runs `tidegate init`, and gives tests the policy and proxy configs that the command writes.

use std::{fs, path::Path};

use tempfile::TempDir;

use super::{proxy::ProxyProcess, tidegate, tidegate::TidegateProcess};

pub struct StarterProject {
    template_name: String,
    folder: TempDir,
}

impl StarterProject {
    /// Runs `tidegate init` with space-separated arguments, of which the first names the starter.
    pub fn run_tidegate_init(arguments: &str) -> Self {
        let (arguments, folder) = (arguments.split(' ').collect::<Vec<_>>(), TempDir::new().unwrap());
        let (code, output) = tidegate::run_tidegate_cli(folder.path(), &[&["init"], &arguments[..]].concat());
        assert_eq!(code, 0, "{output}");
        Self { template_name: arguments[0].into(), folder }
    }

    /// Returns the starter's policy with `(old, new)` replacements applied. The policy trusts loopback as a proxy, so a
    /// test can choose any client address with `X-Forwarded-For`.
    pub fn edited_policy(&self, edits: &[(&str, &str)]) -> String {
        let text = fs::read_to_string(self.folder.path().join("policy.yaml")).unwrap();
        super::apply_replacements(text + "client_ip: { trusted_proxies: [127.0.0.1] }\n", edits)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts a proxy on one of the starter's configs, with `(old, new)` replacements applied.
    pub fn start_proxy(
        &self,
        config: &str,
        instance: &TidegateProcess,
        app_port: u16,
        edits: &[(&str, &str)],
    ) -> ProxyProcess {
        ProxyProcess::start_in(self.folder(), config, instance, app_port, edits)
    }

    /// Starts Envoy in front of the first instance, and NGINX in front of the second.
    pub fn start_proxies(&self, instances: [&TidegateProcess; 2], app_port: u16) -> [ProxyProcess; 2] {
        let start = |config: String, instance| self.start_proxy(&config, instance, app_port, &[]);
        [
            start(format!("envoy/{}.yaml", self.template_name), instances[0]),
            start(format!("nginx/{}.conf", self.template_name), instances[1]),
        ]
    }
}
