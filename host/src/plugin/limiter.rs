//! Holds an instance's memories and tables, together, to its limit, and charges them to the budget.

use async_trait::async_trait;
use wasmtime::{ResourceLimiterAsync, Result};

use super::fault::Exceeded;
use crate::budget::Charge;

const TABLE_ELEMENT_BYTES: usize = 16;
/// Each memory reserves gigabytes of address space, however small it is.
const MOST_MEMORIES: usize = 8;
const MOST_TABLES: usize = 64;
const MOST_CORE_INSTANCES: usize = 512;

pub struct Limiter {
    pub limit: usize,
    pub charge: Charge,
}

impl Limiter {
    /// Traps, where a plain refusal would end in an abort that does not name the limit.
    async fn grow(&mut self, bytes: usize, is_possible: bool) -> Result<bool> {
        if bytes > self.limit - self.charge.bytes() {
            return Err(Exceeded::Memory(self.limit).into());
        }
        if is_possible {
            self.charge.grow(bytes).await;
        }
        Ok(is_possible)
    }
}

#[async_trait]
impl ResourceLimiterAsync for Limiter {
    async fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(desired - current, maximum.is_none_or(|maximum| desired <= maximum)).await
    }

    async fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        let bytes = (desired - current).saturating_mul(TABLE_ELEMENT_BYTES);
        self.grow(bytes, maximum.is_none_or(|maximum| desired <= maximum)).await
    }

    fn instances(&self) -> usize {
        MOST_CORE_INSTANCES
    }

    fn tables(&self) -> usize {
        MOST_TABLES
    }

    fn memories(&self) -> usize {
        MOST_MEMORIES
    }
}
