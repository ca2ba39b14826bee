//! Drives headless Chromium through `chromedriver`.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::http::{self, RequestBuilder};
use crate::process::{ChildProcess, eventually, free_port, repository_root, tool_command};

pub const PHONE_WIDTH: u32 = 390;
pub const DESKTOP_WIDTH: u32 = 1280;

/// The browser's driver names keys by these characters.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";

pub struct Browser {
    webdriver_port: u16,
    webdriver_session: String,
    _driver: ChildProcess,
}

impl Browser {
    /// Opens `url` in a new browser. Name resolution is disabled, so the browser reaches only loopback.
    pub fn open(url: &str) -> Self {
        let port = free_port();
        let driver = ChildProcess::start(tool_command("chromedriver").arg(format!("--port={port}")), port);
        let flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let capabilities = json!({
            "acceptInsecureCerts": true,
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        });
        let mut browser = Self { webdriver_port: port, webdriver_session: "/session".into(), _driver: driver };
        let session = browser.webdriver_command("", &json!({ "capabilities": { "alwaysMatch": capabilities } }));
        browser.webdriver_session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.set_width(DESKTOP_WIDTH);
        browser.webdriver_command("/url", &json!({ "url": url }));
        browser
    }

    /// Sets the width of the page in CSS pixels. A window cannot be as narrow as a phone, so the width is emulated.
    pub fn set_width(&self, width: u32) {
        let params = json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.devtools_command("Emulation.setDeviceMetricsOverride", &params);
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.webdriver_command("/execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Returns the text of each visible element that matches, with each run of white space as one space.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let visible =
            format!("[...document.querySelectorAll({})].filter((node) => node.checkVisibility())", json!(selector));
        let texts = self.evaluate(&format!("{visible}.map((node) => node.innerText ?? node.textContent)"));
        let collapse = |text: &Value| text.as_str().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
        texts.as_array().unwrap().iter().map(collapse).collect()
    }

    pub fn text(&self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// Waits until a visible element that matches contains `expected`, and returns that element's text.
    #[track_caller]
    pub fn await_text(&self, selector: &str, expected: &str) -> String {
        let mut found = None;
        eventually(&format!("{selector} says {expected}"), || {
            found = self.texts(selector).into_iter().find(|text| text.contains(expected));
            found.is_some()
        });
        found.unwrap()
    }

    pub fn click(&self, selector: &str) {
        self.webdriver_command(&format!("/element/{}/click", self.find_element(selector)), &json!({}));
    }

    /// Waits for the table row that contains `row`, and moves the mouse to its button whose text starts with `button`.
    #[track_caller]
    pub fn point_at_button(&self, row: &str, button: &str) {
        self.await_text("tr", row);
        let script = "const [row, text] = arguments;
            const button = [...document.querySelectorAll('tr button')].find((button) => button.checkVisibility()
                && button.innerText.startsWith(text) && button.closest('tr').textContent.includes(row));
            button.scrollIntoView({ block: 'center' });
            return button;";
        let button = self.webdriver_command("/execute/sync", &json!({ "script": script, "args": [row, button] }));
        self.perform_actions("pointer", &[json!({ "type": "pointerMove", "origin": button, "x": 0, "y": 0 })]);
    }

    /// Clicks wherever the mouse is, this many times in quick succession.
    pub fn click_mouse(&self, times: usize) {
        let click = ["pointerDown", "pointerUp"].map(|action| json!({ "type": action, "button": 0 }));
        self.perform_actions("pointer", &vec![click; times].concat());
    }

    #[track_caller]
    pub fn click_button(&self, row: &str, button: &str) {
        self.point_at_button(row, button);
        self.click_mouse(1);
    }

    /// Replaces the text of an input.
    pub fn type_in(&self, selector: &str, text: &str) {
        let input = self.find_element(selector);
        self.webdriver_command(&format!("/element/{input}/clear"), &json!({}));
        self.webdriver_command(&format!("/element/{input}/value"), &json!({ "text": text }));
    }

    /// Presses keys on whichever element has the focus.
    pub fn press(&self, keys: &str) {
        let press = |key| ["keyDown", "keyUp"].map(|action| json!({ "type": action, "value": key }));
        self.perform_actions("key", &keys.chars().flat_map(press).collect::<Vec<_>>());
    }

    /// Asserts that the page scrolls only up and down and breaks no word, on a phone and on a desktop. Leaves a picture
    /// of each in `target/screenshots`.
    #[track_caller]
    pub fn assert_readable(&self, picture_name: &str) {
        let script = concat!(include_str!("layout_faults.js"), "return findLayoutFaults();");
        for width in [PHONE_WIDTH, DESKTOP_WIDTH] {
            self.set_width(width);
            // A plot is drawn again in the frame after a change of width.
            self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))");
            self.save_screenshot(&format!("{picture_name}-{width}"), width);
            let faults = self.webdriver_command("/execute/sync", &json!({ "script": script, "args": [] }));
            assert_eq!(faults, json!([]), "{picture_name} at {width} px");
        }
    }

    /// Returns the browser's log of failed scripts, requests and security checks.
    pub fn console_errors(&self) -> Value {
        self.webdriver_command("/se/log", &json!({ "type": "browser" }))
    }

    fn save_screenshot(&self, name: &str, width: u32) {
        let height = self.evaluate("Math.min(document.documentElement.scrollHeight, 3000)");
        let clip = json!({ "x": 0, "y": 0, "width": width, "height": height, "scale": 1 });
        let picture =
            self.devtools_command("Page.captureScreenshot", &json!({ "clip": clip, "captureBeyondViewport": true }));
        let (png, folder) =
            (BASE64_STANDARD.decode(picture["data"].as_str().unwrap()), repository_root().join("target/screenshots"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{name}.png")), png.unwrap()).unwrap();
    }

    fn perform_actions(&self, device: &str, actions: &[Value]) {
        self.webdriver_command(
            "/actions",
            &json!({ "actions": [{ "type": device, "id": device, "actions": actions }] }),
        );
    }

    fn devtools_command(&self, name: &str, params: &Value) -> Value {
        self.webdriver_command("/goog/cdp/execute", &json!({ "cmd": name, "params": params }))
    }

    fn find_element(&self, selector: &str) -> String {
        let found = self.webdriver_command("/element", &json!({ "using": "css selector", "value": selector }));
        found.as_object().unwrap().values().next().unwrap().as_str().unwrap().into()
    }

    fn webdriver_command(&self, route: &str, body: &Value) -> Value {
        let response = http::post(self.webdriver_port, &format!("{}{route}", self.webdriver_session), body.to_string())
            .host("127.0.0.1")
            .send();
        assert_eq!(response.status(), 200, "{route}: {}", response.body_text());
        response.json()["value"].take()
    }
}

/// Prints the page if the test has failed. Ends the session first, because killing only the driver would leave the browser running.
impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = json!({ "script": "return document.body.innerText", "args": [] }).to_string();
            let route = format!("{}/execute/sync", self.webdriver_session);
            if let Some(page) = http::post(self.webdriver_port, &route, script).host("127.0.0.1").try_send() {
                eprintln!("--- page\n{}", page.body_text().replace("\\n", "\n"));
            }
        }
        RequestBuilder::new(self.webdriver_port, "DELETE", &self.webdriver_session).host("127.0.0.1").try_send();
    }
}
