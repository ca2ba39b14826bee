//! Checks the README and `docs/` against the product: their policies, commands, links and table of layers.
//!
//! The language of a code block decides how it is checked:
//!
//! - `yaml` must be a valid policy. If its first line is `# NAME.yaml`, the manual's commands can use it. A block
//!   that is named `NAME.cases.yaml` holds cases, which must pass.
//! - `sh` must succeed, line by line. In the walk-through it must also print the `text` block that follows it.
//! - `console` is not run. It is for transcripts that show an error or depend on an earlier answer.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use regex::{Captures, Regex};
use tempfile::TempDir;
use tidegate_testkit::{
    e2e::tidegate::{TidegateProcess, run_tidegate_cli},
    process::{ChildProcess, free_port, repository_root},
    redis::RedisServer,
};
use walkdir::WalkDir;

const WALK_THROUGH_PAGE: &str = "docs/getting-started.md";

/// Returns the README and the Markdown pages in `docs/`.
fn manual_pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(repository_root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.chain([repository_root().join("README.md")])
        .filter(|page| page.extension().is_some_and(|extension| extension == "md"))
        .collect()
}

/// Returns the language and the text of each fenced code block on a page, in order.
fn code_blocks(page: &Path) -> Vec<(String, String)> {
    let markdown = fs::read_to_string(page).unwrap();
    let blocks = markdown.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    blocks.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}

/// Returns the text of the code blocks in `language`. The walk-through is left out, because it has its own test.
fn reference_code_blocks(language: &str) -> Vec<String> {
    let pages = manual_pages().into_iter().filter(|page| !page.ends_with(WALK_THROUGH_PAGE));
    pages.flat_map(|page| code_blocks(&page)).filter(|block| block.0 == language).map(|(_, text)| text).collect()
}

/// Concatenates all files at or below a path of the repository. A path that does not exist gives an empty string.
fn concatenate_files_under(path: &str) -> String {
    let files =
        WalkDir::new(repository_root().join(path)).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.map(|file| fs::read_to_string(file.path()).unwrap()).collect()
}

/// Returns a `PATH` on which a shell finds the binary under test and the tools that `scripts/test` installs.
fn shell_path_variable() -> String {
    let binary_folder = Path::new(env!("CARGO_BIN_EXE_tidegate")).parent().unwrap();
    let tools = repository_root().join("target/tools/bin");
    format!("{}:{}:{}:/usr/sbin", binary_folder.display(), tools.display(), env::var("PATH").unwrap())
}

#[test]
fn the_examples_and_the_manuals_policies_are_valid_without_warnings() {
    let folder = TempDir::new().unwrap();
    let mut files = vec![repository_root().join("examples")];
    for policy in reference_code_blocks("yaml").into_iter().filter(|block| !block.contains("\ncases:\n")) {
        files.push(folder.path().join(format!("{}.yaml", files.len())));
        fs::write(files.last().unwrap(), policy).unwrap();
    }
    assert!(files.len() > 2);
    for file in files {
        let (code, output) = run_tidegate_cli(folder.path(), &["validate", file.to_str().unwrap()]);
        let is_expected = |line: &str| line.contains(": ok: ") || line.contains("only for local trials");
        assert!(code == 0 && output.lines().all(is_expected), "{output}");
    }
}

#[test]
fn the_guide_to_testing_prints_what_its_page_shows() {
    let (folder, blocks) = (TempDir::new().unwrap(), code_blocks(&repository_root().join("docs/testing.md")));
    let [policy, cases, _, passed, failed] = &blocks.into_iter().map(|(_, text)| text).collect::<Vec<_>>()[..] else {
        panic!("the page has other blocks than this test knows");
    };
    fs::write(folder.path().join("guard.cases.yaml"), cases).unwrap();
    for (limit, code, output) in [("5/15m", 0, passed), ("4/15m", 1, failed)] {
        fs::write(folder.path().join("guard.yaml"), policy.replace("5/15m", limit)).unwrap();
        assert_eq!(run_tidegate_cli(folder.path(), &["test", "guard.cases.yaml"]), (code, output.clone()));
    }
}

/// One `sh` block of the walk-through.
struct WalkThroughStep {
    commands: String,
    /// The step must print nothing if the page shows no output for it.
    expected_output: String,
}

