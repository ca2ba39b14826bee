//! Operators' blocks, and the bans that limits have set.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Admin, AdminError,
    counters::seconds_of,
    orders::{Order, Target},
    subject::{self, Named, Subject},
};
use crate::{
    limit::{Mark, Time, seconds_up},
    policy,
    request::{AttributeId, Attributes, Datum},
    store::{Cursor, Key},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Block {
    domain: String,
    attributes: Named,
    /// With none, until it is lifted.
    #[serde(rename = "for")]
    duration: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lift {
    id: String,
}

impl Admin {
    pub(super) async fn block(&self, Block { domain, attributes, duration }: Block) -> Result<Value, AdminError> {
        let duration = duration
            .filter(|text| !text.eq_ignore_ascii_case("forever"))
            .as_deref()
            .map(policy::parse_duration)
            .transpose()?;
        let (target, shown) = self.target(&domain, &attributes)?;
        let ends_in = duration.map(seconds_up);
        let order = |now: Time| {
            let until = duration.map(|duration| (now + duration).0);
            Order { domain: domain.clone(), target, shown: shown.clone(), given: now.0, until, ceiling: None }
        };
        self.orders.give(order).await?;
        tracing::warn!(domain, key = shown, seconds = ends_in, "an operator has blocked a client");
        Ok(json!({ "domain": domain, "key": shown, "ends_in": ends_in }))
    }

    pub(super) async fn unblock(&self, Subject { domain, attributes }: &Subject) -> Result<Value, AdminError> {
        let (target, shown) = self.target(domain, attributes)?;
        if !self.orders.withdraw(|_, order| order.domain == *domain && order.target == target).await? {
            return Err(AdminError::NotFound(format!(
                "no operator has blocked exactly {shown}; `bans` lists the blocks, and `reset` lifts a ban"
            )));
        }
        tracing::warn!(domain, key = shown, "an operator has unblocked a client");
        Ok(json!({ "domain": domain, "key": shown }))
    }

    /// Ends a ban or a block by its id in the list.
    pub(super) async fn lift(&self, Lift { id }: &Lift) -> Result<Value, AdminError> {
        let was_there = match Key::from_id(id).filter(Key::is_ban) {
            Some(mark) => self.remove_ban(&mark).await?,
            None => self.orders.withdraw(|known, _| known == id).await?,
        };
        if !was_there {
            return Err(AdminError::NotFound("no ban or block has this id".into()));
        }
        tracing::warn!(id, "an operator has lifted a ban");
        Ok(json!({ "id": id }))
    }

    /// Its strikes go with it.
    pub(super) async fn remove_ban(&self, mark: &Key) -> Result<bool, AdminError> {
        let mut was_there = false;
        for store in &self.stores {
            was_there |= store.remove_mark(mark).await?;
        }
        Ok(was_there)
    }

    /// One page. The first has the blocks too.
    pub(super) async fn bans(&self, domain: Option<&str>, cursor: Option<&str>) -> Result<Value, AdminError> {
        domain.map(|name| self.domain(name)).transpose()?;
        let is_wanted = |name: &str| domain.is_none_or(|wanted| wanted == name);
        let found = read_cursor(cursor.unwrap_or("0.0.0"))
            .and_then(|(index, from)| Some((index, self.stores.get(index)?, from)));
        let (index, store, from) =
            found.ok_or_else(|| AdminError::BadRequest("this cursor is not from a page of bans".into()))?;
        let (page, now) = (store.find_bans(from).await?, store.time().await?);

        let orders = if cursor.is_none() { self.orders.in_force().await } else { Vec::new() };
        let blocks = orders.into_iter().filter(|(_, order, _)| order.ceiling.is_none() && is_wanted(&order.domain));
        let blocks = blocks.map(|(id, order, lasts)| {
            json!({ "id": id, "kind": "block", "domain": order.domain, "rule": null, "key": order.shown, "ends_in": seconds_of(lasts) })
        });
        let bans = page.marks.iter().filter_map(|(key, state)| {
            let (lasts, (rule, values)) = (Mark::open(state, now).ok()?.remaining()?, key.rule_and_values());
            let domain = String::from_utf8(key.domain()).ok().filter(|name| is_wanted(name))?;
            let kind = if key.stem().ends_with(".shadow") { "shadow" } else { "ban" };
            Some(json!({ "id": key.id(), "kind": kind, "domain": domain, "rule": rule, "key": values, "ends_in": seconds_of(lasts) }))
        });
        let next =
            page.next.map(|next| (index, next)).or((index + 1 < self.stores.len()).then_some((index + 1, (0, 0))));
        let next = next.map(|(index, (node, cursor))| format!("{index}.{node}.{cursor}"));
        Ok(json!({ "bans": blocks.chain(bans).collect::<Value>(), "next": next }))
    }

    /// With how it is shown.
    fn target(&self, domain: &str, named: &Named) -> Result<(Target, String), AdminError> {
        subject::require_some(named)?;
        let (domain, request) = (self.domain(domain)?, subject::request_with(named));
        let schema = &domain.policy.schema;
        let (attributes, mut network, mut digests, mut shown) =
            (Attributes::new(schema, &request), None, Vec::new(), Vec::new());
        for (name, text) in named {
            if subject::declared(name, schema)? == AttributeId::IP && text.contains('/') {
                network = Some(policy::parse_network(text)?);
                continue;
            }
            let id = subject::readable(name, schema, &attributes)?;
            for value in attributes.get(id).unwrap_or_default() {
                match &value.datum {
                    Datum::Address(address) => network = Some((*address).into()),
                    Datum::Text(text) => {
                        digests.push((schema[id].name.clone(), self.engine.digester.digest(text).as_ref().to_owned()));
                        shown.push(attributes.describe([(id, value)]));
                    }
                }
            }
        }
        digests.sort_unstable();
        shown.extend(network.map(|network| match network.prefix_len() {
            all if all == network.max_prefix_len() => format!("ip={}", network.addr()),
            _ => format!("ip={network}"),
        }));
        Ok((Target::Client { network: network.map(|network| network.to_string()), digests }, shown.join(",")))
    }
}

/// A store's index, and the place in it.
fn read_cursor(text: &str) -> Option<(usize, Cursor)> {
    let mut numbers = text.split('.');
    Some((numbers.next()?.parse().ok()?, (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?)))
}
