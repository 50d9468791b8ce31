//! Writes a consumer's table of `fairing.toml`.

use std::{collections::BTreeMap, fmt};

use serde_json::{Value, json};

use crate::plugin;

/// Displays as TOML, so `format!("{a}{b}")` configures two.
#[derive(Debug, Clone)]
pub struct Consumer {
    group: String,
    entries: BTreeMap<String, Value>,
}

impl Consumer {
    /// Runs the built plugin of that name, and has no topic yet.
    #[track_caller]
    pub fn new(group: &str, plugin_name: &str) -> Self {
        Consumer { group: group.into(), entries: BTreeMap::new() }.set("plugin", json!(plugin(plugin_name)))
    }

    /// Reads all of `topic` from its first message.
    #[track_caller]
    pub fn reading(group: &str, plugin_name: &str, topic: &str) -> Self {
        Consumer::new(group, plugin_name).topic(topic, "*").set("start", "first")
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    /// `filter` is a tag expression, or `json!({"sql": ...})`.
    pub fn topic(self, topic: &str, filter: impl Into<Value>) -> Self {
        self.set(&format!("topics.{}", json!(topic)), filter)
    }

    /// `key` may be dotted, as in `limits.timeout` or `settings.label`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.entries.insert(key.into(), value.into());
        self
    }
}

impl fmt::Display for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "[consumers.{}]", json!(self.group))?;
        self.entries.iter().try_for_each(|(key, value)| writeln!(f, "{key} = {}", toml(value)))
    }
}

/// JSON's strings, numbers and booleans are TOML's too.
fn toml(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(toml).collect::<Vec<_>>().join(", ")),
        Value::Object(table) => {
            let pairs: Vec<_> = table.iter().map(|(key, value)| format!("{} = {}", json!(key), toml(value))).collect();
            format!("{{ {} }}", pairs.join(", "))
        }
        scalar => scalar.to_string(),
    }
}
