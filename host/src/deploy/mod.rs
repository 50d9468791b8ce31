//! Versions of a consumer's handler: which one gets a message, how one replaces another, and what survives a restart.

mod builder;
mod deployer;
mod fetch;
mod probation;
mod record;
mod share;
mod status;
mod version_router;
mod versioned_handler;

pub use self::{
    deployer::{Deployer, Terms, Update},
    fetch::{Artifact, fetch},
    share::Share,
    status::{Role, Running, Versions},
};
