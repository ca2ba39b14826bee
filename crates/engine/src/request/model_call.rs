//! Decides whether a request uses a language model, and how many tokens to reserve for it.

use super::{
    AttributeError, AttributeId, Body, Cost, MAX_PROMPT_BYTES, NormalizedValue, Prompt, Request, RequestAttributes,
    TextPatterns, body,
};
use crate::{
    limit::MAX_LIMIT_COUNT,
    llm::{Api, Endpoint, ErrorFormat, ModelCall, TokenKind},
};

/// These attributes show a request's reservation. A caller that sends no body can supply them.
pub const RESERVATION_ATTRIBUTES: [(&str, TokenKind); 2] =
    [("llm.input_tokens", TokenKind::Input), ("llm.max_output_tokens", TokenKind::Output)];

/// Gateways put a provider's name and a slash before a model's.
const DEFAULT_REASONING_MODELS: [&str; 9] =
    ["o1*", "o3*", "o4*", "*/o1*", "*/o3*", "*/o4*", "*gpt-5*", "*gpt-6*", "*codex*"];

/// Holds a policy's `llm` section.
#[derive(Debug)]
pub struct LlmConfig {
    /// Every path belongs to the API if this is `None`.
    pub paths: Option<TextPatterns>,
    pub default_max_tokens: u64,
    /// This much is reserved for input that the provider adds, such as a stored conversation.
    pub hidden_input_tokens: u64,
    /// These models reason out of sight, even if a request does not ask them to.
    pub reasoning_models: TextPatterns,
}

/// Says why a request's tokens cannot be reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelCallError {
    UnusablePath(AttributeError),
    UnreadablePrompt,
    PromptTooLarge,
    UncountableEndpoint,
    UnreadableReservation,
}

impl Default for LlmConfig {
    fn default() -> Self {
        let mut reasoning_models = TextPatterns::default();
        for pattern in DEFAULT_REASONING_MODELS {
            reasoning_models.wildcards.insert(pattern.as_bytes());
        }
        Self { paths: None, default_max_tokens: 4096, hidden_input_tokens: 8192, reasoning_models }
    }
}

impl LlmConfig {
    /// Returns `None` for a request that uses no model.
    pub(super) fn read_call(
        &self,
        request: &Request<'_>,
        attributes: &RequestAttributes<'_>,
    ) -> Result<Option<ModelCall>, ModelCallError> {
        let api = match self.endpoint(request, attributes).map_err(ModelCallError::UnusablePath)? {
            Endpoint::Counted(api) => api,
            Endpoint::Free => return Ok(None),
            Endpoint::Uncountable => return Err(ModelCallError::UncountableEndpoint),
        };
        let unseen = Prompt::default();
        let prompt = match request.body {
            Body::None | Body::NotForwarded => &unseen,
            Body::Complete(body) if body.len() <= MAX_PROMPT_BYTES => {
                match (request.prompt.get_or_init(|| Prompt::read(body).map(Box::new)), api) {
                    (Some(prompt), _) if api != Api::Other || !prompt.model.is_empty() => prompt,
                    (_, Api::Other) if !names_model(request)? => return Ok(None),
                    // Endpoints for audio and images take forms.
                    (None, Api::Other) if !body.trim_ascii_start().starts_with(b"{") => &unseen,
                    _ => return Err(ModelCallError::UnreadablePrompt),
                }
            }
            Body::Complete(_) | Body::Truncated => return Err(ModelCallError::PromptTooLarge),
        };
        let mut call = prompt.to_call(api, self);
        for (name, kind) in RESERVATION_ATTRIBUTES {
            let supplied = request.supplied_attributes.iter().filter(|field| field.name == name.as_bytes());
            match supplied.filter(|field| !field.value.is_empty()).map(|field| Cost::parse(field.value).amount).max() {
                Some(tokens) if tokens > MAX_LIMIT_COUNT => return Err(ModelCallError::UnreadableReservation),
                tokens => call.reserved[kind] = tokens.unwrap_or(call.reserved[kind]),
            }
        }
        Ok(Some(call))
    }

    /// Returns the format for refusing a request, or `None` if its path does not belong to the API.
    pub fn error_format(&self, request: &Request<'_>, attributes: &RequestAttributes<'_>) -> Option<ErrorFormat> {
        let path = self.api_paths(attributes).ok()?.next()?;
        let is_anthropic = request.header("anthropic-version").is_some()
            || path.split(|&byte| byte == b'/').any(|segment| segment == b"messages");
        Some(if is_anthropic { ErrorFormat::Anthropic } else { ErrorFormat::OpenAi })
    }

    /// Returns the endpoint that bills tokens under any interpretation of the path.
    fn endpoint(&self, request: &Request<'_>, attributes: &RequestAttributes<'_>) -> Result<Endpoint, AttributeError> {
        let methods = attributes.get(AttributeId::METHOD)?;
        let is_read = |method: &[u8]| matches!(method, b"GET" | b"HEAD" | b"OPTIONS" | b"DELETE");
        // A server that ignores the method would run a prompt that comes with a `GET`.
        let has_body = matches!(request.body, Body::Complete([_, ..]) | Body::Truncated);
        let is_read =
            !has_body && !methods.is_empty() && methods.iter().all(|method| is_read(text_of(&method.normalized)));
        let is_upgrade = request.header("upgrade").is_some_and(|protocol| protocol.eq_ignore_ascii_case(b"websocket"));
        let mut endpoints = self
            .api_paths(attributes)?
            .map(|path| if is_upgrade { Endpoint::Uncountable } else { Endpoint::of_path(path, is_read) });
        endpoints.try_fold(Endpoint::Free, |found, next| match (found, next) {
            (endpoint, Endpoint::Free) | (Endpoint::Free, endpoint) => Ok(endpoint),
            _ if found == next => Ok(found),
            _ => Err(AttributeError::Ambiguous(AttributeId::PATH)),
        })
    }

    /// Yields the interpretations of the path that belong to the API. An application's call may name no path, and then
    /// an empty one stands for it.
    fn api_paths<'v>(
        &self,
        attributes: &'v RequestAttributes<'_>,
    ) -> Result<impl Iterator<Item = &'v [u8]>, AttributeError> {
        let paths = attributes.get(AttributeId::PATH)?;
        let listed = paths.iter().map(|path| text_of(&path.normalized));
        let listed = listed.filter(|path| self.paths.as_ref().is_none_or(|patterns| patterns.matches(path)));
        Ok(listed.chain(paths.is_empty().then_some(&[][..])))
    }
}

fn names_model(request: &Request<'_>) -> Result<bool, ModelCallError> {
    let models = body::body_field_values(request, "model", MAX_PROMPT_BYTES);
    Ok(!models.map_err(|_| ModelCallError::UnreadablePrompt)?.is_empty())
}

fn text_of<'v>(value: &'v NormalizedValue<'_>) -> &'v [u8] {
    if let NormalizedValue::Text(text) = value { text } else { &[] }
}
