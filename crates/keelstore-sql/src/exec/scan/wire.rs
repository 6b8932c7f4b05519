//! The wire format in which a node's part of a distributed scan is sent to that node.

mod index;

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{DataFusionError, Result, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf;
use keelstore_core::Position;
use prost::Message;

use super::filter::Filter;
use super::{Access, DistributedScanExec, Scan};
use crate::exec::peers::NodeAddress;
use index::IndexMessage;

#[derive(Message)]
struct Part {
    #[prost(string, tag = "1")]
    table: String,
    #[prost(uint64, tag = "2")]
    position: u64,
    #[prost(fixed64, tag = "3")]
    pin: u64,
    /// The node that runs this part, or `None` if that node has no rows for the scan.
    #[prost(string, optional, tag = "4")]
    node: Option<String>,
    #[prost(uint32, tag = "5")]
    partitions: u32,
    #[prost(message, required, tag = "6")]
    schema: protobuf::Schema,
    #[prost(uint32, repeated, tag = "7")]
    projection: Vec<u32>,
    #[prost(message, optional, tag = "8")]
    predicate: Option<protobuf::PhysicalExprNode>,
    #[prost(uint32, repeated, tag = "9")]
    predicate_columns: Vec<u32>,
    #[prost(bool, tag = "10")]
    takes_tombstones: bool,
    #[prost(bool, tag = "11")]
    is_look_up: bool,
    #[prost(uint64, optional, tag = "12")]
    changes_after: Option<u64>,
    #[prost(message, optional, tag = "13")]
    index: Option<IndexMessage>,
    /// A `RollupRead`, as JSON.
    #[prost(string, optional, tag = "14")]
    rollup: Option<String>,
}

#[derive(Debug)]
pub(crate) struct ScanCodec;

impl PhysicalExtensionCodec for ScanCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(exec) = node.downcast_ref::<DistributedScanExec>().filter(|exec| exec.is_a_part())
        else {
            return not_impl_err!("{} cannot go to another node", node.name());
        };
        let (scan, filter) = (&exec.scan, exec.scan.filter.as_deref());
        let narrow = |columns: &Vec<usize>| columns.iter().map(|&column| column as u32).collect();
        let part = Part {
            table: scan.table.clone(),
            position: scan.position.0,
            pin: exec.pin,
            node: exec.places.first().map(|place| place.node.clone()),
            partitions: exec.partitions() as u32,
            schema: scan.schema.as_ref().try_into()?,
            projection: narrow(&scan.projection),
            predicate: filter.map(|f| serialize_physical_expr(&f.predicate, self)).transpose()?,
            predicate_columns: filter.map(|filter| narrow(&filter.columns)).unwrap_or_default(),
            takes_tombstones: filter.is_some_and(|filter| filter.takes_tombstones),
            is_look_up: scan.access == Access::LookUp,
            changes_after: if let Access::Changes(after) = scan.access {
                Some(after.0)
            } else {
                None
            },
            index: scan.index.as_ref().map(IndexMessage::of),
            rollup: scan
                .rollup
                .as_deref()
                .map(serde_json::to_string)
                .transpose()
                .map_err(|error| DataFusionError::External(error.into()))?,
        };
        out.extend(part.encode_to_vec());
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Arc<dyn ExecutionPlan>],
        task: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let part = Part::decode(bytes).map_err(|error| DataFusionError::External(error.into()))?;
        let schema = Arc::new(Schema::try_from(&part.schema)?);
        let widen = |columns: &[u32]| Vec::from_iter(columns.iter().map(|&column| column as usize));
        let filter = |predicate| -> Result<_> {
            let columns = widen(&part.predicate_columns);
            let predicate = parse_physical_expr(predicate, task, &schema.project(&columns)?, self)?;
            let mut filter = Filter::of(&schema, columns, predicate)?;
            filter.takes_tombstones = part.takes_tombstones;
            Ok(Arc::new(filter))
        };
        let scan = Scan {
            filter: part.predicate.as_ref().map(filter).transpose()?,
            table: part.table,
            position: Position(part.position),
            schema,
            projection: widen(&part.projection),
            index: part.index.map(IndexMessage::into_plan),
            is_blind: false,
            rollup: part
                .rollup
                .as_deref()
                .map(serde_json::from_str)
                .transpose()
                .map_err(|error| DataFusionError::External(error.into()))?
                .map(Arc::new),
            access: match part.changes_after {
                Some(after) => Access::Changes(Position(after)),
                None if part.is_look_up => Access::LookUp,
                None => Access::Rows,
            },
        };
        let places =
            Vec::from_iter(part.node.map(|node| NodeAddress { node, address: String::new() }));
        Ok(Arc::new(DistributedScanExec::part(scan, part.pin, places, part.partitions as usize)?))
    }
}
