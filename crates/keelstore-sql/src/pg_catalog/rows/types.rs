//! The rows of `pg_type` and `pg_enum`.

use keelstore_core::ColumnType;
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_formats::postgres::{TYPES, Type, type_length};

use crate::pg_catalog::Catalog;
use crate::pg_catalog::objects::{Entry, PG_CATALOG, What, functions_of};
use crate::pg_catalog::tables::Row;
use crate::postgres_semantics::functions::catalog::ServerInfo;
use crate::postgres_semantics::types::Object;

pub(super) fn all(catalog: &Catalog) -> Vec<Row> {
    let with_functions = |like: &str, row: Row| {
        let [input, output, receive, send] = functions_of(like)
            .map(|name| catalog.objects().oid(Object::Procedure, PG_CATALOG, &name));
        [row, row! { typinput: input, typoutput: output, typreceive: receive, typsend: send }]
            .concat()
    };
    let built_in = |ty: &Type, category: &str, element: u32, array: u32| {
        // Tools derive the maximum identifier length from the length of the type `name`.
        let length =
            if *ty == Type::NAME { NAME_BYTES_MAX as i64 + 1 } else { type_length(ty).into() };
        with_functions(
            ty.name(),
            row! {
                oid: i64::from(ty.oid()), typname: ty.name(), typlen: length, typcategory: category,
                typelem: i64::from(element), typarray: i64::from(array),
            },
        )
    };
    let pair = |(ty, array, ours): &(Type, Type, Option<ColumnType>)| {
        let category = match ours {
            Some(ColumnType::Boolean) => "B",
            Some(ColumnType::Text) => "S",
            Some(ours) if ours.is_number() => "N",
            Some(ours) if !ours.is_time() => "U",
            _ if *ty == Type::INTERVAL => "T",
            _ => "D",
        };
        [built_in(ty, category, 0, array.oid()), built_in(array, "A", ty.oid(), 0)]
    };
    let of_enum = |entry: &Entry| {
        let Entry { oid, schema, name, what } = entry;
        let row = match what {
            What::Enum(own) => with_functions(
                "enum",
                row! { typlen: 4_i64, typtype: "e", typcategory: "E", typarray: catalog.enum_oid(&own.name, true) },
            ),
            What::Array(element) => {
                with_functions("_", row! { typlen: -1_i64, typcategory: "A", typelem: *element })
            }
            _ => return None,
        };
        Some([row, row! { oid: *oid, typname: name.as_str(), typnamespace: *schema, typowner: catalog.owner_oid(entry) }].concat())
    };
    TYPES.iter().flat_map(pair).chain(catalog.objects().all().filter_map(of_enum)).collect()
}

pub(super) fn label(entry: &Entry) -> Option<Row> {
    let What::Label(of, index) = entry.what else { return None };
    Some(
        row! { oid: entry.oid, enumtypid: of, enumsortorder: index as f64 + 1.0, enumlabel: entry.name.as_str() },
    )
}
