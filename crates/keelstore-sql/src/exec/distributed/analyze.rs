//! EXPLAIN ANALYZE for a distributed plan. The implementation in `datafusion-distributed` waits for
//! every task's metrics. It would wait forever if a LIMIT or an empty join ended the query before
//! some task started.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_distributed::{DistributedMetricsFormat, display_plan_ascii, explain_analyze};
use futures::{TryStreamExt, stream};
use tokio::time::timeout;

const METRICS_WAIT_MAX: Duration = Duration::from_secs(2);

/// Drains `rows`, the output of `staged`, and then returns the plan with its metrics.
pub(super) fn report(
    asked: &AnalyzeExec,
    staged: Arc<dyn ExecutionPlan>,
    mut rows: SendableRecordBatchStream,
) -> SendableRecordBatchStream {
    let format = match asked.verbose() {
        true => DistributedMetricsFormat::PerTask,
        false => DistributedMetricsFormat::Aggregated,
    };
    let schema = asked.schema();
    let report = async move {
        while rows.try_next().await?.is_some() {}
        let row = match timeout(METRICS_WAIT_MAX, explain_analyze(staged.clone(), format)).await {
            Ok(plan) => ["Plan with Metrics".to_owned(), plan?],
            Err(_) => {
                ["Plan (a task gave no metrics)".to_owned(), display_plan_ascii(&*staged, false)]
            }
        };
        let columns = row.map(|text| Arc::new(StringArray::from(vec![text])) as ArrayRef);
        Result::Ok(RecordBatch::try_new(schema, columns.into())?)
    };
    Box::pin(RecordBatchStreamAdapter::new(asked.schema(), stream::once(report)))
}
