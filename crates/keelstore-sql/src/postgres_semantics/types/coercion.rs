//! Which casts exist, which of them are implicit, and the common type of several values.

use keelstore_core::{Result, SqlState};

use super::Type;

/// The context in which a cast is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Coercion {
    Implicit,
    /// The cast is also applied automatically where one type is required, such as for a stored
    /// value or a row count.
    Assignment,
    Explicit,
}

/// A type category. Two types have a common type only within one category.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Category {
    Unknown,
    Boolean,
    Number,
    String,
    Time,
    Span,
    Array,
    Other,
}

impl Type {
    pub fn category(&self) -> Category {
        match self {
            Self::Unknown => Category::Unknown,
            Self::Boolean => Category::Boolean,
            Self::Text | Self::Char => Category::String,
            Self::Date | Self::Time | Self::Timestamp | Self::TimestampTz => Category::Time,
            Self::Interval => Category::Span,
            Self::Array(_) => Category::Array,
            _ if self.number_rank().is_some() || matches!(self, Self::Reg(_)) => Category::Number,
            _ => Category::Other,
        }
    }

    /// Whether this is the preferred type of its category, which wins if nothing else decides.
    pub fn is_preferred(&self) -> bool {
        matches!(
            self,
            Self::Boolean | Self::Double | Self::Text | Self::TimestampTz | Self::Interval
        )
    }

    /// Returns the rank of a numeric type. A number is implicitly cast to any type of a higher
    /// rank.
    fn number_rank(&self) -> Option<u8> {
        Some(match self {
            Self::SmallInt => 0,
            Self::Int => 1,
            Self::BigInt => 2,
            Self::Decimal { .. } | Self::Numeric => 3,
            Self::Real => 4,
            Self::Double => 5,
            _ => return None,
        })
    }

    /// Returns the context in which this type can be cast to `to`, or `None` if there is no such
    /// cast.
    pub fn coercion_to(&self, to: &Self) -> Option<Coercion> {
        use Coercion::{Assignment, Explicit, Implicit};
        use Type as T;
        if let (Some(own), Some(other)) = (self.number_rank(), to.number_rank()) {
            return Some(if own <= other { Implicit } else { Assignment });
        }
        Some(match (self, to) {
            _ if self == to => Implicit,
            (T::Foreign(_), _) | (_, T::Foreign(_)) => return None,
            // A restored table has its enum as it was then.
            (T::Enum(own), T::Enum(other)) if own.leads_to(other) => Implicit,
            (T::Enum(own), T::Enum(other)) if own.name == other.name => Assignment,
            (T::Unknown, _)
            | (T::Text, T::Char)
            | (T::Char, T::Text)
            | (T::Date, T::Timestamp | T::TimestampTz)
            | (T::Timestamp, T::TimestampTz)
            | (T::Time, T::Interval)
            | (T::Json, T::Jsonb)
            | (T::Reg(_), T::Int | T::BigInt)
            | (T::Int | T::BigInt | T::Text, T::Reg(super::Object::Class)) => Implicit,
            (T::SmallInt | T::Int | T::BigInt | T::Reg(_), T::Reg(_))
            | (_, T::Text | T::Char)
            | (T::Timestamp | T::TimestampTz, T::Date | T::Time | T::Timestamp)
            | (T::Interval, T::Time)
            | (T::Jsonb, T::Json) => Assignment,
            (T::Array(own), T::Array(other)) if self.dimensions() == to.dimensions() => {
                own.coercion_to(other)?
            }
            (T::Record(own), T::Record(other)) if own.len() == other.len() => {
                let mut fields = own.iter().zip(other.iter());
                fields.try_fold(Implicit, |most, (a, b)| Some(most.max(a.1.coercion_to(&b.1)?)))?
            }
            (T::Text | T::Char, _)
            | (T::Boolean, T::SmallInt | T::Int | T::BigInt)
            | (T::SmallInt | T::Int | T::BigInt, T::Boolean)
            | (T::Json | T::Jsonb, T::Boolean) => Explicit,
            (T::Json | T::Jsonb, _) if to.number_rank().is_some() => Explicit,
            // As in all other input, a number means milliseconds since 1970.
            (_, T::Timestamp | T::TimestampTz) if self.number_rank().is_some() => Explicit,
            _ => return None,
        })
    }

    pub fn is_implicitly(&self, to: &Self) -> bool {
        self.coercion_to(to) == Some(Coercion::Implicit)
    }

    /// Returns the common type of two values in one column. It preserves the scale of each.
    fn meet(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            _ if self == other => Some(self.clone()),
            (Self::Unknown, known) | (known, Self::Unknown) => Some(known.clone()),
            (Self::Array(own), Self::Array(other)) => own.meet(other).map(Self::array),
            (Self::Record(own), Self::Record(other)) if own.len() == other.len() => {
                let fields = own.iter().zip(other.iter());
                let fields = fields.map(|(a, b)| Some((a.0.clone(), a.1.meet(&b.1)?)));
                fields.collect::<Option<_>>().map(Self::Record)
            }
            _ if self.category() != other.category() => None,
            _ => {
                let takes_other =
                    !self.is_preferred() && self.is_implicitly(other) && !other.is_implicitly(self);
                let (winner, loser) = if takes_other { (other, self) } else { (self, other) };
                Some(match (self.digits(), other.digits()) {
                    _ if !loser.is_implicitly(winner) => return None,
                    _ if !winner.is_numeric() => winner.clone(),
                    (Some(a), Some(b)) if a.1 == b.1 => {
                        Self::decimal(a.0.max(b.0).into(), a.1.into())
                    }
                    _ => Self::Numeric,
                })
            }
        }
    }
}

/// Returns the common type for a CASE, a UNION or a similar construct. It is `Unknown` if all of
/// `types` are. `what` names the construct in the error message.
pub(crate) fn common_type<'a>(
    types: impl IntoIterator<Item = &'a Type>,
    what: &str,
) -> Result<Type> {
    types.into_iter().try_fold(Type::Unknown, |common, next| {
        common.meet(next).ok_or_else(|| {
            let cause = format!("{what} types {common} and {next} cannot be matched");
            SqlState::DatatypeMismatch.error(cause)
        })
    })
}
