//! Adds, removes and describes the blocks that operators set.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use tidegate_engine::{
    engine::{BlockCondition, ClientName, GivenValue},
    limit::{Time, ceil_seconds},
    policy,
    request::{AttributeId, AttributeKind, KeyedHasher, NormalizedValue, RequestAttributes},
    store::{KeyBuilder, escape_name_for_key},
};

use super::{
    AdminError, AdminService,
    api::{
        AttributeValues, BlockClientRequest, BlockClientResponse, ChangeKind, ClientRecord, RecordEffect, RecordKind,
        UnblockClientRequest, UnblockClientResponse,
    },
    client_selector,
    history::OperatorChange,
    inspect::wait_seconds_if_finite,
    overrides::{BlockOrBudgetOverride, OverriddenClientOrBudget, with_duration},
    search::client_reading::ClientReading,
};

/// Identifies the client that a block applies to.
struct BlockedClient {
    override_target: OverriddenClientOrBudget,
    display_label: String,
    /// This is true if the operator named one IPv6 address, which was widened to the client's whole network.
    is_widened_to_network: bool,
}

impl AdminService {
    pub(super) async fn block_client(
        &self,
        BlockClientRequest { domain, attributes, duration, reason }: BlockClientRequest,
    ) -> Result<BlockClientResponse, AdminError> {
        let duration = duration
            .filter(|text| !text.eq_ignore_ascii_case("forever"))
            .as_deref()
            .map(policy::parse_duration)
            .transpose()?;
        let BlockedClient { override_target: target, display_label: label, is_widened_to_network } =
            self.resolve_block_target(&domain, &attributes, &self.engine.hasher)?;
        let (ends_in, secret_id) = (duration.map(ceil_seconds), Some(self.engine.hasher.secret_id()));
        let build_override = |now: Time| {
            let ends_at_micros = duration.map(|duration| (now + duration).0);
            BlockOrBudgetOverride {
                domain: domain.clone(),
                target,
                label: label.clone(),
                created_at_micros: now.0,
                ends_at_micros,
                ceiling: None,
                secret_id,
            }
        };
        let (block, before) = self.override_sync.set(build_override).await?;
        tracing::warn!(domain, key = label, seconds = ends_in, "an operator has blocked a client");
        self.record_change(OperatorChange {
            client: Some(self.name_block(&block)),
            before: before.map(|before| self.describe_block(&before)),
            after: Some(with_duration("blocked", ends_in)),
            ..OperatorChange::new(ChangeKind::Block, &domain, reason.as_ref())
        })
        .await?;
        Ok(BlockClientResponse { domain, key: label, ends_in, is_widened_to_network })
    }

    /// Removes a client's block, including blocks on equivalent forms of a phone number. For an IPv6 address with no
    /// prefix length, the first match is removed: the block that `block` would create, then a block on the address's
    /// network, then a block on the single address.
    pub(super) async fn unblock_client(
        &self,
        UnblockClientRequest { domain, attributes, reason }: &UnblockClientRequest,
    ) -> Result<UnblockClientResponse, AdminError> {
        let (hasher, loaded) = (&self.engine.hasher, self.find_domain(domain)?);
        let schema = &loaded.policy.schema;
        for prefix_length in [None, Some(schema.client_ip.ipv6_prefix_len), Some(128)] {
            let mut values = attributes.clone();
            if let Some((ip, prefix_length)) =
                values.get_mut("ip").filter(|ip| ip.parse::<Ipv6Addr>().is_ok()).zip(prefix_length)
            {
                *ip = format!("{ip}/{prefix_length}");
            }
            let label = self.resolve_block_target(domain, &values, hasher)?.display_label;
            let mut targets = Vec::new();
            for values in client_selector::with_equivalent_phone_numbers(&values, schema) {
                for hasher in std::iter::once(hasher).chain(hasher.previous_secret_hasher()) {
                    targets.push(self.resolve_block_target(domain, &values, hasher)?.override_target);
                }
            }
            let removed =
                self.override_sync.remove(|_, entry| entry.domain == *domain && targets.contains(&entry.target));
            if let Some(block) = removed.await? {
                tracing::warn!(domain, key = label, "an operator has unblocked a client");
                self.record_change(OperatorChange {
                    reason: reason.clone(),
                    ..self.removal_of(&block, ChangeKind::Unblock)
                })
                .await?;
                return Ok(UnblockClientResponse { domain: domain.clone(), key: label });
            }
        }
        let label = self.resolve_block_target(domain, attributes, hasher)?.display_label;
        Err(AdminError::NotFound(format!(
            "no operator has blocked exactly {label}; `bans` lists the blocks, and `inspect` finds a client's bans"
        )))
    }

    /// Describes the removal of a block for the history.
    pub(super) fn removal_of(&self, block: &BlockOrBudgetOverride, kind: ChangeKind) -> OperatorChange {
        let (client, before) = (Some(self.name_block(block)), Some(self.describe_block(block)));
        OperatorChange { client, before, ..OperatorChange::new(kind, &block.domain, None) }
    }

    fn describe_block(&self, block: &BlockOrBudgetOverride) -> String {
        with_duration("blocked", wait_seconds_if_finite(self.override_sync.time_left(block)))
    }