fn walk_through_steps() -> Vec<WalkThroughStep> {
    let mut steps: Vec<WalkThroughStep> = Vec::new();
    for (language, text) in code_blocks(&repository_root().join(WALK_THROUGH_PAGE)) {
        match (language.as_str(), steps.last_mut()) {
            ("sh", _) => steps.push(WalkThroughStep { commands: text, expected_output: String::new() }),
            ("text", Some(step)) => step.expected_output.push_str(&text),
            // A `text` block before the first command is the page's diagram, and not expected output.
            ("text", None) => {}
            _ => panic!("nothing checks the walk-through's `{language}` block"),
        }
    }
    steps
}

/// Replaces every wait of 50 to 60 minutes with one placeholder, because the exact wait depends on the test's speed.
fn mask_wait_times(output: &str) -> String {
    let wait = Regex::new(r#"(retry_after":|Retry-After: |more in )(3[0-5]\d\d|3600|1h|5\dm( \d+s)?)\b"#).unwrap();
    wait.replace_all(output, "${1}ABOUT AN HOUR").into_owned()
}

#[test]
fn the_walk_through_prints_what_its_page_shows() {
    const END_OF_STEP_MARKER: &str = "--- end of step ---\n";
    let steps = walk_through_steps();
    assert!(steps.len() > 8);

    let [redis, app, proxy, http, admin, grpc, syslog] = [(); 7].map(|()| free_port());
    let ports = [("6390", redis), ("9000", app), ("10000", proxy), ("8080", http), ("6070", admin)];
    let commands: Vec<_> = steps.iter().map(|step| step.commands.as_str()).collect();
    let script = commands.join(&format!("echo {END_OF_STEP_MARKER}"));
    let script = Regex::new(r"\b\d{4,5}\b").unwrap().replace_all(&script, |number: &Captures<'_>| {
        let port = ports.iter().find(|(on_page, _)| *on_page == &number[0]);
        port.map_or_else(|| number[0].to_owned(), |(_, free)| free.to_string())
    });
    // If a step fails, the trap stops the servers. If a step hangs, `timeout` stops the shell and the servers.
    let script = format!("exec 2>&1; trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n{script}");

    let folder = TempDir::new().unwrap();
    let mut shell = Command::new("timeout");
    shell.args(["180", "bash", "-ec", &script]).current_dir(&folder).env_clear().env("PATH", shell_path_variable());
    for (listener, port) in [("HTTP", http), ("ADMIN", admin), ("GRPC", grpc), ("SYSLOG", syslog)] {
        shell.env(format!("TIDEGATE_{listener}"), format!("127.0.0.1:{port}"));
    }
    // With the default store timeout, a busy machine would look like a Redis outage.
    let result = shell.env("TIDEGATE_STORE_TIMEOUT", "30s").output().unwrap();

    let transcript = String::from_utf8(result.stdout).unwrap();
    let outputs: Vec<_> = transcript.split(END_OF_STEP_MARKER).collect();
    for (step, output) in steps.iter().zip(&outputs) {
        assert_eq!(mask_wait_times(output), mask_wait_times(&step.expected_output), "{}", step.commands);
    }
    assert!(result.status.success() && outputs.len() == steps.len(), "{}\n{transcript}", result.status);
}

/// Runs the manual's commands in a folder that has the files they name.
///
/// The commands talk to one instance, which serves `examples/` and the manual's named policies.
struct DocsCommandShell {
    folder: TempDir,
    redis: RedisServer,
    tidegate: TidegateProcess,
}

impl DocsCommandShell {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let in_folder = |name: &str| folder.path().join(name);
        std::os::unix::fs::symlink(repository_root().join("examples"), in_folder("examples")).unwrap();
        fs::create_dir_all(in_folder("data/ratelimit/config")).unwrap();
        fs::write(in_folder("data/ratelimit/config/tree.yaml"), "domain: d\ndescriptors: [{ key: k }]").unwrap();

