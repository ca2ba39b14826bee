//! Formats and signs alerts for the incoming webhooks of chat services, and interprets the services' responses.

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use reqwest::Url;
use serde_json::{Value, json};
use tidegate_engine::policy::AlertFormat;

use super::alert_payload::AlertPayload;

/// The text naming an alert's client is cut to this length, so an escaped message fits `WeCom`'s 2,048 bytes.
const MAX_ALERT_KEY_CHARS: usize = 120;

/// Returns the URL and the body for one delivery attempt. Signatures expire, so each attempt needs a new request.
pub fn build_webhook_request(
    format: AlertFormat,
    url: &Url,
    secret: Option<&str>,
    payload: &AlertPayload,
    now: Timestamp,
) -> (Url, String) {
    let (mut url, text) = (url.clone(), chat_message_text(payload));
    let body = match format {
        AlertFormat::Json => return (url, serde_json::to_string(payload).unwrap_or_default()),
        AlertFormat::Slack => {
            json!({ "text": html_escape::encode_text(&text), "mrkdwn": false })
        }
        AlertFormat::Dingtalk | AlertFormat::Wecom => {
            if let Some(secret) = secret {
                let timestamp = now.as_millisecond().to_string();
                let signature = hmac_signature(secret, &format!("{timestamp}\n{secret}"));
                url.query_pairs_mut().append_pair("timestamp", &timestamp).append_pair("sign", &signature);
            }
            json!({ "msgtype": "text", "text": { "content": text } })
        }
        AlertFormat::Feishu => {
            let mut body = json!({ "msg_type": "text", "content": { "text": text } });
            if let Some(secret) = secret {
                // Feishu uses the timestamp and the secret as the HMAC key, whereas DingTalk uses them as the message.
                let timestamp = now.as_second().to_string();
                body["sign"] = hmac_signature(&format!("{timestamp}\n{secret}"), "").into();
                body["timestamp"] = timestamp.into();
            }
            body
        }
    };
    (url, body.to_string())
}

/// Returns the error that a chat service's response body reports, or `None` if the body confirms the delivery. Most
/// services report errors with HTTP status 200.
pub fn find_delivery_error(format: AlertFormat, body: &[u8]) -> Option<String> {
    let (text, response) = (String::from_utf8_lossy(body), serde_json::from_slice(body).unwrap_or(Value::Null));
    let to_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let fields: &[_] = match format {
        AlertFormat::Json => return None,
        // Slack-compatible services confirm a delivery with an empty body or with JSON.
        AlertFormat::Slack if matches!(text.trim(), "ok" | "") || (response.is_object() && response["ok"] != false) => {
            return None;
        }
        AlertFormat::Slack => return Some(response.get("error").map_or_else(|| text.into(), to_text)),
        AlertFormat::Dingtalk | AlertFormat::Wecom => &[("errcode", "errmsg")],
        AlertFormat::Feishu => &[("code", "msg"), ("StatusCode", "StatusMessage")],
    };
    match fields.iter().find_map(|&(code, reason)| Some((to_text(response.get(code)?), response[reason].as_str()))) {
        Some((code, _)) if code == "0" => None,
        Some((code, reason)) => Some(format!("error {code}, {}", reason.unwrap_or("with no reason"))),
        None => Some(format!("the body is not an answer of {}", format.name())),
    }
}

/// Returns how many alerts a minute may be posted, or `None` if the format has no limit.
///
/// `DingTalk` and `WeCom` accept 20 messages a minute, and beyond that `DingTalk` blocks the bot for ten minutes.
/// Alerts with a key get a lower limit, so that a flood of them leaves room for a shared budget's alert.
pub fn max_alerts_per_minute(format: AlertFormat, has_key: bool) -> Option<u64> {
    matches!(format, AlertFormat::Dingtalk | AlertFormat::Wecom).then_some(if has_key { 15 } else { 18 })
}

fn hmac_signature(key: &str, text: &str) -> String {
    STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), text.as_bytes()))
}

fn chat_message_text(payload: &AlertPayload) -> String {
    let subject = if payload.is_about_budget() { "budget" } else { "limit" };
    let shadow = if payload.shadow { format!(" The {subject} is in shadow mode.") } else { String::new() };
    let key = if payload.key.is_empty() { String::new() } else { format!(" Key: {}", escape_markup(&payload.key)) };
    format!("{}{shadow}{key}", payload.text)
}

