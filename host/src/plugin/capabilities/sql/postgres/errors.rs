//! Classifies PostgreSQL's errors.

use std::{error::Error as _, io};

use tokio_postgres::{Error, error::Severity};

use crate::plugin::{
    bindings::failures::{Failure, Kind},
    capabilities::failure::with_causes,
};

pub fn classify_error(error: Error) -> Failure {
    if let Some(error) = error.as_db_error() {
        let code = error.code().code();
        let ends_connection = matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
        // PgBouncer reports all of its own errors as 08P01, and unlike PostgreSQL names no source routine.
        let is_from_pooler = code == "08P01" && error.routine().is_none();
        let kind = if ends_connection || is_from_pooler { Kind::Unavailable } else { classify_sqlstate(code) };
        return Failure::new(kind, format_args!("{} ({code})", error.message()));
    }
    // The driver reports a request that it cannot encode, such as one with too many parameters, as `InvalidInput`.
    let io_error = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    let is_connection_lost =
        error.is_closed() || io_error.is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidInput);
    Failure::new(if is_connection_lost { Kind::Unavailable } else { Kind::Invalid }, with_causes(&error))
}

fn classify_sqlstate(code: &str) -> Kind {
    match (code.get(..2).unwrap_or_default(), code) {
        ("23", _) | (_, "40002") => Kind::Violation,
        // 55P03 is `lock_timeout` or NOWAIT.
        ("40", _) | (_, "55P03") => Kind::Conflict,
        // These concern one statement: a malformed request, `temp_file_limit`, `statement_timeout`, a missing file.
        (_, "08P01" | "53400" | "57014" | "58P01" | "58P02") => Kind::Invalid,
        // Connections, resources, shutdowns and system errors; and a primary that has become a replica.
        ("08" | "53" | "57" | "58", _) | (_, "25006") => Kind::Unavailable,
        _ => Kind::Invalid,
    }
}