    /// Returns the operators' blocks that concern the client, and the policy's own if it matches.
    pub(super) fn block_records(&self, reading: &ClientReading) -> Vec<ClientRecord> {
        let (policy, client) = (reading.policy(), &reading.client);
        let record = |id, ClientName { label, key }, ends_in, is_shared| ClientRecord {
            id,
            kind: RecordKind::Block,
            domain: policy.domain.clone(),
            rule: None,
            limit: None,
            label,
            key,
            used: None,
            leased: None,
            capacity: None,
            counts_requests_in_flight: false,
            ends_in,
            effect: Some(RecordEffect::Block),
            depends_on: Vec::new(),
            is_shared,
        };
        let overrides = self.override_sync.active_overrides().into_iter();
        let blocks = overrides.filter(|(_, entry, _)| entry.domain == policy.domain).filter_map(|(id, entry, left)| {
            let conditions = entry.block_conditions().filter(|block| client.is_in_block(&policy.schema, block))?;
            let is_shared = conditions.iter().all(|condition| condition.is_shared(&policy.schema));
            Some(record(Some(id), self.name_block(&entry), wait_seconds_if_finite(left), is_shared))
        });
        blocks.chain(reading.is_blocked_by_policy.then(|| record(None, client.name(), None, false))).collect()
    }

    /// Names a block's client as a ban's is named. A block keeps a digest of every value, and a label with those in
    /// clear that are not private.
    pub(super) fn name_block(&self, entry: &BlockOrBudgetOverride) -> ClientName {
        let hashers = || std::iter::once(&self.engine.hasher).chain(self.engine.hasher.previous_secret_hasher());
        let name = |condition| match condition {
            BlockCondition::Network(network) => (describe_network(network), describe_network(network)),
            BlockCondition::Digest { attribute, digest } => {
                let prefix = format!("{attribute}=");
                let shown = entry.label.split(',').find_map(|pair| pair.strip_prefix(&prefix)).unwrap_or_default();
                if hashers().any(|hasher| hasher.digest(shown.as_bytes()).as_ref() == digest) {
                    let mut key = KeyBuilder::new("::");
                    key.push_value(&attribute, shown.as_bytes());
                    return (prefix + shown, key.finish().attribute_values().into());
                }
                let ClientName { label, key } =
                    ClientName::from_key(&format!("{}=#{digest}", escape_name_for_key(&attribute)));
                let mask = if shown.starts_with('#') { "" } else { shown };
                (label.replacen("=#", &format!("={mask}#"), 1), key)
            }
        };
        let (labels, keys): (Vec<_>, Vec<_>) = entry.block_conditions().into_iter().flatten().map(name).unzip();
        ClientName { label: labels.join(","), key: keys.join(",") }
    }

    fn resolve_block_target(
        &self,
        domain: &str,
        values: &AttributeValues,
        hasher: &KeyedHasher,
    ) -> Result<BlockedClient, AdminError> {
        client_selector::require_at_least_one_attribute(values)?;
        let (domain, request) = (self.find_domain(domain)?, client_selector::request_from_attributes(values));
        let schema = &domain.policy.schema;
        let (attributes, mut network, mut digests, mut label) =
            (RequestAttributes::new(schema, &request), None, Vec::new(), Vec::new());
        let mut is_widened_to_network = false;
        for (name, text) in values {
            let id = client_selector::require_declared_attribute(name, schema)?;
            if id == AttributeId::IP && text.contains('/') {
                network = Some(policy::parse_network(text)?);
                continue;
            }
            match GivenValue::parse(schema[id].kind, text) {
                // A key has the digest of a value's preferred spelling, and a block on that covers every spelling.
                GivenValue::Digest(digest) if schema[id].kind.is_private() => {
                    digests.push((schema[id].name.clone(), digest.to_owned()));
                    label.push(format!("{}=#{digest}", schema[id].name));
                    continue;
                }
                GivenValue::DigestStart(_) => {
                    return Err(AdminError::BadRequest(format!(
                        "the value of `{name}` is a label; give the value itself, or the whole digest from its key"
                    )));
                }
                _ => {}
            }
            client_selector::require_valid_attribute(name, schema, &attributes)?;
            // If backends could parse a URL path in several ways, the block uses only the first, the resolved path.
            if let Ok([value, ..]) = attributes.get(id) {
                let (kind, normalized) = (schema[id].kind, &value.normalized);
                match *AttributeKind::Address.substitute_in_counter_keys(normalized).as_ref().unwrap_or(normalized) {
                    // A client can use any address in its IPv6 network, so blocks cover the network, as counters and
                    // bans do.
                    NormalizedValue::Address(address @ IpAddr::V6(_)) => {
                        let client_network =
                            IpNet::new(address, schema.client_ip.ipv6_prefix_len).unwrap_or(address.into()).trunc();
                        (network, is_widened_to_network) = (Some(client_network), client_network != address.into());
                    }
                    NormalizedValue::Address(address) => network = Some(address.into()),
                    NormalizedValue::Text(ref text) => {
                        digests.push((schema[id].name.clone(), hasher.digest(text).as_ref().to_owned()));
                        label.push(format!("{}={}", schema[id].name, kind.mask(normalized)));
                    }
                }
            }
        }
        digests.sort_unstable();
        label.extend(network.map(describe_network));
        let target = OverriddenClientOrBudget::Client { network: network.map(|network| network.to_string()), digests };
        Ok(BlockedClient { override_target: target, display_label: label.join(","), is_widened_to_network })
    }
}

fn describe_network(network: IpNet) -> String {
    match network {
        IpNet::V4(network) if network.prefix_len() == 32 => format!("ip={}", network.addr()),
        _ => format!("ip={network}"),
    }
}
