//! Collects what a response shows of its tokens. The APIs' fields do not clash, so one set of paths serves them all.

use super::{PerTokenKind, TokenEstimator, TokenKind, json_scanner::JsonPiece};

/// The strings under these paths are generated text.
const OUTPUT_PATHS: [&[u8]; 8] = [
    b"/choices/delta",
    b"/choices/message",
    b"/choices/text",
    b"/delta",
    b"/content",
    b"/output/content",
    b"/output/arguments",
    b"/content_block",
];
/// The strings under these keys describe the text, and were not generated.
const METADATA_KEYS: [&[u8]; 7] =
    [b"/role", b"/type", b"/id", b"/signature", b"/stop_reason", b"/stop_sequence", b"/token"];

const VISIBLE_ITEM_TYPES: [&[u8]; 5] = [b"message", b"function_call", b"custom_tool_call", b"text", b"tool_use"];

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent of each other")]
pub struct ObservedResponse {
    /// This many events have ended. A whole response is one event.
    event_count: u64,
    usage: UsageFields,
    text: TokenEstimator,
    text_event_count: u64,
    latest_text_event: Option<u64>,
    latest_output_count_event: Option<u64>,
    is_last_event: bool,
    is_audio_event: bool,
    /// These are the sums over the present event's `iterations`, which alone include Anthropic's compaction.
    iteration_sums: UsageFields,
    pub has_ended: bool,
    pub has_error: bool,
    pub has_hidden_output: bool,
}

#[derive(Default)]
struct UsageFields {
    input: u64,
    cached_input: u64,
    cache_write: u64,
    /// OpenAI's count of input includes the cache's tokens, and Anthropic's does not.
    input_includes_cache: bool,
    output: u64,
    total: u64,
}

impl ObservedResponse {
    pub fn observe(&mut self, path: &[u8], piece: &JsonPiece<'_>) {
        match (path, piece) {
            (b"/error", JsonPiece::ObjectStart | JsonPiece::String(_)) | (b"/type", JsonPiece::String(b"error")) => {
                self.has_error = true;
            }
            (b"/type", JsonPiece::String(b"response.failed")) => (self.has_error, self.is_last_event) = (true, true),
            (b"/type", JsonPiece::String(b"response.completed" | b"response.incomplete" | b"message_stop"))
            | (b"", JsonPiece::Literal(b"DONE")) => self.is_last_event = true,
            // Any other item is reasoning, of which at most a summary is shown, or a tool that the provider runs.
            (b"/item/type" | b"/output/type" | b"/content_block/type" | b"/content/type", JsonPiece::String(kind)) => {
                self.has_hidden_output |= !VISIBLE_ITEM_TYPES.contains(kind);
            }
            // The length of encoded audio says little about its tokens.
            (b"/type", JsonPiece::String(b"response.audio.delta"))
            | (b"/choices/delta/audio" | b"/choices/message/audio", JsonPiece::ObjectStart) => {
                (self.has_hidden_output, self.is_audio_event) = (true, true);
            }
            (_, JsonPiece::Text(text)) if !self.is_audio_event && is_output(path) => self.observe_text(text),
            (_, JsonPiece::Literal(digits)) => self.observe_number(path, digits),
            _ => {}
        }
    }

    pub fn end_event(&mut self) {
        self.event_count += 1;
        (self.is_audio_event, self.iteration_sums) = Default::default();
        self.has_ended |= self.is_last_event;
    }

    /// Returns the tokens that the response has reported so far.
    pub fn reported(&self) -> PerTokenKind {
        let UsageFields { input, cached_input, cache_write, input_includes_cache, output, total } = self.usage;
        // Some servers for embeddings and reranking give only a total.
        let input =
            if input == 0 && cached_input == 0 && cache_write == 0 { total.saturating_sub(output) } else { input };
        let included = if input_includes_cache { cached_input.saturating_add(cache_write) } else { 0 };
        let mut tokens = PerTokenKind([input.saturating_sub(included), cached_input, cache_write, 0]);
        // Some servers count hidden reasoning only in the total.
        tokens[TokenKind::Output] = output.max(total.saturating_sub(tokens.prompt_total()));
        tokens
    }

    /// Returns whether [`Self::reported`] covers all output so far. Some servers send zeros in place of no usage.
    pub fn has_reported_output(&self) -> bool {
        self.latest_output_count_event.is_some()
            && self.latest_output_count_event >= self.latest_text_event
            && self.reported() != PerTokenKind::default()
    }

    /// Estimates the tokens of the generated text. Each event that carries text has at least one.
    pub fn estimated_output(&self) -> u64 {
        self.text.tokens().max(self.text_event_count)
    }

    fn observe_text(&mut self, text: &[u8]) {
        self.text.push(text);
        self.text_event_count += u64::from(self.latest_text_event.replace(self.event_count) != Some(self.event_count));
    }

    fn observe_number(&mut self, path: &[u8], digits: &[u8]) {
        let parents: [&[u8]; 3] = [b"/usage/", b"/response/usage/", b"/message/usage/"];
        let Some(field) = parents.iter().find_map(|parent| path.strip_prefix(*parent)) else { return };
        let Some(mut number) = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<u64>().ok()) else {
            return;
        };
        let groups: [&[u8]; 3] = [b"prompt_tokens_details/", b"input_tokens_details/", b"iterations/"];
        let name = groups.iter().find_map(|group| field.strip_prefix(*group)).unwrap_or(field);
        if let Some(sum) = self.iteration_sums.count_named(name).filter(|_| field.starts_with(b"iterations/")) {
            *sum = sum.saturating_add(number);
            number = *sum;
        }
        self.usage.input_includes_cache |=
            field.starts_with(b"prompt_tokens") || field.starts_with(b"input_tokens_details");
        let Some(count) = self.usage.count_named(name) else { return };
        // Counts are cumulative, and a later event may have a zero for one that it does not repeat.
        *count = (*count).max(number);
        // The usage in Anthropic's `message_start` comes before any output.
        if matches!(name, b"completion_tokens" | b"output_tokens" | b"total_tokens") && !path.starts_with(b"/message/")
        {
            self.latest_output_count_event = Some(self.event_count);
        }
    }
}

impl UsageFields {
    fn count_named(&mut self, name: &[u8]) -> Option<&mut u64> {
        Some(match name {
            b"prompt_tokens" | b"input_tokens" => &mut self.input,
            b"cached_tokens" | b"cache_read_input_tokens" => &mut self.cached_input,
            b"cache_write_tokens" | b"cache_creation_input_tokens" => &mut self.cache_write,
            b"completion_tokens" | b"output_tokens" => &mut self.output,
            b"total_tokens" => &mut self.total,
            _ => return None,
        })
    }
}

fn is_output(path: &[u8]) -> bool {
    let is_under = |parent: &&[u8]| matches!(path.strip_prefix(*parent), Some([] | [b'/', ..]));
    OUTPUT_PATHS.iter().any(is_under) && !METADATA_KEYS.iter().any(|key| path.ends_with(key))
}
