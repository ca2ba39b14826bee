//! Loads policy files and descriptor trees, and replaces the active ones when the files change.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tidegate_engine::{
    engine::{Domain, Domains},
    policy::{Diagnostic, FileDiagnostic, FileVersion, Limit, LoadedPolicy, Policy, Rule, Severity, SourcePosition},
    store::CounterPlacement,
};
use tokio::{runtime::Handle, sync::Notify, task::spawn_blocking};

use super::{
    ConfigDocument, ConfigDocumentSet, ServeError, ServeSettings,
    counter_registry::{CounterNameRegistry, RegisteredCounterNames},
    data_files::DataFilesByPolicy,
    file_watcher::WatchedFileVersions,
    retention::extend_retention,
    stores::Stores,
};
use crate::{
    clients::{self, HttpClient},
    compat::{DescriptorServiceState, DescriptorTree},
    otp::{OtpDomain, OtpDomains},
    telemetry::{ActivityRecorder, TelemetryObserver, Tracer},
};

const MIN_SECRET_BYTES: usize = 32;
/// Until the store confirms which stored counter each of a policy's limits uses, it is polled this often.
const COUNTER_NAME_CONFIRM_INTERVAL: Duration = Duration::from_millis(50);
/// The store is checked this often for counter names that it has lost.
const COUNTER_NAME_RESTORE_INTERVAL: Duration = Duration::from_secs(1);
/// If a policy file fails to load while its counter names are being confirmed with the store, the next try waits this
/// long. The error is not logged again, because the reload of the changed file has reported it.
const BROKEN_FILE_RETRY_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct ActiveConfigFile {
    path: PathBuf,
    version: Option<FileVersion>,
    content: ConfigFileContent,
}

#[derive(Clone)]
enum ConfigFileContent {
    Policy {
        domain: Arc<Domain>,
        otp_domain: Option<Arc<OtpDomain>>,
        domain_at: SourcePosition,
        counter_names: RegisteredCounterNames,
    },
    DescriptorTree(Arc<DescriptorTree>),
}

impl ActiveConfigFile {
    fn domain_name(&self) -> &str {
        match &self.content {
            ConfigFileContent::Policy { domain, .. } => &domain.policy.domain,
            ConfigFileContent::DescriptorTree(tree) => &tree.domain,
        }
    }

    fn domain(&self) -> Option<Arc<Domain>> {
        if let ConfigFileContent::Policy { domain, .. } = &self.content { Some(domain.clone()) } else { None }
    }

    fn otp_domain(&self) -> Option<Arc<OtpDomain>> {
        if let ConfigFileContent::Policy { otp_domain, .. } = &self.content { otp_domain.clone() } else { None }
    }

    fn counter_names(&self) -> Option<&RegisteredCounterNames> {
        if let ConfigFileContent::Policy { counter_names, .. } = &self.content { Some(counter_names) } else { None }
    }

    fn has_unconfirmed_counter_names(&self) -> bool {
        self.counter_names().is_some_and(|counter_names| !counter_names.is_confirmed_by_store)
    }

    fn add_to(&self, documents: &mut ConfigDocumentSet) -> Result<(), FileDiagnostic> {
        match &self.content {
            ConfigFileContent::Policy { domain_at, .. } => {
                documents.add_policy(&self.path, self.domain_name(), *domain_at)
            }
            ConfigFileContent::DescriptorTree(tree) => documents.add_descriptor_tree(tree),
        }
    }
}

/// Owns the active policies. Loading blocks on files and on the store, so [`Self::reload`] must run on a blocking
/// thread.
pub struct PolicyLoader {
    http_client: Arc<HttpClient>,
    tracer: Option<Arc<Tracer>>,
    activity: Arc<ActivityRecorder>,
    stores: Arc<Stores>,
    counter_name_registry: Arc<CounterNameRegistry>,
    runtime: Handle,
    pub domains: Arc<Domains>,
    pub otp_domains: Arc<OtpDomains>,
    pub has_last_reload_failed: Arc<AtomicBool>,
    descriptors: Arc<DescriptorServiceState>,
    active_files: Vec<ActiveConfigFile>,
    pub data_files: DataFilesByPolicy,
    /// These are the policy files of the latest reload, including those that failed to load.
    listed_files: WatchedFileVersions,
    /// Wakes [`Self::sync_counter_names`] after a reload, which may have left counter names unconfirmed.
    reload_notifier: Arc<Notify>,
}

