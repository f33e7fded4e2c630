//! Lets a fuzzer reach the parsers of what users type.

use clap::CommandFactory;
use owlpost_proxy::new_message;
use serde_json::value::RawValue;

use crate::{args::Args, config, lines::Lines};

/// Reads `input` as the commands' configuration file, and as the input of `pub`.
pub fn parse(input: &[u8]) {
    if let Ok(file) = config::parse_file(input.into()) {
        let commands =
            "standalone,hub,proxy,pub,sub,work,backup,check,token,admin seek,admin quota";
        for names in commands.split(',').map(|names| names.split(' ').collect::<Vec<_>>()) {
            let _ = config::with_file(Args::command(), &names, &file);
        }
    }
    let _ = serde_json::from_slice::<&RawValue>(input).map(new_message::from_json);
    assert_eq!(lines(input, 1), lines(input, usize::MAX));
}

fn lines(input: &[u8], piece_bytes: usize) -> Option<Vec<bytes::Bytes>> {
    let (mut lines, mut found) = (Lines::new(false, false), Vec::new());
    for piece in input.chunks(piece_bytes).chain([&[][..]]) {
        lines.buffer.extend_from_slice(piece);
        while let Some(line) = lines.next(piece.is_empty()).ok()? {
            found.push(line);
        }
    }
    Some(found)
}
