//! Indexes one domain's blocks, so that a request costs one lookup for each blocked attribute and each length of
//! network, however many blocks exist. Adding or removing a block touches no other.

use std::{collections::hash_map::Entry, hash::Hash, net::IpAddr};

use foldhash::HashMap;
use ipnet::IpNet;

use super::BlockCondition;

/// A block matches a request if all of its conditions match. The same block may be added several times.
#[derive(Default)]
pub struct BlockIndex {
    /// Holds the blocks that have no condition but a network, by that network's prefix length.
    networks: HashMap<u8, HashMap<IpNet, usize>>,
    /// Indexes each other block by the attribute name and digest of one of its conditions.
    pub(super) by_attribute: HashMap<String, HashMap<String, Vec<Vec<BlockCondition>>>>,
}

impl BlockIndex {
    pub fn is_empty(&self) -> bool {
        self.networks.is_empty() && self.by_attribute.is_empty()
    }

    pub fn add(&mut self, block: &[BlockCondition]) {
        match indexed_condition(block) {
            Some(BlockCondition::Digest { attribute, digest }) => {
                let by_digest = self.by_attribute.entry(attribute.clone()).or_default();
                by_digest.entry(digest.clone()).or_default().push(block.into());
            }
            Some(BlockCondition::Network(network)) => {
                *self.networks.entry(network.prefix_len()).or_default().entry(network.trunc()).or_default() += 1;
            }
            None => {}
        }
    }

    pub fn remove(&mut self, block: &[BlockCondition]) {
        match indexed_condition(block) {
            Some(BlockCondition::Digest { attribute, digest }) => {
                shrink(&mut self.by_attribute, attribute.clone(), digest.clone(), |blocks| {
                    blocks.iter().position(|other| other == block).map(|index| blocks.swap_remove(index));
                    blocks.is_empty()
                });
            }
            Some(BlockCondition::Network(network)) => {
                shrink(&mut self.networks, network.prefix_len(), network.trunc(), |copies| {
                    *copies -= 1;
                    *copies == 0
                });
            }
            None => {}
        }
    }

    pub(super) fn has_networks(&self) -> bool {
        !self.networks.is_empty()
    }

    pub(super) fn has_network_with(&self, address: IpAddr) -> bool {
        self.networks.iter().any(|(&prefix_length, networks)| {
            IpNet::new(address, prefix_length).is_ok_and(|network| networks.contains_key(&network.trunc()))
        })
    }
}

fn indexed_condition(block: &[BlockCondition]) -> Option<&BlockCondition> {
    block.iter().max_by_key(|condition| matches!(condition, BlockCondition::Digest { .. }))
}

/// Calls `take_one` on a value in a map of maps. If it returns true, the value goes, as does an inner map left empty.
fn shrink<A: Eq + Hash, B: Eq + Hash, V>(
    maps: &mut HashMap<A, HashMap<B, V>>,
    outer_key: A,
    inner_key: B,
    take_one: impl FnOnce(&mut V) -> bool,
) {
    if let Entry::Occupied(mut inner) = maps.entry(outer_key)
        && let Entry::Occupied(mut value) = inner.get_mut().entry(inner_key)
        && take_one(value.get_mut())
    {
        value.remove();
        if inner.get().is_empty() {
            inner.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_a_block_leaves_its_copies_and_the_networks_around_it() {
        let network = |text: &str| vec![BlockCondition::Network(text.parse().unwrap())];
        let user = vec![BlockCondition::Digest { attribute: "user".into(), digest: "ab".into() }];
        let user_in_network = [user.clone(), network("10.0.0.0/8")].concat();
        let mut index = BlockIndex::default();
        let blocks = [network("10.1.0.0/16"), network("10.1.0.0/16"), network("10.0.0.0/8"), network("2001::/16")];
        blocks.iter().chain([&user, &user_in_network]).for_each(|block| index.add(block));

        let blocked = |index: &BlockIndex| {
            ["10.1.2.3", "10.2.0.0", "2001:db8::1", "11.0.0.0"].map(|ip| index.has_network_with(ip.parse().unwrap()))
        };
        let expected = [[true, true, true, false], [true, true, true, false], [false, false, true, false], [false; 4]];
        for (block, expected) in blocks.iter().zip(expected) {
            index.remove(block);
            assert_eq!(blocked(&index), expected);
        }
        index.remove(&user);
        assert_eq!(index.by_attribute["user"]["ab"], std::slice::from_ref(&user_in_network));
        index.remove(&user_in_network);
        assert!(index.is_empty());
    }
}
