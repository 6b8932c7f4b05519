//! Overload resolution. It follows the steps in the chapter "Type Conversion" of PostgreSQL's
//! manual.

use keelstore_core::{Error, Result, SqlState};

use super::{Function, Kind, Param, Shape};
use crate::postgres_semantics::types::{Category, Type, common_type};

pub(crate) struct Argument<'a> {
    pub name: Option<&'a str>,
    pub ty: &'a Type,
}

#[derive(Clone)]
pub(crate) struct Resolved {
    pub function: &'static Function,
    /// For each argument, the index of its parameter and the type to cast it to.
    pub places: Vec<(usize, Type)>,
    /// The type that `anyelement` resolved to.
    element: Type,
}

impl Function {
    fn param(&self, place: usize) -> &Param {
        &self.params[place.min(self.params.len() - 1)]
    }

    /// Returns the parameter index of each argument. Returns `None` unless every parameter is given
    /// exactly once or left to its default.
    fn places(&self, args: &[Argument]) -> Option<Vec<usize>> {
        let place = |(index, arg): (usize, &Argument)| match arg.name {
            Some(name) => self.params.iter().position(|param| param.name == Some(name)),
            None => (index < self.params.len() || self.is_variadic).then_some(index),
        };
        let places: Vec<_> = args.iter().enumerate().map(place).collect::<Option<_>>()?;
        let is_given = |(index, param): (usize, &Param)| {
            let times = places.iter().filter(|&&place| place == index).count();
            times == 1 || times == 0 && param.default.is_some()
        };
        self.params.iter().enumerate().all(is_given).then_some(places)
    }
}

/// Matches the arguments against one overload. `is_lenient` accepts BIGINT for INT and JSONB for
/// JSON, which PostgreSQL does not.
fn fit(function: &'static Function, args: &[Argument], is_lenient: bool) -> Option<Resolved> {
    let places = function.places(args).filter(|_| is_lenient || !function.is_extension)?;
    let shapes = || places.iter().map(|&place| &function.param(place).shape).zip(args);
    let mut elements = Vec::new();
    for (shape, arg) in shapes().filter(|(_, arg)| *arg.ty != Type::Unknown) {
        match shape {
            Shape::Element => elements.push(Some(arg.ty).filter(|ty| ty.element().is_none())?),
            Shape::Array => elements.push(arg.ty.element().filter(|ty| ty.element().is_none())?),
            _ => {}
        }
    }
    // Next to a decimal, an untyped literal keeps its own scale.
    let has_literal = shapes().any(|(shape, arg)| {
        matches!(shape, Shape::Element | Shape::Array) && *arg.ty == Type::Unknown
    });
    let element = match common_type(elements, "").ok()? {
        Type::Unknown => Type::Text,
        known if has_literal => known.unbounded(),
        known => known,
    };
    let target = |(shape, arg): (&Shape, &Argument)| match (shape, arg.ty) {
        (Shape::Is(Type::Numeric), own) if own.digits().is_some() => {
            own.digits().map(|(whole, scale)| Type::decimal(whole.into(), scale.into()))
        }
        // A JSONB parameter accepts JSON without a cast, because the function reads it with JSONB's
        // semantics.
        (Shape::Is(Type::Jsonb), Type::Json) => Some(Type::Json),
        (Shape::Is(ty @ Type::Int), Type::BigInt) | (Shape::Is(ty @ Type::Json), Type::Jsonb) => {
            is_lenient.then(|| ty.clone())
        }
        (Shape::Is(ty), own) => own.is_implicitly(ty).then(|| ty.clone()),
        (Shape::Any | Shape::NonArray, Type::Unknown) => Some(Type::Text),
        (Shape::Any, own) => Some(own.clone()),
        (Shape::NonArray, own) => own.element().is_none().then(|| own.clone()),
        (Shape::AnyDimensions, own) => own.element().map(|_| own.clone()),
        (Shape::Element, _) => Some(element.clone()),
        (Shape::Array, _) => Some(element.clone().array()),
    };
    let targets: Vec<_> = shapes().map(target).collect::<Option<_>>()?;
    Some(Resolved { function, places: places.iter().copied().zip(targets).collect(), element })
}

impl Resolved {
    fn shape(&self, argument: usize) -> &Shape {
        &self.function.param(self.places[argument].0).shape
    }

    fn declared(&self, argument: usize) -> Option<&Type> {
        if let Shape::Is(ty) = self.shape(argument) { Some(ty) } else { None }
    }

