//! The plugin author's kit: making a project, building it, and trying the result with no broker.

mod division;
mod project;
mod samples;
mod scaffold;
mod toolchain;
mod trial;

pub use self::{
    division::{Division, Setting},
    project::{Language, Project},
    samples::{SAMPLES_FILE, Sample},
    trial::{Outcome, Ruling, Trial},
};
