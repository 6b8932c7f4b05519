//! The two names of a column that has no alias: its label in the result, and its PostgreSQL name.

use datafusion::sql::sqlparser::ast::{
    AccessExpr, DataType, Expr, SelectItem, SetExpr, TrimWhereField,
};

use super::type_name::TypeName;
use crate::parser::identifier;

/// Longer labels are truncated, because an expression can contain a parameter of any size.
const LABEL_BYTES_MAX: usize = 255;

/// The session information functions, which are labelled without their parentheses.
const OF_THE_SESSION: [&str; 10] = [
    "version",
    "current_database",
    "current_catalog",
    "current_schema",
    "current_user",
    "session_user",
    "user",
    "current_setting",
    "set_config",
    "pg_backend_pid",
];

/// Returns the label that the result shows: the expression's text. A cast keeps the label of its
/// operand.
pub(super) fn label(expr: &Expr) -> String {
    let mut label = match expr {
        Expr::Identifier(name) => identifier(name),
        Expr::CompoundIdentifier(parts) => parts.last().map(identifier).unwrap_or_default(),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => return label(expr),
        Expr::TypedString(typed) => typed.value.to_string(),
        Expr::Function(_) => name(expr)
            .filter(|name| OF_THE_SESSION.contains(&name.as_str()))
            .unwrap_or_else(|| expr.to_string().to_lowercase()),
        _ => expr.to_string(),
    };
    label.truncate(label.floor_char_boundary(LABEL_BYTES_MAX));
    // A parameter can contain a zero byte, which would end the label in PostgreSQL's protocol.
    label.replace('\0', "")
}

/// Returns the name that PostgreSQL gives the column, or `None` where it uses `?column?`.
pub(super) fn name(expr: &Expr) -> Option<String> {
    own_name(expr).or_else(|| match expr {
        Expr::Nested(inner) => name(inner),
        Expr::Cast { data_type, .. } => match (TypeName::of(data_type, None), data_type) {
            (Ok(it), _) => Some(it.ty.innermost().wire_type().name().to_owned()),
            (_, DataType::Custom(name, _)) => name.0.last()?.as_ident().map(identifier),
            _ => None,
        },
        Expr::Case { .. } => Some("case".to_owned()),
        _ => None,
    })
}

/// Returns the expression's name, if it is of the kind that an enclosing cast or CASE inherits.
fn own_name(expr: &Expr) -> Option<String> {
    let name = match expr {
        Expr::Identifier(name) => return Some(identifier(name)),
        Expr::CompoundIdentifier(parts) => return parts.last().map(identifier),
        Expr::Function(call) => return call.name.0.last()?.as_ident().map(identifier),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => return own_name(expr),
        Expr::Case { else_result, .. } => return own_name(else_result.as_ref()?),
        Expr::CompoundFieldAccess { root, access_chain } => {
            let mut fields = access_chain.iter().filter_map(|step| {
                if let AccessExpr::Dot(field) = step { Some(field) } else { None }
            });
            return own_name(fields.next_back().unwrap_or(root));
        }
        Expr::Subquery(query) => {
            let SetExpr::Select(select) = &*query.body else { return None };
            return match select.projection.first()? {
                SelectItem::ExprWithAlias { alias, .. } => Some(identifier(alias)),
                SelectItem::UnnamedExpr(expr) => name(expr),
                _ => None,
            };
        }
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        Expr::Ceil { .. } => "ceil",
        Expr::Floor { .. } => "floor",
        Expr::Tuple(_) => "row",
        Expr::Extract { .. } => "extract",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Position { .. } => "position",
        Expr::Overlay { .. } => "overlay",
        Expr::Substring { shorthand: true, .. } => "substr",
        Expr::Substring { .. } => "substring",
        Expr::Trim { trim_where, .. } => trim_function(trim_where.as_ref()),
        _ => return None,
    };
    Some(name.to_owned())
}

pub(super) fn trim_function(side: Option<&TrimWhereField>) -> &'static str {
    match side {
        Some(TrimWhereField::Leading) => "ltrim",
        Some(TrimWhereField::Trailing) => "rtrim",
        Some(TrimWhereField::Both) | None => "btrim",
    }
}
