//! Derives a table's definition from its upstream table, and decides whether its rows survive a change of that.

use std::collections::BTreeMap;

use keelstore_catalog::{Fallback, MirroredTable, UpstreamColumn, UpstreamTable};
use keelstore_core::{
    Column, ColumnDefault, ColumnId, ColumnType, Error, IndexSource, Modifier, Result, Schema,
    TableDefinition, Upsert, Value, WriteTime,
};
use keelstore_formats::postgres::{Misfit, value_of_text};

/// Gives each column of a misfit a type that holds more values. Returns whether any column has got one.
pub(super) fn fall_back(table: &mut MirroredTable, schema: &Schema, misfit: &Misfit) -> bool {
    let mut has_widened = false;
    for &column in &misfit.columns {
        let ty = match &schema.columns[column].ty {
            ColumnType::Text => continue,
            ColumnType::Decimal { .. } => ColumnType::Numeric,
            _ => ColumnType::Text,
        };
        let UpstreamColumn { number, ty: usual, .. } = &table.upstream.columns[column];
        table
            .fallbacks
            .insert(*number, Fallback { table: table.upstream.oid, usual: usual.clone(), ty });
        has_widened = true;
    }
    has_widened
}

fn retype(table: &mut TableDefinition, name: &str, ty: ColumnType) -> Result<()> {
    let old = table.column_mut(name)?.clone();
    if old.ty == ty {
        return Ok(());
    }
    let computes = |source: &IndexSource| matches!(source, IndexSource::Expression(it) if it.inputs.iter().any(|it| it.1 == old.id));
    let index = table.indexes.iter().find(|it| it.parts.iter().any(|part| computes(&part.source)));
    let view = table.views.iter().find(|it| it.inputs.iter().any(|it| it.1 == old.id));
    let reader =
        index.map(|it| ("index", &it.name)).or(view.map(|it| ("materialized view", &it.name)));
    if let Some((kind, reader)) = reader.filter(|_| !old.ty.widens_in_a_key_to(&ty)) {
        return Err(Error::invalid(format!(
            "column {name:?} must change from {} to {ty}, but {kind} {reader:?} reads it",
            old.ty
        )));
    } else if table.can_widen(&old, &ty) {
        return table.widen_column(name, ty);
    }
    *table.column_mut(name)? = Column { ty, earlier: old.earlier.map(|_| Value::Null), ..old };
    Ok(())
}

/// Returns `old`, which has the columns of `was`, with those of `now`. A column that both have keeps its id, and
/// so its indexes. `earlier` has the new columns' values in the stored rows, by their numbers.
pub(super) fn reshaped(
    old: &TableDefinition,
    (was, now): (&UpstreamTable, &UpstreamTable),
    fallbacks: &BTreeMap<u32, Fallback>,
    earlier: &BTreeMap<u32, Value<'static>>,
) -> Result<TableDefinition> {
    let id_of = |column: &UpstreamColumn| {
        let name = if was.oid == now.oid { &was.column(column.number)?.name } else { &column.name };
        old.id_of(name).ok()
    };
    let (kept, mut next) = (Vec::from_iter(now.columns.iter().map(id_of)), old.clone());
    next.key.clear();
    for Column { id, name, .. } in old.columns.iter().filter(|it| !kept.contains(&Some(it.id))) {
        next.sort_by.retain(|it| it != id);
        next.drop_column(name)?;
    }
    for column in &mut next.columns {
        let place = kept.iter().position(|it| *it == Some(column.id)).expect("it was kept");
        now.columns[place].name.clone_into(&mut column.name);
    }
    let mut columns = Vec::new();
    for (UpstreamColumn { number, name, ty, modifier, .. }, id) in now.columns.iter().zip(kept) {
        let fallback = fallbacks.get(number).filter(|it| it.table == now.oid && it.usual == *ty);
        let (ty, modifier) = fallback.map_or((ty, modifier.clone()), |it| (&it.ty, None));
        if id.is_some() {
            retype(&mut next, name, ty.clone())?;
        } else {
            let default = earlier.get(number).cloned().map(ColumnDefault::Constant);
            next.add_column(
                Column { default, ..Column::new(ColumnId(0), name, ty.clone()) },
                WriteTime::default(),
            )?;
        }
        let own = next.column_mut(name)?.clone();
        let earlier = own.earlier.filter(|_| !old.columns.is_empty());
        columns.push(Column { modifier, earlier, default: None, not_null: false, ..own });
    }
    let key =
        now.key.iter().filter_map(|number| now.columns.iter().position(|it| it.number == *number));
    if key.clone().all(|place| columns[place].ty.can_be_in_a_key()) {
        for place in key {
            columns[place].not_null = true;
            next.key.push(columns[place].id);
        }
    }
    let upsert = if next.key.is_empty() { Upsert::None } else { Upsert::Full };
    Ok(TableDefinition { columns, upsert, ..next })
}

