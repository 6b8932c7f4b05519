//! From a batch of records to the sink: drop those that are bad or unwanted, transform, and check.

use arrow::array::BooleanArray;
use arrow::buffer::BooleanBuffer;
use arrow::compute::nullif;
use keelstore_core::{Draft, Given, Op, Result, Violation};

use super::changes::Need;
use super::{Decoder, Reject};
use crate::{OnError, Transform, Transformed};

/// What is known of some records of a batch besides their fields. Each list is in their order.
#[derive(Default)]
pub(super) struct Notes {
    pub violations: Vec<Violation>,
    pub left_out: Vec<u32>,
    /// The delete records that have only a key.
    pub bare: Vec<u32>,
    /// The cells that patches leave unchanged, as (record, column) pairs.
    pub unchanged: Vec<(u32, usize)>,
    /// The changes to the table that records need, in any order.
    pub needs: Vec<(u32, Need)>,
    /// The record whose fault no option skips.
    pub fatal: Option<u32>,
}

impl Decoder<'_> {
    /// Filters, transforms and checks a batch, and passes it to the sink. `draft` has an event for
    /// each record, and `record` returns a record's text.
    pub(super) fn emit(
        &mut self,
        mut draft: Draft,
        mut notes: Notes,
        record: impl Fn(usize) -> String,
    ) -> Result<()> {
        self.fill_from_folders(&mut draft, &mut notes)?;
        let Notes { mut violations, left_out, bare, unchanged, mut needs, fatal } = notes;
        needs.retain(|(record, _)| draft.ops[*record as usize] != Op::Delete);
        let (first, len) = (self.report.records, draft.ops.len());
        self.report.records += len as u64;
        let metadata = self.metadata.iter().map(|all| all.slice(first as usize, len));
        draft.columns.extend(metadata.map(|values| Some(Given::everywhere(values))));

        if let Some(inputs) = self.transform.map(Transform::inputs) {
            for &(record, column) in unchanged.iter().filter(|(_, c)| inputs.deciding.contains(c)) {
                let message = format!(
                    "column {:?}: WHERE or _op reads it, and Debezium has left its large value \
                     out; the table needs REPLICA IDENTITY FULL",
                    inputs.columns[column].name
                );
                violations.push(Violation::new(record as usize, message));
            }
        }

        // `origins` maps each event of the draft to its record.
        let skipped = self.skipped.saturating_sub(first).min(len as u64) as usize;
        let mut origins: Vec<u32> = (skipped as u32..len as u32).collect();
        violations.retain(|bad| bad.event >= skipped);
        for name in self.fields.in_header.iter().filter(|_| self.columns.is_for_source) {
            self.report.unknown_fields.add(name, first + skipped as u64..first + len as u64);
        }
        if origins.len() < len || !violations.is_empty() || !left_out.is_empty() {
            let mut is_out = vec![false; len];
            violations.iter().for_each(|bad| is_out[bad.event] = true);
            left_out.iter().for_each(|&record| is_out[record as usize] = true);
            origins.retain(|&record| !is_out[record as usize]);
            draft = draft.select(&origins)?;
        }
        let of_record = |origins: &[u32], bad: Violation| Violation {
            event: origins[bad.event] as usize,
            ..bad
        };
        if let Some(transform) = self.transform {
            let place = |record| Some(origins.binary_search(record).ok()? as u32);
            let bare: Vec<_> = bare.iter().filter_map(place).collect();
            let Transformed { draft: made, origins: kept, violations: bad } =
                transform.apply(&draft, &bare, self.now.instant)?;
            violations.extend(bad.into_iter().map(|bad| of_record(&origins, bad)));
            (draft, origins) = (made, kept.iter().map(|&event| origins[event as usize]).collect());
        }
        let event_of = |record: u32| Some(origins.binary_search(&record).ok()? as u32);
        let mut unchanged: Vec<_> = unchanged
            .into_iter()
            .filter_map(|(record, column)| Some((event_of(record)?, column)))
            .collect();
        if let Some(transform) = self.transform {
            unchanged = computed_from(transform, draft.columns.len(), &unchanged);
            leave_out(&mut draft, unchanged.clone())?;
        }
        unchanged.sort_unstable();
        draft.keep_only(self.table, self.now, &unchanged)?;

        let (mut events, bad) = draft.check(self.table, self.now, Vec::new())?;
        let bad: Vec<_> = bad.into_iter().map(|bad| of_record(&origins, bad)).collect();
        if !bad.is_empty() {
            origins.retain(|&record| {
                bad.binary_search_by_key(&(record as usize), |bad| bad.event).is_err()
            });
        }
        violations.extend(bad);
        violations.sort_by_key(|bad| bad.event);
        violations.dedup_by_key(|bad| bad.event);
        if self.options.on_error == OnError::Stop && !violations.is_empty() {
            violations.truncate(1);
            origins.retain(|&record| (record as usize) < violations[0].event);
            events = events.slice(0..origins.len());
        }
        for Violation { event, message, state } in violations {
            let index = first + event as u64;
            self.report.add_reject(Reject {
                index,
                error: message,
                state,
                record: record(event),
                is_fatal: fatal == Some(event as u32),
            })?;
        }
        // Only a record that becomes an event may change the table.
        for (_, need) in
            needs.into_iter().filter(|(record, _)| origins.binary_search(record).is_ok())
        {
            self.report.changes.add(need, &self.fields.new_names);
        }
        if self.columns.is_for_source {
            self.report.origins.extend(origins.iter().map(|&record| first + u64::from(record)));
        }
        if events.is_empty() {
            return Ok(());
        }
        self.report.events += events.len() as u64;
        self.batches += 1;
        (self.sink)(events)
    }
}

/// The cells of the table's columns that are computed from any of these cells of the inputs.
fn computed_from(
    transform: &dyn Transform,
    columns: usize,
    inputs: &[(u32, usize)],
) -> Vec<(u32, usize)> {
    let readers = |&(event, input): &(u32, usize)| {
        (0..columns)
            .filter(move |&column| transform.reads(column).contains(&input))
            .map(move |column| (event, column))
    };
    inputs.iter().flat_map(readers).collect()
}

/// Makes these cells absent.
fn leave_out(draft: &mut Draft, mut cells: Vec<(u32, usize)>) -> Result<()> {
    cells.sort_unstable_by_key(|&(_, column)| column);
    for cells in cells.chunk_by(|a, b| a.1 == b.1) {
        let Some(given) = &mut draft.columns[cells[0].1] else { continue };
        let mut is_out = vec![false; draft.ops.len()];
        cells.iter().for_each(|&(event, _)| is_out[event as usize] = true);
        let present = BooleanBuffer::collect_bool(is_out.len(), |event| {
            given.is_present(event) && !is_out[event]
        });
        *given = Given {
            values: nullif(&given.values, &BooleanArray::from(is_out))?,
            present: Some(present),
        };
    }
    Ok(())
}
