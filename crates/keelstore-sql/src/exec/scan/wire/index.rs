//! The wire format of what a scan asks its indexes.

use keelstore_core::{IndexCondition, IndexOrder, KeyRange};
use prost::Message;

use crate::exec::scan::index_plan::IndexPlan;

#[derive(Message)]
struct Condition {
    /// Set for ranges. Otherwise the condition joins `inner`.
    #[prost(uint32, optional, tag = "1")]
    index: Option<u32>,
    /// The low and the high bound of each range, in turn.
    #[prost(bytes = "vec", repeated, tag = "2")]
    bounds: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "3")]
    inner: Vec<Condition>,
    #[prost(bool, tag = "4")]
    is_union: bool,
}

#[derive(Message)]
pub(super) struct IndexMessage {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(message, optional, tag = "2")]
    condition: Option<Condition>,
    /// The index and the ranges of an order. The next three fields belong to it.
    #[prost(message, optional, tag = "3")]
    order: Option<Condition>,
    #[prost(bool, tag = "4")]
    is_descending: bool,
    #[prost(uint32, tag = "5")]
    parts: u32,
    #[prost(uint64, tag = "6")]
    count: u64,
    #[prost(bool, tag = "7")]
    prefers_order: bool,
    #[prost(bool, tag = "8")]
    saves_calls: bool,
}

impl Condition {
    fn of_ranges(index: usize, ranges: &[KeyRange]) -> Self {
        let bounds = ranges.iter().flat_map(|it| [it.low.clone(), it.high.clone()]).collect();
        Self { index: Some(index as u32), bounds, ..Self::default() }
    }

    fn of(condition: &IndexCondition) -> Self {
        match condition {
            IndexCondition::Ranges { index, ranges } => Self::of_ranges(*index, ranges),
            IndexCondition::All(inner) | IndexCondition::Any(inner) => Self {
                inner: inner.iter().map(Self::of).collect(),
                is_union: matches!(condition, IndexCondition::Any(_)),
                ..Self::default()
            },
        }
    }

    fn ranges(&self) -> Vec<KeyRange> {
        let range = |[low, high]: &[Vec<u8>; 2]| KeyRange { low: low.clone(), high: high.clone() };
        self.bounds.as_chunks().0.iter().map(range).collect()
    }

    fn read(&self) -> IndexCondition {
        let inner = self.inner.iter().map(Self::read).collect();
        match self.index {
            Some(index) => IndexCondition::Ranges { index: index as usize, ranges: self.ranges() },
            None if self.is_union => IndexCondition::Any(inner),
            None => IndexCondition::All(inner),
        }
    }
}

impl IndexMessage {
    pub fn of((plan, text): &(IndexPlan, String)) -> Self {
        let mut message = Self {
            text: text.clone(),
            condition: plan.condition.as_ref().map(Condition::of),
            prefers_order: plan.prefers_order,
            saves_calls: plan.saves_calls,
            ..Self::default()
        };
        if let Some((order, count)) = &plan.first {
            message.order = Some(Condition::of_ranges(order.index, &order.ranges));
            (message.is_descending, message.parts, message.count) =
                (order.is_descending, order.parts as u32, *count as u64);
        }
        message
    }

    pub fn into_plan(self) -> (IndexPlan, String) {
        let Self {
            text,
            condition,
            order,
            is_descending,
            parts,
            count,
            prefers_order,
            saves_calls,
        } = self;
        let first = order.and_then(|order| {
            let (index, parts) = (order.index? as usize, parts as usize);
            Some((
                IndexOrder { index, ranges: order.ranges(), is_descending, parts },
                count as usize,
            ))
        });
        (
            IndexPlan {
                condition: condition.map(|it| it.read()),
                first,
                prefers_order,
                saves_calls,
            },
            text,
        )
    }
}
