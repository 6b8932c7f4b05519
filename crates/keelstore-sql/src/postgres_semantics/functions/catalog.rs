//! Functions that return information about the session and about catalog objects.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use keelstore_catalog::Role;
use keelstore_core::{Result, SqlState};
use keelstore_formats::postgres;

use super::{Call, Compute, Registry};
use crate::parser::identifiers;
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
    fn definition(&self, oid: i64, part: usize) -> Result<Option<String>>;
    /// Whether the object can be named without a schema.
    fn is_visible(&self, oid: i64) -> Option<bool>;
    fn enum_oid(&self, name: &str, is_array: bool) -> i64;
    /// Returns the comment on an object if `column` is 0, and otherwise that on its column.
    fn comment(&self, oid: i64, column: usize) -> Option<String>;
    /// Returns the bytes of a table's rows and of its key's index. Without an OID, it sums all tables.
    fn bytes(&self, oid: Option<i64>) -> Result<Option<(u64, u64)>>;
    /// Returns the role of a user, by default of the client's own.
    fn role(&self, user: Option<&str>) -> Result<Role>;

    fn set(&self, name: &str, value: Option<&str>, is_local: bool) -> Result<String>;
    /// The schemas of the search path that exist, perhaps after those that are searched anyway.
    fn schemas(&self, with_implicit: bool) -> Vec<String>;
    fn process_id(&self) -> i32;
    /// Cancels a connection's statement, and perhaps closes it. Returns whether it exists.
    fn cancel(&self, process_id: i64, closes: bool) -> Result<bool>;

    fn serial_sequence(&self, table: &str, column: &str) -> Result<Option<String>>;
    fn count(&self, sequence: i64, step: Step) -> Result<Option<i64>>;
    fn last_serial(&self) -> Result<i64>;
}

/// What a function does with a sequence.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Next,
    /// Reads the last value that this connection was given.
    Own,
    /// Reads the last value that anyone was given.
    Last,
    Set {
        value: i64,
        is_used: bool,
    },
}

/// Returns the SQL name of a built-in type. `modifier` is the type modifier as stored in
/// `pg_attribute`.
pub(crate) fn format_type(oid: i64, modifier: Option<i64>) -> Option<String> {
    let ty = postgres::Type::from_oid(oid.try_into().ok()?)?;
    let (name, brackets) =
        ty.name().strip_prefix('_').map_or((ty.name(), ""), |element| (element, "[]"));
    let plain = Type::named(name)
        .filter(|own| own.wire_type().name() == name)
        .map_or(name.to_owned(), |own| own.to_string());
    let shown = match (name, modifier) {
        ("numeric", Some(size @ 4..)) => {
            format!("numeric({},{})", (size - 4) >> 16, (size - 4) & 0xffff)
        }
        ("varchar", Some(size @ 4..)) => format!("character varying({})", size - 4),
        ("varchar", _) => "character varying".to_owned(),
        ("bpchar", Some(size @ 4..)) => format!("character({})", size - 4),
        ("bpchar", Some(_)) => name.to_owned(),
        ("char", _) => "\"char\"".to_owned(),
        ("time" | "timestamp" | "timestamptz", Some(places @ 0..)) => {
            plain.replacen(' ', &format!("({places}) "), 1)
        }
        _ => plain,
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
    let Ok(part) = usize::try_from(part) else { return Ok(Datum::Null) };
    Ok(catalog(call).definition(oid_of(call, Object::Class, object)?, part)?.into())
}

/// Returns the OID of an object that is given by its name or by its OID.
fn oid_of(call: &Call, kind: Object, object: &Datum) -> Result<i64> {
    if let Datum::Text(name) = object { catalog(call).find(kind, name) } else { Ok(object.int()) }
}

/// Whether a user has any of the listed privileges. The arguments are the user, unless there are
/// only `count` of them, then the object, and last the list.
fn has_privilege(
    call: &Call,
    args: &[Datum],
    count: usize,
    kind: Option<Object>,
) -> Result<Datum<'static>> {
    let (user, args) = args.split_at(args.len() - count);
    let (role, mut is_held) = (catalog(call).role(user.first().map(Datum::text))?, false);
    kind.map(|kind| oid_of(call, kind, &args[0])).transpose()?;
    for privilege in args[count - 1].text().split(',') {
        is_held |= role
            >= match privilege.trim().to_ascii_lowercase().as_str() {
                "select" | "usage" | "connect" | "execute" => Role::Reader,
                "insert" | "update" | "delete" => Role::Writer,
                "truncate" | "references" | "trigger" | "create" | "temporary" | "temp" => {
                    Role::Admin
                }
                other if other.ends_with(" with grant option") => Role::Admin,
                other => {
                    return Err(SqlState::InvalidParameterValue
                        .error(format!("{other:?} is not a privilege")));
                }
            };
    }
    Ok(is_held.into())
}

