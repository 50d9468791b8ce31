//! The page, which has no outside assets, and what it polls.

pub mod login;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Query, State},
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    response::IntoResponse,
    routing::get,
};
use serde::{Deserialize, Serialize};

use crate::service::{HostStatus, Sample, Service};

/// Even if some text were taken for markup, it could run nothing and fetch nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";

const ASSETS: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page.css", "text/css", include_str!("page.css")),
    ("/page.js", "text/javascript", include_str!("page.js")),
    ("/chart.js", "text/javascript", include_str!("chart.js")),
    ("/format.js", "text/javascript", include_str!("format.js")),
];

pub fn assets() -> Router<Arc<Service>> {
    ASSETS.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}

#[derive(Deserialize)]
pub struct Since {
    #[serde(default)]
    since: i64,
}

#[derive(Serialize)]
struct View {
    #[serde(flatten)]
    status: HostStatus,
    /// By consumer.
    history: Vec<(String, Vec<Sample>)>,
}

pub async fn view(State(service): State<Arc<Service>>, Query(Since { since }): Query<Since>) -> impl IntoResponse {
    Json(View { status: service.status().await, history: service.history(since) })
}
