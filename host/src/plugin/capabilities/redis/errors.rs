//! Tells an error about the whole server from one about a single command.

use redis::{ServerError, Value};

const UNAVAILABLE_CODES: [&str; 9] =
    ["LOADING", "OOM", "READONLY", "MASTERDOWN", "MISCONF", "NOREPLICAS", "CLUSTERDOWN", "TRYAGAIN", "NOAUTH"];

pub fn format_error(error: &ServerError) -> String {
    format!("{} {}", error.code(), error.details().unwrap_or_default())
}

/// `EXEC` has the errors of its commands within an array.
pub fn find_unavailable_error(replies: &[Value]) -> Option<String> {
    replies.iter().find_map(|reply| match reply {
        Value::ServerError(error) => Some(format_error(error)).filter(|text| is_unavailable(text)),
        Value::Array(items) => find_unavailable_error(items),
        _ => None,
    })
}

fn is_unavailable(error: &str) -> bool {
    let (code, details) = error.split_once(' ').unwrap_or((error, ""));
    match code {
        // A script may well return an error of its own with this code.
        "BUSY" => details.contains(" is busy"),
        "EXECABORT" => details.split_once("because of: ").is_some_and(|(_, cause)| is_unavailable(cause)),
        // Before version 7, Redis wraps the error of a command that a script runs.
        "ERR" if details.starts_with("Error running script") => {
            details.split_once(" -").is_some_and(|(_, cause)| is_unavailable(cause))
        }
        "ERR" => details.starts_with("max number of clients"),
        "UNBLOCKED" => details.contains("instance state changed"),
        _ => UNAVAILABLE_CODES.contains(&code),
    }
}

#[cfg(test)]
mod tests {
    use super::is_unavailable;

    #[test]
    fn only_an_error_about_the_whole_server_is_unavailable() {
        let server_errors = [
            "LOADING the dataset",
            "BUSY Redis is busy running a script",
            "EXECABORT Transaction discarded because of: OOM command not allowed",
            "ERR Error running script (call to f_1): @user_script:1: @user_script: 1: -READONLY replica",
            "ERR max number of clients reached",
        ];
        assert_eq!(server_errors.map(is_unavailable), [true; 5]);
        let command_errors = ["BUSY order 7", "BUSYKEY exists", "WRONGTYPE x", "ERR unknown command 'x -OOM y'"];
        assert_eq!(command_errors.map(is_unavailable), [false; 4]);
    }
}
