//! A table's columns as Iceberg's fields. Every field is optional, since ALTER TABLE can drop a NOT NULL.

use keelstore_core::{Column, ColumnType, Schema, Value};
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns(pub(super) Vec<Field>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Field {
    /// The id of the table's column.
    column: u32,
    /// The column's type in SQL. Several have the same type in Iceberg, and differ in their values' text.
    declared: String,
    pub id: i64,
    /// For a list, the id of its elements.
    pub element: Option<i64>,
    pub name: String,
    /// For a list, the type of its elements.
    ty: String,
}

fn type_name(ty: &ColumnType) -> String {
    use ColumnType as T;
    String::from(match ty {
        T::Boolean => "boolean",
        T::SmallInt | T::Int => "int",
        T::BigInt => "long",
        T::Real => "float",
        T::Double => "double",
        T::Decimal { precision, scale } => return format!("decimal({precision}, {scale})"),
        // Iceberg's `time` has no 24:00, and Spark cannot read it.
        T::Text | T::Json | T::Jsonb | T::Numeric | T::Time | T::Interval => "string",
        T::Bytea => "binary",
        T::Uuid => "uuid",
        T::Date => "date",
        T::Timestamp => "timestamp",
        T::TimestampTz => "timestamptz",
        T::Array(element) => return type_name(element),
    })
}

/// Whether a field can change from one type to the other, and keep its id.
fn can_become(from: &str, to: &str) -> bool {
    let decimal = |name: &str| {
        let (precision, scale) = name.strip_prefix("decimal(")?.split_once(',')?;
        Some((precision.parse::<u8>().ok()?, scale.trim().to_owned()))
    };
    matches!((from, to), ("int", "long") | ("float", "double"))
        || decimal(from).zip(decimal(to)).map_or(from == to, |(a, b)| a.0 <= b.0 && a.1 == b.1)
}

impl Columns {
    /// Reads the fields of a schema that a catalog or another program has numbered. They stand for no column yet.
    pub(super) fn of_json(schema: &serde_json::Value) -> Self {
        let field = |field: &serde_json::Value| {
            let ty = &field["type"];
            Some(Field {
                column: u32::MAX,
                declared: String::new(),
                id: field["id"].as_i64()?,
                element: ty["element-id"].as_i64(),
                name: field["name"].as_str()?.to_owned(),
                ty: ty.as_str().or(ty["element"].as_str())?.to_owned(),
            })
        };
        Self(schema["fields"].as_array().into_iter().flatten().filter_map(field).collect())
    }

    /// Returns the fields of a table's columns. Those that follow one of these keep its id, and the others get ids
    /// above `last_id`.
    pub fn followed_by(&self, schema: &Schema, mut last_id: i64) -> Self {
        let mut fresh = || {
            last_id += 1;
            last_id
        };
        let field = |column: &Column| {
            let (ty, is_list) = (type_name(&column.ty), matches!(column.ty, ColumnType::Array(_)));
            let old = self.0.iter().find(|old| {
                old.column == column.id.0 || old.column == u32::MAX && old.name == column.name
            });
            let (id, element) = match old
                .filter(|old| old.element.is_some() == is_list && can_become(&old.ty, &ty))
            {
                Some(old) => (old.id, old.element),
                None => (fresh(), is_list.then(&mut fresh)),
            };
            Field {
                column: column.id.0,
                declared: column.ty.to_string(),
                id,
                element,
                name: column.name.clone(),
                ty,
            }
        };
        Self(schema.columns.iter().map(field).collect())
    }

    /// Whether files with these fields still show the right values under `schema`. A reader takes a field that a
    /// file lacks as NULL, and converts no value as we do.
    pub fn still_fit(&self, schema: &Schema) -> bool {
        schema.columns.iter().all(|column| {
            match self.0.iter().find(|it| it.column == column.id.0) {
                Some(old) => old.declared == column.ty.to_string(),
                None => column.earlier == Some(Value::Null),
            }
        })
    }

    pub(super) fn last_id(&self) -> i64 {
        self.0.iter().map(|it| it.id.max(it.element.unwrap_or(0))).max().unwrap_or(0)
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        let shape = |it: &Field| (it.id, it.element, it.name.clone(), it.ty.replace(' ', ""));
        self.0.iter().map(shape).eq(other.0.iter().map(shape))
    }

    pub(super) fn to_json(&self, schema_id: i64) -> serde_json::Value {
        let field = |it: &Field| {
            let list = |id| json!({"type": "list", "element-id": id, "element": it.ty, "element-required": false});
            json!({"id": it.id, "name": it.name, "required": false, "type": it.element.map_or(json!(it.ty), list)})
        };
        json!({"type": "struct", "schema-id": schema_id, "fields": Vec::from_iter(self.0.iter().map(field))})
    }
}
