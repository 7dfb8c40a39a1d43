//! The `dsas` command.

mod client;
mod commands;
mod config;
mod datasets;
mod text;

use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use crate::commands::{ask, bench, calibrate, eval, serve};

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve a model over an OpenAI-compatible API
    Serve(Box<serve::Args>),
    /// Answer a question from files, and show the evidence
    Ask(Box<ask::Args>),
    /// Measure answers and evidence on labelled questions, mode beside mode
    Eval(Box<eval::Args>),
    /// Fit the profile that mode `focus` needs, for a new model
    Calibrate(Box<calibrate::Args>),
    /// Time the kernels and the server, beside this machine's ceilings and any peers
    Bench(Box<bench::Args>),
}

fn main() -> ExitCode {
    // Compose files pass unset variables on as empty ones.
    let skip_empty_variable = |arg: Arg| match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    };
    let matches = Command::command().mut_subcommands(|command| command.mut_args(skip_empty_variable)).get_matches();
    let result = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Serve(args) => serve::run(*args),
        Command::Ask(args) => block_on(ask::run(*args)),
        Command::Eval(args) => block_on(eval::run(*args)),
        Command::Calibrate(args) => block_on(calibrate::run(*args)),
        Command::Bench(args) => bench::run(*args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", text::printable(error.to_string().lines().next().unwrap_or_default()));
            ExitCode::FAILURE
        }
    }
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(work);
    // Do not wait for a download or a load that is still under way.
    runtime.shutdown_background();
    result
}
