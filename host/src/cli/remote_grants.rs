//! Keeps `dev` and `test`, which run sample messages, away from servers on other machines.

use std::net::IpAddr;

use anyhow::bail;
use url::Url;

use crate::{
    config::ConsumerConfig,
    plugin::grants::{Grants, SqlAddress},
};

#[derive(Debug, clap::Args)]
#[group(id = "remote_grants")]
pub struct Args {
    /// Let the samples reach granted databases and servers that are not on this machine
    #[arg(long)]
    allow_remote: bool,
}

impl Args {
    /// Judges by the configuration alone, and so neither resolves a name nor connects.
    pub fn check_grants(&self, consumer: &ConsumerConfig) -> anyhow::Result<()> {
        let remote_grants = list_remote_grants(&consumer.handler.setup.grants);
        if !self.allow_remote && !remote_grants.is_empty() {
            bail!(
                "the sample messages of {} would reach servers that are not on this machine: {}; grant servers on \
                 localhost instead, or give --allow-remote",
                consumer.spec.name,
                remote_grants.join(", ")
            );
        }
        Ok(())
    }
}

/// A database's host is left out, since in a malformed URL it may be part of the password.
fn list_remote_grants(grants: &Grants) -> Vec<String> {
    let mut remote_grants = Vec::new();
    for (name, database) in &grants.sql {
        let hosts = match database {
            SqlAddress::Postgres(address) | SqlAddress::MySql(address) => address.list_hosts(),
            SqlAddress::Sqlite(_) => Vec::new(),
        };
        if !hosts.iter().all(|host| is_local_host(host)) {
            remote_grants.push(format!("`allow.sql.{name}`"));
        }
    }
    for (name, server) in &grants.redis {
        if !server.address.list_hosts().iter().all(|host| is_local_host(host)) {
            remote_grants.push(format!("`allow.redis.{name}`"));
        }
    }
    for grant in &grants.http {
        if !Url::parse(&grant.origin).is_ok_and(|url| url.host_str().is_some_and(is_local_host)) {
            remote_grants.push(format!("{} in `allow.http`", grant.origin));
        }
    }
    remote_grants
}

/// `host` is a name, an IP address or the path of a Unix socket.
fn is_local_host(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.starts_with('/') || host.trim_end_matches('.').eq_ignore_ascii_case("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::is_local_host;

    #[test]
    fn only_loopback_and_unix_sockets_are_local() {
        for host in
            ["localhost", "LOCALHOST.", "127.0.0.1", "127.8.9.1", "[::1]", "::ffff:127.0.0.1", "/run/postgresql"]
        {
            assert!(is_local_host(host), "{host}");
        }
        for host in ["db", "localhost.example", "127.0.0.1.example", "192.0.2.1", "[2001:db8::1]", ""] {
            assert!(!is_local_host(host), "{host}");
        }
    }
}
