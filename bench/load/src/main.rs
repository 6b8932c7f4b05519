//! The benchmark clients for which Python is too slow. Each prints the seconds that it took.

mod kafka;
mod rows;

use std::net::SocketAddr;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Create a topic of four partitions
    Create { brokers: String, topic: String },
    /// Send each line of standard input to a topic
    Produce {
        brokers: String,
        topic: String,
        /// Lines a second. With it, a probe that holds the time goes along every 20 ms.
        #[arg(long)]
        rate: Option<f64>,
        /// Read an Arrow stream instead, and send its rows as Avro
        #[arg(long)]
        avro: bool,
    },
    /// Read records from the start of a topic, and do nothing with them
    Read { brokers: String, topic: String, records: u64 },
    /// Send a topic's records to another, from memory, with the settings that a sink uses
    Resend { brokers: String, from: String, to: String, records: u64 },
    /// Write single rows to `orders`, from connections that each wait for every answer
    Rows { address: SocketAddr, connections: u64, writes_each: u64, keys: u64 },
}

fn main() -> anyhow::Result<()> {
    let took = match Command::parse() {
        Command::Create { brokers, topic } => kafka::create(&brokers, &topic),
        Command::Produce { brokers, topic, rate, avro } => {
            kafka::produce(&brokers, &topic, rate, avro)
        }
        Command::Read { brokers, topic, records } => kafka::read(&brokers, &topic, records),
        Command::Resend { brokers, from, to, records } => {
            kafka::resend(&brokers, (&from, &to), records)
        }
        Command::Rows { address, connections, writes_each, keys } => {
            rows::write(address, connections, writes_each, keys)
        }
    }?;
    println!("{}", took.as_secs_f64());
    Ok(())
}
