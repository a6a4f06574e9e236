//! The `conformance` binary. Its work is in the library, so that tests can run it in their own process.

use std::io::{stderr, stdout};
use std::process::ExitCode;

fn main() -> ExitCode {
    conformance::run(std::env::args_os().skip(1), &mut stdout(), &mut stderr()).into()
}
