//! Prints the instances that share a store, for `tidegate instances`.

use super::table::{format_seconds, format_table, replace_control_characters};
use crate::admin::api::{FleetResponse, InstanceFigures, InstanceRow, InstanceState};

pub fn format_instances(fleet: &FleetResponse) -> String {
    let rows = fleet.instances.iter().map(|instance| {
        let InstanceRow { name, version, policy_digest, uptime, .. } = instance;
        [name.clone(), version.clone(), policy_digest.clone(), format_seconds(Some(*uptime)), format_health(instance)]
    });
    let mut lines = vec![format_table(["INSTANCE", "VERSION", "POLICY", "UP FOR", "HEALTH"], rows)];
    if let count @ 1.. = fleet.unreported_instances {
        lines.push(format!("Instances that send no report, as version 0.1.0 does: {count}"));
    }
    if let Some(error) = &fleet.store_error {
        lines.push(replace_control_characters(&format!("Other instances are unknown, because {error}")));
    }
    lines.join("\n")
}

fn format_health(instance: &InstanceRow) -> String {
    let state = match instance.state {
        InstanceState::Ready => "ready",
        InstanceState::Stopping => "stopping",
        InstanceState::Silent => return format!("silent for {}", format_seconds(Some(instance.age))),
    };
    let problems = [
        (!instance.store_up).then_some("Redis is down"),
        instance.reload_failed.then_some("the last reload failed"),
        (instance.figures == InstanceFigures::OtherSecret).then_some("has another secret"),
    ];
    std::iter::once(state).chain(problems.into_iter().flatten()).collect::<Vec<_>>().join(", ")
}
