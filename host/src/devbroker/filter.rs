//! Which messages a subscription selects.

use std::collections::BTreeSet;

use super::{sql::Condition, store::Entry};
use crate::remoting::bodies::{ExpressionType, Subscription};

pub enum Filter {
    All,
    /// Tags that share a hash all pass, as on Apache; telling them apart is the client's job.
    TagHashes(BTreeSet<i32>),
    Sql(Condition),
}

impl Filter {
    pub fn new(subscription: &Subscription) -> Result<Self, String> {
        Ok(match subscription.expression_type {
            ExpressionType::Sql92 => Filter::Sql(Condition::parse(&subscription.sub_string)?),
            ExpressionType::Tag if subscription.sub_string == "*" => Filter::All,
            ExpressionType::Tag => Filter::TagHashes(subscription.code_set.clone()),
        })
    }

    pub fn selects(&self, entry: &Entry) -> bool {
        match self {
            Filter::All => true,
            Filter::TagHashes(hashes) => hashes.contains(&entry.tag_hash),
            Filter::Sql(condition) => condition.holds_for(entry.properties()),
        }
    }
}