        let log_line = b"198.51.100.7 - - [01/Mar/2026:10:00:00 +0000] \"GET / HTTP/1.1\" 200 5 \"-\" \"-\"\n";
        fs::write(in_folder("access.log"), log_line).unwrap();
        let rotated_log = fs::File::create(in_folder("access.log.1.gz")).unwrap();
        let mut gzip = flate2::write::GzEncoder::new(rotated_log, <_>::default());
        gzip.write_all(log_line).and_then(|()| gzip.finish()).unwrap();

        let mut policy_paths = vec![in_folder("examples")];
        let file_name_comment = Regex::new(r"^# ([\w.-]+\.yaml)\n").unwrap();
        for policy in reference_code_blocks("yaml") {
            if let Some(comment) = file_name_comment.captures(&policy) {
                fs::write(in_folder(&comment[1]), &policy).unwrap();
                policy_paths.push(in_folder(&comment[1]));
            }
        }
        let config = env::join_paths(policy_paths).unwrap();
        let tidegate =
            TidegateProcess::start_in(TempDir::new().unwrap(), |command| command.env("TIDEGATE_CONFIG", config));
        Self { folder, redis: RedisServer::start(), tidegate }
    }

    /// Builds a shell command for a line of the manual, with this test's ports and folder in place of the manual's.
    fn command(&self, line: &str) -> Command {
        let TidegateProcess { grpc_port: grpc, http_port: http, admin_port: admin, .. } = self.tidegate;
        let line = line
            .replace(":8080", &format!(":{http}"))
            .replace(":8081", &format!(":{grpc}"))
            .replace(":6379", &format!(":{}", self.redis.port))
            .replace("/data", &format!("{}/data", self.folder.path().display()));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &line]).current_dir(&self.folder).env_clear();
        shell.env("TIDEGATE_ADMIN", format!("127.0.0.1:{admin}")).env("PATH", shell_path_variable());
        shell
    }

    fn assert_succeeds(&self, line: &str) {
        let output = self.command(line).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && !text.contains("\"error\""), "{line}\n{text}");
        // Each `for` loop in the manual demonstrates a limit, so some requests must pass and the last must be refused.
        let last_position = |verdicts: &[&str]| verdicts.iter().filter_map(|verdict| text.rfind(verdict)).max();
        let last_allowed = last_position(&["\"allow\"", "\"OK\""]);
        let last_refused = last_position(&["\"reject\"", "\"ban\"", "\"OVER_LIMIT\""]);
        assert!(!line.starts_with("for ") || (last_allowed.is_some() && last_refused > last_allowed), "{line}\n{text}");
    }

    /// Runs a line that starts a server, waits until the server listens, and stops the server again.
    fn assert_server_starts(&self, line: &str) {
        let (port, mut command) = (free_port(), self.command(&format!("exec env {line}")));
        command.envs(["TIDEGATE_GRPC", "TIDEGATE_HTTP"].map(|name| (name, "127.0.0.1:0")));
        command.envs(["HOST", "GRPC_HOST", "DEBUG_HOST"].map(|name| (name, "127.0.0.1")));
        command.envs(
            [("GRPC_PORT", free_port()), ("DEBUG_PORT", free_port()), ("PORT", port)]
                .map(|(name, port)| (name, port.to_string())),
        );
        ChildProcess::start(command.env("TIDEGATE_ADMIN", format!("127.0.0.1:{port}")), port);
    }
}

/// Checks a command that the test cannot run, such as `docker` or `cargo bench`.
///
/// The repository files that the command names must exist. So must the flags that it gives to the project's own tools.
fn assert_files_and_flags_exist(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    let is_repository_path = |word: &str| ["deploy/", "scripts/", "docs/"].iter().any(|root| word.starts_with(root));
    for path in words.iter().filter(|word| is_repository_path(word)) {
        assert!(repository_root().join(path).exists(), "{line}");
    }
    let tool_source = match words[..] {
        ["cargo", "bench", "--bench", "load", ..] => concatenate_files_under("benches/load"),
        ["cargo", "bench", "--bench", name] => concatenate_files_under(&format!("benches/{name}.rs")),
        ["cargo", "run", "--release", "--example", name, ..] => concatenate_files_under(&format!("tools/{name}")),
        _ => return assert!(["docker", "kubectl", "scripts/test", "for"].contains(&words[0]), "nothing checks {line}"),
    };
    let tool_arguments = words
        .iter()
        .skip_while(|word| **word != "--")
        .skip(1)
        .map(|word| word.trim_start_matches('-').replace('-', "_"));
    for argument in tool_arguments.filter(|word| word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')) {
        assert!(tool_source.to_lowercase().contains(&argument), "{line}: {argument}");
    }
}

