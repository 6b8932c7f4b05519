//! Finds the tables, views and types that a view's text names, and rewrites their schemas.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, DataType, Expr, FunctionArg, FunctionArgExpr, ObjectName, Query, TableFactor,
    Value, Visit, Visitor,
};
use datafusion::sql::sqlparser::tokenizer::Location;
use keelstore_core::Result;

use super::offsets::Offsets;
use super::{Name, identifier, show_name, stored_query};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Named {
    Relation,
    Type,
    /// The table of `changes`, whose stored name is inside a string.
    Changes,
}

pub(crate) struct Reference {
    pub name: Name,
    pub kind: Named,
    /// Where the name's qualifiers start, and where its last part does.
    start: Location,
    own: Location,
}

/// A query that is being visited. Its first `visible` WITH queries hide the tables of their names.
struct Level {
    defined: Vec<(String, *const Query)>,
    visible: usize,
}

#[derive(Default)]
struct Finder {
    levels: Vec<Level>,
    found: Vec<Reference>,
}

impl Finder {
    fn add(&mut self, written: &ObjectName, kind: Named) {
        let start = |part: Option<&_>| {
            part.and_then(datafusion::sql::sqlparser::ast::ObjectNamePart::as_ident)
                .map(|it| it.span.start)
        };
        let (Ok(name), Some(start), Some(own)) =
            (Name::of(written), start(written.0.first()), start(written.0.last()))
        else {
            return;
        };
        let mut visible = self.levels.iter().flat_map(|level| &level.defined[..level.visible]);
        if kind == Named::Type || name.schema.is_some() || !visible.any(|(own, _)| *own == name.own)
        {
            self.found.push(Reference { name, kind, start, own });
        }
    }
}

impl Visitor for Finder {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let all = query.with.iter().flat_map(|with| &with.cte_tables);
        let defined: Vec<_> =
            all.map(|it| (identifier(&it.alias.name), &raw const *it.query)).collect();
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        self.levels.push(Level { visible: if is_recursive { defined.len() } else { 0 }, defined });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.levels.pop();
        if let Some(outer) = self.levels.last_mut()
            && outer.defined.get(outer.visible).is_some_and(|(_, next)| std::ptr::eq(*next, query))
        {
            outer.visible += 1;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        match factor {
            TableFactor::Table { name, args: None, .. } => self.add(name, Named::Relation),
            TableFactor::Table { name, args: Some(args), .. }
                if Name::of(name).is_ok_and(|it| it.own == "changes") =>
            {
                if let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(first)))) =
                    args.args.first()
                    && let Value::SingleQuotedString(table) = &first.value
                {
                    let start = Location::new(first.span.start.line, first.span.start.column + 1);
                    self.found.push(Reference {
                        name: Name::bare(table),
                        kind: Named::Changes,
                        start,
                        own: start,
                    });
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let Expr::Cast { data_type, .. } = expr {
            let mut ty = data_type;
            while let DataType::Array(ArrayElemTypeDef::SquareBracket(element, _)) = ty {
                ty = element;
            }
            if let DataType::Custom(name, _) = ty {
                self.add(name, Named::Type);
            }
        }
        ControlFlow::Continue(())
    }
}

pub(crate) fn references(query: &str) -> Result<Vec<Reference>> {
    let mut finder = Finder::default();
    let _ = stored_query(query)?.visit(&mut finder);
    Ok(finder.found)
}

/// Rewrites a query. Each name for which `schema_of` returns a schema gets that as its only qualifier.
pub(crate) fn qualify(
    query: &str,
    mut schema_of: impl FnMut(&Reference) -> Result<Option<String>>,
) -> Result<String> {
    let mut found = references(query)?;
    found.sort_by_key(|reference| reference.start);
    let (mut out, mut offsets, mut copied) = (String::new(), Offsets::new(query), 0);
    for reference in found {
        if let Some(schema) = schema_of(&reference)? {
            let schema = if reference.kind == Named::Changes {
                schema.replace('\'', "''")
            } else {
                show_name(&schema)
            };
            out.extend([&query[copied..offsets.of(reference.start)], &schema, "."]);
            copied = offsets.of(reference.own);
        }
    }
    Ok(out + &query[copied..])
}

/// Puts a qualifier before the name at each place.
pub(crate) fn qualify_columns(
    text: &str,
    qualifiers: std::collections::BTreeMap<Location, String>,
) -> String {
    let (mut out, mut offsets, mut copied) = (String::new(), Offsets::new(text), 0);
    for (place, qualifier) in qualifiers.into_iter().filter(|it| it.0.line > 0) {
        let at = offsets.of(place);
        out.extend([&text[copied..at], &show_name(&qualifier), "."]);
        copied = at;
    }
    out + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_with_query_hides_a_table_only_after_its_definition() {
        let query = "WITH t AS (SELECT 'é'::mood FROM t), u AS (SELECT * FROM t, v)\n\
                     SELECT * FROM t, u, keelstore.old.w, changes('x', 0)";
        assert_eq!(
            qualify(query, |_| Ok(Some("My".to_owned()))).unwrap(),
            "WITH t AS (SELECT 'é'::\"My\".mood FROM \"My\".t), u AS (SELECT * FROM t, \"My\".v)\n\
             SELECT * FROM t, u, \"My\".w, changes('My.x', 0)"
        );
    }
}
