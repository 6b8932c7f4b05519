//! The functions that a query of the catalog can call.

use datafusion::sql::sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, WindowType,
};
use keelstore_core::{ColumnType, Result};

use super::expr::type_name;
use super::{BIGINT, BOOLEAN, INT, TEXT, Translated, Ty, Typed, qualified, unsupported};

/// PostgreSQL's own: each one's SQL, in which `$1` is its first argument or NULL, and its type.
fn of_the_catalog(name: &str) -> Option<(&'static str, Ty)> {
    Some(match name {
        "format_type" => ("_format_type($1, coalesce($2, -1))", TEXT),
        "to_regtype" => ("_type($1)", Ty::Object),
        "to_regclass" => ("_object($1, 0)", Ty::Object),
        "quote_ident" => ("_quote($1)", TEXT),
        "pg_get_expr" => ("$1", TEXT),
        "pg_get_constraintdef" | "pg_get_viewdef" => ("_definition(_object($1, 1), 0)", TEXT),
        "pg_get_indexdef" => ("_definition($1, coalesce($2, 0))", TEXT),
        "pg_get_userbyid" => ("'admin'", TEXT),
        "pg_encoding_to_char" => ("'UTF8'", TEXT),
        "current_schemas" => (r#"iif($1, '["pg_catalog","public"]', '["public"]')"#, TEXT.array()),
        "pg_table_is_visible" => ("_is_visible($1)", BOOLEAN),
        "pg_type_is_visible" | "pg_function_is_visible" | "pg_collation_is_visible" => {
            ("(1 = 1)", BOOLEAN)
        }
        "pg_relation_is_publishable" | "pg_is_in_recovery" | "pg_is_other_temp_schema" => {
            ("(1 = 0)", BOOLEAN)
        }
        // Of what Keelstore has none of, or does not tell here.
        "obj_description"
        | "col_description"
        | "shobj_description"
        | "pg_get_serial_sequence"
        | "pg_get_partkeydef"
        | "pg_get_statisticsobjdef_columns"
        | "pg_get_ruledef"
        | "pg_get_triggerdef"
        | "pg_get_function_result"
        | "pg_get_function_arguments"
        | "pg_table_size"
        | "pg_size_pretty" => ("NULL", TEXT),
        _ => return None,
    })
}

pub(in super::super) fn needs_the_catalog(expr: &Expr) -> bool {
    match expr {
        Expr::Function(call) => of_the_catalog(&qualified(&call.name).1).is_some(),
        Expr::Cast { data_type, .. } => type_name(data_type).starts_with("reg"),
        _ => false,
    }
}

/// A `*` is none.
pub(super) fn arguments(all: &[FunctionArg]) -> Result<Vec<&Expr>> {
    let each = all.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(Ok(expr)),
        FunctionArg::Unnamed(FunctionArgExpr::Wildcard) => None,
        other => Some(unsupported(other)),
    });
    each.collect()
}

fn fill(template: &str, arguments: &[String]) -> String {
    let mut pieces = template.split('$');
    let mut sql = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let argument = arguments.get(usize::from(piece.as_bytes()[0] - b'1'));
        sql.extend([argument.map_or("NULL", String::as_str), &piece[1..]]);
    }
    sql
}

impl Translated {
    pub(super) fn call(&mut self, call: &Function) -> Result<Typed> {
        let name = qualified(&call.name).1;
        let list = match (&call.args, name.as_str()) {
            (FunctionArguments::List(list), _) if call.within_group.is_empty() => list,
            (FunctionArguments::Subquery(query), "array") => {
                let (sql, ty) = self.subquery(query)?;
                let all =
                    format!("(WITH _all(_one) AS {sql} SELECT json_group_array(_one) FROM _all)");
                return Ok((all, ty.array()));
            }
            _ => return unsupported(call),
        };
        let typed = arguments(&list.args)?.into_iter().map(|argument| self.expr(argument));
        let (given, types): (Vec<_>, Vec<_>) = typed.collect::<Result<_>>()?;
        let first = types.first().cloned().unwrap_or(Ty::Unknown);
        let length = "json_array_length(_items($1))";
        let (template, ty) = match name.as_str() {
            "array_to_string" => (
                "(SELECT iif(_list IS NULL, NULL, coalesce((SELECT group_concat(value, $2) \
                 FROM json_each(_list)), '')) FROM (SELECT _items($1) AS _list))",
                TEXT,
            ),
            "current_setting" => {
                ("(SELECT setting FROM pg_settings WHERE lower(name) = lower($1))", TEXT)
            }
            "cardinality" => (length, INT),
            "array_length" => (&*format!("nullif({length}, 0)"), INT),
            "array_lower" => ("_first($1)", INT),
            "array_upper" => (&*format!("(nullif({length}, 0) - 1 + _first($1))"), INT),
            // These give a row for each item, all in step.
            "unnest" => ("(_items($1) ->> _each.key)", first.element()),
            "generate_subscripts" => ("(_each.key + _first($1))", INT),
            "_pg_expandarray" => {
                ("json_object('x', _items($1) ->> _each.key, 'n', _each.key + 1)", TEXT)
            }
            _ => match of_the_catalog(&name) {
                Some(found) => found,
                None => return self.like_sqlite(call, &name, &given, types),
            },
        };
        if template.contains("_each.") && self.expanded.is_none() {
            self.expanded = given.first().cloned();
        }
        let sql = fill(template, &given);
        self.spend(sql.len() / 64)?;
        Ok((sql, ty))
    }

    /// One that SQLite has, perhaps by another name.
    fn like_sqlite(
        &mut self,
        call: &Function,
        name: &str,
        given: &[String],
        types: Vec<Ty>,
    ) -> Result<Typed> {
        let common = types.into_iter().fold(Ty::Unknown, Ty::or);
        let (own, ty) = match name {
            "count" | "sum" | "row_number" | "rank" | "dense_rank" => (name, BIGINT),
            "min" | "max" | "coalesce" | "nullif" | "abs" => (name, common),
            "lower" | "upper" | "replace" | "concat" | "concat_ws" | "string_agg" => (name, TEXT),
            "length" => (name, INT),
            "bool_and" => ("min", BOOLEAN),
            "bool_or" => ("max", BOOLEAN),
            "array_agg" => ("json_group_array", common.array()),
            "json_build_object" => ("json_object", Ty::Plain(ColumnType::Json)),
            _ => return unsupported(format_args!("the function {name}")),
        };
        let (mut inside, mut after) = (given.join(", "), String::new());
        if let FunctionArguments::List(list) = &call.args {
            if list.duplicate_treatment == Some(DuplicateTreatment::Distinct) {
                inside.insert_str(0, "DISTINCT ");
            }
            for clause in &list.clauses {
                let FunctionArgumentClause::OrderBy(terms) = clause else {
                    return unsupported(clause);
                };
                inside += &self.order(terms)?;
            }
        }
        if let Some(filter) = &call.filter {
            after += &format!(" FILTER (WHERE {})", self.sql(filter)?);
        }
        match &call.over {
            Some(WindowType::WindowSpec(window)) if window.window_frame.is_none() => {
                let groups = self.list(&window.partition_by, Self::sql)?;
                let word = if groups.is_empty() { "" } else { "PARTITION BY " };
                after += &format!(" OVER ({word}{groups}{})", self.order(&window.order_by)?);
            }
            Some(other) => return unsupported(other),
            None => {}
        }
        let sql = format!("{own}({inside}){after}");
        Ok((if name == "array_agg" { format!("nullif({sql}, '[]')") } else { sql }, ty))
    }
}
