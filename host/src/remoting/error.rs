use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {address}: {reason}")]
    Connect { address: String, reason: String },
    #[error("lost the connection to {address}: {reason}")]
    Closed { address: String, reason: String },
    #[error("{address} did not answer within {after:?}")]
    Timeout { address: String, after: Duration },
    #[error("{address} refused with code {code}: {remark}")]
    Refused { address: String, code: i32, remark: String },
    #[error(
        "{address} does not accept the credentials ({remark}); check `access_key` and `secret_key` under [rocketmq]"
    )]
    Unauthenticated { address: String, remark: String },
    #[error(
        "{0} is the proxy of RocketMQ 5, which is not supported; name the cluster's own name servers, usually on port 9876"
    )]
    Proxy(String),
    #[error("malformed data: {0}")]
    Malformed(String),
    #[error("no name server answers ({0})")]
    NoNameServer(String),
}

impl Error {
    /// The reply code, if the server answered at all.
    pub fn code(&self) -> Option<i32> {
        match self {
            Error::Refused { code, .. } => Some(*code),
            Error::Unauthenticated { .. } => Some(super::codes::reply::NO_PERMISSION),
            _ => None,
        }
    }

    pub(super) fn malformed(what: impl ToString) -> Self {
        Error::Malformed(what.to_string())
    }
}

impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        Error::malformed("it ends too early")
    }
}
