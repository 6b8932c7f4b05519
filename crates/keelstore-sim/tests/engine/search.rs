//! The random search.

use keelstore_sim::{run_seeds, search, simulate};

#[test]
fn five_hundred_seeds_keep_every_guarantee_and_reach_every_rare_path() {
    let summary = run_seeds(0..500);
    if let Some(report) = summary.report() {
        panic!("{report}");
    }
    assert_eq!(summary.never_reached(), []);
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let mut traces = Vec::new();
    for seed in 0..12 {
        // Repeat the run on another thread, where hash maps have different random keys.
        let second = std::thread::spawn(move || simulate(seed, true, search));
        let (first, second) = (simulate(seed, true, search), second.join().unwrap());
        let difference = first.trace.iter().zip(&second.trace).find(|(a, b)| a != b);
        assert_eq!(difference, None, "seed {seed}");
        assert!(first == second, "seed {seed} ends in two ways");
        assert!(!traces.contains(&first.trace), "seed {seed} repeats another");
        traces.push(first.trace);
    }
}

#[test]
fn a_panic_fails_the_run_even_if_its_task_is_not_missed() {
    let outcome = simulate(0, false, async |_| {
        let _ = tokio::spawn(async { panic!("in passing") }).await;
    });
    assert!(outcome.failure.unwrap().contains("in passing"));
}
