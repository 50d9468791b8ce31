//! Reading and writing whole files safely.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::anyhow;
use bytesize::ByteSize;
use tempfile::NamedTempFile;

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// Survives the end of the process.
    Lazy,
    /// Survives a power cut too.
    Synced,
}

/// A reader sees the old content or the new, never a part. Only the owner may read the file.
pub fn replace(path: &Path, bytes: &[u8], durability: Durability) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    if durability == Durability::Synced {
        draft.as_file().sync_data()?;
    }
    draft.persist(path)?;
    if durability == Durability::Synced { File::open(folder)?.sync_all() } else { Ok(()) }
}

pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is larger than the limit of {}", ByteSize(limit as u64))));
    }
    Ok(bytes)
}

/// Without a byte order mark.
pub fn read_text(path: &Path, limit: usize) -> anyhow::Result<String> {
    let name = path.display();
    let bytes = read_at_most(path, limit).map_err(|error| anyhow!("cannot read {name}: {error}"))?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let mut text = text.ok_or_else(|| anyhow!("{name} is not UTF-8 text; save it as UTF-8"))?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

pub fn let_all_read(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
}

pub fn keep_newest(folder: &Path, count: usize) -> io::Result<()> {
    let dated = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(dated).collect();
    files.sort();
    files.iter().rev().skip(count).try_for_each(|(_, path)| match fs::remove_file(path) {
        // Another process that shares the folder was quicker.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    })
}