fn size(call: &Call, oid: Option<i64>, part: fn(u64, u64) -> u64) -> Result<Datum<'static>> {
    Ok(catalog(call).bytes(oid)?.map(|(rows, index)| part(rows, index) as i64).into())
}

fn count(call: &Call, sequence: &Datum, step: Step) -> Result<Datum<'static>> {
    Ok(catalog(call).count(sequence.int(), step)?.into())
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
    add("current_schema() -> text", "The first schema of the `search_path` that exists.", |c, _| Ok(catalog(c).schemas(false).into_iter().next().into()));
    add("current_schemas(implicit bool) -> text[]", "All of them.", |c, a| Ok(catalog(c).schemas(a[0].bool()).into_iter().collect()));
    add("pg_backend_pid() -> int", "The connection's number in `pg_stat_activity`.", |c, _| Ok(i64::from(catalog(c).process_id()).into()));
    add("pg_my_temp_schema() -> int", "The OID of the temporary tables' schema, or 0.",
        |c, _| Ok(catalog(c).find(Object::Namespace, "pg_temp").unwrap_or(0).into()));
    add("current_setting(name text, missing_ok bool = false) -> text", "What `SHOW` gives.",
        |c, a| setting(c, a[0].text()).map(Datum::from).or_else(|error| if a[1].bool() { Ok(Datum::Null) } else { Err(error) }));
    add("to_regclass(text) -> regclass; to_regtype(text) -> regtype; to_regnamespace(text) -> regnamespace", "The object of a name, or NULL.", |c, a| Ok(found(c, a[0].text())));
    add("pg_get_viewdef pg_get_constraintdef(T, pretty bool = false) -> text for int, text", "A definition.",
        |c, a| definition(c, &a[0], 0));
    add("pg_get_indexdef(int, column int = 0, pretty bool = false) -> text", "Likewise.", |c, a| definition(c, &a[0], a[1].int()));
    add("pg_get_expr(text, int, pretty bool = false) -> text", "A column's default.", |_, a| Ok(a[0].borrowed()));
    add("pg_table_is_visible pg_type_is_visible(int) -> bool", "Whether its name needs no schema.",
        |c, a| Ok(catalog(c).is_visible(a[0].int()).into()));
    add("obj_description(int, catalog text = '') -> text", "What `COMMENT ON` has set.", |c, a| Ok(catalog(c).comment(a[0].int(), 0).into()));
    add("col_description(int, column int) -> text", "Likewise.",
        |c, a| Ok(usize::try_from(a[1].int()).ok().and_then(|column| catalog(c).comment(a[0].int(), column)).into()));
    add("pg_table_size(regclass) -> int8; pg_relation_size(regclass, fork text = 'main') -> int8", "The bytes of a table's rows, as in `system.tables`.",
        |c, a| size(c, Some(a[0].int()), |rows, _| rows));
    add("pg_indexes_size(regclass) -> int8", "The bytes of its key's index.", |c, a| size(c, Some(a[0].int()), |_, index| index));
    add("pg_total_relation_size(regclass) -> int8", "Both together.", |c, a| size(c, Some(a[0].int()), |rows, index| rows + index));
    add("pg_database_size(T) -> int8 for int, text", "The same for all tables.", |c, _| size(c, None, |rows, index| rows + index));
    add("has_table_privilege has_any_column_privilege has_sequence_privilege(T, privileges text) -> bool for int, text; \
        has_table_privilege has_any_column_privilege has_sequence_privilege(user text, T, privileges text) -> bool for int, text",
        "Whether the user's role has one of the privileges.", |c, a| has_privilege(c, a, 2, Some(Object::Class)));
    add("has_column_privilege(T, column text, privileges text) -> bool for int, text; has_column_privilege(T, column int2, privileges text) -> bool for int, text; \
        has_column_privilege(user text, T, column text, privileges text) -> bool for int, text",
        "Likewise.", |c, a| has_privilege(c, a, 3, Some(Object::Class)));
    add("has_schema_privilege has_database_privilege(T, privileges text) -> bool for int, text; \
        has_schema_privilege has_database_privilege(user text, T, privileges text) -> bool for int, text",
        "Likewise.", |c, a| has_privilege(c, a, 2, None));
    add("pg_has_role(owner int, privilege text) -> bool", "Whether the user is an admin, and so may act as any owner.",
        |c, _| Ok((catalog(c).role(None)? == Role::Admin).into()));
    add("pg_get_serial_sequence(table text, column text) -> text", "The name of a serial column's sequence.",
        |c, a| Ok(catalog(c).serial_sequence(a[0].text(), a[1].text())?.into()));
    let mut add = |line, summary, compute: Compute| _ = r.add(line, summary, compute).reads_catalog().volatile();
    add("nextval(regclass) -> int8", "The next value of a [serial column](tables.md#serial-columns).", |c, a| count(c, &a[0], Step::Next));
    add("setval(regclass, int8, is_called bool = true) -> int8", "Sets its counter.",
        |c, a| count(c, &a[0], Step::Set { value: a[1].int(), is_used: a[2].bool() }));
    add("currval(regclass) -> int8", "The last value that it gave this connection.", |c, a| count(c, &a[0], Step::Own));
    add("lastval() -> int8", "The same for any serial column.", |c, _| Ok(catalog(c).last_serial()?.into()));
    add("pg_sequence_last_value(regclass) -> int8", "The last value that it gave anyone.", |c, a| count(c, &a[0], Step::Last));
    add("pg_cancel_backend(pid int) -> bool", "Cancels the statement of a connection to this node.", |c, a| Ok(catalog(c).cancel(a[0].int(), false)?.into()));
    add("pg_terminate_backend(pid int) -> bool", "Likewise, and closes the connection.", |c, a| Ok(catalog(c).cancel(a[0].int(), true)?.into()));
    r.add("set_config(name text, value text, is_local bool) -> text", "What `SET` or `SET LOCAL` does. It returns the new value.", |c, a| {
        let name = a[0].given().ok_or_else(|| SqlState::InvalidParameterValue.error("set_config needs the name of a setting"))?;
        Ok(catalog(c).set(name.text(), a[1].given().map(Datum::text), a[2].given().is_some_and(Datum::bool))?.into())
    }).reads_catalog().volatile().takes_nulls();
    r.add("format_type(int, modifier int) -> text", "A type's name.", |c, a| {
        let of_enum = |oid: i64| Some(catalog(c).name(Object::Type, oid)).filter(|name| *name != oid.to_string());
        let name = |oid: &Datum| format_type(oid.int(), a[1].given().map(Datum::int)).or_else(|| of_enum(oid.int())).unwrap_or_else(|| "???".to_owned());
        Ok(a[0].given().map(name).into())
    }).reads_catalog().takes_nulls();
    r.add("parse_ident(text, strict bool = true) -> text[]", "The parts of a qualified name.",
        |_, a| Ok(identifiers(a[0].text(), '.', a[1].bool())?.into_iter().collect()));
    r.add("pg_options_to_table(text[]) -> table(option_name text, option_value text)", "", |_, a| {
        let row = |option: &Datum| {
            let (name, value) = option.text().split_once('=').map_or((option.text(), None), |(name, value)| (name, Some(value)));
            Datum::List(vec![name.to_owned().into(), value.map(str::to_owned).into()])
        };
        Ok(a[0].list().iter().filter_map(Datum::given).map(row).collect())
    });
    r.add("acldefault(text, int) -> text[]", "", |_, _| Ok(Datum::List(Vec::new())));
    r.add("pg_advisory_unlock_all() -> text", "Does nothing, as there are no advisory locks to hold.", |_, _| Ok("".into()));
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
    r.add("pg_function_is_visible pg_collation_is_visible(int) -> bool", "True.", |_, _| Ok(true.into()));
    r.add("pg_relation_is_publishable pg_is_other_temp_schema(int) -> bool; pg_is_in_recovery() -> bool", "False.",
        |_, _| Ok(false.into()));
    r.add("shobj_description(int, catalog text) -> text; pg_get_ruledef pg_get_triggerdef(int, pretty bool = false) -> text; \
        pg_get_partkeydef pg_get_statisticsobjdef_columns pg_get_function_result pg_get_function_arguments pg_tablespace_location(int) -> text; \
        pg_stat_get_numscans(int) -> int8",
        "NULL, as Keelstore has none of these.", |_, _| Ok(Datum::Null));
}
