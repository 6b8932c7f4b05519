//! Searches a range of seeds on all cores.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{Rare, search, simulate};

#[derive(Debug, Default)]
pub struct Summary {
    /// The lowest seed that fails, and why. The seeds after it may not have run.
    pub failure: Option<(u64, String)>,
    /// For each rare path, the number of seeds that reached it and the total number of times.
    pub reached: BTreeMap<Rare, (u64, u64)>,
}

impl Summary {
    /// Describes the failure, if there is one, with the command that replays it.
    pub fn report(&self) -> Option<String> {
        let (seed, failure) = self.failure.as_ref()?;
        Some(format!(
            "seed {seed} fails: {failure}\n\
             replay it with: cargo run -p keelstore-sim -- --trace {seed}"
        ))
    }

    pub fn never_reached(&self) -> Vec<Rare> {
        Rare::ALL.iter().copied().filter(|rare| !self.reached.contains_key(rare)).collect()
    }
}

pub fn run_seeds(seeds: impl Iterator<Item = u64> + Send) -> Summary {
    let (seeds, summary) = (Mutex::new(seeds), Mutex::new(Summary::default()));
    let next = || seeds.lock().next().filter(|_| summary.lock().failure.is_none());
    let work = || {
        while let Some(seed) = next() {
            let outcome = simulate(seed, false, search);
            let mut summary = summary.lock();
            for (rare, count) in outcome.reached {
                let (seeds, times) = summary.reached.entry(rare).or_default();
                (*seeds, *times) = (*seeds + 1, *times + count);
            }
            let failures = outcome.failure.map(|failure| (seed, failure)).into_iter();
            summary.failure = failures.chain(summary.failure.take()).min();
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    summary.into_inner()
}
