//! Functions that return information about the session and about catalog objects.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use keelstore_catalog::Privilege;
use keelstore_core::{Result, SqlState};
use keelstore_formats::postgres;

use super::{Call, Compute, Registry};
use crate::parser::identifiers;
use crate::postgres_semantics::types::{Datum, Object, Type};

/// The information about the session and the catalog that is available to one statement's
/// functions.
pub(crate) trait ServerInfo: Send + Sync {
    fn setting(&self, name: &str) -> Result<String>;
    fn session_user(&self) -> &str;
    fn current_user(&self) -> String;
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

    /// Whether a role, by default the current one, has a privilege, perhaps with its grant option.
    fn has_privilege(
        &self,
        role: Option<&str>,
        asked: &Asked,
        privilege: (Privilege, bool),
    ) -> Result<Option<bool>>;
    fn has_role(&self, member: Option<&str>, role: &str, inherited: bool) -> Result<bool>;
    fn role_name(&self, oid: i64) -> String;
    fn is_restricted(&self, table: i64) -> bool;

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

/// What a privilege is asked of. Objects are given by their OIDs, and a column by its name or else its number.
pub(crate) enum Asked<'a> {
    Database,
    Whole(i64),
    AnyColumn(i64),
    Column(i64, Result<&'a str, i64>),
}

/// An item of an access list, such as `ana=r*w/admin`. Each privilege comes with its grant option.
pub(crate) fn acl_item(
    (grantee, grantor): (&str, &str),
    mut privileges: Vec<(Privilege, bool)>,
) -> String {
    let name = |name: &str| match name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_') {
        true => name.to_owned(),
        false => crate::parser::quoted(name),
    };
    privileges.sort();
    let letters = privileges.iter().flat_map(|(own, with_option)| {
        [own.letter()].into_iter().chain(with_option.then_some('*'))
    });
    format!("{}={}/{}", name(grantee), String::from_iter(letters), name(grantor))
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

/// Whether a role has any of the listed privileges. The arguments are the role, unless there are only `count` of
/// them, then those that `asked` takes, and last the list.
fn has_privilege<'a>(
    call: &Call,
    args: &'a [Datum],
    count: usize,
    asked: impl FnOnce(&'a [Datum]) -> Result<Asked<'a>>,
) -> Result<Datum<'static>> {
    let (role, args) = args.split_at(args.len() - count);
    let (asked, mut is_held) = (asked(args)?, None);
    for listed in args[count - 1].text().split(',') {
        let listed = listed.trim().to_ascii_lowercase();
        let word = listed.trim_end_matches(" with grant option");
        let privilege = Privilege::named(word).ok_or_else(|| {
            SqlState::InvalidParameterValue.error(format!("{listed:?} is not a privilege"))
        })?;
        let own = catalog(call).has_privilege(
            role.first().map(Datum::text),
            &asked,
            (privilege, word != listed),
        )?;
        is_held = is_held.max(own);
    }
    Ok(is_held.into())
}

fn has_role(call: &Call, args: &[Datum]) -> Result<Datum<'static>> {
    let (member, args) = args.split_at(args.len() - 2);
    let role = if let Datum::Text(name) = &args[0] {
        name.to_string()
    } else {
        catalog(call).role_name(args[0].int())
    };
    let inherited = !args[1].text().to_ascii_lowercase().contains("member");
    Ok(catalog(call).has_role(member.first().map(Datum::text), &role, inherited)?.into())
}

