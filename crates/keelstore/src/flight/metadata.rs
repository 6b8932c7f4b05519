//! Answers tools' requests for metadata about the server and its tables, in the schemas that Flight
//! SQL prescribes.

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::error::FlightError;
use arrow_flight::sql::metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder};
use arrow_flight::sql::{
    Command, Nullable, Searchable, SqlInfo, SqlSupportedTransaction, XdbcDataType,
};
use keelstore_core::{ColumnBuilder, ColumnType, Error, Result, Value};
use keelstore_sql::Relation;

use super::Flight;
use super::batches::sent_schema;

const CATALOG: &str = "keelstore";
const KINDS: [&str; 3] = ["SYSTEM TABLE", "TABLE", "VIEW"];

const TYPES: [(&str, XdbcDataType); 14] = [
    ("BOOLEAN", XdbcDataType::XdbcBit),
    ("SMALLINT", XdbcDataType::XdbcSmallint),
    ("INT", XdbcDataType::XdbcInteger),
    ("BIGINT", XdbcDataType::XdbcBigint),
    ("REAL", XdbcDataType::XdbcReal),
    ("DOUBLE PRECISION", XdbcDataType::XdbcDouble),
    ("DECIMAL", XdbcDataType::XdbcDecimal),
    ("TEXT", XdbcDataType::XdbcVarchar),
    ("JSON", XdbcDataType::XdbcVarchar),
    ("BYTEA", XdbcDataType::XdbcVarbinary),
    ("UUID", XdbcDataType::XdbcBinary),
    ("DATE", XdbcDataType::XdbcDate),
    ("TIMESTAMP", XdbcDataType::XdbcTimestamp),
    ("TIMESTAMPTZ", XdbcDataType::XdbcTimestamp),
];

impl Flight {
    pub async fn metadata(&self, command: Command) -> Result<RecordBatch> {
        let (sql, client) = (self.services.sql.clone(), self.client(false)?);
        let answer = async move {
            let relations = sql.relations(&client).await?;
            answer(command, sql.schemas(), &relations)
                .map_err(|error| Error::invalid(error.to_string()))
        };
        self.services.compute(answer).await
    }
}

fn answer(
    command: Command,
    schemas: Vec<String>,
    relations: &[Relation],
) -> Result<RecordBatch, FlightError> {
    match command {
        Command::CommandGetCatalogs(asked) => {
            let mut answer = asked.into_builder();
            answer.append(CATALOG);
            answer.build()
        }
        Command::CommandGetDbSchemas(asked) => {
            let mut answer = asked.into_builder();
            schemas
                .into_iter()
                .chain(["system".to_owned()])
                .for_each(|schema| answer.append(CATALOG, schema));
            answer.build()
        }
        Command::CommandGetTableTypes(asked) => {
            let mut answer = asked.into_builder();
            KINDS.into_iter().for_each(|kind| answer.append(kind));
            answer.build()
        }
        Command::CommandGetTables(asked) => {
            let mut answer = asked.into_builder();
            for Relation { schema, name, columns, table, query } in relations {
                let kind = KINDS[usize::from(table.is_some()) + 2 * usize::from(query.is_some())];
                answer.append(CATALOG, schema, name, kind, &sent_schema(columns))?;
            }
            answer.build()
        }
        Command::CommandGetSqlInfo(asked) => asked.into_builder(&server().build()?).build(),
        Command::CommandGetXdbcTypeInfo(asked) => asked.into_builder(&types().build()?).build(),
        Command::CommandGetPrimaryKeys(asked) => {
            let is_asked = |it: &&Relation| {
                it.name == asked.table
                    && asked.db_schema.as_ref().is_none_or(|schema| *schema == it.schema)
                    && asked.catalog.as_ref().is_none_or(|catalog| catalog == CATALOG)
            };
            primary_key(relations.iter().find(is_asked))
        }
        _ => Ok(no_foreign_keys()),
    }
}

fn server() -> SqlInfoDataBuilder {
    let mut info = SqlInfoDataBuilder::new();
    info.append(SqlInfo::FlightSqlServerName, "Keelstore");
    info.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlInfo::FlightSqlServerReadOnly, false);
    info.append(SqlInfo::FlightSqlServerSql, true);
    info.append(SqlInfo::FlightSqlServerSubstrait, false);
    info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlInfo::FlightSqlServerBulkIngestion, true);
    info.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
    info
}

fn types() -> XdbcTypeInfoDataBuilder {
    let mut all = XdbcTypeInfoDataBuilder::new();
    for (name, data_type) in TYPES {
        all.append(XdbcTypeInfo {
            type_name: name.to_owned(),
            data_type,
            sql_data_type: data_type,
            nullable: Nullable::NullabilityNullable,
            searchable: Searchable::Full,
            case_sensitive: data_type == XdbcDataType::XdbcVarchar,
            ..XdbcTypeInfo::default()
        });
    }
    all
}

fn primary_key(relation: Option<&Relation>) -> Result<RecordBatch, FlightError> {
    let ((schema, table), mut key) =
        (relation.map_or(("", ""), |it| (&*it.schema, &*it.name)), Vec::new());
    if let Some(own) = relation.and_then(|relation| relation.table.as_ref()) {
        let columns = own.schema().key_columns().iter();
        key = columns.map(|&c| own.schema().columns[c].name.as_str()).collect();
    }
    let texts =
        |values: Vec<&str>| std::sync::Arc::new(arrow::array::StringArray::from(values)) as _;
    let (same, name) = (|text| texts(vec![text; key.len()]), format!("{table}_pkey"));
    let numbers =
        ColumnBuilder::collect(&ColumnType::Int, (1..=key.len() as i64).map(Value::Integer));
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("catalog_name", same(CATALOG), true),
        ("db_schema_name", same(schema), true),
        ("table_name", same(table), false),
        ("column_name", texts(key.clone()), false),
        ("key_name", same(&name), true),
        ("key_sequence", numbers, false),
    ])?)
}

fn no_foreign_keys() -> RecordBatch {
    let text = |name: String, nullable| Field::new(name, DataType::Utf8, nullable);
    let side = |side| {
        let parts = [("catalog", true), ("db_schema", true), ("table", false), ("column", false)];
        parts.map(|(part, nullable)| text(format!("{side}_{part}_name"), nullable))
    };
    let mut fields = [side("pk"), side("fk")].concat();
    fields.push(Field::new("key_sequence", DataType::Int32, false));
    fields.extend(["fk", "pk"].map(|side| text(format!("{side}_key_name"), true)));
    fields.extend(
        ["update_rule", "delete_rule"].map(|name| Field::new(name, DataType::UInt8, false)),
    );
    RecordBatch::new_empty(Schema::new(fields).into())
}
