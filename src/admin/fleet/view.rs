//! Merges the instances' reports into one picture of the fleet.

use std::{sync::Arc, time::Duration};

use tidegate_engine::store::{LeaseReport, StoreError};

use super::report::{Details, InstanceReport, MissingDetails, Phase, SILENT_AFTER};
use crate::{
    admin::api::{FleetResponse, InstanceFigures, InstanceRow, InstanceState, Rates, RefusedClientRow, StoreKind},
    telemetry::{ClientRefusals, ClientSpend, RateHistory},
};

const MAX_LISTED_REFUSED_CLIENTS: usize = 20;
/// Redis counts an instance for up to ten seconds after its last heartbeat, and the count takes time to arrive.
const HEARTBEAT_COUNTED_FOR: Duration = Duration::from_secs(13);
/// An instance that shuts down takes itself out of that count, which this instance learns within this time.
const STOPPED_INSTANCE_COUNTED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct OtherInstances {
    pub reports: Vec<InstanceReport>,
    /// This many instances of any version send a heartbeat, including this one.
    pub heartbeats: u32,
}

pub struct FleetView {
    /// This report was made just now, so its time is the present.
    pub(super) own: InstanceReport,
    pub(super) others: Arc<OtherInstances>,
    pub store_error: Option<StoreError>,
}

impl FleetView {
    pub fn to_response(&self, store: StoreKind) -> FleetResponse {
        let now = self.own.reported_at.unix_seconds();
        let mut instances: Vec<_> = self.listed().map(|report| self.instance_row(report)).collect();
        instances.sort_by(|one, other| (&one.name, &one.id).cmp(&(&other.name, &other.id)));
        let reporting = self.reports().filter(|report| self.may_be_among_heartbeats(report)).count();

        let histories: Vec<_> = self.details().map(|details| &details.activity.rates).collect();
        let RateHistory { first_second, end_second, series } = RateHistory::merge(&histories);
        let in_shadow = self.shadow_refusals().take(ClientRefusals::MAX_REPORTED_IN_SHADOW);
        FleetResponse {
            store,
            store_error: self.store_error.as_ref().map(StoreError::to_string),
            instances,
            unreported_instances: (self.others.heartbeats as usize).saturating_sub(reporting),
            rates: Rates { age: now.saturating_sub(end_second), seconds: end_second - first_second, series },
            most_refused: self.refusals().take(MAX_LISTED_REFUSED_CLIENTS).chain(in_shadow).collect(),
        }
    }

    /// Returns the refused clients, in the order of [`ClientRefusals::merge`].
    pub fn refusals(&self) -> impl Iterator<Item = RefusedClientRow> {
        self.merge_clients(false)
    }

    /// Returns the clients that shadow limits would have refused, in the same order.
    pub fn shadow_refusals(&self) -> impl Iterator<Item = RefusedClientRow> {
        self.merge_clients(true)
    }

    fn merge_clients(&self, is_shadow: bool) -> impl Iterator<Item = RefusedClientRow> {
        let now = self.own.reported_at.unix_seconds();
        let lists = self
            .details()
            .map(|Details { activity, .. }| if is_shadow { &activity.shadow_refusals } else { &activity.refusals });
        ClientRefusals::merge(lists.flatten().cloned()).into_iter().map(move |client| {
            let ClientRefusals { domain, rule, is_in_tree, label, key, last_10s, last_5m, last_second } = client;
            let age = now.saturating_sub(last_second);
            RefusedClientRow { domain, rule, is_shadow, is_in_tree, label, key, last_10s, last_5m, age }
        })
    }

    pub fn spenders(&self) -> impl Iterator<Item = &ClientSpend> {
        self.details().flat_map(|details| &details.activity.spenders)
    }

    /// Returns the other instances' leases. Those of a silent instance are left out, since they may never be returned.
    pub fn leases(&self) -> impl Iterator<Item = &LeaseReport> {
        self.live().flat_map(|report| &report.summary.leases).chain(self.details().flat_map(|details| &details.leases))
    }

    /// Returns whether the figures may lack a running instance only because its details have not arrived.
    pub fn awaits_details(&self) -> bool {
        self.store_error.is_some() || self.live().any(|report| self.figures(report) == InstanceFigures::Awaited)
    }

    fn reports(&self) -> impl Iterator<Item = &InstanceReport> {
        std::iter::once(&self.own).chain(&self.others.reports)
    }

    /// Leaves out an instance that has stopped, or whose name has been taken by one that started after its last report.
    fn listed(&self) -> impl Iterator<Item = &InstanceReport> {
        let is_replaced = |old: &InstanceReport| {
            self.reports().any(|new| {
                new.summary.name == old.summary.name && old.reported_at + new.summary.uptime < new.reported_at
            })
        };
        self.reports().filter(move |report| {
            report.id == self.own.id || (report.summary.phase != Phase::Stopped && !is_replaced(report))
        })
    }

    fn live(&self) -> impl Iterator<Item = &InstanceReport> {
        self.listed().filter(|report| self.age(report) < SILENT_AFTER)
    }