/// Says what may have changed a table's rows without a trace in the log.
fn unlogged_change(was: &UpstreamTable, now: &UpstreamTable) -> Option<String> {
    let new = Vec::from_iter(now.columns.iter().filter(|it| was.column(it.number).is_none()));
    let mut both = now.columns.iter().filter_map(|it| Some((was.column(it.number)?, it)));
    let mut rewritten = was
        .parts
        .iter()
        .filter_map(|(oid, was)| Some((was, now.parts.get(oid).filter(|it| it.file != was.file)?)));
    // A table without partitions has no file that could show a rewrite.
    let has_new_file =
        rewritten.clone().next().is_some() || was.parts.is_empty() && !now.parts.is_empty();
    let cause = if was.oid != now.oid {
        "another table has taken its name"
    } else if was.key != now.key || was.coverage != now.coverage {
        "its key, or the way in which it is published, has changed"
    } else if was
        .parts
        .iter()
        .any(|(oid, part)| now.parts.get(oid).is_none_or(|it| it.attachment != part.attachment))
    {
        "a partition was detached or dropped, or it was moved between schemas"
    } else if rewritten
        .any(|(was, now)| now.may_be_unlogged && (was.toast.is_none() || was.toast != now.toast))
    {
        "it has a new file, and may have been unlogged meanwhile"
    } else if has_new_file
        && (!new.is_empty() || both.clone().any(|(was, now)| was.version != now.version))
    {
        "ALTER TABLE may have rewritten its values"
    } else if let Some((_, column)) =
        both.find(|(was, now)| was.meaning.iter().any(|it| !now.meaning.contains(it)))
    {
        return Some(format!("the type of column {:?} has changed", column.name));
    } else if new.first().is_some_and(|it| {
        it.number <= was.columns_ever || now.columns_ever != was.columns_ever + new.len() as u32
    }) {
        // A column that has come and gone may have had the name of a new one.
        "its new columns cannot be told apart in the log"
    } else {
        return None;
    };
    Some(cause.to_owned())
}

/// Returns the definition under which a table's stored rows are those of `now`, or why there is none.
pub(super) fn evolved(
    table: &MirroredTable,
    schema: &Schema,
    now: &UpstreamTable,
    clamps_infinity: bool,
) -> Result<TableDefinition, String> {
    let (was, mut earlier) = (&table.upstream, BTreeMap::new());
    unlogged_change(was, now).map_or(Ok(()), Err)?;
    for UpstreamColumn { number, name, ty, .. } in
        now.columns.iter().filter(|it| was.column(it.number).is_none())
    {
        let mut values = was.parts.keys().map(|oid| now.parts[oid].earlier.get(name));
        let first = values.next().flatten();
        if values.any(|other| other != first) {
            return Err(format!("its partitions differ in the default of column {name:?}"));
        } else if let Some(text) = first {
            earlier.insert(*number, value_of_text(text, ty, clamps_infinity)?.into_owned());
        }
    }
    let next = reshaped(schema, (was, now), &table.fallbacks, &earlier)
        .and_then(Schema::new)
        .map_err(|error| error.message)?;
    let keeps_values = |new: &Column| {
        schema.columns.iter().all(|old| {
            old.id != new.id || Modifier::widens(old.modifier.as_ref(), new.modifier.as_ref())
        })
    };
    match schema.leads_to(&next) && next.columns.iter().all(keeps_values) {
        true => Ok(next.definition().clone()),
        false => Err("the type of a column has changed".to_owned()),
    }
}
