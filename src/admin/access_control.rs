//! Decides who may use the admin API: callers with the admin token, or local callers if no token is set.

use std::net::IpAddr;

use http::{HeaderMap, HeaderValue, Request, header, uri::Authority};

use super::AdminError;

/// This request extension holds the IP address of the connection's peer.
#[derive(Clone, Copy)]
pub struct PeerAddress(pub IpAddr);

pub struct AdminAccessControl {
    /// The token is stored as a hash, because `blake3::Hash` compares in constant time.
    token_hash: Option<blake3::Hash>,
}

impl AdminAccessControl {
    pub fn token_from_environment() -> Option<String> {
        std::env::var("TIDEGATE_ADMIN_TOKEN")
            .ok()
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty())
    }

    pub fn new(token: Option<&str>) -> Self {
        Self { token_hash: token.map(|token| blake3::hash(token.as_bytes())) }
    }

    /// The console's static files need no token: they hold no data, and must load before the console can ask for the
    /// token.
    pub(super) fn check_console_request(&self, request: &Request<impl Sized>) -> Result<(), AdminError> {
        if self.token_hash.is_some() || is_direct_loopback_request(request) {
            Ok(())
        } else {
            Err(AdminError::NotLocalRequest)
        }
    }

    pub(super) fn check_api_request(&self, request: &Request<impl Sized>) -> Result<(), AdminError> {
        let Some(token_hash) = self.token_hash else {
            return if is_direct_loopback_request(request) && is_same_origin(request.headers()) {
                Ok(())
            } else {
                Err(AdminError::NotLocalRequest)
            };
        };
        // The header is read as UTF-8, because a token may have any character.
        let authorization = request.headers().get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
        match authorization.and_then(|bytes| str::from_utf8(bytes).ok()?.split_once(' ')) {
            Some((scheme, credentials))
                if scheme.eq_ignore_ascii_case("bearer")
                    && blake3::hash(credentials.trim().as_bytes()) == token_hash =>
            {
                Ok(())
            }
            _ => Err(AdminError::Unauthorized),
        }
    }
}

/// Returns true if the request comes directly from this machine. A loopback peer is not enough, because another site's
/// DNS name may resolve to loopback, and a sidecar proxy forwards remote requests from loopback.
fn is_direct_loopback_request(request: &Request<impl Sized>) -> bool {
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    let host = header_text(request.headers(), "host").and_then(|host| host.parse::<Authority>().ok());
    let is_loopback_host = |host: &str| {
        host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    };
    let is_proxied =
        ["forwarded", "x-forwarded-for", "x-forwarded-proto"].iter().any(|&name| request.headers().contains_key(name));
    request.extensions().get().is_some_and(|&PeerAddress(peer)| is_loopback(peer))
        && host.is_some_and(|host| is_loopback_host(host.host()))
        && !is_proxied
}

fn is_same_origin(headers: &HeaderMap) -> bool {
    let matches_host = |origin: &str| origin.split_once("://").map(|(_, host)| host) == header_text(headers, "host");
    header_text(headers, "origin").is_none_or(matches_host)
        && matches!(header_text(headers, "sec-fetch-site"), None | Some("same-origin" | "none"))
}

fn header_text<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_token_only_loopback_is_admitted() {
        for (peer, is_admitted) in
            [("127.0.0.1", true), ("::ffff:127.0.0.1", true), ("::1", true), ("192.0.2.1", false)]
        {
            let request =
                http::Request::get("/").header("host", "[::1]:6070").extension(PeerAddress(peer.parse().unwrap()));
            assert_eq!(
                AdminAccessControl::new(None).check_api_request(&request.body(()).unwrap()).is_ok(),
                is_admitted,
                "{peer}"
            );
        }
    }
}
