//! The built-in strategies give the same answers as the Java client's own classes.

use std::collections::BTreeSet;

use fairing::{
    consumer::allocation::{GroupView, Strategy},
    remoting::Queue,
};
use fairing_tests::java;
use fastrand::Rng;
use serde_json::json;

const BROKERS: [&str; 8] = ["a", "b-10", "b-9", "east@1", "east@2", "west@1@", "east@x@y", "@east"];
const HOSTS: [&str; 6] = ["10.0.0.10", "10.0.0.9", "Pod", "pod", "\u{FF21}", "\u{1F600}"];

#[test]
fn generated_groups_are_divided_as_java_divides_them() {
    let mut random = Rng::with_seed(1);
    let (mut questions, mut expected) = (String::new(), Vec::new());
    for _ in 0..300 {
        let brokers = random.usize(1..=BROKERS.len());
        let brokers = random.choose_multiple(BROKERS, brokers).into_iter();
        let queues: Vec<_> =
            brokers.flat_map(|broker| (0..random.i32(1..14)).map(move |id| Queue::new("t", broker, id))).collect();
        let members = 0..random.usize(1..20);
        let members: Vec<_> =
            members.map(|_| format!("{}@{}", random.choice(HOSTS).unwrap(), random.u8(..20))).collect();
        let (own, virtual_nodes) = (random.choice(&members).unwrap(), random.u32(1..20));
        let listed: BTreeSet<_> = queues.iter().filter(|_| random.bool()).cloned().collect();
        let rooms: BTreeSet<_> = ["east", "west"].map(String::from).into();

        let view = GroupView::new("g", queues.clone(), members.clone());
        let position = view.members.iter().position(|member| member.id == *own).unwrap();
        let strategies = [
            Strategy::Average,
            Strategy::Circle,
            Strategy::ConsistentHash { virtual_nodes },
            Strategy::MachineRoom { rooms: rooms.clone() },
            Strategy::Config { queues: listed.clone() },
        ];
        for strategy in strategies {
            let question = json!({"strategy": strategy.name(), "queues": queues, "members": members, "own": own,
                "virtual_nodes": virtual_nodes, "rooms": rooms, "listed": listed});
            questions += &format!("{question}\n");
            let ours: BTreeSet<_> =
                strategy.assign(&view, position)[position].iter().map(|&index| view.queues[index].clone()).collect();
            expected.push((question, ours));
        }
    }
    let answers = java::run(&["-Dfile.encoding=UTF-8".into()], &["Allocate"], &questions);
    assert_eq!(answers.len(), expected.len());
    for ((question, ours), answer) in expected.into_iter().zip(answers) {
        assert_eq!(ours, serde_json::from_value(answer).unwrap(), "{question}");
    }
}
