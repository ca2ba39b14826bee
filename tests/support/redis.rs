//! A Redis of one's own.

use redis::FromRedisValue;
use tempfile::TempDir;

use super::process::{Process, free_port, tool};

pub struct Redis {
    pub process: Process,
    pub port: u16,
    folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(options: &[&str]) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        Self { process: launch(port, &folder, options), port, folder }
    }

    /// Starts it again, empty, on the same port.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = launch(self.port, &self.folder, &[]);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        redis::Cmd::new().arg(words).query(&mut self.connect()).unwrap()
    }

    /// In order, without the one by which instances compare their secrets.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.query(&["KEYS", "*"]);
        keys.retain(|key| !key.ends_with("#secret"));
        keys.sort();
        keys
    }
}

fn launch(port: u16, folder: &TempDir, options: &[&str]) -> Process {
    let mut command = tool("redis-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]).args(options);
    Process::start(command.current_dir(folder), port)
}
