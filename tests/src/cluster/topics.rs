//! Making, filling and reading topics.

use std::collections::BTreeMap;

use fairing::remoting::{
    Command, Connection, Connector, Pull, Queue, TcpConnector,
    bodies::{ConsumerData, ExpressionType, Heartbeat, Subscription},
    codes::{reply, request},
    stored::Stored,
};

use super::{Cluster, client::patiently};
use crate::{Kept, Message, Sent, block_on, unique, wait_until};

impl Cluster {
    /// A new topic on the first broker.
    pub fn topic(&self, queues: u32) -> String {
        let topic = unique("topic");
        self.set_queues(&topic, 0, queues);
        topic
    }

    /// A new topic with this many queues on each broker.
    pub fn topic_on_all_brokers(&self, queues: u32) -> String {
        let topic = unique("topic");
        (0..self.broker_addresses.len()).for_each(|broker| self.set_queues(&topic, broker, queues));
        topic
    }

    /// Creates or resizes a topic on one broker, and waits until its route says so.
    pub fn set_queues(&self, topic: &str, broker: usize, queues: u32) {
        patiently(|| block_on(self.broker(broker).create_topic(topic, queues)));
        wait_until(&format!("the route of {topic}"), || {
            let route = self.client.route(topic);
            let is_here = |(_, address): &&(Queue, &str)| *address == self.broker_addresses[broker];
            route.writable(topic).iter().filter(is_here).count() == queues as usize
        });
    }

    /// Deletes a topic on one broker, with its messages. Apache's name server keeps the route for a while.
    pub fn delete_topic(&self, topic: &str, broker: usize) {
        let broker = self.broker(broker);
        // With `timerWheelEnable=false`, Apache's broker reports an error after it has deleted the topic.
        let _ = block_on(broker.ask(Command::request(request::DELETE_TOPIC).text("topic", topic)));
        let pull = block_on(async { broker.pull(Pull::single("TOOLS_CONSUMER", &Queue::new(topic, "", 0), 0)).await });
        assert_eq!(pull.unwrap_err().code(), Some(reply::NO_SUCH_TOPIC));
    }

    /// Sorted, and empty if the topic is unknown.
    pub fn queues(&self, topic: &str) -> Vec<Queue> {
        self.client.targets(topic).0.into_iter().map(|(queue, _)| queue).collect()
    }

    /// Stores the messages one after another, so their offsets follow their order. They can be pulled on return.
    pub fn send(&self, topic: &str, messages: impl IntoIterator<Item = Message>) -> Vec<Sent> {
        let targets = self.client.targets(topic);
        assert!(!targets.is_empty(), "{topic} has no queue to send to");
        let send = |(turn, message)| block_on(async { targets.send(&message, turn).await }).unwrap();
        let sent: Vec<Sent> = messages.into_iter().enumerate().map(send).collect();
        self.wait_until_readable(topic, &sent);
        sent
    }

    /// With the first delay level.
    pub fn send_later(&self, topic: &str, message: Message) {
        let targets = self.client.targets(topic);
        block_on(async { targets.send(&message.property("DELAY", "1"), 0).await }).unwrap();
    }

    /// Waits until the first broker's replica serves all of the topic.
    pub fn wait_for_replica(&self, topic: &str) {
        let replica = self.client.connect(&self.client.route(topic).broker_datas[0].broker_addrs[&1]).unwrap();
        for (queue, end) in self.end_offsets(topic) {
            let pull = || block_on(async { replica.pull(Pull::single("TOOLS_CONSUMER", &queue, 0)).await });
            wait_until("the replica to catch up", || pull().is_ok_and(|pulled| pulled.max_offset == end));
        }
    }

    /// Apache's broker acknowledges a message before it has entered it in its queue.
    pub(crate) fn wait_until_readable(&self, topic: &str, sent: &[Sent]) {
        wait_until("the broker to index what was sent", || {
            let ends = self.end_offsets(topic);
            sent.iter().all(|sent| sent.offset < ends[&sent.queue])
        });
    }

    /// The offset that each queue's next message will get.
    pub fn end_offsets(&self, topic: &str) -> BTreeMap<Queue, i64> {
        let end =
            |(queue, broker): (Queue, Connection)| (queue.clone(), patiently(|| block_on(broker.max_offset(&queue))));
        self.client.targets(topic).0.into_iter().map(end).collect()
    }

    /// Everything in a topic, by queue and offset. Empty if the topic is unknown, as a dead-letter topic is at first.
    pub fn read(&self, topic: &str) -> Vec<Kept> {
        let (group, mut kept) = (unique("reader"), Vec::new());
        for (queue, broker) in self.client.targets(topic).0 {
            let member = join(&*self.client.connector, broker.address(), &group, topic);
            let mut offset = block_on(member.min_offset(&queue)).unwrap();
            let end = block_on(member.max_offset(&queue)).unwrap();
            while offset < end {
                let (group, queue, expression_type) = (&group, &queue, ExpressionType::Tag);
                let pull = Pull {
                    group,
                    queue,
                    offset,
                    max_messages: 32,
                    long_poll: false,
                    sub_version: 0,
                    expression_type,
                    expression: None,
                };
                let mut pulled = block_on(async { member.pull(pull).await }).unwrap();
                while !pulled.body.is_empty() {
                    kept.push(Kept::new(queue, &Stored::take(&mut pulled.body).unwrap()));
                }
                offset = pulled.next_offset;
            }
        }
        kept
    }

    /// A new connection that is a member of `group`, subscribed to all of `topic`, until it is dropped.
    pub fn join(broker_address: &str, group: &str, topic: &str) -> Connection {
        join(&TcpConnector, broker_address, group, topic)
    }

    /// The same, with the cluster's TLS and credentials.
    pub fn join_first_broker(&self, group: &str, topic: &str) -> Connection {
        join(&*self.client.connector, &self.broker_addresses[0], group, topic)
    }
}

fn join(connector: &dyn Connector, broker_address: &str, group: &str, topic: &str) -> Connection {
    let consumer = ConsumerData {
        group_name: group.into(),
        consume_type: "CONSUME_PASSIVELY".into(),
        consume_from_where: "CONSUME_FROM_FIRST_OFFSET".into(),
        subscription_data_set: vec![Subscription::tags(topic, "*")],
        ..ConsumerData::default()
    };
    let heartbeat = Heartbeat { client_id: unique("harness"), consumer_data_set: vec![consumer] };
    let connection = block_on(Connection::open(connector, broker_address, None)).unwrap();
    patiently(|| block_on(connection.heartbeat(&heartbeat)));
    connection
}
