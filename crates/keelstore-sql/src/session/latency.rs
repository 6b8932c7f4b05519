//! The latency histogram of this process's client requests, across all ports.

use std::sync::LazyLock;

use prometheus::{HistogramOpts, HistogramTimer, HistogramVec};

use crate::common::action::Action;

const KINDS: [&str; 3] = ["query", "write", "other"];
const BUCKETS: [f64; 15] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

pub static LATENCIES: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "From the start of a statement or a write to its last row or its answer";
    let options = HistogramOpts::new("keelstore_request_duration_seconds", help);
    let all = HistogramVec::new(options.buckets(BUCKETS.into()), &["kind"]).expect("it is valid");
    KINDS.iter().for_each(|kind| drop(all.with_label_values(&[kind])));
    all
});

impl Action {
    /// Starts a timer that records the action's latency when it is dropped.
    pub fn start_timer(self) -> HistogramTimer {
        let is_write = self.changes_rows() || self == Self::Commit;
        let kind = if self.is_query() {
            0
        } else if is_write {
            1
        } else {
            2
        };
        LATENCIES.with_label_values(&[KINDS[kind]]).start_timer()
    }
}
