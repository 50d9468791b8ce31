//! One consumer's stored versions: a file for each, and a record of which is which.

use std::{fs, io, path::PathBuf};

use serde::{Serialize, de::DeserializeOwned};

use super::create_private;
use crate::{
    files::{self, Durability},
    plugin::Digest,
};

const RECORD: &str = "record.json";

#[derive(Clone)]
pub struct Shelf {
    pub folder: PathBuf,
}

impl Shelf {
    pub(super) fn new(folder: PathBuf) -> Self {
        Shelf { folder }
    }

    /// `None` if it is missing or damaged.
    pub fn version(&self, digest: &Digest) -> Option<Vec<u8>> {
        fs::read(self.file_of(digest)).ok().filter(|bytes| Digest::of(bytes) == *digest)
    }

    pub fn store_version(&self, digest: &Digest, bytes: &[u8], durability: Durability) -> io::Result<()> {
        create_private(&self.folder)?;
        let file = self.file_of(digest);
        if fs::read(&file).is_ok_and(|stored| stored == bytes) {
            Ok(())
        } else {
            files::replace(&file, bytes, durability)
        }
    }

    pub fn record<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        match fs::read(self.folder.join(RECORD)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Ok(serde_json::from_slice(&bytes?)?),
        }
    }

    /// The record is replaced in one step, after the versions that it names are stored and before any other is
    /// removed, so a crash at any point leaves the old state or the new.
    pub fn store_record(&self, record: &impl Serialize, named: &[Digest]) -> io::Result<()> {
        create_private(&self.folder)?;
        let file = self.folder.join(RECORD);
        let record = serde_json::to_vec_pretty(record)?;
        if !fs::read(&file).is_ok_and(|stored| stored == record) {
            files::replace(&file, &record, Durability::Synced)?;
        }
        let kept: Vec<_> = named.iter().map(|digest| self.file_of(digest)).chain([file]).collect();
        for unused in
            fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path()).filter(|path| !kept.contains(path))
        {
            let _ = fs::remove_file(unused);
        }
        Ok(())
    }

    fn file_of(&self, digest: &Digest) -> PathBuf {
        self.folder.join(format!("{}.wasm", digest.full()))
    }
}
