//! `atoll exec`, and the user's approval of what a checkout's settings open up.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{
    Exit,
    args::{self, Settings},
    terminal::{self, Audience},
};
use crate::{
    coordinator::{Project, exec},
    core::{digest::fingerprint, grants, mistake::mistake},
};

pub async fn exec(args: args::Exec) -> Result<Exit> {
    let project = super::project(Settings { image: args.image, ..Settings::default() }).await?;
    let grants = grants::of(&project.config);
    if !grants.is_empty() && !approval(&project)?.exists() {
        let list = format!("atoll.toml lets the sandbox:\n  {}", grants.join("\n  "));
        if !args.trust && !terminal::confirm(&format!("{list}\nAllow that, for this checkout?")) {
            return Err(mistake(list, "if you trust these settings, pass --trust once"));
        }
        approve(&project)?;
    }
    let here = std::env::current_dir()?.canonicalize()?;
    let folder = here.strip_prefix(project.repository.root.canonicalize()?)?.to_string_lossy().replace('\\', "/");
    let job = exec::Exec {
        command: args.command,
        revision: args.revision,
        folder,
        outputs: args.output,
        output_dir: args.output_dir,
    };
    let audience = Audience::on_stderr();
    let status = exec::exec(&project, &job, &audience.events, &terminal::interruptions(&audience.events)?).await?;
    Ok(Exit(status.try_into().unwrap_or(u8::MAX)))
}

/// It is kept outside the repository, since even `.git` may have come from a stranger.
fn approval(project: &Project) -> Result<PathBuf> {
    let dockerfile = project.config.sandbox.dockerfile.iter().filter_map(|file| std::fs::read(project.path(file)).ok());
    let settings = grants::of(&project.config).into_iter().chain([project.repository.root.display().to_string()]);
    let name = fingerprint(settings.map(String::into_bytes).chain(dockerfile));
    Ok(dirs::data_local_dir()
        .context("there is no home folder to keep approvals in")?
        .join("atoll/approved")
        .join(name))
}

pub fn approve(project: &Project) -> Result<()> {
    let path = approval(project)?;
    std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
    Ok(std::fs::write(
        path,
        format!("{}\n{}\n", project.repository.root.display(), grants::of(&project.config).join("\n")),
    )?)
}
