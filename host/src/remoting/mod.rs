//! RocketMQ's wire protocol and connections. Knows nothing of consuming.

mod access;
pub mod bodies;
pub mod codes;
mod command;
pub mod compression;
mod connection;
mod connector;
mod error;
pub mod fastjson;
pub mod frame;
pub mod inner_batch;
mod inspector;
mod name_servers;
pub mod names;
mod peer;
pub mod properties;
mod pull;
mod queue;
mod requests;
pub mod reserved_ids;
mod send;
pub mod send_back;
pub mod stored;
pub mod tls;

pub use access::{Access, Credentials};
pub use command::{Command, Encoding, Fields};
pub use connection::{Connection, Listener, Traffic};
pub use connector::{Connector, Stream, TcpConnector};
pub use error::{Error, Result};
pub use inspector::{QueueInspector, TOOLS_GROUP, is_group_refusal};
pub use name_servers::NameServers;
pub use peer::Peer;
pub use pull::{Pull, PullStatus, Pulled};
pub use queue::Queue;
pub use requests::{Commit, LockScope, StoredOffset};
pub use send::{MAX_BODY, Outgoing, Receipt};
