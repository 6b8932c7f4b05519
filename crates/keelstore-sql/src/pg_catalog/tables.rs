//! Reads the declarations in `tables.txt` and `views.sql`, and turns a table's rows into a batch.

use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use keelstore_core::Result;

use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::from_text;
use crate::postgres_semantics::types::{Datum, Type, array_of};

/// The cells of a row by column name, except for the columns that have a fixed value.
pub(super) type Row = Vec<(&'static str, Datum<'static>)>;

pub(super) struct Table {
    pub name: &'static str,
    pub oid: i64,
    pub schema: SchemaRef,
    pub types: Vec<&'static str>,
    columns: Vec<(Type, Option<&'static str>)>,
}

pub(super) static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
    let paragraphs = include_str!("tables.txt").split("\n\n");
    paragraphs.filter(|it| !it.starts_with('#')).map(Table::read).collect()
});

/// Each view's name and query.
pub(super) static VIEWS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let paragraphs = include_str!("views.sql").split("\n\n");
    let views = paragraphs.filter_map(|it| it.strip_prefix("CREATE VIEW "));
    views
        .map(|it| it.trim_end_matches([';', '\n']).split_once(" AS\n").expect("it has a query"))
        .collect()
});

impl Table {
    pub fn named(name: &str) -> Option<&'static Self> {
        TABLES.iter().find(|table| table.name == name)
    }

    fn read(declared: &'static str) -> Self {
        let (head, list) = declared.split_once(": ").expect("it has columns");
        let (name, oid) = head.split_once(' ').expect("it has an OID");
        let listed =
            list.lines().flat_map(|line| line.trim_end_matches(',').split(", ")).map(|text| {
                let (text, fixed) = text
                    .split_once(" = ")
                    .map_or((text, None), |(text, value)| (text, Some(value.trim_matches('\''))));
                let (name, type_name) = text.split_once(' ').expect("it has a type");
                (name, type_name, fixed)
            });
        // pg_dump identifies an object by its OID together with that of its catalog table.
        let own_oid = list.starts_with("oid ").then_some(("tableoid", "oid", Some(oid)));
        let (mut fields, mut types, mut columns) = (Vec::new(), Vec::new(), Vec::new());
        for (name, type_name, fixed) in listed.chain(own_oid) {
            let ty = Type::named(type_name).expect("it is a type");
            fields.push(Field::new(name, ty.arrow(), true));
            types.push(type_name);
            columns.push((ty, fixed));
        }
        Self {
            name,
            oid: oid.parse().expect("it is a number"),
            schema: Arc::new(Schema::new(fields)),
            types,
            columns,
        }
    }

    pub fn batch(&self, rows: Vec<Row>) -> Result<RecordBatch> {
        let mut arrays = Vec::new();
        for (field, (ty, fixed)) in self.schema.fields().iter().zip(&self.columns) {
            let read_as = if let Type::Reg(_) = ty { &Type::Int } else { ty };
            let fixed = fixed
                .map(|text| from_text(text, read_as, &Context::default()))
                .transpose()?
                .unwrap_or_default();
            let cells = rows.iter().map(|row| {
                row.iter()
                    .find(|cell| cell.0 == field.name())
                    .map_or(&fixed, |cell| &cell.1)
                    .borrowed()
            });
            arrays.push(array_of(ty, cells)?);
        }
        Ok(RecordBatch::try_new(self.schema.clone(), arrays)?)
    }
}
