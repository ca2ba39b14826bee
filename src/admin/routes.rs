//! Routes HTTP requests to the admin API and the console. `docs/openapi.yaml` describes the routes.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{FromRequest, Request, State},
    handler::Handler,
    middleware::{Next, from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, any},
};
use http::{StatusCode, Uri, header};
use serde::{Serialize, de::DeserializeOwned};
use tidegate_engine::request::query_pairs;

use super::{
    AdminAccessControl, AdminError, AdminService,
    access_control::Access,
    api::{HistoryRequest, UsageRequest},
    console,
};
use crate::frontend::{error_response, json_response, read_body};

type AdminState = State<Arc<AdminService>>;

pub fn admin_router(admin: Arc<AdminService>) -> Router {
    let console = console::console_router().route_layer(from_fn_with_state(admin.clone(), authorize_console));
    let api = reading_routes().merge(changing_routes().route_layer(from_fn(run_change)));
    with_access_control(api, admin.access_control).with_state(admin).merge(console).fallback(no_such_route)
}

/// Admits to `routes` only the callers who may use the admin API, including those who may only read.
pub fn with_access_control<S: Clone + Send + Sync + 'static>(
    routes: Router<S>,
    access_control: AdminAccessControl,
) -> Router<S> {
    routes.route_layer(from_fn_with_state(access_control, authorize_api))
}

/// The token that only reads may call these routes, so none of them may change anything.
fn reading_routes() -> Router<Arc<AdminService>> {
    let bans = async |admin: AdminState, uri: Uri| {
        let (domain, cursor) = (query_parameter(&uri, "domain"), query_parameter(&uri, "cursor"));
        admin.list_bans(domain.as_deref(), cursor.as_deref()).await.map(Json)
    };
    let dead_letters = async |admin: AdminState, uri: Uri| {
        admin.list_dead_letters(query_parameter(&uri, "domain").as_deref()).await.map(Json)
    };
    let policy = async |admin: AdminState, uri: Uri| {
        let (search, offset) = (query_parameter(&uri, "search"), query_parameter(&uri, "offset"));
        admin.policy_page(search.as_deref(), offset.as_deref()).map(Json)
    };
    let history = async |admin: AdminState, uri: Uri| {
        let [domain, rule, kind, since, until, cursor] =
            ["domain", "rule", "kind", "since", "until", "cursor"].map(|name| query_parameter(&uri, name));
        let request = HistoryRequest { domain, rule, kind, since, until, cursor, ..HistoryRequest::default() };
        admin.list_history(&request).await.map(Json)
    };
    let overrides = async |admin: AdminState, uri: Uri| {
        let [domain, rule, cursor] = ["domain", "rule", "cursor"].map(|name| query_parameter(&uri, name));
        admin.list_overrides(domain.as_deref(), rule.as_deref(), cursor.as_deref()).await.map(Json)
    };
    let client_history = async |admin: AdminState, Json(body)| admin.list_history(&body).await.map(Json);
    let usage =
        async |admin: AdminState, uri: Uri| admin.report_usage(&UsageRequest::from_query(&uri)?).await.map(Json);
    let key_usage = async |admin: AdminState, Json(body)| admin.report_usage(&body).await.map(Json);
    Router::new()
        .route("/v1/usage", get_or_post(usage, key_usage))
        .route("/v1/history", get_or_post(history, client_history))
        .route("/v1/status", get_only(async |admin: AdminState, Extension(access)| Json(admin.status(access))))
        .route("/v1/policy", get_only(policy))
        .route("/v1/fleet", get_only(async |admin: AdminState| Json(admin.fleet_status().await)))
        .route("/v1/overrides", get_only(overrides))
        .route("/v1/bans", get_only(bans))
        .route("/v1/budgets", get_only(async |admin: AdminState| Json(admin.list_budgets().await)))
        .route("/v1/dead-letters", get_only(dead_letters))
        .route(
            "/v1/explain",
            post_only(async |admin: AdminState, Json(body)| admin.explain_request(&body).await.map(Json)),
        )
        .route(
            "/v1/inspect",
            post_only(async |admin: AdminState, Json(body)| admin.inspect_client(&body).await.map(Json)),
        )
        .route(
            "/v1/customer",
            post_only(async |admin: AdminState, Json(body)| admin.report_customer(&body).await.map(Json)),
        )
        .route("/v1/search", post_only(async |admin: AdminState, Json(body)| admin.search(&body).await.map(Json)))
        .route(
            "/v1/messages",
            post_only(async |admin: AdminState, Json(body)| admin.number_story(&body).await.map(Json)),
        )
        .route(
            "/v1/spend",
            post_only(async |admin: AdminState, Json(body)| admin.recorded_spend(&body).await.map(Json)),
        )
        // Unknown paths under `/v1/` are routes too, so that the access check comes before their 404.
        .route("/v1/", any(no_such_route))
        .route("/v1/{*unknown}", any(no_such_route))
}

