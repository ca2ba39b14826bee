//! Serves the static files of the web console, which are compiled into the binary.

use axum::{
    Router,
    routing::{MethodRouter, any},
};
use http::header;

/// The console may load nothing from other origins, and no other page may embed the console in a frame.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";

/// Pairs each module's path with its source.
macro_rules! javascript_modules {
    ($($name:ident)*) => {
        [$((concat!("/console/", stringify!($name), ".js"), include_str!(concat!("js/", stringify!($name), ".js")))),*]
    };
}

pub fn console_router() -> Router {
    let modules = javascript_modules!(
        api attributes bans block budget_actions budgets changes confirm customer customer_rows dom domains explain
        format health instances lift main messages most_refused navigation notice override pager panel permissions plot
        policy poller rates sign_in table top_up windows
    );
    let page = Router::new()
        .route("/", static_file("text/html; charset=utf-8", include_str!("index.html")))
        .route("/console.css", static_file("text/css; charset=utf-8", include_str!("console.css")));
    modules
        .into_iter()
        .fold(page, |router, (path, source)| router.route(path, static_file("text/javascript; charset=utf-8", source)))
}

/// The files are never cached, so that a page cannot mix the modules of two versions.
fn static_file(content_type: &'static str, text: &'static str) -> MethodRouter {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::CACHE_CONTROL, "no-store"),
    ];
    any((headers, text))
}
