//! Routes and the cluster's listing, read straight from the brokers that are up.

use super::{
    broker::Broker,
    refusal::{Outcome, Refusal, required},
};
use crate::remoting::{
    Command,
    bodies::{BrokerData, Cluster, MASTER_ID, QueueData, Route},
    codes::{reply::SUCCESS, request},
};

const CLUSTER_NAME: &str = "DefaultCluster";

pub fn handle(brokers: &[Broker], request: &Command) -> Outcome {
    let live = brokers.iter().filter(|broker| broker.is_up);
    match request.code {
        request::ROUTE => Ok(request.reply(SUCCESS).with_json(&route(live, required(request, "topic")?)?)),
        request::CLUSTER => Ok(request.reply(SUCCESS).with_body(listing(live))),
        _ => Err(Refusal::unknown_request(request)),
    }
}

fn route<'a>(brokers: impl Iterator<Item = &'a Broker>, name: &str) -> Outcome<Route> {
    let mut route = Route::default();
    for broker in brokers {
        let Ok(topic) = broker.topic(name) else { continue };
        route.broker_datas.push(broker_data(broker));
        route.queue_datas.push(QueueData {
            broker_name: broker.name.clone(),
            read_queue_nums: topic.read_queues,
            write_queue_nums: topic.write_queues,
            perm: topic.permissions,
        });
    }
    if route.broker_datas.is_empty() { Err(Refusal::no_such_topic(name)) } else { Ok(route) }
}

fn listing<'a>(brokers: impl Iterator<Item = &'a Broker>) -> String {
    let mut cluster = Cluster::default();
    for broker in brokers {
        cluster.broker_addr_table.insert(broker.name.clone(), broker_data(broker));
        cluster.cluster_addr_table.entry(CLUSTER_NAME.into()).or_default().push(broker.name.clone());
    }
    // Apache leaves integer keys bare here, and clients should meet that in tests too.
    serde_json::to_string(&cluster).expect("keys are text or integers").replace(r#"{"0":"#, "{0:")
}

fn broker_data(broker: &Broker) -> BrokerData {
    let broker_addrs = [(MASTER_ID, broker.address.clone())].into();
    BrokerData { cluster: CLUSTER_NAME.into(), broker_name: broker.name.clone(), broker_addrs }
}
