use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::Instant};

use super::{Connection, Connector, Result};

/// After this the address is looked up again, since a DNS name may have come to mean another server.
const LIFETIME: Duration = Duration::from_secs(30);

/// A server's address, and a connection to it that is opened again when it has closed.
pub struct Peer {
    connector: Arc<dyn Connector>,
    address: String,
    /// The last attempt, and when it ended.
    opened: Mutex<Option<(Result<Connection>, Instant)>>,
}

impl Peer {
    pub fn new(connector: Arc<dyn Connector>, address: &str) -> Self {
        Peer { connector, address: address.into(), opened: Mutex::new(None) }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Those who wait for an attempt share its failure, or a dead server would cost each of them a timeout in turn.
    pub async fn connection(&self) -> Result<Connection> {
        let asked_at = Instant::now();
        let mut opened = self.opened.lock().await;
        match &*opened {
            Some((Ok(connection), at)) if !connection.is_closed() && at.elapsed() < LIFETIME => Ok(connection.clone()),
            Some((Err(error), at)) if *at > asked_at => Err(error.clone()),
            _ => {
                opened.insert((Connection::open(&*self.connector, &self.address, None).await, Instant::now())).0.clone()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use futures_util::future::BoxFuture;
    use tokio::{io::duplex, sync::mpsc, time::sleep};

    use super::*;
    use crate::remoting::connector::Stream;

    /// Each look-up of the name gives a new server.
    struct MovingName(mpsc::UnboundedSender<tokio::io::DuplexStream>);

    impl Connector for MovingName {
        fn connect<'a>(&'a self, _: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
            let (ours, theirs) = duplex(1024);
            self.0.send(theirs).unwrap();
            Box::pin(async { Ok(Box::new(ours) as Box<dyn Stream>) })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_is_looked_up_again_when_its_server_closes_and_when_it_merely_lives_on() {
        let (opened, mut servers) = mpsc::unbounded_channel();
        let peer = Peer::new(Arc::new(MovingName(opened)), "names.test:9876");
        for _ in 0..2 {
            peer.connection().await.unwrap();
        }
        assert_eq!(servers.len(), 1);

        drop(servers.recv().await);
        sleep(Duration::from_millis(1)).await;
        peer.connection().await.unwrap();
        assert_eq!(servers.len(), 1);

        sleep(LIFETIME).await;
        peer.connection().await.unwrap();
        assert_eq!(servers.len(), 2);
    }
}
