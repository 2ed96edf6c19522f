//! Parses the command line, prints, and chooses the exit status.

mod args;
mod clone;
mod demo;
mod doctor;
mod exec;
mod init;
mod issue;
mod run;
mod screen;
mod serve;
mod terminal;
mod trust;

use std::process::ExitCode;

use anyhow::Result;
use args::{Cli, Command, Settings};
use clap::{CommandFactory, FromArgMatches, parser::ValueSource};
use trust::Trust;

use crate::{
    core::{failure, secrets::Overrides, user_error::user_error},
    git::{Repository, land},
    project::Project,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Exit(u8);

impl Exit {
    const DONE: Self = Self(0);
    const ERROR: Self = Self(1);
    const USAGE: Self = Self(2);
    const ISSUES_LEFT: Self = Self(3);
    const INTERRUPTED: Self = Self(130);
}

pub fn main() -> ExitCode {
    #[expect(deprecated, reason = "bollard builds on ring, and a second TLS library would not earn its place")]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    #[cfg(target_os = "linux")]
    if std::env::args_os().skip(1).eq(["worker"]) {
        // After a panic it would wait for its read of stdin, and the coordinator for it.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::exit(101)
        }));
        // This runs in every sandbox, so it does without the parser and without a pool of threads.
        crate::worker::signals::reap_orphans_beside(|| {
            finish(tokio::runtime::Builder::new_current_thread(), async {
                crate::worker::run().await.map(|()| Exit::DONE)
            })
        });
    }
    #[cfg(target_os = "linux")]
    if std::env::args_os().nth(1).is_some_and(|first| first == "worker") {
        return finish(tokio::runtime::Builder::new_current_thread(), async {
            crate::worker::pod::run(&std::env::args().skip(2).collect::<Vec<_>>()).await.map(|()| Exit::DONE)
        });
    }
    let cli = parse();
    finish(tokio::runtime::Builder::new_multi_thread(), dispatch(cli))
}

/// A flag of a run that comes before a subcommand would be swallowed, so it is refused.
fn parse() -> Cli {
    let matches = Cli::command().get_matches();
    let is_global = |id: &clap::Id| ["working_dir", "trust"].contains(&id.as_str());
    let is_typed =
        |id: &&clap::Id| !is_global(id) && matches.value_source(id.as_str()) == Some(ValueSource::CommandLine);
    if let Some(name) = matches.subcommand_name().filter(|_| matches.ids().any(|id| is_typed(&id))) {
        Cli::command().error(clap::error::ErrorKind::ArgumentConflict, format!("flags go after `{name}`")).exit();
    }
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn finish(mut runtime: tokio::runtime::Builder, command: impl Future<Output = Result<Exit>>) -> ExitCode {
    let ended = runtime.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let ended = runtime.block_on(command);
        // A read of stdin may still be waiting.
        runtime.shutdown_background();
        ended
    });
    let exit = ended.unwrap_or_else(|error| {
        terminal::complain(&error);
        if failure::is_user_error(&error) { Exit::USAGE } else { Exit::ERROR }
    });
    exit.0.into()
}

async fn project(settings: Settings) -> Result<Project> {
    let mut project = Project::open(&std::env::current_dir()?).await?;
    settings.apply(&mut project)?;
    Ok(project)
}

async fn dispatch(cli: Cli) -> Result<Exit> {
    if let Some(folder) = &cli.working_dir {
        std::env::set_current_dir(folder)
            .map_err(|error| user_error(format!("cannot enter {}: {error}", folder.display()), "fix --working-dir"))?;
    }
    let trust = if cli.trust { Trust::Accept } else { Trust::Ask };
    let last_run = async || {
        let project = project(Settings::default()).await?;
        trust.check_secrets(&project, Overrides::default(), &[])?;
        project.as_last_run()
    };
    match cli.command.unwrap_or(Command::Run(cli.run)) {
        Command::Run(args) => return run::run(args, trust).await,
        Command::Exec(args) => return exec::exec(args, trust).await,
        Command::Serve(args) => return serve::serve(args, trust).await,
        Command::Demo { folder, ui } => return demo::demo(folder, ui).await,
        Command::Doctor(settings) => return doctor::doctor(settings, trust).await,
        Command::Init { settings, yes } => init::init(settings, yes, trust).await?,
        Command::Status { issue, json } => issue::status(&last_run().await?, issue, json).await?,
        Command::Logs { issue, follow } => issue::logs(&last_run().await?, issue, follow).await?,
        Command::Retry { issue, note } => issue::retry(&last_run().await?, issue, note).await?,
        Command::Approve { issue } => issue::approve(&last_run().await?, issue).await?,
        Command::Worktree { issue, path } => issue::worktree(&last_run().await?, issue, path).await?,
        Command::Clean => terminal::say(last_run().await?.clean().await?),
        Command::Completions { shell } => {
            // The generator would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "atoll", &mut script);
            terminal::show(&String::from_utf8_lossy(&script));
        }
        #[cfg(target_os = "linux")]
        Command::Lfs { direction } => crate::worker::lfs::filter(direction)?,
        Command::Land { step } => {
            let repository = Repository::discover(&std::env::current_dir()?).await?;
            terminal::json(&land::perform(&repository, &serde_json::from_str(&step)?).await?)?;
        }
    }
    Ok(Exit::DONE)
}
