//! Redis: pipelines on pooled connections, held to a key prefix if the grant has one.

mod connection;
mod errors;
mod policy;

use redis::Value;

use self::{
    connection::{Connection, Dialer},
    errors::format_error,
    policy::Policy,
};
use super::{
    grants::{Grants, RedisGrant},
    pool::{Place, Pool, promptly},
};
use crate::plugin::{
    bindings::{
        failures::Failure,
        redis::{self as wit, Part},
    },
    guest::Guest,
};

/// Its name and then its arguments.
type Command = Vec<Vec<u8>>;

pub struct Server {
    name: String,
    dialer: Dialer,
    pool: Pool<Connection>,
    policy: Policy,
}

impl Server {
    pub fn new(name: &str, grant: &RedisGrant, grants: &Grants) -> anyhow::Result<Self> {
        let (dialer, policy) = (Dialer::new(&grant.address, grants.response)?, Policy::new(grant.prefix.clone()));
        Ok(Server { name: name.into(), dialer, pool: Pool::new(grants.connections), policy })
    }

    pub async fn probe(&self) -> Result<(), Failure> {
        let connection = promptly(async { self.dialer.dial().await?.ping().await });
        connection.await.map_err(|failure| self.named(failure))
    }

    /// A connection whose exchange is cut short is dropped with it, and never goes back to the pool.
    async fn run(&self, place: Place, mut commands: Vec<Command>) -> Result<Vec<Part>, Failure> {
        self.policy.check_session(&commands)?;
        let idle = self.pool.take(&place, |connection| Box::pin(connection.ping())).await;
        let mut connection = match idle {
            Some(connection) => connection,
            None => promptly(self.dialer.dial()).await?,
        };
        if let Err(refusal) =
            self.policy.confine(&mut commands, &mut connection).await.inspect_err(|_| self.pool.clear())?
        {
            self.pool.put(connection, place);
            return Err(refusal);
        }
        let replies = connection.exchange(&commands).await.inspect_err(|_| self.pool.clear())?;
        self.pool.put(connection, place);
        let mut parts = Vec::with_capacity(replies.len());
        replies.into_iter().for_each(|reply| flatten(reply, &mut parts));
        Ok(parts)
    }

    fn named(&self, Failure { kind, text }: Failure) -> Failure {
        Failure::new(kind, format_args!("Redis `{}`: {text}", self.name))
    }
}

/// The parser bounds how deep a reply is. Only the second protocol version is spoken, which has no other kinds.
fn flatten(reply: Value, parts: &mut Vec<Part>) {
    parts.push(match reply {
        Value::Int(number) => Part::Integer(number),
        Value::BulkString(bytes) => Part::Bytes(bytes),
        Value::SimpleString(text) => Part::Bytes(text.into()),
        Value::Okay => Part::Bytes(b"OK".into()),
        Value::ServerError(error) => Part::Error(format_error(&error)),
        Value::Array(items) => {
            parts.push(Part::Array(items.len() as u32));
            return items.into_iter().for_each(|item| flatten(item, parts));
        }
        _ => Part::Nil,
    });
}

impl wit::Host for Guest {
    async fn pipeline(
        &mut self,
        server: String,
        commands: Vec<Command>,
    ) -> wasmtime::Result<Result<Vec<Part>, Failure>> {
        let resources = self.reach.resources.clone();
        let work = async {
            let server = self.reach.granted("redis", &resources.redis, &server)?;
            if commands.is_empty() {
                return Ok(Vec::new());
            }
            let place = server.pool.place(self.family.setup.timeout).await.map_err(|failure| server.named(failure))?;
            self.stopwatch.ask(server.run(place, commands)).await.map_err(|failure| server.named(failure))
        };
        let result = work.await;
        self.reach.get_usage_log().record_result(&result);
        Ok(result)
    }
}
