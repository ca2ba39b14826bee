//! Reads IP addresses and networks, either singly or from a published list that was pasted into the policy.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net, Ipv4Subnets, Ipv6Subnets};

use super::{Diagnostics, node::YamlNode};
use crate::{policy::Diagnostic, request::canonical_network};

pub const NETWORK_PER_LINE_HELP: &str =
    "put each network on its own line after `- `, or paste the list, indented, below a `|`";
const NETWORK_SYNTAX_HELP: &str = "write it like `192.0.2.10` or `10.0.0.0/8`";

/// Reads exactly one IP address or network.
pub fn read_single_network(node: &YamlNode) -> Result<IpNet, Diagnostic> {
    let text = node.trimmed_text("an address or network")?;
    parse_network(text).ok_or_else(|| invalid_network_error(node, text))
}

/// Reads the networks in one scalar, separated by spaces, commas or newlines. `;`, `#` and `//` start a comment.
pub fn read_network_list(node: &YamlNode) -> Result<Vec<IpNet>, Diagnostic> {
    if node.is_map() {
        let help = "keep only the network, and quote one that ends in `:`";
        return Err(node.error("expected an address or network, found a map", help));
    }
    let mut networks = Vec::new();
    for line in node.trimmed_text("an address or network")?.lines() {
        let (_, comment) = split_line(line);
        // YAML folds lines without a leading `-` into one, so a comment on one line would hide all later addresses.
        let mut commented = comment.split([';', '#']).flat_map(split_words);
        if let Some(hidden) = commented.find(|word| parse_network_or_range(word).is_some()) {
            let help = format!("{NETWORK_PER_LINE_HELP}; keep addresses out of its comments");
            return Err(node.error(format!("`{hidden}` stands in a comment, and would be ignored"), help));
        }
        networks.extend(read_networks_in_line(node, line)?);
    }
    if networks.is_empty() {
        return Err(node.error("this holds no address or network", "remove it, or start a comment with `#`"));
    }
    Ok(networks)
}

/// Reads the networks before a line's comment. An error points at `node`.
pub fn read_networks_in_line(node: &YamlNode, line: &str) -> Result<Vec<IpNet>, Diagnostic> {
    let (words, mut networks) = (split_line(line).0.collect::<Vec<_>>(), Vec::new());
    reject_ambiguous_address_pairs(node, &words)?;
    for word in words {
        networks.extend(parse_network_or_range(word).ok_or_else(|| invalid_network_error(node, word))?);
    }
    Ok(networks)
}

/// Reports every invalid node, so that one run shows all the mistakes in a list of networks.
pub fn report_invalid_networks<'n>(nodes: impl IntoIterator<Item = &'n YamlNode>, diagnostics: &mut Diagnostics) {
    nodes
        .into_iter()
        .filter_map(|node| read_network_list(node).err())
        .for_each(|diagnostic| diagnostics.add(diagnostic));
}

pub fn starts_with_network(text: &str) -> bool {
    split_words(text).next().is_some_and(|word| parse_network_or_range(word.trim_end_matches(';')).is_some())
}

/// Returns the entries of a pasted list as they are spelled, without the list's comments.
pub fn list_entries(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| split_line(line).0)
}

/// Splits one line of a pasted list into its entries and its comment.
fn split_line(line: &str) -> (impl Iterator<Item = &str>, &str) {
    let start = [line.find([';', '#']), line.find("//")].into_iter().flatten().min();
    let (entries, comment) = line.split_at(start.unwrap_or(line.len()));
    (split_words(entries.trim_start().trim_start_matches("- ")), comment)
}

fn split_words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|character: char| character.is_whitespace() || matches!(character, ',' | '，' | '、'));
    words.map(|word| word.trim_matches(['"', '\'', '[', ']'])).filter(|word| !word.is_empty())
}

