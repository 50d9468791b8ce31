//! A plugin's project: a folder with a manifest of its language.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use serde_json::Value;

use crate::{files, plugin::Kind};

const MAX_MANIFEST_BYTES: usize = 1 << 20;
const SOURCE_ENDINGS: [&str; 8] = ["rs", "py", "js", "mjs", "toml", "json", "sql", "wit"];
const BUILT_FOLDERS: [&str; 4] = ["target", "node_modules", "__pycache__", "venv"];
const DEEPEST_SOURCE: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Language {
    #[value(alias = "rs")]
    Rust,
    #[value(alias = "py")]
    Python,
    #[value(alias = "javascript")]
    Js,
}

impl Language {
    fn manifest(self) -> &'static str {
        match self {
            Language::Rust => "Cargo.toml",
            Language::Python => "pyproject.toml",
            Language::Js => "package.json",
        }
    }

    /// The file that holds a plugin of this kind.
    pub fn source(self, kind: Kind) -> String {
        match self {
            Language::Rust => "src/lib.rs".into(),
            Language::Python => format!("{kind}.py"),
            Language::Js => format!("{kind}.js"),
        }
    }

    pub fn sdk_folder(self) -> &'static str {
        if self == Language::Python { "fairing_sdk" } else { "fairing-sdk" }
    }
}

pub struct Project {
    pub folder: PathBuf,
    pub name: String,
    pub language: Language,
}

impl Project {
    /// `None` if the folder has no manifest with a plugin's source beside it.
    pub fn find(folder: &Path) -> anyhow::Result<Option<Self>> {
        let folder = std::path::absolute(Path::new(".").join(folder))?;
        let is_here = |language: &Language| {
            let has_source = |kind| folder.join(language.source(kind)).is_file();
            folder.join(language.manifest()).is_file() && (has_source(Kind::Handler) || has_source(Kind::Allocator))
        };
        let Some(language) = [Language::Rust, Language::Python, Language::Js].into_iter().find(is_here) else {
            return Ok(None);
        };
        let name = name_in(&folder.join(language.manifest()))?;
        Ok(Some(Project { folder, name, language }))
    }

    pub fn output(&self) -> PathBuf {
        self.folder.join(format!("{}.wasm", self.name))
    }

    /// Whether a build would only repeat the last. Cargo knows that better itself, and the other tools take seconds.
    pub fn is_built(&self) -> bool {
        let changed = |file: &Path| file.metadata().map(|file| (file.ctime(), file.ctime_nsec())).ok();
        let built = changed(&self.output());
        self.language != Language::Rust && built.is_some() && self.sources().iter().all(|file| changed(file) < built)
    }

    /// The files of which a change calls for a new build.
    pub fn sources(&self) -> Vec<PathBuf> {
        let (mut sources, mut folders) = (Vec::new(), vec![(self.folder.clone(), 0)]);
        while let Some((folder, depth)) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
                if name.starts_with('.') || name == "fairing.toml" || BUILT_FOLDERS.contains(&name.as_str()) {
                    continue;
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) && depth < DEEPEST_SOURCE {
                    folders.push((path, depth + 1));
                } else if name.rsplit_once('.').is_some_and(|(_, ending)| SOURCE_ENDINGS.contains(&ending)) {
                    sources.push(path);
                }
            }
        }
        sources
    }
}

fn name_in(manifest: &Path) -> anyhow::Result<String> {
    let text = files::read_text(manifest, MAX_MANIFEST_BYTES)?;
    let parsed = match manifest.ends_with("package.json") {
        true => serde_json::from_str::<Value>(&text).map_err(|error| anyhow!(error)),
        false => toml::from_str(&text).map_err(|error| anyhow!(error)),
    };
    let parsed = parsed.with_context(|| format!("cannot read {}", manifest.display()))?;
    let name = ["/package/name", "/project/name", "/name"].iter().find_map(|place| parsed.pointer(place)?.as_str());
    // What comes before a slash is npm's scope.
    let name = name.and_then(|name| name.rsplit('/').next()).filter(|name| !name.is_empty());
    Ok(name.with_context(|| format!("{} needs a `name`, which the plugin's file gets", manifest.display()))?.into())
}
