//! `fairing new`: a plugin project.

use std::path::PathBuf;

use super::print;
use crate::{
    kit::{Language, Project},
    plugin::Kind,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder to make, whose name the plugin, its group and its topic get
    name: PathBuf,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Language::Rust)]
    lang: Language,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Kind::Handler)]
    kind: Kind,
}

pub fn run(Args { name, lang, kind }: Args) -> anyhow::Result<()> {
    let project = Project::create(&name, lang, kind)?;
    let (source, install) = (project.folder.join(lang.source(kind)), lang.install_command());
    print(format!(
        "The {kind} is in {}. Next:\n\n  cd {}\n  {install}\n  fairing dev\n",
        source.display(),
        name.display()
    ))
}
