//! Fills a Kafka topic, and reads and writes it with the same library and settings as a source and a sink.

use std::io::{BufRead, Read};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow_avro::schema::FingerprintStrategy;
use arrow_avro::writer::WriterBuilder;
use arrow_avro::writer::format::AvroSoeFormat;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

#[path = "../../../crates/keelstore/src/connectors/kafka/settings.rs"]
mod settings;

const PARTITIONS: i32 = 4;
const WAIT: Duration = Duration::from_secs(60);
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

fn config(brokers: &str) -> ClientConfig {
    ClientConfig::new().set("bootstrap.servers", brokers).set("log_level", "0").clone()
}

pub fn create(brokers: &str, topic: &str) -> Result<Duration> {
    let (started, admin) = (Instant::now(), config(brokers).create::<AdminClient<_>>()?);
    let topic = NewTopic::new(topic, PARTITIONS, TopicReplication::Fixed(1));
    let options = AdminOptions::new().request_timeout(Some(WAIT)).operation_timeout(Some(WAIT));
    for created in futures::executor::block_on(admin.create_topics([&topic], &options))? {
        created.map_err(|(_, code)| code)?;
    }
    Ok(started.elapsed())
}

/// Encodes the rows of an Arrow stream as Avro records with the schema id 1.
fn avro_records(input: impl Read) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
    let batches = StreamReader::try_new(input, None)?;
    let builder = WriterBuilder::new(batches.schema().as_ref().clone());
    let builder = builder.with_fingerprint_strategy(FingerprintStrategy::Id(1));
    let mut encoder = builder.build_encoder::<AvroSoeFormat>()?;
    let encode = move |batch: Result<RecordBatch, _>| -> Result<Vec<_>> {
        encoder.encode(&batch?)?;
        Ok(encoder.flush().iter().map(|record| Ok(record.to_vec())).collect())
    };
    Ok(batches.map(encode).flat_map(|records| records.unwrap_or_else(|error| vec![Err(error)])))
}

/// Sends standard input to a topic. With a `rate`, it also sends latency probes: probe `n` is a row
/// with the key `-n` and the time in microseconds in `paid`. The last probe has `quantity` 1.
pub fn produce(brokers: &str, topic: &str, rate: Option<f64>, avro: bool) -> Result<Duration> {
    let producer: BaseProducer = config(brokers).set("enable.idempotence", "true").create()?;
    producer.client().fetch_metadata(Some(topic), WAIT)?;
    let send = |nth: usize, payload: &[u8]| loop {
        let record = BaseRecord::<(), _>::to(topic).partition(nth as i32 % PARTITIONS);
        match producer.send(record.payload(payload)) {
            Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), _)) => {
                producer.poll(Duration::from_millis(1));
            }
            sent => return sent.map_err(|(error, _)| error),
        }
    };
    let probe = |nth: u32, is_last: u8| -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
        let row = format!(r#"{{"id":-{nth},"ts":0,"paid":{now},"quantity":{is_last}}}"#);
        Ok(send(nth as usize, row.as_bytes())?)
    };
    let (started, mut probes) = (Instant::now(), 0);
    let input = std::io::stdin().lock();
    let records: Box<dyn Iterator<Item = _>> = match avro {
        true => Box::new(avro_records(input)?),
        false => Box::new(input.split(b'\n').map(|line| Ok(line?))),
    };
    for (nth, record) in records.enumerate() {
        send(nth, &record?)?;
        if nth % 100 > 0 {
            continue;
        }
        producer.poll(Duration::ZERO);
        let Some(rate) = rate else { continue };
        std::thread::sleep(
            Duration::from_secs_f64(nth as f64 / rate).saturating_sub(started.elapsed()),
        );
        if started.elapsed() >= PROBE_INTERVAL * probes {
            probes += 1;
            probe(probes, 0)?;
        }
    }
    if rate.is_some() {
        probe(probes + 1, 1)?;
    }
    producer.flush(WAIT)?;
    Ok(started.elapsed())
}

fn consume(
    brokers: &str,
    topic: &str,
    records: u64,
    mut each: impl FnMut(BorrowedMessage),
) -> Result<()> {
    let consumer: BaseConsumer = settings::consumer(brokers).create()?;
    let mut partitions = TopicPartitionList::new();
    for partition in 0..PARTITIONS {
        partitions.add_partition_offset(topic, partition, Offset::Offset(0))?;
    }
    consumer.assign(&partitions)?;
    for _ in 0..records {
        // Poll without a timeout first: a poll that may wait reads the clock, which takes longer
        // than fetching a record that is already there.
        let record = consumer.poll(Duration::ZERO).or_else(|| consumer.poll(WAIT));
        each(record.context("the topic has too few records")??);
    }
    Ok(())
}

pub fn read(brokers: &str, topic: &str, records: u64) -> Result<Duration> {
    let started = Instant::now();
    consume(brokers, topic, records, |record| _ = std::hint::black_box(record.payload()))?;
    Ok(started.elapsed())
}

/// The time is that of one transaction with all the records.
pub fn resend(brokers: &str, (from, to): (&str, &str), records: u64) -> Result<Duration> {
    let mut all = Vec::new();
    consume(brokers, from, records, |it| {
        all.push([it.key(), it.payload()].map(|part| part.unwrap_or_default().to_vec()))
    })?;
    let producer: BaseProducer = settings::producer(brokers, to).create()?;
    producer.init_transactions(WAIT)?;
    producer.client().fetch_metadata(Some(to), WAIT)?;
    let started = Instant::now();
    producer.begin_transaction()?;
    for [key, value] in &all {
        while let Err((error, _)) = producer.send(BaseRecord::to(to).key(key).payload(value)) {
            ensure!(error == KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), error);
            producer.poll(Duration::from_millis(1));
        }
    }
    while producer.in_flight_count() > 0 {
        producer.poll(Duration::from_millis(1));
    }
    producer.commit_transaction(WAIT)?;
    Ok(started.elapsed())
}
