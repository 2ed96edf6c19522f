//! `atoll init`: a short `atoll.toml` and a `prompt.md` that fit the project. It overwrites nothing.

use anyhow::Result;
use minijinja::{context, value::Serde};
use toml::Value;

use super::{
    args::Settings,
    terminal::{self, Audience, say},
};
use crate::{
    coordinator::{Project, exec},
    core::{
        config::{self, AgentKind, Config, Mode, Verify},
        mistake::mistake,
        prompt,
        stack::{self, Language, Stack},
        text,
    },
};

const DOCKERFILE: &str = "atoll.Dockerfile";
/// A package manager may be refused at an index first, and at its file store next.
const SETUP_ROUNDS: usize = 6;

pub async fn init(settings: Settings, yes: bool) -> Result<()> {
    let mut project = super::project(settings.clone()).await?;
    project.repository.head().await?;
    let tracked = project.repository.git(["ls-files", "-z"]).text().await?;
    let read = |file: &str| text::decode(&std::fs::read(project.path(file)).unwrap_or_default()).unwrap_or_default();
    let stacks = stack::detect(&tracked.split('\0').collect::<Vec<_>>(), read);
    let mut languages: Vec<_> = stacks.iter().map(|stack| stack.language).collect();
    languages.dedup();
    let render = |template| {
        prompt::templates()?
            .render_str(template, context! { languages => Serde(&languages), dotnet_image => Language::Dotnet.image() })
            .map_err(anyhow::Error::from)
    };
    create(&project, &project.prompt_file.to_string_lossy(), &render(include_str!("../../prompts/starter.md"))?)?;
    if project.path(config::FILE).exists() {
        say(format!("Kept {}.", config::FILE));
        return Ok(());
    }
    propose(&mut project.config, &stacks, settings.agent);
    match (&project.config.sandbox.image, &languages[..]) {
        (Some(_), _) => {}
        (None, []) => project.config.sandbox.image = Some("buildpack-deps:stable".into()),
        (None, [only]) => project.config.sandbox.image = Some(only.image().into()),
        (None, _) if project.path(DOCKERFILE).exists() => {
            return Err(mistake(
                format!("there is an {DOCKERFILE} that Atoll did not write just now"),
                "remove it, or pass --image",
            ));
        }
        (None, _) => {
            create(&project, DOCKERFILE, &render(include_str!("../../images/starter.Dockerfile"))?)?;
            project.config.sandbox.dockerfile = Some(DOCKERFILE.into());
        }
    }
    if settings.deliver.is_none() && is_protected(&project).await.unwrap_or(false) {
        let question = "The branch is protected, so work cannot be pushed to it. Open a pull request for each issue?";
        match terminal::confirm(question) {
            true => project.config.deliver.mode = Mode::PullRequest,
            false => {
                say("The branch is protected. To deliver by pull request, set mode = \"pull-request\" under [deliver].")
            }
        }
    }
    let tried = try_setup(&mut project, yes).await;
    create(&project, config::FILE, &settings_file(&project.config))?;
    super::exec::approve(&project)?;
    tried.unwrap_or_else(|error| {
        terminal::complain(
            &error.context("`setup` was not tried; to try again, remove atoll.toml and rerun `atoll init`"),
        )
    });
    say(match (&project.config.verify, project.path(&project.scope.issues_file).exists()) {
        (None, _) => "No language was recognised. Set `verify` in atoll.toml to the command that runs your tests.",
        (_, true) => "Next: `atoll doctor`, then `atoll`.",
        (_, false) => "Next: `atoll --refresh-issues` or write issues.json, then `atoll`.",
    });
    Ok(())
}

fn create(project: &Project, name: &str, content: &str) -> Result<()> {
    match std::fs::File::create_new(project.path(name)) {
        Ok(mut file) => {
            std::io::Write::write_all(&mut file, content.as_bytes()).map(|()| say(format!("Wrote {name}.")))?
        }
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => say(format!("Kept {name}.")),
        Err(error) => anyhow::bail!("cannot write {name}: {error}"),
    }
    Ok(())
}

async fn is_protected(project: &Project) -> Result<bool> {
    let ask = async { project.tracker().await?.is_protected(&project.target().await?).await };
    tokio::time::timeout(std::time::Duration::from_secs(10), ask).await?
}

