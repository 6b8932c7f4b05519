//! The registry of PostgreSQL's functions and operators.
//!
//! A function is declared by a line such as `left(text, int) -> text`, and computes one row at a
//! time. Performance-critical functions also have a kernel, which computes a whole batch. The
//! binder chooses among the overloads of a name with `resolve`. `docs/functions.md` is generated
//! from the declarations.

mod aggregates;
mod arithmetic;
mod arrays;
mod bytes;
pub(crate) mod cast;
pub(crate) mod catalog;
mod decimals;
mod declaration;
mod internal;
pub(crate) mod json;
mod math;
mod resolve;
mod text;
pub(crate) mod time;

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef};
use keelstore_core::{Micros, Result, WriteTime};
use keelstore_formats::Zone;
use parking_lot::Mutex;

pub(crate) use arrays::dimensions_in_text;
pub(crate) use bytes::parse_sketch;
pub(crate) use declaration::{Param, Shape};
pub(crate) use resolve::{Argument, resolve};

use super::types::{Builder, Datum, Reader, Type};
use catalog::ServerInfo;

pub(crate) type Compute = for<'a> fn(&Call, &'a [Datum<'a>]) -> Result<Datum<'a>>;
/// Computes a whole batch. It returns `None` to fall back to [`Compute`], which also reports all
/// errors.
type Kernel = fn(&Call, &[Operand]) -> Option<ArrayRef>;
/// Derives a more precise result type than the declared one, from the argument types and the values
/// of the arguments that are constant integers.
type Refine = fn(&[Type], &[Option<i64>]) -> Option<Type>;

#[derive(Clone)]
pub(crate) struct Function {
    /// The function's index in the registry, which identifies it to other nodes.
    pub id: usize,
    pub name: &'static str,
    pub params: Vec<Param>,
    /// Whether the last parameter can be repeated.
    pub is_variadic: bool,
    pub returns: Shape,
    pub kind: Kind,
    /// Whether a NULL argument makes the result NULL, without the function being called.
    pub is_strict: bool,
    pub is_volatile: bool,
    /// Whether the function never fails, so that it may be evaluated for rows that do not need it.
    pub is_total: bool,
    /// Whether PostgreSQL lacks this overload. It is then chosen only if no other overload fits.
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
    /// A set-returning function. It computes an array, and each element becomes a row. The string
    /// is the name of the single output column, if one is declared.
    Set(Option<&'static str>),
    /// An aggregate that receives each argument as an array of the group's values.
    Gather,
    /// An ordered-set aggregate. Its last argument is the WITHIN GROUP expression, passed as an
    /// array.
    OrderedSet,
    /// An aggregate that keeps a small state. When it is called as a scalar function it takes
    /// arrays, like `Gather`.
    Fold(Fold),
}

/// Defines the state of an aggregate. Rows with a NULL argument are skipped. The function's
/// `Compute` receives the final state, which is empty if there were no rows.
#[derive(Clone)]
pub(crate) struct Fold {
    pub state: fn(&Call) -> Vec<Type>,
    /// Builds the state for a single row.
    pub start: fn(&[Datum]) -> Vec<Datum<'static>>,
    pub merge: fn(&Call, &mut [Datum<'static>], Vec<Datum<'static>>) -> Result<()>,
}

/// What a call depends on besides its arguments.
#[derive(Clone, Default)]
pub(crate) struct Context {
    pub zone: Zone,
    /// The time at which the statement began. In a source's transform, it is the time at which the
    /// batch of records was read.
    pub now: i64,
    pub catalog: Option<Arc<dyn ServerInfo>>,
}

impl Context {
    /// The value of `DEFAULT now()` at this instant, in the statement's time zone.
    pub fn write_time(&self, instant: Micros) -> WriteTime {
        WriteTime { instant, utc_offset_seconds: self.zone.offset_at(instant.0) }
    }

    pub fn catalog(&self) -> &dyn ServerInfo {
        self.catalog.as_deref().expect("the binder refuses what needs one where there is none")
    }
}

/// A function with the types that it is called with.
pub(crate) struct Call {
    pub function: &'static Function,
    pub args: Vec<Type>,
    pub result: Type,
    pub context: Context,
    /// A cache of the most recently compiled pattern, with its text.
    compiled: Mutex<Option<(String, Arc<dyn Any + Send + Sync>)>>,
}

/// An argument for a batch of rows.
pub(crate) struct Operand {
    pub array: ArrayRef,
    /// Whether the array has a single value that applies to all rows.
    pub is_constant: bool,
}

impl arrow::array::Datum for Operand {
    fn get(&self) -> (&dyn Array, bool) {
        (&self.array, self.is_constant)
    }
}

impl Operand {
    /// Returns the operand's value if it is constant and not NULL.
    fn constant(&self) -> Option<Datum<'_>> {
        let reader = self.is_constant.then(|| Reader::new(&self.array).ok())??;
        Some(reader.get(0)).filter(|value| !value.is_null())
    }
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

    /// Whether the result can depend on the context's time zone.
    pub fn reads_zone(&self) -> bool {
        let name = self.function.name;
        let names_its_zone = name == "timezone" || name == "date_trunc" && self.args.len() == 3;
        !names_its_zone
            && self
                .args
                .iter()
                .chain([&self.result])
                .any(|ty| ty.has_leaf(&|leaf| *leaf == Type::TimestampTz))
    }

    /// Compiles an argument's text with `make`, and reuses the result while consecutive rows have
    /// the same text.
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

    /// Adds one row to an aggregate's state. The state is empty until the first row is added.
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
            if row % 256 == 255
                || args.iter().any(|it| matches!(it, Datum::Text(text) if text.len() > 1024))
            {
                crate::common::stop::check()?;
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
    /// Each section of the function reference, with its declarations and their summaries.
    pub sections: Vec<(&'static str, Vec<(&'static str, &'static str)>)>,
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
        catalog::register,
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

    /// Registers the functions that `line` declares; see `declaration` for the syntax. A line with
    /// an empty `summary` is omitted from the function reference.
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

    /// Marks the overloads whose first parameter has type `ty` as extensions to PostgreSQL.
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
