//! Envoy's access-log service, v3: outcomes of requests that a filter of Tidegate's has passed.

use bytes::Bytes;
use futures_util::StreamExt;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Doors, metadata, outcomes,
    proto::envoy::{
        data::accesslog::v3::{AccessLogType, HttpAccessLogEntry},
        service::accesslog::v3::{
            StreamAccessLogsMessage, StreamAccessLogsResponse, access_log_service_server::AccessLogService,
        },
    },
};

/// Enough at once to fill the store's batches.
const SETTLED_AT_ONCE: usize = 256;
const DOOR: &str = "access_log";

#[tonic::async_trait]
impl AccessLogService for Doors {
    async fn stream_access_logs(
        &self,
        call: Request<Streaming<StreamAccessLogsMessage>>,
    ) -> Result<Response<StreamAccessLogsResponse>, Status> {
        let entries = call.into_inner().flat_map(|message| {
            let logs = message.ok().and_then(|message| message.http_logs);
            futures_util::stream::iter(logs.unwrap_or_default().log_entry)
        });
        entries.for_each_concurrent(SETTLED_AT_ONCE, |entry| self.take_entry(entry)).await;
        Ok(Response::new(StreamAccessLogsResponse {}))
    }
}

impl Doors {
    /// Each entry is decoded by itself, so that an odd one costs only its own outcome.
    async fn take_entry(&self, encoded: Bytes) {
        let Ok(entry) = HttpAccessLogEntry::decode(encoded) else {
            return outcomes::note_unreadable(DOOR);
        };
        let common = entry.common_properties.unwrap_or_default();
        let is_final =
            [AccessLogType::NotSet, AccessLogType::DownstreamEnd].map(i32::from).contains(&common.access_log_type);
        if !is_final || common.intermediate_log_entry {
            return;
        }
        let status = entry.response.and_then(|response| response.response_code).map_or(0, |code| code.value);
        for ticket in metadata::tickets(&common.metadata.unwrap_or_default()) {
            // Envoy reads no answer; the metrics tell.
            self.report(&ticket, Some(status.into()), DOOR).await.ok();
        }
    }
}
