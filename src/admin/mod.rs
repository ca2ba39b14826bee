//! The admin API and the web console. Operators use them to see why a request is refused, and to change counters, bans,
//! blocks and budgets.

mod access_control;
pub mod api;
mod bans;
mod blocks;
mod budgets;
mod client_selector;
mod console;
mod credits;
mod customer;
mod explain;
mod fleet;
mod history;
mod inspect;
mod key_overrides;
mod labels;
mod lift;
mod limit_selector;
mod loaded_policy;
mod messages;
mod otp;
mod overrides;
mod reset;
mod routes;
mod rule_key;
mod search;
mod status;
mod usage;

use std::sync::Arc;

pub use self::{
    access_control::{AdminAccessControl, EqualAdminTokens, PeerAddress},
    budgets::key_search::BudgetKeySearch,
    explain::{explain_request, whole_request::explain_whole_request},
    fleet::{Fleet, LocalInstance, RedisReports, ServerHealth},
    history::History,
    labels::RecordLabels,
    otp::{OtpAdmin, WrongGuessCount},
    overrides::OperatorOverrideSync,
    routes::{Json, admin_router, get_only, post_only, with_access_control},
};
use tidegate_engine::{
    engine::{Domain, Engine, StoreDown},
    policy::{self, Diagnostic},
    store::{AdminStore, StoreError},
};

use crate::record::{DatabaseError, Record};

/// Holds the state that the admin API's handlers share.
pub struct AdminService {
    pub engine: Engine,
    /// The store that all regions share comes first, followed by this region's own store if there is one.
    pub stores: Vec<Arc<dyn AdminStore>>,
    pub store_kind: api::StoreKind,
    pub override_sync: Arc<OperatorOverrideSync>,
    pub history: History,
    pub labels: Arc<RecordLabels>,
    pub otp: Arc<dyn OtpAdmin>,
    /// This is `None` without `--record`.
    pub record: Option<Arc<Record>>,
    pub fleet: Arc<Fleet>,
    pub budget_key_search: BudgetKeySearch,
    pub access_control: AdminAccessControl,
    /// Says whether a domain is a descriptor tree's.
    pub is_descriptor_tree: Box<dyn Fn(&str) -> bool + Send + Sync>,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("this route needs TIDEGATE_ADMIN_TOKEN as a bearer token, or TIDEGATE_ADMIN_READ_TOKEN if it only reads")]
    Unauthorized,
    #[error("this token only reads, so nothing was changed; a change needs TIDEGATE_ADMIN_TOKEN")]
    ReadOnlyToken,
    #[error("with no TIDEGATE_ADMIN_TOKEN, this route answers only on loopback, and no other site's pages")]
    NotLocalRequest,
    #[error("no such route; the console is at /, and metrics are at /metrics")]
    NoSuchRoute,
    #[error("this route takes {0}")]
    WrongMethod(&'static str),
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}, so the credit may or may not have been made; repeat it with the same id")]
    UnconfirmedCredit(StoreError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
    #[error(
        "the change was made, but the store has not yet taken its entry in the history; this instance keeps trying"
    )]
    NotYetInHistory,
    #[error("{0}; start the report again")]
    ReportInterrupted(String),
    #[error("cannot read the record: {0}")]
    Record(#[from] DatabaseError),
}

impl From<Diagnostic> for AdminError {
    fn from(Diagnostic { message, help, .. }: Diagnostic) -> Self {
        Self::BadRequest(format!("{message}; {help}"))
    }
}

impl AdminService {
    fn find_domain(&self, name: &str) -> Result<Arc<Domain>, AdminError> {
        self.engine.domains.get(name.as_bytes()).ok_or_else(|| {
            if (self.is_descriptor_tree)(name) {
                return AdminError::NotFound(format!(
                    "`{name}` is a descriptor tree, not a policy; a tree has only `tidegate explain` and \
                     `tidegate inspect`, which call /v1/trees/explain and /v1/trees/inspect"
                ));
            }
            let all = self.engine.domains.all();
            let help = policy::unknown_word_help(name, all.iter().map(|domain| domain.policy.domain.as_str()));
            AdminError::NotFound(format!("no policy has the domain `{name}`; {help}"))
        })
    }

    /// A lookup that needs no read must still fail in an outage, or "nothing found" would look like the store's answer.
    async fn require_stores_up(&self) -> Result<(), StoreError> {
        for store in &self.stores {
            store.current_time().await?;
        }
        Ok(())
    }

    fn sorted_domains(&self) -> Vec<Arc<Domain>> {
        let mut all = self.engine.domains.all();
        all.sort_by(|one, other| one.policy.domain.cmp(&other.policy.domain));
        all
    }
}
