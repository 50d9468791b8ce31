//! Queue ids that no topic has. A broker keeps a lock or an offset for any id, and its tools show none of these.
//!
//! Hosts of different releases share them, so an id never changes its meaning.

use super::{
    Queue,
    names::{java_hash, retry_topic},
};

/// Lock on a subscribed topic: held while a member stores the group's initial offsets.
pub const INITIAL_OFFSETS_LOCK: i32 = -1;
/// Lock on the retry topic: held once every member has reconnected to a broker that lost its locks.
pub const LOCK_RECOVERY_LOCK: i32 = -2;
/// Lock on the retry topic: held by a running redrive.
pub const REDRIVE_LOCK: i32 = -3;
/// Offsets on the retry topic: which dead letters have been redriven. The slots take the ids from the first one up.
pub const REDRIVE_WATERMARK_TIME: i32 = 999_998;
pub const REDRIVE_WATERMARK_OFFSET: i32 = 999_999;
pub const REDRIVE_LOG_WATERMARK: i32 = 1_000_000;
pub const REDRIVE_FIRST_SLOT: i32 = 1_000_001;
/// Offset on a subscribed topic: the group's start time, on each broker that got initial offsets.
pub const START_TIME: i32 = 2_000_000;

// These three are added to the id of a real queue, which is below 65,536.
const RECLAIM_LOCK: i32 = 100_000;
const CHECKPOINT: i32 = 3_000_000;
const OWNER_HEARTBEAT: i32 = 4_000_000;

const START_TIME_COPIES: i32 = 1 << 30;

/// Lock: held by the allocated owner of `queue` while it waits for a member that has adopted it.
pub fn get_reclaim_lock(queue: &Queue) -> Queue {
    Queue { id: RECLAIM_LOCK + queue.id, ..queue.clone() }
}

/// Offset: the store time of a message that the group has pulled from `queue`.
pub fn get_checkpoint(queue: &Queue) -> Queue {
    Queue { id: CHECKPOINT + queue.id, ..queue.clone() }
}

/// Offset: when the holder of the lock of `queue` last renewed or released it.
pub fn get_owner_heartbeat(queue: &Queue) -> Queue {
    Queue { id: OWNER_HEARTBEAT + queue.id, ..queue.clone() }
}

/// Offset on the retry topic: a copy of the start time of `group` on `topic`, which outlives a deletion of `topic`.
pub fn get_start_time_copy(group: &str, topic: &str, broker: &str) -> Queue {
    Queue::new(&retry_topic(group), broker, START_TIME_COPIES | java_hash(topic) & (START_TIME_COPIES - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ids_are_a_wire_format() {
        let queue = Queue::new("t", "b", 7);
        let ids = [get_reclaim_lock(&queue).id, get_checkpoint(&queue).id, get_owner_heartbeat(&queue).id];
        assert_eq!(ids, [100_007, 3_000_007, 4_000_007]);
        assert_eq!(get_start_time_copy("g", "t", "b"), Queue::new("%RETRY%g", "b", (1 << 30) + 116));
    }
}
