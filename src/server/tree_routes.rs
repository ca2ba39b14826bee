//! Builds the admin API's routes for descriptor trees. `serve` has them on its admin port, and `ratelimit` on its debug
//! port. They only read.

use std::sync::Arc;

use axum::{Router, extract::State};

use crate::{
    admin::{AdminAccessControl, AdminError, Json, get_only, post_only, with_access_control},
    compat::{DescriptorService, explain::TreeError},
};

type Trees = State<Arc<DescriptorService>>;

pub fn tree_router(service: DescriptorService, access_control: AdminAccessControl) -> Router {
    let explain = async |trees: Trees, Json(call)| trees.explain(&call).await.map(Json).map_err(AdminError::from);
    let inspect = async |trees: Trees, Json(call)| trees.inspect(&call).await.map(Json).map_err(AdminError::from);
    let routes = Router::new()
        .route("/v1/trees", get_only(async |trees: Trees| Json(trees.loaded_trees())))
        .route("/v1/trees/explain", post_only(explain))
        .route("/v1/trees/inspect", post_only(inspect));
    with_access_control(routes, access_control).with_state(Arc::new(service))
}

impl From<TreeError> for AdminError {
    fn from(error: TreeError) -> Self {
        match error {
            TreeError::UnknownDomain { .. } => Self::NotFound(error.to_string()),
            TreeError::NoDescriptors | TreeError::TooManyDescriptors => Self::BadRequest(error.to_string()),
            TreeError::StoreDown(down) => down.into(),
        }
    }
}
