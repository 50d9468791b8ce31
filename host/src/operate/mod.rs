//! What an operator does to a group on its brokers, whether or not a host is running.

mod dead_letters;
mod offsets;
mod redrive;
mod redrive_lock;
mod redrive_record;
mod redriven;

pub use self::{
    dead_letters::DeadLetters,
    offsets::{GroupOffsets, Row},
    redrive::{Redrive, RedriveCounts},
};
