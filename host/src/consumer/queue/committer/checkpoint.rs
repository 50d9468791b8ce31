//! The value that is stored beside a committed offset, so that the queue's next consumer has an anchor.
//!
//! It holds a store time and the low bits of that offset. Java members, older hosts and resets move the offset alone,
//! and the checkpoint is then ignored.

use crate::consumer::pipeline::Anchor;

const OFFSET_BITS: u32 = 20;
const OFFSET_MASK: i64 = (1 << OFFSET_BITS) - 1;

impl Anchor {
    /// `None` if the store time does not fit.
    pub fn encode_checkpoint(self, offset: i64) -> Option<i64> {
        if self.stored_at <= 0 {
            return None;
        }
        Some(self.stored_at.checked_mul(1 << OFFSET_BITS)? | offset & OFFSET_MASK)
    }

    /// `None` if `checkpoint` was not stored with `offset`.
    pub fn decode_checkpoint(checkpoint: i64, offset: i64) -> Option<Anchor> {
        let stored_at = checkpoint >> OFFSET_BITS;
        if stored_at <= 0 || checkpoint & OFFSET_MASK != offset & OFFSET_MASK {
            return None;
        }
        Some(Anchor::from_store_time(stored_at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_applies_only_to_the_offset_that_it_was_stored_with() {
        let anchor = Anchor::from_store_time(1_800_000_000_000);
        let checkpoint = anchor.encode_checkpoint(5_000_000).unwrap();
        assert_eq!(Anchor::decode_checkpoint(checkpoint, 5_000_000), Some(anchor));
        assert_eq!(Anchor::decode_checkpoint(checkpoint, 5_000_001), None);
        assert_eq!(Anchor::decode_checkpoint(0, 0), None);
        assert_eq!(Anchor::from_store_time(i64::MAX).encode_checkpoint(0), None);
    }
}
