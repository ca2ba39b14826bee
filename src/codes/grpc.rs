//! `tidegate.v1.Codes`.

use tonic::{Response, Status};

use super::{CodeError, Desk, call::Answer};
use crate::doors::{
    check,
    proto::tidegate::v1::{
        CheckResponse, CodeResponse, Delivery, DeliveryRequest, SendRequest, VerifyRequest, codes_server::Codes,
    },
};

#[tonic::async_trait]
impl Codes for Desk {
    async fn send(&self, call: tonic::Request<SendRequest>) -> Result<Response<CodeResponse>, Status> {
        let SendRequest { domain, purpose, attributes, captcha_token } = call.get_ref();
        let (office, request) = (self.office(domain)?, check::grpc_request(&call, attributes, captcha_token));
        Ok(response_of(&Desk::send(self, &office, purpose, request).await?))
    }

    async fn verify(&self, call: tonic::Request<VerifyRequest>) -> Result<Response<CodeResponse>, Status> {
        let VerifyRequest { domain, purpose, attributes, captcha_token, code } = call.get_ref();
        let (office, request) = (self.office(domain)?, check::grpc_request(&call, attributes, captcha_token));
        Ok(response_of(&Desk::verify(self, &office, purpose, code.as_bytes(), request).await?))
    }

    async fn get_delivery(&self, call: tonic::Request<DeliveryRequest>) -> Result<Response<Delivery>, Status> {
        let found = self.delivery_state(&call.get_ref().id).await?;
        let (provider, error) = (found.provider.unwrap_or_default(), found.error.unwrap_or_default());
        Ok(Response::new(Delivery { state: found.state, provider, error }))
    }
}

fn response_of(answer: &Answer<'_>) -> Response<CodeResponse> {
    let CheckResponse { decision, rule, message, retry_after, limits, headers, tags, redirect, .. } =
        check::grpc_response(&answer.decision);
    let (id, expires_in) = answer.queued.map(|(id, seconds)| (id.to_string(), seconds)).unwrap_or_default();
    let status = answer.status().into();
    Response::new(CodeResponse {
        decision,
        status,
        rule,
        message,
        retry_after,
        limits,
        headers,
        tags,
        redirect,
        id,
        expires_in,
    })
}

impl From<CodeError> for Status {
    fn from(error: CodeError) -> Self {
        match error {
            CodeError::StoreDown(error) => error.into(),
            CodeError::UnknownDomain(_) | CodeError::UnknownPurpose(_) | CodeError::UnknownId => {
                Self::not_found(error.to_string())
            }
        }
    }
}
