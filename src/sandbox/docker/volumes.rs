//! Measuring the volumes that a sandbox has because its image names them. The daemon leaves them out of a
//! container's size, and measures them only together with every other volume that it has.

use anyhow::{Context, Result};
use bollard::models::{ContainerCreateBody, ContainerInspectResponse};

use super::Daemon;
use crate::link::{self, Order, Report};

impl Daemon {
    /// Has the worker of a fresh container measure them, so nothing that runs in the sandbox is trusted with it.
    pub(super) async fn size_of_volumes(&self, sandbox: &ContainerInspectResponse) -> Result<u64> {
        let folders: Vec<_> = sandbox.mounts.iter().flatten().filter_map(|mount| mount.destination.clone()).collect();
        if folders.is_empty() {
            return Ok(0);
        }
        let id = sandbox.id.as_ref().context("the daemon gave no id")?;
        let image = sandbox.image.as_ref().context("the daemon named no image")?;
        // As root with this capability, it can also look into folders that the sandbox has made unreadable.
        let mut body = ContainerCreateBody { user: Some("0:0".into()), ..self.worker(image, &["DAC_OVERRIDE"]) };
        let host = body.host_config.get_or_insert_default();
        host.volumes_from = Some(vec![format!("{id}:ro")]);
        host.runtime = self.config.sandbox.runtime.clone();
        let container = self.create(body).await?;
        let (mut link, _) = link::accept(container.launch().await?).await?;
        link.sender.send(Order::Measure { folders }).await?;
        match link.receiver.next().await? {
            Report::Measured { bytes } => Ok(bytes),
            other => Err(other.unexpected()),
        }
    }
}