#[test]
#[ignore = "needs grpcurl; run scripts/test --all"]
fn every_command_works() {
    let shell = DocsCommandShell::start();
    for block in reference_code_blocks("sh") {
        for line in block.replace("\\\n", "").replace("cargo run --release -- ", "tidegate ").lines() {
            let starts_server = line.contains("tidegate serve") || line.ends_with("tidegate ratelimit");
            match line.split(' ').next().unwrap() {
                _ if starts_server => shell.assert_server_starts(line),
                "tidegate" | "curl" | "grpcurl" | "for" if !block.contains("docker") => shell.assert_succeeds(line),
                _ => assert_files_and_flags_exist(line),
            }
        }
    }
}

/// Returns the URL fragment that GitHub gives to a Markdown heading.
fn heading_anchor(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim();
    let kept = title.chars().filter(|character| character.is_alphanumeric() || matches!(character, ' ' | '-' | '_'));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_relative_link_points_to_an_existing_file_and_heading() {
    let other_pages = ["CHANGELOG.md", "CONTRIBUTING.md"].map(|name| repository_root().join(name));
    for page in manual_pages().into_iter().chain(other_pages) {
        let markdown = fs::read_to_string(&page).unwrap_or_else(|error| panic!("{page:?}: {error}"));
        for link in markdown.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && heading_anchor(line) == anchor)
            };
            assert!(
                link.starts_with("https:") || (target.exists() && (anchor.is_empty() || has_heading())),
                "{page:?}: {link}"
            );
        }
    }
}

/// Finds the Markdown tables whose header starts with `| Module`. For each row of each table, returns the module names
/// in the row's first cell.
fn architecture_layer_tables(markdown: &str) -> Vec<Vec<Vec<&str>>> {
    let tables = markdown.split("\n| Module").skip(1);
    let rows = tables.map(|table| table.lines().skip(2).take_while(|line| line.starts_with('|')));
    rows.map(|rows| rows.map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect()).collect())
        .collect()
}

#[test]
fn each_module_imports_only_those_above_it_in_the_architecture() {
    let markdown = fs::read_to_string(repository_root().join("docs/architecture.md")).unwrap();
    let tables = architecture_layer_tables(&markdown);
    let source_roots = ["crates/engine/src", "src"];
    assert_eq!(tables.len(), source_roots.len(), "each crate needs one table of modules");
    assert!(tables.iter().flatten().count() > 8);
    for (root, layers) in source_roots.iter().zip(&tables) {
        for (depth, layer) in layers.iter().enumerate() {
            for module in layer {
                let source = concatenate_files_under(&format!("{root}/{module}"))
                    + &concatenate_files_under(&format!("{root}/{module}.rs"));
                assert!(!source.is_empty(), "{root} has no module {module}");
                let imported = imported_modules(&source);
                for other in layers[depth..].iter().flatten().filter(|other| *other != module) {
                    assert!(!imported.contains(other), "{module} imports {other}");
                }
            }
        }
    }
    assert_eq!(imported_modules("use crate::{a::{b, c}, d}; crate::e::f(g, h);"), ["a", "d", "e"]);
}

/// Returns the top-level module of each `crate::` path in Rust source, including each path in a `crate::{…}` group.
fn imported_modules(source: &str) -> Vec<&str> {
    let mut paths = Vec::new();
    for after_crate in source.split("crate::").skip(1) {
        paths.push(after_crate.trim_start_matches('{'));
        let mut brace_depth = 0;
        for (index, character) in after_crate.char_indices() {
            brace_depth += i32::from(character == '{') - i32::from(character == '}');
            match (brace_depth, character) {
                (0, _) => break,
                (1, ',') => paths.push(&after_crate[index + 1..]),
                _ => {}
            }
        }
    }
    let ends_identifier = |character: char| !character.is_alphanumeric() && character != '_';
    paths.into_iter().filter_map(|path| path.trim_start().split(ends_identifier).next()).collect()
}