    /// Returns the call's result type. For a set-returning function, that is an array of its rows.
    pub fn result(&self, args: &[Type], constants: &[Option<i64>]) -> Type {
        let refined = self.function.refine.and_then(|refine| refine(args, constants));
        let ty = refined.unwrap_or_else(|| match &self.function.returns {
            Shape::Is(ty) => ty.clone(),
            Shape::Element => self.element.clone(),
            Shape::Array => self.element.clone().array(),
            _ => args[0].clone(),
        });
        if matches!(self.function.kind, Kind::Set(_)) { ty.array() } else { ty }
    }
}

fn keep_best(candidates: &mut Vec<Resolved>, score: impl Fn(&Resolved) -> usize) {
    let best = candidates.iter().map(&score).max();
    candidates.retain(|candidate| Some(score(candidate)) == best);
}

/// Chooses the best overload for the arguments. Returns `None` if no overload accepts them.
pub(crate) fn resolve(
    functions: &[&'static Function],
    args: &[Argument],
) -> Result<Option<Resolved>> {
    let fitting = |is_lenient| -> Vec<_> {
        functions.iter().filter_map(|function| fit(function, args, is_lenient)).collect()
    };
    let mut candidates =
        Some(fitting(false)).filter(|all| !all.is_empty()).unwrap_or_else(|| fitting(true));
    if candidates.len() < 2 {
        return Ok(candidates.pop());
    }
    let types: Vec<_> = args.iter().map(|arg| arg.ty.unbounded()).collect();
    let (unknown, known): (Vec<_>, Vec<_>) =
        (0..args.len()).partition(|&it| types[it] == Type::Unknown);
    let is_operator = !functions[0].name.starts_with(char::is_alphabetic);
    let one_type = known.first().map(|&first| &types[first]);
    let one_type = one_type.filter(|ty| known.iter().all(|&other| types[other] == **ty));

    // For an operator, first assume that an untyped literal has the other operand's type.
    if let Some(ty) = one_type.filter(|_| is_operator) {
        let is_own =
            |declared: &Type| declared == ty || *ty == Type::Json && *declared == Type::Jsonb;
        let is_exact =
            |it: &&Resolved| (0..args.len()).all(|arg| it.declared(arg).is_some_and(is_own));
        if let Some(exact) = candidates.iter().find(is_exact) {
            return Ok(Some(exact.clone()));
        }
    }
    let count = |test: &dyn Fn(&Type, &Type) -> bool, it: &Resolved| {
        known
            .iter()
            .filter(|&&arg| it.declared(arg).is_some_and(|ty| test(ty, &types[arg])))
            .count()
    };
    keep_best(&mut candidates, |it| count(&|ty, own| ty == own, it));
    keep_best(&mut candidates, |it| count(&|ty, own| ty.is_json() && own.is_json(), it));
    keep_best(&mut candidates, |it| {
        count(&|ty, own| ty == own || ty.is_preferred() && ty.category() == own.category(), it)
    });

    // An untyped literal is text if any candidate accepts text. Otherwise the candidates must agree
    // on its type category.
    let mut narrowed = candidates.clone();
    for &arg in &unknown {
        let category = |it: &Resolved| it.declared(arg).map(Type::category);
        if candidates.iter().any(|it| category(it) == Some(Category::String)) {
            narrowed.retain(|it| category(it) == Some(Category::String));
        } else if candidates.iter().any(|it| category(it) != category(&candidates[0])) {
            narrowed.clear();
        }
        keep_best(&mut narrowed, |it| it.declared(arg).is_some_and(Type::is_preferred).into());
    }
    if !narrowed.is_empty() {
        candidates = narrowed;
    }
    if let Some(ty) = one_type.filter(|_| candidates.len() > 1) {
        let assumed: Vec<_> = args.iter().map(|arg| Argument { name: arg.name, ty }).collect();
        keep_best(&mut candidates, |it| fit(it.function, &assumed, false).is_some().into());
    }
    match candidates.len() {
        1 => Ok(candidates.pop()),
        _ => Err(ambiguous(functions[0].name, &types)),
    }
}

fn ambiguous(name: &str, types: &[Type]) -> Error {
    let types: Vec<_> = types.iter().map(Type::to_string).collect();
    let call = format!("{name}({})", types.join(", "));
    SqlState::AmbiguousFunction.error(format!("{call} is not unique; cast its arguments"))
}
