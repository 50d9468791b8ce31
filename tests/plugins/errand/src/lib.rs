//! Each body is a JSON list of steps. They are run in order, and one line is printed with each one's outcome.

mod wasi_http;

use std::time::Duration;

use fairing_sdk::redis::{Command, Redis, Reply};
use fairing_sdk::sql::{Database, Timestamp, Value};
use fairing_sdk::{Error, Failure, Handler, Message, Outgoing, Result, Settings, http, metrics, params};
use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Execute(String, String, Vec<Json>),
    Many(String, String, Vec<Vec<Json>>),
    Query(String, String, Vec<Json>),
    /// Reads one column as microseconds since 1970.
    QueryTimestamps(String, String, Vec<Json>),
    /// Writes one value of each type with the first statement, and reads them back with the second.
    Types(String, String, String),
    /// Rolls back if a step fails.
    Transaction(String, Vec<Step>),
    Redis(String, Vec<Vec<String>>),
    Http(String, String, Vec<(String, String)>),
    /// Posts a body through standard `wasi:http`, to an authority and a path.
    WasiHttp(String, String, String),
    Publish {
        topic: String,
        body: String,
        delay_ms: Option<u64>,
        sharding_key: Option<String>,
    },
    Count(String, u64),
    Gauge(String, f64),
    /// Asks for a retry up to this attempt.
    Fail(u32),
    /// Passes the step's failure on as the verdict.
    Must(Box<Step>),
    Panic,
    Sleep(u64),
}

#[derive(Deserialize)]
struct Typed {
    absent: Option<i32>,
    whole: i64,
    fraction: f64,
    money: String,
    words: String,
    raw: Vec<u8>,
    truth: bool,
    moment: Timestamp,
    uid: String,
    doc: std::collections::BTreeMap<String, Vec<u8>>,
}

struct Errand;

impl Handler for Errand {
    fn new(settings: &Settings) -> Result<Self> {
        if let Some(statement) = settings.get::<String>("at_start")? {
            Database::named("db").execute(&statement, params![])?;
        }
        Ok(Errand)
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        let outcomes = run_all(&message.json::<Vec<Step>>()?, message)?;
        println!("{}", json!({"id": message.id(), "attempt": message.attempt(), "outcomes": outcomes}));
        Ok(())
    }
}

fairing_sdk::export_handler!(Errand);

fn run_all(steps: &[Step], message: &Message) -> Result<Vec<Json>> {
    let shown = |failure: Failure| json!({"failed": format!("{:?}", failure.kind()).trim_start_matches("Kind::"), "text": failure.to_string()});
    steps.iter().map(|step| Ok(run(step, message)?.unwrap_or_else(shown))).collect()
}

fn run(step: &Step, message: &Message) -> Result<Result<Json, Failure>> {
    let values = |row: &Vec<Json>| row.iter().map(to_parameter).collect::<Vec<_>>();
    Ok(match step {
        Step::Execute(name, statement, row) => Database::named(name).execute(statement, values(row)).map(Json::from),
        Step::Many(name, statement, rows) => {
            Database::named(name).execute_many(statement, rows.iter().map(values)).map(Json::from)
        }
        Step::Query(name, statement, row) => {
            Database::named(name).query::<Json>(statement, values(row)).map(Json::from)
        }
        Step::QueryTimestamps(name, statement, row) => Database::named(name)
            .query::<Timestamp>(statement, values(row))
            .map(|timestamps| timestamps.iter().map(|timestamp| timestamp.0).collect()),
        Step::Types(name, insert, select) => types(&Database::named(name), insert, select),
        Step::Transaction(name, steps) => {
            let outcome = Database::named(name).transaction(|| run_all(steps, message));
            Ok(outcome.map_or_else(|error| json!({"rolled_back": error.reason()}), Json::from))
        }
        Step::Redis(name, commands) => {
            let commands = commands.iter().map(|words| words[1..].iter().fold(Command::new(&words[0]), Command::arg));
            Redis::named(name).try_pipeline(commands).map(|replies| replies.iter().map(reply).collect())
        }
        Step::Http(method, url, headers) => {
            let request = headers
                .iter()
                .fold(http::Request::new(method, url), |request, (name, value)| request.header(name, value));
            request.send().map(|response| json!([response.status, String::from_utf8_lossy(&response.body)]))
        }
        Step::WasiHttp(authority, path, body) => {
            Ok(wasi_http::post(authority, path, body).unwrap_or_else(|error| json!(format!("{error:?}"))))
        }
        Step::Publish { topic, body, delay_ms, sharding_key } => {
            let outgoing = Outgoing::new(topic, body.as_str()).tag("made").key("k1").key("k2").property("zone", "eu");
            let outgoing = delay_ms.map(Duration::from_millis).into_iter().fold(outgoing, Outgoing::delay);
            message.publish(sharding_key.as_deref().into_iter().fold(outgoing, Outgoing::sharding_key)).map(Json::from)
        }
        Step::Count(name, amount) => metrics::add(name, *amount).map(Json::from),
        Step::Gauge(name, value) => metrics::set(name, *value).map(Json::from),
        Step::Fail(attempts) if message.attempt() <= *attempts => {
            return Err(Error::retry("the errand was told to fail"));
        }
        Step::Fail(_) => Ok(Json::Null),
        Step::Must(step) => Ok(run(step, message)??),
        Step::Panic => panic!("the errand was told to panic"),
        Step::Sleep(millis) => {
            std::thread::sleep(Duration::from_millis(*millis));
            Ok(Json::Null)
        }
    })
}

/// A type that JSON lacks is written as `{"decimal": TEXT}`, `{"json": TEXT}` or `{"timestamp": MICROSECONDS}`.
fn to_parameter(json: &Json) -> Value {
    if let Some(digits) = json["decimal"].as_str() {
        Value::Decimal(digits.into())
    } else if let Some(text) = json["json"].as_str() {
        Value::Json(text.into())
    } else if let Some(micros) = json["timestamp"].as_i64() {
        Value::Timestamp(micros)
    } else if let Some(integer) = json.as_i64() {
        Value::Integer(integer)
    } else {
        json.as_f64().map_or_else(|| json.as_str().into(), Value::Real)
    }
}

fn types(database: &Database, insert: &str, select: &str) -> Result<Json, Failure> {
    let (money, uid) =
        (Value::Decimal("-1234500.0075".into()), Value::Uuid("0a1b2c3d-0000-4000-8000-00000000ffff".into()));
    let (raw, moment, doc) = (vec![0_u8, 255, b'\\'], Timestamp(1_798_761_600_123_456), json!({"a": [1, 2]}));
    database.execute(
        insert,
        params![None::<i32>, i64::MIN, 0.1, money, "it's \\ \"東\" 🚀", raw, true, moment, uid, &doc],
    )?;
    let row: Typed = database.query_first(select, params![])?.expect("the row that was written");
    Ok(json!([
        row.absent,
        row.whole,
        row.fraction,
        row.money,
        row.words,
        row.raw,
        row.truth,
        row.moment.0,
        row.uid,
        row.doc
    ]))
}

fn reply(reply: &Reply) -> Json {
    match reply {
        Reply::Nil => Json::Null,
        Reply::Integer(number) => json!(number),
        Reply::Bytes(_) => json!(reply.text()),
        Reply::Error(text) => json!({"error": text}),
        Reply::Array(items) => items.iter().map(self::reply).collect(),
    }
}
