//! Slows down password guessing. Attempts from one address for one user name run one at a time, and
//! each consecutive failure doubles the wait before the next. An address that fails for many names
//! has to wait too.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_sql::Login;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep_until, timeout};

use super::unauthenticated;

/// This many consecutive failures for one name count as typing mistakes, and cause no wait. The
/// next constant is the allowance of a whole address, which is renewed after a quiet period.
const FREE_FAILURES: u32 = 3;
const FREE_FAILURES_OF_AN_ADDRESS: u32 = 20;
const QUIET: Duration = Duration::from_secs(60);
const PAUSE_MIN: Duration = Duration::from_millis(250);
const PAUSE_MAX: Duration = Duration::from_secs(8);
const TURN_WAIT_MAX: Duration = Duration::from_secs(10);
const WATCHED_MAX: usize = 10_000;

#[derive(Clone, Copy)]
struct Failures {
    count: u32,
    next_at: Instant,
}

/// An address and a user name. Without a name, the key counts all failures of the address.
type Key = (IpAddr, Option<String>);

#[derive(Default)]
pub(super) struct Throttle(Mutex<HashMap<Key, Arc<tokio::sync::Mutex<Failures>>>>);

fn key(from: IpAddr, name: &str) -> Key {
    (from, Some(name[..name.floor_char_boundary(NAME_BYTES_MAX)].to_owned()))
}

impl Failures {
    fn add(&mut self, free: u32, pause_max: Duration) {
        self.count = self.count.saturating_add(1);
        let pause =
            self.count.checked_sub(free).map(|doublings| PAUSE_MIN * (1 << doublings.min(16)));
        self.next_at = Instant::now() + pause.unwrap_or_default().min(pause_max);
    }
}

impl Throttle {
    pub fn is_watching(&self, from: IpAddr, name: &str) -> bool {
        self.0.lock().contains_key(&key(from, name))
    }

    async fn turn(&self, key: Key) -> Result<OwnedMutexGuard<Failures>> {
        let turns = {
            let mut all = self.0.lock();
            // If the map is full, evict the entries with the fewest failures.
            for least in (2..32).map(|bit| 1 << bit) {
                if all.len() >= WATCHED_MAX {
                    all.retain(|_, turns| turns.try_lock().map_or(true, |it| it.count >= least));
                }
            }
            let none = || Arc::new(Failures { count: 0, next_at: Instant::now() }.into());
            all.entry(key).or_insert_with(none).clone()
        };
        let crowded = |_| Error::new(ErrorKind::Busy, "too many logins have failed; try again");
        let failures = timeout(TURN_WAIT_MAX, turns.lock_owned()).await.map_err(crowded)?;
        if failures.next_at > Instant::now() {
            sleep_until(failures.next_at).await;
        }
        Ok(failures)
    }

    /// Runs a login attempt under the throttle. `check` returns the user's id if the password is
    /// correct.
    pub async fn judge(
        &self,
        from: IpAddr,
        name: &str,
        check: impl Future<Output = Result<Option<u64>>>,
    ) -> Result<Login> {
        let mut of_name = self.turn(key(from, name)).await?;
        let mut of_address = self.turn((from, None)).await?;
        if of_address.next_at.elapsed() > QUIET {
            of_address.count = 0;
        }
        // Count the failure in advance, because an attacker could hang up before the refusal.
        let before = (*of_name, *of_address);
        of_name.add(FREE_FAILURES, PAUSE_MAX);
        of_address.add(FREE_FAILURES_OF_AN_ADDRESS, PAUSE_MIN);
        let checked = check.await;
        if checked != Ok(None) {
            (*of_name, *of_address) = before;
        }
        if let Some(id) = checked? {
            of_name.count = 0;
            self.0.lock().remove(&key(from, name));
            return Ok(Login::by_password(name, id, Some(from)));
        }
        // The user name is not logged, because people easily type a password in its place.
        if of_address.count > FREE_FAILURES && of_address.count.is_power_of_two() {
            tracing::warn!(%from, failures = of_address.count, "logins are failing");
        }
        Err(unauthenticated("the user or the password is wrong")
            .with_state(keelstore_core::SqlState::InvalidPassword))
    }
}
