//! Parses and classifies IP addresses, and holds sets of networks.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use ipnet::{IpNet, Ipv4Net, Ipv4Subnets, Ipv6Subnets};

/// With this many ranges, a set's index takes no more memory than the ranges do.
const MIN_INDEXED_RANGES: usize = 1 << 16;

/// Parses an IP address with or without quotes, brackets, zone and port. An IPv4-mapped address becomes its IPv4
/// address, and the peer of a Unix socket becomes 127.0.0.1.
pub fn parse_ip_address(raw: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(raw.trim_ascii()).ok()?;
    if let Ok(plain) = text.parse::<Ipv4Addr>() {
        return Some(plain.into());
    }
    let text = text.trim_matches('"');
    if text.starts_with("unix:") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    let host = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?.0,
        None => text.split_once(':').filter(|(_, port)| !port.contains(':')).map_or(text, |(host, _)| host),
    };
    let host = host.split('%').next()?;
    // Some proxies put a port after an IPv6 address with no brackets.
    let address: IpAddr = host.parse().ok().or_else(|| strip_port(host)?.parse().ok())?;
    Some(address.to_canonical())
}

/// Returns the part of a header's value to pass to [`parse_ip_address`]. `CloudFront-Viewer-Address` has a port and no
/// brackets, so a short port would be mistaken for the last group of an IPv6 address.
pub fn address_part_of_header<'v>(name: &str, value: &'v [u8]) -> &'v [u8] {
    let host = || {
        strip_port(str::from_utf8(value).ok()?.trim())
            .map(str::as_bytes)
            .filter(|host| parse_ip_address(host).is_some())
    };
    if name == "cloudfront-viewer-address" { host().unwrap_or(value) } else { value }
}

fn strip_port(text: &str) -> Option<&str> {
    text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map(|(host, _)| host)
}

/// Returns the IPv4 address that is embedded in a transitional IPv6 address, such as NAT64 or 6to4. Replies to these
/// forms go to that IPv4 client, so nobody can pose as another client. ISATAP is left out, because its IPv4 address is
/// in the half that a host chooses freely.
pub fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let join = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low));
    let public = |v4: Ipv4Addr| (!is_private_or_local_ip(v4.into())).then_some(v4);
    let v4 = match address.segments() {
        // This arm matches NAT64, and the IPv4-compatible and IPv4-translated forms.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0, 0, 0, 0, 0 | 0xffff, 0, high, low] => join(high, low),
        // This is local-use NAT64. Zeros in the last three bytes suggest a prefix under 96 bits, which puts the IPv4
        // address elsewhere, so such an address is not matched.
        [0x64, 0xff9b, 1, _, 0..=0xff, _, high, low] if (high & 0xff, low) != (0, 0) => join(high, low),
        // 6to4 and Teredo are tunnels over the internet, so only a public IPv4 address is valid in them.
        [0x2002, high, low, ..] => public(join(high, low))?,
        [0x2001, 0, .., high, low] => public(join(!high, !low))?,
        _ => return None,
    };
    matches!(v4.octets(), [1..224, ..]).then_some(v4)
}

/// Clears a network's host bits, and converts an IPv4-mapped network to IPv4.
pub fn canonical_network(network: IpNet) -> IpNet {
    if let IpNet::V6(v6) = network
        && let Some(v4) = v6.addr().to_ipv4_mapped()
        && let Some(prefix) = v6.prefix_len().checked_sub(96)
        && let Ok(mapped) = Ipv4Net::new(v4, prefix)
    {
        return mapped.trunc().into();
    }
    network.trunc()
}

/// Returns whether the address is private, loopback or link-local, so that no client on the internet has it.
pub fn is_private_or_local_ip(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let carrier_grade = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || carrier_grade
        }
        IpAddr::V6(v6) => v6 == Ipv6Addr::LOCALHOST || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

/// Holds any number of IP networks, and looks an address up in logarithmic time.
#[derive(Debug, Default)]
pub struct IpAddressSet {
    /// The families are kept apart, so that an IPv4 range takes eight bytes and a search touches little memory.
    v4: SortedRanges<u32>,
    v6: SortedRanges<u128>,
    /// In a large set, entry `n` counts the IPv4 ranges that end before the `n`th /16, which spares most of the search.
    v4_ranges_before_block: Box<[usize]>,
}

impl IpAddressSet {
    pub fn is_empty(&self) -> bool {
        self.v4.0.is_empty() && self.v6.0.is_empty()
    }

    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        let v4 = self.v4.0.iter().flat_map(|&(first, last)| Ipv4Subnets::new(first.into(), last.into(), 0));
        let v6 = self.v6.0.iter().flat_map(|&(first, last)| Ipv6Subnets::new(first.into(), last.into(), 0));
        v4.map(IpNet::from).chain(v6.map(IpNet::from))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => {
                let block = (address.to_bits() >> 16) as usize;
                let candidates = match self.v4_ranges_before_block.get(block..block + 2) {
                    Some(&[first, last]) => first..last,
                    _ => 0..self.v4.0.len(),
                };
                self.v4.contains(address.into(), candidates)
            }
            IpAddr::V6(address) => self.v6.contains(address.into(), 0..self.v6.0.len()),
        }
    }
}

