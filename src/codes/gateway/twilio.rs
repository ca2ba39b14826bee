//! Twilio's Messages API, version 2010-04-01.

use reqwest::{Client, RequestBuilder, StatusCode};
use serde_json::Value;

use super::{Api, Failure, Sms};
use crate::policy::{Problem, TwilioAccount};

/// No such number, not a mobile, a landline, and a short code.
const BAD_NUMBER: &[&str] = &["21211", "21614", "21635", "21265"];
/// A region that is not enabled, unsubscribed, unreachable from this sender, the sender itself, and
/// unverified on a trial account.
const DECLINED: &[&str] = &["21408", "21610", "21612", "21266", "21608"];

pub struct Twilio {
    pub account: TwilioAccount,
    pub token: String,
}

impl Twilio {
    pub fn new(account: &TwilioAccount) -> Result<Self, Problem> {
        Ok(Self { account: account.clone(), token: account.token.read()? })
    }
}

impl Api for Twilio {
    fn request(&self, client: &Client, sms: &Sms<'_>) -> RequestBuilder {
        let TwilioAccount { url, account_sid, key_sid, from, .. } = &self.account;
        // A sender id has at most eleven letters.
        let sender = if from.starts_with("MG") && from.len() == 34 { "MessagingServiceSid" } else { "From" };
        client
            .post(format!("{url}/2010-04-01/Accounts/{account_sid}/Messages.json"))
            .basic_auth(key_sid.as_ref().unwrap_or(account_sid), Some(&self.token))
            .form(&[("To", sms.to), (sender, from), ("Body", &sms.fill(sms.wording))])
    }

    fn judge(&self, _: &Sms<'_>, status: StatusCode, body: &Value) -> Result<(), Failure> {
        match body["code"].as_u64() {
            _ if status.is_success() => Ok(()),
            Some(code) => Err(Failure::of_code(status, &code.to_string(), [BAD_NUMBER, DECLINED, &[]])),
            None => Err(Failure::of_status(status)),
        }
    }
}