    fn details(&self) -> impl Iterator<Item = &Details> {
        self.live().filter_map(|report| report.details.as_ref().ok())
    }

    fn age(&self, report: &InstanceReport) -> Duration {
        self.own.reported_at.duration_since(report.reported_at)
    }

    fn may_be_among_heartbeats(&self, report: &InstanceReport) -> bool {
        let has_stopped = report.summary.phase == Phase::Stopped;
        self.age(report) < if has_stopped { STOPPED_INSTANCE_COUNTED_FOR } else { HEARTBEAT_COUNTED_FOR }
    }

    fn figures(&self, report: &InstanceReport) -> InstanceFigures {
        match report.details {
            Ok(_) if self.age(report) < SILENT_AFTER => InstanceFigures::Included,
            Err(MissingDetails::OtherSecret) => InstanceFigures::OtherSecret,
            _ => InstanceFigures::Awaited,
        }
    }

    fn instance_row(&self, report: &InstanceReport) -> InstanceRow {
        let (InstanceReport { id, summary, .. }, age) = (report, self.age(report));
        InstanceRow {
            id: id.clone(),
            name: summary.name.clone(),
            is_self: *id == self.own.id,
            version: summary.version.clone(),
            policy_digest: summary.policy_digest.clone(),
            state: match summary.phase {
                _ if age >= SILENT_AFTER => InstanceState::Silent,
                Phase::Ready => InstanceState::Ready,
                Phase::Stopping | Phase::Stopped => InstanceState::Stopping,
            },
            age: age.as_secs(),
            uptime: summary.uptime.as_secs(),
            store_up: summary.store_up && self.store_error.is_none(),
            reload_failed: summary.reload_failed,
            figures: self.figures(report),
        }
    }
}

#[cfg(test)]
mod tests {
    use tidegate_engine::limit::Time;

    use super::{super::report::Summary, *};
    use crate::telemetry::{Activity, VerdictSeries};

    /// Returns the report of an instance that has allowed one request in each second of its life.
    fn report(name: &str, started: u64, reported: u64) -> InstanceReport {
        let counts = (started..reported).map(|_| 1).collect();
        let series = vec![VerdictSeries { domain: "shop".into(), rule: None, verdict: "allow".into(), counts }];
        let rates = RateHistory { first_second: started, end_second: reported, series };
        InstanceReport {
            id: format!("{name}{started}"),
            reported_at: Time(0) + Duration::from_secs(reported),
            summary: Summary {
                name: name.into(),
                uptime: Duration::from_secs(reported - started),
                ..Summary::default()
            },
            details: Ok(Details { activity: Activity { rates, ..Activity::default() }, leases: Vec::new() }),
        }
    }

    fn respond(own: InstanceReport, reports: Vec<InstanceReport>, heartbeats: u32) -> FleetResponse {
        let others = Arc::new(OtherInstances { reports, heartbeats });
        FleetView { own, others, store_error: None }.to_response(StoreKind::Redis)
    }

    #[test]
    fn a_late_instance_holds_the_rates_back_and_a_silent_one_does_not() {
        let fleet = respond(report("a", 95, 100), vec![report("b", 97, 98), report("c", 90, 95)], 3);
        let states: Vec<_> = fleet.instances.iter().map(|instance| (instance.state, instance.age)).collect();
        assert_eq!(states, [(InstanceState::Ready, 0), (InstanceState::Ready, 2), (InstanceState::Silent, 5)]);
        assert_eq!((fleet.rates.age, fleet.rates.seconds), (2, 3));
        assert_eq!(fleet.rates.series[0].counts, [1, 1, 2]);
    }

    #[test]
    fn a_restart_replaces_its_predecessor_but_a_running_namesake_stays() {
        let fleet = respond(report("a", 99, 100), vec![report("a", 10, 98), report("a", 20, 100)], 3);
        let ids: Vec<_> = fleet.instances.iter().map(|instance| instance.id.as_str()).collect();
        assert_eq!((ids, fleet.unreported_instances), (vec!["a20", "a99"], 0));
    }

    #[test]
    fn the_details_of_a_version_without_shadow_refusals_are_read() {
        let client =
            r#"{"domain":"shop","rule":"r","label":"a=1","key":"a=1","last_10s":1,"last_5m":2,"last_second":99}"#;
        let rates = r#"{"first_second":0,"end_second":100,"series":[]}"#;
        let details = format!(r#"{{"activity":{{"rates":{rates},"refusals":[{client}],"spenders":[]}},"leases":[]}}"#);
        let older = InstanceReport { details: Ok(serde_json::from_str(&details).unwrap()), ..report("b", 0, 100) };
        let rows = respond(report("a", 0, 100), vec![older], 2).most_refused;
        assert_eq!(rows.iter().map(|row| (row.last_5m, row.is_shadow)).collect::<Vec<_>>(), [(2, false)]);
    }

    #[test]
    fn a_heartbeat_without_a_recent_report_is_an_unreported_instance() {
        assert_eq!(respond(report("a", 0, 100), vec![report("b", 0, 60)], 2).unreported_instances, 1);
    }
}
