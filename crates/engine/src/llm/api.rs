//! Tells from a path which API of a language model a request calls.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    ChatCompletions,
    Completions,
    Responses,
    Embeddings,
    Messages,
    /// The request is a model call only if it names a model.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Counted(Api),
    /// The endpoint names a model, but bills no tokens.
    Free,
    /// The endpoint starts work whose tokens no response reports.
    Uncountable,
}

/// Servers mount these APIs under many prefixes, so only the end of a path is compared. The first match applies.
const ENDPOINTS_BY_PATH_SUFFIX: &[(&str, Endpoint)] = &[
    ("/chat/completions", Endpoint::Counted(Api::ChatCompletions)),
    ("/completions", Endpoint::Counted(Api::Completions)),
    ("/responses", Endpoint::Counted(Api::Responses)),
    ("/embeddings", Endpoint::Counted(Api::Embeddings)),
    ("/messages", Endpoint::Counted(Api::Messages)),
    ("/messages/count_tokens", Endpoint::Free),
    ("/responses/input_tokens", Endpoint::Free),
    ("/moderations", Endpoint::Free),
    ("/batches", Endpoint::Uncountable),
    ("/runs", Endpoint::Uncountable),
    ("/submit_tool_outputs", Endpoint::Uncountable),
    ("/events", Endpoint::Uncountable),
    ("/fine_tuning/jobs", Endpoint::Uncountable),
];

impl Endpoint {
    /// `path` must be in lower case. `is_read` is true for methods such as `GET`.
    pub fn of_path(path: &[u8], is_read: bool) -> Self {
        // A proxy may leave out the `Upgrade` header of the `GET` that opens a realtime session.
        if path.split(|&byte| byte == b'/').any(|segment| segment == b"realtime") {
            return Self::Uncountable;
        } else if is_read {
            return Self::Free;
        }
        let path = path.strip_suffix(b"/").unwrap_or(path);
        let listed = ENDPOINTS_BY_PATH_SUFFIX.iter().find(|(suffix, _)| path.ends_with(suffix.as_bytes()));
        listed.map_or(Self::Counted(Api::Other), |&(_, endpoint)| endpoint)
    }
}

impl Api {
    /// Returns whether a stream reports its usage only if the request has `stream_options.include_usage`.
    pub fn streams_usage_on_request(self) -> bool {
        matches!(self, Self::ChatCompletions | Self::Completions)
    }
}
