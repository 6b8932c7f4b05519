//! The simulator's command line.

use std::ops::Range;
use std::process::ExitCode;

use clap::Parser;
use keelstore_sim::{Rare, has_a_follower, is_a_cluster, run_seeds, search, simulate};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs Keelstore's engine under faults that a seed decides, and checks its guarantees.
#[derive(Parser)]
struct Arguments {
    /// One seed, or a range such as 0..1000
    #[arg(value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// Of those, only the odd ones, which run clusters
    #[arg(long)]
    clusters: bool,
    /// Of those, only the ones in which a second deployment copies the first
    #[arg(long)]
    replication: bool,
    /// Print all that happens
    #[arg(long)]
    trace: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, String> {
    let number = |text: &str| text.parse::<u64>().map_err(|error| format!("{text:?}: {error}"));
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)?..number(end)?,
        None => number(text).map(|seed| seed..seed.saturating_add(1))?,
    };
    if seeds.is_empty() { Err("the range holds no seed".to_owned()) } else { Ok(seeds) }
}

fn main() -> ExitCode {
    let Arguments { seeds, clusters, replication, trace } = Arguments::parse();
    let chosen = seeds.clone().filter(|&seed| !clusters || is_a_cluster(seed));
    let chosen = chosen.filter(|&seed| !replication || has_a_follower(seed));
    if trace {
        for seed in chosen.clone() {
            println!("{}", simulate(seed, true, search).trace.join("\n"));
        }
    }
    let summary = run_seeds(chosen.clone());
    if let Some(report) = summary.report() {
        println!("{report}");
        return ExitCode::FAILURE;
    }
    if seeds.end - seeds.start > 1 {
        println!("{:>8} {:>9}  rare path", "seeds", "times");
        for rare in Rare::ALL {
            let (seeds, times) = summary.reached.get(rare).copied().unwrap_or_default();
            println!("{seeds:>8} {times:>9}  {rare:?}");
        }
    }
    println!("{} seeds of {seeds:?} pass", chosen.count());
    ExitCode::SUCCESS
}
