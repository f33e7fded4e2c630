//! The `owlpost` command.

fn main() -> std::process::ExitCode {
    owlpost_cli::main()
}
