//! The configuration as text: its syntax, its `${VARIABLE}`s, and the lines that mistakes are on.

use std::{ops::Range, path::Path};

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use crate::logging::one_line;

pub struct Mistake {
    span: Option<Range<usize>>,
    text: String,
}

impl Mistake {
    pub fn at<T>(place: &Spanned<T>, text: impl Into<String>) -> Self {
        Mistake { span: Some(place.span()), text: text.into() }
    }

    pub fn anywhere(text: impl Into<String>) -> Self {
        Mistake { span: None, text: text.into() }
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        let text = error.message().replace("unknown field", "unknown key").replace("missing field", "missing key");
        // The parser takes a bare word that starts like `true`, `false`, `inf` or `nan`, or with a digit, for one of those.
        let is_bare =
            ["invalid boolean", "invalid float", "invalid integer"].iter().any(|start| text.starts_with(start));
        Mistake {
            span: error.span(),
            text: if is_bare { format!("{text}; if it is text, put it in quotes") } else { text },
        }
    }
}

pub struct Document<'a> {
    text: &'a str,
    path: &'a Path,
    ignored_table: Option<&'static str>,
    /// Each string that named a variable: where it is, what it became and how it was written.
    expansions: Vec<(Range<usize>, String, String)>,
}

impl<'a> Document<'a> {
    pub fn new(text: &'a str, path: &'a Path) -> Self {
        Document { text, path, ignored_table: None, expansions: Vec::new() }
    }

    /// The variables that this table names need not be set.
    pub fn without(self, table: &'static str) -> Self {
        Document { ignored_table: Some(table), ..self }
    }

    pub fn deserialize<T: DeserializeOwned>(
        &mut self,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<T, Mistake> {
        let mut table = DeTable::parse(self.text).map_err(|error| self.with_look_alike(error.into()))?;
        self.ignored_table.and_then(|name| table.get_mut().remove(name));
        table.get_mut().iter_mut().try_for_each(|(_, value)| self.expand(value, variable))?;
        Ok(T::deserialize(Deserializer::from(table))?)
    }

    /// Text that was copied from a page has spaces and quotes that look right and are not.
    fn with_look_alike(&self, Mistake { span, mut text }: Mistake) -> Mistake {
        let before = span.as_ref().and_then(|span| self.text.get(..span.start)).unwrap_or_default();
        let line = self.text[before.rfind('\n').map_or(0, |at| at + 1)..].lines().next().unwrap_or_default();
        if let Some(odd) = line
            .chars()
            .find(|&c| !c.is_ascii() && c.is_whitespace() || "\u{200B}\u{2018}\u{2019}\u{201C}\u{201D}".contains(c))
        {
            text += &format!("; this line holds U+{:04X}, so retype its spaces and quotes", u32::from(odd));
        }
        Mistake { span, text }
    }

    fn expand(
        &mut self,
        value: &mut Spanned<DeValue<'_>>,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<(), Mistake> {
        let span = value.span();
        match value.get_mut() {
            DeValue::Table(table) => table.iter_mut().try_for_each(|(_, value)| self.expand(value, variable)),
            DeValue::Array(items) => items.iter_mut().try_for_each(|value| self.expand(value, variable)),
            DeValue::String(text) if text.contains("${") => {
                let expanded = expanded(text, variable).map_err(|text| Mistake { span: Some(span.clone()), text })?;
                let written = std::mem::replace(text, expanded.clone().into());
                self.expansions.push((span, expanded, written.into()));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// What paths are relative to.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(self.path)
    }

    /// As `FILE:LINE`.
    pub fn place(&self, span: &Range<usize>) -> String {
        let before = &self.text.as_bytes()[..span.start.min(self.text.len())];
        format!("{}:{}", self.path.display(), 1 + memchr::memchr_iter(b'\n', before).count())
    }

    /// Quotes neither the line nor a variable's value, since either may be a secret.
    pub fn explain(&self, Mistake { span, text }: &Mistake) -> String {
        let Some(span) = span else { return format!("{}: {}", self.path.display(), one_line(text, 2000)) };
        let nearby = self
            .expansions
            .iter()
            .filter(|(at, value, _)| at.start < span.end && span.start < at.end && !value.is_empty());
        let text = nearby.fold(text.clone(), |text, (_, value, written)| {
            text.replace(value.trim(), written).replace(&value.trim().escape_debug().to_string(), written)
        });
        format!("{}: {}", self.place(span), one_line(&text, 2000))
    }
}

/// `$${` stands for a plain `${`.
fn expanded(mut rest: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<String, String> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let (name, after) = after
            .split_once('}')
            .filter(|(name, _)| is_name(name.trim()))
            .ok_or("write an environment variable as ${NAME}, or $${ for a plain ${")?;
        let name = name.trim();
        let value = variable(name)
            .ok_or_else(|| format!("the environment variable {name} is not set; set it, or write the value here"))?;
        out.extend([before, &value]);
        rest = after;
    }
    Ok(out + rest)
}
