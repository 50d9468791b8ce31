//! A consumer's place in its group: finding the queues, getting in, and keeping the right share of them.

mod admission;
mod agreement;
mod masters;
mod membership;
mod readers;
mod routes;
mod start;
mod start_times;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use self::{
    admission::Admission,
    membership::{Membership, Parting},
    routes::Routes,
};
pub use self::{admission::Obstacle, start::store as store_offsets};
use super::{Consumer, Environment, Spec, context::Context};

/// The configuration cannot work on this cluster, and waiting will not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(String);

pub async fn run(consumer: Consumer, stop: CancellationToken) -> Result<(), Unfit> {
    let routes = Routes::follow(&consumer.spec, &consumer.environment);
    let mut admission = Admission::new(&consumer.spec, &consumer.environment, consumer.local.as_deref(), &routes);
    while let Some(identity) = admission.wait(&consumer.progress, &stop).await? {
        let context = Context::new(consumer.clone(), identity);
        let parting = tokio::select! {
            biased;
            never = context.relay_tuning() => match never {},
            parting = Membership::new(context.clone(), &routes).run(&stop) => parting,
        };
        if parting == Parting::Stopped {
            break;
        }
    }
    Ok(())
}

/// Asks the cluster what would keep such a consumer from reading. Joins nothing and stores nothing.
pub async fn rehearse(spec: &Arc<Spec>, environment: &Environment) -> Vec<Obstacle> {
    let routes = Routes::follow(spec, environment);
    Admission::new(spec, environment, None, &routes).rehearse().await
}
