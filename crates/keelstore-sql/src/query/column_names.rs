//! Names for the columns that have no alias. DataFusion's own tell of its insides, as `Int64(1)`
//! does, and may change with its version.

use datafusion::sql::sqlparser::ast::{Expr, SelectItem, SetExpr, SetQuantifier, Statement};

use super::name_of;

/// An expression can hold a parameter of any size.
const NAME_BYTES_MAX: usize = 255;

pub(super) struct ColumnNames(Vec<Item>);

struct Item {
    /// `None` keeps the plan's.
    name: Option<String>,
    /// As `*` is, and `unnest` of a struct.
    may_be_many: bool,
}

impl ColumnNames {
    pub fn of(statement: &Statement) -> Self {
        let Statement::Query(query) = statement else { return Self(Vec::new()) };
        Self(first_items(&query.body).iter().map(item).collect())
    }

    /// For one of `width` columns. Only the plan knows how many a `*` gives, so the items before it
    /// are counted from the left, and those after it from the right.
    pub fn get(&self, column: usize, width: usize) -> Option<&str> {
        let item = match self.0.len() == width {
            true => self.0.get(column),
            false => {
                nth(self.0.iter(), column).or_else(|| nth(self.0.iter().rev(), width - 1 - column))
            }
        };
        item?.name.as_deref()
    }
}

fn nth<'a>(items: impl Iterator<Item = &'a Item>, index: usize) -> Option<&'a Item> {
    items.take_while(|item| !item.may_be_many).nth(index)
}

/// Those of the SELECT that names the result.
fn first_items(body: &SetExpr) -> &[SelectItem] {
    use SetQuantifier as Q;
    match body {
        SetExpr::Select(select) => &select.projection,
        SetExpr::Query(query) => first_items(&query.body),
        SetExpr::SetOperation { left, set_quantifier: Q::None | Q::All | Q::Distinct, .. } => {
            first_items(left)
        }
        _ => &[],
    }
}

fn item(item: &SelectItem) -> Item {
    let is_unnest = |expr: &Expr| matches!(expr, Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("unnest"));
    match item {
        SelectItem::UnnamedExpr(expr) => {
            let mut name = name_of(expr);
            name.truncate(name.floor_char_boundary(NAME_BYTES_MAX));
            // A parameter can hold a zero byte, which would end the name in PostgreSQL's protocol.
            Item { name: Some(name.replace('\0', "")), may_be_many: is_unnest(expr) }
        }
        SelectItem::ExprWithAlias { expr, .. } => Item { name: None, may_be_many: is_unnest(expr) },
        _ => Item { name: None, may_be_many: true },
    }
}
