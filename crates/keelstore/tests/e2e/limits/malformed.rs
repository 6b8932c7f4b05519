//! Arrow and Parquet that no writer would make.

use super::under_caps;
use crate::input::{TABLE, bodies};
use crate::support::server::{ARROW, PARQUET};

#[test]
fn garbled_arrow_and_parquet_are_the_senders_error() {
    under_caps(|server| {
        server.sql(&TABLE.replace("TABLE t", "TABLE m"));
        let mut random = fastrand::Rng::with_seed(1);
        for (content_type, sound) in bodies(2.0) {
            // Parquet gets fewer tries, because each file starts a process.
            let tries = match content_type {
                ARROW => 1500,
                PARQUET => 250,
                _ => continue,
            };
            let mut refused = 0;
            for _ in 0..tries {
                let (mut body, at) = (sound.clone(), random.usize(..sound.len() - 4));
                match random.u8(..4) {
                    0 => body.truncate(at),
                    1 => body[at] ^= 1 << random.u8(..8),
                    2 => body[at..at + 4].copy_from_slice(&i32::MAX.to_le_bytes()),
                    _ => random.fill(&mut body[at..at + 4]),
                }
                let answer = server.write("m", content_type, body);
                assert!([200, 400, 413].contains(&answer.status), "{}", answer.text());
                refused += usize::from(answer.status != 200);
            }
            assert!(refused > tries / 4, "{content_type}: {refused}");
        }
        server.expect_sound("m");
    });
}

/// A Parquet file with no rows, whose footer has these bytes for its schema and its row groups.
fn footer_only(schema: &[u8], row_groups: &[u8]) -> Vec<u8> {
    // Thrift's compact protocol: the version, a list, the number of rows, a list, the end.
    let footer = [b"\x15\x02\x19", schema, b"\x16\x00\x19", row_groups, b"\x00"].concat();
    [b"PAR1", &footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

#[test]
fn parquet_that_would_end_its_readers_process_does_not_end_the_server() {
    // A required group with one child, and a required INT64.
    let (group, leaf) = (b"\x35\x00\x18\x01g\x15\x02\x00", b"\x15\x04\x25\x00\x18\x01k\x00");
    let flat = [&b"\x2c"[..], group, leaf].concat();
    let deep = [&b"\xfc\x80\x80\x40"[..], &group.repeat((1 << 20) - 1), leaf].concat();
    under_caps(|server| {
        server.write("t", PARQUET, footer_only(&flat, b"\x0c")).ok();
        let two_billion = b"\xfc\xff\xff\xff\xff\x07";
        server.write("t", PARQUET, footer_only(&flat, two_billion)).fails(400, &["Parquet"]);
        server.write("t", PARQUET, footer_only(&deep, b"\x0c")).fails(400, &["Parquet"]);
    });
}
