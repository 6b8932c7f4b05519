//! `MERGE HLL`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray};

use super::{Action, Work};
use crate::{Error, Result, Sketch};

enum Cell<'a> {
    /// The bytes as they were stored or assigned, not parsed.
    Bytes(Option<&'a [u8]>),
    Merged(Sketch),
}

pub(super) fn merge(work: &Work, index: usize) -> Result<ArrayRef> {
    let (old, given) = work.old_and_given(index)?;
    let (old, given) = (old.as_binary_view(), given.as_binary_view());
    let parse = |bytes| Sketch::parse(bytes).map_err(Error::bug);
    let mut cells: Vec<_> = old.iter().map(Cell::Bytes).collect();
    for step in &work.decided.steps {
        let (cell, event) = (&mut cells[step.row as usize], step.event as usize);
        let value = given.is_valid(event).then(|| given.value(event));
        if matches!(step.action, Action::Start | Action::Clear) {
            *cell = Cell::Bytes(None);
        }
        match (step.action, value) {
            (Action::Assign, _) if work.is_present(index, step.event) => *cell = Cell::Bytes(value),
            (Action::Start | Action::Merge, Some(value)) => {
                let mut sketch = parse(value)?;
                match cell {
                    Cell::Merged(union) => {
                        union.add(&sketch);
                        continue;
                    }
                    Cell::Bytes(Some(bytes)) => sketch.add(&parse(bytes)?),
                    Cell::Bytes(None) => {}
                }
                *cell = Cell::Merged(sketch);
            }
            _ => {}
        }
    }
    let bytes = |cell| match cell {
        Cell::Bytes(bytes) => bytes.map(<[u8]>::to_vec),
        Cell::Merged(sketch) => Some(sketch.to_bytes()),
    };
    Ok(Arc::new(cells.into_iter().map(bytes).collect::<BinaryViewArray>()))
}
