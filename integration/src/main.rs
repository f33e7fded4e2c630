//! The `owlpost` command, built where this package's tests can find it.

fn main() -> std::process::ExitCode {
    owlpost_cli::main()
}
