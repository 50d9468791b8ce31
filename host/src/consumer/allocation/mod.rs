//! Dividing a group's queues among its members.

mod balanced;
mod plan;
mod strategy;
mod view;

use std::sync::Arc;

use async_trait::async_trait;

pub(super) use self::{plan::Plan, view::is_stranger};
pub use self::{
    strategy::Strategy,
    view::{Assignment, GroupView, Member},
};

/// A user's own strategy. Its answer is checked.
#[async_trait]
pub trait Allocator: Send + Sync {
    fn name(&self) -> String;

    async fn allocate(&self, view: &GroupView) -> Result<Assignment, String>;
}

#[derive(Clone)]
pub enum Allocation {
    BuiltIn(Strategy),
    Custom(Arc<dyn Allocator>),
}

impl Default for Allocation {
    fn default() -> Self {
        Allocation::BuiltIn(Strategy::Average)
    }
}

impl PartialEq for Allocation {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Allocation::BuiltIn(a), Allocation::BuiltIn(b)) => a == b,
            (Allocation::Custom(a), Allocation::Custom(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl Allocation {
    pub fn name(&self) -> String {
        match self {
            Allocation::BuiltIn(strategy) => strategy.name().into(),
            Allocation::Custom(allocator) => allocator.name(),
        }
    }
}

/// The same on every machine and in every release, since members must agree.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3);
    mix(bytes.iter().fold(0xCBF2_9CE4_8422_2325, fnv))
}

/// SplitMix64's finaliser, after which every bit depends on every bit of the input.
fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}
