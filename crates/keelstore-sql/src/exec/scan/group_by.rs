//! Rewrites an aggregate over a scan to group by one integer code instead of its dictionary-encoded
//! text columns. A projection directly above the aggregate decodes the text again, so the rest of
//! the plan is unchanged.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::expressions::{Column, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::projection::ProjectionExec;

use super::exec::{Output, ScanExec};
use super::group_codes::{Digit, GroupCodes};

/// The name of the group code column. No table has a column with this name.
const CODE: &str = "_group";

fn column(name: &str, index: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(name, index))
}

pub(super) fn by_codes(
    aggregate: &AggregateExec,
    config: &ConfigOptions,
) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let is_plain = matches!(aggregate.mode(), AggregateMode::Partial | AggregateMode::Single)
        && aggregate.group_expr().is_single()
        && aggregate.limit_options().is_none();
    // An expression that several calls share is computed by a projection in between.
    let projection = aggregate.input().downcast_ref::<ProjectionExec>();
    let below = projection.map_or(aggregate.input(), ProjectionExec::input);
    let Some(scan) = below.downcast_ref::<ScanExec>().filter(|_| is_plain) else {
        return Ok(None);
    };
    let output_of = |expr: &Arc<dyn PhysicalExpr>| {
        let mut index = expr.downcast_ref::<Column>()?.index();
        if let Some(projection) = projection {
            index = projection.expr()[index].expr.downcast_ref::<Column>()?.index();
        }
        Some(&scan.outputs()[index])
    };
    let (mut codes, mut digits, mut groups) = (GroupCodes::default(), Vec::new(), Vec::new());
    for group in aggregate.group_expr().expr() {
        let digit = match output_of(&group.0) {
            Some(&Output::Column(column)) => codes.add(column, scan.parts()),
            _ => None,
        };
        groups.extend(digit.is_none().then(|| group.clone()));
        digits.push(digit);
    }
    if groups.len() == digits.len() {
        return Ok(None);
    }

    let (read, code_at) = (read_by(aggregate, &groups), groups.len());
    let input: Arc<dyn ExecutionPlan> = match projection {
        None => Arc::new(with_codes(scan, codes, &read)),
        Some(projection) => {
            let mut exprs: Vec<_> =
                projection.expr().iter().map(|it| (it.expr.clone(), it.alias.clone())).collect();
            for index in (0..exprs.len()).filter(|index| !read.contains(index)) {
                exprs[index].0 = lit(ScalarValue::Null);
            }
            let read = columns_in(exprs.iter().map(|it| it.0.clone()));
            exprs.push((column(CODE, scan.outputs().len()), CODE.to_owned()));
            Arc::new(ProjectionExec::try_new(exprs, Arc::new(with_codes(scan, codes, &read)))?)
        }
    };
    groups.push((column(CODE, aggregate.input().schema().fields().len()), CODE.to_owned()));
    let encoded = AggregateExec::try_new(
        *aggregate.mode(),
        PhysicalGroupBy::new_single(groups),
        aggregate.aggr_expr().to_vec(),
        aggregate.filter_expr().to_vec(),
        input,
        aggregate.input_schema(),
    )?;

    let (schema, config) = (encoded.schema(), Arc::new(config.clone()));
    let (mut kept, mut results) = ((0..).filter(|&index| index != code_at), Vec::new());
    for (index, field) in aggregate.schema().fields().iter().enumerate() {
        let result = match digits.get(index).cloned().flatten() {
            None => column(field.name(), kept.next().expect("it has no end")),
            Some(digit) => {
                let signature = Signature::any(1, Volatility::Immutable);
                let decode = Arc::new(Decode { digit, result: field.clone(), signature }.into());
                let code = vec![column(CODE, code_at)];
                Arc::new(ScalarFunctionExpr::try_new(decode, code, &schema, config.clone())?)
            }
        };
        results.push((result, field.name().clone()));
    }
    Ok(Some(Arc::new(ProjectionExec::try_new(results, Arc::new(encoded))?)))
}

fn columns_in(exprs: impl Iterator<Item = Arc<dyn PhysicalExpr>>) -> Vec<usize> {
    exprs.flat_map(|expr| collect_columns(&expr)).map(|column| column.index()).collect()
}

/// The columns that the aggregate reads if it keeps only these groups.
fn read_by(aggregate: &AggregateExec, groups: &[(Arc<dyn PhysicalExpr>, String)]) -> Vec<usize> {
    let arguments = aggregate.aggr_expr().iter().map(|call| call.all_expressions());
    let read = arguments.flat_map(|call| call.args.into_iter().chain(call.order_by_exprs));
    let read = read.chain(aggregate.filter_expr().iter().flatten().cloned());
    columns_in(read.chain(groups.iter().map(|(expr, _)| expr.clone())))
}

/// Returns the scan with the group codes as its last column. Columns that are no longer read become
/// placeholders.
fn with_codes(scan: &ScanExec, codes: GroupCodes, read: &[usize]) -> ScanExec {
    let (mut outputs, mut fields) = (scan.outputs().to_vec(), scan.schema().fields().to_vec());
    for index in (0..outputs.len()).filter(|index| !read.contains(index)) {
        outputs[index] = Output::Unused;
        fields[index] = Field::new(fields[index].name(), DataType::Null, true).into();
    }
    outputs.push(Output::Group(Arc::new(codes)));
    fields.push(Field::new(CODE, DataType::UInt32, false).into());
    scan.with_outputs(outputs, Arc::new(Schema::new(fields)))
}

#[derive(Debug)]
struct Decode {
    digit: Arc<Digit>,
    result: FieldRef,
    signature: Signature,
}

impl PartialEq for Decode {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.digit, &other.digit)
    }
}

impl Eq for Decode {}

impl Hash for Decode {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.digit).hash(state);
    }
}

impl ScalarUDFImpl for Decode {
    fn name(&self) -> &str {
        "text_of"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.result.data_type().clone())
    }

    fn return_field_from_args(&self, _: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(self.result.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let codes = call.args[0].to_array(call.number_rows)?;
        self.digit.decode(codes.as_primitive()).map(ColumnarValue::Array)
    }
}
