//! The edits of ALTER TABLE. Most change only the definition. One that the stored rows do not fit
//! makes the engine rewrite the table.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, new_null_array};
use datafusion::sql::sqlparser::ast::{Expr, Ident};

use keelstore_core::{
    Column, ColumnBuilder, ColumnDefault, ColumnId, ColumnType, Conversion, Error, Modifier,
    Result, TableDefinition, Value,
};
use keelstore_engine::{Table, Transaction};
use keelstore_formats::{Epoch, convert_column};

use super::options::alter;
use super::table::{column, constrain, default, enum_named};
use crate::common::error::from_datafusion;
use crate::ddl::objects::restart;
use crate::exec::for_one_batch;
use crate::parser::{ColumnEdit, DeclaredType, Edit, stored_expr};
use crate::planner::bind::Binder;
use crate::planner::query::Planner;

struct Alteration<'a> {
    planner: &'a Planner,
    work: &'a mut Transaction,
    table: &'a Arc<Table>,
    definition: TableDefinition,
    conversions: HashMap<ColumnId, Conversion>,
    /// Whether the rows must be checked or moved, even if no cell changes.
    needs_rewrite: bool,
}

pub(crate) async fn alter_table(
    planner: &Planner,
    work: &mut Transaction,
    table: &Arc<Table>,
    edits: &[Edit],
) -> Result<()> {
    let definition = table.schema().definition().clone();
    let mut all = Alteration {
        planner,
        work,
        table,
        definition,
        conversions: HashMap::new(),
        needs_rewrite: false,
    };
    for edit in edits {
        all.edit(edit).await?;
    }
    let Alteration { work, definition, conversions, needs_rewrite, .. } = all;
    crate::ddl::indexes::check(&planner.names.statement.session, &definition)?;
    crate::planner::live_views::check_altered(planner, table.schema(), &definition)?;
    match needs_rewrite || !conversions.is_empty() || definition.key != table.schema().key {
        true => work.rewrite_table(table, definition, conversions).await,
        false => work.alter_table(table, definition).await,
    }
}

fn stored(values: &ArrayRef, column: &Column) -> Result<ArrayRef> {
    let (given, bad) = convert_column(values, column, Epoch::default(), true)?;
    bad.first().map_or(Ok(given.values), |first| Err(first.state.error(&first.message)))
}

