//! A whole exchange in one call, which takes half the processor time of the thirty that `wasi:http` needs.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, StatusCode,
    header::{AUTHORIZATION, CONTENT_LENGTH, COOKIE, HeaderMap, HeaderName, HeaderValue, LOCATION},
};
use tokio::time::Instant;
use url::{Position, Url};
use wasmtime_wasi_http::{DEFAULT_FORBIDDEN_HEADERS, Error};

use super::{admit, is_unavailable_status};
use crate::plugin::{
    bindings::{
        failures::{Failure, Kind},
        http::{self, Response},
    },
    guest::Guest,
};

const MOST_REDIRECTS: usize = 5;
const MOST_HEADERS: usize = 256;

impl http::Host for Guest {
    async fn send(
        &mut self,
        method: String,
        url: String,
        headers: Vec<(String, String)>,
        body: Vec<u8>,
    ) -> wasmtime::Result<Result<Response, Failure>> {
        let invalid = |what: &str| Failure::invalid(format_args!("the request's {what} is not valid"));
        let work = async {
            let method = Method::from_bytes(method.as_bytes()).map_err(|_| invalid("method"))?;
            let url = Url::parse(&url).map_err(|_| invalid("URL"))?;
            let headers = header_map(headers).ok_or_else(|| invalid("set of headers"))?;
            self.follow(method, url, headers, body.into()).await
        };
        Ok(work.await)
    }
}

impl Guest {
    /// A redirect that would turn a request with a body into a `GET` is not followed.
    async fn follow(
        &mut self,
        method: Method,
        mut url: Url,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response, Failure> {
        let is_read = matches!(method, Method::GET | Method::HEAD);
        if !is_read || !body.is_empty() {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        for _ in 0..=MOST_REDIRECTS {
            let path = url[Position::BeforePath..Position::AfterQuery].parse();
            let mut request = Request::new(Full::new(body.clone()).map_err(|never| match never {}).boxed_unsync());
            (*request.method_mut(), *request.headers_mut()) = (method.clone(), headers.clone());
            *request.uri_mut() = path.map_err(|_| Failure::invalid("the request's URL is not valid"))?;
            let (status, answer, body) = self.exchange_whole(&url, request).await?;
            let is_followed = matches!((status.as_u16(), is_read), (307 | 308, _) | (301..=303, true));
            let next = is_followed.then(|| url.join(answer.get(LOCATION)?.to_str().ok()?).ok()).flatten();
            let Some(next) = next else {
                let text = |(name, value): (&HeaderName, &HeaderValue)| {
                    (name.as_str().into(), String::from_utf8_lossy(value.as_bytes()).into())
                };
                return Ok(Response { status: status.into(), headers: answer.iter().map(text).collect(), body });
            };
            if next.origin() != url.origin() {
                [AUTHORIZATION, COOKIE].iter().for_each(|secret| _ = headers.remove(secret));
            }
            url = next;
        }
        Err(Failure::invalid(format_args!("more than {MOST_REDIRECTS} redirects")))
    }

    async fn exchange_whole(
        &mut self,
        url: &Url,
        request: Request<wasmtime_wasi_http::WasiBody>,
    ) -> Result<(StatusCode, HeaderMap, Vec<u8>), Failure> {
        // With a user name in it, this is no granted origin.
        let origin = admit(&self.reach.resources, &url[..Position::BeforePath], request.method());
        self.reach.was_cut_off |= matches!(origin, Err(Error::DestinationUnavailable));
        let dependency = origin.as_ref().ok().map(|origin| self.reach.resources.dependencies.get("http", &origin.name));
        let unavailable =
            dependency.map(|dependency| self.reach.http.get_usage_log().record_request(dependency).clone());
        let never = Instant::now() + 2 * self.family.setup.timeout;
        let work = async {
            let (head, body) = origin?.send(request, never).await?.into_parts();
            Ok((head.status, head.headers, body.collect().await?.to_bytes().into()))
        };
        let outcome = self.stopwatch.ask(async { work.await.map_err(failure) }).await;
        let is_unavailable = match &outcome {
            Ok((status, ..)) => is_unavailable_status(*status),
            Err(failure) => failure.kind == Kind::Unavailable,
        };
        if is_unavailable && let Some(flag) = unavailable {
            flag.set();
        }
        // The rest of a URL may be a secret.
        outcome.map_err(|Failure { kind, text }| {
            Failure::new(kind, format_args!("{}: {text}", url.origin().ascii_serialization()))
        })
    }
}

fn header_map(given: Vec<(String, String)>) -> Option<HeaderMap> {
    let mut headers = HeaderMap::with_capacity(Some(given.len()).filter(|&count| count <= MOST_HEADERS)? + 2);
    for (name, value) in given {
        let name = HeaderName::try_from(name).ok().filter(|name| !DEFAULT_FORBIDDEN_HEADERS.contains(name))?;
        if name != CONTENT_LENGTH {
            headers.append(name, HeaderValue::try_from(value).ok()?);
        }
    }
    Some(headers)
}

fn failure(error: Error) -> Failure {
    match error {
        Error::HttpRequestDenied => Failure::denied("it is not granted; add its origin to `allow.http`"),
        Error::HttpRequestMethodInvalid => Failure::denied("that method is not allowed"),
        Error::HttpResponseBodySize(_) => Failure::new(Kind::TooLarge, "the response is larger than `limits.response`"),
        Error::HttpResponseIncomplete => Failure::unavailable("the response was cut short"),
        Error::InternalError(Some(text)) => Failure::unavailable(text),
        _ => Failure::unavailable("the request could not be made"),
    }
}
