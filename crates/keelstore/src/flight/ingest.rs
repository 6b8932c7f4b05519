//! Bulk ingest: a stream of batches as one write.

use arrow::datatypes::{DataType, Schema};
use arrow_flight::sql::{CommandStatementIngest, TableExistsOption, TableNotExistOption};
use keelstore_core::{ColumnType, Error, ErrorKind, Result};
use keelstore_sql::quoted;

use super::Flight;
use super::batches::Incoming;

/// Returns the CREATE TABLE statement for an Arrow schema. The table has no primary key.
/// `table` is its name as SQL spells it.
fn create_statement(table: &str, schema: &Schema) -> Result<String> {
    let columns = schema.fields().iter().map(|field| {
        let (name, arrow) = (field.name(), field.data_type());
        let none = || {
            Error::invalid(format!(
                "column {name:?}: no type holds {arrow}; create the table first"
            ))
        };
        Ok(format!(
            "{} {}",
            quoted(name),
            ColumnType::of_field(field)
                .or(match arrow {
                    DataType::Time32(_) | DataType::Time64(_) => Some(ColumnType::Time),
                    DataType::Interval(_) | DataType::Duration(_) => Some(ColumnType::Interval),
                    _ => None,
                })
                .ok_or_else(none)?
        ))
    });
    Ok(format!("CREATE TABLE {} ({})", table, columns.collect::<Result<Vec<_>>>()?.join(", ")))
}

impl Flight {
    /// Writes the incoming batches to the command's table, and returns the number of rows.
    pub async fn ingest(
        &self,
        command: CommandStatementIngest,
        mut incoming: Incoming,
    ) -> Result<i64> {
        let given = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
        if command.temporary || given(&command.catalog).is_some_and(|it| it != "keelstore") {
            return Err(Error::invalid(
                "only the lasting tables of the catalog keelstore take rows",
            ));
        } else if let Some(name) = command.options.keys().next() {
            return Err(Error::invalid(format!("there is no option {name:?}; ingest takes none")));
        }
        self.services.engine.refresh().await?;
        let (table, options) =
            (&command.table, command.table_definition_options.unwrap_or_default());
        let (schema, own) = match given(&command.schema) {
            Some(schema) => (schema, table.as_str()),
            None => keelstore_sql::split_name(&self.services.sql.schemas(), table),
        };
        let name = format!("{}.{}", quoted(&schema), quoted(own));
        let (client, shown) = (
            self.client(false)?,
            format!("ingest into {}", if schema == "public" { quoted(own) } else { name.clone() }),
        );
        let begin = || self.services.sql.load(&client, (&schema, own), &shown);
        let mut load = match (begin().await, options.if_exists()) {
            (Ok(load), TableExistsOption::Append | TableExistsOption::Unspecified) => load,
            (Ok(_), TableExistsOption::Fail) => {
                return Err(Error::already_exists("table", table));
            }
            (Ok(_), TableExistsOption::Replace) => {
                let advice = "it would lose its key and its rules; fill another and SWAP them";
                return Err(Error::invalid(format!("table {table:?} is not replaced: {advice}")));
            }
            (Err(error), _)
                if error.kind == ErrorKind::NotFound
                    && options.if_not_exist() == TableNotExistOption::Create =>
            {
                let schema =
                    incoming.schema().await?.ok_or_else(|| Error::invalid("no schema was sent"))?;
                self.run(create_statement(&name, &schema)?, Vec::new()).await?;
                begin().await?
            }
            (Err(error), _) => return Err(error),
        };
        while let Some(batch) = load.wait(incoming.next()).await? {
            load.push(batch).await?;
        }
        Ok(load.finish().await? as i64)
    }
}
