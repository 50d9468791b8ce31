//! The endpoint's routes.

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    body::{self, Body},
    extract::{Path, Query, Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use body::HttpBody;
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;

use super::{
    Credentials, Ticket,
    guard::{self, refuse},
    metrics, page,
};
use crate::{
    deploy::{Artifact, Share, Terms},
    logging::one_line,
    plugin::MAX_PLUGIN_BYTES,
    service::{Command, Service},
};

const MAX_OFFSETS_BYTES: usize = 16 << 20;

type Host = State<Arc<Service>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    name: Option<String>,
    canary: Option<Share>,
    #[serde(default)]
    no_rollback: bool,
    to: Option<String>,
}

pub async fn serve(listener: TcpListener, service: Arc<Service>, credentials: Arc<Credentials>) -> io::Result<()> {
    let router = Router::new()
        .route("/api/status", get(async |State(service): Host| Json(service.status().await)))
        .route("/api/consumers/{consumer}/{command}", post(control))
        .route("/api/tickets", post(create_ticket).with_state(credentials.clone()))
        .route_layer(from_fn_with_state(credentials.clone(), guard::require_admin))
        .route("/api/page", get(page::view).route_layer(from_fn_with_state(credentials.clone(), guard::require_reader)))
        .route("/api/login", post(redeem_ticket).with_state(credentials));
    serve_with_metrics(listener, service, router.merge(page::assets())).await
}

async fn create_ticket(State(credentials): State<Arc<Credentials>>) -> Response {
    match credentials.issue_ticket() {
        Ok(ticket) => Json(Ticket { ticket }).into_response(),
        Err(error) => refuse(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot generate a ticket: {error}")),
    }
}

async fn redeem_ticket(State(credentials): State<Arc<Credentials>>, request: Request) -> Response {
    match credentials.redeem_ticket(guard::get_bearer_token(&request)) {
        Some(token) => Json(json!({"token": token})).into_response(),
        None => refuse(StatusCode::UNAUTHORIZED, "the ticket is used or expired; get a new link with `fairing page`"),
    }
}

/// Offers nothing that needs the token, and no text of a message or an error.
pub async fn serve_metrics(listener: TcpListener, service: Arc<Service>) -> io::Result<()> {
    serve_with_metrics(listener, service, Router::new()).await
}

async fn serve_with_metrics(
    listener: TcpListener,
    service: Arc<Service>,
    router: Router<Arc<Service>>,
) -> io::Result<()> {
    let metrics = async |State(service): Host| {
        ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&service.status().await))
    };
    let router = router.route("/healthz", get("ok\n")).route("/readyz", get(readiness)).route("/metrics", get(metrics));
    let router = router.layer(from_fn_with_state(listener.local_addr()?.ip().is_loopback(), guard::same_origin));
    axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router.with_state(service)).await
}

async fn readiness(State(service): Host) -> (StatusCode, String) {
    match service.status().await.consumers.iter().find(|consumer| consumer.client_id.is_none()) {
        Some(consumer) => (StatusCode::SERVICE_UNAVAILABLE, format!("{} is not in its group\n", consumer.name)),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

async fn control(
    State(service): Host,
    Path((consumer, command)): Path<(String, String)>,
    Query(Options { name, canary, no_rollback, to }): Query<Options>,
    body: Body,
) -> Response {
    let unit = match service.unit(&consumer) {
        Ok(unit) => unit,
        Err(error) => return refuse(StatusCode::NOT_FOUND, error.to_string()),
    };
    let command = match command.as_str() {
        "deploy" => match upload(name.as_deref().unwrap_or("an upload"), body).await {
            Some(artifact) => Command::Deploy(artifact, Terms { canary, no_rollback }),
            None => {
                let limit = ByteSize(MAX_PLUGIN_BYTES as u64);
                return refuse(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the upload was cut short, or is over the limit of {limit}"),
                );
            }
        },
        "move" | "skip" => {
            match body::to_bytes(body, MAX_OFFSETS_BYTES).await.ok().and_then(|body| serde_json::from_slice(&body).ok())
            {
                Some(offsets) if command == "move" => Command::Move(offsets),
                Some(offsets) => Command::Skip(offsets),
                None => {
                    return refuse(
                        StatusCode::BAD_REQUEST,
                        "the body must be a JSON list of queues and offsets, of up to 16 MiB",
                    );
                }
            }
        }
        "promote" => Command::Promote,
        "rollback" => Command::Rollback { to },
        "pause" => Command::Pause,
        "resume" => Command::Resume,
        _ => return refuse(StatusCode::NOT_FOUND, "this host has no such command; upgrade it"),
    };
    match unit.obey(command).await {
        Ok(status) => Json(status).into_response(),
        Err(error) => {
            tracing::warn!("{consumer}: {error:#}");
            refuse(StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}"))
        }
    }
}

async fn upload(name: &str, body: Body) -> Option<Artifact> {
    if body.size_hint().lower() > MAX_PLUGIN_BYTES as u64 {
        return None;
    }
    Artifact::new(one_line(name, 200), body::to_bytes(body, MAX_PLUGIN_BYTES).await.ok()?).await.ok()
}