fn propose(config: &mut Config, stacks: &[Stack], agent: Option<AgentKind>) {
    if !stacks.is_empty() {
        config.setup = Some(stack::joined(stacks, |stack| &stack.setup));
        config.verify.get_or_insert(Verify(Some(stack::joined(stacks, |stack| &stack.verify))));
    }
    let keys = [
        ("ANTHROPIC_API_KEY", AgentKind::Claude),
        ("CLAUDE_CODE_OAUTH_TOKEN", AgentKind::Claude),
        ("OPENAI_API_KEY", AgentKind::Codex),
    ];
    let has_key = keys.into_iter().find(|(name, _)| crate::env::variable(name).is_some() && config.provider.is_none());
    config.agent.kind = agent.or(has_key.map(|(_, kind)| kind)).unwrap_or_default();
}

/// Runs `setup` in a sandbox, and offers to allow each host that it asks for.
async fn try_setup(project: &mut Project, yes: bool) -> Result<()> {
    let Some(setup) = project.config.setup.clone() else { return Ok(()) };
    for _ in 0..SETUP_ROUNDS {
        say(format!("Trying `{setup}` in a sandbox."));
        let ran = exec::try_out(project, &setup, &Audience::on_stderr().events).await?;
        let hosts = text::list(&ran.refused);
        let is_granted = yes && crate::gateway::are_public(&ran.refused).await;
        match ran.failure {
            None => say("It works."),
            Some(failure) if ran.refused.is_empty() => {
                say(format!(
                    "{}\nIt {failure}. Mend `setup` or `image` in atoll.toml.",
                    text::tail(ran.output.trim_end(), 2000)
                ));
            }
            Some(_)
                if is_granted
                    || terminal::confirm(&format!("It needs to reach {hosts}. Let every sandbox reach that?")) =>
            {
                say(format!("Allowed {hosts}."));
                project.config.sandbox.allow_hosts.extend(ran.refused);
                continue;
            }
            Some(_) => say(format!(
                "{}\nOr remove atoll.toml and run `atoll init --yes`, which allows the public hosts that `setup` asks for.",
                crate::gateway::advice(&ran.refused)
            )),
        }
        break;
    }
    Ok(())
}

fn settings_file(config: &Config) -> String {
    let line = |key: &str, value: Option<Value>| value.map(|value| format!("{key} = {value}\n")).unwrap_or_default();
    let text = |key, value: Option<&str>| line(key, value.map(Value::from));
    let list = |key, values: &[String]| line(key, (!values.is_empty()).then(|| values.to_vec().into()));
    let hosts: Vec<_> = config.sandbox.allow_hosts.iter().map(ToString::to_string).collect();
    let mut file = line("workers", config.workers.map(|workers| (workers.get() as i64).into()));
    file += &text("setup", config.setup.as_deref());
    file += &config.check().map_or("# verify = \"make test\"\n".into(), |check| text("verify", Some(check)));
    file += &format!(
        "\n[agent]\n{}{}",
        line("kind", Value::try_from(config.agent.kind).ok()),
        text("model", config.agent.model.as_deref())
    );
    file += &text("reasoning_effort", config.agent.reasoning_effort.as_deref());
    file += &(list("allow_tools", &config.agent.allow_tools) + &list("deny_tools", &config.agent.deny_tools));
    if let Some(provider) = &config.provider {
        file += &format!("\n[provider]\n{}", line("type", Value::try_from(provider.kind).ok()));
        file += &text("base_url", provider.base_url.as_ref().map(|url| url.as_str()));
        file += &(text("api_key_env", provider.api_key_env.as_deref())
            + &line("wire_api", Value::try_from(provider.wire_api).ok()));
    }
    let tables = [
        ("issues", list("labels", &config.issues.labels)),
        ("tracker", text("repo", config.tracker.repo.as_deref())),
        (
            "deliver",
            line("mode", Value::try_from(config.deliver.mode).ok().filter(|_| config.deliver.mode != Mode::Local)),
        ),
        ("limits", line("run_iterations", config.limits.run_iterations.map(Value::from))),
    ];
    file.extend(tables.iter().filter(|(_, keys)| !keys.is_empty()).map(|(name, keys)| format!("\n[{name}]\n{keys}")));
    file += &format!(
        "\n[sandbox]\n{}{}",
        text("image", config.sandbox.image.as_deref()),
        text("dockerfile", config.sandbox.dockerfile.as_deref())
    );
    file + &line("allow_hosts", Some(hosts.into()))
}