impl PolicyLoader {
    pub async fn load(
        files: WatchedFileVersions,
        http_client: Arc<HttpClient>,
        tracer: Option<Arc<Tracer>>,
        activity: Arc<ActivityRecorder>,
        descriptors: Arc<DescriptorServiceState>,
        stores: Arc<Stores>,
    ) -> Result<Self, ServeError> {
        let (registry, runtime) = (CounterNameRegistry::new(stores.admin_stores()).into(), Handle::current());
        let (domains, otp_domains, active, reloaded) = Default::default();
        let mut loader = Self {
            http_client,
            tracer,
            activity,
            stores,
            counter_name_registry: registry,
            runtime,
            domains,
            otp_domains,
            has_last_reload_failed: Arc::default(),
            descriptors,
            active_files: active,
            data_files: DataFilesByPolicy::default(),
            listed_files: files.clone(),
            reload_notifier: reloaded,
        };
        let first_file = files.iter().flatten().next().map(|(file, _)| file.clone());
        let loading = spawn_blocking(move || (loader.activate_files(&files, |_| true), loader));
        let (errors, loader) = loading.await.map_err(std::io::Error::other)?;
        if !errors.is_empty() {
            return Err(ServeError::Policy(errors));
        }
        if let Some(file) = first_file.filter(|_| loader.active_files.is_empty()) {
            return Err(ServeError::Policy(vec![crate::cases::no_policy_error(&file)]));
        }
        for result in ["success", "failure"] {
            metrics::counter!("tidegate_reloads_total", "result" => result).absolute(0);
        }
        metrics::gauge!("tidegate_last_reload_successful").set(1);
        Ok(loader)
    }

    /// Keeps the policies' counter names in step with the store, forever. A policy that was loaded during an outage is
    /// loaded again when the store is back, and names that the store has lost are written again.
    pub async fn sync_counter_names(loader: Arc<Mutex<Self>>) {
        let reloaded = loader.lock().reload_notifier.clone();
        let mut delay = COUNTER_NAME_CONFIRM_INTERVAL;
        loop {
            tokio::time::timeout(delay, reloaded.notified()).await.ok();
            delay = Self::sync_counter_names_once(&loader).await;
        }
    }

    /// Confirms or restores counter names once, and returns how long to wait before the next attempt.
    async fn sync_counter_names_once(loader: &Arc<Mutex<Self>>) -> Duration {
        // A reload can hold the lock for seconds, and waiting for it here would block the runtime's thread.
        let Some((registry, active)) =
            loader.try_lock().map(|loader| (loader.counter_name_registry.clone(), loader.active_files.clone()))
        else {
            return COUNTER_NAME_CONFIRM_INTERVAL;
        };
        if !active.iter().any(ActiveConfigFile::has_unconfirmed_counter_names) {
            for entry in &active {
                if let Some(registered) =
                    entry.counter_names().filter(|registered| registered.names.differ_from_declared())
                {
                    registry.restore_if_missing(entry.domain_name(), &registered.names).await.ok();
                }
            }
            return COUNTER_NAME_RESTORE_INTERVAL;
        }
        if !registry.is_store_reachable().await {
            return COUNTER_NAME_CONFIRM_INTERVAL;
        }
        let loader = loader.clone();
        let errors = spawn_blocking(move || {
            let mut loader = loader.lock();
            let files = loader.active_files.iter().map(|entry| (entry.path.clone(), entry.version)).collect();
            loader.activate_files(&Ok(files), ActiveConfigFile::has_unconfirmed_counter_names)
        });
        if errors.await.is_ok_and(|errors| errors.is_empty()) {
            COUNTER_NAME_CONFIRM_INTERVAL
        } else {
            BROKEN_FILE_RETRY_DELAY
        }
    }

