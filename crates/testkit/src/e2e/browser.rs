//! Drives headless Chromium through `chromedriver`.

use serde_json::{Value, json};

use super::http::{self, RequestBuilder};
use crate::process::{ChildProcess, eventually, free_port, tool_command};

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
        browser.set_width(1280);
        browser.webdriver_command("/url", &json!({ "url": url }));
        browser
    }

    /// Sets the width of the page in CSS pixels. A window cannot be as narrow as a phone, so the width is emulated.
    pub fn set_width(&self, width: u32) {
        let params = json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.webdriver_command(
            "/goog/cdp/execute",
            &json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params }),
        );
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.webdriver_command("/execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    #[track_caller]
    pub fn await_text(&self, id: &str, expected: &str) {
        let text = || self.evaluate(&format!("document.getElementById('{id}').innerText"));
        eventually(&format!("#{id} says {expected}"), || text().as_str().unwrap().contains(expected));
    }

    pub fn click(&self, selector: &str) {
        self.webdriver_command(&format!("/element/{}/click", self.find_element(selector)), &json!({}));
    }

    pub fn type_in(&self, selector: &str, text: &str) {
        self.webdriver_command(&format!("/element/{}/value", self.find_element(selector)), &json!({ "text": text }));
    }

    /// Returns the browser's log of failed scripts, requests and security checks.
    pub fn console_errors(&self) -> Value {
        self.webdriver_command("/se/log", &json!({ "type": "browser" }))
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

/// Ends the session first, because killing only the driver would leave the browser running.
impl Drop for Browser {
    fn drop(&mut self) {
        RequestBuilder::new(self.webdriver_port, "DELETE", &self.webdriver_session).host("127.0.0.1").try_send();
    }
}
