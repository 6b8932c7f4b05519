//! An Avro writer schema, checked so that no record of it can take unbounded time or memory to
//! read.

use std::collections::HashMap;

use serde_json::{Value as Json, json};

use crate::decode::logical::Logical;

const CELLS_MAX: u64 = 100_000;
const DEPTH_MAX: u32 = 64;

#[derive(Debug)]
pub struct AvroSchema {
    pub(super) id: u32,
    pub(super) for_library: arrow_avro::schema::AvroSchema,
    /// False for a key that is a single value, which the library reads as a record of one field.
    pub(super) is_record: bool,
    /// Whether the schema is `["null", record]`, which the library also reads as a record of one field.
    pub(super) is_in_union: bool,
    /// The logical types of the top-level fields. `row_logicals` has those of the row inside a
    /// Debezium envelope.
    pub(super) logicals: HashMap<String, Logical>,
    pub(super) row_logicals: HashMap<String, Logical>,
    shape: Shape,
}

#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    /// The approximate number of words that a value takes in columnar form, even if it is null.
    cells: u64,
    /// The most cells that one item of any nested array or map takes.
    item_cells: u64,
    depth: u32,
    takes_bytes: bool,
}

impl AvroSchema {
    pub fn parse(id: u32, text: &str) -> Result<Self, String> {
        let unusable = |cause: &str| format!("its schema, {id}, cannot be used: {cause}");
        let mut schema: Json =
            serde_json::from_str(text).map_err(|error| unusable(&error.to_string()))?;
        let branches = schema.as_array().into_iter().flatten().filter(|branch| *branch != "null");
        let is_in_union =
            matches!(branches.collect::<Vec<_>>()[..], [only] if only["type"] == "record");
        let is_record = is_in_union || schema["type"] == "record";
        if let Some([only]) = schema.as_array().map(Vec::as_slice) {
            schema = json!([only, "null"]);
        }
        if is_in_union || !is_record {
            schema = json!({"type": "record", "name": "_key", "fields": [{"name": "_key", "type": schema}]});
        }
        let shape = Shape::of(&schema, "", &mut HashMap::new()).map_err(unusable)?;
        split_names(&mut schema);
        let top = if is_in_union { &mut schema["fields"][0]["type"] } else { &mut schema };
        let (mut logicals, mut row_logicals, mut named) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        for (name, ty) in fields_mut(top) {
            // Search both `before` and `after`: the first defines the row's type, and the second
            // only refers to it by name.
            let mut hides_a_decimal = false;
            for (name, ty) in
                fields_mut(ty).into_iter().filter(|_| name == "before" || name == "after")
            {
                let logical = logical(ty, true, &mut named);
                hides_a_decimal |= logical.hides_a_decimal();
                row_logicals.insert(name, logical);
            }
            let own = logical(ty, true, &mut named);
            logicals.insert(name, if hides_a_decimal { Logical::Unreadable } else { own });
        }
        Ok(Self {
            id,
            is_record,
            is_in_union,
            logicals,
            row_logicals,
            shape,
            for_library: arrow_avro::schema::AvroSchema::new(schema.to_string()),
        })
    }

    /// Returns an upper bound on the cells in a record of `bytes` bytes. Each array item takes at
    /// least one byte of the record.
    pub(super) fn cells_max(&self, bytes: usize) -> u64 {
        self.shape.cells + self.shape.item_cells * bytes as u64
    }
}

/// Splits each qualified type name into `namespace` and `name`, because the library cannot resolve
/// a reference to a type whose `name` includes its namespace.
fn split_names(ty: &mut Json) {
    match ty {
        Json::Array(all) => all.iter_mut().for_each(split_names),
        Json::Object(parts) => {
            let text = |key| parts.get(key).and_then(Json::as_str);
            if matches!(text("type"), Some("record" | "enum" | "fixed"))
                && let Some((namespace, name)) = text("name").and_then(|name| name.rsplit_once('.'))
            {
                let split = [("namespace", json!(namespace)), ("name", json!(name))];
                parts.extend(split.map(|(key, value)| (key.to_owned(), value)));
            }
            for key in ["type", "fields", "items", "values"] {
                parts.get_mut(key).into_iter().for_each(split_names);
            }
        }
        _ => {}
    }
}

fn fields(record: &Json) -> impl Iterator<Item = (&str, &Json)> {
    let all = record["fields"].as_array().into_iter().flatten();
    all.map(|field| (field["name"].as_str().unwrap_or_default(), &field["type"]))
}

/// The fields of a record, or of the records in a union.
fn fields_mut(ty: &mut Json) -> Vec<(String, &mut Json)> {
    match ty {
        Json::Array(branches) => branches.iter_mut().flat_map(fields_mut).collect(),
        ty => {
            let all = ty.get_mut("fields").and_then(Json::as_array_mut).into_iter().flatten();
            all.filter_map(|field| {
                Some((field["name"].as_str()?.to_owned(), field.get_mut("type")?))
            })
            .collect()
        }
    }
}

