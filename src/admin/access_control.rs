//! Decides who may use the admin API: callers with the admin token, or local callers if it is not set. Callers with
//! the read token may only read.

use std::net::IpAddr;

use http::{HeaderMap, Request, header, uri::Authority};

use super::AdminError;

const TOKEN_VARIABLES: [&str; 2] = ["TIDEGATE_ADMIN_TOKEN", "TIDEGATE_ADMIN_READ_TOKEN"];

/// This request extension holds the IP address of the connection's peer.
#[derive(Clone, Copy)]
pub struct PeerAddress(pub IpAddr);

/// This request extension says what an admitted caller may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Read,
    Change,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "TIDEGATE_ADMIN_READ_TOKEN equals TIDEGATE_ADMIN_TOKEN, so its holders could make changes; give it another value"
)]
pub struct EqualAdminTokens;

/// The tokens are stored as hashes, because `blake3::Hash` compares in constant time.
#[derive(Clone, Copy, Default)]
pub struct AdminAccessControl {
    admin_token: Option<blake3::Hash>,
    read_token: Option<blake3::Hash>,
}

impl AdminAccessControl {
    /// Returns the token that the commands send, which is the read token only if there is no admin token.
    pub fn token_from_environment() -> Option<String> {
        TOKEN_VARIABLES.into_iter().find_map(read_token_variable)
    }

    pub fn from_environment() -> Result<Self, EqualAdminTokens> {
        let [admin_token, read_token] =
            TOKEN_VARIABLES.map(|name| Some(blake3::hash(read_token_variable(name)?.as_bytes())));
        (admin_token.is_none() || admin_token != read_token)
            .then_some(Self { admin_token, read_token })
            .ok_or(EqualAdminTokens)
    }

    fn has_token(&self) -> bool {
        self.admin_token.or(self.read_token).is_some()
    }

    /// The console's static files need no token: they hold no data, and must load before the console can ask for the
    /// token.
    pub(super) fn check_console_request(&self, request: &Request<impl Sized>) -> Result<(), AdminError> {
        if self.has_token() || is_direct_loopback_request(request) { Ok(()) } else { Err(AdminError::NotLocalRequest) }
    }

    /// A caller that sends a token gets no more than that token allows, even on loopback.
    pub(super) fn check_api_request(&self, request: &Request<impl Sized>) -> Result<Access, AdminError> {
        let is_local = is_direct_loopback_request(request) && is_same_origin(request.headers());
        match bearer_token(request.headers()).map(|token| blake3::hash(token.as_bytes())) {
            _ if !self.has_token() => is_local.then_some(Access::Change).ok_or(AdminError::NotLocalRequest),
            None if is_local && self.admin_token.is_none() => Ok(Access::Change),
            sent @ Some(_) if sent == self.admin_token => Ok(Access::Change),
            sent @ Some(_) if sent == self.read_token => Ok(Access::Read),
            _ => Err(AdminError::Unauthorized),
        }
    }
}

fn read_token_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    // The header is read as UTF-8, because a token may have any character.
    let (scheme, token) = str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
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
                AdminAccessControl::default().check_api_request(&request.body(()).unwrap()).is_ok(),
                is_admitted,
                "{peer}"
            );
        }
    }
}
