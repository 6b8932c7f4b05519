//! Stands before the S3 server, and gives the answers that only Amazon's would give.

use std::io::{BufRead, BufReader, Write, copy};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use super::s3::Store;

/// Returns its address. `answer` gets each request's first line, and returns a status and a body for
/// those that must not reach the store.
pub fn start(answer: impl Fn(&str) -> Option<(u16, String)> + Send + Sync + 'static) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let address = listener.local_addr().unwrap().to_string();
    let serve = move |mut client: TcpStream| -> std::io::Result<u64> {
        let (mut request, mut line) = (BufReader::new(client.try_clone()?), String::new());
        request.read_line(&mut line)?;
        if let Some((status, body)) = answer(&line) {
            let len = body.len();
            write!(
                client,
                "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n{body}"
            )?;
            return copy(&mut request, &mut std::io::sink());
        }
        // Each connection carries one request, so that `answer` sees them all.
        let mut store = TcpStream::connect(&Store::shared().address)?;
        write!(store, "{line}Connection: close\r\n")?;
        let mut to_store = store.try_clone()?;
        thread::spawn(move || copy(&mut request, &mut to_store));
        copy(&mut store, &mut client).and_then(|len| client.shutdown(Shutdown::Write).map(|()| len))
    };
    thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    address
}
