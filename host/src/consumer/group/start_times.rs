//! When a group first started on each topic. A queue with no offset begins at the first message stored since then.
//!
//! The time is stored with the initial offsets. A broker drops those when the topic is deleted, so every member also
//! copies the time to the retry topic, which exists only from the first heartbeat on.

use futures_util::future::try_join_all;

use super::masters::Masters;
use crate::{
    consumer::{Start, context::FROM_BEGINNING},
    remoting::{Connection, Queue, Result, reserved_ids},
};

/// What the reachable brokers have stored for one topic.
#[derive(Default)]
pub struct StoredStartTime {
    pub with_offsets: Option<i64>,
    /// Proves that a member has joined with this topic.
    pub copy: Option<i64>,
}

/// `now_millis` is taken before the ends of the queues are read.
pub fn choose_start_time(start: Option<Start>, now_millis: i64) -> i64 {
    let time = match start {
        Some(Start::First) => FROM_BEGINNING,
        Some(Start::Time { unix_millis }) => unix_millis.min(now_millis),
        Some(Start::Last) | None => now_millis,
    };
    time.max(FROM_BEGINNING)
}

/// Where the time is stored with the initial offsets of `topic` on `broker`.
pub fn get_start_record(topic: &str, broker: &str) -> Queue {
    Queue::new(topic, broker, reserved_ids::START_TIME)
}

/// Where a broadcasting host finds it in its state directory, whichever brokers are up.
pub fn get_local_start_record(topic: &str) -> Queue {
    get_start_record(topic, "")
}

/// Of differing times it returns the earliest, which skips the least.
pub async fn read_start_time(masters: &Masters, group: &str, topic: &str) -> Result<StoredStartTime> {
    let read_both = async |(broker, connection): (&str, &Connection)| {
        let record = get_start_record(topic, broker);
        let copy = reserved_ids::get_start_time_copy(group, topic, broker);
        tokio::try_join!(connection.read_reserved_value(group, &record), connection.read_reserved_value(group, &copy))
    };
    let reads: Vec<_> = masters.list_connections().map(read_both).collect();
    let times = try_join_all(reads).await?;
    Ok(StoredStartTime {
        with_offsets: times.iter().filter_map(|(time, _)| *time).min(),
        copy: times.iter().filter_map(|(_, time)| *time).min(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_time_is_never_in_the_future_and_never_zero() {
        let time = |unix_millis| Some(Start::Time { unix_millis });
        let starts = [Some(Start::First), Some(Start::Last), None, time(500), time(2000), time(-5)];
        assert_eq!(starts.map(|start| choose_start_time(start, 1000)), [1, 1000, 1000, 500, 1000, 1]);
    }
}
