//! How commands find a running host and prove that they may control it.

use std::{
    env, fs, io,
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

use crate::files::{self, Durability};

pub const TOKEN_VARIABLE: &str = "FAIRING_ADMIN_TOKEN";
const TOKEN_FILE: &str = "admin-token";
/// In the part of the folder that `dev` has for itself.
pub(super) const EMBEDDED_BROKER_FILE: &str = "dev/name-server";
const ADDRESS_FILE: &str = "admin-address";

/// From the environment, or else from the state folder.
pub fn find_token(state: Option<&Path>) -> anyhow::Result<Option<String>> {
    let given = |text: String| Some(text.trim().to_owned()).filter(|token| !token.is_empty());
    let stored = || fs::read_to_string(state?.join(TOKEN_FILE)).ok().and_then(given);
    let token = env::var(TOKEN_VARIABLE).ok().and_then(given).or_else(stored);
    let fits_a_header = token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic());
    ensure!(fits_a_header, "the admin token may hold only printable ASCII with no spaces; change {TOKEN_VARIABLE}");
    Ok(token)
}

/// With no folder to keep it in, nobody learns the new token, and so nothing can be changed.
pub fn find_or_create_token(state: Option<&Path>) -> anyhow::Result<String> {
    if let Some(token) = find_token(state)? {
        return Ok(token);
    }
    let token = generate_secret()?;
    if let Some(Err(error)) =
        state.map(|state| files::replace(&state.join(TOKEN_FILE), token.as_bytes(), Durability::Lazy))
    {
        tracing::warn!("cannot store the admin token: {error}; set {TOKEN_VARIABLE} to control this host");
    }
    Ok(token)
}

pub fn generate_secret() -> anyhow::Result<String> {
    Ok(format!("{:016x}{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?, getrandom::u64()?))
}

pub fn find_address(state: &Path) -> anyhow::Result<SocketAddr> {
    let address = fs::read_to_string(state.join(ADDRESS_FILE)).ok().and_then(|text| text.trim().parse().ok());
    address.with_context(|| {
        format!(
            "no host is running with the state folder {}; start one with `fairing run`, give another's -c or --state-dir, or use --hosts",
            state.display()
        )
    })
}

/// Of a running `fairing dev`. One that was killed leaves the file, and nothing that answers there.
pub fn find_embedded_broker(state: &Path) -> Option<String> {
    let address: SocketAddr = fs::read_to_string(state.join(EMBEDDED_BROKER_FILE)).ok()?.trim().parse().ok()?;
    let answers = |address: SocketAddr| address.ip().is_loopback() && TcpStream::connect(address).is_ok();
    (answers(address) && find_address(state).is_ok_and(answers)).then(|| address.to_string())
}

pub fn publish_embedded_broker(state: &Path, address: &str) -> io::Result<PublishedAddress> {
    publish(state.join(EMBEDDED_BROKER_FILE), address)
}

/// Withdrawn when dropped.
pub struct PublishedAddress(PathBuf);

pub fn publish_address(state: &Path, address: SocketAddr) -> io::Result<PublishedAddress> {
    publish(state.join(ADDRESS_FILE), &address.to_string())
}

fn publish(file: PathBuf, address: &str) -> io::Result<PublishedAddress> {
    files::replace(&file, address.as_bytes(), Durability::Lazy).map(|()| PublishedAddress(file))
}

impl Drop for PublishedAddress {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
