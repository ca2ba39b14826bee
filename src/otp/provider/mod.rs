//! Sends text messages through SMS providers.
//!
//! To add a type of provider, write one file like `twilio.rs`, and list its `TYPE` in [`PROVIDER_TYPES`]. The file
//! implements [`config::ProviderConfig`] to read the type's policy keys, and usually [`http::HttpApi`] to send.

mod circuit_breaker;
mod client;
mod config;
mod error;
mod http;
mod signing;

mod aliyun;
mod log_only_sender;
mod tencent;
mod twilio;
mod webhook;
mod yunpian;

use std::time::Duration;

use futures_util::future::BoxFuture;
use tidegate_engine::policy::{OtpConfig, SmsProviderType};

pub use self::{
    client::{SmsProviderCallPermit, SmsProviderClient},
    error::SmsSendError,
};

/// A policy may name these types of provider. Error messages list the types in this order.
pub const PROVIDER_TYPES: &[SmsProviderType] =
    &[webhook::TYPE, twilio::TYPE, aliyun::TYPE, tencent::TYPE, yunpian::TYPE, log_only_sender::TYPE];

/// A provider that has its secrets and is ready to send.
trait SmsSender: Send + Sync {
    /// Makes one attempt to send the message. The caller handles retries and rate limits.
    fn send<'a>(&'a self, sms: &'a Sms<'a>, timeout: Duration) -> BoxFuture<'a, Result<(), SmsSendError>>;
}

/// A text message that is ready for one call to a provider.
pub struct Sms<'m> {
    pub id: &'m str,
    /// The phone number is in E.164 format, such as `+8613800138000`.
    pub to: &'m str,
    pub otp_code: &'m str,
    /// The content is a text that contains `{code}`, or a template's id if the provider takes templates.
    pub text_or_template_id: &'m str,
    /// The provider may keep the SMS queued for this long. Any later delivery would leave no time to type the code.
    pub max_time_in_provider_queue: Duration,
}

impl Sms<'_> {
    fn validity_seconds(&self) -> u64 {
        self.max_time_in_provider_queue.as_secs().max(1)
    }

    fn fill_code_placeholder(&self, text: &str) -> String {
        text.replace(OtpConfig::CODE_PLACEHOLDER, self.otp_code)
    }
}

#[cfg(test)]
mod tests;