fn changing_routes() -> Router<Arc<AdminService>> {
    Router::new()
        .route(
            "/v1/credit",
            post_only(async |admin: AdminState, Json(body)| admin.credit_balance(&body).await.map(Json)),
        )
        .route(
            "/v1/reset",
            post_only(async |admin: AdminState, Json(body)| admin.reset_client_counters(&body).await.map(Json)),
        )
        .route("/v1/block", post_only(async |admin: AdminState, Json(body)| admin.block_client(body).await.map(Json)))
        .route(
            "/v1/unblock",
            post_only(async |admin: AdminState, Json(body)| admin.unblock_client(&body).await.map(Json)),
        )
        .route(
            "/v1/override",
            post_only(async |admin: AdminState, Json(body)| admin.change_override(&body).await.map(Json)),
        )
        .route("/v1/lift", post_only(async |admin: AdminState, Json(body)| admin.lift_record(&body).await.map(Json)))
        .route(
            "/v1/budget",
            post_only(async |admin: AdminState, Json(body)| admin.set_budget_ceiling(&body).await.map(Json)),
        )
}

/// Routes GET to `handler`, and answers every other method with the API's own 405. axum's `get` would also serve HEAD.
pub fn get_only<T: 'static, S: Clone + Send + Sync + 'static>(handler: impl Handler<T, S>) -> MethodRouter<S> {
    let wrong_method = async || AdminError::WrongMethod("GET");
    any(wrong_method).head(wrong_method).get(handler)
}

pub fn post_only<T: 'static, S: Clone + Send + Sync + 'static>(handler: impl Handler<T, S>) -> MethodRouter<S> {
    any(async || AdminError::WrongMethod("POST")).post(handler)
}

/// A route takes POST too if it can name a client, because a private value must stay out of URLs.
fn get_or_post<G: 'static, P: 'static>(
    get: impl Handler<G, Arc<AdminService>>,
    post: impl Handler<P, Arc<AdminService>>,
) -> MethodRouter<Arc<AdminService>> {
    let wrong_method = async || AdminError::WrongMethod("GET, POST");
    any(wrong_method).head(wrong_method).get(get).post(post)
}

async fn no_such_route() -> AdminError {
    AdminError::NoSuchRoute
}

async fn authorize_api(
    access_control: State<AdminAccessControl>,
    mut request: Request,
    next: Next,
) -> Result<Response, AdminError> {
    let access = access_control.check_api_request(&request)?;
    request.extensions_mut().insert(access);
    Ok(next.run(request).await)
}

/// A change runs in a task of its own, so that it is finished and reaches the history even if its caller hangs up.
async fn run_change(Extension(access): Extension<Access>, request: Request, next: Next) -> Response {
    if access < Access::Change {
        return AdminError::ReadOnlyToken.into_response();
    }
    tokio::spawn(next.run(request)).await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

async fn authorize_console(admin: AdminState, request: Request, next: Next) -> Result<Response, AdminError> {
    admin.access_control.check_console_request(&request)?;
    Ok(next.run(request).await)
}

/// Returns the first value of the query parameter `name`.
fn query_parameter(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = query_pairs(uri.query().unwrap_or_default().as_bytes());
    pairs.find(|(found, _)| **found == *name.as_bytes()).map(|(_, value)| String::from_utf8_lossy(&value).into_owned())
}

/// Wraps a JSON request or response body. Unlike axum's `Json`, this extractor accepts any `Content-Type`, and obeys
/// the process's limits on a body's size, memory and read time.
pub struct Json<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = AdminError;

    async fn from_request(request: Request, _: &S) -> Result<Self, AdminError> {
        let body = read_body(request.into_body()).await.map_err(|error| AdminError::BadRequest(error.to_string()))?;
        serde_json::from_slice(&body).map(Self).map_err(|error| AdminError::BadRequest(error.to_string()))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        // The conversion to a `Value` sorts the keys, so the output does not depend on the order of a struct's fields.
        json_response(StatusCode::OK, &serde_json::to_value(self.0).unwrap_or_default()).into_response()
    }
}

impl IntoResponse for AdminError {
    fn into_response(self) -> Response {
        let (status, code, extra_header) = match self {
            Self::Unauthorized => {
                (StatusCode::UNAUTHORIZED, "unauthorized", Some((header::WWW_AUTHENTICATE, "Bearer")))
            }
            Self::NotLocalRequest | Self::ReadOnlyToken => (StatusCode::FORBIDDEN, "forbidden", None),
            Self::NoSuchRoute => (StatusCode::NOT_FOUND, "no_such_route", None),
            Self::WrongMethod(allowed) => {
                (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", Some((header::ALLOW, allowed)))
            }
            Self::BadRequest(_) => (StatusCode::BAD_REQUEST, "bad_request", None),
            Self::NotFound(_) => (StatusCode::NOT_FOUND, "not_found", None),
            Self::ReportInterrupted(_) => (StatusCode::CONFLICT, "report_interrupted", None),
            Self::Conflict(_) => (StatusCode::CONFLICT, "conflict", None),
            Self::Store(_) | Self::StoreDown(_) | Self::UnconfirmedCredit(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", None)
            }
            Self::NotYetInHistory => (StatusCode::SERVICE_UNAVAILABLE, "history_unavailable", None),
            Self::Record(_) => (StatusCode::SERVICE_UNAVAILABLE, "record_unavailable", None),
        };
        error_response(status, code, &self, extra_header).into_response()
    }
}
