//! Serves HTTP/1 or gRPC on one connection, and delays the responses that a rate limit asks to slow down.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{Router, body::to_bytes};
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderValue, header};
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{io::AsyncWriteExt, sync::watch};
use tonic::service::Routes;
use tower::ServiceExt;

use super::{
    capped_read_stream::ReadSizeCappedStream,
    connection_limiter::AdmittedConnection,
    held_response::{DelayedHttpResponse, ResponseCapturingStream},
    sockets::{self, AsyncIoStream},
    tls::HttpVersion,
};
use crate::frontend::{
    EXT_PROC_PATH, EnvoyOverloadRefusal, GrpcCallMemory, GrpcCallQueue, GrpcRequest, GrpcResponse, GrpcTimeout,
    HttpRequest, HttpResponse, MemoryLimitedGrpcBody, take_response_hold,
};

const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

/// Handles the requests that arrive on an HTTP port.
pub type HttpHandler = Arc<dyn Fn(HttpRequest) -> BoxFuture<'static, HttpResponse> + Send + Sync>;

pub fn http_handler<S, F>(
    state: Arc<S>,
    handle: impl Fn(Arc<S>, HttpRequest) -> F + Send + Sync + 'static,
) -> HttpHandler
where
    S: Send + Sync + 'static,
    F: Future<Output = HttpResponse> + Send + 'static,
{
    Arc::new(move |request| Box::pin(handle(state.clone(), request)))
}

/// Passes a request to an axum router, and buffers the router's response.
pub async fn call_router(router: Router, request: HttpRequest) -> HttpResponse {
    let Ok(response) = router.oneshot(request).await;
    let (head, body) = response.into_parts();
    HttpResponse::from_parts(head, to_bytes(body, usize::MAX).await.unwrap_or_default().into())
}

/// Handles the calls that arrive on a gRPC port.
pub type GrpcHandler = Arc<dyn Fn(GrpcRequest) -> BoxFuture<'static, GrpcResponse> + Send + Sync>;

pub fn grpc_handler(routes: Routes) -> GrpcHandler {
    Arc::new(move |call| Box::pin(routes.clone().oneshot(call).map(|Ok(response)| response)))
}

/// Holds what one worker needs to answer gRPC calls.
pub struct GrpcService {
    pub handler: GrpcHandler,
    /// There is no queue if the handler's decisions never wait for a turn at the store.
    pub queue: Option<GrpcCallQueue>,
}

pub async fn serve_grpc_connection(
    stream: Box<dyn AsyncIoStream>,
    connection: Arc<AdmittedConnection>,
    service: Arc<GrpcService>,
    mut shutdown: watch::Receiver<bool>,
) {
    let Some(mut stream) = connection.tls_handshake(stream, HttpVersion::Http2).await else {
        return;
    };
    let service = service_fn(|call| answer_grpc_call(service.clone(), &connection, call));
    let stop_signal = async {
        tokio::time::timeout_at(connection.expires_at.into(), shutdown.wait_for(|&is_shutting_down| is_shutting_down))
            .await
            .ok();
    };
    let http2 = sockets::http2_builder().serve_connection(TokioIo::new(&mut *stream), service);
    if let Some(Err(_)) = connection.serve(http2, http2::Connection::graceful_shutdown, stop_signal).await {
        close_lingering(&mut *stream).await;
    }
}

/// Closing a socket with unread bytes resets it, and a caller that speaks the wrong protocol would take the reset for an
/// outage. So the caller's remaining bytes are read first.
async fn close_lingering(stream: &mut dyn AsyncIoStream) {
    let drain = async {
        stream.shutdown().await?;
        tokio::io::copy(stream, &mut tokio::io::sink()).await
    };
    tokio::time::timeout(LINGER_TIMEOUT, drain).await.ok();
}

