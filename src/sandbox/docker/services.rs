//! A database or a cache beside a sandbox. It shares the sandbox's loopback, so it has no way out either,
//! and its process table, so it ends when the sandbox does.

use std::time::Duration;

use anyhow::{Context, Result};
use bollard::{
    exec::StartExecResults,
    models::{ContainerCreateBody, ExecConfig, HostConfig},
};
use futures::StreamExt;

use super::{Daemon, Running};
use crate::{
    core::{config::Service, user_error::user_error},
    sandbox::Container,
};

const START_LIMIT: Duration = Duration::from_mins(2);
/// What the usual entrypoints need to take over their data folder and drop to their own user. SQL Server
/// does not start without the last.
const CAPABILITIES: [&str; 6] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETUID", "SETGID", "NET_BIND_SERVICE"];

impl Daemon {
    pub(super) async fn start_service(&self, name: &str, service: &Service, sandbox: &str) -> Result<Running> {
        let (body, host) = self.hardened(&service.image, &CAPABILITIES);
        let beside = Some(format!("container:{sandbox}"));
        let body = ContainerCreateBody {
            cmd: service.command.clone(),
            env: Some(service.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            host_config: Some(HostConfig { network_mode: beside.clone(), pid_mode: beside, ..host }),
            ..body
        };
        let running = self.create(body).await.with_context(|| format!("[services.{name}]"))?;
        let mut output = running.launch().await.with_context(|| format!("the service {name} does not start"))?;
        // Its output is read in order to keep the end of its stderr, and to notice when it exits.
        let mut ended = tokio::spawn(async move { tokio::io::copy(&mut output, &mut tokio::io::sink()).await });
        let Some(probe) = &service.ready else { return Ok(running) };
        let ready = async {
            while !self.succeeds(&running.id, probe).await.unwrap_or(false) {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let fault = tokio::select! {
            () = ready => return Ok(running),
            _ = &mut ended => "exited".to_owned(),
            () = tokio::time::sleep(START_LIMIT) => format!("was not ready after {}", humantime::format_duration(START_LIMIT)),
        };
        Err(user_error(
            format!("the service {name} {fault}\n{}", running.last_words()),
            format!("fix [services.{name}]"),
        ))
    }

    async fn succeeds(&self, container: &str, command: &str) -> Result<bool> {
        let cmd = Some(["sh", "-c", command].map(String::from).into());
        let exec = self
            .docker
            .create_exec(container, ExecConfig { cmd, attach_stdout: Some(true), ..Default::default() })
            .await?;
        if let StartExecResults::Attached { output, .. } = self.docker.start_exec(&exec.id, None).await? {
            output.count().await;
        }
        Ok(self.docker.inspect_exec(&exec.id).await?.exit_code == Some(0))
    }
}
