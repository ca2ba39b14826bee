//! The yardstick: a tonic server that decodes each request and answers OK. It has every trick that
//! Tidegate's transport has, and no router.

use std::{
    convert::Infallible,
    future::{self, Ready},
    net::{Ipv4Addr, TcpListener},
    thread,
};

use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse, rate_limit_response::Code};
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{net::TcpStream, runtime};
use tonic::{
    Request, Response, Status,
    server::{Grpc, UnaryService},
};

#[path = "../../src/doors/codec.rs"]
mod codec;

struct AlwaysOk;

impl UnaryService<RateLimitRequest> for AlwaysOk {
    type Response = RateLimitResponse;
    type Future = Ready<Result<Response<RateLimitResponse>, Status>>;

    fn call(&mut self, _: Request<RateLimitRequest>) -> Self::Future {
        future::ready(Ok(Response::new(RateLimitResponse { overall_code: Code::Ok.into(), ..Default::default() })))
    }
}

pub fn serve(port: u16, threads: usize) {
    let start = |_| {
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        thread::spawn(move || runtime.block_on(future::pending::<()>()));
        handle
    };
    let (listener, workers) = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap(), (0..threads).map(start));
    for (stream, worker) in listener.incoming().flatten().zip(workers.collect::<Vec<_>>().iter().cycle()) {
        stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true)).unwrap();
        worker.spawn(async move {
            let service = service_fn(|call| async {
                Ok::<_, Infallible>(Grpc::new(codec::SmallMessageCodec::default()).unary(AlwaysOk, call).await)
            });
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.auto_date_header(false).max_concurrent_streams(4096).initial_connection_window_size(4 << 20);
            builder.serve_connection(TokioIo::new(TcpStream::from_std(stream).unwrap()), service).await.ok();
        });
    }
}
