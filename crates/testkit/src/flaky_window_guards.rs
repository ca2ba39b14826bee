//! Keeps a calendar window from ending during a test, which would reset the test's counts.
//!
//! Two rules work together. A test's policy may only have windows of whole days, in a known time zone, so every
//! window ends at a known midnight. A test that would start shortly before such a midnight waits until midnight has
//! passed. Descriptor trees count days from the Unix epoch, so their windows end at midnight in UTC.

use std::{
    cell::Cell,
    fs,
    path::Path,
    sync::LazyLock,
    thread,
    time::{Duration, SystemTime},
};

use regex::Regex;

/// A policy that contains this YAML comment may have any window. Use it only if the test expects windows to end.
pub const WINDOWS_MAY_END_COMMENT: &str = "# Windows may end during this test.\n";

/// A test may run this long after starting its first server before midnight can reset its daily counters.
const MAX_TEST_DURATION: Duration = Duration::from_mins(5);
const DAY_SECONDS: u64 = 86_400;
/// Each entry is a zone and its offset from UTC in seconds. Neither zone has daylight saving time.
const TEST_ZONE_UTC_OFFSETS: [(&str, u64); 2] = [("UTC", 0), ("Asia/Shanghai", 8 * 3600)];

/// Returns the time from `unix_seconds` to the next midnight in any time zone that a test may use.
pub fn time_until_midnight(unix_seconds: u64) -> Duration {
    let seconds_left = TEST_ZONE_UTC_OFFSETS.map(|(_, offset)| DAY_SECONDS - (unix_seconds + offset) % DAY_SECONDS);
    Duration::from_secs(seconds_left.into_iter().min().unwrap())
}

/// Waits until midnight is too far away for a test to reach. Each test has its own thread, and only a thread's first
/// call waits, because a later wait would itself carry the test's counts across midnight.
pub(crate) fn avoid_midnight() {
    thread_local!(static HAS_STARTED: Cell<bool> = const { Cell::new(false) });
    if HAS_STARTED.replace(true) {
        return;
    }
    let time_left = || time_until_midnight(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs());
    while time_left() <= MAX_TEST_DURATION {
        // This sleep only sets the polling interval, so the test's result does not depend on its length.
        thread::sleep(Duration::from_millis(100));
    }
}

/// Returns the first setting in a policy or descriptor tree that could end a window during a test, and so make the
/// test flaky. Tests avoid only midnight in UTC and in Shanghai. A limit of zero counts nothing, so it may have
/// any window.
pub fn find_flaky_limit_window(config: &str) -> Option<&str> {
    static WINDOW_SETTING_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"#.*|\b(fixed|budget|unit|timezone)["']?:\s+(?:\{.*?\bper:\s+)?["']?([^,}"'\n#]+)"#).unwrap()
    });
    static NON_FLAKY_WINDOW_PATTERN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^0/|(^|/)\d*(d|day|w|week|mo|month|y|year)s?$").unwrap());
    if config.contains(WINDOWS_MAY_END_COMMENT) {
        return None;
    }
    WINDOW_SETTING_PATTERN.captures_iter(config).find_map(|setting| {
        let (key, value) = (setting.get(1)?.as_str(), setting[2].trim());
        let is_safe = match key {
            "timezone" => TEST_ZONE_UTC_OFFSETS.iter().any(|(zone, _)| *zone == value),
            _ => NON_FLAKY_WINDOW_PATTERN.is_match(value),
        };
        (!is_safe).then(|| setting.get_match().as_str().trim())
    })
}

/// Panics if [`find_flaky_limit_window`] finds a setting in any file of the folder.
pub fn assert_no_flaky_windows(folder: &Path) {
    for file in fs::read_dir(folder).unwrap().flatten() {
        if let Some(setting) = find_flaky_limit_window(&fs::read_to_string(file.path()).unwrap_or_default()) {
            panic!("with `{setting}` a window could end during the test; see tidegate_testkit::windows");
        }
    }
}
