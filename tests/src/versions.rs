//! Plugins that differ from the built ones, made by editing their bytes.

use std::fs;

use sha2::{Digest, Sha256};

use crate::plugin;

const MARK: &str = "PROBE-STAMP:";

/// The probe with its own label. A command after the label, as in `v2 panic`, takes the place of every body's.
pub fn probe(stamp: &str) -> Vec<u8> {
    edited("probe", &format!("{MARK}{}", " ".repeat(stamp.len())), &format!("{MARK}{stamp}"))
}

/// Replaces every `old` with a `new` of the same length.
pub fn edited(name: &str, old: &str, new: &str) -> Vec<u8> {
    let mut bytes = fs::read(plugin(name)).unwrap();
    let places: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(old.as_bytes())).collect();
    assert!(!places.is_empty(), "{name} does not hold {old:?}");
    places.into_iter().for_each(|at| bytes[at..at + old.len()].copy_from_slice(new.as_bytes()));
    bytes
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
