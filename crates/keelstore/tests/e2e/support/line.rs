//! A way to a server that breaks at a chosen byte of its answers, or holds the large ones, so that
//! an outage falls at a known place. It keeps its address when the server gets another.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

const LARGE_ANSWER_BYTES: usize = 256 << 10;

pub struct Line {
    gate: Arc<Gate>,
    target: Arc<Mutex<String>>,
    pub address: String,
}

#[derive(Default)]
struct Gate {
    bytes_left: AtomicI64,
    large_answers: Mutex<LargeAnswers>,
}

/// Which of them get through.
#[derive(Default)]
enum LargeAnswers {
    #[default]
    All,
    First,
    To(Vec<u8>),
}

/// A connection's latest request, and how many bytes of its answer have come.
#[derive(Default)]
struct Exchange {
    request: Vec<u8>,
    answered: usize,
}

impl Gate {
    fn holds(&self, exchange: &Exchange) -> bool {
        if exchange.answered < LARGE_ANSWER_BYTES || self.bytes_left.load(SeqCst) <= 0 {
            return false;
        }
        match &mut *self.large_answers.lock() {
            LargeAnswers::All => false,
            LargeAnswers::To(request) => *request != exchange.request,
            first @ LargeAnswers::First => {
                *first = LargeAnswers::To(exchange.request.clone());
                false
            }
        }
    }

    fn connect(&self, client: &TcpStream, server: &TcpStream) {
        let exchange = Mutex::new(Exchange::default());
        thread::scope(|scope| {
            scope.spawn(|| {
                carry(client, server, |block| {
                    let mut exchange = exchange.lock();
                    if exchange.answered > 0 {
                        *exchange = Exchange::default();
                    }
                    exchange.request.extend_from_slice(block);
                    true
                })
            });
            carry(server, client, |block| {
                exchange.lock().answered += block.len();
                while self.holds(&exchange.lock()) {
                    thread::sleep(Duration::from_millis(10));
                }
                let len = block.len() as i64;
                self.bytes_left.fetch_sub(len, SeqCst) >= len
            });
        });
    }
}

impl Line {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let line = Self { gate: Arc::default(), target: Arc::default(), address };
        line.lead_to(target);
        line.mend();
        let (target, gate) = (line.target.clone(), line.gate.clone());
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let Ok(server) = TcpStream::connect(&*target.lock()) else { continue };
                let gate = gate.clone();
                thread::spawn(move || gate.connect(&client, &server));
            }
        });
        line
    }

    /// An address or a URL; or nothing, for nowhere.
    pub fn lead_to(&self, target: &str) {
        target.trim_start_matches("http://").clone_into(&mut self.target.lock());
    }

    pub fn break_after(&self, bytes: i64) {
        self.gate.bytes_left.store(bytes, SeqCst);
    }

    /// Until it is broken or mended, only one request gets a large answer, however often it is
    /// sent. The others wait.
    pub fn pass_one_large_answer(&self) {
        *self.gate.large_answers.lock() = LargeAnswers::First;
        self.break_after(i64::MAX);
    }

    pub fn mend(&self) {
        *self.gate.large_answers.lock() = LargeAnswers::All;
        self.break_after(i64::MAX);
    }
}

/// Ends at the first block that is not admitted.
fn carry(mut from: &TcpStream, mut to: &TcpStream, admits: impl Fn(&[u8]) -> bool) {
    let mut block = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut block)
        && admits(&block[..len])
        && to.write_all(&block[..len]).is_ok()
    {}
    let _ = to.shutdown(Shutdown::Both);
}
