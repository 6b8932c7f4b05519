//! Commits to several tables and changes of definitions, in one call of a function in the server.

use keelstore_core::{Result, TableId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::log::{Answer, Blobs, describe};
use super::migrate::tagged;
use super::{PostgresCatalog, answer, mirrors};
use crate::model::{
    AppendOutcome, CatalogChange, CatalogTransaction, Commit, MirrorCursor, TransactionOutcome,
    draft_owner,
};
use crate::rules::mirror_changed;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum TransactionAnswer {
    Committed(Vec<Answer>),
    /// The answer is missing if the table is.
    Refused(TableId, Option<Answer>),
    MirrorChanged,
}

/// Describes a transactional change as the steps that the server's function takes.
fn steps(change: &CatalogChange, blobs: &mut Blobs) -> Result<Vec<Value>> {
    Ok(vec![match change {
        CatalogChange::RenameTables(renames) => {
            let step = |(id, from, to): &(_, String, _)| {
                let is_new = draft_owner(from).is_some();
                json!({"kind": "rename_table", "table": id, "name": to, "is_new": is_new})
            };
            return Ok(renames.iter().map(step).collect());
        }
        CatalogChange::DropTable { id, .. } => json!({"kind": "drop_table", "table": id}),
        CatalogChange::CreateView { name, view, .. } => {
            json!({"kind": "set_view", "name": name, "record": blobs.add_record(view)?})
        }
        CatalogChange::DropView { name } => json!({"kind": "set_view", "name": name}),
        CatalogChange::SetObject { kind, name, next, .. } => {
            let record = next.as_ref().map(|object| blobs.add_record(object)).transpose()?;
            json!({"kind": "set_object", "of": kind.name(), "name": name, "record": record})
        }
        CatalogChange::SetUser { name, next, .. } => {
            let record = next.as_ref().map(|user| blobs.add_record(user)).transpose()?;
            json!({"kind": "set_user", "name": name, "record": record})
        }
        CatalogChange::CreateSource { name, table, definition, state, cursor } => json!({
            "kind": "create_source",
            "name": name,
            "table": table,
            "record": blobs.add_record(&(definition.clone(), state.clone()))?,
            "sequence": cursor.sequence,
            "cursor": blobs.add_record(cursor)?,
        }),
        CatalogChange::AlterSource(source, None) => {
            let record = blobs.add_record(&source.stored_part())?;
            json!({"kind": "alter_source", "name": source.name, "record": record})
        }
        CatalogChange::RewindSource(source, cursor) => json!({
            "kind": "rewind_source", "id": source.id, "record": blobs.add_record(&source.stored_part())?,
            "sequence": cursor.sequence, "cursor": blobs.add_record(cursor)?, "files": cursor.files,
        }),
        CatalogChange::DropSource { name, .. } => json!({"kind": "drop_source", "name": name}),
        CatalogChange::SetMirror(mirror) => json!({
            "kind": "set_mirror", "id": mirror.id, "generation": mirror.generation,
            "record": blobs.add_record(mirror)?, "cursor": blobs.add_record(&MirrorCursor::default())?,
        }),
        CatalogChange::DropMirror(mirror) => json!({"kind": "drop_mirror", "id": mirror.id}),
        _ => unreachable!("the check refuses a change that is not transactional"),
    }])
}

/// `checked` is the revision that the changes were checked against, if there are any. Returns `None`
/// if the definitions have changed since.
pub async fn send(
    catalog: &PostgresCatalog,
    checked: Option<u64>,
    CatalogTransaction { commits, changes, mirror }: &CatalogTransaction,
) -> Result<Option<TransactionOutcome>> {
    let (mut blobs, mut described, mut alters) = (Blobs::new(catalog), Vec::new(), false);
    for Commit { table, writer, sequence, now, appends } in commits {
        let appends = appends.iter().map(|append| describe(append, &mut blobs));
        let appends = appends.collect::<Result<Vec<_>>>()?;
        alters |= appends.iter().any(|append| append.get("schema").is_some());
        described.push(json!({
            "table": table,
            "writer": *writer as i64,
            "sequence": sequence,
            "clock": now,
            "appends": appends,
        }));
    }
    let steps = changes.iter().map(|change| steps(change, &mut blobs));
    let steps = Value::Array(steps.collect::<Result<Vec<_>>>()?.concat()).to_string();
    let (checked, commits) = (checked.map(|it| it as i64), Value::Array(described).to_string());
    let mirror = mirror
        .as_ref()
        .map(|it| mirrors::describe(it, &mut blobs))
        .transpose()?
        .map(|it| it.to_string());
    let sql = &tagged(
        "SELECT keelstore.transact_TAG($1, $2, $3::TEXT::JSONB, $4::TEXT::JSONB, $5::TEXT::JSONB, $6)::TEXT AS answer",
    );
    let access = if changes.is_empty() { blobs.access() } else { super::Access::Bulk };
    let rows = catalog
        .connections
        .run(access, sql, &[&checked, &alters, &commits, &steps, &mirror, &blobs.slices()])
        .await?;
    Ok(match answer(&rows)? {
        None => None,
        Some(TransactionAnswer::MirrorChanged) => return Err(mirror_changed()),
        Some(TransactionAnswer::Committed(answers)) => {
            let results = answers.into_iter().map(Answer::committed).collect::<Result<_>>()?;
            Some(TransactionOutcome::Committed(results))
        }
        Some(TransactionAnswer::Refused(table, answer)) => {
            let refusal = answer.and_then(|answer| answer.committed().ok()?.refusal());
            Some(TransactionOutcome::Refused(table, refusal.unwrap_or(AppendOutcome::Outdated)))
        }
    })
}
