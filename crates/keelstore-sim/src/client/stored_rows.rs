//! The simulated statements that log stored rows, and not events: a DELETE from a table without a key,
//! and a rewrite.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use keelstore_core::{Result, RowId};

use super::{Client, rows_of};
use crate::run::note;

impl Client {
    /// Deletes about a third of the rows. They are chosen by their values, because the model has no ids.
    pub async fn delete_some(&self, table: &str, salt: u8) -> Result<()> {
        let mut work = self.engine.transaction();
        let (table, view) = (work.table(table)?, work.read_view());
        let promised = self.history(table.id()).promised();
        self.told("a cut", self.engine.pin(&view, std::slice::from_ref(&table)).await)?;
        let (pinned, _) = self.told("a read at a cut", view.table(&table, None).await)?;
        let (snapshot, processes) = self.gather(&pinned).await?;
        self.history(table.id()).judge(&snapshot, promised, &[], &processes);

        let ids = snapshot.parts().flat_map(|part| {
            let ids = RowId::all_in(&part.chunk.in_memory().expect("it was loaded").row_ids());
            part.visible().set_indices().map(|row| ids[row]).collect::<Vec<_>>()
        });
        let hash = |text: String| BuildHasherDefault::<DefaultHasher>::new().hash_one((salt, text));
        let doomed: Vec<_> = ids
            .zip(rows_of(table.schema(), snapshot.parts()))
            .filter(|(_, row)| hash(format!("{row:?}")) % 3 == 0)
            .collect();
        if doomed.is_empty() {
            return Ok(());
        }
        note(|| format!("p{} deletes from {}: {doomed:?}", self.process.id, table.name()));
        let ids: Vec<_> = doomed.iter().map(|it| it.0).collect();
        self.history(table.id()).deletes_sent(table.schema().revision, doomed);
        self.told("a held DELETE", work.open(&table).await)?;
        self.told("a held DELETE", work.delete_rows(&table, ids.clone(), &view, true).await)?;
        self.told("DELETE", work.commit().await)?;
        self.history(table.id()).deletes_acknowledged(&ids);
        Ok(())
    }

    /// Rewrites a table without changing a cell, so that the model stays as it is.
    pub async fn rewrite(&self, table: &str) -> Result<()> {
        let mut work = self.engine.transaction();
        let table = work.table(table)?;
        let definition = table.schema().definition().clone();
        note(|| format!("p{} rewrites {}", self.process.id, table.name()));
        self.told(
            "a rewrite",
            work.rewrite_table(&table, definition.clone(), HashMap::new()).await,
        )?;
        self.told("a rewrite's commit", work.commit().await)?;
        self.history(table.id()).alteration_acknowledged(definition);
        Ok(())
    }
}
