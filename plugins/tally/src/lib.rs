//! Parses each body as JSON with an integer `cents` and sums it. The benchmark's handler.

use fairing_sdk::{Handler, Message, Result, Settings};

struct Tally {
    /// Of this instance alone. Wide enough never to overflow.
    cents: i128,
}

impl Handler for Tally {
    fn new(_settings: &Settings) -> Result<Self> {
        Ok(Tally { cents: 0 })
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        self.cents += i128::from(message.field::<i64>("cents")?);
        log::trace!("{} cents so far", self.cents);
        Ok(())
    }
}

fairing_sdk::export_handler!(Tally);

#[cfg(test)]
mod tests {
    use fairing_sdk::testing::TestMessage;

    use super::*;

    #[test]
    fn sums_good_bodies_and_fails_the_others() {
        let mut tally = Tally::new(&Settings::default()).unwrap();
        let mut accepts = |body: &str| tally.handle(&TestMessage::new(body).view()).is_ok();
        assert!(accepts(r#"{"item":{"cents":1},"cents":250}"#));
        assert!(accepts(r#"{"cents":-50}"#));
        for bad in ["", "{}", r#"{"cents":1.5}"#, r#"{"cents":"1"}"#, r#"{"cents":1,"rest":}"#] {
            assert!(!accepts(bad), "{bad}");
        }
        assert_eq!(tally.cents, 200);
    }
}
