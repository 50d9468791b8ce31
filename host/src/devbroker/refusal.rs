use crate::remoting::{self, Command, codes::reply};

pub type Outcome<T = Command> = Result<T, Refusal>;

/// Why a request was not carried out, as its reply will say.
#[derive(Debug)]
pub struct Refusal {
    code: i32,
    remark: String,
}

impl Refusal {
    pub fn new(code: i32, remark: impl Into<String>) -> Self {
        Refusal { code, remark: remark.into() }
    }

    pub fn no_such_topic(topic: &str) -> Self {
        Refusal::new(reply::NO_SUCH_TOPIC, format!("the topic {topic:?} does not exist"))
    }

    pub fn unknown_request(request: &Command) -> Self {
        Refusal::new(reply::UNKNOWN_REQUEST, format!("the embedded broker does not serve request {}", request.code))
    }

    pub fn reply_to(self, request: &Command) -> Command {
        request.reply(self.code).with_remark(self.remark)
    }
}

impl From<remoting::Error> for Refusal {
    fn from(error: remoting::Error) -> Self {
        Refusal::new(reply::SYSTEM_ERROR, error.to_string())
    }
}

/// A text field that must be there.
pub fn required<'a>(request: &'a Command, key: &str) -> Outcome<&'a str> {
    request.fields.get(key).ok_or_else(|| Refusal::new(reply::SYSTEM_ERROR, format!("the field `{key}` is missing")))
}
