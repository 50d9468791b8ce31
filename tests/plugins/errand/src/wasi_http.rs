//! A request as any library for standard `wasi:http` would make it.

use serde_json::{Value, json};
use wasip2::http::outgoing_handler;
use wasip2::http::types::{ErrorCode, Fields, Method, OutgoingBody, OutgoingRequest, Scheme, http_error_code};
use wasip2::io::streams::StreamError;

pub fn post(authority: &str, path: &str, text: &str) -> Result<Value, ErrorCode> {
    let length = ("content-length".into(), text.len().to_string().into());
    let request = OutgoingRequest::new(Fields::from_list(&[length]).unwrap());
    request.set_method(&Method::Post).unwrap();
    request.set_scheme(Some(&Scheme::Http)).unwrap();
    request.set_authority(Some(authority)).unwrap();
    request.set_path_with_query(Some(path)).unwrap();
    let body = request.body().unwrap();
    let pending = outgoing_handler::handle(request, None)?;
    // If writing fails, the response says why.
    let _ = body.write().unwrap().blocking_write_and_flush(text.as_bytes());
    let _ = OutgoingBody::finish(body, None);
    pending.subscribe().block();

    let response = pending.get().unwrap().unwrap()?;
    let body = response.consume().unwrap();
    let (stream, mut read) = (body.stream().unwrap(), Vec::new());
    loop {
        match stream.blocking_read(1 << 16) {
            Ok(more) => read.extend(more),
            Err(StreamError::Closed) => return Ok(json!([response.status(), String::from_utf8_lossy(&read)])),
            Err(StreamError::LastOperationFailed(error)) => return Err(http_error_code(&error).unwrap()),
        }
    }
}