/// Returns the logical type that the library leaves to us. It misreads or refuses some decimals, so
/// those are turned into plain bytes here. `is_column` says that the value is not inside a record or
/// a map, and `named` has the result for each named type so far.
fn logical(ty: &mut Json, is_column: bool, named: &mut HashMap<String, Logical>) -> Logical {
    let mut around = |parts: Vec<&mut Json>| {
        let parts: Vec<_> = parts.into_iter().map(|part| logical(part, false, named)).collect();
        if parts.iter().any(Logical::hides_a_decimal) {
            Logical::Unreadable
        } else {
            Logical::Plain
        }
    };
    let found = match ty {
        Json::String(name) => {
            return name
                .rsplit('.')
                .next()
                .and_then(|it| named.get(it))
                .cloned()
                .unwrap_or(Logical::Plain);
        }
        Json::Array(branches) => {
            let all: Vec<_> =
                branches.iter_mut().map(|branch| logical(branch, is_column, named)).collect();
            return all.into_iter().find(|it| *it != Logical::Plain).unwrap_or(Logical::Plain);
        }
        _ if ty["type"] == "record" => {
            around(fields_mut(ty).into_iter().map(|(_, ty)| ty).collect())
        }
        _ if ty["type"] == "map" => around(vec![&mut ty["values"]]),
        _ if ty["type"] == "array" => {
            Logical::Array(Box::new(logical(&mut ty["items"], is_column, named)))
        }
        Json::Object(parts) if parts.get("logicalType").is_some_and(|it| it == "decimal") => {
            let [precision, scale] = ["precision", "scale"]
                .map(|key| parts.get(key).and_then(Json::as_i64).unwrap_or(0));
            if (1..=if is_column { 38 } else { 76 }).contains(&precision)
                && (0..=precision).contains(&scale)
            {
                return Logical::Plain;
            }
            parts.remove("logicalType");
            scale.try_into().map_or(Logical::Unreadable, |scale| Logical::Decimal { scale })
        }
        _ => ty["connect.name"].as_str().and_then(Logical::named).unwrap_or(Logical::Plain),
    };
    if let Some(name) = ty["name"].as_str().filter(|_| found != Logical::Plain) {
        named.insert(name.to_owned(), found.clone());
    }
    found
}

impl Shape {
    const SCALAR: Self = Self { cells: 1, item_cells: 0, depth: 0, takes_bytes: true };

    fn around(
        parts: impl Iterator<Item = Result<Self, &'static str>>,
    ) -> Result<Self, &'static str> {
        let mut all = Self { cells: 1, ..Self::default() };
        for part in parts {
            let part = part?;
            all.cells += part.cells;
            all.item_cells = all.item_cells.max(part.item_cells);
            all.depth = all.depth.max(part.depth + 1);
            all.takes_bytes |= part.takes_bytes;
            if all.cells > CELLS_MAX || all.depth > DEPTH_MAX {
                return Err("it is past the limit of 100,000 fields, or of 64 levels");
            }
        }
        Ok(all)
    }

    fn of(
        ty: &Json,
        namespace: &str,
        named: &mut HashMap<String, Self>,
    ) -> Result<Self, &'static str> {
        let full = |name: &str, namespace: &str| match name.contains('.') || namespace.is_empty() {
            true => name.to_owned(),
            false => format!("{namespace}.{name}"),
        };
        let name = ty["name"]
            .as_str()
            .map(|name| full(name, ty["namespace"].as_str().unwrap_or(namespace)));
        let inner = name
            .as_ref()
            .map_or(namespace, |name| name.rsplit_once('.').map_or("", |(space, _)| space));
        let shape = match (ty, ty["type"].as_str()) {
            (Json::String(word), _) => match word.as_str() {
                "null" => Self { takes_bytes: false, ..Self::SCALAR },
                "boolean" | "int" | "long" | "float" | "double" | "bytes" | "string" => {
                    Self::SCALAR
                }
                _ => *named
                    .get(&full(word, namespace))
                    .ok_or("a type is unknown, or holds itself")?,
            },
            (Json::Array(branches), _) => {
                let branches = branches.iter().map(|branch| Self::of(branch, namespace, named));
                Self { takes_bytes: true, ..Self::around(branches)? }
            }
            (_, Some("record")) => {
                Self::around(fields(ty).map(|(_, ty)| Self::of(ty, inner, named)))?
            }
            (_, Some(kind @ ("array" | "map"))) => {
                let item =
                    Self::of(&ty[if kind == "map" { "values" } else { "items" }], namespace, named);
                let all = Self::around([item].into_iter())?;
                if kind == "array" && !all.takes_bytes {
                    return Err("the items of an array hold nothing");
                }
                Self { item_cells: all.item_cells.max(all.cells), takes_bytes: true, ..all }
            }
            (_, Some("enum")) => Self::SCALAR,
            (_, Some("fixed")) => {
                let size = ty["size"].as_u64().ok_or("a fixed type has no size")?;
                Self::around(
                    [Ok(Self { cells: size / 8, takes_bytes: size > 0, ..Self::SCALAR })]
                        .into_iter(),
                )?
            }
            (Json::Object(_), _) => return Self::of(&ty["type"], namespace, named),
            _ => return Err("it is not an Avro schema"),
        };
        if name.is_some_and(|name| named.insert(name, shape).is_some()) {
            return Err("two types have one name");
        }
        Ok(shape)
    }
}