/// Parses an address, a network, or a range written as `FIRST-LAST`.
fn parse_network_or_range(word: &str) -> Option<Vec<IpNet>> {
    let Some((first, last)) = word.split_once('-') else {
        return Some(vec![parse_network(word)?]);
    };
    let address = |text: &str| text.parse().ok().map(|address: IpAddr| address.to_canonical());
    match (address(first)?, address(last)?) {
        (first, last) if first > last => None,
        (IpAddr::V4(first), IpAddr::V4(last)) => Some(Ipv4Subnets::new(first, last, 0).map(IpNet::from).collect()),
        (IpAddr::V6(first), IpAddr::V6(last)) => Some(Ipv6Subnets::new(first, last, 0).map(IpNet::from).collect()),
        _ => None,
    }
}

fn parse_network(text: &str) -> Option<IpNet> {
    let with_mask = || {
        let (address, mask) = text.split_once('/')?;
        Ipv4Net::with_netmask(address.parse().ok()?, mask.parse().ok()?).ok().map(IpNet::from)
    };
    let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    network.or_else(with_mask).map(canonical_network)
}

/// Fails if two adjacent addresses could also be read as one network with its mask, or as one range.
fn reject_ambiguous_address_pairs(node: &YamlNode, words: &[&str]) -> Result<(), Diagnostic> {
    for (index, pair) in words.windows(2).enumerate() {
        let (first, second) = (pair[0], pair[1]);
        if let ("-", Some(last)) = (second, words.get(index + 2)) {
            let help = format!("write a range as `{first}-{last}`, or indent every `-` of a list alike");
            return Err(node.error(format!("`{first} - {last}` may be a range or two entries"), help));
        }
        let (Ok(start), Ok(end)) = (first.parse::<Ipv4Addr>(), second.parse::<Ipv4Addr>()) else {
            continue;
        };
        // Some routers write netmasks inverted, as in `0.0.255.255`.
        let mask = if end.octets()[0] == 0 { !end } else { end };
        let intended = match Ipv4Net::with_netmask(start, mask) {
            Ok(network) if mask.octets()[0] == 255 => network.trunc().to_string(),
            _ if start.octets()[3] == 0 && end.octets()[3] == 255 => format!("{start}-{end}"),
            _ => continue,
        };
        let help = format!("write `{intended}`, or give each address its own line after `- `");
        return Err(node.error(format!("`{first} {second}` may be one network or two addresses"), help));
    }
    Ok(())
}

fn invalid_network_error(node: &YamlNode, word: &str) -> Diagnostic {
    let excerpt: String = word.chars().take(64).collect();
    let help = match suggest_address_correction(word) {
        Some(intended) => format!("write `{intended}`"),
        None if word.starts_with("http") => "Tidegate fetches no lists, so paste the networks themselves".into(),
        None if word.contains(|character: char| character.is_ascii_digit()) && word.contains(['.', ':']) => {
            NETWORK_SYNTAX_HELP.into()
        }
        None => format!("remove it, or put `#` before a comment; for a network, {NETWORK_SYNTAX_HELP}"),
    };
    node.error(format!("`{excerpt}` is not an address or network"), help)
}

/// Guesses the intended spelling of an address that has a port, wildcards, too few octets or leading zeros.
fn suggest_address_correction(word: &str) -> Option<String> {
    if let Some((host, port)) = word.rsplit_once(':')
        && port.parse::<u16>().is_ok()
        && let Ok(address) = host.trim_end_matches(']').parse::<IpAddr>()
    {
        return Some(address.to_string());
    }
    let (address, length) = word.split_once('/').map_or((word, None), |(address, length)| (address, Some(length)));
    let parts = address.trim_end_matches(['*', '.']).split('.');
    let mut octets =
        parts.map(|part| part.parse().ok()).collect::<Option<Vec<u8>>>().filter(|_| word.contains(['.', '/']))?;
    let length = length.map_or(u8::try_from(octets.len() * 8).ok(), |length| length.parse().ok())?;
    octets.resize(octets.len().max(4), 0);
    let network = Ipv4Net::new(<[u8; 4]>::try_from(octets).ok()?.into(), length).ok()?;
    Some(if length == 32 { network.addr().to_string() } else { network.to_string() })
}

#[cfg(test)]
mod tests {
    use crate::policy::{ValuePatterns, parse_policy};

