//! The numbers by which requests and replies are known.

pub mod request {
    pub const SEND_LONG_NAMES: i32 = 10;
    pub const PULL: i32 = 11;
    pub const QUERY_OFFSET: i32 = 14;
    pub const UPDATE_OFFSET: i32 = 15;
    pub const CREATE_TOPIC: i32 = 17;
    pub const RUNTIME_INFO: i32 = 28;
    pub const OFFSET_BY_TIME: i32 = 29;
    pub const MAX_OFFSET: i32 = 30;
    pub const MIN_OFFSET: i32 = 31;
    pub const VIEW_MESSAGE: i32 = 33;
    pub const HEARTBEAT: i32 = 34;
    pub const UNREGISTER: i32 = 35;
    pub const SEND_BACK: i32 = 36;
    pub const MEMBER_LIST: i32 = 38;
    pub const MEMBERS_CHANGED: i32 = 40;
    pub const LOCK: i32 = 41;
    pub const UNLOCK: i32 = 42;
    pub const CHECK_FILTER: i32 = 46;
    pub const ROUTE: i32 = 105;
    pub const CLUSTER: i32 = 106;
    pub const CREATE_GROUP: i32 = 200;
    pub const LIVE_GROUP: i32 = 203;
    pub const CONSUME_STATS: i32 = 208;
    pub const DELETE_TOPIC: i32 = 215;
    pub const RESET_MEMBER: i32 = 220;
    pub const MEMBER_OFFSETS: i32 = 221;
    pub const RESET_GROUP: i32 = 222;
    pub const RUNNING_INFO: i32 = 307;
    pub const CONSUME_DIRECTLY: i32 = 309;
    pub const SEND: i32 = 310;
    pub const SEND_BATCH: i32 = 320;
    pub const GROUP_CONFIG: i32 = 352;
}

pub mod reply {
    pub const SUCCESS: i32 = 0;
    pub const SYSTEM_ERROR: i32 = 1;
    pub const BUSY: i32 = 2;
    pub const UNKNOWN_REQUEST: i32 = 3;
    pub const FLUSH_TIMEOUT: i32 = 10;
    pub const REPLICA_UNAVAILABLE: i32 = 11;
    pub const REPLICA_TIMEOUT: i32 = 12;
    pub const MESSAGE_ILLEGAL: i32 = 13;
    pub const NO_PERMISSION: i32 = 16;
    pub const NO_SUCH_TOPIC: i32 = 17;
    pub const PULL_AT_END: i32 = 19;
    pub const PULL_NO_MATCH: i32 = 20;
    pub const PULL_OFFSET_MOVED: i32 = 21;
    pub const NO_OFFSET: i32 = 22;
    pub const BAD_EXPRESSION: i32 = 23;
    pub const NO_SUBSCRIPTION: i32 = 24;
    pub const OLD_SUBSCRIPTION: i32 = 25;
    pub const NO_SUCH_GROUP: i32 = 26;
    pub const NO_FILTER_DATA: i32 = 27;
    pub const OLD_FILTER_DATA: i32 = 28;
    pub const BAD_PARAMETER: i32 = 29;
    pub const GROUP_OFFLINE: i32 = 206;
}

/// Ordinals of RocketMQ's releases.
pub mod version {
    /// What we claim: new enough for every reply that we want, too old to be sent `GO_AWAY`.
    pub const V4_9_8: i32 = 409;
    pub const V5_0_0: i32 = 413;
    pub const V5_5_1: i32 = 515;
}
