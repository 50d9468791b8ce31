//! One `[consumers.NAME]` table.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use toml::{Spanned, Table, Value};

use super::{
    AllocatorConfig, ConsumerConfig, PluginConfig, Source, allocator,
    allow::RawAllow,
    document::{Document, Mistake},
    exactly_once::RawExactlyOnce,
    values::{
        Attempts, Count, Filter, Label, Mode, OrderKind, Ordering, Rate, Size, StartAt, Switch, Time, TraceTopic,
        keyword, to_json,
    },
};
use crate::{
    consumer::{Limits, Order, Spec, check_label},
    plugin::{self, Setup, grants::Grants},
    remoting::{
        Access,
        bodies::{MessageModel, Subscription},
        names::{self, MAX_GROUP, MAX_TOPIC},
        properties::Key,
    },
};

const DEFAULT_MEMORY: usize = 64 << 20;
/// JSON's escapes can make a body of 4 MiB six times as long.
const DEFAULT_OUTPUT: usize = 32 << 20;
/// A batch has to fit a guest's 32-bit memory.
const LARGEST_BODY: usize = 1 << 30;
const DEFAULT_CONNECTIONS: usize = 16;
/// By default a response may take this part of an instance's memory, which has to hold it and what is parsed from it.
const MEMORY_PER_RESPONSE: usize = 8;
const MOST_LABELS: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RawConsumer {
    group: Option<Spanned<String>>,
    plugin: Spanned<Value>,
    topics: BTreeMap<Spanned<String>, Filter>,
    start: Option<StartAt>,
    mode: Option<Mode>,
    order: Option<Ordering>,
    order_property: Option<Spanned<String>>,
    allocator: Option<Spanned<Value>>,
    max_attempts: Option<Attempts>,
    change_subscriptions: Option<Switch>,
    auto_rollback: Option<Switch>,
    circuit_breaker: Option<Switch>,
    #[serde(default)]
    limits: RawLimits,
    #[serde(default)]
    labels: BTreeMap<Spanned<String>, Label>,
    #[serde(default)]
    settings: Table,
    #[serde(default)]
    allocator_settings: Table,
    #[serde(default)]
    allow: RawAllow,
    exactly_once: Option<RawExactlyOnce>,
    trace: Option<TraceTopic>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawLimits {
    timeout: Option<Time>,
    memory: Option<Size>,
    concurrency: Option<Count>,
    batch: Option<Count>,
    drain: Option<Time>,
    ahead: Option<Count>,
    body: Option<Spanned<Size>>,
    output: Option<Size>,
    rate: Option<Rate>,
    connections: Option<Count>,
    response: Option<Size>,
}

impl RawConsumer {
    pub fn resolve(
        self,
        name: &Spanned<String>,
        access: &Access,
        lock_lifetime: Duration,
        document: &Document,
    ) -> Result<ConsumerConfig, Mistake> {
        let group = self.group.as_ref().unwrap_or(name);
        names::check(name.get_ref().trim(), MAX_GROUP).map_err(|error| Mistake::at(name, error))?;
        names::check_group(group.get_ref().trim(), &access.namespace).map_err(|error| Mistake::at(group, error))?;
        let spec = Spec {
            name: name.get_ref().trim().into(),
            access: access.clone(),
            trace_topic: self.trace.as_ref().and_then(|topic| topic.0.clone()),
            lock_lifetime,
            group: access.namespace.wrap(group.get_ref().trim()),
            subscriptions: self.subscriptions(name, group.get_ref().trim(), access)?,
            change_subscriptions: self.change_subscriptions.as_ref().is_some_and(|switch| switch.0),
            start: self.start.as_ref().map(|start| start.0),
            mode: self.mode.as_ref().map_or(MessageModel::Clustering, |mode| mode.0),
            order: self.order()?,
            labels: self.labels()?,
        };
        if let Some(body) = self.limits.body.as_ref().filter(|body| body.get_ref().0 > LARGEST_BODY) {
            return Err(Mistake::at(body, "a body has to fit a plugin's memory; give at most \"1GiB\""));
        }
        let limits = self.limits(&spec);
        let memory = self.limits.memory.as_ref().map_or(DEFAULT_MEMORY, |size| size.0);
        let grants = Grants {
            connections: self.limits.connections.as_ref().map_or(DEFAULT_CONNECTIONS, |count| count.0 as usize),
            response: self.limits.response.as_ref().map_or(memory / MEMORY_PER_RESPONSE, |size| size.0),
            ..self.allow.resolve(self.exactly_once.as_ref(), &spec, document.folder())?
        };
        let is_guarded = self.auto_rollback.as_ref().is_none_or(|switch| switch.0);
        let plugin = |value: &Spanned<Value>, settings: &Table, grants: Grants| {
            let setup = Setup {
                grants,
                consumer: spec.name.clone(),
                settings: to_json(settings.clone().into()).to_string(),
                timeout: limits.timeout,
                memory,
                output: self.limits.output.as_ref().map_or(DEFAULT_OUTPUT, |size| size.0),
            };
            let source = source(value.get_ref(), document).map_err(|error| Mistake::at(value, error))?;
            Ok::<_, Mistake>(PluginConfig { source, setup, place: document.place(&value.span()), is_guarded })
        };
        let average = Spanned::new(name.span(), Value::from("average"));
        let choice = self.allocator.as_ref().unwrap_or(&average);
        let allocator = match choice.get_ref().as_str().map(keyword).filter(|text| !text.ends_with(".wasm")) {
            Some(strategy) => allocator::built_in(&strategy, &self.allocator_settings, &spec)
                .map(AllocatorConfig::BuiltIn)
                .map_err(|error| Mistake::at(choice, error))?,
            None => AllocatorConfig::Plugin(plugin(choice, &self.allocator_settings, Grants::default())?.into()),
        };
        Ok(ConsumerConfig { handler: plugin(&self.plugin, &self.settings, grants)?, allocator, limits, spec })
    }

    fn subscriptions(
        &self,
        name: &Spanned<String>,
        group: &str,
        access: &Access,
    ) -> Result<Vec<Subscription>, Mistake> {
        if self.topics.is_empty() {
            return Err(Mistake::at(name, "this consumer has no topic; write `topics = { orders = \"*\" }`"));
        }
        let subscription = |(topic, Filter(filter)): (&Spanned<String>, &Filter)| {
            let whole = access.namespace.wrap(topic.get_ref());
            names::check(topic.get_ref(), MAX_TOPIC)
                .and(names::check(&whole, MAX_TOPIC))
                .map_err(|error| Mistake::at(topic, error))?;
            if *topic.get_ref() == names::retry_topic(group) {
                return Err(Mistake::at(topic, "a group's own retry topic is read anyway; leave it out"));
            }
            Ok(Subscription { topic: whole, ..filter.clone() })
        };
        self.topics.iter().map(subscription).collect()
    }

    fn order(&self) -> Result<Order, Mistake> {
        match (self.order.as_ref().map_or(OrderKind::None, |order| order.0), &self.order_property) {
            (OrderKind::Key, Some(name)) if name.get_ref().trim().is_empty() => {
                Err(Mistake::at(name, "name the property that holds the key, or leave `order_property` out"))
            }
            (OrderKind::Key, name) => {
                Ok(Order::Key(name.as_ref().map(|name| Box::new(Key::new(name.get_ref().trim())))))
            }
            (_, Some(name)) => {
                Err(Mistake::at(name, "`order_property` needs `order = \"key\"`; add that, or leave it out"))
            }
            (OrderKind::Queue, None) => Ok(Order::Queue),
            (OrderKind::None, None) => Ok(Order::None),
        }
    }

    fn labels(&self) -> Result<Vec<(String, String)>, Mistake> {
        if let Some(key) = self.labels.keys().nth(MOST_LABELS) {
            return Err(Mistake::at(key, format!("labels travel in the client id, so give at most {MOST_LABELS}")));
        }
        let label = |(key, Label(value)): (&Spanned<String>, &Label)| {
            check_label(key.get_ref())
                .map(|()| (key.get_ref().clone(), value.clone()))
                .map_err(|error| Mistake::at(key, error))
        };
        self.labels.iter().map(label).collect()
    }

    fn limits(&self, spec: &Spec) -> Limits {
        let (raw, default) = (&self.limits, Limits::default());
        let count = |given: &Option<Count>, default| given.as_ref().map_or(default, |count| count.0 as usize);
        let time = |given: &Option<Time>, default| given.as_ref().map_or(default, |time| time.0);
        let timeout = time(&raw.timeout, default.timeout);
        Limits {
            max_attempts: self
                .max_attempts
                .as_ref()
                .map_or(default.max_attempts.filter(|_| !spec.is_ordered()), |given| given.0),
            timeout,
            concurrency: count(&raw.concurrency, default.concurrency),
            batch: count(&raw.batch, default.batch),
            drain: time(&raw.drain, Limits::get_default_drain(timeout)),
            ahead: count(&raw.ahead, default.ahead),
            body: raw.body.as_ref().map_or(default.body, |size| size.get_ref().0),
            rate: raw.rate.as_ref().map(|rate| rate.0),
            circuit_breaker: self.circuit_breaker.as_ref().is_none_or(|switch| switch.0),
        }
    }
}

fn source(value: &Value, document: &Document) -> Result<Source, String> {
    const URL_FORM: &str = "write { url = \"https://...\", sha256 = \"...\" }";
    if let Some(table) = value.as_table() {
        let text = |key| table.get(key).and_then(Value::as_str).filter(|_| table.len() == 2).ok_or(URL_FORM);
        let (url, sha256) = (text("url")?.trim(), text("sha256")?.parse()?);
        let is_https = url.parse::<ureq::http::Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https"));
        return is_https
            .then(|| Source::Url { url: url.into(), sha256 })
            .ok_or(format!("the URL must be HTTPS; {URL_FORM}"));
    }
    let text = value.as_str().map(str::trim).filter(|text| !text.is_empty());
    let text = text.ok_or("write the plugin as the path of a .wasm file, or as \"builtin:print\"")?;
    match keyword(text).strip_prefix("builtin:").map(str::trim) {
        Some(name) if plugin::builtin(name).is_some() => Ok(Source::BuiltIn(name.into())),
        Some(_) => Err(format!(
            "{text:?} is not built in; write \"builtin:print\", \"builtin:webhook\", or the path of a .wasm file"
        )),
        None if text.contains("://") => Err(format!("a URL needs the plugin's SHA-256; {URL_FORM}")),
        None => Ok(Source::File(document.folder().join(text))),
    }
}
