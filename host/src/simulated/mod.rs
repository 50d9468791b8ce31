//! The real consumer against the embedded broker in memory, on a clock that skips ahead.
//!
//! From a seed, `script` acts on a `world` of hosts and brokers, joined by a `network` that it can break. The hosts'
//! `plugin` and the network report to the `ledger`, which holds the rules.
//!
//! `FAIRING_SEEDS=0..20000` chooses the seeds. `FAIRING_SEEDS=7` with `--nocapture` prints that seed's whole trace.

mod failure_mixes;
mod host;
mod ledger;
mod long_waits;
mod network;
mod plugin;
mod script;
mod single_consumer;
mod trace;
mod world;

use std::{
    cell::Cell,
    ops::Range,
    panic,
    sync::{
        Mutex, Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use self::trace::Trace;

const USUAL_SEEDS: Range<u64> = 0..200;

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// The error is the first rule that was broken.
fn run(seed: u64, trace: &Trace) -> Result<(), String> {
    // The consumer replaces a reader that has panicked, which would hide it.
    static NOTE_PANICS: Once = Once::new();
    NOTE_PANICS.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            HAS_PANICKED.set(true);
            usual(info);
        }));
    });
    HAS_PANICKED.set(false);
    let outcome = panic::catch_unwind(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(script::play(seed, trace.clone()))
    });
    outcome.ok().filter(|_| !HAS_PANICKED.get()).unwrap_or_else(|| Err("a task panicked".into()))
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FAIRING_SEEDS") else { return USUAL_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("FAIRING_SEEDS is one seed, or a range such as 0..20000");
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "FAIRING_SEEDS names no seed");
    seeds
}

#[test]
fn every_seed_keeps_the_rules() {
    let seeds = chosen_seeds();
    let (count, next, failed) = (seeds.end - seeds.start, AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| seeds.contains(seed)) {
            let trace = if count == 1 { Trace::kept() } else { Trace::default() };
            let outcome = run(seed, &trace);
            trace.lines().iter().for_each(|line| println!("{line}"));
            if let Err(breach) = outcome {
                println!("FAIRING_SEEDS={seed}: {breach}");
                failed.lock().unwrap().push(seed);
            } else if seed % 1000 == 999 {
                println!("reached seed {seed}");
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "of {count} seeds these failed, and FAIRING_SEEDS replays each: {failed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in chosen_seeds().take(12) {
        let [first, second] = [(); 2].map(|()| {
            let trace = Trace::kept();
            let _ = run(seed, &trace);
            trace.lines()
        });
        assert!(first.len() > 100, "seed {seed} did next to nothing");
        assert_eq!(first.iter().zip(&second).find(|(first, second)| first != second), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
}
