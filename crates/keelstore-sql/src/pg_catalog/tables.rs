//! The parts of PostgreSQL 15's catalog that tools read. The tables that `rows` leaves empty
//! describe kinds of object that Keelstore does not have.

use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use keelstore_core::Result;

use crate::postgres_semantics::functions::Context;
use crate::postgres_semantics::functions::cast::from_text;
use crate::postgres_semantics::types::{CATALOG_TYPE_KEY, Datum, Type, array_of};

/// Each table's columns. A column that is the same in every row is declared with its value.
const DECLARED: [&str; 31] = [
    "pg_namespace: oid int, nspname text, nspowner int = 10, nspacl text[]",
    "pg_database: oid int = 5, datname text = 'keelstore', datdba int = 10, encoding int = 6, \
     datlocprovider text = 'c', datistemplate bool = false, datallowconn bool = true, \
     datconnlimit int = -1, dattablespace int = 0, datcollate text = 'C', datctype text = 'C', \
     daticulocale text, datacl text[]",
    "pg_am: oid int, amname text, amtype text",
    "pg_class: oid int, relname text, relnamespace int, reltype int = 0, reloftype int = 0, \
     relowner int = 10, relam int, reltablespace int = 0, relpages int = 0, \
     reltuples float4 = -1, reltoastrelid int = 0, relhasindex bool, relisshared bool = false, \
     relpersistence text = 'p', relkind text, relnatts int, relchecks int = 0, \
     relhasrules bool = false, relhastriggers bool = false, relhassubclass bool = false, \
     relrowsecurity bool = false, relforcerowsecurity bool = false, \
     relispopulated bool = true, relreplident text = 'd', relispartition bool = false, \
     relacl text[], reloptions text[], relpartbound text",
    "pg_attribute: attrelid int, attname text, atttypid int, attstattarget int = -1, attlen int2, \
     attnum int2, attndims int, atttypmod int, attstorage text = 'p', \
     attcompression text = '', attnotnull bool, atthasdef bool, attidentity text = '', \
     attgenerated text = '', attisdropped bool = false, attislocal bool = true, \
     attinhcount int = 0, attcollation int = 0, attacl text[], attoptions text[], \
     attfdwoptions text[]",
    "pg_attrdef: oid int, adrelid int, adnum int2, adbin text",
    "pg_type: oid int, typname text, typnamespace int = 11, typowner int = 10, typlen int2, \
     typtype text = 'b', typcategory text, typisdefined bool = true, typdelim text = ',', \
     typrelid int = 0, typelem int, typarray int, typinput regproc, typreceive regproc = 0, \
     typstorage text = 'p', typnotnull bool = false, typbasetype int = 0, typtypmod int = -1, \
     typndims int = 0, typcollation int = 0, typdefault text, typacl text[]",
    "pg_index: indexrelid int, indrelid int, indnatts int, indnkeyatts int, \
     indisunique bool = true, indnullsnotdistinct bool, indisprimary bool = true, \
     indisexclusion bool = false, indimmediate bool = true, indisclustered bool = false, \
     indisvalid bool = true, indisready bool = true, indislive bool = true, \
     indisreplident bool = false, indkey int2vector, indcollation oidvector, \
     indclass oidvector, indoption int2vector, indexprs text, indpred text",
    "pg_constraint: oid int, conname text, connamespace int = 2200, contype text = 'p', \
     condeferrable bool = false, condeferred bool = false, convalidated bool = true, \
     conrelid int, contypid int = 0, conindid int, conparentid int = 0, confrelid int = 0, \
     confupdtype text = ' ', confdeltype text = ' ', confmatchtype text = ' ', \
     conislocal bool = true, coninhcount int = 0, connoinherit bool = true, conkey int2[], \
     confkey int2[], conbin text",
    "pg_roles: oid int, rolname text, rolsuper bool, rolinherit bool = true, rolcreaterole bool, \
     rolcreatedb bool = false, rolcanlogin bool = true, rolreplication bool = false, \
     rolconnlimit int = -1, rolvaliduntil timestamptz, rolbypassrls bool = false",
    "pg_settings: name text, setting text",
    "pg_auth_members: roleid int, member int",
    "pg_collation: oid int, collname text, collnamespace int",
    "pg_depend: classid int, objid int, objsubid int, refclassid int, refobjid int, \
     refobjsubid int, deptype text",
    "pg_description: objoid int, classoid int, objsubid int, description text",
    "pg_enum: oid int, enumtypid int, enumsortorder int, enumlabel text",
    "pg_extension: oid int, extname text, extnamespace int, extversion text",
    "pg_inherits: inhrelid int, inhparent int, inhseqno int, inhdetachpending bool",
    "pg_opclass: oid int, opcname text, opcmethod int, opcdefault bool",
    "pg_policy: oid int, polname text, polrelid int, polcmd text, polpermissive bool, \
     polroles int[], polqual text, polwithcheck text",
    "pg_proc: oid int, proname text, pronamespace int, proowner int, prokind text, prorettype int, \
     proargtypes oidvector, proargnames text[], proargmodes text[], proallargtypes int[]",
    "pg_publication: oid int, pubname text, puballtables bool",
    "pg_publication_namespace: oid int, pnpubid int, pnnspid int",
    "pg_publication_rel: oid int, prpubid int, prrelid int, prqual text, prattrs int2vector",
    "pg_range: rngtypid int, rngsubtype int",
    "pg_rewrite: oid int, rulename text, ev_class int, ev_enabled text",
    "pg_sequence: seqrelid int, seqtypid int, seqstart int, seqincrement int, seqmax int, \
     seqmin int, seqcache int, seqcycle bool",
    "pg_statistic_ext: oid int, stxrelid int, stxname text, stxnamespace int, stxstattarget int, \
     stxkeys int2vector, stxkind text[]",
    "pg_tablespace: oid int, spcname text",
    "pg_trigger: oid int, tgrelid int, tgname text, tgenabled text, tgisinternal bool",
    "information_schema.referential_constraints: constraint_catalog text, constraint_schema text, \
     constraint_name text, unique_constraint_catalog text, unique_constraint_schema text, \
     unique_constraint_name text, match_option text, update_rule text, delete_rule text",
];

