//! Declares the check API's messages by their documented field numbers, as a client's generated code would.

use std::collections::HashMap;

use super::grpc::GrpcClient;

#[derive(prost::Message)]
pub struct CheckRequest {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(map = "string, string", tag = "2")]
    pub attributes: HashMap<String, String>,
    #[prost(bool, tag = "4")]
    pub dry_run: bool,
}

#[derive(prost::Message)]
pub struct CheckResponse {
    #[prost(message, repeated, tag = "6")]
    pub limits: Vec<LimitStatus>,
    #[prost(string, repeated, tag = "13")]
    pub ignored: Vec<String>,
}

#[derive(prost::Message)]
pub struct LimitStatus {
    #[prost(uint64, optional, tag = "8")]
    pub used: Option<u64>,
    #[prost(uint64, optional, tag = "10")]
    pub quota: Option<u64>,
    #[prost(string, tag = "12")]
    pub plan: String,
}

impl CheckRequest {
    pub fn send_to(self, grpc_port: u16) -> CheckResponse {
        GrpcClient::connect(grpc_port).call("/tidegate.v1.Tidegate/Check", tonic::Request::new(self)).unwrap()
    }
}
