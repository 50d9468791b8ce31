use fairing_sdk::{Error, Handler, Message, Result, Settings};
use serde::Deserialize;

#[derive(Deserialize)]
struct Order {
    id: u64,
    cents: i64,
}

/// One of several instances, which can vanish at any time: it is for caches, not for results.
struct Orders {
    currency: String,
}

impl Handler for Orders {
    fn new(settings: &Settings) -> Result<Self> {
        let currency = settings.get("currency")?.unwrap_or_default();
        Ok(Orders { currency })
    }

    /// `Ok` acknowledges the message, `Error::reject` dead-letters it, and any other error retries it.
    fn handle(&mut self, message: &Message) -> Result<()> {
        let Order { id, cents } = message.json()?;
        if cents < 0 {
            return Err(Error::reject("the amount is negative"));
        }
        log::info!("order {id}: {cents} cents {}", self.currency);
        Ok(())
    }
}

fairing_sdk::export_handler!(Orders);

#[cfg(test)]
mod tests {
    use super::*;
    use fairing_sdk::testing::TestMessage;

    #[test]
    fn a_negative_amount_is_rejected() {
        let mut orders = Orders::new(&Settings::default()).unwrap();
        let message = TestMessage::new(r#"{"id": 1, "cents": -5}"#);
        assert!(orders.handle(&message.view()).unwrap_err().is_rejection());
    }
}
