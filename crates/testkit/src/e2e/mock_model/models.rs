//! Builds the list of models, which both vendors serve at the same path.

use super::{
    errors::Vendor,
    json::{Object, object},
    reply::CREATED_AT,
};

const MODEL: &str = "big-1";

pub fn list(vendor: Vendor) -> Object {
    match vendor {
        Vendor::OpenAi => {
            let model = object! { "id": MODEL, "object": "model", "created": CREATED_AT, "owned_by": "mock" };
            object! { "object": "list", "data": [model] }
        }
        Vendor::Anthropic => {
            let model = object! {
                "type": "model",
                "id": MODEL,
                "display_name": "Big 1",
                "created_at": "2023-11-14T22:13:20Z",
                "lifecycle": "active",
            };
            object! { "data": [model], "has_more": false, "first_id": MODEL, "last_id": MODEL }
        }
    }
}
