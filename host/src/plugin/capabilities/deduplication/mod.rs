//! The table in which handled messages are recorded, in the same transaction as the handler's writes.
//!
//! RocketMQ gives different messages the same id: all those of one batch on some brokers, and each send of one Java
//! `Message`. So an identity that includes the id is recorded by its body key alone. Any other identity is recorded by
//! its identity key, and the body key beside it tells a true duplicate from another message with that identity.

mod identity;
mod records;
mod schema;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

pub use self::identity::{MessageKeys, RecordKey};
use self::records::{find_records, get_unix_seconds, has_record_between, insert_records};
use super::{
    pool::promptly,
    sql::{Database, Session},
};
use crate::{
    consumer::Message,
    logging::Throttle,
    plugin::bindings::failures::{Failure, Kind},
    remoting::{Queue, properties::Key},
};

#[derive(Debug, Clone, PartialEq)]
pub struct ExactlyOnce {
    pub database: String,
    pub group: String,
    /// Never empty.
    pub identity: Vec<IdentityPart>,
    pub retention: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum IdentityPart {
    /// The message id, with the keys, the tag and the body.
    Id,
    Key,
    Tag,
    Property(Box<Key>),
    /// A JSON pointer into the body.
    Json(String),
}

pub struct DeduplicationTable {
    consumer: String,
    pub config: ExactlyOnce,
    pub database: Arc<Database>,
    pub retention_warnings: Throttle,
    /// Set once the table is known to exist and to be valid.
    pruner: OnceCell<AbortOnDropHandle<()>>,
}

/// A message that the table has a record of.
pub struct Duplicate {
    /// In the list that was given to [`DeduplicationTable::claim`].
    pub index: usize,
    pub body_differs: bool,
}

impl DeduplicationTable {
    pub fn new(consumer: &str, config: &ExactlyOnce, database: Arc<Database>) -> Self {
        DeduplicationTable {
            consumer: consumer.into(),
            config: config.clone(),
            database,
            retention_warnings: Throttle::new(1, 1.0 / 60.0),
            pruner: OnceCell::new(),
        }
    }

    pub fn compute_keys(&self, queue: &Queue, messages: &[&Message]) -> Vec<Result<MessageKeys, String>> {
        identity::compute_keys(&self.config, queue, messages)
    }

    fn identity_covers_body(&self) -> bool {
        self.config.identity.contains(&IdentityPart::Id)
    }

    /// Two messages are duplicates if this key is the same.
    pub fn get_unique_key<'a>(&self, keys: &'a MessageKeys) -> &'a RecordKey {
        if self.identity_covers_body() { &keys.body_key } else { &keys.identity_key }
    }

    /// Validates the table if it exists, and changes nothing.
    pub async fn probe(&self) -> Result<(), Failure> {
        let dialect = self.database.get_dialect();
        let validate = async {
            let mut session = self.database.session(self.database.place(Duration::MAX).await?).await?;
            if schema::table_exists(&mut session).await? {
                schema::validate_table(&mut session, dialect).await?;
            }
            Ok(())
        };
        promptly(validate).await.map_err(|failure| self.database.named(schema::add_ddl(failure, dialect)))
    }

    /// Fails only if the table is unusable. If the database is down, the first message validates the table instead.
    pub async fn validate_at_start(&self) -> anyhow::Result<()> {
        if self.pruner.initialized() {
            return Ok(());
        }
        match promptly(self.open_session(Duration::MAX)).await {
            Err(failure) if failure.kind == Kind::Invalid => anyhow::bail!(self.database.named(failure).text),
            _ => Ok(()),
        }
    }

    /// `pool_timeout` limits the wait for a pooled connection. The first session creates and validates the table.
    pub async fn open_session(&self, pool_timeout: Duration) -> Result<Session, Failure> {
        let dialect = self.database.get_dialect();
        let mut session = self.database.session(self.database.place(pool_timeout).await?).await?;
        let prepare = async || {
            schema::create_table_if_missing(&mut session, dialect).await?;
            schema::validate_table(&mut session, dialect).await?;
            let prune = schema::prune_periodically(self.consumer.clone(), self.database.clone(), self.config.retention);
            Ok(AbortOnDropHandle::new(tokio::spawn(prune)))
        };
        self.pruner.get_or_try_init(prepare).await.map_err(|failure| schema::add_ddl(failure, dialect))?;
        Ok(session)
    }

    /// The identity keys of `messages` that are recorded although the identity covers the body. Release 0.1.0 recorded
    /// a message by its id alone, and such a record suppresses every message with that id.
    ///
    /// Call it outside a transaction: on MySQL it would fix the snapshot before the handler has taken its locks.
    pub async fn find_id_only_records(
        &self,
        session: &mut Session,
        messages: &[&MessageKeys],
    ) -> Result<BTreeSet<RecordKey>, Failure> {
        let dialect = self.database.get_dialect();
        let keys: Vec<_> = messages.iter().map(|keys| &keys.identity_key).collect();
        if self.identity_covers_body()
            && let (Some(&low), Some(&high)) = (keys.iter().min(), keys.iter().max())
            && has_record_between(session, dialect, [low.clone(), high.clone()]).await?
        {
            return find_records(session, dialect, &keys).await;
        }
        Ok(BTreeSet::new())
    }

    /// If none of `messages` is recorded, begins a transaction that records them all, and returns an empty list.
    /// Otherwise returns those that are recorded, with no transaction open. `messages` is sorted by unique key, so that
    /// two claims never deadlock.
    ///
    /// A key that another transaction is recording makes this wait for its result, so two hosts never both handle it.
    pub async fn claim(&self, session: &mut Session, messages: &[&MessageKeys]) -> Result<Vec<Duplicate>, Failure> {
        let dialect = self.database.get_dialect();
        let mut keys = Vec::new();
        if !self.identity_covers_body() {
            keys.extend(messages.iter().map(|keys| &keys.identity_key));
        }
        keys.extend(messages.iter().map(|keys| &keys.body_key));
        let expires_at = get_unix_seconds() + self.config.retention.as_secs() as i64 + 1;
        session.begin_for_host(messages.len()).await?;
        let failure = match insert_records(session, dialect, &keys, expires_at).await {
            Ok(row_count) if row_count == keys.len() as u64 => return Ok(Vec::new()),
            Ok(row_count) => Failure::invalid(format_args!("it stored {row_count} of {} new records", keys.len())),
            Err(failure) if failure.kind == Kind::Violation => failure,
            Err(failure) => return Err(schema::add_ddl(failure, dialect)),
        };
        session.end_for_host(false).await?;

        // Only a record that is really there makes a duplicate. Any other constraint can fail the insert too.
        let recorded = find_records(session, dialect, &keys).await?;
        let mut duplicates = Vec::new();
        for (index, keys) in messages.iter().enumerate() {
            if recorded.contains(&keys.body_key) {
                duplicates.push(Duplicate { index, body_differs: false });
            } else if recorded.contains(&keys.identity_key) {
                // Release 0.1.0 wrote no body key, so its records cannot tell.
                let body_differs = has_record_between(session, dialect, keys.get_body_key_range()).await?;
                duplicates.push(Duplicate { index, body_differs });
            }
        }
        if duplicates.is_empty() { Err(schema::add_ddl(failure, dialect)) } else { Ok(duplicates) }
    }
}
