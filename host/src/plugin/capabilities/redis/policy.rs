//! Which commands may go to a pooled connection, and which stay within a key prefix.

use std::{collections::BTreeMap, sync::Mutex};

use redis::Value;

use super::{Command, connection::Connection};
use crate::plugin::bindings::failures::Failure;

/// Each changes the connection for whoever has it next.
const STATEFUL: &str = "ASKING AUTH CLIENT HELLO MONITOR PSUBSCRIBE PSYNC PUNSUBSCRIBE QUIT READONLY READWRITE REPLCONF RESET \
                        SELECT SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE SYNC UNSUBSCRIBE WATCH";
/// Each reaches keys, or other databases, that it does not declare.
const UNCONFINABLE: &str = "COPY EVAL EVAL_RO EVALSHA EVALSHA_RO FCALL FCALL_RO MIGRATE MOVE SORT SORT_RO";
const KEYLESS: &str = "DISCARD ECHO EXEC MULTI PING TIME";

/// Goes before a script, on its first line. It hides every way to the real `redis` table, and offers one that asks the
/// server for each command's keys. What it needs is captured first, since old servers let a script replace globals.
const SCRIPT_GUARD: &str = "local redis = (function(real, sub, upper, find, error, tostring, prefix, barred) \
    local function guard(call) return function(name, ...) \
    local keys = not find(barred, ' ' .. upper(tostring(name)) .. ' ', 1, true) and real.pcall('COMMAND', 'GETKEYS', name, ...) \
    if not keys or not keys[1] then error('under a key prefix, a script may run only commands that name their keys') end \
    for i = 1, #keys do if sub(keys[i], 1, #prefix) ~= prefix then error('a key is outside the granted prefix') end end \
    return call(name, ...) end end \
    return {call = guard(real.call), pcall = guard(real.pcall), error_reply = real.error_reply, \
    status_reply = real.status_reply, sha1hex = real.sha1hex} \
    end)(redis, string.sub, string.upper, string.find, error, tostring, 'PREFIX', ' BARRED '); \
    local server, _G, getfenv, setfenv, load, loadstring, loadfile, dofile, debug = redis; ";

/// Where a command's keys are, as the server describes it.
#[derive(Clone, Copy)]
struct Positions {
    first: usize,
    /// Counts from the end if negative.
    last: i64,
    step: usize,
}

pub struct Policy {
    prefix: Option<String>,
    /// `None` for a command whose keys depend on its arguments. Only commands that the server knows are kept.
    positions: Mutex<BTreeMap<String, Option<Positions>>>,
}

fn name_of(command: &Command) -> String {
    command
        .first()
        .map(|name| String::from_utf8_lossy(&name[..name.len().min(64)]).to_ascii_uppercase())
        .unwrap_or_default()
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

impl Policy {
    pub fn new(prefix: Option<String>) -> Self {
        Policy { prefix, positions: Mutex::default() }
    }

    pub fn check_session(&self, commands: &[Command]) -> Result<(), Failure> {
        let mut is_in_transaction = false;
        for (command, name) in commands.iter().map(|command| (command, name_of(command))) {
            match name.as_str() {
                "" => return Err(Failure::invalid("a command is empty")),
                "MULTI" => is_in_transaction = true,
                "EXEC" | "DISCARD" if command.len() == 1 => is_in_transaction = false,
                _ if is_among(STATEFUL, &name) || name == "SCRIPT" && name_of(&command[1..].to_vec()) == "DEBUG" => {
                    return Err(Failure::denied(format_args!(
                        "{name} would change a connection that others share; use a script or the URL instead"
                    )));
                }
                _ => {}
            }
        }
        if is_in_transaction { Err(Failure::invalid("put MULTI and its EXEC in one pipeline")) } else { Ok(()) }
    }

    /// Guards the scripts. The inner error is a refusal, and the outer one a broken connection.
    pub async fn confine(
        &self,
        commands: &mut [Command],
        connection: &mut Connection,
    ) -> Result<Result<(), Failure>, Failure> {
        let Some(prefix) = &self.prefix else { return Ok(Ok(())) };
        for command in commands {
            let name = name_of(command);
            let is_inside = |key: &Vec<u8>| key.starts_with(prefix.as_bytes());
            let is_allowed = match name.as_str() {
                "EVAL" | "EVAL_RO" if command.len() > 1 => {
                    let escaped: String = prefix.bytes().map(|byte| format!("\\{byte:03}")).collect();
                    let guard = SCRIPT_GUARD.replace("BARRED", UNCONFINABLE).replace("PREFIX", &escaped);
                    command[1].splice(..0, guard.into_bytes());
                    true
                }
                "PUBLISH" => command.get(1).is_some_and(is_inside),
                _ if is_among(KEYLESS, &name) => true,
                _ if is_among(UNCONFINABLE, &name) => false,
                _ => match self.positions(&name, connection).await? {
                    Some(Positions { first, last, step }) => {
                        let end = if last < 0 { command.len() as i64 + last + 1 } else { last + 1 };
                        command.iter().take(end.max(0) as usize).skip(first).step_by(step).all(is_inside)
                    }
                    None => Some(keys_of(command, connection).await?)
                        .is_some_and(|keys| !keys.is_empty() && keys.iter().all(is_inside)),
                },
            };
            if !is_allowed {
                return Ok(Err(Failure::denied(format_args!(
                    "this {name:?} does not stay within the granted key prefix {prefix:?}"
                ))));
            }
        }
        Ok(Ok(()))
    }

    async fn positions(&self, name: &str, connection: &mut Connection) -> Result<Option<Positions>, Failure> {
        if let Some(known) = self.positions.lock().expect("no holder panics").get(name) {
            return Ok(*known);
        }
        let reply = connection.exchange(&[vec![b"COMMAND".into(), b"INFO".into(), name.into()]]).await?;
        let Some(info) =
            reply[0].as_sequence().and_then(|commands| commands.first()?.as_sequence()).filter(|info| !info.is_empty())
        else {
            return Ok(None);
        };
        let positions = match info {
            [_, _, Value::Array(flags), Value::Int(first @ 1..), Value::Int(last), Value::Int(step @ 1..), ..] => {
                let moves = flags.contains(&Value::SimpleString("movablekeys".into()));
                (!moves).then_some(Positions { first: *first as usize, last: *last, step: *step as usize })
            }
            _ => None,
        };
        self.positions.lock().expect("no holder panics").insert(name.into(), positions);
        Ok(positions)
    }
}

async fn keys_of(command: &Command, connection: &mut Connection) -> Result<Vec<Vec<u8>>, Failure> {
    let question = [b"COMMAND".into(), b"GETKEYS".into()].into_iter().chain(command.iter().cloned()).collect();
    let reply = connection.exchange(&[question]).await?;
    let key = |key: &Value| if let Value::BulkString(bytes) = key { bytes.clone() } else { Vec::new() };
    Ok(reply[0].as_sequence().unwrap_or_default().iter().map(key).collect())
}
