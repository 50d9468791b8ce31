//! The one seam through which every byte stream is opened, so that a simulation can replace the network.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::future::BoxFuture;
use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::sleep,
};

use super::Credentials;
use crate::logging::Throttle;

const DESCRIPTOR_RETRY_INTERVAL: Duration = Duration::from_millis(20);
static DESCRIPTOR_WARNINGS: LazyLock<Throttle> = LazyLock::new(|| Throttle::new(1, 1.0 / 60.0));

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub trait Connector: Send + Sync {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;

    /// With which requests on its streams are signed.
    fn credentials(&self) -> Option<&Credentials> {
        None
    }
}

pub struct TcpConnector;

impl TcpConnector {
    pub fn shared() -> Arc<dyn Connector> {
        Arc::new(TcpConnector)
    }
}

impl Connector for TcpConnector {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = connect_tcp(host_and_port(address)?).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Stream>)
        })
    }
}

/// Waits while no file descriptor is free. The caller's timeout ends that wait.
async fn connect_tcp(address: (&str, u16)) -> io::Result<TcpStream> {
    let mut has_warned = false;
    loop {
        match TcpStream::connect(address).await {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                if !std::mem::replace(&mut has_warned, true) && DESCRIPTOR_WARNINGS.admit().is_some() {
                    tracing::warn!("connections wait for a free file descriptor; raise `ulimit -n` or LimitNOFILE");
                }
                sleep(DESCRIPTOR_RETRY_INTERVAL).await;
            }
            result => return result,
        }
    }
}

/// Brokers advertise IPv6 addresses without brackets, so the port is what follows the last colon.
pub(super) fn host_and_port(address: &str) -> io::Result<(&str, u16)> {
    let (host, port) = address.rsplit_once(':').ok_or_else(|| io::Error::other("it has no port"))?;
    Ok((host.trim_matches(['[', ']']), port.parse().map_err(io::Error::other)?))
}
