//! Gives every flag its `OWLPOST_*` variable and its key in the configuration file.

use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{
    Arg, ArgAction, ArgMatches, Args as _, Command, CommandFactory, FromArgMatches,
    error::ContextKind,
};
use toml::{Table, Value};

use crate::{
    args::{Args, ClientArgs},
    process,
};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Templates leave a variable empty to mean that it is not set. For these flags that would switch a
/// protection off unnoticed, so an empty one is an error.
const SAFEGUARDS: [&str; 19] = [
    "bookie-tls-ca",
    "filter",
    "hub-tls",
    "hub-tls-ca",
    "idempotency-key",
    "if-id",
    "message",
    "nonce",
    "require-tls",
    "salvage",
    "subject",
    "tls",
    "tls-ca",
    "tls-client-ca",
    "token-audience",
    "token-issuer",
    "token-keys",
    "zookeeper-tls-ca",
    "zookeeper-user",
];

const SERVERS: [&str; 3] = ["standalone", "hub", "proxy"];

/// Besides the flags that say how to reach a server, those that a one-off command takes from the top of
/// the file. The others say what to do this once, and a file that is shared must not.
const SHARED_FLAGS: [&str; 8] =
    ["data-dir", "json", "key", "kid", "label", "token-audience", "token-issuer", "ttl"];

/// Parses this process's arguments. For help and usage errors, it exits as clap does.
pub(crate) fn parse() -> Result<Args> {
    let mut command = with_variables(Args::command());
    // A first, lenient pass finds the file, which may supply flags that are required.
    let lenient = command.clone().ignore_errors(true).try_get_matches().unwrap_or_default();
    let chosen = std::iter::successors(lenient.subcommand(), |(_, matches)| matches.subcommand());
    let names: Vec<_> = chosen.map(|(name, _)| name).collect();
    if let (Ok(Some(path)), false) = (lenient.try_get_one::<PathBuf>("config"), names.is_empty()) {
        command = read_file(path)
            .and_then(|file| with_file(command, &names, &file))
            .with_context(|| format!("in {}", path.display()))?;
    }
    if let Some((name, _)) = lenient.subcommand().filter(|(_, given)| prefers_token(given)) {
        let ignored = |arg: Arg| arg.env(None).default_value(None);
        command = command.mut_subcommand(name, |client| client.mut_arg("token_file", ignored));
    }
    let matches = command.clone().try_get_matches().unwrap_or_else(|error| {
        if let Some(variable) = variable_behind(&error, &command) {
            process::tell(format_args!("owlpost: note that {} is set", variable.display()));
        }
        error.exit()
    });
    Ok(Args::from_arg_matches(&matches)?)
}

/// Whether `--token` has been given more directly than `--token-file`, which otherwise wins.
fn prefers_token(given: &ArgMatches) -> bool {
    let token = given.try_get_one::<String>("token").ok().flatten();
    token.is_some_and(|token| !token.is_empty())
        && given.value_source("token") > given.value_source("token_file")
}

/// The variable of the flag that `error` is about, if it is set. clap names only the flag.
fn variable_behind<'a>(error: &clap::Error, command: &'a Command) -> Option<&'a OsStr> {
    let usage = error.get(ContextKind::InvalidArg)?.to_string();
    let flag = usage.split(' ').next()?.strip_prefix("--")?;
    let mut args = family(command).into_iter().flat_map(Command::get_arguments);
    args.find(|arg| arg.get_long() == Some(flag))?
        .get_env()
        .filter(|name| std::env::var_os(name).is_some())
}

/// A command, and all those below it.
fn family(command: &Command) -> Vec<&Command> {
    [command].into_iter().chain(command.get_subcommands().flat_map(family)).collect()
}

fn with_variables(command: Command) -> Command {
    let is_pub = command.get_name() == "pub";
    let with_variable = |arg: Arg| match arg.get_long() {
        // For the other commands that variable says how to print, and it must not change how `pub` reads.
        Some("json") if is_pub => arg,
        Some(long) => {
            let variable = format!("OWLPOST_{}", long.to_uppercase().replace('-', "_"));
            let is_empty = std::env::var_os(&variable).is_some_and(|value| value.is_empty());
            if is_empty && !SAFEGUARDS.contains(&long) { arg } else { arg.env(variable) }
        }
        None => arg,
    };
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

fn read_file(path: &Path) -> Result<Table> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    parse_file(bytes)
}

pub(crate) fn parse_file(bytes: Vec<u8>) -> Result<Table> {
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "the file is larger than 1 MiB");
    let text =
        String::from_utf8(bytes).map_err(|_| anyhow!("the file is not UTF-8; save it as that"))?;
    Ok(text.trim_start_matches('\u{feff}').parse()?)
}

