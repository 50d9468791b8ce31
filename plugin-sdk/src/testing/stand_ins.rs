//! The host's functions as [`Outside`](super::Outside) plays them, with the signatures of the bindings.

use super::outside::with;
use crate::bindings::failures::Failure;

pub(crate) mod sql {
    use super::{Failure, with};
    use crate::sql::{Rows, Value};
    use crate::testing::Statement;

    fn statement(database: &str, text: &str, parameters: &[Value]) -> Statement {
        Statement { database: database.into(), text: text.into(), parameters: parameters.into() }
    }

    pub fn execute(database: &str, text: &str, rows: u32, values: &[Value]) -> Result<u64, Failure> {
        let (answer, width) = (with(|state| state.on_execute.clone()), values.len() / rows.max(1) as usize);
        let runs: Vec<_> =
            (0..rows as usize).map(|row| statement(database, text, &values[row * width..][..width])).collect();
        let changed =
            runs.iter().map(|run| answer.as_ref().map_or(Ok(1), |answer| answer(run))).sum::<Result<_, _>>()?;
        with(|state| state.statements.extend(runs));
        Ok(changed)
    }

    pub fn query(database: &str, text: &str, values: &[Value]) -> Result<Rows, Failure> {
        let (run, answer) = (statement(database, text, values), with(|state| state.on_query.clone()));
        let rows = answer.map_or(Ok(crate::testing::rows([], [])), |answer| answer(&run))?;
        with(|state| state.statements.push(run));
        Ok(rows)
    }

    pub fn begin(_database: &str) -> Result<(), Failure> {
        with(|state| state.transactions.push(state.statements.len()));
        Ok(())
    }

    pub fn commit(_database: &str) -> Result<(), Failure> {
        with(|state| state.transactions.pop());
        Ok(())
    }

    pub fn rollback(database: &str) -> Result<(), Failure> {
        with(|state| {
            let before = state.transactions.pop().unwrap_or(state.statements.len());
            state.statements.extract_if(before.., |run| run.database == database).for_each(drop);
        });
        Ok(())
    }
}

pub(crate) mod redis {
    use super::{Failure, with};
    use crate::bindings::redis::Part;
    use crate::redis::Reply;

    pub fn pipeline(_server: &str, commands: &[Vec<Vec<u8>>]) -> Result<Vec<Part>, Failure> {
        let (answer, mut parts) = (with(|state| state.on_redis.clone()), Vec::new());
        for command in commands {
            let words: Vec<String> = command.iter().map(|word| String::from_utf8_lossy(word).into()).collect();
            with(|state| state.commands.push(words.clone()));
            flatten(answer.as_ref().map_or(Ok(Reply::Nil), |answer| answer(&words))?, &mut parts);
        }
        Ok(parts)
    }

    fn flatten(reply: Reply, parts: &mut Vec<Part>) {
        match reply {
            Reply::Nil => parts.push(Part::Nil),
            Reply::Integer(number) => parts.push(Part::Integer(number)),
            Reply::Bytes(bytes) => parts.push(Part::Bytes(bytes)),
            Reply::Error(text) => parts.push(Part::Error(text)),
            Reply::Array(items) => {
                parts.push(Part::Array(items.len() as u32));
                items.into_iter().for_each(|item| flatten(item, parts));
            }
        }
    }
}

pub(crate) mod http {
    use super::{Failure, with};
    use crate::bindings::http::Response;
    use crate::testing::SentRequest;

    pub fn send(method: &str, url: &str, headers: &[(String, String)], body: &[u8]) -> Result<Response, Failure> {
        let request =
            SentRequest { method: method.into(), url: url.into(), headers: headers.into(), body: body.into() };
        with(|state| state.requests.push(request.clone()));
        let answer = with(|state| state.on_http.clone()).map(|answer| answer(&request)).transpose()?;
        let crate::http::Response { status, headers, body } = answer.unwrap_or(crate::http::Response::new(200, ""));
        Ok(Response { status, headers, body })
    }
}

pub(crate) mod publish {
    use super::{Failure, with};
    use crate::bindings::publish::Outgoing;

    pub fn send(_index: u32, message: &Outgoing) -> Result<(), Failure> {
        with(|state| state.published.push(crate::Outgoing(message.clone())));
        Ok(())
    }
}

pub(crate) mod metrics {
    use super::{Failure, with};

    pub fn add(counter: &str, amount: u64) -> Result<(), Failure> {
        with(|state| *state.metrics.entry(counter.into()).or_default() += amount as f64);
        Ok(())
    }

    pub fn set(gauge: &str, value: f64) -> Result<(), Failure> {
        with(|state| state.metrics.insert(gauge.into(), value));
        Ok(())
    }
}

impl From<crate::Failure> for Failure {
    fn from(failure: crate::Failure) -> Self {
        Failure { kind: failure.kind(), text: failure.to_string() }
    }
}
