//! Who may use the endpoint.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Json,
    extract::{Request, State},
    http::{
        HeaderName, StatusCode,
        header::{AUTHORIZATION, HOST, ORIGIN},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;

use super::{Credentials, Failure};
use crate::state::admin_access::TOKEN_VARIABLE;

pub fn refuse(status: StatusCode, error: impl Into<String>) -> Response {
    (status, Json(Failure { error: error.into() })).into_response()
}

fn header(request: &Request, name: HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Keeps out web pages on other origins, and on loopback also those that point a name of their own at this machine.
pub async fn same_origin(State(is_loopback): State<bool>, request: Request, next: Next) -> Response {
    let host = header(&request, HOST).unwrap_or("localhost");
    if header(&request, ORIGIN).is_some_and(|origin| origin.split_once("://").is_none_or(|(_, origin)| origin != host))
    {
        return refuse(StatusCode::FORBIDDEN, "requests from other origins are refused");
    }
    let is_local =
        |name: &str| name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_loopback && !host.parse::<Authority>().is_ok_and(|authority| is_local(authority.host())) {
        return refuse(StatusCode::FORBIDDEN, "on loopback, address this endpoint as localhost or by its IP address");
    }
    next.run(request).await
}

pub fn is_same_secret(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}

/// Returns an empty string if the request has none.
pub fn get_bearer_token(request: &Request) -> &str {
    match header(request, AUTHORIZATION).and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token,
        _ => "",
    }
}

/// Runs before the body is read.
pub async fn require_admin(State(credentials): State<Arc<Credentials>>, request: Request, next: Next) -> Response {
    if credentials.can_control(get_bearer_token(&request)) {
        return next.run(request).await;
    }
    let advice =
        format!("the admin token is missing or wrong; set {TOKEN_VARIABLE} to the host's, or name its state folder");
    refuse(StatusCode::UNAUTHORIZED, advice)
}

pub async fn require_reader(State(credentials): State<Arc<Credentials>>, request: Request, next: Next) -> Response {
    if credentials.can_read(get_bearer_token(&request)) {
        return next.run(request).await;
    }
    refuse(StatusCode::UNAUTHORIZED, "the token is missing or wrong; open the link that `fairing page` prints")
}
