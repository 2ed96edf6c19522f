//! `atoll init`: a short `atoll.toml` and a `prompt.md` that fit the project. It overwrites nothing.

use anyhow::{Context, Result};
use minijinja::{context, value::Serde};
use toml::Value;

use super::{
    args::Settings,
    terminal::{self, EventReaders, say},
    trust::{self, Trust},
};
use crate::{
    core::{
        config::{self, AgentKind, Config, Mode, ProviderKind, Verify},
        prompt,
        stack::{self, Language, Stack},
        text,
        user_error::user_error,
    },
    project::Project,
    provision::exec,
};

const DOCKERFILE: &str = "atoll.Dockerfile";
/// A package manager may be refused at an index first, and at its file store next.
const SETUP_ROUNDS: usize = 6;

pub async fn init(settings: Settings, yes: bool, trust: Trust) -> Result<()> {
    let mut project = super::project(settings.clone()).await?;
    project.repository.head().await?;
    let tracked = project.repository.git(["ls-files", "-z"]).text().await?;
    let root = project.repository.root.clone();
    let read = |file: &str| text::decode(&std::fs::read(root.join(file)).unwrap_or_default()).unwrap_or_default();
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
        return trust.check_secrets(&project, settings.overrides(), &[]);
    }
    // From here on there is no file, so every setting is the user's own and needs no permission.
    propose(&mut project.config, &stacks, settings.agent);
    match (&project.config.sandbox.image, &languages[..]) {
        (Some(_), _) => {}
        (None, []) => project.config.sandbox.image = Some("buildpack-deps:stable".into()),
        (None, [only]) => project.config.sandbox.image = Some(only.image().into()),
        (None, _) => {
            let starter = render(include_str!("../../images/starter.Dockerfile"))?;
            create(&project, DOCKERFILE, &starter)?;
            if read(DOCKERFILE) != starter {
                let what = format!("there is an {DOCKERFILE} that Atoll did not write");
                return Err(user_error(what, "remove it, or pass --image"));
            }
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
    // Where the cure is not an edit, the file stays unwritten, so that `init` can simply run again.
    let fault = try_setup(&mut project, yes).await.context("atoll.toml was not written")?;
    create(&project, config::FILE, &settings_file(&project.config))?;
    trust::accept_own_settings(&project)?;
    if let Some(fault) = fault {
        return Err(fault);
    }
    say(format!("The agent is {}.", Value::try_from(project.config.agent.kind)?.as_str().unwrap_or_default()));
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
    let fitting = match config.provider.as_ref().map(|provider| provider.kind) {
        None => keys.into_iter().find(|(name, _)| crate::env::variable(name).is_some()).map(|(_, kind)| kind),
        // Copilot speaks every API, but must be told the model.
        Some(ProviderKind::Anthropic) if config.agent.model.is_none() => Some(AgentKind::Claude),
        Some(ProviderKind::Openai | ProviderKind::Azure) if config.agent.model.is_none() => Some(AgentKind::Codex),
        Some(_) => None,
    };
    config.agent.kind = agent.or(fitting).unwrap_or_default();
}

/// Runs `setup` in a sandbox, and offers to allow each host that it asks for. Returns what the user must fix in
/// the settings.
async fn try_setup(project: &mut Project, yes: bool) -> Result<Option<anyhow::Error>> {
    let Some(setup) = project.config.setup.clone() else { return Ok(None) };
    for _ in 0..SETUP_ROUNDS {
        say(format!("Trying `{setup}` in a sandbox."));
        let ran = exec::try_out(project, &setup, &EventReaders::on_stderr().events).await?;
        let Some(failure) = ran.failure else {
            say("It works.");
            return Ok(None);
        };
        if ran.refused.is_empty() {
            let what = format!("`setup` {failure}:\n{}", text::tail(&ran.output, 2000));
            return Ok(Some(user_error(what, "fix `setup` or `image` in atoll.toml")));
        }
        let hosts = text::list(&ran.refused);
        let need = format!("`setup` needs to reach {hosts}");
        if !yes && !terminal::is_interactive() {
            return Err(user_error(need, "pass --yes, which allows the public hosts that it asks for"));
        }
        let is_granted = yes && crate::gateway::are_public(&ran.refused).await;
        if !is_granted && !terminal::confirm(&format!("{need}. Let every sandbox reach that?")) {
            return Ok(Some(user_error(need, "add that to `allow_hosts` in atoll.toml, or fix `setup`")));
        }
        say(format!("Allowed {hosts}."));
        project.config.sandbox.allow_hosts.extend(ran.refused);
    }
    Ok(Some(user_error("`setup` keeps asking for more hosts", "complete `allow_hosts` in atoll.toml")))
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
