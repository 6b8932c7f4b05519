//! Keeps the memory that the allocator holds near the budget.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use libmimalloc_sys::{mi_collect, mi_option_get, mi_option_set, mi_option_t};

/// The smallest memory budget at which huge pages are used. They speed up the merge's random reads,
/// but keep a few hundred MiB of freed memory resident.
const HUGE_PAGES_BUDGET_MIN: u64 = 4 << 30;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// `mi_option_purge_delay`, for which the bindings have no name.
const PURGE_DELAY: mi_option_t = 15;

static IS_OVER: AtomicBool = AtomicBool::new(false);

/// The allocator keeps freed memory for a second, because taking it from the system again is slow. While
/// the process is near its budget, a thread makes it return that memory at once.
pub fn follow_budget(memory_bytes: u64) -> std::io::Result<()> {
    if memory_bytes < HUGE_PAGES_BUDGET_MIN {
        refuse_huge_pages();
    }
    // SAFETY: any thread may call these functions at any time.
    let watch = move || unsafe {
        let usual_delay = mi_option_get(PURGE_DELAY);
        while let Some(bytes) = anonymous_bytes() {
            IS_OVER.store(bytes > memory_bytes, Ordering::Relaxed);
            // Without a delay, the allocator would skip what it has already put off.
            mi_option_set(PURGE_DELAY, usual_delay);
            if bytes > memory_bytes / 4 * 3 {
                mi_collect(true);
                mi_option_set(PURGE_DELAY, 0);
            }
            thread::sleep(CHECK_INTERVAL);
        }
    };
    thread::Builder::new().name("allocator".to_owned()).spawn(watch).map(drop)
}

/// Frees what other threads have given back of this thread's memory. Only this thread can, and it may be
/// about to sleep for long.
pub fn before_sleeping() {
    if IS_OVER.load(Ordering::Relaxed) {
        // SAFETY: any thread may call it at any time.
        unsafe { mi_collect(false) };
    }
}

/// The resident memory that no file backs. It is `None` on systems other than Linux.
fn anonymous_bytes() -> Option<u64> {
    let status = match std::fs::read_to_string("/proc/self/status") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
        // Any other error, such as too many open files, will pass.
        status => status.unwrap_or_default(),
    };
    let kib = status.split_once("RssAnon:").and_then(|it| it.1.split_whitespace().next());
    Some(kib.and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10)
}

fn refuse_huge_pages() {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes only numbers, and changes only how pages are backed.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64);
    }
}
