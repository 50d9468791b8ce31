//! Posts each body to the setting `url`. A 2xx answer acknowledges it, and any other is retried.

use std::time::Duration;

use fairing_sdk::http::{Request, escape};
use fairing_sdk::{Error, Handler, Message, Result, Settings};

struct Webhook {
    url: String,
    content_type: String,
}

impl Handler for Webhook {
    fn new(settings: &Settings) -> Result<Self> {
        settings.deny_unknown(&["url", "content_type"])?;
        let url = settings.require::<String>("url")?.trim().to_owned();
        if !["http://", "https://"].iter().any(|scheme| url.to_ascii_lowercase().starts_with(scheme)) {
            return Err(Error::retry("setting `url` must begin with http:// or https://"));
        }
        Ok(Webhook { url, content_type: settings.get("content_type")?.unwrap_or_else(|| "application/json".into()) })
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        let mut request = Request::post(&self.url)
            .body(message.body())
            .header("content-type", &self.content_type)
            .header("fairing-id", escape(message.id()))
            .header("fairing-topic", escape(message.topic()))
            .header("fairing-attempt", message.attempt().to_string());
        if let Some(tag) = message.tag() {
            request = request.header("fairing-tag", escape(tag));
        }
        let keys: Vec<_> = message.keys().map(escape).collect();
        if !keys.is_empty() {
            request = request.header("fairing-keys", keys.join(" "));
        }
        let response = request.send()?;
        let is_busy = matches!(response.status, 429 | 503);
        let asked_delay = is_busy.then(|| response.header("retry-after")?.trim().parse().ok()).flatten();
        response.success().map(drop).map_err(|failure| match asked_delay {
            Some(seconds) => Error::retry_after(Duration::from_secs(seconds), failure),
            None => failure.into(),
        })
    }
}

fairing_sdk::export_handler!(Webhook);
