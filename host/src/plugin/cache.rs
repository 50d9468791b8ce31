//! Compiled code. It runs outside the sandbox, so it is read only from where no other user can write.

use std::{
    fs::{File, Metadata},
    hash::{DefaultHasher, Hash, Hasher},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, anyhow};
use rustix::fs::{Mode, OFlags, openat};
use sha2::{Digest as _, Sha256};
use wasmtime::{Engine, component::Component};

use super::Digest;
use crate::files;

const KEPT: usize = 32;

/// The location of one version's code, in a directory whose owner and mode are safe.
pub struct Entry {
    /// The handle that was checked, so that replacing the directory afterwards has no effect on what is read.
    directory: File,
    name: String,
    path: PathBuf,
}

impl Entry {
    pub fn open(directory_path: &Path, engine: &Engine, digest: &Digest) -> anyhow::Result<Self> {
        let directory =
            File::open(directory_path).with_context(|| format!("cannot open {}", directory_path.display()))?;
        check_permissions(&directory.metadata()?).map_err(|problem| {
            anyhow!("{} {problem}; delete it, and it is created again with mode 700", directory_path.display())
        })?;
        let mut settings = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut settings);
        let name = format!("{}-{:016x}", digest.full(), settings.finish());
        Ok(Entry { directory, path: directory_path.join(&name), name })
    }

    pub fn read(&self, engine: &Engine) -> Option<Component> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(openat(&self.directory, &self.name, flags, Mode::empty()).ok()?);
        if let Err(problem) = check_permissions(&file.metadata().ok()?) {
            tracing::warn!("{} {problem}, so the plugin is compiled again", self.path.display());
            return None;
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (compiled, _) =
            bytes.split_last_chunk::<32>().filter(|(compiled, sum)| Sha256::digest(compiled)[..] == sum[..])?;
        // Marks it as used, for `keep_newest`.
        let _ = file.set_modified(SystemTime::now());
        // SAFETY: only this user or root can have written the file, and the checksum shows that it is complete.
        unsafe { Component::deserialize(engine, compiled) }.ok()
    }

    pub fn write(&self, component: &Component) -> anyhow::Result<()> {
        let mut bytes = component.serialize()?;
        bytes.extend(Sha256::digest(&bytes));
        // Not synced: an entry that a crash damages fails its checksum and is rebuilt.
        files::replace(&self.path, &bytes, files::Durability::Lazy)?;
        Ok(files::keep_newest(self.path.parent().context("a directory")?, KEPT)?)
    }
}

fn check_permissions(metadata: &Metadata) -> Result<(), String> {
    check_owner_and_mode(metadata.uid(), metadata.mode(), rustix::process::geteuid().as_raw())
}

fn check_owner_and_mode(owner_uid: u32, mode: u32, process_uid: u32) -> Result<(), String> {
    if owner_uid != process_uid && owner_uid != 0 {
        return Err(format!("belongs to another user (uid {owner_uid})"));
    }
    if mode & 0o022 != 0 {
        return Err(format!("is writable by other users (mode {:o})", mode & 0o777));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_owner_and_mode;

    #[test]
    fn only_this_user_or_root_may_own_or_write_compiled_code() {
        let is_safe = |(owner_uid, mode, process_uid)| check_owner_and_mode(owner_uid, mode, process_uid).is_ok();
        assert_eq!([(1000, 0o700, 1000), (1000, 0o644, 1000), (0, 0o755, 1000)].map(is_safe), [true; 3]);
        let unsafe_cases = [(1001, 0o700, 1000), (1000, 0o700, 0), (1000, 0o770, 1000), (0, 0o1777, 1000)];
        assert_eq!(unsafe_cases.map(is_safe), [false; 4]);
    }
}
