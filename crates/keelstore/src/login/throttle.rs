//! Slows the guessing of passwords. Attempts from one address at one name take turns, and each
//! failure in a row doubles the wait before the next.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_sql::Login;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::unauthenticated;

/// So many are slips.
const FREE_FAILURES: u32 = 3;
const PAUSE_MIN: Duration = Duration::from_millis(250);
const PAUSE_MAX: Duration = Duration::from_secs(8);
const TURN_WAIT_MAX: Duration = Duration::from_secs(10);
const WATCHED_MAX: usize = 10_000;

struct Failures {
    count: u32,
    next_at: Instant,
}

type Turns = Arc<tokio::sync::Mutex<Failures>>;

#[derive(Default)]
pub(super) struct Throttle(Mutex<HashMap<(IpAddr, String), Turns>>);

fn key(from: IpAddr, name: &str) -> (IpAddr, String) {
    (from, name[..name.floor_char_boundary(NAME_BYTES_MAX)].to_owned())
}

fn pause(failures: u32) -> Duration {
    let doublings = failures.checked_sub(FREE_FAILURES);
    doublings.map_or(Duration::ZERO, |n| (PAUSE_MIN * (1 << n.min(16))).min(PAUSE_MAX))
}

impl Throttle {
    pub fn is_watching(&self, from: IpAddr, name: &str) -> bool {
        self.0.lock().contains_key(&key(from, name))
    }

    fn turns(&self, from: IpAddr, name: &str) -> Turns {
        let mut all = self.0.lock();
        // Those with the fewest failures make room.
        for least in (2..32).map(|bit| 1 << bit) {
            if all.len() >= WATCHED_MAX {
                all.retain(|_, turns| turns.try_lock().map_or(true, |it| it.count >= least));
            }
        }
        let none = || Arc::new(Failures { count: 0, next_at: Instant::now() }.into());
        all.entry(key(from, name)).or_insert_with(none).clone()
    }

    /// `check` gives the user's id if the password is right.
    pub async fn judge(
        &self,
        from: IpAddr,
        name: &str,
        check: impl Future<Output = Result<Option<u64>>>,
    ) -> Result<Login> {
        let crowded = |_| Error::new(ErrorKind::Busy, "too many logins have failed; try again");
        let turns = self.turns(from, name);
        let mut failures = timeout(TURN_WAIT_MAX, turns.lock()).await.map_err(crowded)?;
        if failures.next_at > Instant::now() {
            sleep_until(failures.next_at).await;
        }
        if let Some(id) = check.await? {
            failures.count = 0;
            self.0.lock().remove(&key(from, name));
            return Ok(Login { name: name.to_owned(), id });
        }
        failures.count = failures.count.saturating_add(1);
        failures.next_at = Instant::now() + pause(failures.count);
        // Not the name, in whose place a password is easily typed.
        if failures.count >= FREE_FAILURES && (failures.count - 2).is_power_of_two() {
            tracing::warn!(%from, failures = failures.count, "logins are failing, and are slowed");
        }
        Err(unauthenticated("the user or the password is wrong"))
    }
}
