//! Reads a SQLite file independently of the host.

use std::{path::Path, process::Command};

const SCRIPT: &str = "import sqlite3, sys\nfor row in sqlite3.connect(sys.argv[1]).execute(sys.argv[2]): print(*row)";

/// One line for each row, with spaces between its values.
#[track_caller]
pub fn query_sqlite(file: &Path, statement: &str) -> String {
    let output = Command::new("python3").args(["-c", SCRIPT]).arg(file).arg(statement).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