    /// Parses `text` as both a `block` list and `trusted_proxies`, and asserts that the results agree. Returns the
    /// networks, or the errors if there are any.
    fn parse_networks_or_errors(text: &str) -> String {
        let block = parse_policy(&format!("domain: d\nblock:\n  ip: {text}\n"));
        let proxies =
            parse_policy(&format!("domain: d\nclient_ip:\n  trusted_proxies: {text}\nblock: {{ path: /x }}\n"));
        let [block, proxies] = [block, proxies].map(|(loaded, diagnostics)| {
            let Some(policy) = loaded.map(|loaded| loaded.policy) else {
                return diagnostics.iter().map(|diagnostic| without_position(&format!("{diagnostic:?}"))).collect();
            };
            let set = match &policy.block_condition.alternatives[0][0].1 {
                ValuePatterns::Addresses(set) => set,
                _ => &policy.schema.client_ip.trusted_proxies,
            };
            set.networks().map(|network| network.to_string()).collect::<Vec<_>>().join(" ")
        });
        assert_eq!(block, proxies);
        block
    }

    fn without_position(diagnostic: &str) -> String {
        diagnostic.split_once("message").map_or(diagnostic, |(_, rest)| rest).into()
    }

    #[test]
    fn pasted_network_lists_are_parsed_in_common_formats() {
        for text in [
            "\n    192.0.2.0/24\n    2001:db8::/32",
            "192.0.2.0/24, 2001:db8::/32",
            "\n    - 192.0.2.0/24 ; SBL000001\n    - 2001:db8::/32;",
            "|\n    ; Last-Modified: Tue, 1 Dec 2026 10:00:00 GMT\n    192.0.2.0/24 ; SBL1\n\n    2001:db8::/32\t# lab",
            "|\n    [\"192.0.2.0/24\",\n    \"2001:db8::/32\"] // ours",
            "[192.0.2.0-192.0.2.255, '2001:db8::/32']",
            "[192.0.2.0/255.255.255.0, '2001:db8::/32']",
        ] {
            assert_eq!(parse_networks_or_errors(text), "192.0.2.0/24 2001:db8::/32", "{text}");
        }
    }

    #[test]
    fn an_ambiguous_or_invalid_list_is_rejected_with_a_suggested_fix() {
        for (text, fixes) in [
            ("\n    192.0.2.0/24 ; SBL1\n    198.51.100.0/24 ; SBL2", &["`198.51.100.0/24` stands in a comment"][..]),
            ("192.0.2.1;192.0.2.2", &["on its own line"]),
            ("\n    - 192.0.2.1\n      - 198.51.100.1", &["`192.0.2.1-198.51.100.1`, or indent"]),
            ("10.0.0.0 255.0.0.0", &["write `10.0.0.0/8`"]),
            ("10.1.0.0 0.0.255.255", &["write `10.1.0.0/16`"]),
            ("192.0.2.0,192.0.2.255", &["write `192.0.2.0-192.0.2.255`"]),
            ("deny 192.0.2.1;", &["`deny` is not", "remove it"]),
            ("[192.0.2.*, 198.051.100.001, '203.0.113.9:80']", &["`192.0.2.0/24`", "`198.51.100.1`", "`203.0.113.9`"]),
            ("[172.16/12, 192.0.2.9-192.0.2.1]", &["write `172.16.0.0/12`", "`192.0.2.9-192.0.2.1` is not"]),
            ("[{ ip_prefix: 192.0.2.0/24 }]", &["keep only the network"]),
            ("\n192.0.2.0/24\n198.51.100.0/24", &["on its own line"]),
            ("\n    - 192.0.2.0/24\n    198.51.100.0/24", &["on its own line"]),
        ] {
            let errors = parse_networks_or_errors(text);
            assert!(fixes.iter().all(|fix| errors.contains(fix)), "{text}: {errors}");
        }
        let (_, diagnostics) = parse_policy("domain: d\nblock: [192.0.2.0/24]");
        assert!(format!("{diagnostics:?}").contains("under `ip`"), "{diagnostics:?}");
    }
}
