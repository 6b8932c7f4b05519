//! A TCP proxy that breaks at a chosen byte of the server's answers, or stalls the large answers,
//! so that an outage happens at a known point. Its address stays the same when the server's
//! changes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

const LARGE_ANSWER_BYTES: usize = 256 << 10;

pub struct FaultProxy {
    faults: Arc<Faults>,
    target: Arc<Mutex<String>>,
    pub address: String,
}

#[derive(Default)]
struct Faults {
    bytes_left: AtomicI64,
    large_answers: Mutex<LargeAnswers>,
}

/// Which large answers get through the proxy.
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

impl Faults {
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

impl FaultProxy {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let proxy = Self { faults: Arc::default(), target: Arc::default(), address };
        proxy.lead_to(target);
        proxy.restore();
        let (target, faults) = (proxy.target.clone(), proxy.faults.clone());
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let Ok(server) = TcpStream::connect(&*target.lock()) else { continue };
                let faults = faults.clone();
                thread::spawn(move || faults.connect(&client, &server));
            }
        });
        proxy
    }

    /// Points the proxy at an address or a URL. With an empty string it reaches no server.
    pub fn lead_to(&self, target: &str) {
        target.trim_start_matches("http://").clone_into(&mut self.target.lock());
    }

    pub fn break_after(&self, bytes: i64) {
        self.faults.bytes_left.store(bytes, SeqCst);
    }

    /// Lets only one request get a large answer, however often that request is sent. The other
    /// large answers wait until the proxy is broken or restored.
    pub fn pass_one_large_answer(&self) {
        *self.faults.large_answers.lock() = LargeAnswers::First;
        self.break_after(i64::MAX);
    }

    pub fn restore(&self) {
        *self.faults.large_answers.lock() = LargeAnswers::All;
        self.break_after(i64::MAX);
    }
}

/// Forwards bytes until the first block that `admits` refuses.
fn carry(mut from: &TcpStream, mut to: &TcpStream, admits: impl Fn(&[u8]) -> bool) {
    let mut block = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut block)
        && admits(&block[..len])
        && to.write_all(&block[..len]).is_ok()
    {}
    let _ = to.shutdown(Shutdown::Both);
}
