use std::time::Duration;

/// A wait that doubles with each failure.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(first_millis: u64, longest_millis: u64) -> Self {
        let (first, longest) = (Duration::from_millis(first_millis), Duration::from_millis(longest_millis));
        Backoff { first, longest, failures: 0 }
    }

    /// The wait after so many failures in a row.
    pub fn after(&self, failures: u32) -> Duration {
        self.first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(self.longest)
    }

    pub fn fail(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.after(self.failures)
    }

    pub fn succeed(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn doubles_up_to_its_limit_however_long_the_outage() {
        let backoff = super::Backoff::new(100, 1000);
        assert_eq!([1, 2, 4, 5, u32::MAX].map(|n| backoff.after(n).as_millis()), [100, 200, 800, 1000, 1000]);
    }
}
