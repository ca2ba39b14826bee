//! Recognises the parts of a request that make a provider add input which the request does not show.

use serde_json::value::RawValue;

use super::text_member;
use crate::llm::json_values::{for_each_item, member};

/// The client runs a tool whose type starts like one of these, and sends its results in a later request. Any other tool
/// is taken to be the provider's, so that a new one is reserved for.
const CLIENT_TOOL_TYPES: [&str; 9] =
    ["function", "custom", "namespace", "apply_patch", "local_shell", "computer", "bash", "text_editor", "memory"];

/// Returns whether a top-level field lets the provider run a tool, and add its results to the prompt.
pub fn enables_provider_tool(key: &[u8], value: &RawValue) -> bool {
    match key {
        b"web_search_options" => value.get() != "null",
        b"tools" | b"mcp_servers" => {
            let mut is_found = false;
            for_each_item(value.get(), |tool| is_found |= !is_client_tool(tool));
            is_found
        }
        _ => false,
    }
}

fn is_client_tool(tool: &RawValue) -> bool {
    match text_member(tool, "type").as_deref() {
        None => true,
        Some(b"shell") => {
            let environment = member(tool.get(), "environment").and_then(|it| text_member(it, "type"));
            environment.is_none_or(|kind| *kind == *b"local")
        }
        Some(kind) => CLIENT_TOOL_TYPES.iter().any(|start| kind.starts_with(start.as_bytes())),
    }
}

/// Says what an object among a prompt's messages is, as far as the estimate depends on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PartKind {
    Image,
    GeneratedImage,
    /// The object stands for an item that the provider has stored. It need not say so.
    Reference,
    Other,
}

impl PartKind {
    pub fn of(part: &RawValue) -> Self {
        match text_member(part, "type").as_deref() {
            Some(b"image" | b"input_image" | b"computer_screenshot") => Self::Image,
            Some(b"image_generation_call") => Self::GeneratedImage,
            Some(b"item_reference") => Self::Reference,
            None if text_member(part, "role").is_none() => Self::Reference,
            _ => Self::Other,
        }
    }
}

/// Returns whether a member of a part names a stored item or a document. An image's size is known wherever it is.
pub fn refers_to_stored_content(key: &[u8], value: &RawValue, part: impl FnOnce() -> PartKind) -> bool {
    let names_file = match key {
        b"id" => return part() == PartKind::Reference,
        b"file_id" | b"file_url" => value.get() != "null",
        b"file" => text_member(value, "file_id").is_some(),
        b"source" => matches!(text_member(value, "type").as_deref(), Some(b"url" | b"file")),
        _ => false,
    };
    names_file && part() != PartKind::Image
}
