//! Reads what a request to a language model says about its size. None of its text is kept.

mod content;
mod hidden_input;

use std::borrow::Cow;

use serde_json::value::RawValue;

use self::content::InputEstimate;
use super::{Decimal, LlmConfig, field_name::field_names_match_loosely, scalar_text};
use crate::{
    limit::MAX_LIMIT_COUNT,
    llm::{
        Api, ModelCall, PerTokenKind,
        json_values::{for_each_item, for_each_member, member},
    },
};

/// A policy with an `llm` section reads bodies up to this size.
pub const MAX_PROMPT_BYTES: usize = 32 << 20;
const MAX_MODEL_NAME_BYTES: usize = 256;

/// Each of these fields may appear once, and only in this spelling. Otherwise a server might read another value.
const SETTINGS: [&str; 8] =
    ["model", "max_tokens", "max_completion_tokens", "max_output_tokens", "n", "best_of", "stream", "stream_options"];

#[derive(Debug, Default)]
pub struct Prompt {
    pub(super) model: Vec<u8>,
    input: InputEstimate,
    max_tokens: Option<u64>,
    max_completion_tokens: Option<u64>,
    max_output_tokens: Option<u64>,
    choices: Option<u64>,
    /// The completions API takes a list of prompts, and answers each of them.
    listed_prompts: u64,
    is_stream: bool,
    includes_usage: bool,
    /// The call may reason, or runs on in the background after its client has gone.
    has_hidden_tokens: bool,
}

impl Prompt {
    /// Returns `None` unless the body is one JSON object whose settings are unambiguous.
    pub fn read(body: &[u8]) -> Option<Self> {
        let body = str::from_utf8(body).ok()?.trim_start_matches('\u{feff}');
        let (mut prompt, mut is_seen, mut is_ambiguous) = (Self::default(), [false; SETTINGS.len()], false);
        for_each_member(body, |key, value| {
            match SETTINGS.iter().position(|name| field_names_match_loosely(key, name)) {
                Some(index) => {
                    is_ambiguous |= std::mem::replace(&mut is_seen[index], true) || key != SETTINGS[index].as_bytes();
                    prompt.read_setting(key, value);
                }
                None => prompt.read_content(key, value),
            }
        })?;
        (!is_ambiguous).then_some(prompt)
    }

    pub(super) fn to_call(&self, api: Api, config: &LlmConfig) -> ModelCall {
        let own_maximum = match api {
            Api::ChatCompletions => self.max_tokens.max(self.max_completion_tokens),
            Api::Completions | Api::Messages => self.max_tokens,
            Api::Responses => self.max_output_tokens,
            Api::Other => self.largest_maximum(),
            Api::Embeddings => Some(0),
        };
        // A server may ignore another API's field or obey it, so that field can only raise the reservation.
        let per_choice = own_maximum.unwrap_or(config.default_max_tokens).max(self.largest_maximum().unwrap_or(0));
        let choices = self.choices.unwrap_or(1).saturating_mul(self.listed_prompts.max(1));
        let output = if api == Api::Embeddings { 0 } else { per_choice.saturating_mul(choices).min(MAX_LIMIT_COUNT) };
        let hidden_input = if self.input.has_hidden_input { config.hidden_input_tokens } else { 0 };
        ModelCall {
            api,
            reserved: PerTokenKind::uncached((self.input.visible_tokens + hidden_input).min(MAX_LIMIT_COUNT), output),
            names_maximum: own_maximum.is_some(),
            is_stream: self.is_stream,
            omits_usage: self.is_stream && !self.includes_usage && api.streams_usage_on_request(),
            has_hidden_tokens: self.has_hidden_tokens || config.reasoning_models.matches(&self.model),
        }
    }

    fn largest_maximum(&self) -> Option<u64> {
        self.max_tokens.max(self.max_completion_tokens).max(self.max_output_tokens)
    }

    fn read_setting(&mut self, key: &[u8], value: &RawValue) {
        match key {
            b"model" => self.model.extend(scalar_text(value).unwrap_or_default().iter().take(MAX_MODEL_NAME_BYTES)),
            b"max_tokens" => self.max_tokens = positive_number(value),
            b"max_completion_tokens" => self.max_completion_tokens = positive_number(value),
            b"max_output_tokens" => self.max_output_tokens = positive_number(value),
            b"stream" => self.is_stream = is_set(value),
            b"stream_options" => {
                self.includes_usage = member(value.get(), "include_usage").is_some_and(|flag| flag.get() == "true");
            }
            _ => self.choices = self.choices.max(positive_number(value)),
        }
    }

    fn read_content(&mut self, key: &[u8], value: &RawValue) {
        let is_on = |name| member(value.get(), name).is_none_or(is_set);
        match key {
            b"reasoning_effort" | b"reasoning" | b"thinking" => {
                self.has_hidden_tokens |= is_set(value) && is_on("effort") && is_on("type");
            }
            b"background" => self.has_hidden_tokens |= is_set(value),
            b"previous_response_id" | b"conversation" if is_set(value) => self.note_stored_state(),
            b"prompt" if value.get().starts_with('{') => self.note_stored_state(),
            b"prompt" => {
                let is_prompt = |item: &RawValue| item.get().starts_with(['"', '[']);
                for_each_item(value.get(), |item| self.listed_prompts += u64::from(is_prompt(item)));
            }
            _ => {}
        }
        self.input.add_field(key, value);
    }

    /// A stored conversation or template adds input, and may also ask for reasoning.
    fn note_stored_state(&mut self) {
        (self.input.has_hidden_input, self.has_hidden_tokens) = (true, true);
    }
}

/// Returns the text of an object's member, unless it is null or empty.
fn text_member<'j>(object: &'j RawValue, name: &str) -> Option<Cow<'j, [u8]>> {
    member(object.get(), name).and_then(scalar_text).filter(|text| !text.is_empty())
}

/// Many servers take a number in a string. Some take zero or a negative number for "no maximum".
fn positive_number(value: &RawValue) -> Option<u64> {
    Some(Decimal::parse(&scalar_text(value)?)?.scale_rounding_up(0)).filter(|&number| number > 0)
}

/// Many servers take values such as `1` and `"yes"` for true, so anything but a clear no counts.
fn is_set(value: &RawValue) -> bool {
    scalar_text(value).is_none_or(|text| !matches!(&*text, b"" | b"false" | b"0" | b"none" | b"disabled"))
}

#[cfg(test)]
mod tests;
