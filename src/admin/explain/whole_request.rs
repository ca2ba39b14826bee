//! Explains a request exactly as it stands, for a caller that holds the whole request and the store that counts it.

use std::sync::Arc;

use tidegate_engine::{
    engine::{Domain, Engine, StoreDown},
    request::{Request, RequestAttributes},
};

use super::describe_decision;
use crate::admin::{
    api::{AttributeValues, CountSource, ExplainResponse},
    search::{candidate_rules::may_be_left_out, client_reading::ClientReading},
};

/// Shows the counters in the engine's store, charges none, and assumes nothing about attributes that are missing.
pub async fn explain_whole_request(
    engine: &Engine,
    domain: &Arc<Domain>,
    request: Request<'_>,
) -> Result<ExplainResponse, StoreDown> {
    let request = Request { dry_run: true, ..request };
    let decision = engine.decide(domain, &request).await?;
    let attributes = RequestAttributes::new(&domain.policy.schema, &request);
    let selection = engine.select_rules(domain, &attributes);
    let reading = ClientReading::from_request(engine, domain, AttributeValues::new(), &attributes, may_be_left_out);
    Ok(describe_decision(&decision, &selection, &request, &attributes, &reading, CountSource::Store))
}
