//! COPY … TO: writes a query's result to one file.

use arrow::array::RecordBatch;
use datafusion::sql::sqlparser::ast;
use futures::TryStreamExt;
use keelstore_core::{Error, Result};
use keelstore_engine::Engine;
use keelstore_formats::{Encoder, OutputFormat, ParquetEncoder, choose};

use crate::common::presentation::Presentation;
use crate::common::rows::Rows;
use crate::planner::query::Planner;

/// The output formats by name. `None` stands for Parquet.
const FORMATS: [(&str, Option<OutputFormat>); 5] = [
    ("parquet", None),
    ("csv", Some(OutputFormat::Csv)),
    ("json", Some(OutputFormat::Ndjson)),
    ("ndjson", Some(OutputFormat::Ndjson)),
    ("jsonl", Some(OutputFormat::Ndjson)),
];

/// Writes the query's result to `url`, and returns the number of rows written.
pub(crate) async fn run(
    engine: &Engine,
    planner: &Planner,
    query: ast::Statement,
    url: &str,
    format: Option<String>,
) -> Result<u64> {
    if url.ends_with(".gz") || url.ends_with(".zst") {
        return Err(Error::invalid(
            "COPY does not compress CSV or JSON; Parquet is compressed inside",
        ));
    }
    let format = match format {
        Some(format) => choose("FORMAT", &format, &FORMATS)?,
        None => choose("", url.rsplit('.').next().unwrap_or_default(), &FORMATS).map_err(|_| {
            Error::invalid("the file's name does not tell its format; add (FORMAT parquet)")
        })?,
    };
    let location = engine.world().locations.open(url)?;
    let Rows { schema, mut batches } = planner
        .run(&query, if format.is_some() { Presentation::Text } else { Presentation::Parquet })
        .await?;
    let (mut file, mut rows) = (location.create().await?, 0);
    let last = if let Some(format) = format {
        let mut encoder = Encoder::new(format, schema)?;
        while let Some(mut batch) = batches.try_next().await? {
            rows += batch.num_rows();
            while batch.num_rows() > 0 {
                batch = encoder.write_some(&batch)?;
                file.write(encoder.take()).await?;
            }
        }
        encoder.finish()?
    } else {
        let mut encoder = ParquetEncoder::new(schema.clone())?;
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows();
            file.write(
                encoder.write(&RecordBatch::try_new(schema.clone(), batch.columns().to_vec())?)?,
            )
            .await?;
        }
        encoder.finish()?
    };
    file.write(last).await?;
    file.finish().await?;
    Ok(rows as u64)
}
