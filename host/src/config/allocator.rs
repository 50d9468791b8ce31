//! The built-in strategies by name, with their `allocator_settings`.

use std::collections::BTreeSet;

use toml::{Table, Value};

use crate::{
    consumer::{Spec, allocation::Strategy},
    remoting::Queue,
};

/// As in the Java client.
const DEFAULT_VIRTUAL_NODES: i64 = 10;

pub fn built_in(name: &str, settings: &Table, spec: &Spec) -> Result<Strategy, String> {
    let (strategy, key) = match name {
        "average" => (Strategy::Average, None),
        "circle" => (Strategy::Circle, None),
        "balanced" => (Strategy::Balanced, None),
        "consistent-hash" => {
            let nodes = settings.get("virtual_nodes").map_or(Some(DEFAULT_VIRTUAL_NODES), Value::as_integer);
            let nodes = nodes.filter(|nodes| (1..=1000).contains(nodes));
            let virtual_nodes = nodes.ok_or("`allocator_settings.virtual_nodes` must be from 1 to 1000")? as u32;
            (Strategy::ConsistentHash { virtual_nodes }, Some("virtual_nodes"))
        }
        "machine-room" => {
            let rooms = texts(settings, "rooms", "[\"ROOM\"]")?.into_iter().map(String::from).collect();
            (Strategy::MachineRoom { rooms }, Some("rooms"))
        }
        "config" => {
            let queues = texts(settings, "queues", "[\"TOPIC/BROKER/0\"]")?.into_iter().map(|text| queue(text, spec));
            (Strategy::Config { queues: queues.collect::<Result<BTreeSet<_>, _>>()? }, Some("queues"))
        }
        _ => {
            return Err(format!(
                "{name:?} is not an allocator; write \"average\", \"circle\", \"consistent-hash\", \"config\", \
                 \"machine-room\", \"balanced\", or the path of a .wasm file"
            ));
        }
    };
    match settings.keys().find(|given| Some(given.as_str()) != key) {
        Some(given) => {
            Err(format!("the allocator `{name}` has no setting `{given}`; remove it from `allocator_settings`"))
        }
        None => Ok(strategy),
    }
}

fn texts<'a>(settings: &'a Table, key: &str, example: &str) -> Result<Vec<&'a str>, String> {
    let items = settings.get(key).and_then(Value::as_array).filter(|items| !items.is_empty());
    let texts = items.and_then(|items| items.iter().map(|item| item.as_str().map(str::trim)).collect());
    texts.ok_or_else(|| format!("this allocator needs `allocator_settings.{key} = {example}`"))
}

fn queue(text: &str, spec: &Spec) -> Result<Queue, String> {
    let queue =
        text.parse().ok().map(|queue: Queue| Queue { topic: spec.access.namespace.wrap(&queue.topic).into(), ..queue });
    let queue = queue.filter(|queue| spec.subscriptions.iter().any(|wanted| *wanted.topic == *queue.topic));
    queue.ok_or_else(|| format!("{text:?} is not a queue of this consumer's topics; write \"TOPIC/BROKER/0\""))
}
