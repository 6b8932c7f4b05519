//! The registry of PostgreSQL's functions and operators.
//!
//! A function is declared by a line such as `left(text, int) -> text`, and computes one row at a
//! time. Those that queries spend their time in also have a kernel, which does a whole batch. The
//! binder picks among those of one name by `resolve`, and `docs/functions.md` is made from the lines.

mod aggregates;
mod arithmetic;
mod arrays;
mod bytes;
pub(crate) mod cast;
mod declaration;
mod internal;
pub(crate) mod json;
mod math;
#[cfg(test)]
mod reference;
mod resolve;
mod text;
pub(crate) mod time;

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef};
use keelstore_core::{Error, Micros, Result, SqlState, WriteTime};
use keelstore_formats::Zone;
use parking_lot::Mutex;

use crate::pg_catalog::{self, Catalog};
use crate::types::{Builder, Datum, Reader, Type};
pub(crate) use arrays::dimensions_in_text;
pub(crate) use bytes::parse_sketch;
pub(crate) use declaration::{Param, Shape};
pub(crate) use resolve::{Argument, resolve};

pub(crate) type Compute = for<'a> fn(&Call, &'a [Datum<'a>]) -> Result<Datum<'a>>;
/// With `None` it leaves the batch to [`Compute`], which also makes the errors.
type Kernel = fn(&Call, &[Operand]) -> Option<ArrayRef>;
/// A closer type for the result than the declared one, from the arguments' types and those of them
/// that are constant integers.
type Refine = fn(&[Type], &[Option<i64>]) -> Option<Type>;

#[derive(Clone)]
pub(crate) struct Function {
    /// Its place in the registry, by which other nodes know it.
    pub id: usize,
    pub name: &'static str,
    pub params: Vec<Param>,
    /// The last parameter can be given any number of times.
    pub is_variadic: bool,
    pub returns: Shape,
    pub kind: Kind,
    /// It gives NULL for a NULL, and is then not computed.
    pub is_strict: bool,
    pub is_volatile: bool,
    /// No argument can make it fail, so it may be computed for rows that do not need it.
    pub is_total: bool,
    /// PostgreSQL lacks it, so it is called only where none of the others fits.
    pub is_extension: bool,
    pub reads_catalog: bool,
    pub reads_clock: bool,
    compute: Compute,
    kernel: Option<Kernel>,
    refine: Option<Refine>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Scalar,
    /// Computes an array, of which each element is a row. It may name the one column.
    Set(Option<&'static str>),
    /// An aggregate that is computed from an array of the group's values for each argument.
    Gather,
    /// An aggregate whose last argument is that of WITHIN GROUP, and comes as an array.
    OrderedSet,
    /// An aggregate that keeps a small state. As a scalar function it takes arrays, like `Gather`.
    Fold(Fold),
}

/// A row with a NULL is left out. The function's `Compute` gets the state, or nothing for no rows.
#[derive(Clone)]
pub(crate) struct Fold {
    pub state: fn(&Call) -> Vec<Type>,
    /// The state of one row.
    pub start: fn(&[Datum]) -> Vec<Datum<'static>>,
    pub merge: fn(&Call, &mut [Datum<'static>], Vec<Datum<'static>>) -> Result<()>,
}

/// What a call depends on besides its arguments.
#[derive(Clone, Default)]
pub(crate) struct Context {
    pub zone: Zone,
    /// When the statement began. In a source's transform, when the batch of records was read.
    pub now: i64,
    pub catalog: Option<Arc<Catalog>>,
}

impl Context {
    pub fn write_time(&self) -> WriteTime {
        WriteTime { instant: Micros(self.now), utc_offset_seconds: self.zone.offset_at(self.now) }
    }

    pub fn catalog(&self) -> &Catalog {
        self.catalog.as_ref().expect("the binder refuses what needs one where there is none")
    }
}

/// A function with the types that it is called with.
pub(crate) struct Call {
    pub function: &'static Function,
    pub args: Vec<Type>,
    pub result: Type,
    pub context: Context,
    /// The last pattern that was compiled.
    compiled: Mutex<Option<(String, Arc<dyn Any + Send + Sync>)>>,
}

/// An argument for a batch of rows.
pub(crate) struct Operand {
    pub array: ArrayRef,
    /// The array has one value, which stands for all rows.
    pub is_constant: bool,
}

impl arrow::array::Datum for Operand {
    fn get(&self) -> (&dyn Array, bool) {
        (&self.array, self.is_constant)
    }
}

impl Operand {
    /// `None` if it varies, or is NULL.
    fn constant(&self) -> Option<Datum<'_>> {
        let reader = self.is_constant.then(|| Reader::new(&self.array).ok())??;
        Some(reader.get(0)).filter(|value| !value.is_null())
    }
}

pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    SqlState::InvalidParameterValue.error(message)
}

impl Call {
    pub fn new(
        function: &'static Function,
        args: Vec<Type>,
        result: Type,
        context: Context,
    ) -> Self {
        Self { function, args, result, context, compiled: Mutex::default() }
    }

    pub fn zone(&self) -> &Zone {
        &self.context.zone
    }

    /// Makes something from an argument's text once for as long as the rows repeat that text.
    fn compiled<T: Any + Send + Sync>(
        &self,
        text: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let known = self.compiled.lock().as_ref().filter(|it| it.0 == text).map(|it| it.1.clone());
        if let Some(known) = known.and_then(|known| known.downcast().ok()) {
            return Ok(known);
        }
        let made = Arc::new(make()?);
        *self.compiled.lock() = Some((text.to_owned(), made.clone()));
        Ok(made)
    }

    pub fn compute<'a>(&self, args: &'a [Datum<'a>]) -> Result<Datum<'a>> {
        match &self.function.kind {
            Kind::Fold(_) => {
                let mut state = Vec::new();
                for row in 0..args[0].given().map_or(0, |values| values.list().len()) {
                    let values: Vec<_> =
                        args.iter().map(|all| all.list()[row].borrowed()).collect();
                    self.fold_row(&mut state, &values)?;
                }
                self.finish(&state)
            }
            _ if self.function.is_strict && args.iter().any(Datum::is_null) => Ok(Datum::Null),
            _ => (self.function.compute)(self, args),
        }
    }

    pub fn fold(&self) -> &Fold {
        let Kind::Fold(fold) = &self.function.kind else { unreachable!("it keeps no state") };
        fold
    }

    /// The state is empty until it has a row.
    pub fn fold_row(&self, state: &mut Vec<Datum<'static>>, row: &[Datum]) -> Result<()> {
        if row.iter().any(Datum::is_null) {
            Ok(())
        } else {
            self.merge(state, (self.fold().start)(row))
        }
    }

    pub fn merge(&self, state: &mut Vec<Datum<'static>>, more: Vec<Datum<'static>>) -> Result<()> {
        if state.is_empty() {
            *state = more;
            return Ok(());
        }
        (self.fold().merge)(self, state, more)
    }

    pub fn finish(&self, state: &[Datum<'static>]) -> Result<Datum<'static>> {
        match state {
            [] if self.function.is_strict => Ok(Datum::Null),
            _ => (self.function.compute)(self, state).map(Datum::into_owned),
        }
    }

    pub fn evaluate(&self, operands: &[Operand], rows: usize) -> Result<ArrayRef> {
        let by_kernel = self.function.kernel.and_then(|kernel| kernel(self, operands));
        if let Some(result) = by_kernel.filter(|result| result.len() == rows) {
            return Ok(result);
        }
        let readers =
            operands.iter().map(|it| Reader::new(&it.array)).collect::<Result<Vec<_>>>()?;
        let (mut builder, mut bytes) = (Builder::new(&self.result)?, 0);
        let mut args = vec![Datum::Null; operands.len()];
        for row in 0..rows {
            for ((arg, reader), operand) in args.iter_mut().zip(&readers).zip(operands) {
                if row == 0 || !operand.is_constant {
                    *arg = reader.get(row);
                }
            }
            builder.push(&self.compute(&args)?, &mut bytes)?;
        }
        builder.finish()
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    functions: Vec<Function>,
    by_name: HashMap<&'static str, Vec<usize>>,
    /// Each section of the reference, with its declarations and their summaries.
    sections: Vec<(&'static str, Vec<(&'static str, &'static str)>)>,
}

pub(crate) static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut registry = Registry::default();
    let modules = [
        arithmetic::register,
        math::register,
        text::register,
        bytes::register,
        time::register,
        json::register,
        arrays::register,
        aggregates::register,
        pg_catalog::register,
        cast::register,
        internal::register,
    ];
    modules.iter().for_each(|register| register(&mut registry));
    registry
});

/// The functions that one declaration has added.
pub(crate) struct Added<'a>(&'a mut [Function]);

impl Registry {
    pub fn named(&self, name: &str) -> impl Iterator<Item = &Function> {
        self.by_name.get(name).into_iter().flatten().map(|&id| &self.functions[id])
    }

    pub fn get(&self, id: usize) -> Option<&Function> {
        self.functions.get(id)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.by_name.keys().copied()
    }

    pub fn section(&mut self, title: &'static str) {
        self.sections.push((title, Vec::new()));
    }

    /// See `declaration` for the line's form. With no summary it is left out of the reference.
    pub fn add(
        &mut self,
        line: &'static str,
        summary: &'static str,
        compute: Compute,
    ) -> Added<'_> {
        let first = self.functions.len();
        for function in declaration::read(line, compute) {
            let id = self.functions.len();
            self.by_name.entry(function.name).or_default().push(id);
            self.functions.push(Function { id, ..function });
        }
        if let Some((_, lines)) = self.sections.last_mut().filter(|_| !summary.is_empty()) {
            lines.push((line, summary));
        }
        Added(&mut self.functions[first..])
    }
}

impl Added<'_> {
    fn each(self, change: impl Fn(&mut Function)) -> Self {
        self.0.iter_mut().for_each(change);
        self
    }

    pub fn takes_nulls(self) -> Self {
        self.each(|function| function.is_strict = false)
    }

    pub fn reads_catalog(self) -> Self {
        self.each(|function| function.reads_catalog = true)
    }

    /// Marks those whose first parameter has this type.
    fn extension_for(self, ty: Type) -> Self {
        self.each(|function| {
            function.is_extension = function.params[0].shape == Shape::Is(ty.clone())
        })
    }

    fn reads_clock(self) -> Self {
        self.each(|function| function.reads_clock = true)
    }

    fn volatile(self) -> Self {
        self.each(|function| function.is_volatile = true)
    }

    fn total(self) -> Self {
        self.each(|function| function.is_total = true)
    }

    fn kernel(self, kernel: Kernel) -> Self {
        self.each(|function| function.kernel = Some(kernel))
    }

    fn refine(self, refine: Refine) -> Self {
        self.each(|function| function.refine = Some(refine))
    }

    fn kind(self, kind: Kind) -> Self {
        self.each(|function| function.kind = kind.clone())
    }
}
