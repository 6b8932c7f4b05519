//! A way to a server that breaks at a chosen byte of its answers, so that an outage falls at a
//! known place. It keeps its address when the server gets another.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;

pub struct Line {
    bytes_left: Arc<AtomicI64>,
    target: Arc<Mutex<String>>,
    pub address: String,
}

impl Line {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let line = Self { bytes_left: Arc::default(), target: Arc::default(), address };
        line.lead_to(target);
        line.mend();
        let (target, bytes_left) = (line.target.clone(), line.bytes_left.clone());
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let Ok(server) = TcpStream::connect(&*target.lock()) else { continue };
                let back = (server.try_clone().unwrap(), client.try_clone().unwrap());
                let bytes_left = bytes_left.clone();
                thread::spawn(move || carry(client, server, &AtomicI64::new(i64::MAX)));
                thread::spawn(move || carry(back.0, back.1, &bytes_left));
            }
        });
        line
    }

    /// An address or a URL; or nothing, for nowhere.
    pub fn lead_to(&self, target: &str) {
        target.trim_start_matches("http://").clone_into(&mut self.target.lock());
    }

    pub fn break_after(&self, bytes: i64) {
        self.bytes_left.store(bytes, SeqCst);
    }

    pub fn mend(&self) {
        self.break_after(i64::MAX);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, bytes_left: &AtomicI64) {
    let mut block = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut block)
        && bytes_left.fetch_sub(len as i64, SeqCst) >= len as i64
        && to.write_all(&block[..len]).is_ok()
    {}
    let _ = to.shutdown(Shutdown::Both);
}
