//! The host's parsers, built without the rest of the host, and what must hold for them on any input.

mod allocator;
pub mod checks;

#[path = "../../../host/src/remoting"]
pub mod remoting {
    pub mod bodies;
    pub mod codes;
    mod command;
    pub mod compression;
    mod error;
    pub mod fastjson;
    pub mod frame;
    pub mod inner_batch;
    pub mod names;
    pub mod properties;
    mod queue;
    pub mod stored;

    pub use command::{Command, Encoding, Fields};
    pub use error::{Error, Result};
    pub use queue::Queue;

    pub fn check_route(route: bodies::Route) -> Result<bodies::Route> {
        route.checked()
    }
}