/// Notes a call's arrival, and returns the future that answers it. Each waiting call has such a future, so it is kept
/// small: the handler's own future is only created when the call's turn has come.
fn answer_grpc_call(
    service: Arc<GrpcService>,
    connection: &Arc<AdmittedConnection>,
    call: HttpRequest,
) -> impl Future<Output = Result<GrpcResponse, Infallible>> + use<> {
    let (in_flight, timeout) = (connection.begin_request(), GrpcTimeout::from_headers(call.headers()));
    let (overload, memory) = (EnvoyOverloadRefusal::for_path(call.uri().path()), GrpcCallMemory::default());
    let mut call = call.map(|frames| MemoryLimitedGrpcBody::new(frames, memory.clone()));
    if call.uri().path() == EXT_PROC_PATH {
        // This call goes on after its handler has returned.
        call.extensions_mut().insert(Arc::new(connection.begin_request()));
    }
    async move {
        let _in_flight = in_flight;
        if let Some(Err(expired)) = timeout.map(GrpcTimeout::ensure_not_expired) {
            return Ok(expired.into_http());
        }
        let mut response = 'response: {
            if let Some(queue) = service.queue.as_ref().filter(|queue| queue.is_needed_for(&call))
                && let Err(unreadable) =
                    Box::pin(queue.wait(&mut call, timeout.and_then(GrpcTimeout::decision_deadline))).await
            {
                break 'response unreadable.into_http();
            }
            if let Some(timeout) = timeout {
                call.extensions_mut().insert(timeout);
            }
            (service.handler)(call).await
        };
        if let Some(overload) = overload.filter(|_| memory.ran_out_of_memory()) {
            return Ok(overload.into_response());
        }
        drop(memory);
        if let Some(hold) = take_response_hold(response.extensions_mut()) {
            Box::pin(hold.wait()).await;
        }
        Ok(response)
    }
}

/// Serves HTTP/1 on one connection. The handshake and hyper's state are boxed, so that their memory is freed while a
/// response is being delayed to slow its client down.
pub async fn serve_http_connection(
    stream: Box<dyn AsyncIoStream>,
    connection: Arc<AdmittedConnection>,
    handler: HttpHandler,
    mut shutdown: watch::Receiver<bool>,
) {
    let Some(mut stream) = Box::pin(connection.tls_handshake(stream, HttpVersion::Http1)).await else {
        return;
    };
    if let Some(response) =
        Box::pin(serve_until_response_held(&mut *stream, &connection, &handler, &mut shutdown)).await
    {
        let _in_flight = connection.begin_request();
        response.send_after_hold(&mut *stream).await;
    }
}

/// Serves HTTP/1 requests until the connection ends or a response must be delayed. That response is returned unsent.
async fn serve_until_response_held(
    stream: &mut dyn AsyncIoStream,
    connection: &Arc<AdmittedConnection>,
    handler: &HttpHandler,
    shutdown: &mut watch::Receiver<bool>,
) -> Option<DelayedHttpResponse> {
    let held = &Mutex::new(None);
    let service = service_fn(|request| {
        let (in_flight, pending_response) = (connection.begin_request(), handler(request));
        async move {
            let mut response = pending_response.await;
            if let Some(hold) = take_response_hold(response.extensions_mut()) {
                // hyper finishes, and frees its buffers, once it has encoded a response that closes the connection.
                *held.lock() = Some(DelayedHttpResponse::new(hold));
                set_connection_close(&mut response);
            } else if in_flight.should_close_connection() {
                // The connection is closed after a response, because closing it while idle could race with a request.
                set_connection_close(&mut response);
            }
            Ok::<_, Infallible>(response)
        }
    });
    let stop_signal = async {
        shutdown.wait_for(|&is_shutting_down| is_shutting_down).await.ok();
    };
    let io = TokioIo::new(ReadSizeCappedStream(ResponseCapturingStream { stream, delayed_response: held }));
    connection
        .serve(
            sockets::http1_builder().serve_connection(io, service),
            http1::Connection::graceful_shutdown,
            stop_signal,
        )
        .await;
    held.lock().take()
}

fn set_connection_close(response: &mut HttpResponse) {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
}
