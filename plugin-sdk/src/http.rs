//! A small client for the origins under `allow.http`.
//!
//! ```no_run
//! use fairing_sdk::http::Request;
//!
//! # fn main() -> fairing_sdk::Result<()> {
//! let response = Request::post("https://api.example.com/orders").json(&[1, 2])?.send()?.success()?;
//! let receipt: serde_json::Value = response.json()?;
//! # Ok(()) }
//! ```

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::{Failure, FailureKind, bindings, host::http};

/// Of a refusal's body, for the log.
const QUOTED_BYTES: usize = 200;

/// A request that is not yet sent.
#[derive(Debug, Clone)]
pub struct Request<'a> {
    method: &'a str,
    url: &'a str,
    headers: Vec<(String, String)>,
    body: Cow<'a, [u8]>,
}

/// A whole response.
#[derive(Debug, Clone, PartialEq)]
pub struct Response {
    /// Such as 200.
    pub status: u16,
    /// At most `limits.response`.
    pub body: Vec<u8>,
    /// With their names in lower case.
    pub headers: Vec<(String, String)>,
}

impl<'a> Request<'a> {
    /// With any method.
    pub fn new(method: &'a str, url: &'a str) -> Self {
        Request { method, url, headers: Vec::new(), body: Cow::Borrowed(&[]) }
    }

    /// A `GET`.
    pub fn get(url: &'a str) -> Self {
        Request::new("GET", url)
    }

    /// A `POST`.
    pub fn post(url: &'a str) -> Self {
        Request::new("POST", url)
    }

    /// Adds a header. A value with a line break makes the request fail; see [`escape`].
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sets the body.
    pub fn body(self, body: impl Into<Cow<'a, [u8]>>) -> Self {
        Request { body: body.into(), ..self }
    }

    /// Sets the body to JSON.
    pub fn json(self, body: &impl Serialize) -> Result<Self, serde_json::Error> {
        Ok(self.header("content-type", "application/json").body(serde_json::to_vec(body)?))
    }

    /// Gives the response whatever its status. Up to five redirects are followed, each to a granted origin, except
    /// those that would turn a request with a body into a `GET`.
    pub fn send(self) -> Result<Response, Failure> {
        let bindings::http::Response { status, headers, body } =
            http::send(self.method, self.url, &self.headers, &self.body)?;
        Ok(Response { status, body, headers })
    }
}

impl Response {
    /// With no headers, for a stand-in's answer in a unit test.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Response { status, body: body.into(), headers: Vec::new() }
    }

    /// Fails unless the status is 2xx.
    pub fn success(self) -> Result<Self, Failure> {
        let kind = match self.status {
            200..300 => return Ok(self),
            429 | 500.. => FailureKind::Unavailable,
            _ => FailureKind::Invalid,
        };
        let text = String::from_utf8_lossy(&self.body[..self.body.len().min(QUOTED_BYTES)]);
        Err(Failure::new(kind, format_args!("the server answered {} {text}", self.status)))
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0.eq_ignore_ascii_case(name)).map(|header| header.1.as_str())
    }

    /// The body parsed as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(&self.body)
    }
}

/// Percent-encodes all but letters, digits and `-._~`, so that any text can be part of a path, a query or a header.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for byte in text.bytes() {
        match byte {
            b'-' | b'.' | b'_' | b'~' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => escaped.push(byte.into()),
            _ => escaped += &format!("%{byte:02X}"),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_cannot_end_a_header_or_a_path_segment() {
        assert_eq!(escape("a-b/c\r\né%"), "a-b%2Fc%0D%0A%C3%A9%25");
    }
}
