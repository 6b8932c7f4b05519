//! Writes an index's definition as SQL.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, visit_expressions};
use keelstore_core::{IndexDefinition, IndexExpression, IndexPart, IndexSource, TableDefinition};

use super::offsets::Offsets;
use super::{identifier, show_name, stored_expr};

/// The expression's text, with the names that its columns have now.
fn renamed(table: &TableDefinition, IndexExpression { text, inputs }: &IndexExpression) -> String {
    let mut changes = Vec::new();
    let mut note = |node: &Expr| {
        if let Expr::Identifier(name) = node
            && let Some((was, id)) = inputs.iter().find(|it| it.0 == identifier(name))
            && let Some(column) = table.columns.iter().find(|it| it.id == *id && it.name != *was)
        {
            changes.push((name.span, show_name(&column.name)));
        }
        ControlFlow::<()>::Continue(())
    };
    if let Ok(expr) = stored_expr(text) {
        let _ = visit_expressions(&expr, &mut note);
    }
    changes.sort();
    changes.dedup();
    let (mut out, mut offsets, mut copied) = (String::new(), Offsets::new(text), 0);
    for (span, name) in changes {
        out.extend([&text[copied..offsets.of(span.start)], &name]);
        copied = offsets.of(span.end);
    }
    out + &text[copied..]
}

/// A part's column or expression, without its direction.
pub(crate) fn show_index_part(table: &TableDefinition, part: &IndexPart) -> String {
    match &part.source {
        IndexSource::Column(id) => {
            table.place_of(*id).map(|it| show_name(&table.columns[it].name)).unwrap_or_default()
        }
        IndexSource::Expression(expression) => renamed(table, expression),
    }
}

/// `on` is the table's name as SQL.
pub(crate) fn show_index(table: &TableDefinition, index: &IndexDefinition, on: &str) -> String {
    let part = |part: &IndexPart| {
        show_index_part(table, part)
            + match (part.is_descending, part.has_nulls_first) {
                (false, false) => "",
                (false, true) => " NULLS FIRST",
                (true, true) => " DESC",
                (true, false) => " DESC NULLS LAST",
            }
    };
    let (name, parts) = (show_name(&index.name), Vec::from_iter(index.parts.iter().map(part)));
    let method = if index.is_of_elements { "gin" } else { "btree" };
    format!("CREATE INDEX {name} ON {on} USING {method} ({})", parts.join(", "))
}