impl Alteration<'_> {
    fn check_unread(&mut self, column: &str) -> Result<()> {
        crate::ddl::policies::check_unread(&self.work.names()?, self.table.name(), column)
    }

    fn own_name(&self) -> &str {
        self.planner.path().defined.objects.split(self.table.name()).1
    }

    async fn edit(&mut self, edit: &Edit) -> Result<()> {
        let name = self.own_name().to_owned();
        match edit {
            Edit::Add { column, if_not_exists: true, .. }
                if self.definition.id_of(&column.column.name).is_ok() =>
            {
                Ok(())
            }
            Edit::Add { column: declared, constraints, .. } => {
                let new = column(self.planner, self.work, declared).await?;
                self.definition.add_column(new, self.planner.now())?;
                self.generate(self.definition.columns[self.definition.columns.len() - 1].clone())?;
                constrain(&mut self.definition, &name, constraints)
            }
            Edit::Drop { column, if_exists: true, .. }
                if self.definition.id_of(column).is_err() =>
            {
                Ok(())
            }
            Edit::Drop { column, cascade, .. } => {
                let id = self.definition.id_of(column)?;
                self.check_unread(column)?;
                self.definition.row_security.policies.retain(|it| !cascade || !it.reads(id));
                self.definition
                    .views
                    .retain(|it| !cascade || it.inputs.iter().all(|it| it.1 != id));
                self.definition.drop_column(column)
            }
            &Edit::EnableRowSecurity(is_on) => {
                self.definition.row_security.is_enabled = is_on;
                crate::ddl::policies::check_can_have_policies(self.table)
            }
            &Edit::ForceRowSecurity(is_on) => {
                self.definition.row_security.is_forced = is_on;
                crate::ddl::policies::check_can_have_policies(self.table)
            }
            Edit::Rename { column, to } => {
                self.check_unread(column).and_then(|()| self.definition.rename_column(column, to))
            }
            Edit::Alter { column, edit } => self.edit_column(column, edit).await,
            Edit::AddConstraint(constraints) => constrain(&mut self.definition, &name, constraints),
            Edit::DropConstraint { name: own, .. }
                if *own == format!("{name}_pkey") && !self.definition.key.is_empty() =>
            {
                Err(Error::invalid("the key cannot be altered; build a new table and SWAP them"))
            }
            Edit::DropConstraint { name, if_exists } => {
                let was_there =
                    self.definition.constraints.extract_if(.., |it| it.name == *name).count() > 0;
                if was_there || *if_exists {
                    Ok(())
                } else {
                    Err(Error::not_found("constraint", name))
                }
            }
            Edit::Set(options) => options
                .iter()
                .try_for_each(|(name, value)| alter(&mut self.definition, name, value)),
        }
    }

    /// Computes a new column's default for each stored row, if it is not one value for all.
    fn generate(&mut self, new: Column) -> Result<()> {
        let id = new.id;
        let conversion: Conversion = match &new.default {
            Some(ColumnDefault::Expression(text)) => self.conversion(&stored_expr(text)?, &new)?.0,
            &Some(ColumnDefault::Serial(sequence)) => {
                let used = AtomicI64::new(0);
                Box::new(move |rows| {
                    let first = used.fetch_add(rows.num_rows() as i64, Ordering::Relaxed);
                    let value =
                        |nth: i64| nth.checked_mul(sequence.increment)?.checked_add(sequence.start);
                    stored(
                        &(Arc::new(
                            (first..first + rows.num_rows() as i64)
                                .map(value)
                                .collect::<Int64Array>(),
                        ) as _),
                        &new,
                    )
                })
            }
            _ => return Ok(()),
        };
        self.conversions.insert(id, conversion);
        Ok(())
    }

    async fn edit_column(&mut self, name: &str, edit: &ColumnEdit) -> Result<()> {
        let mut column = self.definition.column_mut(name)?.clone();
        let is_identity = column.sequence().is_some_and(|it| it.identity.is_some());
        let refusal = |cause: &str| Err(Error::invalid(format!("column {name:?} {cause}")));
        match edit {
            ColumnEdit::Type { to, using } => return self.retype(column, to, using.as_ref()),
            ColumnEdit::Default(_) | ColumnEdit::NotNull(false) if is_identity => {
                return refusal("is an identity column; DROP IDENTITY first");
            }
            ColumnEdit::Default(None) => column.default = None,
            ColumnEdit::Default(Some(expr)) => {
                column.default = default(self.planner, self.work, &column, expr).await?
            }
            &ColumnEdit::NotNull(not_null) => {
                self.needs_rewrite |= not_null && !column.not_null;
                column.not_null = not_null;
            }
            ColumnEdit::AddIdentity(_) if column.default.is_some() => {
                return refusal("already has a DEFAULT");
            }
            ColumnEdit::AddIdentity(sequence) => {
                column.default = Some(ColumnDefault::Serial(*sequence))
            }
            ColumnEdit::DropIdentity { .. } if is_identity => column.default = None,
            ColumnEdit::DropIdentity { if_exists: true } => {}
            ColumnEdit::DropIdentity { .. } => return refusal("is no identity column"),
            ColumnEdit::Restart(at) => restart(self.table, &column, *at).await?,
        }
        *self.definition.column_mut(name)? = column;
        Ok(())
    }

    fn retype(&mut self, old: Column, to: &DeclaredType, using: Option<&Expr>) -> Result<()> {
        let (schema, name) = (self.table.schema(), &old.name);
        let refusal = |cause: &str| {
            Err(Error::unsupported(format!("column {name:?} cannot get this type: {cause}")))
        };
        let place = schema.columns.iter().position(|it| {
            it.id == old.id && it.ty == old.ty && !self.conversions.contains_key(&it.id)
        });
        let Some(place) = place else {
            return refusal("this statement has already added or changed it");
        };
        if to.is_serial {
            return refusal("use ADD GENERATED BY DEFAULT AS IDENTITY");
        }
        let modifier = to
            .user_type
            .as_ref()
            .map(|name| enum_named(self.planner, self.work, name))
            .transpose()?;
        let mut new = Column {
            ty: to.ty.clone(),
            modifier: modifier.or(to.modifier.clone()),
            is_inferred: false,
            ..old.clone()
        };
        let itself = Expr::Identifier(Ident::with_quote('"', &schema.columns[place].name));
        // ORMs add a plain cast, whether or not it is needed.
        let is_plain = |using: &Expr| match using {
            Expr::Cast { expr, data_type, .. } => {
                matches!(&**expr, Expr::Identifier(own) if crate::parser::identifier(own) == schema.columns[place].name)
                    && DeclaredType::of(data_type)
                        .is_ok_and(|it| (&it.ty, &it.modifier) == (&to.ty, &to.modifier))
            }
            _ => false,
        };
        // A number with a fraction would lose the zeros at its end on the way to TEXT, unlike in a cast.
        let is_respelled = new.ty == ColumnType::Text && old.ty.is_number() && !old.ty.is_integer();
        if using.is_none_or(is_plain)
            && !is_respelled
            && self.definition.can_widen(&old, &new.ty)
            && Modifier::widens(old.modifier.as_ref(), new.modifier.as_ref())
        {
            self.definition.widen_column(name, new.ty)?;
            let widened = self.definition.column_mut(name)?;
            (widened.modifier, widened.is_inferred) = (new.modifier, false);
            return Ok(());
        }

        let is_instant =
            |column: &Column| matches!(column.ty, ColumnType::Timestamp | ColumnType::TimestampTz);
        let keeps_numbers = old.ty.is_integer() && new.ty.is_integer()
            || is_instant(&old)
                && is_instant(&new)
                && new.modifier.is_none()
                && self.planner.context.zone.fixed_offset() == Some(0);
        if schema.version == Some(old.id) && !(keeps_numbers && using.is_none_or(is_plain)) {
            return refusal(
                "it is the version, and the stored versions of cells and deletes would no longer compare with it",
            );
        }
        let (conversion, reads) = self.conversion(using.unwrap_or(&itself), &new)?;
        let has_only_the_key =
            reads.is_some_and(|reads| reads.iter().all(|it| schema.key_columns().contains(it)));
        if schema.key.contains(&old.id) && !has_only_the_key {
            return refusal("it is in the key, so USING must depend only on the key");
        }
        if let Some(ColumnDefault::Constant(value)) = &old.default {
            let converted = self.convert_default(place, value, &itself, &new);
            let advice = |error: Error| Error {
                message: format!(
                    "the DEFAULT of column {name:?} does not convert; DROP DEFAULT first"
                ),
                ..error
            };
            new.default = Some(ColumnDefault::Constant(converted.map_err(advice)?));
        }
        self.conversions.insert(old.id, conversion);
        *self.definition.column_mut(name)? = Column { earlier: None, ..new };
        Ok(())
    }

    fn convert_default(
        &self,
        place: usize,
        value: &Value,
        itself: &Expr,
        new: &Column,
    ) -> Result<Value<'static>> {
        let cells = self.table.schema().columns.iter().enumerate().map(|(index, it)| {
            let cell = if index == place {
                ColumnBuilder::collect(&it.ty, [value.clone()])
            } else {
                new_null_array(&it.ty.arrow(), 1)
            };
            (&it.name, cell)
        });
        let converted = self.conversion(itself, new)?.0(&RecordBatch::try_from_iter(cells)?)?;
        let value = Value::at(&converted, 0).into_owned();
        new.modifier.as_ref().map_or(Ok(value.clone()), |modifier| modifier.apply(value))
    }

    /// Compiles an expression over the table's rows. Also returns the columns that it reads, or `None`
    /// if it is volatile.
    fn conversion(&self, using: &Expr, to: &Column) -> Result<(Conversion, Option<Vec<usize>>)> {
        let mut binder =
            Binder::new(&self.planner.names.statement.session, None, self.planner.context.clone());
        binder.path = Some(self.planner.path().clone());
        let (expr, input) = binder.conversion((self.own_name(), self.table.schema()), using, to)?;
        let reads = expr.column_refs().into_iter().map(|column| input.index_of_column(column).ok());
        let (reads, to) =
            (reads.collect::<Option<_>>().filter(|_| !expr.is_volatile()), to.clone());
        let compiled = for_one_batch(expr, &input)?;
        let convert = move |rows: &RecordBatch| {
            let values =
                compiled.evaluate(rows).and_then(|values| values.into_array(rows.num_rows()));
            stored(
                &values.map_err(|error| {
                    from_datafusion(error).at(format_args!("column {:?}", to.name))
                })?,
                &to,
            )
        };
        Ok((Box::new(convert), reads))
    }
}
