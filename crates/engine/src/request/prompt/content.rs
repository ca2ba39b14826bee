//! Estimates the tokens in a prompt's messages, attachments and tools.
//!
//! Whatever is not known to be an attachment counts as text, so that no field can carry a prompt for free.

use std::cell::LazyCell;

use serde_json::value::RawValue;

use super::{
    hidden_input::{PartKind, enables_provider_tool, refers_to_stored_content},
    text_member,
};
use crate::{
    llm::{
        estimate_tokens,
        json_values::{for_each_item, for_each_member},
    },
    request::scalar_text,
};

/// Providers scale an image down, after which most of their models count at most about this many tokens.
const IMAGE_TOKENS: u64 = 1600;
/// Audio and documents are mostly encoding, so this is rough: a second of speech is about ten tokens.
const FILE_BYTES_PER_TOKEN: u64 = 400;
/// A chat template puts this many tokens around each message, and before the reply.
const MESSAGE_FRAME_TOKENS: u64 = 3;
/// Each level is one more pass over its bytes, so anything deeper is estimated from its JSON text.
const MAX_DEPTH: u8 = 8;

#[derive(Debug, Default)]
pub struct InputEstimate {
    pub visible_tokens: u64,
    /// This is true if the provider adds input of its own, whose size the request does not show.
    pub has_hidden_input: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// The value is a message or a part of one, whose keys belong to the API.
    Content,
    /// The value is the client's own, such as a tool's schema or arguments. The model reads its keys too.
    Data,
}

impl InputEstimate {
    /// Adds one top-level field of a request.
    pub fn add_field(&mut self, key: &[u8], value: &RawValue) {
        self.has_hidden_input |= enables_provider_tool(key, value);
        self.visible_tokens += match key {
            b"messages" => MESSAGE_FRAME_TOKENS + self.estimate(value, Place::Content, 0),
            b"input" | b"system" | b"instructions" | b"prompt" => self.estimate(value, Place::Content, 0),
            b"metadata" | b"user" | b"safety_identifier" | b"prompt_cache_key" | b"logit_bias" | b"encoding_format" => {
                0
            }
            _ if value.get().starts_with(['"', '[', '{']) => self.estimate(value, Place::Data, 0),
            _ => 0,
        };
    }

    fn estimate(&mut self, value: &RawValue, place: Place, depth: u8) -> u64 {
        let (json, mut tokens) = (value.get(), 0);
        match json.as_bytes() {
            [b'[' | b'{', ..] if depth == MAX_DEPTH => tokens = estimate_tokens(json.as_bytes()),
            [b'[', ..] => _ = for_each_item(json, |item| tokens += self.estimate(item, place, depth + 1)),
            [b'{', ..] => {
                let part = LazyCell::new(|| PartKind::of(value));
                for_each_member(json, |key, value| {
                    let is_content = place == Place::Content;
                    self.has_hidden_input |= is_content && refers_to_stored_content(key, value, || *part);
                    let is_image = is_content && key == b"result" && *part == PartKind::GeneratedImage;
                    tokens += if is_image { IMAGE_TOKENS } else { self.estimate_member(key, value, place, depth + 1) };
                });
            }
            [b'"', ..] => tokens = estimate_tokens(&scalar_text(value).unwrap_or_default()),
            b"null" => {}
            // A number in a prompt is the id of one token.
            _ if place == Place::Content => tokens = 1,
            literal => tokens = estimate_tokens(literal),
        }
        tokens
    }

    fn estimate_member(&mut self, key: &[u8], value: &RawValue, place: Place, depth: u8) -> u64 {
        match key {
            _ if place == Place::Data => 1 + estimate_tokens(key) + self.estimate(value, place, depth),
            _ if value.get() == "null" => 0,
            b"role" => MESSAGE_FRAME_TOKENS + self.estimate(value, place, depth),
            b"content" | b"output" => self.estimate(value, place, depth),
            b"type" | b"detail" | b"cache_control" => 0,
            b"image_url" => IMAGE_TOKENS,
            b"input_audio" | b"file" | b"file_data" | b"file_id" | b"file_url" => file_tokens(value),
            b"signature" | b"encrypted_content" => value.get().len() as u64 / 8,
            b"source" => self.estimate_source(value, depth),
            _ => self.estimate(value, Place::Data, depth),
        }
    }

    /// Estimates the `source` of one of Anthropic's images or documents.
    fn estimate_source(&mut self, source: &RawValue, depth: u8) -> u64 {
        let text_of = |name| text_member(source, name).unwrap_or_default();
        match &*text_of("type") {
            b"base64" if text_of("media_type").starts_with(b"image/") => IMAGE_TOKENS,
            b"base64" | b"url" | b"file" => file_tokens(source),
            _ => self.estimate(source, Place::Content, depth),
        }
    }
}

fn file_tokens(file: &RawValue) -> u64 {
    (file.get().len() as u64 / FILE_BYTES_PER_TOKEN).max(IMAGE_TOKENS)
}
