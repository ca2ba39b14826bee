//! Runs Traefik and Caddy on the shipped configs, with the ports changed.

use std::fs;

use tempfile::TempDir;

use super::{apply_replacements, mock_server::MockServer, proxy::ProxyProcess, tidegate::TidegateProcess};
use crate::process::{ChildProcess, eventually, free_port, repository_root, tool_command};

/// Traefik listens before it has loaded its routes. This route shows that it has, without a call to Tidegate.
const TRAEFIK_READINESS_ROUTE: (&str, &str) =
    ("  routers:\n", "  routers:\n    ready: { rule: Path(`/ready`), priority: 1000, service: noop@internal }\n");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardAuthProxy {
    Traefik,
    Caddy,
}

impl ForwardAuthProxy {
    pub const ALL: [Self; 2] = [Self::Traefik, Self::Caddy];

    /// Starts the proxy after applying `(old, new)` text replacements to the config that has its listener.
    pub fn start_with_config_edits(
        self,
        tidegate: &TidegateProcess,
        app: &MockServer,
        edits: &[(&str, &str)],
    ) -> ProxyProcess {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let copy_config = |path: &str, edits: &[(&str, &str)]| {
            let text = apply_replacements(fs::read_to_string(repository_root().join(path)).unwrap(), edits);
            let ports = [(":10000", port), (":9000", app.port), (":8080", tidegate.http_port)];
            let text = ports.iter().fold(text, |text, (shipped, port)| text.replace(shipped, &format!(":{port}")));
            let copy = folder.path().join(path);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(copy, text).unwrap();
        };
        let (program, arguments) = match self {
            Self::Traefik => {
                copy_config("traefik/traefik.yaml", edits);
                copy_config("traefik/dynamic.yaml", &[TRAEFIK_READINESS_ROUTE]);
                ("traefik", &["--configFile=traefik/traefik.yaml"][..])
            }
            Self::Caddy => {
                copy_config("caddy/Caddyfile", edits);
                copy_config("caddy/tidegate.caddy", &[]);
                ("caddy", &["run", "--config", "caddy/Caddyfile"][..])
            }
        };
        let mut command = tool_command(program);
        command.args(arguments).current_dir(&folder).env_clear().env("HOME", folder.path());
        let proxy = ProxyProcess { process: ChildProcess::start(&mut command, port), port, folder };
        eventually("the routes are loaded", || self == Self::Caddy || proxy.get("/ready").status() != 404);
        proxy
    }
}
