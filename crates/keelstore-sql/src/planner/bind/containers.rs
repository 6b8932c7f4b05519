//! Constructors of arrays and rows, and access to the elements and fields of arrays, rows and JSON.

use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, FunctionArg, FunctionArgExpr, FunctionArguments, Subscript,
};
use keelstore_core::{Error, Result, SqlState};

use super::expr::{idents, unparenthesized};
use super::type_name::TypeName;
use super::{Binder, Output, Shown, Typed, check_width, unsupported};
use crate::parser::{EVERY_FIELD, identifier};
use crate::postgres_semantics::types::Type;

/// The limit on an array's dimensions, as in PostgreSQL.
const DIMENSIONS_MAX: usize = 6;

/// If `expr` has the form `(row).*`, returns the row as its root expression and access chain.
pub(super) fn expanded(expr: &ast::Expr) -> Option<(&ast::Expr, &[AccessExpr])> {
    let ast::Expr::CompoundFieldAccess { root, access_chain } = expr else { return None };
    let (last, before) = access_chain.split_last()?;
    matches!(last, AccessExpr::Dot(ast::Expr::Identifier(name)) if name.value == EVERY_FIELD)
        .then_some((root, before))
}

impl Binder<'_> {
    /// Binds `ARRAY[…]`. `element` is the element type that an enclosing cast asks for.
    pub(super) fn array(&mut self, items: &[ast::Expr], element: Option<&Type>) -> Result<Typed> {
        let mut values = Vec::new();
        for item in items {
            let value = match item {
                ast::Expr::Array(inner) => self.array(&inner.elem, element)?,
                _ => self.expr(item)?,
            };
            values.push(match element.cloned() {
                Some(ty) if value.ty.element().is_some() => {
                    self.cast_as_written(value, &TypeName::plain(ty.array()))?
                }
                Some(ty) => self.cast_as_written(value, &TypeName::plain(ty))?,
                None => value,
            });
        }
        if values.is_empty() {
            return self.cast(Typed::quoted("{}"), &element.cloned().unwrap_or(Type::Text).array());
        }
        let (values, ty, shown) = self.unify(values, "ARRAY")?;
        Self::check_element(&ty)?;
        Ok(Typed { shown, ..self.internal("$array", values, ty.array()) })
    }

    pub(super) fn check_element(ty: &Type) -> Result<()> {
        if ty.dimensions() >= DIMENSIONS_MAX {
            return Err(Error::past_limit(format!(
                "an array has at most {DIMENSIONS_MAX} dimensions"
            )));
        }
        Ok(())
    }

    /// Binds a row constructor to its fields, and any other expression to a single value.
    pub(super) fn operand(&mut self, expr: &ast::Expr) -> Result<Vec<Typed>> {
        let mut values = Vec::new();
        match unparenthesized(expr) {
            ast::Expr::Tuple(items) => {
                items.iter().try_for_each(|item| self.add_fields(item, &mut values))?
            }
            ast::Expr::Function(ast::Function {
                name,
                args: FunctionArguments::List(list),
                ..
            }) if matches!(&idents(name)[..], [name] if identifier(name) == "row") => {
                for arg in &list.args {
                    match arg {
                        FunctionArg::Unnamed(FunctionArgExpr::Expr(item)) => {
                            self.add_fields(item, &mut values)?
                        }
                        FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(table)) => {
                            values.extend(
                                self.all_columns(&idents(table))?
                                    .into_iter()
                                    .map(|column| column.value),
                            );
                        }
                        _ => return Err(SqlState::SyntaxError.error("ROW takes a list of values")),
                    }
                }
            }
            _ => values.push(self.expr(expr)?),
        }
        check_width(values.len()).map(|()| values)
    }

    fn add_fields(&mut self, item: &ast::Expr, values: &mut Vec<Typed>) -> Result<()> {
        let columns = match (item, expanded(item)) {
            (ast::Expr::QualifiedWildcard(table, _), _) => self.all_columns(&idents(table))?,
            (_, Some((root, steps))) => {
                self.access(root, steps).and_then(|row| self.fields(row))?
            }
            _ => vec![Output::new("", self.expr(item)?)],
        };
        values.extend(columns.into_iter().map(|column| column.value));
        Ok(())
    }

    pub(super) fn row(&mut self, written: &ast::Expr) -> Result<Typed> {
        self.operand(written).and_then(|values| self.row_of(values))
    }

    pub(super) fn row_of(&mut self, values: Vec<Typed>) -> Result<Typed> {
        self.record((1..).map(|number| format!("f{number}")).zip(values).collect())
    }

    pub(super) fn record(&mut self, fields: Vec<(String, Typed)>) -> Result<Typed> {
        if fields.is_empty() {
            return unsupported("a row with no fields");
        }
        let (names, values): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
        let values =
            values.into_iter().map(|value| self.resolved(value)).collect::<Result<Vec<_>>>()?;
        // Charge for the types' size. A type is copied with its value, so nested rows could double
        // it at each level.
        self.spend(values.iter().map(|value| value.ty.size()).sum())?;
        let ty = Type::Record(
            names.into_iter().zip(values.iter().map(|value| value.ty.clone())).collect(),
        );
        Ok(self.internal("$row", values, ty))
    }

    pub(super) fn field(&mut self, row: Typed, index: usize) -> Typed {
        let ty = row.ty.fields()[index].1.clone();
        self.internal("$field", vec![row, Typed::int(index as i32)], ty)
    }

    pub(super) fn field_named(&mut self, row: Typed, name: &str) -> Result<Typed> {
        match row.ty.fields().iter().position(|field| field.0 == name) {
            Some(index) => Ok(self.field(row, index)),
            None if row.ty.fields().is_empty() => {
                Err(SqlState::WrongObjectType.error(format!("type {} has no fields", row.ty)))
            }
            None => Err(SqlState::UndefinedColumn.error(format!("the row has no field {name:?}"))),
        }
    }

    pub(super) fn fields(&mut self, row: Typed) -> Result<Vec<Output>> {
        let row = self.once(row);
        let Type::Record(fields) = &row.ty else {
            return Err(SqlState::WrongObjectType.error(format!("type {} has no fields", row.ty)));
        };
        let mut outputs = Vec::new();
        for (index, (name, _)) in fields.iter().enumerate() {
            let copy = self.again(&row)?;
            outputs.push(Output::new(name, self.field(copy, index)));
        }
        Ok(outputs)
    }

    pub(super) fn access(&mut self, root: &ast::Expr, mut steps: &[AccessExpr]) -> Result<Typed> {
        // The parser splits `table.column[1]` after the table.
        let mut path = match root {
            ast::Expr::Identifier(name) => vec![name.clone()],
            ast::Expr::CompoundIdentifier(parts) => parts.clone(),
            _ => Vec::new(),
        };
        while let [AccessExpr::Dot(ast::Expr::Identifier(name)), rest @ ..] = steps
            && !path.is_empty()
        {
            path.push(name.clone());
            steps = rest;
        }
        let mut value = if path.is_empty() { self.expr(root)? } else { self.column(&path)? };
        for run in steps
            .chunk_by(|a, b| matches!((a, b), (AccessExpr::Subscript(_), AccessExpr::Subscript(_))))
        {
            value = match run {
                [AccessExpr::Dot(ast::Expr::Identifier(name))] if name.value != EVERY_FIELD => {
                    self.field_named(value, &identifier(name))?
                }
                [AccessExpr::Dot(_)] => {
                    return Err(SqlState::SyntaxError.error("a field's name must follow the dot"));
                }
                _ => {
                    let subscripts = run.iter().filter_map(|step| {
                        if let AccessExpr::Subscript(it) = step { Some(it) } else { None }
                    });
                    self.subscripted(value, &subscripts.collect::<Vec<_>>())?
                }
            };
        }
        Ok(value)
    }

    fn subscripted(&mut self, value: Typed, subscripts: &[&Subscript]) -> Result<Typed> {
        let index = |subscript: &Subscript| {
            if let Subscript::Index { index } = subscript { Some(index.clone()) } else { None }
        };
        let indexes =
            subscripts.iter().map(|subscript| index(subscript)).collect::<Option<Vec<_>>>();
        let (ty, dimensions) = (value.ty.clone(), value.ty.dimensions());
        let (first, is_name) = (
            i32::from(!matches!(value.shown, Shown::Vector | Shown::Name)),
            value.shown == Shown::Name,
        );
        let mut args = vec![value];
        match (indexes, &ty) {
            (Some(indexes), Type::Text) if is_name && indexes.len() == 1 => {
                args.extend([self.array_index(&indexes[0], first)?, Typed::int(1)]);
                self.call("substr", args)
            }
            (Some(indexes), Type::Array(_)) => {
                for index in &indexes {
                    args.push(self.array_index(index, first)?);
                }
                let element = ty.innermost().clone();
                Ok(if indexes.len() == dimensions {
                    self.internal("$element", args, element)
                } else {
                    Typed::null(element)
                })
            }
            (None, Type::Array(_)) if subscripts.len() > dimensions => {
                self.cast(Typed::quoted("{}"), &ty)
            }
            (None, Type::Array(_)) => {
                for subscript in subscripts {
                    let (low, high) = match subscript {
                        Subscript::Index { index } => (None, Some(index)),
                        Subscript::Slice { lower_bound, upper_bound, stride: None } => {
                            (lower_bound.as_ref(), upper_bound.as_ref())
                        }
                        Subscript::Slice { .. } => {
                            return unsupported("a slice with a stride, unlike array_slice,");
                        }
                    };
                    for (bound, otherwise) in [(low, 1), (high, i32::MAX)] {
                        args.push(bound.map_or(Ok(Typed::int(otherwise)), |bound| {
                            self.array_index(bound, first)
                        })?);
                    }
                }
                Ok(self.internal("$slice", args, ty))
            }
            (Some(indexes), Type::Json | Type::Jsonb) => {
                let path = self.array(&indexes, Some(&Type::Text))?;
                self.call("#>", vec![args.remove(0), path])
            }
            (Some(indexes), Type::Record(_) | Type::Foreign(_)) => {
                indexes.iter().try_fold(args.remove(0), |value, index| {
                    let key = self.expr(index)?;
                    match (&value.ty, key.constant_text()) {
                        (Type::Record(_), Some(name)) => self.field_named(value, name),
                        _ => self.call("get_field", vec![value, key]),
                    }
                })
            }
            _ => {
                Err(SqlState::DatatypeMismatch.error(format!("type {ty} takes no such subscript")))
            }
        }
    }

    /// Binds a subscript of an array whose first index is `first`, and converts it to count from 1.
    fn array_index(&mut self, index: &ast::Expr, first: i32) -> Result<Typed> {
        let index =
            self.expr(index).and_then(|index| self.coerce(index, &Type::Int, "a subscript"))?;
        if first == 1 { Ok(index) } else { self.call("+", vec![index, Typed::int(1 - first)]) }
    }
}