pub(super) const VIEWS: [(&str, &str); 10] = [
    (
        "pg_tables",
        "SELECT nspname AS schemaname, relname AS tablename, 'admin' AS tableowner,
            relhasindex AS hasindexes
        FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r'",
    ),
    (
        "pg_views",
        "SELECT nspname AS schemaname, relname AS viewname, 'admin' AS viewowner,
            pg_get_viewdef(c.oid) AS definition
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'v'",
    ),
    (
        "pg_indexes",
        "SELECT 'public' AS schemaname, t.relname AS tablename, i.relname AS indexname,
            pg_get_indexdef(i.oid) AS indexdef
        FROM pg_catalog.pg_index JOIN pg_catalog.pg_class t ON t.oid = indrelid
            JOIN pg_catalog.pg_class i ON i.oid = indexrelid",
    ),
    (
        "information_schema.schemata",
        "SELECT 'keelstore' AS catalog_name, nspname AS schema_name, 'admin' AS schema_owner
        FROM pg_catalog.pg_namespace",
    ),
    (
        "information_schema.tables",
        "SELECT 'keelstore' AS table_catalog, nspname AS table_schema, relname AS table_name,
            CASE relkind WHEN 'r' THEN 'BASE TABLE' ELSE 'VIEW' END AS table_type
        FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
        WHERE relkind <> 'i' ORDER BY 2, 3",
    ),
    (
        "information_schema.views",
        "SELECT 'keelstore' AS table_catalog, schemaname AS table_schema, viewname AS table_name,
            definition AS view_definition
        FROM pg_catalog.pg_views",
    ),
    (
        "information_schema.columns",
        "SELECT 'keelstore' AS table_catalog, nspname AS table_schema, relname AS table_name,
            attname AS column_name, attnum::INT AS ordinal_position, adbin AS column_default,
            CASE WHEN attnotnull THEN 'NO' ELSE 'YES' END AS is_nullable,
            CASE typelem WHEN 0 THEN format_type(atttypid, NULL) ELSE 'ARRAY' END AS data_type,
            NULL::INT AS character_maximum_length,
            CASE typname WHEN 'numeric' THEN (nullif(atttypmod, -1) - 4) >> 16
                WHEN 'int2' THEN 16 WHEN 'int4' THEN 32 WHEN 'int8' THEN 64
                WHEN 'float4' THEN 24 WHEN 'float8' THEN 53 END AS numeric_precision,
            CASE WHEN typname = 'numeric' THEN (nullif(atttypmod, -1) - 4) & 65535
                WHEN typname IN ('int2', 'int4', 'int8') THEN 0 END AS numeric_scale,
            CASE WHEN typname = 'date' THEN 0 WHEN typcategory IN ('D', 'T') THEN 6
                END AS datetime_precision,
            'pg_catalog' AS udt_schema, typname AS udt_name, 'NO' AS is_identity,
            'NEVER' AS is_generated
        FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_class c ON c.oid = attrelid
            JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
            JOIN pg_catalog.pg_type t ON t.oid = atttypid
            LEFT JOIN pg_catalog.pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE relkind <> 'i' ORDER BY 2, 3, 5",
    ),
    (
        "information_schema.table_constraints",
        "SELECT 'keelstore' AS constraint_catalog, 'public' AS constraint_schema,
            conname AS constraint_name, 'keelstore' AS table_catalog, 'public' AS table_schema,
            relname AS table_name, 'PRIMARY KEY' AS constraint_type, 'NO' AS is_deferrable,
            'NO' AS initially_deferred
        FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class c ON c.oid = conrelid",
    ),
    (
        "information_schema.key_column_usage",
        "SELECT 'keelstore' AS constraint_catalog, 'public' AS constraint_schema,
            conname AS constraint_name, 'keelstore' AS table_catalog, 'public' AS table_schema,
            relname AS table_name, attname AS column_name, attnum::INT AS ordinal_position
        FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class c ON c.oid = conrelid
            JOIN pg_catalog.pg_attribute ON attrelid = conindid",
    ),
    (
        "information_schema.constraint_column_usage",
        "SELECT table_catalog, table_schema, table_name, column_name, constraint_catalog,
            constraint_schema, constraint_name
        FROM information_schema.key_column_usage",
    ),
];

/// The cells of a row by column name, except for the columns that have a fixed value.
pub(super) type Row = Vec<(&'static str, Datum<'static>)>;

pub(super) struct Table {
    pub name: &'static str,
    pub schema: SchemaRef,
    columns: Vec<(Type, Option<&'static str>)>,
}

pub(super) static TABLES: LazyLock<[Table; DECLARED.len()]> =
    LazyLock::new(|| DECLARED.map(Table::read));

impl Table {
    fn read(declared: &'static str) -> Self {
        let (name, list) = declared.split_once(": ").expect("it has a name");
        let column = |text: &'static str| {
            let (text, fixed) = text
                .split_once(" = ")
                .map_or((text, None), |(text, value)| (text, Some(value.trim_matches('\''))));
            let (name, type_name) = text.split_once(' ').expect("it has a type");
            let ty = Type::named(type_name).expect("it is a type");
            (
                Field::new(name, ty.arrow(), true)
                    .with_metadata([(CATALOG_TYPE_KEY.to_owned(), type_name.to_owned())].into()),
                (ty, fixed),
            )
        };
        let (fields, columns): (Vec<_>, _) = list.split(", ").map(column).unzip();
        Self { name, schema: Arc::new(Schema::new(fields)), columns }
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
