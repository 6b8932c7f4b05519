//! The threads for blocking work. The allocator keeps several MiB for each thread that has been busy, so
//! their number is bounded, and a job goes to the thread that was busy last.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use keelstore_core::Pool;
use parking_lot::{Mutex, MutexGuard};

/// A thread that has had no job for this long goes back to Tokio.
const IDLE_MAX: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Threads {
    cores: usize,
    queue: Arc<Mutex<Queue>>,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: Vec<Thread>,
}

impl Threads {
    pub fn new() -> Self {
        Self {
            cores: thread::available_parallelism().map_or(1, usize::from),
            queue: Arc::default(),
        }
    }

    /// There are more threads than cores, because some jobs wait for the disk. Up to two for each core are
    /// decoders, which wait for other jobs.
    fn threads_max(&self) -> usize {
        4 * self.cores + 4
    }
}

impl Pool for Threads {
    fn spawn(&self, job: Job) {
        let mut queue = self.queue.lock();
        queue.jobs.push_back(job);
        if let Some(idle) = queue.idle.pop() {
            drop(queue);
            idle.unpark();
        } else if queue.threads < self.threads_max() {
            queue.threads += 1;
            drop(queue);
            let queue = self.queue.clone();
            tokio::task::spawn_blocking(move || work(&queue));
        }
    }

    fn parallelism(&self) -> usize {
        self.cores
    }
}

fn work(queue: &Mutex<Queue>) {
    let (own, mut queue) = (thread::current(), queue.lock());
    loop {
        while let Some(job) = queue.jobs.pop_front() {
            MutexGuard::unlocked(&mut queue, job);
        }
        queue.idle.push(own.clone());
        MutexGuard::unlocked(&mut queue, || thread::park_timeout(IDLE_MAX));
        if let Some(place) = queue.idle.iter().position(|idle| idle.id() == own.id()) {
            queue.idle.remove(place);
            queue.threads -= 1;
            return;
        }
    }
}
