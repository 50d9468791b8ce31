//! HTTP to the granted origins, as standard `wasi:http` and as one call for a whole exchange.

mod origin;
mod wasi;
mod whole;

use std::sync::Arc;

use hyper::{Method, StatusCode};
use wasmtime_wasi_http::Error;

pub use self::{origin::Origin, wasi::Requests};
use super::Resources;

/// The one gate for both interfaces. `origin` is in the normal form of a grant.
fn admit(resources: &Resources, origin: &str, method: &Method) -> Result<Arc<Origin>, Error> {
    let granted = resources.origins.iter().find(|granted| granted.name == origin).ok_or(Error::HttpRequestDenied)?;
    // One would open a tunnel, and the other would echo the secret headers.
    if ["CONNECT", "TRACE"].iter().any(|refused| refused.eq_ignore_ascii_case(method.as_str())) {
        return Err(Error::HttpRequestMethodInvalid);
    }
    if resources.is_offline { Err(Error::DestinationUnavailable) } else { Ok(granted.clone()) }
}

/// Whether `status` says that the service cannot take requests now, and not that this request is wrong.
fn is_unavailable_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 502 | 503 | 504)
}
