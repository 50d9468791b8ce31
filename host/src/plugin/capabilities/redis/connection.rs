//! One connection to a Redis server, which refuses replies that are too large before it has them in memory.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use redis::{AsyncConnectionConfig, IntoConnectionInfo, RedisConnectionInfo, Value, aio::MultiplexedConnection};
use tokio::io::{AsyncRead, ReadBuf};
use tokio_util::task::AbortOnDropHandle;

use super::{Command, errors::find_unavailable_error};
use crate::{
    plugin::{
        bindings::failures::Failure,
        capabilities::grants::{Address, TlsMode},
    },
    remoting::{Connector, tls},
};

const DEFAULT_PORT: u16 = 6379;

pub struct Dialer {
    address: String,
    connector: Arc<dyn Connector>,
    login: RedisConnectionInfo,
    reply_limit: usize,
}

pub struct Connection {
    client: MultiplexedConnection,
    /// Bytes of the current exchange.
    received: Arc<AtomicUsize>,
    reply_limit: usize,
    _driver: AbortOnDropHandle<()>,
}

impl Dialer {
    pub fn new(Address { url, tls, .. }: &Address, reply_limit: usize) -> anyhow::Result<Self> {
        let (host, mut plain) = (url.host_str().unwrap_or_default(), url.clone());
        let _ = plain.set_scheme("redis");
        plain.set_query(None);
        let login = plain.into_connection_info()?.redis_settings().clone().set_skip_set_lib_name();
        let address = format!("{host}:{}", url.port().unwrap_or(DEFAULT_PORT));
        let connector = match tls {
            TlsMode::Disabled | TlsMode::Preferred => tls::connector(None)?,
            TlsMode::VerifyCa(trust) => tls::build_connector(tls::build_any_name_config(trust)?),
            TlsMode::VerifyFull(trust) => tls::connector(Some(trust))?,
        };
        Ok(Dialer { address, connector, login, reply_limit })
    }

    pub async fn dial(&self) -> Result<Connection, Failure> {
        let failed = |error: &dyn std::fmt::Display| {
            Failure::unavailable(format_args!("cannot connect to {}: {error}", self.address))
        };
        let stream = self.connector.connect(&self.address).await.map_err(|error| failed(&error))?;
        let (received, (reader, writer)) = (Arc::<AtomicUsize>::default(), tokio::io::split(stream));
        let stream = tokio::io::join(Metered { reader, received: received.clone(), limit: self.reply_limit }, writer);
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let (client, driver) = MultiplexedConnection::new_with_config(&self.login, stream, config)
            .await
            .map_err(|error| failed(&error))?;
        Ok(Connection {
            client,
            received,
            reply_limit: self.reply_limit,
            _driver: AbortOnDropHandle::new(tokio::spawn(driver)),
        })
    }
}

impl Connection {
    /// An error about one command is a reply like any other. After a failure the connection must be dropped: if a
    /// failover has made its server a replica, only a new one reaches the new primary.
    pub async fn exchange(&mut self, commands: &[Command]) -> Result<Vec<Value>, Failure> {
        let mut pipeline = redis::Pipeline::with_capacity(commands.len());
        for arguments in commands {
            let mut command = redis::Cmd::with_capacity(arguments.len(), arguments.iter().map(Vec::len).sum());
            arguments.iter().for_each(|argument| _ = command.arg(&argument[..]));
            pipeline.add_command(command);
        }
        self.received.store(0, Relaxed);
        let replies = self.client.send_packed_commands(&pipeline, 0, commands.len()).await.map_err(|error| {
            if self.received.load(Relaxed) > self.reply_limit {
                Failure::over_response_limit(self.reply_limit)
            } else {
                Failure::unavailable(error)
            }
        })?;
        match find_unavailable_error(&replies) {
            Some(error) => Err(Failure::unavailable(error)),
            None => Ok(replies),
        }
    }

    pub async fn ping(&mut self) -> Result<(), Failure> {
        match self.exchange(&[vec![b"PING".into()]]).await?.pop() {
            Some(Value::ServerError(error)) => Err(Failure::unavailable(error)),
            _ => Ok(()),
        }
    }
}

struct Metered<R> {
    reader: R,
    received: Arc<AtomicUsize>,
    limit: usize,
}

impl<R: AsyncRead + Unpin> AsyncRead for Metered<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(context, buffer))?;
        let count = buffer.filled().len() - before;
        if self.received.fetch_add(count, Relaxed) + count > self.limit {
            buffer.set_filled(before);
            return Poll::Ready(Err(io::ErrorKind::FileTooLarge.into()));
        }
        Poll::Ready(Ok(()))
    }
}