/// Makes the file's values the defaults of the command that `names` lead to. A key at the top applies to each
/// command that has that flag, unless it would steer a one-off command. One in a command's table overrides it there.
pub(crate) fn with_file(mut command: Command, names: &[&str], file: &Table) -> Result<Command> {
    let (tables, top): (Vec<_>, Vec<_>) = file.iter().partition(|(_, value)| value.is_table());
    let mut settings = Vec::new();
    for (key, value) in top {
        let flag = known_flag(key, family(&command))?;
        if steers_one_off(&command, names, &flag) {
            let table = names[0];
            process::tell(format_args!(
                "owlpost: the key `{key}` is not used; put it under [{table}] if it is meant for this command"
            ));
        } else {
            settings.push((flag, value));
        }
    }
    for (table_name, table) in tables {
        let Some(subcommand) = command.find_subcommand(table_name) else {
            let names = command.get_subcommands().map(Command::get_name);
            bail!("[{table_name}] is not a command{}", suggestion(table_name, names));
        };
        for (key, value) in table.as_table().into_iter().flatten() {
            ensure!(
                !value.is_table() || subcommand.find_subcommand(key).is_none(),
                "put the keys of [{table_name}.{key}] under [{table_name}]"
            );
            let flag = known_flag(key, family(subcommand).into_iter().chain([&command]))
                .with_context(|| format!("[{table_name}]"))?;
            settings.extend((table_name == names[0]).then_some((flag, value)));
        }
    }

    for (flag, value) in settings {
        command = with_default(command, names, &flag, value)
            .with_context(|| format!("the key `{flag}`"))?;
    }
    Ok(command)
}

/// Whether `flag` says what the one-off command at `names` is to do.
fn steers_one_off(command: &Command, names: &[&str], flag: &str) -> bool {
    let chosen = names.iter().scan(command, |command, name| {
        *command = command.find_subcommand(name)?;
        Some(*command)
    });
    let reaching = ClientArgs::augment_args(Command::new(""));
    let is_it = |arg: &Arg| arg.get_long() == Some(flag);
    !SERVERS.contains(&names[0])
        && (!SHARED_FLAGS.contains(&flag) || (names[0], flag) == ("pub", "json"))
        && !reaching.get_arguments().any(is_it)
        && chosen.flat_map(Command::get_arguments).any(is_it)
}

/// Sets the default of `flag` in the first command on the way along `names` that has it.
fn with_default(command: Command, names: &[&str], flag: &str, value: &Value) -> Result<Command> {
    let found = command.get_arguments().find(|arg| arg.get_long() == Some(flag)).cloned();
    if let Some(arg) = found {
        let values = checked_values(&arg, value)?;
        return Ok(command.mut_arg(arg.get_id(), |arg| arg.required(false).default_values(values)));
    }
    let Some(below) = names.first().and_then(|name| command.find_subcommand(name)) else {
        return Ok(command);
    };
    let below = with_default(below.clone(), &names[1..], flag, value)?;
    Ok(command.mut_subcommand(names[0], |_| below))
}

/// The flag that `key` names, in which `_` may stand for `-`.
fn known_flag<'a>(key: &str, commands: impl IntoIterator<Item = &'a Command>) -> Result<String> {
    let flags = commands.into_iter().flat_map(Command::get_arguments).filter_map(Arg::get_long);
    let (flags, flag): (Vec<_>, _) =
        (flags.filter(|flag| *flag != "config").collect(), key.replace('_', "-"));
    ensure!(flags.contains(&&*flag), "the key `{key}` is unknown{}", suggestion(&flag, flags));
    Ok(flag)
}

fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let scored = known.into_iter().map(|name| (strsim::jaro(&typed.to_lowercase(), name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.7.., name)) => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}

/// The value as the flag would be typed, checked here so that an error can name the file.
fn checked_values(arg: &Arg, value: &Value) -> Result<Vec<String>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let is_nested = |value: &Value| value.is_table() || value.is_array();
    let values = match value {
        Value::Table(_) => bail!("expected a value or a list of values, and not a table"),
        Value::Array(items) if items.iter().any(is_nested) => {
            bail!("expected a list of plain values")
        }
        Value::Array(items) if matches!(arg.get_action(), ArgAction::Append) => {
            items.iter().map(text).collect()
        }
        Value::Array(items) => vec![items.iter().map(text).collect::<Vec<_>>().join(",")],
        value => vec![text(value)],
    };
    ensure!(!values.is_empty(), "the list is empty");
    let probe =
        Command::new("").arg(Arg::new("value").value_parser(arg.get_value_parser().clone()));
    for value in &values {
        if let Err(error) = probe.clone().try_get_matches_from(["", "--", value]) {
            let choices: Vec<_> =
                arg.get_possible_values().iter().map(|v| v.get_name().to_owned()).collect();
            match std::error::Error::source(&error) {
                Some(cause) => bail!("{value:?} is not a valid value: {cause}"),
                None if choices.is_empty() => bail!("{value:?} is not a valid value"),
                None => bail!("{value:?} is not one of {}", choices.join(", ")),
            }
        }
    }
    Ok(values)
}
