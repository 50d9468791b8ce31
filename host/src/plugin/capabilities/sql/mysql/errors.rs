//! Classifies the errors of MySQL and MariaDB.

use mysql_async::{DriverError, Error, ServerError};

use crate::plugin::{
    bindings::failures::{Failure, Kind},
    capabilities::failure::with_causes,
};

const ER_NET_PACKET_TOO_LARGE: u16 = 1153;
const ER_XAER_RMFAIL: u16 = 1399;

pub fn classify_error(error: Error) -> Failure {
    let kind = match &error {
        Error::Server(ServerError { code: ER_XAER_RMFAIL, message, .. }) if message.contains("ACTIVE") => {
            return reject_procedure();
        }
        Error::Server(error) => {
            return Failure::new(classify_server_error(error), format_args!("{} ({})", error.message, error.code));
        }
        _ if is_packet_too_large(&error) => Kind::Invalid,
        _ if is_parameter_error(&error) => Kind::Invalid,
        _ => Kind::Unavailable,
    };
    Failure::new(kind, with_causes(&error))
}

/// For a procedure that tried to end a guarded transaction.
pub fn reject_procedure() -> Failure {
    Failure::invalid(
        "the procedure tried to end the transaction that it was called in; remove its START TRANSACTION, COMMIT, \
         ROLLBACK and any statement that commits implicitly",
    )
}

/// The connection is unusable after such an error.
pub fn is_packet_too_large(error: &Error) -> bool {
    match error {
        Error::Server(error) => error.code == ER_NET_PACKET_TOO_LARGE,
        Error::Driver(error) => matches!(error, DriverError::PacketTooLarge),
        // The driver does not export the type of its codec's error.
        _ => error.to_string().contains("max_allowed_packet"),
    }
}

fn is_parameter_error(error: &Error) -> bool {
    matches!(
        error,
        Error::Driver(
            DriverError::StmtParamsMismatch { .. }
                | DriverError::StmtParamsNumberExceedsLimit { .. }
                | DriverError::MixedParams
                | DriverError::Params(_)
        )
    )
}

/// The code decides before the SQLSTATE, which is `HY000` for most errors and misleading for some.
fn classify_server_error(ServerError { code, state, message }: &ServerError) -> Kind {
    match (code, state.get(..2).unwrap_or_default()) {
        // An ambiguous column has class 23, and an oversized packet class 08.
        (1052 | &ER_NET_PACKET_TOO_LARGE, _) => Kind::Invalid,
        // NULL or no value for a NOT NULL column; a view's CHECK OPTION; MySQL's CHECK constraint.
        (1263 | 1364 | 1369 | 3819, _) | (_, "23") => Kind::Violation,
        // A row changed since the snapshot; a lock timeout; a table changed since the snapshot; an XA transaction
        // that was rolled back; NOWAIT.
        (1020 | 1205 | 1412 | 1402 | 1613 | 1614 | 3572, _) | (_, "40") => Kind::Conflict,
        // SIGNAL can have any SQLSTATE.
        (1644, _) => Kind::Invalid,
        // It also reports other options, such as `--secure-file-priv`.
        (1290, _) if message.contains("read-only") || message.contains("read_only") => Kind::Unavailable,
        // The disk is full; out of memory; too many connections, queries or prepared statements.
        (1021 | 1114 | 1037 | 1041 | 1203 | 1226 | 1461, _) => Kind::Unavailable,
        // The storage engine got ENOSPC.
        (1030, _) if message.contains("error 28") => Kind::Unavailable,
        // Read-only; the connection was killed; offline mode.
        (1792 | 1836 | 1874 | 1927 | 3032, _) | (_, "08") => Kind::Unavailable,
        _ => Kind::Invalid,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_of_the_whole_server_is_unavailable() {
        let cases = [
            (1040, "08004", "", Kind::Unavailable),
            (1114, "HY000", "The table 't' is full", Kind::Unavailable),
            (1030, "HY000", "Got error 28 - 'No space left on device'", Kind::Unavailable),
            (1053, "08S01", "", Kind::Unavailable),
            (1290, "HY000", "running with the --super-read-only option", Kind::Unavailable),
            (1290, "HY000", "running with the --secure-file-priv option", Kind::Invalid),
            (1153, "08S01", "", Kind::Invalid),
            (1644, "08000", "", Kind::Invalid),
            (1205, "HY000", "", Kind::Conflict),
        ];
        for (code, state, message, expected) in cases {
            let error = ServerError { code, state: state.into(), message: message.into() };
            assert_eq!(classify_server_error(&error), expected, "{code} {message}");
        }
    }
}
