//! Checks the exit status and the output of the programs that tests run.

use std::process::{Command, Output};

/// Python's arguments for running pytest, before the tests' path. They stop it from leaving cache
/// files behind.
pub const PYTEST: [&str; 8] = [
    "-B",
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "-Werror::pytest.PytestUnhandledThreadExceptionWarning",
    "-p",
    "no:cacheprovider",
];

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn fails(output: Output, parts: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && parts.iter().all(|part| stderr.contains(part)), "{stderr}");
}

#[track_caller]
pub fn expect_success(command: &mut Command) {
    let output = command.output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}
