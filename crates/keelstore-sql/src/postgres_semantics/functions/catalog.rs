//! Functions that return information about the session and about catalog objects.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use keelstore_core::Result;
use keelstore_formats::postgres;

use super::{Call, Compute, Registry};
use crate::postgres_semantics::types::{Datum, Object, Type};

/// The information about the session and the catalog that is available to one statement's
/// functions.
pub(crate) trait ServerInfo: Send + Sync {
    fn setting(&self, name: &str) -> Result<String>;
    fn user_name(&self) -> Option<&str>;
    /// Returns the OID of the object that `text` names.
    fn find(&self, kind: Object, text: &str) -> Result<i64>;
    fn name(&self, kind: Object, oid: i64) -> String;
    /// Returns a part of an object's definition. Part 0 is the whole definition. An index has one
    /// further part for each column.
    fn definition(&self, oid: i64, part: usize) -> Option<String>;
    /// Whether the object can be named without a schema.
    fn is_visible(&self, oid: i64) -> Option<bool>;
}

/// Returns the SQL name of a type. `modifier` is the type modifier as stored in `pg_attribute`.
pub(crate) fn format_type(oid: i64, modifier: i64) -> Option<String> {
    let ty = postgres::Type::from_oid(oid.try_into().ok()?)?;
    let (name, brackets) =
        ty.name().strip_prefix('_').map_or((ty.name(), ""), |element| (element, "[]"));
    let shown = match name {
        "numeric" if modifier >= 4 => {
            format!("numeric({},{})", (modifier - 4) >> 16, (modifier - 4) & 0xffff)
        }
        "varchar" => "character varying".to_owned(),
        _ => Type::named(name)
            .filter(|own| own.wire_type().name() == name)
            .map_or(name.to_owned(), |own| own.to_string()),
    };
    Some(shown + brackets)
}

fn catalog(call: &Call) -> &dyn ServerInfo {
    call.context.catalog()
}

fn setting(call: &Call, name: &str) -> Result<String> {
    catalog(call).setting(name)
}

/// Returns an object's whole definition if `part` is 0, and otherwise that of an index's column,
/// counted from 1.
fn definition(call: &Call, object: &Datum, part: i64) -> Result<Datum<'static>> {
    let oid = if let Datum::Text(name) = object {
        catalog(call).find(Object::Class, name)?
    } else {
        object.int()
    };
    Ok(usize::try_from(part).ok().and_then(|part| catalog(call).definition(oid, part)).into())
}

fn found(call: &Call, name: &str) -> Datum<'static> {
    let Type::Reg(kind) = call.result else { return Datum::Null };
    catalog(call).find(kind, name).ok().into()
}

/// Formats a size as `pg_size_pretty` does. Each unit is used until the size reaches ten of the
/// next unit.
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
pub(super) fn register(r: &mut Registry) {
    r.section("The session and the catalog");
    let mut add = |line, summary, compute: Compute| _ = r.add(line, summary, compute).reads_catalog();
    add("version() -> text", "The version of PostgreSQL that Keelstore answers as, and its own.",
        |c, _| Ok(format!("PostgreSQL {}", setting(c, "server_version")?).into()));
    add("current_user session_user user current_role() -> text", "The user's name.",
        |c, _| Ok(catalog(c).user_name().unwrap_or("admin").to_owned().into()));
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
        |c, a| Ok(catalog(c).is_visible(a[0].int()).into()));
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
