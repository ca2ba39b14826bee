//! Tests `/v1/forward-auth`, by itself and behind the real Traefik and Caddy.

mod behind_proxies;
mod route;