fn default_acl(call: &Call, kind: &str, owner: i64) -> Datum<'static> {
    let all = match kind {
        "r" => Privilege::OF_TABLES,
        "n" => Privilege::OF_SCHEMAS,
        _ => return Datum::List(Vec::new()),
    };
    let owner = catalog(call).role_name(owner);
    Datum::from_iter([acl_item((&owner, &owner), all.iter().map(|it| (*it, false)).collect())])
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
    add("current_user user current_role() -> text", "The role whose rights apply. `SET ROLE` changes it.", |c, _| Ok(catalog(c).current_user().into()));
    add("session_user() -> text", "The user who has logged in.", |c, _| Ok(catalog(c).session_user().to_owned().into()));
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
    add("pg_get_expr(text, int, pretty bool = false) -> text", "A column's default, or a policy's expression.", |_, a| Ok(a[0].borrowed()));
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
    add("has_table_privilege has_sequence_privilege(T, privileges text) -> bool for int, text; \
        has_table_privilege has_sequence_privilege(user text, T, privileges text) -> bool for int, text",
        "Whether the role has one of the privileges.", |c, a| has_privilege(c, a, 2, |a| oid_of(c, Object::Class, &a[0]).map(Asked::Whole)));
    add("has_any_column_privilege(T, privileges text) -> bool for int, text; has_any_column_privilege(user text, T, privileges text) -> bool for int, text",
        "Likewise.", |c, a| has_privilege(c, a, 2, |a| oid_of(c, Object::Class, &a[0]).map(Asked::AnyColumn)));
    add("has_column_privilege(T, column text, privileges text) -> bool for int, text; has_column_privilege(T, column int, privileges text) -> bool for int, text; \
        has_column_privilege(user text, T, column text, privileges text) -> bool for int, text",
        "Likewise.", |c, a| has_privilege(c, a, 3, |a| {
            let column = if let Datum::Text(name) = &a[1] { Ok(&**name) } else { Err(a[1].int()) };
            Ok(Asked::Column(oid_of(c, Object::Class, &a[0])?, column))
        }));
    add("has_schema_privilege(T, privileges text) -> bool for int, text; has_schema_privilege(user text, T, privileges text) -> bool for int, text",
        "Likewise.", |c, a| has_privilege(c, a, 2, |a| match &a[0] {
            Datum::Text(name) => catalog(c).find(Object::Namespace, &crate::parser::quoted(name)).map(Asked::Whole),
            oid => Ok(Asked::Whole(oid.int())),
        }));
    add("has_database_privilege(T, privileges text) -> bool for int, text; has_database_privilege(user text, T, privileges text) -> bool for int, text",
        "Likewise.", |c, a| has_privilege(c, a, 2, |_| Ok(Asked::Database)));
    add("pg_has_role(T, privilege text) -> bool for int, text; pg_has_role(user text, T, privilege text) -> bool for int, text",
        "Whether the role has another's rights (`USAGE`), or can get them by `SET ROLE` (`MEMBER`).", has_role);
    add("row_security_active(T) -> bool for int, text", "Whether a table's policies restrict the current role.",
        |c, a| Ok(catalog(c).is_restricted(oid_of(c, Object::Class, &a[0])?).into()));
    add("pg_get_userbyid(int) -> text", "A role's name.", |c, a| Ok(catalog(c).role_name(a[0].int()).into()));
    add("acldefault(text, int) -> text[]", "", |c, a| Ok(default_acl(c, a[0].text(), a[1].int())));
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
    r.add("pg_advisory_unlock_all() -> text", "Does nothing, as there are no advisory locks to hold.", |_, _| Ok("".into()));
    r.add("pg_size_pretty(int8) -> text", "Bytes, as in `12 MB`.", |_, a| Ok(pretty_size(a[0].int()).into()));
    r.add("_pg_expandarray(int[]) -> table(x int, n int); _pg_expandarray(int2[]) -> table(x int2, n int)", "", |_, a| {
        Ok((1..).zip(a[0].list()).map(|(number, item)| Datum::List(vec![item.borrowed(), Datum::Int(number)])).collect())
    });
    r.add("pg_get_keywords() -> table(word text, catcode text)", "The words that need quotes as a name.", |_, _| {
        let words = BTreeSet::from_iter(RESERVED_FOR_COLUMN_ALIAS.iter().chain(RESERVED_FOR_TABLE_ALIAS));
        Ok(words.into_iter().map(|word| Datum::List(vec![word.to_string().to_lowercase().into(), "R".into()])).collect())
    });
    r.add("pg_encoding_to_char(int) -> text", "`UTF8`, the only one.", |_, _| Ok("UTF8".into()));
    r.add("pg_function_is_visible pg_collation_is_visible(int) -> bool", "True.", |_, _| Ok(true.into()));
    r.add("pg_relation_is_publishable pg_is_other_temp_schema(int) -> bool; pg_is_in_recovery() -> bool", "False.",
        |_, _| Ok(false.into()));
    r.add("shobj_description(int, catalog text) -> text; pg_get_ruledef pg_get_triggerdef(int, pretty bool = false) -> text; \
        pg_get_partkeydef pg_get_statisticsobjdef_columns pg_get_function_result pg_get_function_arguments pg_tablespace_location(int) -> text; \
        pg_stat_get_numscans(int) -> int8",
        "NULL, as Keelstore has none of these.", |_, _| Ok(Datum::Null));
}
