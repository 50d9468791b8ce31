//! `fairing page`: prints a link that signs a browser in to each host's dashboard.

use serde_json::json;

use super::{
    fleet::{Args, Fleet},
    print,
};
use crate::admin::format_login_link;

pub fn run(args: Args) -> anyhow::Result<()> {
    let fleet = Fleet::find(args)?;
    let mut failures = Vec::new();
    for (host, result) in fleet.each(|host| (host, fleet.client.create_ticket(host))) {
        match result.map(|ticket| format_login_link(host, &ticket)) {
            Ok(link) if fleet.json => print(format!("{}\n", json!({"host": host, "link": link})))?,
            Ok(link) => print(link + "\n")?,
            Err(error) => failures.push((host, error)),
        }
    }
    fleet.conclude("page", failures)
}
