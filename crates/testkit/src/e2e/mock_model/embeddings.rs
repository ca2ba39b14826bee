//! Builds the replies of OpenAI's embeddings API.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    json::{Object, object},
    options::ParsedOptions,
};

const VECTOR: [f32; 4] = [0.5, -0.25, 0.125, 1.0];

pub fn whole(request: &Value, options: &ParsedOptions) -> Object {
    let embedding = if request["encoding_format"] == "base64" {
        json!(BASE64_STANDARD.encode(VECTOR.map(f32::to_le_bytes).concat()))
    } else {
        json!(VECTOR)
    };
    let data: Vec<_> = (0..count_inputs(&request["input"]))
        .map(|index| object! { "object": "embedding", "index": index, "embedding": embedding })
        .collect();
    let mut body = object! { "object": "list", "data": data, "model": request["model"] };
    if !options.omit_usage {
        let tokens = options.tokens.input;
        body.extend(object! { "usage": object! { "prompt_tokens": tokens, "total_tokens": tokens } });
    }
    body
}

/// An array of numbers is one input that has already been split into tokens.
fn count_inputs(input: &Value) -> usize {
    input.as_array().filter(|items| !items.iter().any(Value::is_number)).map_or(1, Vec::len)
}
