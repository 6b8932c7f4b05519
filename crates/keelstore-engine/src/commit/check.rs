//! Checks writes against the rows at the end of their table's log.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_catalog::{Append, Entry, FormatVersion, LogAction, RejectRecord};
use keelstore_core::{Error, FULL, Position, Result};

use crate::read::{
    self, Examination, MergeFailure, PinnedRead, ReplicaPreference, TableHandle, conflict,
};
use crate::wal::{FailedEvent, PendingWrite};

#[derive(Clone)]
pub(super) enum Verdict {
    /// The write may commit, after those that passed before it.
    Passed,
    /// The write can be checked only once those before it have been dealt with.
    Later,
    Refused(Error),
    Failed(FailedEvent),
}

/// Returns a verdict for each write. Those that pass are ready to commit in this order.
pub(super) async fn check(
    table: &Arc<TableHandle>,
    mut writes: Vec<&mut PendingWrite>,
) -> Result<Vec<Verdict>> {
    let pinned = read::pin(table, ReplicaPreference::Near, None).await?;
    let can_examine = table.node.require_current_peers("a check").is_ok();
    let measures_fullness = table.node.write_version() > FormatVersion::V1
        && writes.iter().any(|write| write.append.checks.growth > 0);
    let earliest = writes.iter().filter_map(|write| Some(write.reads.first?.position)).min();
    let changed_after = earliest.filter(|earliest| *earliest < pinned.position && can_examine);
    let (mut changed, mut headroom) = (HashMap::new(), None);
    if changed_after.is_some() || measures_fullness {
        let keys = writes.iter().flat_map(|write| &write.reads.keys).map(|(hash, _)| *hash);
        let examination =
            Examination { measures_fullness, ..Examination::of_keys(changed_after, keys) };
        let findings = pinned.examine(examination).await?;
        for (hash, position) in findings.changed {
            let latest: &mut Position = changed.entry(hash).or_default();
            *latest = position.max(*latest);
        }
        headroom = measures_fullness.then(|| (FULL - 1).saturating_sub(findings.fullness));
    }

    // What the writes that have passed so far will do. `written` is `None` once that is unknown.
    let (mut written, mut is_altered) = (Some(HashSet::new()), false);
    let (count, mut verdicts) = (writes.len(), Vec::new());
    for write in &mut writes {
        forget_earlier_check(write);
        let (reads, entries) = (&write.reads, &write.append.entries);
        let has_changed =
            |(hash, at): &(u64, Position)| changed.get(hash).is_some_and(|it| it > at);
        let is_stale = reads.first.is_some_and(|first| {
            first.position < pinned.position
                && (reads.is_whole_table
                    || !can_examine
                    || first.position < pinned.horizon()
                    || first.retained_from != pinned.state.cut_offs.retained_from
                    || reads.keys.iter().any(has_changed))
        });
        let may_meet_earlier = |written: &HashSet<u64>| {
            reads.is_whole_table && !written.is_empty()
                || reads.keys.iter().any(|(hash, _)| written.contains(hash))
        };
        verdicts.push(if is_altered {
            Verdict::Later
        } else if write.schema.revision != pinned.revision {
            Verdict::Refused(Error::outdated())
        } else if is_stale {
            Verdict::Refused(conflict(table))
        } else if reads.first.is_some() && written.as_ref().is_none_or(may_meet_earlier) {
            Verdict::Later
        } else {
            let events: u64 = entries.iter().map(Entry::events).sum();
            let has_only_read_keys =
                || reads.covers(events) && entries.iter().all(|it| it.payload().is_some());
            written.take_if(|_| count == 1 || !has_only_read_keys());
            written.iter_mut().for_each(|it| it.extend(reads.keys.iter().map(|(hash, _)| *hash)));
            is_altered = entries.iter().any(|entry| matches!(entry.action, LogAction::Alter(_)));
            Verdict::Passed
        });
    }

    if let Some(headroom) = headroom {
        table.wal().headroom_hint.store(headroom, Ordering::Relaxed);
        let growths = passed(&mut writes, &verdicts).map(|write| write.append.checks.growth);
        if growths.fold(0, u64::saturating_add) > headroom {
            try_out(table, &pinned, &mut writes, &mut verdicts).await?;
        }
    }
    let mut position = pinned.position;
    for PendingWrite { append, .. } in passed(&mut writes, &verdicts) {
        (append.checks.checked_at, append.checks.headroom) = (Some(position), headroom.take());
        position.0 += append.entries.len() as u64;
    }
    Ok(verdicts)
}

fn passed<'a>(
    writes: &'a mut [&mut PendingWrite],
    verdicts: &[Verdict],
) -> impl Iterator<Item = &'a mut PendingWrite> {
    let all = writes.iter_mut().zip(verdicts);
    all.filter(|(_, verdict)| matches!(verdict, Verdict::Passed)).map(|(write, _)| &mut **write)
}

fn forget_earlier_check(write: &mut PendingWrite) {
    write.append.rejects.truncate(write.given_rejects);
    for entry in &mut write.append.entries {
        if let LogAction::Events(payload) = &mut entry.action {
            payload.rejected = 0;
        }
    }
}

/// Merges the writes that have passed with the stored rows, and deals with the events that fail.
async fn try_out(
    table: &TableHandle,
    pinned: &PinnedRead,
    writes: &mut [&mut PendingWrite],
    verdicts: &mut [Verdict],
) -> Result<()> {
    tracing::debug!(table = table.name(), "merging writes before their commit");
    let entries = passed(writes, verdicts).flat_map(|write| write.append.entries.clone());
    let mut failures = pinned.try_out(entries.collect()).await?.into_iter().peekable();
    let (mut first, mut is_valid, now) = (0, true, table.node.world.clock.now());
    let all = writes.iter_mut().zip(verdicts);
    for (write, verdict) in all.filter(|(_, verdict)| matches!(verdict, Verdict::Passed)) {
        if !is_valid {
            // The trial included a write that is not going to commit.
            *verdict = Verdict::Later;
            continue;
        }
        let (Append { entries, rejects, .. }, mut before) = (&mut write.append, 0);
        for entry in entries {
            while let Some(MergeFailure { ordinal, error, record, .. }) =
                failures.next_if(|failure| failure.entry == first && is_valid)
            {
                let event = before + u64::from(ordinal);
                if let (Some(origin), LogAction::Events(payload)) =
                    (&write.skips, &mut entry.action)
                {
                    payload.rejected += 1;
                    rejects.push(RejectRecord {
                        origin: origin(event),
                        at: now,
                        error: error.message,
                        record,
                    });
                } else {
                    (*verdict, is_valid) = (Verdict::Failed(FailedEvent { event, error }), false);
                }
            }
            (first, before) = (first + 1, before + entry.events());
        }
    }
    Ok(())
}
