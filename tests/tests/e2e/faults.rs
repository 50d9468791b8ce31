//! The faults that scenarios inject do what they say on both brokers.

use std::time::Duration;

use fairing::remoting::{
    Command, Connection, Error, TcpConnector,
    bodies::Route,
    codes::{reply, request},
};
use fairing_tests::{Action, Cluster, Message, Proxy, block_on, on_both_brokers, unique, wait_until};

on_both_brokers!(a_proxy_refuses_swallows_mutes_delays_and_disconnects);

fn a_proxy_refuses_swallows_mutes_delays_and_disconnects(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    cluster.send(&topic, Message::numbered(5));
    let name_server = block_on(Connection::open(&TcpConnector, proxy.name_server(), None)).unwrap();
    let route = block_on(name_server.ask(Command::request(request::ROUTE).text("topic", &topic))).unwrap();
    let route: Route = route.json().unwrap();
    let (queue, address) = route.writable(&topic).remove(0);
    let broker = Cluster::join(address, &group, &topic);
    let stored = || cluster.stored_offsets(&group, &topic).get(&queue).copied();
    let commit = |offset: i64, limit| {
        let request = Command::request(request::UPDATE_OFFSET).text("consumerGroup", &group).text("topic", &topic);
        block_on(broker.call(request.number("queueId", queue.id).number("commitOffset", offset), limit))
    };
    let (brief, long) = (Duration::from_millis(100), Duration::from_secs(60));

    proxy.refuse(request::UPDATE_OFFSET, reply::BUSY);
    assert_eq!(commit(1, long).unwrap().code, reply::BUSY);
    proxy.swallow(request::UPDATE_OFFSET);
    assert!(matches!(commit(2, brief), Err(Error::Timeout { .. })));
    wait_until("both commits", || proxy.requests(request::UPDATE_OFFSET) == 2);
    assert_eq!(stored(), None);

    proxy.set_hook(|_| Action::DropReply);
    assert!(matches!(commit(3, brief), Err(Error::Timeout { .. })));
    wait_until("the unanswered commit", || stored() == Some(3));

    proxy.set_hook(move |_| Action::Delay(brief));
    assert_eq!((commit(4, long).unwrap().code, stored()), (reply::SUCCESS, Some(4)));

    proxy.disconnect();
    cluster.wait_for_members(&group, 0);
}