/// Escapes a client's text so that it cannot form a link, a mention or markup. Chat services detect links and mentions
/// even in plain text, and have no escape syntax in common.
fn escape_markup(key: &str) -> String {
    let (mut escaped, mut characters) = (String::new(), key.chars());
    for character in characters.by_ref().take(MAX_ALERT_KEY_CHARS) {
        match character {
            '.' | ':' | '@' => escaped.extend(['[', character, ']']),
            '*' => escaped.push('•'),
            ' ' | '=' | ',' | '+' | '-' | '_' | '/' | '?' => escaped.push(character),
            _ if character.is_alphanumeric() => escaped.push(character),
            _ => escaped.extend(character.encode_utf8(&mut [0; 4]).bytes().map(percent_encoding::percent_encode_byte)),
        }
    }
    escaped.extend(characters.next().map(|_| '…'));
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signatures were computed with Python's `hmac` module.
    #[test]
    fn signatures_match_known_values() {
        let now = Timestamp::from_millisecond(1_700_000_000_123).unwrap();
        let (url, payload) =
            (Url::parse("http://127.0.0.1/send?access_token=t").unwrap(), AlertPayload::for_test_alert("d", now));
        let signed = |format| build_webhook_request(format, &url, Some("SECexample"), &payload, now);
        assert_eq!(
            signed(AlertFormat::Dingtalk).0.query().unwrap(),
            "access_token=t&timestamp=1700000000123&sign=YqxYQSbw7X%2BeypxVB%2Bwl1MVPUQpMNsNSQcVcGAXq5ek%3D"
        );
        let (unchanged, body) = signed(AlertFormat::Feishu);
        let expected = json!({
            "timestamp": "1700000000",
            "sign": "giaCP81WKcKmxS0uSLlrqVVwRIDJGES6GpFgEr4g4C4=",
            "msg_type": "text",
            "content": { "text": "Tidegate: this is a test of the alerts for d." },
        });
        assert_eq!((&unchanged, serde_json::from_str::<Value>(&body).unwrap()), (&url, expected));
    }

    #[test]
    fn an_alert_is_delivered_only_if_the_service_confirms_it() {
        use AlertFormat::{Dingtalk, Feishu, Slack, Wecom};
        for (format, body, expected) in [
            (Dingtalk, r#"{"errcode":0,"errmsg":"ok"}"#, None),
            (Dingtalk, r#"{"errcode":"0"}"#, None),
            (Dingtalk, r#"{"errcode":310000,"errmsg":"sign not match"}"#, Some("error 310000, sign not match")),
            (Wecom, r#"{"errcode":-1}"#, Some("error -1, with no reason")),
            (Wecom, "<html>", Some("the body is not an answer of wecom")),
            (Feishu, r#"{"StatusCode":0,"StatusMessage":"success"}"#, None),
            (Feishu, r#"{"code":9499,"msg":"Bad Request"}"#, Some("error 9499, Bad Request")),
            (Feishu, "[]", Some("the body is not an answer of feishu")),
            (Slack, "ok", None),
            (Slack, "no_service", Some("no_service")),
            (Slack, r#"{"ok":false,"error":"invalid_auth"}"#, Some("invalid_auth")),
        ] {
            assert_eq!(find_delivery_error(format, body.as_bytes()).as_deref(), expected, "{body}");
        }
    }

    #[test]
    fn an_escaped_key_has_no_link_mention_or_markup() {
        for (key, expected) in [
            ("phone=+86138****8765, user=张三", "phone=+86138••••8765, user=张三"),
            ("<!channel> <@all>", "%3C%21channel%3E %3C[@]all%3E"),
            ("<at user_id=\"all\">", "%3Cat user_id=%22all%22%3E"),
            ("[a](https://a.example)", "%5Ba%5D%28https[:]//a[.]example%29"),
            ("a。example\n\u{202e}%", "a%E3%80%82example%0A%E2%80%AE%25"),
        ] {
            assert_eq!(escape_markup(key), expected);
        }
        assert_eq!(escape_markup(&"😀".repeat(1000)), "%F0%9F%98%80".repeat(120) + "…");
    }
}
