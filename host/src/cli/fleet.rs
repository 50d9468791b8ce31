//! What the control commands share: finding the hosts, asking all at once, and reporting on each.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, ToSocketAddrs},
    thread,
};

use anyhow::{anyhow, ensure};
use serde_json::json;

use super::{Location, print};
use crate::{
    admin::{Client, Request},
    deploy::{Role, Versions},
    plugin::Digest,
    remoting::names::{self, MAX_GROUP},
    service::{ConsumerStatus, HostStatus},
    state::admin_access,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub location: Location,
    /// Admin addresses, with commas between. A DNS name stands for all of its addresses
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', env = "FAIRING_HOSTS")]
    pub hosts: Vec<String>,
    /// Print lines of JSON
    #[arg(long)]
    pub json: bool,
}

/// For a command that takes a consumer and nothing else.
#[derive(Debug, clap::Args)]
pub struct Target {
    #[arg(value_parser = consumer_name)]
    pub consumer: String,
    #[command(flatten)]
    pub fleet: Args,
}

pub struct Fleet {
    pub client: Client,
    hosts: Vec<SocketAddr>,
    pub json: bool,
}

/// What became of a command on one host. `status` is known for any host that answers, even if it refused.
pub struct Outcome {
    pub host: SocketAddr,
    pub status: Option<ConsumerStatus>,
    pub error: Option<String>,
}

impl Fleet {
    pub fn find(Args { location, hosts, json }: Args) -> anyhow::Result<Self> {
        let state = location.state_dir();
        let mut addresses = BTreeSet::new();
        for host in hosts.iter().flat_map(|list| list.split([';', ' '])).filter(|host| !host.is_empty()) {
            addresses.extend(resolve(host)?);
        }
        if hosts.is_empty() {
            addresses.insert(admin_access::find_address(&state)?);
        }
        ensure!(!addresses.is_empty(), "the list of hosts is empty; give HOST:PORT to --hosts");
        Ok(Fleet {
            client: Client::new(admin_access::find_token(Some(&state))?),
            hosts: addresses.into_iter().collect(),
            json,
        })
    }

    pub fn each<T: Send>(&self, ask: impl Fn(SocketAddr) -> T + Sync) -> Vec<T> {
        let ask = &ask;
        thread::scope(|scope| {
            let asking: Vec<_> = self.hosts.iter().map(|&host| scope.spawn(move || ask(host))).collect();
            asking.into_iter().map(|thread| thread.join().expect("asking does not panic")).collect()
        })
    }

    /// With only that `consumer`, if one is named.
    pub fn status(&self, host: SocketAddr, consumer: Option<&str>) -> Result<HostStatus, String> {
        let mut status = self.client.status(host)?;
        let known: Vec<_> = status.consumers.iter().map(|status| status.name.clone()).collect();
        status.consumers.retain(|status| consumer.is_none_or(|name| status.name == name));
        match consumer.filter(|_| status.consumers.is_empty()) {
            Some(name) => Err(format!("there is no consumer {name:?}; this host has {}", known.join(", "))),
            None => Ok(status),
        }
    }

    pub fn look(&self, host: SocketAddr, consumer: &str) -> Outcome {
        let found = self.status(host, Some(consumer)).map(|mut status| status.consumers.remove(0));
        Outcome { host, error: found.as_ref().err().cloned(), status: found.ok() }
    }

    /// Looks first, so that a wrong token or name is not found out in the middle of an upload.
    pub fn command(&self, host: SocketAddr, request: &Request) -> Outcome {
        let before = self.look(host, request.consumer);
        if before.error.is_some() {
            return before;
        }
        match self.client.control(host, request) {
            Ok(status) => Outcome { status: Some(status), ..before },
            Err(error) => Outcome { error: Some(error), ..before },
        }
    }

    pub fn command_all(
        &self,
        consumer: &str,
        command: &'static str,
        options: Vec<(&'static str, String)>,
    ) -> anyhow::Result<()> {
        let request = Request { consumer, command, options, body: &[] };
        self.report(command, self.each(|host| self.command(host, &request)))
    }

    /// Keeps a command from doing different things on hosts that missed an earlier one.
    pub fn require_agreement(
        &self,
        command: &str,
        consumer: &str,
        advice: &str,
        result: fn(&Versions) -> &Digest,
    ) -> anyhow::Result<()> {
        let statuses = self.each(|host| Some((host, self.look(host, consumer).status?)));
        let results: Vec<_> =
            statuses.iter().flatten().map(|(host, status)| (host, result(&status.versions))).collect();
        let lines: String = results.iter().map(|(host, version)| format!("\n  {host}: version {version}")).collect();
        let is_agreed = results.windows(2).all(|pair| pair[0].1 == pair[1].1);
        ensure!(
            is_agreed,
            "nothing was changed, because {command} would leave the hosts on different versions; {advice}{lines}"
        );
        Ok(())
    }

    /// Fails unless all succeeded.
    pub fn report(&self, command: &str, outcomes: Vec<Outcome>) -> anyhow::Result<()> {
        for Outcome { host, status, error } in &outcomes {
            let line = match (status.as_ref().map(summary), error) {
                _ if self.json => {
                    json!({"host": host, "ok": error.is_none(), "error": error, "consumer": status}).to_string()
                }
                (summary, None) => format!("{host}  ok      {}", summary.unwrap_or_default()),
                (summary, Some(_)) => format!("{host}  FAILED  {}", summary.unwrap_or("its version is unknown".into())),
            };
            print(line + "\n")?;
        }
        let failures = outcomes.into_iter().filter_map(|outcome| Some((outcome.host, outcome.error?)));
        self.conclude(command, failures.collect())
    }

    pub fn conclude(&self, command: &str, failures: Vec<(SocketAddr, String)>) -> anyhow::Result<()> {
        let lines: String = failures.iter().map(|(host, error)| format!("\n  {host}: {error}")).collect();
        match (&failures[..], self.hosts.len()) {
            ([], _) => Ok(()),
            ([(host, error)], 1) => Err(anyhow!("{host}: {error}")),
            (_, all) => {
                Err(anyhow!("{command} failed on {} of {all} hosts; it is safe to run it again{lines}", failures.len()))
            }
        }
    }
}

pub fn consumer_name(text: &str) -> Result<String, String> {
    names::check(text, MAX_GROUP).map(|()| text.into())
}

pub fn summary(ConsumerStatus { name, paused, versions, .. }: &ConsumerStatus) -> String {
    let mut text = format!("{name} runs version {}", versions.version);
    for running in &versions.running {
        match (running.role, &running.share) {
            (Role::Probation, _) => text += ", on probation",
            (Role::Canary, Some(share)) => text += &format!(", with the canary {} for {share}", running.version),
            _ => {}
        }
    }
    text.extend(versions.withdrawn.iter().map(|withdrawn| format!(", after {withdrawn} was rolled back")));
    text + if *paused { ", paused" } else { "" }
}

fn resolve(host: &str) -> anyhow::Result<Vec<SocketAddr>> {
    let plain = host.trim_start_matches("http://").trim_end_matches('/');
    let found =
        plain.to_socket_addrs().map_err(|error| anyhow!("cannot find the host {host:?}: {error}; write HOST:PORT"))?;
    // A host with both kinds of address is still one host.
    let (v4, v6): (Vec<_>, Vec<_>) = found.partition(SocketAddr::is_ipv4);
    Ok(if v4.is_empty() { v6 } else { v4 })
}
