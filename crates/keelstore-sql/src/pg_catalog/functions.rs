//! The functions that tell of the session and of the catalog's objects.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use keelstore_core::Result;

use super::Catalog;
use super::objects::format_type;
use crate::functions::{Call, Compute, Registry};
use crate::types::{Datum, Object, Type};

fn catalog(call: &Call) -> &Catalog {
    call.context.catalog()
}

fn setting(call: &Call, name: &str) -> Result<String> {
    Ok(catalog(call).client.settings.lock().get(name)?.1.to_owned())
}

/// The whole of it, or with `part` from 1 that of an index's column.
fn definition(call: &Call, object: &Datum, part: i64) -> Result<Datum<'static>> {
    let oid = if let Datum::Text(name) = object {
        catalog(call).find(Object::Class, name)?
    } else {
        object.int()
    };
    let entry = catalog(call).objects().by_oid.get(&oid);
    Ok(entry.and_then(|entry| entry.definitions.get(usize::try_from(part).ok()?).cloned()).into())
}

fn found(call: &Call, name: &str) -> Datum<'static> {
    let Type::Reg(kind) = call.result else { return Datum::Null };
    catalog(call).find(kind, name).ok().into()
}

/// In the units that PostgreSQL picks, each of which it keeps up to twenty of the next.
fn pretty_size(bytes: i64) -> String {
    let (mut halves, mut units) = (bytes / 512, ["kB", "MB", "GB", "TB"].iter().peekable());
    if bytes.unsigned_abs() < 10 << 10 {
        return format!("{bytes} bytes");
    }
    while units.next_if(|_| halves.abs() >= (20 << 10) - 1).is_some() {
        halves /= 1024;
    }
    format!("{} {}", (halves + halves.signum()) / 2, units.next().unwrap_or(&"PB"))
}

#[rustfmt::skip]
pub(crate) fn register(r: &mut Registry) {
    r.section("The session and the catalog");
    let mut add = |line, summary, compute: Compute| _ = r.add(line, summary, compute).reads_catalog();
    add("version() -> text", "The version of PostgreSQL that Keelstore answers as, and its own.",
        |c, _| Ok(format!("PostgreSQL {}", setting(c, "server_version")?).into()));
    add("current_user session_user user current_role() -> text", "The user's name.",
        |c, _| Ok(catalog(c).client.user_name().unwrap_or("admin").to_owned().into()));
    add("current_database current_catalog() -> text", "`keelstore`", |_, _| Ok("keelstore".into()));
    add("current_schema() -> text", "`public`", |_, _| Ok("public".into()));
    add("current_schemas(bool) -> text[]", "Likewise, perhaps after `pg_catalog`.",
        |_, a| Ok(a[0].bool().then_some("pg_catalog").into_iter().chain(["public"]).collect()));
    add("current_setting(name text, missing_ok bool = false) -> text", "What `SHOW` gives.",
        |c, a| setting(c, a[0].text()).map(Datum::from).or_else(|error| if a[1].bool() { Ok(Datum::Null) } else { Err(error) }));
    add("to_regclass(text) -> regclass; to_regtype(text) -> regtype", "The object of a name, or NULL.", |c, a| Ok(found(c, a[0].text())));
    add("pg_get_viewdef pg_get_constraintdef(T, pretty bool = false) -> text for int, text", "A definition.",
        |c, a| definition(c, &a[0], 0));
    add("pg_get_indexdef(int, column int = 0, pretty bool = false) -> text", "Likewise.", |c, a| definition(c, &a[0], a[1].int()));
    add("pg_get_expr(text, int, pretty bool = false) -> text", "A column's default.", |_, a| Ok(a[0].borrowed()));
    add("pg_table_is_visible(int) -> bool", "Whether its name needs no schema.",
        |c, a| Ok(catalog(c).objects().by_oid.get(&a[0].int()).map(|entry| entry.is_visible()).into()));
    r.add("format_type(int, modifier int) -> text", "A type's name.", |_, a| {
        let name = |oid: &Datum| format_type(oid.int(), a[1].given().map_or(-1, Datum::int)).unwrap_or_else(|| "???".to_owned());
        Ok(a[0].given().map(name).into())
    }).takes_nulls();
    r.add("pg_size_pretty(int8) -> text", "Bytes, as in `12 MB`.", |_, a| Ok(pretty_size(a[0].int()).into()));
    r.add("_pg_expandarray(int[]) -> table(x int, n int); _pg_expandarray(int2[]) -> table(x int2, n int)", "", |_, a| {
        Ok((1..).zip(a[0].list()).map(|(number, item)| Datum::List(vec![item.borrowed(), Datum::Int(number)])).collect())
    });
    r.add("pg_get_keywords() -> table(word text, catcode text)", "The words that need quotes as a name.", |_, _| {
        let words = BTreeSet::from_iter(RESERVED_FOR_COLUMN_ALIAS.iter().chain(RESERVED_FOR_TABLE_ALIAS));
        Ok(words.into_iter().map(|word| Datum::List(vec![word.to_string().to_lowercase().into(), "R".into()])).collect())
    });
    r.add("pg_get_userbyid(int) -> text", "`admin`, who owns everything.", |_, _| Ok("admin".into()));
    r.add("pg_encoding_to_char(int) -> text", "`UTF8`, the only one.", |_, _| Ok("UTF8".into()));
    r.add("pg_type_is_visible pg_function_is_visible pg_collation_is_visible(int) -> bool", "True.", |_, _| Ok(true.into()));
    r.add("pg_relation_is_publishable pg_is_other_temp_schema(int) -> bool; pg_is_in_recovery() -> bool", "False.",
        |_, _| Ok(false.into()));
    r.add("obj_description shobj_description(int, catalog text = '') -> text; col_description(int, int) -> text; \
        pg_get_serial_sequence(text, text) -> text; pg_get_ruledef pg_get_triggerdef(int, pretty bool = false) -> text; \
        pg_get_partkeydef pg_get_statisticsobjdef_columns pg_get_function_result pg_get_function_arguments(int) -> text",
        "NULL, as Keelstore has none of these.", |_, _| Ok(Datum::Null));
    r.add("pg_table_size(regclass) -> int8", "NULL. `system.tables` has the sizes.", |_, _| Ok(Datum::Null));
}
