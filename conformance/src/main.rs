use std::io::{stderr, stdout};
use std::process::ExitCode;

fn main() -> ExitCode {
    conformance::run(std::env::args_os().skip(1), &mut stdout(), &mut stderr()).into()
}
