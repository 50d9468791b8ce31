//! Pull mode, and `fairing tail` on top of it.

use std::time::Duration;

use fairing::pull::{Position, PullConsumer};
use fairing_tests::{Cluster, Codec, Message, Workshop, block_on, java, on_both_brokers, unique};

on_both_brokers!(
    a_pull_consumer_seeks_polls_in_order_and_goes_on_from_its_commit,
    tail_reads_from_a_position_with_a_filter_and_leaves_no_trace,
    tail_follows_and_ends_quietly_when_its_reader_has_had_enough,
);

fn a_pull_consumer_seeks_polls_in_order_and_goes_on_from_its_commit(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(
        &topic,
        Message::numbered(3000).zip(["a", "b", "c"].iter().cycle()).map(|(message, tag)| message.tag(tag)),
    );
    let offsets = async |consumer: &mut PullConsumer, count: usize| {
        let mut offsets = Vec::new();
        while offsets.len() < count {
            offsets
                .extend(consumer.poll(Duration::from_secs(60)).await.unwrap().iter().map(|message| message.offset()));
        }
        offsets
    };
    let position = block_on(async {
        let mut consumer = PullConsumer::connect(&cluster.access, &group).await.unwrap();
        let queues = consumer.queues(&topic).await.unwrap();
        consumer.assign(queues.clone(), "a || c");
        assert!(offsets(&mut consumer, 2000).await.into_iter().eq((0..3000).filter(|offset| offset % 3 != 1)));
        assert!(consumer.poll(Duration::from_millis(50)).await.unwrap().is_empty());
        consumer.seek(&queues[0], Position::Offset(2000)).await.unwrap();
        offsets(&mut consumer, 1).await;
        consumer.seek(&queues[0], Position::Offset(100)).await.unwrap();
        assert_eq!(offsets(&mut consumer, 1).await[0], 101);
        consumer.commit().await.unwrap();

        let (mut next, position) =
            (PullConsumer::connect(&cluster.access, &group).await.unwrap(), consumer.position(&queues[0]));
        next.assign(queues, "*");
        assert_eq!(Some(offsets(&mut next, 1).await[0]), position);
        position.unwrap()
    });
    assert!(cluster.stored_offsets(&group, &topic).into_values().eq([position]) && cluster.members(&group).is_empty());
}

fn beside(cluster: &Cluster) -> Workshop {
    let mut workshop = Workshop::empty();
    workshop.variables.push(("NAMESRV_ADDR", cluster.name_server().into()));
    workshop
}

fn tail_reads_from_a_position_with_a_filter_and_leaves_no_trace(cluster: &Cluster) {
    let (topic, workshop) = (cluster.topic_on_all_brokers(2), beside(cluster));
    cluster.send(&topic, Message::numbered(400).map(|message| message.tag("old")));
    let long = "long ".repeat(2000);
    let time = workshop.run("date -u +%FT%T.%3NZ").output().trim().to_owned();
    java::produce(
        cluster,
        &topic,
        Codec::Zlib,
        [Message::new(long.clone()).tag("Aa"), Message::new("\u{1b}[2J").tag("BB")],
    );
    let tail = |arguments: &str| workshop.run(&format!("fairing tail {topic} --no-follow {arguments}"));

    assert_eq!(
        ["", "--from first", "--from first --count 7", "--from 90 --queue broker-2/1"]
            .map(|more| tail(more).line_count()),
        [0, 402, 7, 10]
    );
    let found = tail("--from first --tag Aa --json").json();
    assert!(found.len() == 1 && found[0]["body"] == long);
    let late = tail(&format!("--from {time} --tag 'Aa || BB'")).output();
    assert!(late.lines().count() == 2 && late.contains("\\u{1b}[2J") && !late.contains('\u{1b}'));
    assert!(
        cluster.stored_offsets("TOOLS_CONSUMER", &topic).is_empty() && cluster.members("TOOLS_CONSUMER").is_empty()
    );
    assert!(workshop.refusal("fairing tail no-such-topic").contains("does not exist"));
}

fn tail_follows_and_ends_quietly_when_its_reader_has_had_enough(cluster: &Cluster) {
    let (topic, workshop) = (cluster.topic(2), beside(cluster));
    let follower = workshop.spawn(&format!("exec fairing tail {topic} --from first --json"));
    for count in 1..=3 {
        cluster.send(&topic, Message::numbered(1));
        follower.wait_for_deliveries(count);
    }
    for _ in 0..2 {
        let piped = workshop.run(&format!("(fairing tail {topic} --from first; echo $? >&2) | head -1"));
        assert_eq!((piped.line_count(), piped.log().as_str()), (1, "0\n"));
        cluster.send(&topic, (0..1000).map(|_| Message::stamped()));
    }
}
