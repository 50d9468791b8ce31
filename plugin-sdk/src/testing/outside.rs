//! Stands in for the host where there is none.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::http::Response;
use crate::redis::Reply;
use crate::sql::{Rows, Value};
use crate::{Failure, Outgoing};

/// The databases, servers and topics of this thread's test. It records what a plugin does, and answers as it is told.
///
/// Until then a statement changes one row, a query finds none, Redis answers nil and a server 200.
///
/// ```
/// use fairing_sdk::{params, sql::Database, testing::{Outside, rows}};
///
/// let outside = Outside::new();
/// outside.on_query(|_| Ok(rows(["cents"], [params![250]])));
///
/// let shop = Database::named("shop");
/// assert_eq!(shop.query::<i64>("SELECT cents FROM orders", params![]).unwrap(), [250]);
/// shop.execute("DELETE FROM orders WHERE id = ?", params![7]).unwrap();
/// assert_eq!(outside.statements()[1].parameters, params![7]);
/// ```
pub struct Outside(());

/// One run of a statement or a query.
#[derive(Debug, Clone, PartialEq)]
pub struct Statement {
    /// The database's name.
    pub database: String,
    /// With its placeholders.
    pub text: String,
    /// Of one row.
    pub parameters: Vec<Value>,
}

/// An HTTP request that was sent.
#[derive(Debug, Clone, PartialEq)]
pub struct SentRequest {
    /// Such as `POST`.
    pub method: String,
    /// As the plugin gave it.
    pub url: String,
    /// Names and values, in order.
    pub headers: Vec<(String, String)>,
    /// Empty if it had none.
    pub body: Vec<u8>,
}

type Answerer<Question, Answer> = Option<Rc<dyn Fn(&Question) -> Result<Answer, Failure>>>;

#[derive(Default)]
pub(crate) struct State {
    pub on_execute: Answerer<Statement, u64>,
    pub on_query: Answerer<Statement, Rows>,
    pub on_http: Answerer<SentRequest, Response>,
    pub on_redis: Answerer<[String], Reply>,
    pub statements: Vec<Statement>,
    /// For each open transaction, how many statements there were before it.
    pub transactions: Vec<usize>,
    pub requests: Vec<SentRequest>,
    pub commands: Vec<Vec<String>>,
    pub published: Vec<Outgoing>,
    pub metrics: BTreeMap<String, f64>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

pub(crate) fn with<T>(work: impl FnOnce(&mut State) -> T) -> T {
    STATE.with_borrow_mut(work)
}

impl Outside {
    /// Forgets what this thread has recorded and been told so far.
    #[allow(clippy::new_without_default, reason = "it has an effect")]
    pub fn new() -> Self {
        STATE.take();
        Outside(())
    }

    /// Answers each row of each statement with the number of rows that it changed.
    pub fn on_execute(&self, answer: impl Fn(&Statement) -> Result<u64, Failure> + 'static) {
        with(|state| state.on_execute = Some(Rc::new(answer)));
    }

    /// Answers each query; see [`rows`].
    pub fn on_query(&self, answer: impl Fn(&Statement) -> Result<Rows, Failure> + 'static) {
        with(|state| state.on_query = Some(Rc::new(answer)));
    }

    /// Answers each HTTP request.
    pub fn on_http(&self, answer: impl Fn(&SentRequest) -> Result<Response, Failure> + 'static) {
        with(|state| state.on_http = Some(Rc::new(answer)));
    }

    /// Answers each Redis command, which is given as its words.
    pub fn on_redis(&self, answer: impl Fn(&[String]) -> Result<Reply, Failure> + 'static) {
        with(|state| state.on_redis = Some(Rc::new(answer)));
    }

    /// The statements and queries that succeeded and were not rolled back.
    pub fn statements(&self) -> Vec<Statement> {
        with(|state| state.statements.clone())
    }

    /// The HTTP requests so far.
    pub fn requests(&self) -> Vec<SentRequest> {
        with(|state| state.requests.clone())
    }

    /// The Redis commands so far, each as its words.
    pub fn commands(&self) -> Vec<Vec<String>> {
        with(|state| state.commands.clone())
    }

    /// What was given to [`Message::publish`](crate::Message::publish), whatever the verdict then was.
    pub fn published(&self) -> Vec<Outgoing> {
        with(|state| state.published.clone())
    }

    /// A counter or a gauge, by the name that the plugin used.
    pub fn metric(&self, name: &str) -> Option<f64> {
        with(|state| state.metrics.get(name).copied())
    }
}

/// A query's result, from the names of its columns and a [`params!`](crate::params) for each row.
pub fn rows<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = Vec<Value>>) -> Rows {
    Rows { columns: columns.map(Into::into).into(), values: rows.into_iter().flatten().collect() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::redis::{Command, Redis};
    use crate::{Error, FailureKind, http::Request, metrics, params, sql::Database, testing::TestMessage};

    #[test]
    fn what_is_rolled_back_or_refused_is_not_among_the_statements() {
        let (outside, shop) = (Outside::new(), Database::named("shop"));
        outside.on_execute(|run| match run.parameters == params![3] {
            true => Err(Failure::new(FailureKind::Violation, "taken")),
            false => Ok(2),
        });
        assert_eq!(shop.execute_many("kept", [params![1], params![2]]), Ok(4));
        assert_eq!(
            shop.execute_many("all or none", [params![1], params![3]]).unwrap_err().kind(),
            FailureKind::Violation
        );
        let undone = shop.transaction(|| {
            shop.execute("undone", params![]).map_err(Error::from).and(Err::<(), _>(Error::retry("no")))
        });
        assert_eq!(undone, Err(Error::retry("no")));
        assert_eq!(Vec::from_iter(outside.statements().into_iter().map(|run| run.text)), ["kept", "kept"]);
    }

    #[test]
    fn requests_commands_messages_and_metrics_are_recorded_and_answered() {
        let outside = Outside::new();
        outside.on_http(|request| Ok(Response::new(201, request.body.clone())));
        outside.on_redis(|words| Ok(Reply::Array(vec![Reply::Integer(words.len() as i64), Reply::Nil])));
        assert_eq!(Request::post("http://a/").json(&7).unwrap().send().unwrap().json::<u8>().unwrap(), 7);
        let reply = Redis::named("cache").run(Command::new("GET").arg("k"));
        assert_eq!(reply, Ok(Reply::Array(vec![Reply::Integer(2), Reply::Nil])));
        TestMessage::new("").view().publish(Outgoing::new("out", "x").tag("t")).unwrap();
        metrics::add("orders", 2).and(metrics::add("orders", 3)).unwrap();

        assert_eq!(
            (&*outside.requests()[0].url, outside.commands()),
            ("http://a/", vec![vec!["GET".into(), "k".into()]])
        );
        assert_eq!(
            (outside.published(), outside.metric("orders")),
            (vec![Outgoing::new("out", "x").tag("t")], Some(5.0))
        );
        assert!(Outside::new().published().is_empty());
    }
}
