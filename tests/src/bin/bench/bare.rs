//! The limit: a pipelined puller that looks at nothing but the length of each reply.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use fairing::remoting::{Command, codes::request, frame};
use fairing_tests::{Cluster, unique};

const IN_FLIGHT: usize = 256;
const PER_REPLY: usize = 32;
/// Less than 32 bodies, so a shorter reply cannot be a full one.
const SHORTEST_FULL_REPLY: usize = PER_REPLY * 256;

/// Prints its count as the other contenders do.
pub fn pull(broker: &str, topic: &str, queues: usize, messages: usize) {
    let group = unique("group");
    let _member = Cluster::join(broker, &group, topic);
    let mut socket = TcpStream::connect(broker).unwrap();
    socket.set_nodelay(true).unwrap();
    let pulls = messages / queues / (2 * PER_REPLY) * 2 * queues;
    let (mut input, mut output) = (vec![0; 1 << 20], Vec::new());
    let (mut asked, mut answered, mut filled, mut printed_at) = (0, 0, 0, Instant::now());
    while answered < pulls {
        while asked < pulls.min(answered + IN_FLIGHT) {
            let pull = Command::request(request::PULL).text("consumerGroup", &group).text("topic", topic);
            let pull = pull.number("queueId", asked % queues).number("queueOffset", asked / queues * PER_REPLY);
            let zeros = ["sysFlag", "commitOffset", "suspendTimeoutMillis", "subVersion"];
            let pull = zeros.iter().fold(pull.number("maxMsgNums", PER_REPLY), |pull, key| pull.text(key, "0"));
            frame::encode(&Command { opaque: asked as i32, ..pull }, &mut output);
            asked += 1;
        }
        socket.write_all(&output).unwrap();
        output.clear();
        filled += socket.read(&mut input[filled..]).ok().filter(|&count| count > 0).expect("the broker stays");
        let mut rest = &input[..filled];
        while let Some(length) = rest
            .first_chunk()
            .map(|length| 4 + u32::from_be_bytes(*length) as usize)
            .filter(|&length| length <= rest.len())
        {
            assert!(length >= SHORTEST_FULL_REPLY, "a short reply: the backlog is no longer in the broker's memory");
            (rest, answered) = (&rest[length..], answered + 1);
        }
        let used = filled - rest.len();
        input.copy_within(used..filled, 0);
        filled -= used;
        if printed_at.elapsed() >= Duration::from_millis(20) || answered == pulls {
            println!("{}", answered * PER_REPLY);
            printed_at = Instant::now();
        }
    }
    // It is measured from outside, and then killed.
    std::thread::park();
}
