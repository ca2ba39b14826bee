//! What operators and orchestrators ask: metrics, probes, gRPC health and reflection.

use std::{
    convert::Infallible,
    future,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use http::StatusCode;
use hyper::{body::Incoming, server::conn::http1::Connection, service::service_fn};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tonic_reflection::{pb, server};

use super::{connections, visits::Venue};
use crate::doors::{HttpResponse, REFLECTION_DESCRIPTORS, SERVICE_NAMES, text_response};

pub struct Admin {
    metrics: PrometheusHandle,
    health: HealthReporter,
    /// A store outage leaves this alone, or every instance would be taken away at once.
    ready: AtomicBool,
}

impl Admin {
    pub async fn new(metrics: PrometheusHandle) -> Self {
        let admin = Self { metrics, health: HealthReporter::new(), ready: AtomicBool::new(true) };
        admin.report_health(ServingStatus::Serving).await;
        admin
    }

    pub async fn stop_being_ready(&self) {
        self.ready.store(false, Ordering::Relaxed);
        self.report_health(ServingStatus::NotServing).await;
    }

    async fn report_health(&self, status: ServingStatus) {
        // The empty name stands for the whole server.
        for service in SERVICE_NAMES.iter().chain(&[""]) {
            self.health.set_service_status(service, status).await;
        }
    }

    pub fn add_grpc_introspection(&self, routes: Routes) -> Result<Routes, server::Error> {
        let reflection = || {
            let sets = [
                REFLECTION_DESCRIPTORS,
                tonic_health::pb::FILE_DESCRIPTOR_SET,
                pb::v1::FILE_DESCRIPTOR_SET,
                pb::v1alpha::FILE_DESCRIPTOR_SET,
            ];
            let builder = server::Builder::configure().include_reflection_service(false);
            sets.into_iter().fold(builder, server::Builder::register_encoded_file_descriptor_set)
        };
        Ok(routes
            .add_service(HealthServer::new(HealthService::from_health_reporter(self.health.clone())))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?))
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener, venue: Arc<Venue>) {
        loop {
            let (stream, visit, admin) = (connections::accept(&listener).await, venue.admit().await, self.clone());
            tokio::spawn(async move {
                let service = service_fn(|request: http::Request<Incoming>| {
                    let _busy = visit.begin_call();
                    future::ready(Ok::<_, Infallible>(admin.answer(request.uri().path())))
                });
                if let Some(stream) = visit.handshake(stream, false).await {
                    visit
                        .serve(
                            connections::http1().serve_connection(TokioIo::new(stream), service),
                            Connection::graceful_shutdown,
                            future::pending(),
                        )
                        .await;
                }
            });
        }
    }

    fn answer(&self, path: &str) -> HttpResponse {
        let plain = |status, text| text_response(status, "text/plain", text);
        match path {
            "/metrics" => text_response(StatusCode::OK, "text/plain; version=0.0.4", self.metrics.render()),
            "/readyz" if !self.ready.load(Ordering::Relaxed) => plain(StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
            "/healthz" | "/readyz" => plain(StatusCode::OK, "ok\n"),
            _ => plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n"),
        }
    }
}
