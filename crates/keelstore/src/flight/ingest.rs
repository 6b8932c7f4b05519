//! Bulk ingest: a stream of batches as one write.

use arrow::datatypes::Schema;
use arrow_flight::sql::{CommandStatementIngest, TableExistsOption, TableNotExistOption};
use keelstore_core::{ColumnType, Error, ErrorKind, Result};
use keelstore_sql::quoted;

use super::Flight;
use super::batches::Incoming;

/// Returns the CREATE TABLE statement for an Arrow schema. The table has no primary key.
fn create_statement(table: &str, schema: &Schema) -> Result<String> {
    let columns = schema.fields().iter().map(|field| {
        let (name, arrow) = (field.name(), field.data_type());
        let none = || {
            Error::invalid(format!(
                "column {name:?}: no type holds {arrow}; create the table first"
            ))
        };
        Ok(format!("{} {}", quoted(name), ColumnType::of_field(field).ok_or_else(none)?))
    });
    Ok(format!(
        "CREATE TABLE {} ({})",
        quoted(table),
        columns.collect::<Result<Vec<_>>>()?.join(", ")
    ))
}

impl Flight {
    /// Writes the incoming batches to the command's table, and returns the number of rows.
    pub async fn ingest(
        &self,
        command: CommandStatementIngest,
        mut incoming: Incoming,
    ) -> Result<i64> {
        let is_other = |given: &Option<String>, own| {
            given.as_deref().is_some_and(|it| !["", own].contains(&it))
        };
        if command.temporary
            || is_other(&command.schema, "public")
            || is_other(&command.catalog, "keelstore")
        {
            return Err(Error::invalid("only the tables of the schema public take rows"));
        } else if let Some(name) = command.options.keys().next() {
            return Err(Error::invalid(format!("there is no option {name:?}; ingest takes none")));
        }
        let (table, options) =
            (&command.table, command.table_definition_options.unwrap_or_default());
        let (client, shown) = (self.client(), format!("ingest into {}", quoted(table)));
        let begin = || self.services.sql.load(&client, table, &shown);
        let mut load = match (begin().await, options.if_exists()) {
            (Ok(load), TableExistsOption::Append | TableExistsOption::Unspecified) => load,
            (Ok(_), TableExistsOption::Fail) => {
                return Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("table {table:?} already exists"),
                ));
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
                self.run(create_statement(table, &schema)?, Vec::new()).await?;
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