impl FromIterator<IpNet> for IpAddressSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for network in networks {
            match network {
                IpNet::V4(network) => v4.push((network.network().into(), network.broadcast().into())),
                IpNet::V6(network) => v6.push((network.network().into(), network.broadcast().into())),
            }
        }
        let v4 = SortedRanges::<u32>::new(v4);
        let blocks = if v4.0.len() < MIN_INDEXED_RANGES { 0 } else { (1 << 16) + 1 };
        let index = (0..blocks).map(|block: u32| v4.0.partition_point(|&(_, last)| last >> 16 < block)).collect();
        Self { v4, v6: SortedRanges::new(v6), v4_ranges_before_block: index }
    }
}

/// Each range is a first and a last address. The ranges do not overlap.
#[derive(Debug, Default)]
struct SortedRanges<T>(Box<[(T, T)]>);

impl<T: Copy + Ord> SortedRanges<T> {
    fn new(mut ranges: Vec<(T, T)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
        Self(ranges.into())
    }

    /// The first range that ends at or after the address must be in `candidates`, or just after them.
    fn contains(&self, address: T, candidates: Range<usize>) -> bool {
        let candidate = candidates.start + self.0[candidates].partition_point(|&(_, last)| last < address);
        self.0.get(candidate).is_some_and(|&(first, _)| first <= address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_parses_to_the_same_address() {
        for spelling in ["192.0.2.1", " 192.0.2.1:443", "::ffff:192.0.2.1", "[::FFFF:c000:201]:80", "\"192.0.2.1\""] {
            assert_eq!(parse_ip_address(spelling.as_bytes()), "192.0.2.1".parse().ok(), "{spelling}");
        }
        for spelling in ["fe80::1", "[fe80::1]", "[FE80:0::1]:443", "fe80::1%eth0", "\"[fe80::1]:_port\""] {
            assert_eq!(parse_ip_address(spelling.as_bytes()), "fe80::1".parse().ok(), "{spelling}");
        }
        for junk in ["", "unknown", "192.0.2", "192.0.2.01", "[::1", "\u{e9}"] {
            assert_eq!(parse_ip_address(junk.as_bytes()), None, "{junk}");
        }
    }

    #[test]
    fn transitional_ipv6_addresses_embed_an_ipv4_address() {
        let embedded = |text: &str| embedded_ipv4(text.parse().unwrap());
        for form in [
            "64:ff9b::203.0.113.1",
            "64:ff9b:1:fffe::203.0.113.1",
            "2002:cb00:7101:beef::7",
            "2001:0:4136:e378:8000:63bf:34ff:8efe",
            "::203.0.113.1",
            "::ffff:0:203.0.113.1",
        ] {
            assert_eq!(embedded(form), Some(Ipv4Addr::new(203, 0, 113, 1)), "{form}");
        }
        for other in [
            "::",
            "::1",
            "2001:db8::203.0.113.1",
            "2001:db8::5efe:203.0.113.1",
            "64:ff9b:1:0:cb:71:100:0",
            "2002:a00:1::1",
            "2002:7f00:1::1",
            "2001:0:4136:e378::",
        ] {
            assert_eq!(embedded(other), None, "{other}");
        }
    }

    #[test]
    fn a_set_holds_nested_and_mapped_networks() {
        let networks = ["10.1.0.0/16", "10.0.0.0/8", "10.0.0.0/24", "::ffff:192.0.2.9/120", "2001:db8::/32"];
        let set: IpAddressSet = networks.iter().map(|text| canonical_network(text.parse().unwrap())).collect();
        for inside in ["10.0.0.0", "10.2.0.0", "10.255.255.255", "192.0.2.1", "2001:db8::1"] {
            assert!(set.contains(inside.parse().unwrap()), "{inside}");
        }
        for outside in ["9.255.255.255", "11.0.0.0", "192.0.3.0", "::1", "2001:db9::"] {
            assert!(!set.contains(outside.parse().unwrap()), "{outside}");
        }
    }

    #[test]
    fn the_index_of_a_large_set_changes_no_answer() {
        let mut random = fastrand::Rng::with_seed(1);
        let lengths = std::iter::repeat_n(28, 2 * MIN_INDEXED_RANGES).chain([8, 12, 15, 16, 17]);
        let mut networks: Vec<_> =
            lengths.map(|length| Ipv4Net::new(random.u32(..).into(), length).unwrap().trunc()).collect();
        networks.extend(["0.0.0.0/32", "255.255.255.255/32"].map(|text| text.parse::<Ipv4Net>().unwrap()));
        let indexed: IpAddressSet = networks.iter().copied().map(IpNet::from).collect();
        assert!(!indexed.v4_ranges_before_block.is_empty());
        for (first, last) in networks.iter().map(|network| (network.network().to_bits(), network.broadcast().to_bits()))
        {
            let contains = |bits: u32| indexed.contains(Ipv4Addr::from(bits).into());
            assert!(contains(first) && contains(first.midpoint(last)) && contains(last));
            for outside in [first.wrapping_sub(1), last.wrapping_add(1)] {
                assert_eq!(contains(outside), indexed.v4.contains(outside, 0..indexed.v4.0.len()));
            }
        }
    }
}
