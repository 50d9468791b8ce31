//! Writes a new project. The SDKs are on no registry, so each project gets a copy of its own from inside the binary.

use std::{fs, io, path::Path};

use anyhow::{Context, ensure};
use include_dir::{Dir, include_dir};

use super::{Language, Project};
use crate::plugin::Kind;

static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates");
static SDKS: Dir = include_dir!("$CARGO_MANIFEST_DIR/sdk");
static WIT: Dir = include_dir!("$CARGO_MANIFEST_DIR/wit");

const LONGEST_NAME: usize = 64;

impl Language {
    fn key(self) -> &'static str {
        match self {
            Language::Rust => "rust",
            Language::Python => "python",
            Language::Js => "js",
        }
    }

    fn unit_test_command(self) -> &'static str {
        match self {
            Language::Rust => "cargo test",
            Language::Python => "python3 -m unittest",
            Language::Js => "npm test",
        }
    }
}

impl Project {
    /// The last part of `folder` is its name.
    pub fn create(folder: &Path, language: Language, kind: Kind) -> anyhow::Result<Self> {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        ensure!(
            is_plain && name.len() <= LONGEST_NAME && name != "fairing-sdk",
            "{name:?} cannot name a project, its group and its topic; use up to {LONGEST_NAME} of a-z, A-Z, 0-9, _ and \
             -, starting with a letter"
        );
        let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "{} is already there and is not an empty folder; choose another name", folder.display());

        let project = Project { folder: folder.into(), name, language };
        let blanks = [
            ("{{name}}", project.name.as_str()),
            ("{{source}}", &language.source(kind)),
            ("{{sdk}}", language.sdk_folder()),
            ("{{install}}", language.install_command()),
            ("{{unit_test}}", language.unit_test_command()),
        ];
        let layers = ["all".into(), kind.to_string()].map(|layer| [format!("{}/{layer}", language.key()), layer]);
        for layer in layers.as_flattened() {
            copy(TEMPLATES.get_dir(layer).expect("a template"), folder, &blanks)
                .with_context(|| format!("cannot write to {}", folder.display()))?;
        }
        project.write_sdk().map(|()| project)
    }

    pub fn write_sdk(&self) -> anyhow::Result<()> {
        let (sdk, to) =
            (SDKS.get_dir(self.language.key()).expect("an SDK"), self.folder.join(self.language.sdk_folder()));
        let written = copy(sdk, &to, &[]).and_then(|()| copy(&WIT, &to.join("wit"), &[]));
        written.with_context(|| format!("cannot write to {}", to.display()))
    }
}

/// The ending `.in` keeps cargo and git from acting on a template, and is dropped.
fn copy(from: &Dir, to: &Path, blanks: &[(&str, &str)]) -> io::Result<()> {
    fs::create_dir_all(to)?;
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    for file in from.files() {
        let text = String::from_utf8_lossy(file.contents()).into_owned();
        let text = blanks.iter().fold(text, |text, (blank, value)| text.replace(blank, value));
        fs::write(to.join(name(file.path()).trim_end_matches(".in")), text)?;
    }
    let mut folders = from.dirs().filter(|folder| !folder.path().ends_with("__pycache__"));
    folders.try_for_each(|folder| copy(folder, &to.join(name(folder.path())), blanks))
}
