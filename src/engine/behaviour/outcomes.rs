//! Tickets, `refund_on` and `reset_on`.

use std::time::{Duration, Instant};

use super::Rig;
use crate::engine::Usage;

impl Rig {
    pub async fn report(&self, ticket: Option<&String>, status: u16) -> bool {
        self.engine.settle(ticket.unwrap().as_bytes(), status, &Usage::default()).await.unwrap()
    }

    /// Makes a request that passes, and reports its outcome.
    pub async fn complete(&self, attributes: &str, status: u16) {
        assert!(self.report(self.ask(attributes).await.ticket.as_ref(), status).await);
    }
}

on_every_store! {
    async fn a_ticket_refunds_once_and_only_on_its_statuses(rig) {
        for kind in ["fixed: 3/day", "sliding: 3/day", "rate: 1/day, burst: 2"] {
            rig.limit(&format!("{{ {kind}, refund_on: [4xx, 503] }}, {{ fixed: 99/week }}"));
            rig.complete("user=a", 200).await;
            rig.complete("user=a", 499).await;
            let ticket = rig.ask("user=a").await.ticket;
            assert_eq!(rig.ask("user=a").await.ticket, None);
            assert_eq!([rig.report(ticket.as_ref(), 404).await, rig.report(ticket.as_ref(), 404).await], [true, false]);
            assert_eq!(rig.passes("user=a", 3).await, 1, "{kind}");
        }
        assert!(!rig.report(Some(&"0".repeat(34)), 404).await && !rig.report(Some(&"é".repeat(17)), 404).await);
    }

    async fn a_late_refund_takes_nothing_from_later_charges(rig) {
        for kind in ["fixed: 1/minute", "sliding: 1/minute", "rate: 1/minute"] {
            rig.limit(&format!("{{ {kind}, refund_on: 5xx }}"));
            let ticket = rig.ask("user=a").await.ticket;
            rig.advance(60.0);
            assert_eq!(rig.ask("user=a").await, "allow");
            assert!(rig.report(ticket.as_ref(), 500).await);
            assert_eq!(rig.ask("user=a").await, "reject r 60", "{kind}");
        }
    }

    async fn only_what_was_counted_is_refunded(rig) {
        rig.limit("{ fixed: 1/day, action: tag, refund_on: 5xx }, { distinct: 1/day, of: plan, refund_on: 5xx }");
        rig.complete("user=a plan=x", 500).await;
        rig.complete("user=a plan=y", 200).await;
        rig.complete("user=a plan=y", 500).await;
        assert_eq!(rig.ask("user=a plan=y").await, "allow #r");
        assert_eq!(rig.ask("user=a plan=z").await, "reject r 86400 #r");
    }

    async fn a_distinct_value_leaves_when_all_of_its_parallel_uses_are_refunded(rig) {
        rig.limit("{ distinct: 1/day, of: plan, refund_on: 2xx }");
        let first = rig.ask("user=a plan=x").await.ticket;
        rig.advance(1.0);
        let second = rig.ask("user=a plan=x").await.ticket;
        rig.report(first.as_ref(), 200).await;
        assert_eq!(rig.ask("user=a plan=y").await, "reject r 86400");
        rig.report(second.as_ref(), 200).await;
        assert_eq!(rig.ask("user=a plan=y").await, "allow");
    }

    async fn a_success_clears_the_count_but_lifts_no_ban(rig) {
        rig.limit("{ sliding: 3/15m, action: ban, for: 30m, reset_on: 2xx }");
        for status in [401, 401, 204, 401, 401] {
            rig.complete("user=a", status).await;
        }
        let ticket = rig.ask("user=a").await.ticket;
        assert_eq!(rig.ask("user=a").await, "ban r 1800");
        assert!(rig.report(ticket.as_ref(), 200).await);
        assert_eq!(rig.ask("user=a").await, "ban r 1800");
    }

    async fn a_ticket_outlives_a_reload(rig) {
        rig.limit("{ fixed: 1/day, refund_on: 5xx }");
        let ticket = rig.ask("user=a").await.ticket;
        rig.limit("{ fixed: 9/week }, { fixed: 2/day, refund_on: 5xx }");
        assert!(rig.report(ticket.as_ref(), 500).await);
        assert_eq!(rig.passes("user=a", 5).await, 2);
    }

    async fn outcomes_that_reach_no_instance_are_reported(rig) {
        let limit = "{ fixed: 9/day, refund_on: 5xx }";
        let start = Instant::now();
        let issue_and_wait = async |rig: &Rig| {
            let ticket = rig.ask("user=a").await.ticket;
            for seconds in [0, 9, 10] {
                rig.engine.tend(start + Duration::from_secs(seconds)).await;
            }
            ticket
        };
        rig.limit(limit);
        let ticket = issue_and_wait(rig).await;
        assert_eq!(rig.outside.events(), ["outcomes arrive: false"]);
        rig.report(ticket.as_ref(), 200).await;
        rig.engine.tend(start).await;
        // Loaded anew, the domain knows only what the store does, as on another instance.
        rig.limit(limit);
        issue_and_wait(rig).await;
        assert_eq!(rig.outside.events(), ["outcomes arrive: true"; 2]);
    }
}