    /// Reloads the policies whose lists or databases have changed, if there are any.
    pub fn reload_data_files(&mut self) {
        if self.listed_files.iter().flatten().any(|(file, _)| self.data_files.has_changed(file)) {
            self.reload(&self.listed_files.clone(), false);
        }
    }

    pub fn reload(&mut self, files: &WatchedFileVersions, reread_all: bool) {
        self.listed_files.clone_from(files);
        let errors = self.activate_files(files, |_| reread_all);
        self.reload_notifier.notify_one();
        self.has_last_reload_failed.store(!errors.is_empty(), Ordering::Relaxed);
        for error in &errors {
            tracing::error!(%error, "reload failed; the old policy keeps serving");
        }
        let result = if errors.is_empty() { "success" } else { "failure" };
        metrics::counter!("tidegate_reloads_total", "result" => result).increment(1);
        metrics::gauge!("tidegate_last_reload_successful").set(u8::from(errors.is_empty()));
    }

    /// Activates the listed files, and returns their errors. A broken file keeps its previous version active, and does
    /// not stop other files from loading. An unchanged file is read again only if `should_reread` returns true.
    fn activate_files(
        &mut self,
        files: &WatchedFileVersions,
        should_reread: impl Fn(&ActiveConfigFile) -> bool,
    ) -> Vec<FileDiagnostic> {
        let listing = match files {
            Ok(listing) => listing,
            Err(error) => return vec![error.clone()],
        };
        let (mut errors, is_reachable) =
            (Vec::new(), self.runtime.block_on(self.counter_name_registry.is_store_reachable()));
        let candidates = listing.iter().map(|(file, version)| {
            let old = self.active_files.iter().find(|old| old.path == *file).cloned();
            let changed = old.as_ref().is_none_or(|old| old.version != *version || should_reread(old))
                || self.data_files.has_changed(file);
            (changed.then(|| self.load_file(file, *version, is_reachable, &mut errors)).flatten(), old)
        });
        let mut candidates: Vec<_> = candidates.collect();

        // Files whose domain is unchanged are added first, so a new or edited file cannot take a domain away from them.
        candidates.sort_by_key(|(new, old)| {
            new.as_ref().is_some_and(|new| old.as_ref().is_none_or(|old| old.domain_name() != new.domain_name()))
        });
        let mut documents = ConfigDocumentSet::new(self.descriptors.options.merges_domains);
        let mut try_add =
            |entry: &ActiveConfigFile| entry.add_to(&mut documents).map_err(|error| errors.push(error)).is_ok();
        let (mut next, mut loaded) = (Vec::new(), Vec::new());
        for (new, old) in candidates {
            let new = new.filter(&mut try_add);
            loaded.extend(new.clone());
            next.extend(new.or_else(|| old.filter(&mut try_add)));
        }
        self.domains.replace(next.iter().filter_map(ActiveConfigFile::domain));
        self.otp_domains.replace(next.iter().filter_map(ActiveConfigFile::otp_domain));
        self.descriptors.replace_config(documents.descriptors);
        for entry in &loaded {
            self.log_loaded(entry);
            if let ConfigFileContent::Policy { domain, counter_names, .. } = &entry.content {
                self.counter_name_registry.extend_expiry_of_lowered_rates(&domain.policy, counter_names);
                let is_first_load = self.active_files.iter().all(|old| old.domain_name() != entry.domain_name());
                let is_lengthened = counter_names.has_longer_retention;
                let mut limits = domain.policy.rules.iter().flat_map(|rule| &rule.limits);
                if (is_first_load || is_lengthened) && limits.any(Limit::is_retained) {
                    let (stores, name) = (self.stores.counter_store_stack(), domain.policy.domain.clone());
                    self.runtime.spawn(extend_retention(stores, self.domains.clone(), name, is_lengthened));
                }
            }
        }
        self.active_files = next;
        let listed = self.listed_files.as_ref();
        errors.extend(
            self.data_files.finish_reload(|file| listed.map_or(true, |all| all.iter().any(|(path, _)| path == file))),
        );
        errors
    }

