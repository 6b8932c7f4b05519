//! Reads a listening address from the command line.

use std::net::{SocketAddr, ToSocketAddrs};

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|addresses| addresses.min());
    found.ok_or_else(|| "write it like 127.0.0.1:7480".to_owned())
}
