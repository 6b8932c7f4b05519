//! The release archive, and what it holds.

use std::process::Command;

use crate::support::programs::{expect_success, stdout};
use crate::support::server::{BINARY, Server, eventually};

#[test]
fn the_archive_runs_the_demo_anywhere_and_completes_commands() {
    let folder = tempfile::tempdir().unwrap();
    let mut release = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/release"));
    expect_success(release.args(["--binary", BINARY, "--out"]).arg(folder.path()));
    let bash = |script: &str| {
        stdout(Command::new("bash").args(["-ec", script]).current_dir(&folder).output().unwrap())
    };
    bash("sha256sum --check *.sha256; tar -xzf *.tar.gz --strip-components 1");
    let offered = bash(
        "source completions/keelstore.bash; COMP_WORDS=(keelstore c) COMP_CWORD=1
         _keelstore keelstore c keelstore; echo ${COMPREPLY[*]}",
    );
    assert_eq!(offered, "completions\n");

    // The launcher discards the binary that it is given, and runs the archive's binary instead.
    let own = folder.path().join("keelstore");
    let launcher = ["sh", "-c", r#"shift; exec "$0" "$@""#, own.to_str().unwrap()];
    let demo = Server::under(&launcher, &["demo"]);
    eventually("the demo introduces itself", || demo.read("out").contains("Ctrl-C").then_some(()));
    assert!(demo.get("/").text().contains("<title>Keelstore"));
    assert_ne!(demo.sql("SELECT count(*) FROM orders")[0][0], 0);
}
