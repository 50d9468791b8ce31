//! What a consumer keeps with one broker: a session with each of its addresses, and the locks on its master.

mod answers;
mod claims;
mod keeper;
mod orphans;
mod roll_call;
mod session;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, Semaphore, mpsc, oneshot, watch},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

pub use self::{
    claims::{Role, Tenure},
    keeper::Survey,
    session::Session,
};
use self::{
    keeper::{Keeper, Request},
    session::{Duty, Link},
};
use super::context::Context;
use crate::remoting::{Queue, bodies::BrokerData};

/// What the brokers' tasks tell the group.
#[derive(Debug)]
pub enum News {
    MembersChanged,
    /// Its lock has stayed free, so nobody reads it.
    Orphan(Queue),
    /// Another member wants or holds this adopted queue.
    Wanted(Queue),
}

/// More would only queue up in the broker, and time out there.
const SEND_BACKS_IN_FLIGHT: usize = 32;
const LAST_PROBE_LIMIT: Duration = Duration::from_secs(5);

type KeptLink = (Arc<Link>, AbortOnDropHandle<()>);

pub struct Broker {
    context: Arc<Context>,
    news: mpsc::UnboundedSender<News>,
    pub send_backs: Semaphore,
    serving: watch::Sender<Option<Session>>,
    heartbeat_now: Arc<Notify>,
    links: Mutex<BTreeMap<(Duty, String), KeptLink>>,
    requests: mpsc::UnboundedSender<Request>,
    _keeper: AbortOnDropHandle<()>,
}

impl Broker {
    pub fn new(context: &Arc<Context>, news: &mpsc::UnboundedSender<News>) -> Arc<Self> {
        let (serving, sessions) = watch::channel(None);
        let (requests, inbox) = mpsc::unbounded_channel();
        let keeper = Keeper::new(context.clone(), news.clone()).run(inbox, sessions);
        Arc::new(Broker {
            context: context.clone(),
            news: news.clone(),
            serving,
            send_backs: Semaphore::new(SEND_BACKS_IN_FLIGHT),
            heartbeat_now: Arc::default(),
            links: Mutex::default(),
            requests,
            _keeper: AbortOnDropHandle::new(tokio::spawn(keeper)),
        })
    }

    /// Replicas get heartbeats too, because a Java member may read the member list from any address.
    pub fn set_addresses(&self, data: &BrokerData) {
        let key = |address: &String| match address.as_str() {
            given if data.master() == Some(given) => (Duty::Master, address.clone()),
            given if data.to_read() == Some(given) => (Duty::StandIn, address.clone()),
            _ => (Duty::Bystander, address.clone()),
        };
        let wanted: Vec<_> = data.broker_addrs.values().map(key).collect();
        let mut links = self.links.lock().expect("no holder panics");
        let is_replacement = links.keys().any(|key| key.0 != Duty::Bystander && !wanted.contains(key));
        links.extract_if(.., |key, _| !wanted.contains(key)).for_each(|(_, (link, _))| link.close());
        for (duty, address) in wanted {
            links.entry((duty, address.clone())).or_insert_with(|| {
                let sessions = if duty != Duty::Bystander { self.serving.clone() } else { watch::Sender::default() };
                let link = Arc::new(Link {
                    context: self.context.clone(),
                    address,
                    duty,
                    sessions,
                    heartbeat_now: self.heartbeat_now.clone(),
                    news: self.news.clone(),
                });
                (link.clone(), AbortOnDropHandle::new(tokio::spawn(link.keep(is_replacement))))
            });
        }
    }

    /// With the master or its stand-in, while we are a member there.
    pub fn session(&self) -> Option<Session> {
        self.serving.borrow().clone()
    }

    pub fn heartbeat_now(&self) {
        self.heartbeat_now.notify_waiters();
    }

    pub fn claim(&self, queue: &Queue, role: Role) -> Lease {
        let (sender, tenure) = watch::channel(Tenure::none());
        let _ = self.requests.send(Request::Claim(queue.clone(), role, sender));
        Lease { queue: Some(queue.clone()), tenure, requests: self.requests.clone() }
    }

    pub fn survey(&self, survey: Survey) {
        let _ = self.requests.send(Request::Survey(survey));
    }

    pub async fn leave(&self) {
        // A probe that is cut short would keep another member's queue locked.
        let (done, stopped) = oneshot::channel();
        let _ = self.requests.send(Request::StopProbing(done));
        let _ = timeout(LAST_PROBE_LIMIT, stopped).await;
        let links = std::mem::take(&mut *self.links.lock().expect("no holder panics"));
        let sessions = links.into_values().filter_map(|(link, _)| link.sessions.borrow().clone());
        let Context { client_id, .. } = &*self.context;
        let unregister = async |Session { control, pulls, .. }| {
            // A long poll that stayed behind could be the one pull that is told of a reset.
            pulls.close();
            // Closing the connection has the same effect, so a failure does not matter.
            let _ = control.unregister(&self.context.spec.group, client_id).await;
            control.close();
        };
        join_all(sessions.map(unregister)).await;
    }
}

/// A standing wish for one queue's lock, which the keeper takes, renews and takes again.
pub struct Lease {
    queue: Option<Queue>,
    pub tenure: watch::Receiver<Tenure>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Lease {
    /// Returns once the broker has been asked to unlock.
    pub async fn release(mut self) {
        let _ = self.start_release().await;
    }

    fn start_release(&mut self) -> oneshot::Receiver<()> {
        let (done, released) = oneshot::channel();
        if let Some(queue) = self.queue.take() {
            let _ = self.requests.send(Request::Release(queue, done));
        }
        released
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        drop(self.start_release());
    }
}