    fn log_loaded(&self, entry: &ActiveConfigFile) {
        let (domain, file) = (entry.domain_name(), entry.path.display());
        match &entry.content {
            ConfigFileContent::DescriptorTree(tree) => {
                tracing::info!(domain, rules = tree.count_rules(), %file, "descriptor tree loaded");
            }
            ConfigFileContent::Policy { domain: loaded, .. } => {
                let rules = &loaded.policy.rules;
                tracing::info!(domain, rules = rules.len(), %file, "policy loaded");
                if !self.stores.has_region_store()
                    && rules
                        .iter()
                        .flat_map(|rule| &rule.limits)
                        .any(|limit| limit.counter_placement == CounterPlacement::Region)
                {
                    tracing::warn!(
                        domain,
                        "with no --region-store, limits with `scope: region` count in the home store"
                    );
                }
            }
        }
    }

    fn load_file(
        &mut self,
        file: &Path,
        version: Option<FileVersion>,
        is_reachable: bool,
        errors: &mut Vec<FileDiagnostic>,
    ) -> Option<ActiveConfigFile> {
        let (document, diagnostics) = self.data_files.load_document(file);
        for diagnostic in diagnostics {
            match diagnostic.diagnostic.severity {
                Severity::Error => errors.push(diagnostic),
                Severity::Warning => tracing::warn!("{diagnostic}"),
            }
        }
        let content = match document? {
            ConfigDocument::Cases => return None,
            ConfigDocument::DescriptorTree(tree) => ConfigFileContent::DescriptorTree(tree.into()),
            ConfigDocument::Policy(loaded) => self
                .activate_policy(*loaded, is_reachable)
                .map_err(|diagnostic| errors.push(FileDiagnostic { file: file.into(), diagnostic }))
                .ok()?,
        };
        Some(ActiveConfigFile { path: file.into(), version, content })
    }

    fn activate_policy(&self, loaded: LoadedPolicy, is_reachable: bool) -> Result<ConfigFileContent, Diagnostic> {
        let LoadedPolicy { mut policy, domain_position: domain_at } = loaded;
        if self.stores.has_redis() {
            require_secret_if_private(&policy, domain_at)?;
        }
        if policy.rules.iter().any(Rule::has_banning_limit) {
            self.stores.enable_ban_caching();
        }
        let earlier = self.active_files.iter().find(|old| old.domain_name() == policy.domain);
        let previous_names = earlier.and_then(ActiveConfigFile::counter_names);
        let counter_names =
            self.runtime.block_on(self.counter_name_registry.register(&policy, previous_names, is_reachable));
        counter_names.names.apply_to(&mut policy);

        let observer = Arc::new(TelemetryObserver::new(&policy, self.activity.clone(), self.tracer.clone()));
        let domain = Arc::new(clients::build_domain(policy, observer, &self.http_client)?);
        Ok(ConfigFileContent::Policy {
            otp_domain: OtpDomains::build_domain(&domain, &self.http_client)?,
            domain,
            domain_at,
            counter_names,
        })
    }
}

/// Fails if the policy has a private attribute and the secret is too short. Without a secret, anyone who can read Redis
/// could recover phone numbers from the hashes in its keys by brute force.
fn require_secret_if_private(policy: &Policy, at: SourcePosition) -> Result<(), Diagnostic> {
    let (Some(attribute), length @ ..MIN_SECRET_BYTES) =
        (policy.first_private_attribute_name(), ServeSettings::secret().len())
    else {
        return Ok(());
    };
    let (problem, previous) =
        if length == 0 { ("is not set".into(), "none") } else { (format!("has only {length}"), "the old one") };
    Err(Diagnostic::error(
        at,
        format!(
            "on Redis, the attribute `{attribute}` needs a secret of at least {MIN_SECRET_BYTES} bytes, and TIDEGATE_SECRET {problem}"
        ),
        format!(
            "make one with `openssl rand -hex 32`, and give every instance the same; \
             to keep the counts that Redis has, set TIDEGATE_PREVIOUS_SECRET to {previous}"
        ),
    ))
}
